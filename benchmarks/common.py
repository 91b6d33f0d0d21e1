"""What the benchmarks share."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from stepbench import Comparison, StepbenchError, text


class Result(NamedTuple):
    what: str
    target: str
    measured: str
    met: bool


def elapsed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def measured(result: Comparison) -> str:
    times = f"{text.seconds(result.step.baseline)} against {text.seconds(result.step.candidate)}"
    wrong = "" if result.same_results else f"; {result.check}"
    return f"{text.ratio(result.speedup)} ({text.span(result.interval)}); {times}{wrong}"


def stepbench(*words: str, **variables: str) -> None:
    command = [sys.executable, "-m", "stepbench", *words]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | variables)


def install(peer: str, *needs: str) -> None:
    """A peer goes in without its own requirements, which could replace torch, and then `needs`."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    for arguments in (["--no-deps", peer], needs):
        done = subprocess.run([*pip, *arguments], capture_output=True, text=True)
        if done.returncode:
            raise StepbenchError(f"pip could not install {arguments[-1]}:\n{done.stderr[-600:]}")


def external(*path: str) -> Path:
    """Where other people's files are, if they are here at all."""
    beside = Path(__file__).parents[2] / "shared" / "data"
    return Path(os.environ.get("STEPBENCH_EXTERNAL_DATA") or beside, *path)


def study_time(study: str, minutes: float, **variables: str) -> Result:
    """With empty caches, so that kernels are compiled too."""
    with tempfile.TemporaryDirectory() as folder:
        caches = {"NUMBA_CACHE_DIR": f"{folder}/numba", "TRITON_CACHE_DIR": f"{folder}/triton"}
        words = "report", "--study", study, "--out", f"{folder}/run"
        seconds = elapsed(lambda: stepbench(*words, **caches, **variables))
    what = f"`make report STUDIES={study}`"
    return Result(what, f"under {minutes * 60:.0f} s", f"{seconds:.0f} s", seconds < minutes * 60)
