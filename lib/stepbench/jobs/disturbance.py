"""Noticing that other work took time from a measurement. Only Linux keeps these counts."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from stepbench import progress
from stepbench.errors import InputError

VARIABLE = "STEPBENCH_MAX_DISTURBANCE"
MAX_SHARE = 0.1
MIN_LOST_S = 0.05  # The kernel counts in ticks of 10 ms, and a progress bar needs a core too.
MAX_TRIES = 3
PROC = Path("/proc")

Fields = TypeVar("Fields", bound=Mapping[str, Any])

other_ranks: set[int] = set()  # their process groups, whose work is the job's own


class Counts(NamedTuple):
    """Seconds since an arbitrary start."""

    wall: float
    waited: float  # This process's threads were ready, and had no core.
    own: float  # This process group ran.
    busy: float  # Anything ran on the cores that this process may use.
    stolen: float  # A hypervisor gave those cores to another machine.


def _texts(pattern: str) -> list[str]:
    found = []
    for path in PROC.glob(pattern):
        with suppress(OSError):  # The process or thread has ended.
            found.append(path.read_text(errors="replace"))
    return found


def counts(workers: Sequence[int] = ()) -> Counts:
    """Read the counts of these workers' pids, or else of the worker that calls this.

    A worker leads a process group, which is all taken as its own work.
    """
    tick = 1 / os.sysconf("SC_CLK_TCK")
    allowed = {f"cpu{n}" for n in os.sched_getaffinity(0)} if PROC.is_dir() else set()
    rows = (line.split() for text in _texts("stat") for line in text.splitlines())
    cores = [list(map(int, row[1:9])) for row in rows if row[0] in allowed]
    groups = set(map(str, workers or (os.getpgrp(), *other_ranks)))
    threads = (
        text for pid in workers or [os.getpid()] for text in _texts(f"{pid}/task/*/schedstat")
    )
    processes = (text.rpartition(")")[2].split() for text in _texts("[0-9]*/stat"))
    return Counts(
        wall=time.monotonic(),
        waited=sum(int(text.split()[1]) for text in threads) / 1e9,
        own=tick * sum(sum(map(int, row[11:15])) for row in processes if groups & {*row[2:3]}),
        busy=tick * sum(sum(core[:3]) for core in cores),
        stolen=tick * sum(core[7] for core in cores),
    )


def share(before: Counts, after: Counts) -> float:
    """Return the share of the time between two counts that went to other work.

    Waiting for a core counts only as far as others were running, since a step may also wait for
    its own threads and loaders. Work on cores that the step does not need is not counted.
    """
    wall, waited, own, busy, stolen = (max(0.0, b - a) for a, b in zip(before, after, strict=True))
    lost = min(waited, max(0.0, busy - own)) + wall * stolen / ((busy + stolen) or 1)
    return round(min(1.0, lost / wall), 3) if lost >= MIN_LOST_S else 0.0


def limit() -> float:
    """Return the share of a measurement's time that other work may take."""
    with suppress(ValueError):
        if 0 <= (value := float(os.environ.get(VARIABLE) or MAX_SHARE)) <= 1:
            return value
    raise InputError(f"{VARIABLE} must lie between 0 and 1, such as 0.2 for 20%")


def undisturbed(measure: Callable[[], Fields]) -> Fields:
    """Call `measure` until its `disturbance` is within the limit, or else mark the best try."""
    most, tries = limit(), [measure()]
    while tries[-1]["disturbance"] > most and len(tries) < MAX_TRIES:
        progress.note(f"Other work took {tries[-1]['disturbance']:.0%} of the time; trying again.")
        tries.append(measure())
    best: Any = min(tries, key=lambda each: each["disturbance"])
    if best["disturbance"] > most:
        best.update(disturbed=True, transient=True)  # It is never reused.
    return best  # type: ignore[no-any-return]
