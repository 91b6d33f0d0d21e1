"""Taking a study's measurements, as far as this execution of its page may go."""

import json
import math
import os
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, Self

from stepbench import progress
from stepbench.errors import OUT_OF_TIME, MeasurementError, StepbenchError
from stepbench.experiments import storage
from stepbench.experiments.reruns import Reruns
from stepbench.experiments.storage import Request
from stepbench.processes import sharing
from stepbench.report.repeats import AGAIN
from stepbench.report.run import Listed
from stepbench.results.record import POSTPONED

Rank = float | Callable[[Mapping[str, Any]], float]
VARIABLE = "STEPBENCH_PASS"  # in which a report gives a kernel its `Pass`
RERUN_SHARE = 0.25  # At most this share of the time that is left is kept back for reruns.


class Pass(NamedTuple):
    """The terms of one execution of a page. In JupyterLab they are these defaults."""

    since: str | None = None  # when the run began; what it has measured is not measured again
    below: float = math.inf  # Only lower ranks are measured.
    end: float = math.inf  # by `time.monotonic`

    @classmethod
    def current(cls) -> Self:
        return cls(*json.loads(os.environ.get(VARIABLE, "[]")))


class _OutOfTime(BaseException):
    """It ends a measurement as Ctrl-C does, so that nothing of it is stored."""


def _expire(*_: object) -> None:
    raise _OutOfTime


def _until(end: float, produce: Callable[[], Mapping[str, Any]]) -> Mapping[str, Any]:
    """Call `produce`, and interrupt it at `end`."""
    if end == math.inf:
        return produce()
    left = end - time.monotonic()
    if left <= 0:
        raise _OutOfTime
    before = signal.signal(signal.SIGALRM, _expire)
    signal.setitimer(signal.ITIMER_REAL, min(left, 1e8))
    try:
        return produce()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def _rerun(end: float, request: Request) -> Mapping[str, Any]:
    try:
        return _until(end, request.produce)
    except _OutOfTime:
        raise MeasurementError("timeout", OUT_OF_TIME) from None


def _company(request: Request, device: str) -> tuple[Any] | None:
    """Return what requests must have alike to share a process, or None if this one shares none."""
    params = request.params
    if str(params.get("device", device)).startswith("cuda") and params.get("workers", 1) == 1:
        return (params.get("cudnn_benchmark"),)  # cuDNN keeps a kernel, however it was chosen.
    return None


def measure_again(firsts: Sequence[tuple[Request, Mapping[str, Any]]], device: str) -> None:
    """Replace each request's stored result with a second try, unless that fails or has no time."""
    for company, alike in groupby(firsts, lambda each: _company(each[0], device)):
        with suppress(_OutOfTime), sharing.shared(company is not None):
            for request, first in alike:
                progress.note("Two times of one step disagree; measuring the longer one again.")
                fields = (request.fields or {}) | {AGAIN: True}
                if "reruns" in first:  # They show how far its group varies.
                    fields["reruns"] = [each | {"own": False} for each in first["reruns"]]
                limited = partial(_until, Pass.current().end, request.produce)
                storage.replace(request._replace(produce=limited, fields=fields), first["key"])


def obtain(
    title: str, requests: Sequence[Request], rank: Rank, device: str, fresh: bool, reruns: bool
) -> list[Listed]:
    """Reuse or measure these requests, the lowest rank first, and list them for their plan.

    One that the pass leaves for later is listed as postponed.
    """
    terms, again = Pass.current(), Reruns(None if reruns else 0)
    most_for_reruns = RERUN_SHARE * (terms.end - time.monotonic())
    ranks = {each.path: rank(each.params) if callable(rank) else rank for each in requests}

    def one(request: Request) -> Listed:
        assert request.path
        own_rank, end = ranks[request.path], -math.inf
        if own_rank < terms.below:
            end = terms.end - min(again.seconds, most_for_reruns)
        limited, began = partial(_until, end, request.produce), time.monotonic()
        try:
            kept = storage.obtain(request._replace(produce=limited, fresh=fresh, since=terms.since))
        except _OutOfTime:
            left = {"status": POSTPONED, "reason": OUT_OF_TIME, "rank": own_rank}
            left["tried_s"] = round(time.monotonic() - began, 1) if began < end else 0
            return Listed(request.path.name, False, (request.fields or {}) | left)
        if kept.file is None:  # A page shows only what is stored.
            raise StepbenchError(f"{title} was not stored; free some space and run again to resume")
        if kept.traceback:
            progress.note(kept.traceback)
        again.add(kept.record, kept.path, partial(_rerun, terms.end, request))
        return Listed(kept.file, kept.reused and not storage.is_since(kept.record, terms.since))

    listed: dict[Path | None, Listed] = {}
    ordered = sorted(requests, key=lambda each: ranks[each.path])
    with progress.progress_bar(bool(requests), title, ordered) as bar:
        for company, alike in groupby(bar, partial(_company, device=device)):
            with sharing.shared(company is not None):
                listed |= {each.path: one(each) for each in alike}
    again.take(time.monotonic() < terms.end)
    return [listed[each.path] for each in requests]
