"""The GPU kernels without a GPU: interpreted against the reference, and compiled."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton"),
]
release = pytest.mark.release


def run(*words, **variables):
    command = [sys.executable, Path(__file__).with_name("triton_checks.py"), *map(str, words)]
    done = subprocess.run(command, env=os.environ | variables, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize(
    "checks", ["interpret,refuse,work", pytest.param("lists,thorough", marks=release)]
)
def test_the_search_and_every_pass_are_right_in_the_interpreter(checks):
    run(checks, TRITON_INTERPRET="1")


@release
def test_torchanis_golden_vectors_in_the_interpreter(external):
    run("golden", external / "molecules/aev_golden.npz", TRITON_INTERPRET="1")


@pytest.mark.parametrize(
    ("capability", "real"),
    [
        (90, "fp32"),
        pytest.param(80, "fp32", marks=release),
        pytest.param(90, "fp64", marks=release),
        pytest.param(80, "fp64", marks=release),
    ],
)
def test_nothing_spills_on_ampere_and_hopper(tmp_path, capability, real):
    lines = run("build", capability, real, TRITON_CACHE_DIR=str(tmp_path)).splitlines()
    search, *passes = map(json.loads, lines)
    assert [each["exchanges in loops"] for each in passes] == [[0, 0]] * 4
    for facts in (search, *passes):
        assert facts["target"].startswith(f"sm_{capability}")
        assert facts["local bytes"] == [0, 0, 0]  # the stack frame, spill stores and spill loads
        # A constant that passed through float32 would cost float64 half its digits.
        assert bool(facts["float32 constants"]) == (real == "fp32")
