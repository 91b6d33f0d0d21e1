"""`tune`: its decisions on planted gains and faults, and the lines that it prints."""

import copy
import json
import math
import time
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import stepbench as sb
from stepbench.cli import main
from stepbench.jobs import remote
from stepbench.processes.packing import pack
from stepbench.processes.worker import Worker
from stepbench.tuning import changes, edits, outside, search
from stepbench.tuning.changes import Change
from stepbench.workloads import user_model

GPU = {"kind": "cuda", "mode": "train", "threads": 8, "cores": 8, "benchmark": False}
GPU |= dict.fromkeys(["images", "convolves", "norms", "can_fuse", "float32"], True)
GPU |= dict.fromkeys(["tf32", "bf16", "glibc", "nvidia", "compilable"], True)
GPU |= dict.fromkeys(["attention", "eager_attention", "loader", "other_allocator"])
CPU = GPU | {"kind": "cpu", "tf32": False, "nvidia": False}


@pytest.fixture(autouse=True)
def short_comparisons(monkeypatch):
    monkeypatch.setattr(search.comparing, "SECONDS", 0.2)
    monkeypatch.setattr(search.rounds, "PASS_S", 0.4)


def offered(facts, compile=False, exact=False):
    return {change.name: change for change in changes.applicable(facts, compile, exact)}


def test_only_what_applies_is_offered():
    exact = {"channels_last", "cudnn.benchmark", "fused-optimizer", "allocator"}
    assert set(offered(GPU, exact=True)) == exact
    assert set(offered(GPU, compile=True)) - exact == {
        *("tf32", "amp-bf16", "amp-fp16", "compile", "cuda-graphs")
    }
    assert set(offered(CPU | {"mode": "infer", "can_fuse": False, "bf16": False})) == {
        *("channels_last", "allocator", "fold-batch-norm", "threads=4")
    }


def convnet():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(144, 5))
    model[1].running_var.fill_(4)
    return model


def paste(lines, mode):
    """A user's script, with and without the lines."""
    x, y, ends = torch.randn(4, 3, 8, 8), torch.arange(4), []
    original = convnet().train(mode == "train")
    for code in ("", lines):
        model = copy.deepcopy(original)
        scope = {"torch": torch, "model": model, "x": x, "y": y, "loss_fn": nn.CrossEntropyLoss()}
        scope["optimizer"] = torch.optim.SGD(model.parameters(), 0.05, 0.9)
        if "In each step" not in code:
            train = "loss_fn(model(x), y).backward(); optimizer.step()"
            code += "\n" + (train if mode == "train" else "")
        exec(code, scope)
        ends.append(scope["model"](x).detach())
    weight = next(scope["model"].parameters())
    return *ends, weight.is_contiguous(), torch.get_num_threads()


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["infer", "train"])
@pytest.mark.parametrize("mixed", [None, "amp-bf16", "amp-fp16"])
def test_the_printed_lines_run_and_compute_the_same(mode, mixed, tmp_path):
    recipe = list(offered(CPU | {"mode": mode, "can_fuse": mode == "train"}, exact=True).values())
    recipe += [offered(GPU)[mixed]] if mixed else []
    # A scaler's first steps may overflow, and are then skipped.
    lines = edits.written(recipe, CPU | {"mode": mode}).replace(
        'Scaler("cpu")', 'Scaler("cpu", 64.0)'
    )

    def step():  # in a worker, since the lines change the process
        plain, tuned, contiguous, threads = paste(lines, mode)
        error = float((plain - tuned).norm() / plain.norm())
        return {"error": error, "contiguous": contiguous, "threads": threads}

    with Worker() as worker:
        found = worker.call(remote.case.value, pack(step, {}), timeout=120)
    assert found["error"] < (0.03 if mixed else 1e-5)
    assert (found["contiguous"], found["threads"]) == (False, 4)


def test_the_changes_reach_a_folded_model_and_its_step():
    x, graphs = torch.randn(4, 3, 8, 8), []
    names = "channels_last", "fold-batch-norm", "compile"
    recipe = [offered(CPU | {"mode": "infer"}, compile=True)[name] for name in names]

    def backend(graph, inputs):
        graphs.append((graph.code, [each for each in inputs if each.shape == (4, 3, 3, 3)]))
        return graph

    plain = outside.ModelStep(user_model.parts_of(convnet(), x), "infer", "cpu")
    expected, step = plain()(), outside.Changed(plain, [], "cpu", recipe)()
    with torch.compiler.set_stance(force_backend=backend):
        torch.testing.assert_close(step(), expected)
    ((code, (kernel,)),) = graphs
    assert "conv2d" in code and "batch_norm" not in code and not kernel.is_contiguous()


class Sleeper(nn.Linear):
    rest, factor = 0.02, 1

    def forward(self, x):
        time.sleep(self.rest)
        return self.factor * super().forward(x)


@pytest.mark.slow
def test_a_real_search_keeps_the_gain_and_rejects_the_wrong_the_slow_and_the_broken(monkeypatch):
    planted = [
        Change("wrong", "model.rest, model.factor = 0, 1.1"),
        Change("slow", "model.rest *= 5"),
        Change("broken", "1 / 0"),
        Change("good", "model.rest = 0.002"),
    ]
    monkeypatch.setattr(changes, "applicable", lambda *_: planted)
    found = sb.tune(Sleeper(4, 4), torch.ones(2, 4), mode="infer", device="cpu")
    assert (found.kept, found.rejected) == (["good"], ["wrong", "slow", "broken"])
    assert "differ by 10%" in found.reasons["wrong"]
    assert "ZeroDivisionError" in found.reasons["broken"]
    assert found.speedup == found.comparison.speedup
    assert found.code.endswith("model.rest = 0.002")


def bench(verdict="faster", spare=lambda: 100):
    result = SimpleNamespace(verdict=verdict, same_results=True, summary="it was noise")
    vars(result).update(speedup=1.2, interval=(1.1, 1.3), check="agree")
    return SimpleNamespace(
        spare=spare,
        screen=lambda *_: search.Screened(True, "3x faster in screening"),
        confirm=lambda *_: result,
        payback={"compile": 500},
    )


RECIPE = [offered(GPU, True)[name] for name in ("amp-bf16", "amp-fp16", "compile")]


def test_the_claim_is_the_confirmations_and_lower_precision_is_marked():
    found = search.search(bench(), RECIPE, GPU, False)
    assert (found.kept, found.rejected) == (["amp-fp16", "compile"], ["amp-bf16"])
    assert (found.speedup, found.lowers_precision, found.payback_steps) == (1.2, ["amp-fp16"], 500)


@pytest.mark.parametrize("verdict", ["slower", "same", "inconclusive", "different-results"])
def test_a_recipe_that_is_not_confirmed_is_dropped(verdict):
    found = search.search(bench(verdict), RECIPE, GPU, False)
    assert (found.kept, found.speedup, found.code) == ([], 1, "")
    assert "not confirmed" in found.reasons["compile"]


def test_what_the_budget_leaves_out_is_said():
    found = search.search(bench(spare=iter([9, -1, -1]).__next__), RECIPE, GPU, False)
    assert found.kept == ["amp-bf16"]
    assert "lack of time" in found.reasons["compile"]


@pytest.mark.parametrize(
    ("gains", "settled", "promising"),
    [
        ([0.5], True, True),
        ([-0.5], True, False),
        ([0.04], False, False),
        ([0.2, -0.1, 0.02], False, False),
        ([0.05, 0.06, 0.055], True, True),
        ([0.01, 0.011, 0.01], True, False),
    ],
)
def test_screening(gains, settled, promising):
    rounds = [(math.exp(gain), 1) for gain in gains]
    assert (search.settled(rounds), search.promising(rounds)) == (settled, promising)


@pytest.mark.slow
def test_the_command_prints_one_object(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(search, "MAX_ROUNDS", 1)
    monkeypatch.setattr(search, "MAX_VISITS", 1)
    (tmp_path / "net.py").write_text("import torch\nbuild = lambda: torch.nn.Conv2d(1, 2, 3)")
    assert main(["tune", f"{tmp_path}/net.py:build", "--input=1,8,8", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert {"channels_last", "fused-optimizer"} <= {*found["kept"], *found["rejected"]}
    assert (found["speedup"] > 1) == bool(found["kept"]) == bool(found["code"])


def test_a_budget_that_cannot_work_is_refused():
    with pytest.raises(sb.InputError, match="seconds or more"):
        sb.tune(Sleeper(4, 4), torch.ones(2, 4), seconds=2)


def test_time_that_is_left_goes_to_the_undecided_changes():
    """`late` needs a second look to show its gain, and `lucky` to show that it has none."""
    answers = {"late": [(False, False), (True, True)], "lucky": [(True, False), (False, True)]}
    answers |= {"clear": [(True, True)], "noisy": [(False, False)] * search.MAX_VISITS}
    asked = []

    def screen(recipe, change, seconds):
        asked.append((change.name, [each.name for each in recipe]))
        kept, decided = answers[change.name].pop(0)
        return search.Screened(kept, "", decided)

    fake = SimpleNamespace(**vars(bench()) | {"screen": screen})
    found = search.search(fake, list(map(Change, answers)), CPU, False)
    assert found.kept == ["clear", "late"] and not any(answers.values())
    assert asked[4:6] == [("late", ["lucky", "clear"]), ("lucky", ["clear", "late"])]


@pytest.mark.slow
def test_any_workload_is_tuned_from_outside(monkeypatch):
    def build():
        model = Sleeper(4, 4)
        return lambda: model(torch.ones(2, 4))

    monkeypatch.setattr(changes, "applicable", lambda *_: [Change("good", "model.rest = 0.002")])
    found = sb.tune(build, progress=False)
    assert found.kept == ["good"] and "model = Sleeper(4, 4)" in found.code
    with pytest.raises(sb.InputError, match="example input"):
        sb.tune(convnet)
