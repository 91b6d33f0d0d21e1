"""A script runs under the interpreter that its command line names."""

import json
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import stepbench as sb
from followed import LOOP, confined, write
from stepbench import places
from stepbench.cli import main
from stepbench.scripts import from_command_line

pytestmark = confined


def environment(folder, speed=None, stepbench=places.PACKAGE):
    """Make an environment that borrows this one's packages, and has a version of its own of one."""
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    (packages,) = folder.glob("lib/*/site-packages")
    borrowed = (each for top in site.getsitepackages() for each in Path(top).glob("*"))
    for each in borrowed:
        if "stepbench" not in each.name and each.suffix != ".pth":
            (packages / each.name).symlink_to(each)
    if stepbench:
        (packages / "stepbench").symlink_to(stepbench)
    if speed:
        (packages / "speed.py").write_text(f"SLEEP, RATE = {speed[1:]}")
        (about := packages / f"speed-{speed[0]}.dist-info").mkdir()
        (about / "METADATA").write_text(f"Name: speed\nVersion: {speed[0]}")
    return python


USES_SPEED = """
import time, speed, torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), speed.RATE)
for _ in range(10_000):
    time.sleep(speed.SLEEP)
    optimizer.zero_grad()
    model(torch.ones(2, 2)).square().sum().backward()
    optimizer.step()
"""


@pytest.mark.slow
def test_ab_runs_each_side_in_its_environment_and_says_why_one_is_slower(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    environment(tmp_path / "old", ("1.0", 0.001, 0.01))
    environment(tmp_path / "new", ("2.0", 0.05, 0.01))
    write(tmp_path, USES_SPEED)
    sides = (f"{name}/bin/python train.py" for name in ("old", "new"))
    assert main(["ab", "--markdown", "--seconds", "0.5", "--steps", "20", *sides]) == 0
    said = capsys.readouterr().out
    assert said.startswith("**slower**") and "The results are the same" in said
    assert "Packages that differ: speed 1.0 against 2.0." in said
    first_cause = said.partition("| change |")[2].splitlines()[2]
    assert "train.py:6 (time.sleep(speed.SLEEP))" in first_cause


@pytest.mark.slow
def test_a_launcher_brings_its_environment(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    environment(tmp_path / "other", ("1.0", 0, 0.01))
    write(tmp_path, USES_SPEED)
    assert main(["watch", "--json", "--seconds", "0.3", "other/bin/torchrun", "train.py"]) == 0
    assert json.loads(capsys.readouterr().out)["script"]["versions"].startswith("Python 3")


def test_an_interpreter_that_cannot_serve_gets_the_command_that_installs_stepbench(
    tmp_path, monkeypatch
):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    write(tmp_path, "import torch" + LOOP)
    older = shutil.copytree(
        places.PACKAGE, tmp_path / "older", ignore=shutil.ignore_patterns("__pycache__")
    )
    (older / "names.py").write_text("")
    for python, words in (
        ("python3.99", "there is no interpreter python3.99; .* python3.99 -m pip install /"),
        (
            environment(tmp_path / "a", stepbench=None),
            "lacks stepbench; .*/a/bin/python -m pip install /",
        ),
        (environment(tmp_path / "b", stepbench=older), "another version .* --force-reinstall"),
    ):
        with pytest.raises(sb.InputError, match=words):
            from_command_line(f"{python} train.py", cwd=tmp_path)


def test_a_plain_python_is_the_shells_unless_that_has_no_torch(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    write(tmp_path, "import torch" + LOOP)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    python = environment(tmp_path / "active")
    for folder, meant in (
        (python.parent, str(python)),
        (tmp_path / "bare/bin", None),
        (tmp_path, None),
    ):
        monkeypatch.setenv("PATH", str(folder))
        assert from_command_line("python -u train.py", cwd=tmp_path).python == meant
    assert from_command_line("PATH=active/bin python train.py", cwd=tmp_path).python == str(python)
