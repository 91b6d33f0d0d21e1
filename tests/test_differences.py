"""The difference between two profiles: traces with known answers, and live workloads."""

import json
import time

import pandas as pd
import pytest
import torch
from pytest import approx

import stepbench as sb
from followed import write
from stepbench.cli import main
from stepbench.profiling import differences, spending
from test_traces import LOADER, Made

LAYERS = {"Linear_0": 2, "ReLU_0": 1, "Linear_1": 3}


def trace(path, layers=LAYERS, load=1, sync=False, stall=0, stacks=True, marked=True):
    """Six steps, in which the host loads and then takes 0.5 ms to start each layer's kernel."""
    made, host, device = Made(), 0.0, 0.0
    for step in range(6):
        began = host
        made.mark(LOADER, host, seconds := load + stall * (step == 3))
        host += seconds
        for number, (layer, length) in enumerate(layers.items()):
            if stacks:
                made.add("python_function", f"nn.Module: {layer}", host, 0.5)
            device = max(device, host + 0.01)
            made.launch(host, device, length, f"{layer.partition('_')[0]}_kernel")
            host, device = host + 0.5, device + length
            if sync and number == 0:
                made.add("python_function", "train.py(7): log", host, device - host + 0.4)
                made.add("cpu_op", "aten::item", host, device - host)
                made.add("cuda_runtime", "cudaStreamSynchronize", host, device - host)
                host = device + 0.4
        made.add("cpu_op", "aten::item", host, device - host)  # Both sides read the loss.
        made.add("cuda_runtime", "cudaStreamSynchronize", host, device - host)
        host = device
        if marked:
            made.mark(f"ProfilerStep#{step}", began, host - began)
    return made.save(path)


@pytest.fixture
def against(tmp_path):
    def rows(old=None, **new):
        before = sb.profile(trace(tmp_path / "old.json", **old or {}))
        after = sb.profile(trace(tmp_path / "new.json", **new))
        found = after.against(before)
        assert isinstance(found, pd.DataFrame)
        assert found.empty or found.change_s.sum() == approx(after.step_s - before.step_s)
        return found

    return rows


def brief(found):
    return [(r.kind, r.name, round(1e3 * r.change_s, 1), r.status) for r in found[:-1].itertuples()]


def test_identical_code_and_a_single_stall_list_nothing(against):
    assert against().empty and against(stall=30).empty


def test_the_largest_change_comes_first_in_either_direction(against):
    found = against(layers=LAYERS | {"Linear_0": 2.5, "Linear_1": 1}, load=4)
    assert brief(found) == [
        ("phase", "data", 3, ""),
        ("layer", "Linear_1", -2, ""),
        ("layer", "Linear_0", 0.5, ""),
    ]
    assert found.kernel[1] == "Linear_kernel"


def test_a_new_layer_is_not_confused_with_those_whose_numbers_it_moves(against):
    longer = {"Linear_0": 2, "Conv_0": 4, "ReLU_0": 1, "Linear_1": 3}
    assert brief(against(layers=longer)) == [("layer", "Conv_0", 4, "appeared")]
    assert brief(against({"layers": longer})) == [("layer", "Conv_0", -4, "vanished")]
    moved = {"Linear_0": 7, "Conv_0": 1, "Linear_1": 2, "ReLU_0": 1, "Linear_2": 3}
    assert brief(against(layers=moved))[0] == ("layer", "Linear_0", 7, "appeared")


def test_without_stacks_the_rows_are_kernels(against):
    found = against({"stacks": False}, layers=LAYERS | {"ReLU_0": 3}, stacks=False)
    assert brief(found) == [("kernel", "ReLU_kernel", 2, "")]


def test_a_new_synchronisation_gets_the_idle_time_that_follows_it(against):
    found = against(sync=True)
    assert brief(found) == [("synchronisation", "aten::item in log", 0.4, "appeared")]
    assert found.line[0] == "train.py:7"
    assert brief(against({"sync": True})) == [
        ("synchronisation", "aten::item in log", -0.4, "vanished")
    ]


def test_traces_that_were_recorded_in_two_ways_are_not_compared(against):
    with pytest.raises(sb.InputError, match="only one of the traces has Python stacks"):
        against(stacks=False)


def lines(*rows):
    plain = dict.fromkeys(spending.KEYS, "") | {
        "on_host": True,
        "custom": True,
        "noise": 0,
        "corrected": 0,
    }
    keys = "layer", "line", "code", "seconds"
    return [plain | dict(zip(keys, row, strict=True)) for row in rows]


def test_a_new_line_is_found_beside_its_twin_and_inside_a_large_layer():
    old = [("", "a.py:4", "b = a @ a", 0.01), ("net", "a.py:20", "big()", 0.05)]
    new = [("", "a.py:2", "b = a @ a", 0.004), *old, ("net", "a.py:21", "log()", 0.008)]
    found = differences.table(lines(*old), lines(*new))
    assert found[:-1][["line", "status"]].values.tolist() == [
        ["a.py:21", "appeared"],
        ["a.py:2", "appeared"],
    ]
    assert differences.largest(found, 1).change_s.tolist() == [approx(0.008), approx(0.004)]


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("void at::native::(anonymous namespace)::pool<float>(int)", "at::native::pool<float>"),
        ("Memcpy HtoD (Pageable -> Device)", "Memcpy HtoD (Pageable -> Device)"),
    ],
)
def test_a_kernel_loses_its_signature_and_keeps_its_name(name, shown):
    assert differences._short(name) == shown


def test_traces_without_steps_are_not_compared(against):
    with pytest.raises(sb.InputError, match="shows no steps"):
        against(marked=False)


def test_the_command_prints_the_rows_and_the_plot_has_their_bars(against, tmp_path, capsys):
    found = against(load=4)
    words = ["profile", str(tmp_path / "new.json"), "--against", str(tmp_path / "old.json")]
    assert main(words) == 0 and "+3.00 ms   phase data" in capsys.readouterr().out
    assert main([*words, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["rows"][0]["change_s"] == approx(0.003)
    bars = found.plot().axes[0].patches
    assert [bar.get_width() for bar in bars] == [approx(3), approx(0, abs=1e-3)]


class Slow(torch.nn.Module):
    def forward(self, x):
        time.sleep(0.05)
        return x


def build(slow=False):
    layers = [torch.nn.Linear(4, 4), *[Slow()] * slow, torch.nn.Linear(4, 4)]
    model, x = torch.nn.Sequential(*layers), torch.ones(2, 4)
    return lambda: model(x).sum().backward()


@pytest.mark.slow
def test_a_slow_layer_of_a_workload():
    first = sb.profile(build, params={"slow": True}).against(sb.profile(build)).iloc[0]
    assert (first["name"], first.status, first.phase) == ("1 (Slow)", "appeared", "forward")


SCRIPT = """
import time, torch
model = torch.nn.Linear(2, 1)
for _ in range(100_000):
    time.sleep(0.02)
    {}
    model(torch.ones(2, 2)).sum().backward()
    model.weight.data -= 1
"""


@pytest.mark.slow
def test_a_line_of_a_script_is_known_by_its_code_when_it_moves(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, SCRIPT.format(""), "old.py")
    write(tmp_path, "\n\n" + SCRIPT.format("time.sleep(0.04)"), "new.py")
    assert (
        main(["profile", "--script", "new.py", "--against", "old.py", "--json", "--unguarded"]) == 0
    )
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert (rows[0]["line"], rows[0]["status"]) == ("new.py:8", "appeared")
    assert "time.sleep(0.02)" not in [row["name"] for row in rows if row["status"]]
