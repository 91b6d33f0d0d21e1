"""The command line and the Makefile."""

import io
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import stepbench as sb
from stepbench.cli import main
from stepbench.results import store

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(("encoding", "unit"), [("ascii", r"\N{MICRO SIGN}s"), ("utf-8", "µs")])
def test_any_console_gets_the_table_and_the_exit_status(tmp_path, monkeypatch, encoding, unit):
    case = {"workload": "own", "params": {}, "status": "ok", "samples": [1e-5] * 5}
    store.write_json(tmp_path / "größe" / "results" / "a.json", case | {"environment": {}})
    console = io.TextIOWrapper(io.BytesIO(), encoding)
    monkeypatch.setattr(sys, "stdout", console)
    assert main(["compare", *[str(tmp_path / "größe")] * 2, "--fail-slower=5"]) == 0
    console.seek(0)
    assert f"10.0 {unit}" in console.read()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("run resnet18 resnet81", "unknown model 'resnet81'; did you mean 'resnet18'?"),
        ("run resnet18 --precision fp32,fp166", "did you mean 'fp16'?"),
        ("run resnet18 --mode trian", "did you mean 'train'?"),
        ("run resnet18 --device cpuu", "did you mean 'cpu'?"),
        ("run resnet18 --device cuda:99", "torch sees no device 'cuda:99'"),
        ("run resnet18 --bacth 3", "did you mean '--batch'?"),
        ("run resnet18 --batch 0", "batch must be a whole number from 1"),
        ("run resnet18 --batch 1.5", "not a list of whole numbers"),
        ("run resnet18 --seconds 0", "seconds must be a positive number"),
        ("run vit_b_16 --size 100", "a multiple of 16"),
        ("report --study cnnn", "did you mean 'cnn'?"),
        ("report --profile quik", "did you mean 'quick'?"),
        ("report --model vgg61", "did you mean 'vgg16'?"),
        ("report --precision hlaf", "did you mean 'half'?"),
        ("reprot", "did you mean 'report'?"),
        ("render", "run `make report` first"),
        ("validate", "run `make report` first"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(command, words, tmp_path, capsys):
    assert main([*command.split(), "--out", str(tmp_path / "run")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
    assert not (tmp_path / "run").exists()


def test_run_measures_prints_and_resumes(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    command = "run squeezenet1_1 --mode infer --precision fp32,tf32 --batch 1,2 --size 32"
    argv = [*command.split(), "--device", "cpu", "--seconds", "0.02", "--out", str(tmp_path)]
    assert main(argv) == 0
    printed = capsys.readouterr()
    assert "GFLOP/s" in printed.out
    assert "unsupported: tf32" in printed.out
    assert "4/4" in printed.err
    assert "left" in printed.err
    done = sb.load(tmp_path).query("status == 'ok'")
    assert done.flops.iloc[1] == 2 * done.flops.iloc[0]
    assert main(argv) == 0
    assert capsys.readouterr().out.count("reused from") == 4


def test_windows_is_sent_to_wsl(monkeypatch, capsys):
    monkeypatch.setattr(sys, "platform", "win32")
    assert main(["doctor"]) == 2
    assert "run it in WSL" in capsys.readouterr().err


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "stepbench", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "stepbench.cli" in imported
    assert not imported & {"torch", "pandas", "numpy"}


def make(*words):
    command = ["env", "-u", "MAKEFLAGS", "BATCH=7", "make", "--no-print-directory", *words]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def test_make_alone_prints_help():
    assert make().stdout.startswith("make report")


def test_make_passes_variables_as_text():
    out = "it's; $(x) `y`"
    printed = make("-n", "report", "MODELS=a b", f"OUT={out}", "FRESH=1").stdout
    words = shlex.split(printed.replace("\\\n", "").splitlines()[-1])
    assert words[3:] == ["report", "--model=a b", f"--out={out}", "--fresh"]


def test_make_refuses_a_misspelt_variable():
    assert "unknown variable MODEL;" in make("-n", "report", "MODEL=resnet18").stderr
