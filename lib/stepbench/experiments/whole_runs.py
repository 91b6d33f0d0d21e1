"""Measuring a script in one process: its steps, its slow lines, and then the ends of its epochs."""

from collections.abc import Callable
from contextlib import closing, suppress
from statistics import fmean, median
from typing import Any, TypeVar

from stepbench.errors import Ended, MeasurementError, Skipping
from stepbench.jobs import disturbance, remote
from stepbench.processes.worker import Worker
from stepbench.schema import CaseFields

LARGE_OTHER = 0.1  # A script that spends this share outside all phases has it traced to lines.
BLAME_LINES = "stepbench.profiling.lines:take"  # the tool that does so, for a worker to import
LINES_S = 1.0
# The shares of the budget for the steps, the ends of epochs, and the batches of one evaluation.
STEPS_SHARE, ENDS_SHARE, SAMPLE_SHARE = 0.6, 0.4, 0.2

Result = TypeVar("Result")


class Running:
    """A script's process. It is kept from job to job, since a script may take minutes to start."""

    def __init__(self, payload: bytes, timeout: float) -> None:
        self.payload, self.timeout = payload, timeout
        self._worker: Worker | None = None

    def call(self, job: Any, *args: Any) -> Any:
        """Return `job(payload, *args)`. After a failure, the next job starts the script anew."""
        self._worker = self._worker or Worker(self.payload)
        try:
            return self._worker.call(job, self.payload, *args, timeout=self.timeout)
        except MeasurementError:
            self.close()
            raise

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None


Meanwhile = Callable[[Running, CaseFields], None]


def within_its_steps(attempt: Callable[[int | None], Result]) -> Result:
    """Call `attempt` with no limit on the steps. If its loop ends, call it with their number."""
    try:
        return attempt(None)
    except MeasurementError as error:
        if (steps := error.ended_after or 0) < Ended.MIN_STEPS:
            raise
    return attempt(steps)


def _lines(script: Running, case: CaseFields) -> Any:
    """Blame about a second of steps, or as many as were timed if some of those are slow."""
    times, period = case["free_samples"] or case["samples"], case["period"]
    count = len(times)
    if fmean(times) < 1.15 * median(times):
        count = min(count, period * max(2, int(LINES_S / fmean(times) / period)))
    return within_its_steps(lambda _: script.call(BLAME_LINES, case["covers"][0], count))


def measure(
    payload: bytes, seconds: float, timeout: float, meanwhile: Meanwhile | None
) -> CaseFields:
    """Return a script's fields. `meanwhile` is called before any of its steps are skipped."""
    skipping = Skipping()

    def skipping_what_it_bears(job: Any, *args: Any) -> Any:
        nonlocal skipping
        while True:
            try:
                return script.call(job, *args, (skipping, SAMPLE_SHARE * seconds))
            except MeasurementError as error:
                if not (less := error.skipping_less()):
                    raise
                skipping = less

    def timed(limit: int | None) -> Any:
        return skipping_what_it_bears(remote.case.run, STEPS_SHARE * seconds, limit)

    with closing(Running(payload, timeout)) as script:
        case: CaseFields = disturbance.undisturbed(lambda: within_its_steps(timed))
        spent = case["loop_phases"]
        if spent.get("other", 0) > LARGE_OTHER * sum(spent.values()):
            with suppress(MeasurementError):  # The times stand.
                case["lines"] = _lines(script, case)
        if meanwhile:
            meanwhile(script, case)
        case |= skipping_what_it_bears(remote.case.explore, ENDS_SHARE * seconds)
    return case
