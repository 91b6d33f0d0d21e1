"""A report's queue: the order of its jobs, its time limit, and going on from there."""

import argparse
import time
from types import SimpleNamespace

import nbformat
import pytest

import simulated
import stepbench as sb
import toy_study
from cells import measure_pages
from stepbench.cli import arguments, main
from stepbench.experiments import queueing, storage, sweeping
from stepbench.processes import worker
from stepbench.report import building, findings, measuring, studies
from stepbench.report.run import Run
from stepbench.report.study import Study


@pytest.mark.parametrize(
    ("given", "seconds"),
    [("8m", 480), ("90s", 90), ("1h30m", 5400), ("1.5H", 5400), ("8 min", 480), ("01:02:03", 3723)],
)
def test_a_limit_is_read(given, seconds):
    assert arguments.time_limit(given) == seconds


@pytest.mark.parametrize("given", ["8", "8:00", "0m", "-1m", "", "soon", "infs"])
def test_an_ambiguous_limit_is_refused(given):
    with pytest.raises(argparse.ArgumentTypeError, match="with units"):
        arguments.time_limit(given)


@pytest.fixture
def clock(monkeypatch):
    """Each case takes a minute, and nothing else takes any time."""
    state = SimpleNamespace(now=0.0, order=[])
    fake = SimpleNamespace(monotonic=lambda: state.now)
    for module in (worker, queueing, storage):
        monkeypatch.setattr(module, "time", fake)
    measure = sweeping.run_packed

    def a_minute(payload, params, *others):
        state.now = min(state.now + 60, worker._end)
        found = measure(payload, params, *others)
        state.order.append(params["size"])
        return found

    monkeypatch.setattr(sweeping, "run_packed", a_minute)
    return state


def report(folder, end, monkeypatch, profile="smoke", fresh=False):
    """Two pages, whose cases have their size as their rank."""

    def build(size):
        host, _ = simulated.install()
        return lambda: host.work(0.001)

    monkeypatch.setattr(queueing, "active", queue := queueing.Queue(end))
    pages, rows = {"a": [1, 3, 5, 7, 9, 11], "b": [4, 2]}, {}
    due = list(pages)
    while due:
        for page in due:
            queue.begin(page)
            study = Study(
                page, {"out": folder, "profile": profile, "seconds": 0.01, "fresh": fresh}
            )
            grid = {"size": pages[page]}
            rows[page] = study.sweep("", build, grid, quiet=True, rank=lambda case: case["size"])
        due = queue.advance()
    queue.finish()
    return rows


def test_the_lowest_ranks_of_all_pages_come_first_and_the_rest_later(tmp_path, clock, monkeypatch):
    rows = report(tmp_path, 200, monkeypatch)
    assert clock.order == [1, 2, 3]
    assert list(rows["b"].status) == ["postponed", "ok"] and len(sb.load(tmp_path)) == 3
    rows = report(tmp_path, clock.now + 130, monkeypatch)
    assert clock.order == [1, 2, 3, 4, 5]
    assert list(rows["a"].reused) == [True, True, False, False, False, False]
    assert list(rows["a"].status) == ["ok"] * 3 + ["postponed"] * 3


def test_time_is_kept_for_the_reruns(tmp_path, clock, monkeypatch):
    report(tmp_path, 500, monkeypatch, "quick")
    cases = sb.load(tmp_path)
    assert len(cases) == 6 and (cases.reruns == 2).all()


def test_a_limit_with_room_for_one_case_always_gets_further(tmp_path, clock, monkeypatch):
    for count in (1, 2, 3):
        report(tmp_path, clock.now + 70, monkeypatch, "quick")
        assert len(sb.load(tmp_path)) == count


def test_going_on_finishes_a_fresh_run(tmp_path, clock, monkeypatch):
    report(tmp_path, 1e6, monkeypatch)
    clock.order.clear()
    report(tmp_path, clock.now + 130, monkeypatch, fresh=True)
    assert len(sb.load(tmp_path)) == 8
    report(tmp_path, 1e6, monkeypatch)
    assert clock.order == [1, 2, 3, 4, 5, 7, 9, 11]


@pytest.mark.slow
def test_a_report_that_had_no_time_is_valid_says_so_and_goes_on(tmp_path, capsys):
    options = ["--device=cpu", f"--out={(out := tmp_path / 'run')}"]
    reader = "from stepbench.report.run import Run\nprint(len(Run(out).cases('toy')), 'cases')"
    mine = toy_study.write(tmp_path / "mine.ipynb", "out = '.'", reader)
    with toy_study.shipped(tmp_path / "notebooks"):
        assert main(["report", *options, "--time=1s"]) == 0
        assert "Run the same command to go on" in capsys.readouterr().err
        assert set(Run(out).overview().status) == {"postponed"}
        assert "The time limit left" in (out / "index.html").read_text()
        assert main(["validate", f"--out={out}"]) == 0
        assert main(["report", *options, "--study=toy", f"--notebook={mine}", "--time=2h"]) == 0
    assert "2 cases" in (out / "mine.html").read_text()
    assert set(Run(out).overview().status) == {"ok"}
    assert "time limit" not in (out / "index.html").read_text()


@pytest.mark.slow
def test_no_study_fails_or_judges_a_claim_when_all_its_results_are_postponed(tmp_path):
    pages = studies.plan(None, "smoke", ["cpu"], None, {})
    shown = measure_pages(tmp_path, [page for page in pages if not page.optional], end=0)
    assert set(Run(tmp_path).overview().status) == {"postponed"}
    claims = [page.finding.claim for page in shown.values() if page.finding.claim]
    assert {claim.verdict for claim in claims} == {findings.NOT_TESTABLE}


def notebook(*cells):
    return nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))


@pytest.mark.slow
def test_pages_that_share_a_kernel_keep_their_own_variables_settings_and_failures(tmp_path):
    start = "import torch\nfrom stepbench.report.study import Study\n"
    start += "study = Study({!r}, {{'out': '.', 'profile': 'smoke'}})"
    loop = "for n in (1, 2):\n"
    loop += "    study.compute(f'{n}', lambda: {'n': n, 'on': torch.backends.cudnn.benchmark})"
    pages = {
        "dies": notebook("import os; os._exit(1)"),
        "a": notebook(start.format("a"), "torch.backends.cudnn.benchmark = True", loop),
        "b": notebook(start.format("b"), "study.compute('first', lambda: {'x': 1})['x']", loop),
        "raises": notebook("1 / 0"),
    }
    assert measuring.measure(pages, tmp_path, float("inf")) == {
        "dies": "its kernel died",
        "a": None,
        "b": None,
        "raises": "ZeroDivisionError: division by zero",
    }
    found = [Run(tmp_path).values(part) for part in ("a 1", "a 2", "b 1")]
    assert found == [{"n": 1, "on": 1}, {"n": 2, "on": 1}, {"n": 1, "on": 0}]


@pytest.mark.slow
def test_a_users_page_is_stopped_at_the_limit_and_the_report_is_valid(tmp_path):
    mine = toy_study.write(tmp_path / "mine.ipynb", "hours = 1", "import time; time.sleep(3600)")
    pages = studies.plan(None, None, None, None, {}, [mine])
    assert building.report(out := tmp_path / "run", pages, end=time.monotonic()) == []
    assert "left the page mine for later" in (out / "index.html").read_text()
    assert main(["validate", f"--out={out}"]) == 0
