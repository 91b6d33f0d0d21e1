"""`ab --fail-slower`: what it passes, what it fails and what it leaves open."""

import io
import subprocess
import sys

import pytest

import stepbench as sb
from checked import judge
from followed import follow, write
from stepbench import progress
from stepbench.checking import later
from stepbench.cli import main
from stepbench.experiments import rounds
from stepbench.results import gate
from stepbench.results.gate import Outcome

COURSE = {"epoch_steps": None, "no_epoch": None, "missed": None, "run_steps": None, "exit": None}
COURSE |= {"beside": {"evaluation": 0, "saving": 0, "other": 0}, "beside_error": 0, "chores": []}
COURSE |= {"skipped_steps": 0, "skipped_batches": 0, "varies": None}
SCRIPT = {"step": "an update", "trains": True, "redirected_count": 0, "trackers": [], "enforced": 1}


def compared(ours=(), theirs=(), noise=0.002, same=True, checked=True):
    """Two scripts' comparison. Each side gives its `step_s`, `items`, `script` and its course."""
    given = {"a": dict(ours), "b": dict(theirs)}

    def part(name, number):
        seconds = given[name].get("step_s", 0.01) * (1 + noise * (-1) ** number * (name == "b"))
        course = COURSE | {key: value for key, value in given[name].items() if key in COURSE}
        found = {"bursts": [[seconds]], "shares": {"other": 1}, "peak_memory": None, "nan": False}
        return found | {"course": course}

    check = {"same": same, "words": "words", "steps": 12}
    common = {"device": "cpu", "device_name": "", "flags": {"threads": 1}, "check": check}
    details = {
        "sides": {
            name: common | {"items": own.get("items"), "script": SCRIPT | own.get("script", {})}
            for name, own in given.items()
        },
        "rounds": [{name: part(name, number) for name in given} for number in range(6)],
        "unchecked": [] if checked else ["b"],
    }
    details |= {"together": True, "even": True, "covers": [11, 120], "reach_chosen": False}
    details |= {"stalling": [], "notes": [], "nan": [], "seconds": 10, "took_s": 300}
    return sb.Comparison(details | {"environment": {}}, "b", 0.02)


EPOCH = {"epoch_steps": 100}
EVALUATES = {"beside": COURSE["beside"] | {"evaluation": 0.01}}
UNCHECKED = {"same": None, "checked": False}
CALLS = {"script": {"by_call": True, "trains": False}}
GENERATES = {"script": CALLS["script"] | {"generates": True}}
CASES = {
    "the same": ({}, 0, ""),
    "a little slower": ({"theirs": {"step_s": 0.0103}}, 0, ""),
    "slower": ({"theirs": {"step_s": 0.011}}, 1, "step is 10% slower"),
    "other results": ({"same": False, "theirs": {"step_s": 0.005}}, 1, "results differ"),
    "unchecked": ({"same": None}, 3, "--no-check"),
    "unchecked and slower": ({"same": None, "theirs": {"step_s": 0.02}}, 1, "slower"),
    "not to be checked": (UNCHECKED, 0, ""),
    "noisy": ({"noise": 0.3}, 3, "--max-seconds"),
    "slower evaluation": ({"ours": EPOCH, "theirs": EPOCH | EVALUATES}, 1, "epoch is 100% slower"),
    "periodic work without epochs": ({"theirs": EVALUATES}, 1, "step is 100% slower"),
    "half the batch": (
        {"ours": EPOCH, "theirs": {"epoch_steps": 200, "step_s": 0.006}} | UNCHECKED, 1, "is 20%"
    ),
    "twice the batch": (
        {"ours": EPOCH, "theirs": {"epoch_steps": 50, "step_s": 0.018}} | UNCHECKED, 0, ""
    ),
    "half the data": ({"ours": EPOCH, "theirs": {"epoch_steps": 50}}, 3, "50 steps in place"),
    "more steps": ({"ours": {"run_steps": 100}, "theirs": {"run_steps": 150}}, 1, "run is 50%"),
    "a flat input": ({"ours": {"items": 8}, "theirs": {"items": 256, "step_s": 0.03}}, 1, "200%"),
    "other samples": ({"ours": {"items": 8}, "theirs": {"items": 4}} | UNCHECKED, 3, "8 and 4"),
    "more calls": (
        {"ours": CALLS | {"run_steps": 128}, "theirs": CALLS | {"run_steps": 256}}, 3, "128 and 256"
    ),
    "as many calls": (dict.fromkeys(("ours", "theirs"), GENERATES | {"run_steps": 128}), 0, ""),
    "uncounted calls": ({"ours": GENERATES, "theirs": GENERATES}, 3, "no verdict"),
    "an end that was not reached": ({"theirs": {"missed": "the end"}}, 3, "leaves out the end"),
    "an epoch on one side": ({"ours": EPOCH | EVALUATES}, 3, "only one side"),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_the_gate_passes_only_what_it_has_shown(name):
    options, status, words = CASES[name]
    found = compared(**options)
    outcome, reason = gate.judge(found, 0.05)
    assert outcome == status and words in (reason or "") and bool(reason) == bool(status)
    assert gate.wants_more(found, 0.05) == (name == "noisy")


def test_a_comparison_opens_with_the_bound_on_a_difference():
    found = compared(EPOCH, EPOCH, noise=0.016)
    assert found.verdict == "inconclusive" and 1.02 < found.interval[1] < 1.03
    assert repr(found).startswith("No difference larger than 3%. That holds over an epoch")
    assert found.to_markdown().startswith("**No difference larger than 3%.** That holds")
    assert repr(compared(noise=0.3)).startswith("inconclusive: ")


def test_a_log_gets_a_line_now_and_then_and_no_bar(monkeypatch):
    monkeypatch.setattr(sys, "stderr", log := io.StringIO())
    with progress.progress_bar(True, "compare", [1, 2]) as bar:
        bar.set_postfix_str("quiet")
        progress.note("a note")
        bar.start_t -= progress.LOG_EVERY_S
        bar.set_postfix_str("due"), bar.set_postfix_str("not yet")
    assert log.getvalue() == "a note\ncompare: 0/2, 05:00 spent, ? left, due\n"


def history(rates, ends=0, losses=(1.0,) * 9):
    settings = {(ends * (n > 4), n): {"lr": {rate}} for n, rate in enumerate(rates, 1)}
    return later.History(later.Reach(len(rates)), list(losses), 4, settings=settings)


@pytest.mark.parametrize(
    ("theirs", "ends", "losses", "same"),
    [
        ([0.1] * 6, 0, [1.0] * 9, True),
        ([0.2] * 6, 0, [1.0] * 9, True),  # The trace has found that the step makes up for it.
        ([0.1] * 5 + [0.01], 1, [1.1] * 9, False),
        ([0.1] * 5 + [0.01], 3, [1.0] * 9, False),
        ([0.1] * 5 + [0.01], 3, [1.1] * 9, None),  # as on a plateau
    ],
)
def test_a_later_rate_differs_for_certain_unless_a_metric_may_have_set_it(
    theirs, ends, losses, same
):
    check = {"same": True, "words": "", "steps": 3}
    sides = history([0.1] * 6, ends), history(theirs, ends, losses)
    assert later.revised(check, *sides, True, None)["same"] is same


TRAIN = """\
import sys, numpy, torch
from torch.utils.data import DataLoader
def given(flag): return f"--{flag}" in sys.argv
model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Dropout(0.1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
numbers, updates = numpy.random.default_rng(), 0
for epoch in range(1000):
    if given("decay-late"):
        optimizer.param_groups[0]["lr"] = 0.01 * 0.1 ** (epoch // 900)
    for x in DataLoader(torch.ones(10**6, 3), 2):
        updates += 1
        if given("decay-at-a-step") and updates == 150:
            optimizer.param_groups[0]["lr"] /= 10
        optimizer.zero_grad()
        model(x * numbers.normal()).square().mean().backward()
        optimizer.step()
        if updates % 20_000 == 0:
            model.eval().train(not given("forget-in-a-chore"))
    with torch.no_grad():
        model.train(given("forget-eval"))(x)
    assert not (given("crash-at-last") and epoch == 999), "a typo"
    assert not given("crash"), "the checkpoint's folder is missing"
    if given("decay-at-an-end") and epoch == 0:
        optimizer.param_groups[0]["lr"] /= 10
    model.train(not given("forget"))
"""


@pytest.fixture
def ab(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(rounds, "MIN_ROUNDS", 2)
    monkeypatch.setattr(rounds, "MIN_PASSES", 2)
    write(tmp_path, TRAIN)

    def run(flag, *options):
        words = "--seconds=0.2", "--steps=160", "--max-seconds=0.1", *options
        return main(["ab", "train.py", f"train.py {flag}", *words]), "".join(capfd.readouterr())

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--forget", "after the end of epoch 1, only the candidate trains with"),
        ("--forget-in-a-chore", "after its periodic work, only the candidate"),
        ("--decay-at-a-step", "0.01 in the baseline and 0.001 in the candidate, at step 150"),
        ("--decay-at-an-end", "0.001 in the candidate, after the end of epoch 1"),
        ("--forget-eval", "only the candidate evaluates in training mode"),
        ("--crash-at-last", "a typo"),
        ("--decay-late", "0.001 in the candidate, in the last epoch"),
        ("--crash", "the checkpoint's folder is missing"),
    ],
)
def test_the_check_reaches_past_its_trace_and_across_an_epochs_end(flag, words, ab):
    status, said = ab(flag, "--fail-slower=1e9")
    assert status == Outcome.UNSOUND and words in said


@pytest.mark.slow
def test_identical_code_is_the_same_as_far_as_the_result_says(ab):
    _, said = ab("--same")
    assert "The results are the same in the first 12 steps, and the learning rates up to" in said
    assert "the training flags agree" in said and "Steps in the epoch: 500,000." in said
    assert "\r" not in said and "spent" not in said


@pytest.mark.slow
def test_a_candidate_that_needs_every_step_gets_a_real_epoch_if_that_is_short(ab, tmp_path):
    needs_all = '    assert not given("count") or updates == 400 * (epoch + 1)\n'
    write(tmp_path, TRAIN.replace("10**6", "800") + needs_all)
    status, said = ab("--count")
    assert status == 0 and "Steps in the epoch: 400." in said and "results are the same" in said
    status, said = ab("--crash-at-last")
    assert status == 1 and "a typo" in said


@pytest.mark.slow
def test_a_generator_without_a_seed_gets_one(tmp_path):
    script = write(tmp_path, TRAIN)
    assert judge(script, sb.script("train.py", "--same", cwd=tmp_path))["same"] is True


@pytest.mark.slow
def test_an_exported_variable_leads_into_the_revision(tmp_path, monkeypatch):
    top = "import os\nnotes = [open(p).read() for p in os.environ['FILES'].split(':')]\n"
    write(tmp_path, f"{top}notes.append(os.environ['DATA'])\n{TRAIN}")
    write(tmp_path, "old", "config")
    commit = "git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm a"
    subprocess.run(commit, shell=True, cwd=tmp_path, check=True)
    write(tmp_path, "new", "config"), write(tmp_path, "rows", "data")
    monkeypatch.setenv("FILES", f"{tmp_path}/data:{tmp_path}/config")
    monkeypatch.setenv("DATA", f"{tmp_path}/data")
    found = follow(sb.script("train.py", cwd=tmp_path, revision="HEAD"), 1)
    assert found["notes"] == ["rows", "old", f"{tmp_path}/data"]
