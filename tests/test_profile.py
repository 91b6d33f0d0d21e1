"""Live profiles, held to closed forms. A planted cost is far larger than any noise."""

import itertools
import json
import time
from collections import deque
from dataclasses import asdict
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from pytest import approx
from torch import nn
from torch.utils.checkpoint import checkpoint

import stepbench as sb
from stepbench.jobs import remote
from stepbench.processes.packing import pack
from stepbench.processes.worker import Worker
from stepbench.profiling import findings, layers, running, timeline
from stepbench.profiling.profile import findings_for
from stepbench.timing import profiling
from stepbench.workloads import cnn

BATCH, WIDTH = 512, 256
LINEAR_FLOPS, ACTIVATION, WEIGHT = 2 * BATCH * WIDTH**2, 4 * BATCH * WIDTH, 4 * WIDTH * (WIDTH + 1)


@pytest.fixture(autouse=True)
def known_ceilings(monkeypatch):
    monkeypatch.setattr(running._ceilings, "_rate", lambda _, dtype, __: 1e11 if dtype else 1e10)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.act = nn.Linear(WIDTH, WIDTH), nn.Tanh()

    def forward(self, x):
        return self.act(self.linear(x))


class Rest(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(0.2)
        return gradient


class SlowBackward(nn.Module):
    def forward(self, x):
        return Rest.apply(x)


def build(fault=None):
    extra = [SlowBackward()] if fault == "layer" else []
    model, x = nn.Sequential(Block(), *extra, Block(), Block()), torch.randn(BATCH, WIDTH)
    optimizer, kept = torch.optim.Adam(model.parameters(), fused=fault != "optimizer"), []

    def step():
        optimizer.zero_grad()
        output = checkpoint(model, x, use_reentrant=False) if fault == "again" else model(x)
        loss = output.mean()
        loss.backward()
        optimizer.step()
        loss.item()
        if fault == "line":
            time.sleep(0.2)
        if fault == "reads":
            [each.grad.sum().item() for each in model.parameters()]
        if fault == "growth":
            kept.append(output.detach())
        if fault == "graphs":
            kept.append(loss)

    return step


def test_each_layer_has_its_own_counts_and_the_memory_adds_up():
    found = sb.profile(build)
    rows = found.layers.set_index("layer")
    # The first layer's input needs no gradient.
    assert [rows.flops[f"{n}.linear"] / LINEAR_FLOPS for n in range(3)] == [2, 3, 3]
    assert rows.flops["0"] == rows.flops["0.act"] == 0
    assert rows.bytes["1.act"] == (2 + 3) * ACTIVATION
    assert [rows.activation_memory[name] for name in ("1.linear", "1.act")] == [0, ACTIVATION]
    assert (rows.backward_s[["0.linear", "2.act"]] > 0).all()
    assert rows.total_s.sum() == approx(found.step_s)
    assert rows.other_s[rows.code == "optimizer.step()"].item() > 0
    folded = found.folded().set_index("layer")
    assert (folded["count"]["*.linear"], folded.flops["*.linear"]) == (3, 8 * LINEAR_FLOPS)
    assert found.folded("type").set_index("layer").bytes["Tanh"] == 15 * ACTIVATION

    most = found.most_memory
    assert (most["weights"], most["gradients"]) == (3 * WEIGHT, 3 * WEIGHT)
    assert most["optimizer"] == 6 * WEIGHT + 6 * 4  # and a step count for each tensor
    assert most["activations"] == 4 * ACTIVATION  # three are saved, and one is on its way
    assert sum(found.memory.values()) == found.peak_memory and min(found.memory.values()) >= 0
    assert {each.kind for each in found.findings} <= {"slow", "tiny"}  # on a machine that stalls

    again = sb.Profile(**json.loads(json.dumps(asdict(found))))
    assert again._repr_html_() == found._repr_html_() and "*.linear (Linear)" in again.plot().rows
    halved = found.scaled(found.step_s / 2)
    assert list(halved.layers.forward_s) == approx(list(found.layers.forward_s / 2))


def test_recomputation_counts_for_the_layers_that_are_recomputed():
    rows = sb.profile(partial(build, "again")).layers.set_index("layer")
    assert [rows.flops[f"{n}.linear"] / LINEAR_FLOPS for n in range(3)] == [3, 4, 4]
    assert rows.activation_memory["1.act"] <= ACTIVATION


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ("layer", "slow", "Layer 1 (SlowBackward)"),
        ("line", "slow", "(time.sleep(0.2))"),
        ("reads", "reads", "7 times a step"),
        ("growth", "growth", "grows by 512 KiB a step"),
        ("graphs", "graphs", "detach"),
    ],
)
def test_a_planted_fault_is_named(fault, kind, words):
    found = sb.profile(partial(build, fault))
    named = found.findings[:1] if kind != "reads" else found.findings
    assert [each for each in named if each.kind == kind and words in each], found.findings
    if fault == "layer":
        assert found.layers.backward_s[0] > 10 * found.layers.forward_s[0]


@pytest.mark.slow
def test_a_compiled_model_is_one_row_and_is_not_compiled_again_by_profiling():
    def compiled(varying):
        torch._dynamo.config.error_on_recompile = not varying
        model, x = torch.compile(Block(), backend="aot_eager"), torch.randn(BATCH, WIDTH)
        names, shift = iter(range(10**9)), torch.compile(lambda y, s: y + len(s), backend="eager")
        return lambda: shift(model(x), str(next(names) * varying)).mean().backward()

    steady, varying = (sb.profile(partial(compiled, each)) for each in (0, 1))
    assert steady.layers.set_index("layer").flops["Block"] == 2 * LINEAR_FLOPS
    assert "recompiled" not in [each.kind for each in steady.findings]
    assert (
        varying.findings[0].kind == "recompiled" and "test_profile.py" in varying.findings[0].place
    )


def slices(*rows):
    table = pd.DataFrame(rows, columns=["row", "phase", "host", "seconds"])
    return table.assign(site=range(len(table)), part="forward")


def test_the_profilers_cost_comes_off_the_places_that_caused_it():
    recorded = slices(
        ("loop", "other", True, 1.03), ("sleep", "other", True, 0.03), ("mm", "other", False, 0.04)
    )
    fitted = timeline.fit(recorded, {"other": 0.1}, {}, np.array([1e6, 0, 0]), False)
    assert list(fitted.seconds) == approx([0.03, 0.03, 0.04])


def test_on_a_gpu_only_the_hosts_time_is_scaled():
    recorded = slices(("kernel", "other", False, 4.0), ("idle", "other", True, 6.0))
    assert list(timeline.fit(recorded, {"other": 5}, {}, np.zeros(2), True).seconds) == [4, 1]


def test_a_measurement_without_phases_takes_no_time_from_the_profiles():
    recorded = slices(("model", "forward", False, 9.0), ("loop", "other", False, 1.0))
    assert list(timeline.fit(recorded, {"other": 5}, {}, np.zeros(2), False).seconds) == [4.5, 0.5]


def test_a_cost_that_the_profiled_steps_missed_is_not_spread_over_them():
    recorded = slices(("model", "forward", False, 1.0), ("print", "other", True, 0.01))
    mean, typical = {"forward": 1.0, "other": 0.5}, {"forward": 1.0, "other": 0.01}
    fitted = timeline.fit(recorded, mean, typical, np.zeros(2), False).set_index("row").seconds
    assert (fitted["model"], fitted[timeline.UNSEEN]) == approx((1, 0.49), abs=0.005)


def test_a_bound_needs_the_ceilings_unless_it_is_the_host():
    times = {"type": "T", "forward_s": 1.0, "backward_s": 0, "other_s": 0}
    rows = [("a", 0, 5e10, 1e9), ("b", 0, 1e9, 8e9), ("c", 0.9, 1e9, 1e9)]
    places = [
        times | dict(zip(("layer", "host_s", "flops", "bytes"), r, strict=True)) for r in rows
    ]
    known = layers.table(places, 1e11, 1e10).set_index("layer").sort_index()
    assert list(known.bound) == ["arithmetic", "memory traffic", "host"]
    assert list(known.ceiling_share[:2]) == [0.5, 0.8]
    assert layers.table(places, None, None).bound.dropna().tolist() == ["host"]


def keeping(how):
    model, x = nn.Linear(WIDTH, WIDTH), torch.randn(8, WIDTH)
    kept, numbers = deque([x], 4 if how == "a few" else None), itertools.count()

    def step():
        number = next(numbers)
        (y := model(x)).sum().backward()
        if how == "extended":
            kept[0] = torch.cat([kept[0], y.detach()])
        elif how != "every other" or number % 2:
            kept.append(y.detach())
        if number % 4 == 0 or how == "extended":
            model.zero_grad()

    return step


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "steps"), [("all", 1), ("every other", 0.5), ("extended", 1), ("a few", None)]
)
def test_growth_is_found_although_the_total_dips(how, steps):
    grown = [c["count"] for c in sb.profile(partial(keeping, how)).causes if c["kind"] == "growth"]
    assert grown == ([approx(steps * 8 * WIDTH * 4, rel=0.2)] if steps else [])


def in_turns():
    model, x = nn.Linear(WIDTH, WIDTH), torch.randn(BATCH, WIDTH)
    optimizer, sizes = torch.optim.SGD(model.parameters(), 0.0), itertools.cycle([BATCH, 0])

    def closure():
        loss = model(x[: next(sizes)]).square().sum()
        loss.backward()

    return lambda: optimizer.step(closure)


def test_counts_are_a_mean_over_steps_and_a_closures_lines_are_no_update():
    rows = sb.profile(in_turns).layers
    assert rows.flops.sum() == approx(LINEAR_FLOPS, rel=0.34)  # Three steps are the fewest.
    (line,) = rows[rows.code.str.contains("square") & (rows.type == "")].itertuples()
    assert line.forward_s > 0 == line.other_s


def test_advice_covers_the_large_phases_that_no_finding_is_about():
    spent = {"data": 0.3, "forward": 0.1, "backward": 0.3, "optimizer": 0.05, "other": 0.25}
    case = {"loop_phases": spent, "device": "cuda:0", "dtype": "float32", "tf32": False}
    case |= {"convolves": False, "lines": [{"place": "train.py:7"}]}
    model, data, other = findings.advice(case, [])
    assert "400 ms a step (40%) in the model. Try autocast" in model
    assert "(30%) in the phase data" in data and other.endswith("Start at train.py:7.")
    waits = {"kind": "data", "seconds": 0.3, "place": "", "detail": "workers"}
    found = sb.Profile(1.0, "cpu", None, "", [], causes=[waits]).findings
    assert findings.advice(case, found) == [*found, model, other]


@pytest.mark.slow
def test_a_profile_that_a_study_computes_keeps_its_phases():
    """The study times the profiling as a step, with marks of its own."""
    computed = profiling.of(cnn.build, model="squeezenet1_1", batch=2, size=64, device="cpu")
    with Worker() as worker:
        found = worker.call(remote.case.follow, pack(lambda: computed, {}), 1, True, timeout=60)
    (step,) = found["steps"]
    assert sb.Profile(**step["values"]).layers.backward_s.sum() > 0


@pytest.mark.parametrize(("phase", "said"), [(0.04, []), (0.3, ["300 ms a step for data"])])
def test_a_scripts_wait_for_data_is_that_of_its_table_of_phases(phase, said):
    waits = {"kind": "data", "seconds": 0.64, "place": "", "detail": "workers"}
    profile = sb.Profile(1.0, "cpu", None, "", [], causes=[waits])
    found = findings_for(profile, {"loop_phases": {"data": phase, "other": 1 - phase}})
    assert [each.partition(".")[0].removeprefix("The loop waits ") for each in found] == said
