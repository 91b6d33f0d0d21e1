"""A stored case is reused only while everything that decides its time is unchanged."""

import importlib
import os
import subprocess
import sys

import pytest
import torch

import stepbench as sb
from stepbench.timing import machine
from stepbench.timing.fingerprint import Fingerprint


@pytest.fixture
def reused(tmp_path):
    def sweep(build, seconds=0.01, **options):
        rows = sb.sweep(build, {}, tmp_path / "run", seconds, name="case", **options)
        assert len(sb.load(tmp_path / "run")) == 1
        return rows.reused[0]

    return sweep


def closure(value):
    return lambda: lambda: value


def test_closure_values_the_budget_and_fresh(reused):
    assert not reused(closure(torch.zeros(3)))
    assert reused(closure(torch.zeros(3)))
    assert not reused(closure(torch.ones(3)))
    assert not reused(closure(torch.ones(3)), seconds=0.02)
    assert reused(closure(torch.ones(3)), seconds=0.01)
    assert not reused(closure(torch.ones(3)), fresh=True)


def test_flags_and_versions(reused, monkeypatch):
    assert not reused(closure(1))
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    assert not reused(closure(1))
    assert reused(closure(1))
    monkeypatch.setitem(machine.describe()["versions"], "torch", "0.1")
    assert not reused(closure(1))


def test_a_module_that_the_workload_imports(reused, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    helper = tmp_path / "reuse_helper.py"
    helper.write_text("SIZE = 1")

    def build():
        size = importlib.import_module("reuse_helper").SIZE
        if size > 100:
            raise MemoryError
        return lambda: size

    assert [reused(build), reused(build)] == [False, True]
    helper.write_text("SIZE = 1000")
    assert [reused(build), reused(build)] == [False, True]
    helper.write_text("SIZE = 10")  # It fits again, so the stored `oom` must go.
    assert not reused(build)


def test_the_same_import_from_another_checkout(reused, tmp_path, monkeypatch):
    def build():
        return importlib.import_module("twin").step

    for checkout in ("one", "two"):
        (tmp_path / checkout).mkdir()
        (tmp_path / checkout / "twin.py").write_text(f"def step(): return {checkout!r}")
        monkeypatch.syspath_prepend(tmp_path / checkout)
        assert [reused(build), reused(build)] == [False, True]


def test_files_that_are_opened_listed_or_declared(reused, tmp_path):
    data = tmp_path / "data"
    data.mkdir()
    for name in ("data/a", "opened", "declared"):
        (tmp_path / name).write_text("1")

    def build():
        os.listdir(data)
        (tmp_path / "opened").read_text()
        with open(tmp_path / "log", "a") as log:  # What it writes is no input.
            log.write("built")
        return lambda: None

    options = {"inputs": [tmp_path / "declared"]}
    assert [reused(build, **options), reused(build, **options)] == [False, True]
    for name in ("data/b", "opened", "declared"):
        (tmp_path / name).write_text("2")
        assert [reused(build, **options), reused(build, **options)] == [False, True]


CELL = """
import torch
SCALE, NAMES = 2, {"a", "b", "c"}
torch.manual_seed(0)
class Net(torch.nn.Linear):
    def forward(self, x):
        return helper(super().forward(x))
def helper(x):
    return x * SCALE
net = Net(2, 2)
def build():
    return lambda: (net(torch.ones(2)), NAMES)
"""


def digest(source, file="<cell>"):
    scope = {"__name__": "__main__"}
    exec(compile(source, file, "exec"), scope)
    return Fingerprint(scope["build"]).digest


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("= 2,", "= 3,"),
        ("x * SCALE", "x + SCALE"),
        ("helper(super", "abs(super"),
        ("seed(0", "seed(1"),
        ('"c"', '"d"'),
    ],
)
def test_an_edit_anywhere_in_a_notebook_changes_the_fingerprint(old, new):
    assert digest(CELL.replace(old, new)) != digest(CELL)


def test_the_same_cell_has_one_fingerprint_in_any_kernel():
    assert digest("# a comment\n" + CELL, "<another cell>") == digest(CELL)
    code = f"{CELL}\nfrom {Fingerprint.__module__} import Fingerprint as F\nprint(F(build).digest)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == digest(CELL)
