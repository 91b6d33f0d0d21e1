"""Scripts through `measure`, `sweep`, `compare`, `profile` and `tune`, and `watch` and `ab`."""

import json
import subprocess

import pytest

import stepbench as sb
from checked import judge
from followed import SCRIPTS, contents, example, follow, write
from stepbench.cli import main, watch
from stepbench.processes.packing import prepared
from stepbench.results import case_stats
from stepbench.stats import Estimate
from stepbench.tuning import changes, edits, outside, search

pytestmark = pytest.mark.slow
TRAIN = """\
import argparse, time, torch
from torch.utils.data import DataLoader
parser = argparse.ArgumentParser()
for name, value in dict(batch=4, steps=10**6, lr=0.1, workers=0, rest=0.0, wait=0.0).items():
    parser.add_argument(f"--{name}", type=type(value), default=value)
args = parser.parse_args()
class Noisy(torch.utils.data.Dataset):
    def __len__(self): return 4000
    def __getitem__(self, index): return time.sleep(args.wait) or torch.randn(1, 3, 3)
loader = DataLoader(Noisy(), args.batch, shuffle=True, num_workers=args.workers)
net = torch.nn.Conv2d(1, 2, 3)
adam = torch.optim.Adam(net.parameters(), args.lr)
def batches():
    while True:
        yield from loader
for number, x in zip(range(args.steps), batches()):
    adam.zero_grad()
    net(x).square().mean().backward()
    adam.step()
    time.sleep(args.rest)
    print("step", number)
"""


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, TRAIN)
    return lambda *args: sb.script("train.py", *args)


def test_watch_passes_arguments_on_hides_the_output_and_names_the_slow_line(train, capfd):
    assert main(["watch", "--seconds", "0.3", "--json", "train.py", "--batch=6", "--rest=.05"]) == 0
    out, err = capfd.readouterr()
    found = json.loads(out)
    assert found["samples"] == 6 and "step 1" not in err
    assert (found["lines"][0]["place"], found["lines"][0]["code"]) == (
        "train.py:20",
        "time.sleep(args.rest)",
    )
    assert sum(found["phases"].values()) == pytest.approx(found["step_s"])
    assert "train.py:20" in found["findings"][0] == found["advice"][0]
    assert sum("train.py:20" in tip for tip in found["advice"]) == 1


def test_a_sweep_gives_flags_stores_and_notices_an_edit(train, tmp_path):
    def sweep():
        grid = {"batch": [2, 5, "many"]}
        return sb.sweep(train("--rest=0.02"), grid, tmp_path / "run", 0.1, progress=False)

    cases = sweep()
    assert list(cases.status) == ["ok", "ok", "error"] and "code 2" in cases.reason[2]
    assert list((cases.throughput * cases.loop_s)[:2]) == pytest.approx([2, 5])
    assert len(sb.load(tmp_path / "run")) == 3
    write(tmp_path, TRAIN.replace("square", "abs"))
    assert not sweep().reused.any()


def test_a_short_script_is_measured_within_its_steps(train, tmp_path):
    short = train("--steps=20")
    assert sb.measure(short, 30).details["covers"][1] < 20
    assert sb.profile(short, trace=tmp_path / "trace.json").top
    assert "traceEvents" in json.loads((tmp_path / "trace.json").read_text())
    found = sb.compare(train("--steps=40"), train("--steps=30"), 0.2, progress=False)
    assert (found.steps[1], found.same_results) == (29, True)


FAILURES = {
    "print('hello')": "ended without training, and called no model",
    "import torch\ntorch.optim.SGD([torch.ones(1)], 1)": "ran no backward pass",
    "input('Go on? ')": "waits for input at train.py:1",
    "import sys\nwhile not sys.stdin.readline(): pass": "waits for input at train.py:2",
    "import sys\nsys.exit('no data here')": "exited saying: no data here",
    "import os\nos._exit(3)": "exited with code 3",
    "import time\ntime.sleep(99)": "had not reached its third step",
    TRAIN.replace("10**6", "2"): "too early to measure it",
    TRAIN.replace("10**6", "9"): "ended after 8 steps",
}


@pytest.mark.parametrize("code", FAILURES, ids=FAILURES.values())
def test_a_script_that_cannot_be_measured_gets_a_message(code, tmp_path):
    with pytest.raises(sb.MeasurementError, match=FAILURES[code]):
        sb.measure(write(tmp_path, code), 1, timeout=3 if "99" in code else None)


def test_a_crash_shows_the_scripts_traceback_and_output(train, tmp_path, capfd):
    write(tmp_path, TRAIN + "    assert number < 7, 'it broke'\n")
    assert main(["watch", "train.py"]) == 1
    err = capfd.readouterr().err
    assert "AssertionError: it broke" in err and "line 22" in err and "step 7" in err
    assert "stepbench/" not in err and "runpy" not in err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["watch"], "name a script"),
        (["watch", "trian.py"], "there is no script trian.py"),
        (["watch", "--secnds", "1", "train.py"], "did you mean '--seconds'"),
        (["watch", "--workers", "2", "torchrun", "train.py"], "leave out workers"),
        (["ab", "train.py"], "give two command lines"),
        (["ab", "train.py", "train.py 'x"], "no closing quotation"),
        (["ab", "train.py", "--revisions", "a", "b"], "in a git repository"),
        (["tune"], "give a model, or a script"),
        (["tune", "--script", "train.py", "--batch", "3"], "--batch is for a model"),
    ],
)
def test_bad_arguments(words, message, train, capsys):
    assert main(words) == 2
    assert message in capsys.readouterr().err


def test_a_script_cannot_take_over_the_callers_process(train):
    with pytest.raises(sb.StepbenchError, match="do not call it yourself"):
        train()()


def test_workers_draw_other_augmentations_but_compute_the_same(train):
    assert judge(train(), train("--workers=2"))["same"] is True
    assert "lr is 0.1 in the baseline and 0.2" in judge(train(), train("--lr=0.2"))["words"]


@pytest.mark.parametrize(
    "name", ["accumulating", "adversarial", "scaled", "closure", "by_hand", "inference"]
)
def test_the_check_tells_a_script_from_a_changed_one(name, tmp_path, monkeypatch):
    monkeypatch.setenv("STEPS", "300")
    code = (SCRIPTS / f"{name}.py").read_text()
    write(tmp_path, (SCRIPTS / "toy.py").read_text().replace("ReLU", "Tanh"), "toy.py")
    write(tmp_path, code)
    baseline = prepared(example(name), {})
    assert judge(baseline, baseline)["same"] is True
    assert judge(baseline, sb.script("train.py", cwd=tmp_path))["same"] is False


def test_installed_modules_are_imported_once_and_variables_keep_their_effect(tmp_path, monkeypatch):
    write(
        tmp_path, "import os\nPID, SEEN = os.getpid(), os.getenv('LATE')", "site-packages/heavy.py"
    )
    write(tmp_path, "import os\nSEEN = os.getenv('LATE')", "site-packages/later.py")
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    monkeypatch.setattr("stepbench.scripts.command.MIN_HEAVY_MODULES", 1)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    write(tmp_path, "import os\nPID = os.getpid()", "own.py")
    top = """\
import os
os.environ["OMP_NUM_THREADS"] = "1"
import torch, heavy, own
os.environ["LATE"] = "set"
import later
notes = [heavy.PID == os.getpid(), own.PID == os.getpid(), heavy.SEEN, later.SEEN]
notes.append(torch.get_num_threads())
"""
    assert follow(write(tmp_path, top + TRAIN), 1)["notes"] == [False, True, None, "set", 1]


@pytest.mark.parametrize(
    ("code", "seen"),
    [
        ("import shutil; shutil.rmtree('runs'); SEEN = 1", 1),
        ("log = open('runs/log', 'w'); SEEN = 1", 1),
        ("import sys; SEEN = sys.argv[1:]", ["--batch=2"]),
    ],
)
def test_an_import_with_effects_is_left_to_the_script(code, seen, tmp_path, monkeypatch):
    write(tmp_path, "import os\nPID = os.getpid()", "site-packages/heavy.py")
    write(tmp_path, "import lab.part\n" + code, "site-packages/lab/__init__.py")
    write(tmp_path, "", "site-packages/lab/part.py")
    top = "import os, heavy, lab\nnotes = [heavy.PID == os.getpid(), lab.SEEN]\n"
    write(project := tmp_path / "project", top + TRAIN)
    write(project, "precious", "runs/log")
    monkeypatch.chdir(project)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    monkeypatch.setattr("stepbench.scripts.command.MIN_HEAVY_MODULES", 1)
    before = contents(project)
    assert follow(sb.script("train.py", "--batch=2"), 1)["notes"] == [False, seen]
    assert contents(project) == before


def test_sets_have_one_order_on_both_sides(tmp_path):
    write(tmp_path, "notes = list(set('abcdefghijkl'))\n" + TRAIN)
    sides = (sb.script("train.py", cwd=tmp_path, env={"SIDE": side}) for side in "ab")
    assert len({tuple(follow(side, 1)["notes"]) for side in sides}) == 1


def git(*words):
    subprocess.run(["git", "-c", "user.name=a", "-c", "user.email=a@b", *words], check=True)


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """Two commits and an edit, in a package that is on the import path, with untracked data."""
    code = """\
import os, pathlib
from pack import factor
pathlib.Path("logs/log.txt").write_text("new")
notes = [factor.VALUE, os.path.exists("added.py"), open("data/a").read(), open("../beside").read()]
"""
    (tmp_path / "beside").write_text("outside")
    write(root := tmp_path / "repo", code + TRAIN.replace("net(x)", "net(x * factor.VALUE)"))
    monkeypatch.chdir(root)
    monkeypatch.syspath_prepend(root / "src")
    for name, content in {"src/pack/__init__.py": "", ".gitignore": "data\n"}.items():
        write(root, content, name)
    git("init", "-qb", "main")
    for value in (1, 2):
        write(root, f"VALUE = {value}", "src/pack/factor.py")
        git("add", ".")
        git("commit", "-qm", "a")
        git("checkout", "-qB", "branch")
        write(root, "", "added.py")
    for name, content in {
        "src/pack/factor.py": "VALUE = 3",
        "data/a": "rows",
        "logs/log.txt": "old",
    }.items():
        write(root, content, name)
    return root


def test_each_revision_has_its_own_modules_and_the_users_untracked_data(repository):
    before = contents(repository)
    seen = [follow(sb.script("train.py", revision=r), 1)["notes"] for r in ("main", "HEAD", None)]
    assert seen == [[n, n > 1, "rows", "outside"] for n in (1, 2, 3)]
    assert contents(repository) == before
    with pytest.raises(sb.InputError, match="no revision 'mian'"):
        sb.script("train.py", revision="mian")
    with pytest.raises(sb.InputError, match=r"added\.py does not exist at the revision main"):
        sb.measure(sb.script("added.py", revision="main"))


def test_untracked_code_and_absolute_paths_do_not_lead_to_the_working_tree(repository):
    code = """\
import os, pathlib, sys
from pack.factor import VALUE
near = pathlib.Path(__file__).resolve().parents[1] / "src/pack/factor.py"
paths = near, os.environ["FILE"], sys.argv.pop().partition("=")[2]
notes = [VALUE, *(int(open(path).read()[-1]) for path in paths)]
"""
    write(repository, code + TRAIN, "tools/bench.py")
    write(repository, "VALUE = 4", "src/pack/factor/__init__.py")
    file = repository / "src/pack/factor.py"
    script = sb.script("tools/bench.py", f"file={file}", env={"FILE": file}, revision="main")
    assert follow(script, 1)["notes"] == [1, 1, 1, 1]


def test_an_editable_install_does_not_leak_the_working_tree(repository, tmp_path, monkeypatch):
    finder = f"""
    import importlib.util, sys
    class Finder:
        def find_spec(name, *_):
            if name == "renamed":
                file = "{repository}/src/pack/__init__.py"
                return importlib.util.spec_from_file_location(name, file)
    sys.meta_path.append(Finder)
    """
    write(tmp_path, finder, "site-packages/editable.py")
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    write(
        repository, "import editable\nfrom renamed.factor import VALUE as notes\n" + TRAIN, "new.py"
    )
    assert follow(sb.script("new.py", revision="main"), 1)["notes"] == 1


def test_the_gate_fails_a_branch_that_computes_something_else(repository, capfd):
    words = ["ab", "train.py", "--seconds=0.2", "--steps=10", "--fail-slower", "900", "--revisions"]
    assert main([*words, "main", "HEAD", "--json"]) == 1
    found = json.loads(capfd.readouterr().out)
    assert (found["verdict"], found["same_results"]) == ("different-results", False)
    assert found["interval"][0] <= found["speedup"] <= found["interval"][1]
    git("stash", "-q")
    assert main([*words, "HEAD", "--markdown"]) == 0
    out = capfd.readouterr().out
    assert "The results are the same" in out and "| working tree |" in out and "logs/log.txt" in out


def test_changes_reach_the_script_and_the_edits_name_its_lines(train, tmp_path):
    seen = (
        "    notes = [loader.num_workers, adam.param_groups[0]['fused'], net.weight.stride()[1]]\n"
    )
    write(tmp_path, TRAIN.replace("(1, 3, 3)", "(2, 3, 3)").replace("d(1, 2,", "d(2, 2,") + seen)
    found, build = search.surveyed(train("--wait=0.002"), 120)
    offered = {c.name: c for c in changes.applicable(found | {"bf16": True}, True, False)}
    assert next(iter(offered)).startswith("num_workers") and "fold-batch-norm" not in offered
    workers = next(iter(offered.values()))
    recipe = [workers, *(offered[n] for n in ("fused-optimizer", "channels_last", "amp-bf16"))]
    assert isinstance(build(recipe), outside.Changed)
    assert follow(build([]), 2)["notes"] == [0, None, 9]
    assert follow(build(recipe), 2)["notes"] == [workers.loader[1], True, 1]
    made = edits.written(recipe, found).split("\n\n")
    assert [edit.split(":")[1] for edit in made] == ["10", "12", "11", "18"]
    assert made[0].endswith(workers.name) and "in adam.param_groups" in made[1]
    assert made[2].endswith("net.to(memory_format=torch.channels_last)")


def test_watch_calls_noisy_only_the_interval_that_it_shows(train, monkeypatch, capfd):
    monkeypatch.setattr(case_stats.stats, "drift", lambda samples: 0)
    for high, is_noisy in ((1.04, False), (2, True)):
        monkeypatch.setattr(case_stats, "loop_time", lambda case: Estimate(1, 1 / high, high))  # noqa: B023
        assert main(["watch", "--seconds=0.1", "train.py"]) == 0
        assert ("wider than ±20%" in capfd.readouterr().out) == is_noisy


def test_watch_says_which_phases_may_lie_in_other():
    assert watch._not_found({"data": 1, "forward": 9, "optimizer": 1, "other": 9}, True) == []
    absent, partly = watch._not_found({"data": 1, "forward": 0.1, "other": 9}, True)
    assert "other: optimizer." in absent and "only in part" in partly and "forward" in partly
