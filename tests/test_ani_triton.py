"""The GPU kernels without a GPU: interpreted against the reference, and compiled."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")


def check(name, **variables):
    command = [sys.executable, Path(__file__).with_name("triton_checks.py"), name]
    return subprocess.check_output(command, env=os.environ | variables, text=True)


@pytest.mark.slow
def test_every_pass_is_right_in_the_interpreter():
    assert "atoms 0 and 1 of molecule 0 coincide" in check("interpret", TRITON_INTERPRET="1")


@pytest.mark.slow
def test_every_pass_compiles_for_ampere_and_hopper(tmp_path):
    sizes = [
        int(line.split()[-1])
        for line in check("build", TRITON_CACHE_DIR=str(tmp_path)).splitlines()
    ]
    assert len(sizes) == 16
    assert min(sizes) > 1000
