"""What the benchmarks share."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple


class Result(NamedTuple):
    what: str
    target: str
    measured: str
    met: bool


def elapsed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def stepbench(*words: str) -> None:
    command = [sys.executable, "-m", "stepbench", *words]
    subprocess.run(command, check=True, capture_output=True)


def study_time(study: str, minutes: float) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        seconds = elapsed(lambda: stepbench("report", "--study", study, "--out", folder))
    what = f"`make report STUDIES={study}`"
    return Result(what, f"under {minutes * 60:.0f} s", f"{seconds:.0f} s", seconds < minutes * 60)
