"""`make bench`: the runner on made-up rows, the verdicts, and the real rows at toy size."""

import getpass
import inspect
import json
import os
import signal
import socket
import subprocess
import sys
import time
import zipfile
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from pytest import approx
from torch.utils._pytree import tree_leaves

from stepbench import InputError, Unsupported
from stepbench.report import studies

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "benchmarks"))  # It holds scripts, and is no package.

import common  # noqa: E402
from common import Setting, Verdict  # noqa: E402
from figures import Figure, by_device, on_a_gpu, on_an_h100  # noqa: E402
from runner import archive, catalogue, command, privacy  # noqa: E402
from runner.schedule import Schedule  # noqa: E402

ROWS = """
import getpass, os, signal, socket, subprocess, sys, time
from pathlib import Path
import stepbench as sb
from common import Result, Row

HERE = Path(__file__).parent

def note(words):
    with open(HERE / "notes", "a") as file:
        print(words, file=file)

def notes():
    return (HERE / "notes").read_text().splitlines()

def plain():
    note("plain")
    return [Result("a | b", "under 2", "1", True), Result("c", "under 2", "3", False)]

def fine():
    note("fine")
    yield Result("fine", "any", "1", True)

def abandon():
    code = "import os, time; pid = os.fork(); print(pid, flush=True) if pid else time.sleep(600)"
    with open(HERE / "pids", "a") as file:
        subprocess.run([sys.executable, "-c", code], stdout=file, start_new_session=True)
        print(os.getpid(), file=file)

def raises():
    yield Result("first", "any", "1", True)
    user = getpass.getuser()
    raise OSError(f"{Path.home()}/x by {user} on {socket.gethostname()} in /tmp/cache_{user}")

def dies():
    abandon()
    os.kill(os.getpid(), signal.SIGKILL)

def hangs():
    abandon()
    note("hangs")
    while not (HERE / "release").exists():
        time.sleep(0.05)
    yield Result("hangs", "any", "1", True)

def refuses():
    if not (HERE / "release").exists():
        raise sb.Unsupported("it needs a file; make it")
    yield Result("refuses", "any", "1", True)

def imports():
    import no_such_peer

def meets():
    note("began")
    while notes().count("began") < 2:
        time.sleep(0.01)
    note("ended")
    yield Result("meets", "any", "1", True)

def upset():
    note("upset")
    yield Result("upset", "any", "1", notes().count("upset") > 1)

BENCHMARKS = {"plain": plain, "silent": list}
for run in (fine, raises, dies, hangs, refuses, imports, meets, upset):
    BENCHMARKS[run.__name__] = Row(run, "its question", "its target", 0)
BENCHMARKS["meets too"] = BENCHMARKS["meets"]
"""


def entry(name, **fields):
    usual = catalogue.Entry(name, "made_up", "its question", "its target", seconds=0)
    return usual._replace(**fields)


def lines_of(file):
    return file.read_text().splitlines() if file.exists() else []


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Runs made-up rows as one call of the runner does. Returns the outcomes in the archive."""
    (tmp_path / "made_up.py").write_text(ROWS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    def now():
        """Time stands still, except that 100 s pass whenever a row begins to hang."""
        return 100.0 * lines_of(tmp_path / "notes").count("hangs")

    for module in ("schedule", "process"):
        monkeypatch.setattr(
            f"runner.{module}.time", SimpleNamespace(monotonic=now, sleep=time.sleep)
        )

    def run(*entries, seconds=500, fresh=False, subject=None, timeout=1000):
        where = tmp_path / "out", "cpu", subject or {}
        options = {"end": now() + seconds, "timeout": timeout}
        schedule = Schedule(archive.Archive(*where), tmp_path, Setting(cores=4), **options)
        schedule.run([entry(each) if isinstance(each, str) else each for each in entries], fresh)
        return archive.Archive(*where).outcomes

    return run


@pytest.fixture
def setting(monkeypatch):
    return lambda **fields: monkeypatch.setenv(common.SETTING, json.dumps(fields))


def test_a_row_that_fails_loses_only_itself(bench, tmp_path, gone, capsys):
    found = bench("raises", "dies", "silent", "imports", "plain")
    assert found["raises"].verdicts == [Verdict.MET, Verdict.FAILED]
    assert "Traceback" in found["raises"].log
    assert found["dies"].lines == [
        ["its question", "its target", "its process was killed by signal 9 (Killed)", "FAILED"]
    ]
    assert found["silent"].verdicts == [Verdict.FAILED]
    assert found["imports"].verdicts == [Verdict.NOT_MEASURED]
    assert "install no_such_peer" in found["imports"].lines[0][2]
    assert found["plain"].verdicts == [Verdict.MET, Verdict.MISSED]
    assert r"| plain | a \| b | under 2 | 1 | met |" in capsys.readouterr().out
    assert [gone(int(pid)) for pid in lines_of(tmp_path / "pids")] == [True, True]


def test_a_hung_row_is_ended_and_waits_for_a_longer_timeout(bench, tmp_path, gone):
    found = bench("hangs", timeout=90)
    assert found["hangs"].verdicts == [Verdict.FAILED]
    assert "in hangs" in found["hangs"].log
    assert [gone(int(pid)) for pid in lines_of(tmp_path / "pids")] == [True, True]
    (tmp_path / "release").touch()
    assert bench("hangs", timeout=90)["hangs"].verdicts == [Verdict.FAILED]
    assert bench("hangs", timeout=200)["hangs"].verdicts == [Verdict.MET]


def test_each_call_gets_further_within_its_time(bench, tmp_path):
    rows = "hangs", entry("fine", seconds=1000)
    first = bench(*rows, seconds=100)
    assert (first["hangs"].stopped, first["hangs"].seconds) == ("time", 100)
    assert [first[name].verdicts for name in ("hangs", "fine")] == [[Verdict.NOT_MEASURED]] * 2
    # The first row would get no more time than it had, so the second runs despite its estimate.
    assert bench(*rows, seconds=100)["fine"].verdicts == [Verdict.MET]
    (tmp_path / "release").touch()
    assert bench(*rows)["hangs"].verdicts == [Verdict.MET]
    assert lines_of(tmp_path / "notes") == ["hangs", "fine", "hangs"]


def test_a_row_that_does_not_fit_gives_way_to_one_that_does(bench, tmp_path):
    assert bench(entry("plain", seconds=1000), "fine")["plain"].stopped == "time"
    assert lines_of(tmp_path / "notes") == ["fine"]


def test_results_are_reused_only_for_the_same_subject(bench, tmp_path, capsys):
    bench("fine")
    capsys.readouterr()
    assert bench("fine")["fine"].verdicts == [Verdict.MET]
    assert "| fine | fine | any | 1 | met |" in capsys.readouterr().out
    assert lines_of(tmp_path / "notes") == ["fine"]
    bench("fine", fresh=True)
    assert list(bench("plain", subject={"code": "other"})) == ["plain"]
    assert lines_of(tmp_path / "notes") == ["fine", "fine", "plain"]
    assert [path.suffix for path in (tmp_path / "out").iterdir()] == [".zip", ".zip"]


def test_the_code_digest_covers_the_library_and_the_rows(tmp_path):
    digests = {archive.code_digest(tmp_path)}
    for name in (
        "lib/stepbench/timing/clock.py",
        "benchmarks/runner/keeper.py",
        "notebooks/a.ipynb",
    ):
        (tmp_path / name).parent.mkdir(parents=True)
        for content in "ab":
            (tmp_path / name).write_text(content)
            digests.add(archive.code_digest(tmp_path))
    assert len(digests) == 7


def test_what_was_lacking_is_measured_once_it_is_there(bench, tmp_path):
    lacks = {"lacks": "it needs a peer; install it"}
    found = bench("refuses", entry("fine", **lacks), entry("plain", **lacks, runs_anyway=True))
    assert found["fine"].lines == [["its question", "its target", lacks["lacks"], "not measured"]]
    assert found["refuses"].lines[0][2:] == ["it needs a file; make it", "not measured"]
    (tmp_path / "release").touch()
    found = bench("refuses", "fine", "plain")
    assert found["refuses"].verdicts == found["fine"].verdicts == [Verdict.MET]
    assert lines_of(tmp_path / "notes") == ["plain", "fine", "plain"]


def test_only_untimed_rows_run_side_by_side(bench, tmp_path):
    found = bench("fine", entry("meets", cores=1), entry("meets too", cores=2), "plain")
    assert [outcome.beside for outcome in found.values()] == [False, True, True, False]
    assert lines_of(tmp_path / "notes") == ["fine", "began", "began", "ended", "ended", "plain"]


def test_a_miss_beside_others_is_tried_alone_only_if_the_row_allows_it(bench, tmp_path):
    found = bench(entry("upset", cores=1, again_alone=True), entry("plain", cores=1))
    assert found["plain"].verdicts == [Verdict.MET, Verdict.MISSED]
    assert found["upset"].verdicts == [Verdict.MET, Verdict.NOT_JUDGED]
    assert found["upset"].lines[1][0] == "upset, beside other rows"
    assert sorted(lines_of(tmp_path / "notes")) == ["plain", "upset", "upset"]


def test_killing_the_runner_keeps_what_ended_and_leaves_no_process(bench, tmp_path, until, gone):
    code = f"""
from pathlib import Path
from common import Setting
from runner import archive, catalogue, schedule
folder = Path({str(tmp_path)!r})
rows = [catalogue.Entry(name, "made_up") for name in ("fine", "hangs")]
schedule.Schedule(archive.Archive(folder / "out", "cpu", {{}}), folder, Setting()).run(rows)
"""
    path = os.pathsep.join(map(str, (tmp_path, ROOT / "benchmarks", ROOT / "lib")))
    with subprocess.Popen(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": path}
    ) as run:
        until(lambda: "hangs" in lines_of(tmp_path / "notes"))
        run.send_signal(signal.SIGKILL)
    until(lambda: all(gone(int(pid)) for pid in lines_of(tmp_path / "pids")))
    assert archive.Archive(tmp_path / "out", "cpu", {}).outcomes["fine"].verdicts == [Verdict.MET]


def test_the_archive_names_no_host_user_or_folder(bench, tmp_path):
    row = entry("raises", lacks=f"it needs {Path.home()}/peer", runs_anyway=True)
    bench(row, subject={"variables": {"TORCH_HOME": f"{Path.home()}/torch"}})
    with zipfile.ZipFile(next((tmp_path / "out").iterdir())) as packed:
        assert packed.namelist() == ["results.md", "results.json", "logs/raises.txt"]
        content = "".join(packed.read(name).decode() for name in packed.namelist())
    assert "benchmarks/runner/catalogue.py" in content and "by <user> on <host>" in content
    for private in (f"{Path.home()}/", f"_{getpass.getuser()}", str(tmp_path), str(ROOT)):
        assert private not in content


def test_short_names_and_domains_are_removed_too(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "g7")
    monkeypatch.setenv("USER", "al")
    monkeypatch.setenv("HOME", "/home/Al Smith")
    words = "g7.lab.example:1 al@g7 pytest-of-al in '/home/Al Smith' is also g70"
    assert privacy.anonymous(words) == "<host>:1 <user>@<host> pytest-of-<user> in '~' is also g70"


def test_a_file_of_someone_else_is_never_replaced(tmp_path):
    path = archive.Archive(tmp_path, "cpu", {}).path
    path.write_text("mine")
    with pytest.raises(InputError, match="move it away"):
        archive.Archive(tmp_path, "cpu", {})
    with archive.locked(tmp_path), pytest.raises(InputError, match="another run"):  # noqa: SIM117
        with archive.locked(tmp_path):
            pass
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "mine"


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        (["--device=cuda:0 cuda:1"], "give one device"),
        (["--timeout=-1"], "positive number"),
        (["--time=1s"], "longer TIME"),
        ([f"--out={__file__}"], "it is a file"),
    ],
)
def test_bad_input_gets_one_line(words, remedy, tmp_path):
    command = [sys.executable, ROOT / "benchmarks" / "run.py", f"--out={tmp_path}", *words]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and remedy in done.stderr and done.stderr.count("\n") == 1


def test_the_chosen_gpu_comes_first_and_a_cpu_sees_none(monkeypatch):
    monkeypatch.delenv("HIP_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert command._showing("cuda:1") == {"CUDA_VISIBLE_DEVICES": "1"}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    assert command._showing("cuda:1") == {"CUDA_VISIBLE_DEVICES": "6"}
    assert command._showing("cuda:0") == {}
    assert command._showing("cpu")["CUDA_VISIBLE_DEVICES"] == ""


def test_nothing_that_is_open_counts_as_success():
    statuses = {each: command.exit_status({Verdict.MET, each}) for each in Verdict}
    assert {each for each in Verdict if statuses[each] == 1} == {"MISSED", "FAILED"}
    assert {each for each in Verdict if statuses[each] == 3} == {"unsettled", "not measured"}


def test_a_target_is_judged_by_the_whole_interval():
    figure = Figure.of([1, 2, 4])  # The logarithms have a deviation of ln 2, and t is 4.303.
    assert figure == approx((2, 2 / 2 ** (4.303 / 3**0.5), 2 * 2 ** (4.303 / 3**0.5)), rel=1e-3)
    assert Figure(8, 1, 64).over(Figure(1, 1 / 16, 16)) == approx((8, 8 / 32, 8 * 32))
    figure = Figure(1.01, 0.995, 1.025)
    assert figure.within(0.95, 1.05) == Verdict.MET
    assert figure.within(0.98, 1.02) == figure.within(1) == Verdict.UNSETTLED
    assert figure.within(1.03) == figure.within(most=0.99) == Verdict.MISSED


@pytest.mark.parametrize(
    ("fields", "judged"),
    [
        ({"device": "cuda", "card": "NVIDIA H100 80GB HBM3"}, [on_a_gpu, on_an_h100, by_device]),
        ({"device": "cuda", "card": "NVIDIA H100 80GB HBM3", "toy": True}, []),
        ({"device": "cuda", "card": "Tesla T4"}, [on_a_gpu]),
        ({"device": "cpu"}, [by_device]),
        ({"device": "cpu", "toy": True}, []),
    ],
)
def test_a_target_is_judged_only_where_it_was_set(setting, fields, judged):
    setting(**fields)
    for rule in (on_a_gpu, on_an_h100, by_device):
        assert rule(Verdict.MET) == (Verdict.MET if rule in judged else Verdict.NOT_JUDGED)


def test_the_stopwatch_waits_for_the_device_and_takes_turns(monkeypatch):
    stopwatch, clock, order = import_module("stopwatch"), SimpleNamespace(now=0, queued=0), []

    def launch(name, seconds):
        order.append(name)
        clock.queued += seconds

    def wait():
        clock.now, clock.queued = clock.now + clock.queued, 0

    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(torch.cpu, "synchronize", wait)
    steps = {"a": lambda: launch("a", 2), "b": lambda: launch("b", 5)}
    assert stopwatch.in_turns(steps, 4, 2) == {"a": [2, 2], "b": [5, 5]}
    assert "".join(order).endswith("aaabbaaa")


def test_a_disturbed_try_is_no_part_of_a_cases_cost(setting, monkeypatch):
    agreeing, shares = import_module("agreeing"), [0.5, 0, 0, 0.5]

    def measure(*_, **__):
        assert agreeing.disturbance.limit() == 1  # Otherwise it would try again by itself.
        share, pool = shares.pop(0) if shares else 0, agreeing.sharing._pool
        details = {"first_step_s": None if pool.met else 1, "free_samples": []}
        pool.met += 1
        clock.now += 61 if share else 3
        return SimpleNamespace(details=details | {"disturbance": share}, samples=[1], loop=1)

    clock = SimpleNamespace(now=0)
    setting(device="cpu")
    monkeypatch.setenv("STEPBENCH_MAX_DISTURBANCE", "0.1")
    monkeypatch.setattr(agreeing, "measure", measure)
    monkeypatch.setattr(agreeing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    fresh, shared, _ = agreeing.case_cost()
    assert fresh.measured == shared.measured == Figure(2, 2, 2).words(agreeing.text.seconds)
    shares += [0.5] * 12
    with pytest.raises(agreeing.sb.StepbenchError, match="disturbed every try"):
        list(agreeing.case_cost())


def test_a_speed_counts_only_against_cuaev_and_with_its_values(setting):
    setting(device="cuda", card="H100")
    speed, times = import_module("against_cuaev").speed, {"ours": [1, 1], "theirs": [3, 3]}
    assert speed("", "cuAEV", times, 2, 1e-6).verdict == Verdict.MET
    assert speed("", "cuAEV", times, 4, 1e-6).verdict == Verdict.MISSED
    assert speed("", "cuAEV", times, 2, float("nan")).verdict == Verdict.MISSED
    assert speed("", "our reference", times, 2, 1e-6).verdict == Verdict.REPORTED


def test_a_crash_or_a_doubt_of_the_check_catches_no_mistake():
    mistakes = import_module("mistakes")
    kinds = ["different"] * 8 + ["unchecked", "error", "unsupported"]
    answers = [mistakes.Answer("case", kind, "words") for kind in kinds]
    assert mistakes.share_of(answers, "different", "", 90)[2:] == ("8 of 10", False)
    assert mistakes.share_of(answers[-1:], "different", "", 90).verdict == Verdict.NOT_MEASURED
    verdicts = [line.verdict for line in mistakes.exceptions(answers, "different")]
    assert verdicts == [Verdict.REPORTED, Verdict.FAILED, Verdict.NOT_MEASURED]


def test_crashes_do_not_make_a_wrong_answer_of_the_check_rare():
    mistakes = import_module("mistakes")
    answers = [mistakes.Answer("case", kind, "words") for kind in ["same"] + ["error"] * 39]
    assert mistakes.share_of(answers, "same", "", 0, 5)[2:] == ("1 of 1", False)
    assert mistakes.share_of(answers[1:], "same", "", 0, 5).verdict == Verdict.NOT_MEASURED


@pytest.mark.parametrize(
    ("children", "verdict"),
    [
        (["", "<skipped message='two GPUs'/>"], Verdict.MET),
        (["", "<failure/>"], Verdict.MISSED),
        (["<error/>"], Verdict.MISSED),
        (["<skipped message='a GPU'/>"], Verdict.NOT_MEASURED),
    ],
)
def test_skipped_gpu_tests_prove_nothing(children, verdict, tmp_path):
    cases = "".join(f"<testcase name='a'>{child}</testcase>" for child in children)
    (report := tmp_path / "tests.xml").write_text(f"<testsuite>{cases}</testsuite>")
    assert import_module("working").summary_of_tests(report).verdict == verdict


def test_a_peer_is_installed_only_into_the_projects_environment(monkeypatch):
    monkeypatch.setattr(sys, "prefix", "/usr")
    common.install("torch>=2", "numpy")
    with pytest.raises(Unsupported, match="pip install --no-deps 'torch<1' && pip install numpy"):
        common.install("torch<1", "numpy")


def test_every_row_is_listed_once_and_the_untimed_ones_come_first():
    entries = catalogue.entries()
    names = [each.name for each in entries]
    assert len(set(names)) == len(names) and not [name for name in names if name.endswith(".py")]
    assert {f"smoke-{study}" for study in studies.shipped()} <= set(names)
    assert {"identical", "planted", "uneven", "mistakes"} <= set(names)
    kinds = [(each.plain, not each.cores) for each in entries]
    assert kinds == sorted(kinds)
    h100 = command.room({"cores": 16, "memory_gib": 126}, 79 * 2**30)
    assert sum(each.cores for each in entries) <= h100  # There they all start at once.
    assert all(each.what and each.target for each in entries if not each.plain)


def after_training(model, precision, change, steps):
    """Return the weights, the buffers and the weights' average after some plain steps."""
    torch.manual_seed(0)
    step = import_module("planted").build(model, precision, change)
    for _ in range(steps):
        step()
    held = inspect.getclosurevars(step).nonlocals
    kept = inspect.getclosurevars(inspect.unwrap(held["average"])).nonlocals
    average = list(kept["ema"].parameters()) if model == "transformer" else kept["ema"]
    state = [kept["model"].state_dict(), held["temperature"], average]
    return torch.cat([each.detach().flatten().float() for each in tree_leaves(state)])


@pytest.mark.release
@pytest.mark.parametrize(("table", "steps"), [("CPU_MISTAKES", 40), ("GPU_MISTAKES", 3)])
def test_each_planted_mistake_changes_what_training_computes(table, steps, setting):
    setting(toy=True)
    without_effect = []
    for group, names in getattr(import_module("mistakes"), table).items():
        if group == ("resnet", "amp-bf16"):  # It has fp32's mistakes, and takes a CPU minutes.
            continue
        right = after_training(*group, "", steps)
        assert torch.equal(right, after_training(*group, "identical", steps))
        for name in names:
            if (after_training(*group, name, steps) - right).abs().max() < 1e-6:
                without_effect.append((*group, name))
    assert without_effect == []


def at_toy_size(folder, *words):
    """Run the command as on a host where stepbench is not on the path. Return the stored rows."""
    environ = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environ |= {"OMP_NUM_THREADS": "1"}
    command = [sys.executable, ROOT / "benchmarks" / "run.py", "--toy", f"--out={folder}", *words]
    done = subprocess.run(command, env=environ, capture_output=True, text=True)
    assert done.returncode in (0, 3), done.stdout + done.stderr
    (path,) = folder.iterdir()
    with zipfile.ZipFile(path) as packed:
        rows = json.loads(packed.read("results.json"))["rows"]
    return {name: [line[3] for line in row["lines"]] for name, row in rows.items()}


@pytest.mark.slow
def test_the_command_on_a_cpu_leaves_the_gpu_tests_open(tmp_path):
    found = at_toy_size(tmp_path, "--device=cpu", "--only=gpu-tests")
    assert found == {"gpu-tests": ["not measured"]}


@pytest.mark.release
def test_every_row_runs_at_toy_size(tmp_path):
    found = at_toy_size(tmp_path, "--device=cpu")
    assert set(found) == {each.name for each in catalogue.entries() if not each.plain}
    silent = {name for name, verdicts in found.items() if set(verdicts) == {"not measured"}}
    assert silent - {"smoke-community"} == {"gpu-tests", "gpt-mfu-compiled"}
