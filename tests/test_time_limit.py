"""A report's time limit: the order of its measurements, and going on from there."""

import argparse
import math
import os
import signal
import time
from dataclasses import replace
from json import dumps
from types import SimpleNamespace
from unittest.mock import patch

import pytest

import stepbench as sb
import toy_study
from stepbench.cli import arguments, main
from stepbench.experiments import storage, sweeping
from stepbench.report import building, passes, schedule, studies
from stepbench.report.missing import Missing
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


class Machine:
    """Runs reports by a fake clock. A case takes a minute, and drawing a page 10 s."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.now, self.alarm = folder, 0.0, math.inf
        self.order, self.executed, self.slow = [], [], {}
        self.state, self.outcomes = None, {}
        fake = SimpleNamespace(monotonic=lambda: self.now)
        for module in (passes, schedule, storage):
            monkeypatch.setattr(module, "time", fake)
        monkeypatch.setattr(signal, "setitimer", self.set_alarm)
        monkeypatch.setattr(schedule, "drawing_seconds", lambda: 10)
        monkeypatch.setattr(storage, "now", lambda: f"2030-01-01T{self.now:09.0f}Z")
        self.case = sb.measure(lambda: lambda: None, 0.01).details
        monkeypatch.setattr(sweeping, "run_packed", self.measure)

    def set_alarm(self, _, seconds):
        self.alarm = self.now + seconds if seconds else math.inf

    def measure(self, payload, params, *others):
        self.now += self.slow.get(params["size"], 60)
        if self.now > self.alarm:
            self.now = self.alarm
            signal.raise_signal(signal.SIGALRM)
        self.order.append(params["size"])
        return dict(self.case)

    def execute(self, page, terms, end):
        self.executed.append(page.name)
        study = Study(page.name, {"out": self.folder, "fresh": self.state.fresh} | page.parameters)
        with patch.dict(os.environ, {passes.VARIABLE: dumps(terms)}):
            try:
                study.sweep("", build, {"size": SIZES[page.name]}, rank=lambda case: case["size"])
            except Missing as missing:
                assert "time limit" in str(missing)
        self.now += 10
        return {"cells": []}

    def report(self, seconds, profile="smoke", fresh=False):
        """Run a command, and return the status of each case by its size."""
        if fresh or self.state is None:
            self.now += 1
            self.state = schedule.Unfinished("", fresh, storage.now())
            self.outcomes = {}
        end = self.now + seconds
        page = studies.Page("", "", "", {"profile": profile, "seconds": 0.01})
        pages = [replace(page, name=name, title=name, study=name) for name in SIZES]
        order = schedule.Schedule(self.folder, self.state, self.outcomes, self.execute, end)
        order.measure(pages, in_passes=True)
        assert self.now + 10 <= end  # The summary is still to be drawn.
        cases = Run(self.folder).cases()
        return dict(zip(cases["size"], cases.status, strict=True))


SIZES = {"a": [5, 1, 2, 7], "b": [4, 2.5, 1.5]}  # Each is also its case's rank.


def build(size):
    return lambda: None


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


def test_without_a_limit_each_page_is_executed_once(machine):
    assert set(machine.report(math.inf).values()) == {"ok"}
    assert machine.executed == ["a", "b"]


def test_the_main_results_of_all_pages_come_first_and_the_rest_later(machine):
    statuses = machine.report(250)
    assert machine.order == [1, 1.5, 2]
    assert [size for size, status in statuses.items() if status != "ok"] == [5, 7, 4, 2.5]
    assert len(sb.load(machine.folder)) == 3 and machine.now > 230
    machine.report(1000)
    assert machine.order == [1, 1.5, 2, 2.5, 5, 7, 4]
    assert not Run(machine.folder).cases().reused.any()  # They are all of one run.
    assert machine.state.rank_left == {}


@pytest.mark.parametrize("profile", ["smoke", "quick"])
def test_a_limit_with_room_for_one_case_always_gets_further(machine, profile):
    for count in range(1, 8):
        machine.report(100, profile)
        assert len(sb.load(machine.folder)) == count


def test_a_measurement_that_is_longer_than_the_limit_holds_up_no_other_page(machine, capsys):
    machine.slow[1] = 500
    for _ in range(4):
        statuses = machine.report(100)
    assert machine.order == [1.5, 2.5, 4] and statuses[1] == "postponed"
    assert machine.executed.count("a") == 1
    assert "a needs a longer limit" in capsys.readouterr().err
    assert set(machine.report(1000).values()) == {"ok"}


def test_a_short_limit_still_takes_each_pages_main_result_first(machine):
    machine.slow = dict.fromkeys([*SIZES["a"], *SIZES["b"]], 5)
    machine.report(70)
    assert machine.executed == ["a", "b", "a"] and machine.order[:2] == [1, 1.5]


def test_a_limit_that_one_pass_would_use_up_goes_page_by_page(machine):
    machine.slow = dict.fromkeys([*SIZES["a"], *SIZES["b"]], 1)
    machine.report(40)
    assert machine.executed == ["a", "b"] and len(machine.order) == 7


def test_a_measurement_that_was_cut_off_after_others_does_not_take_the_next_command(machine):
    machine.slow = {1: 5, 1.5: 5, 2: 500}
    machine.report(100)
    before = len(machine.order)
    machine.report(100)
    assert len(machine.order) > before


def test_time_is_kept_for_the_reruns(machine, monkeypatch):
    monkeypatch.setitem(SIZES, "a", [1 + n / 100 for n in range(20)])
    machine.report(1000, "quick")
    cases = sb.load(machine.folder)
    assert 10 < len(cases) < 20 and (cases.reruns == 4).all()


def test_going_on_finishes_a_fresh_run(machine):
    machine.report(math.inf)
    machine.order.clear()
    machine.report(160, fresh=True)
    assert len(sb.load(machine.folder)) == 7
    machine.report(1000)
    assert machine.order == [1, 1.5, 2, 2.5, 5, 7, 4]


def test_a_real_measurement_is_stopped_at_the_limit(tmp_path, monkeypatch):
    monkeypatch.setenv(passes.VARIABLE, dumps(passes.Pass(end=time.monotonic() + 1)))
    with pytest.raises(Missing, match="the time limit came first"):
        Study("mine", {"out": tmp_path}).compute("", lambda: time.sleep(3600))
    assert list(Run(tmp_path).overview().status) == ["postponed"]
    assert not any(tmp_path.glob("series/*"))


@pytest.mark.slow
def test_a_report_that_had_no_time_is_valid_says_so_and_goes_on(tmp_path, capsys):
    reader = "from stepbench.report.run import Run\nprint(len(Run(out).cases('toy')), 'cases')"
    mine = toy_study.write(tmp_path / "mine.ipynb", "out = '.'", reader)
    out = tmp_path / "run"
    command = ["report", "--device=cpu", "--study=toy", f"--notebook={mine}", f"--out={out}"]
    with toy_study.shipped(tmp_path / "notebooks"):
        assert main([*command, "--time=1s"]) == 0
        assert "Run the same command to go on" in capsys.readouterr().err
        assert "The time limit left" in (out / "index.html").read_text()
        assert main(["validate", f"--out={out}"]) == 0
        assert main([*command, "--time=2h"]) == 0
    assert "Going on with the run" in capsys.readouterr().err
    assert "2 cases" in (out / "mine.html").read_text()
    assert set(Run(out).overview().status) == {"ok"} and not Run(out).overview().reused.any()
    assert "time limit" not in (out / "index.html").read_text()
    assert not (out / schedule.FILE).exists()


@pytest.mark.parametrize("changed", [None, "a.npy", "home/net.py"])
def test_a_report_goes_on_only_while_its_files_are_unchanged(
    tmp_path, monkeypatch, capsys, changed
):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(building, "_measure", interrupt)
    mine = toy_study.write(tmp_path / "home/mine.ipynb", "n = 1", f"open('{tmp_path}/a.npy')")
    for name in ("a.npy", "home/net.py"):
        (tmp_path / name).write_text("1")
    for _ in range(2):
        assert main(["report", f"--notebook={mine}", f"--out={tmp_path / 'run'}"]) == 130
        if changed:
            (tmp_path / changed).write_text("22")
    said = capsys.readouterr().err
    assert ("py has changed" in said, "Going on" in said) == (bool(changed), not changed)


@pytest.mark.slow
def test_a_users_page_is_stopped_at_the_limit_and_the_report_is_valid(tmp_path, monkeypatch):
    monkeypatch.setattr(schedule, "drawing_seconds", lambda: 0)
    mine = toy_study.write(tmp_path / "mine.ipynb", "hours = 1", "import time; time.sleep(3600)")
    pages = studies.plan(None, None, None, None, {}, [mine])
    assert building.report(out := tmp_path / "run", pages, end=time.monotonic() + 3) == []
    assert "left the page mine for later" in (out / "index.html").read_text()
    assert main(["validate", f"--out={out}"]) == 0
