"""Measuring a few cases again in new processes, so that intervals include their variation."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from statistics import median, median_low
from typing import Any, NamedTuple

from stepbench import progress
from stepbench.errors import InputError, MeasurementError, StepbenchError, whole_number
from stepbench.results import record, store
from stepbench.results.case_stats import loop_time, paired_speedup
from stepbench.schema import Rerun
from stepbench.stats import Estimate

MIN_RERUNS, MAX_RERUNS = 4, 6
CASES_FOR_EACH = 3
DEAR = 1.25  # A case that took this many times the group's median is not run again.


class _Case(NamedTuple):
    record: record.Record
    path: Any  # where it is stored, or None
    again: Callable[[], Mapping[str, Any]]


def _ratios(first: Any, second: Any) -> Rerun:
    def ratio(figure: Callable[[Any], Estimate | None]) -> float | None:
        before, after = figure(first), figure(second)
        return after.value / before.value if before and after else None

    typical = median(second["samples"]) / median(first["samples"])
    return Rerun(median=typical, loop=ratio(loop_time), paired=ratio(paired_speedup), own=False)


def checked_count(count: int | None) -> int | None:
    if count not in (None, 0) and whole_number("reruns", count, 100) == 1:
        raise InputError("one rerun says too little about the variation; give 0, or at least 2")
    return count


class Reruns:
    """The cases that have no reruns yet. Those of one workload on one device share theirs.

    `count` is the number of reruns for each such group. By default it follows from its size.
    """

    def __init__(self, count: int | None = None) -> None:
        self._count = count
        self._groups: dict[tuple[str, str], dict[Any, _Case]] = {}

    def add(self, stored: record.Record, path: Any, again: Callable[[], Mapping[str, Any]]) -> None:
        """Note a case's record, with the function that measures it."""
        if "samples" in stored and not (stored.get("reruns") or stored.get("disturbed")):
            group = self._groups.setdefault((stored.get("workload", ""), stored["device"]), {})
            group[path or id(stored)] = _Case(stored, path, again)

    def _chosen(self, cases: list[_Case]) -> list[_Case]:
        """Return cases from all through the run, without the dearest. Some may come twice."""
        fitting = min(MAX_RERUNS, max(MIN_RERUNS, len(cases) // CASES_FOR_EACH))
        count = fitting if self._count is None else self._count
        most = DEAR * median_low(case.record.get("took_s", 0) for case in cases)
        cases = [case for case in cases if case.record.get("took_s", 0) <= most]
        return [cases[(2 * n + 1) * len(cases) // (2 * count)] for n in range(count)]

    @property
    def seconds(self) -> float:
        """About how long `take` will need."""
        groups = (list(group.values()) for group in self._groups.values())
        # A case that shared a process took less than its rerun will.
        return 1.3 * sum(case.record["took_s"] for cases in groups for case in self._chosen(cases))

    def take(self, shown: bool = True) -> None:
        """Run the reruns, and add how far they differed to every record of their group."""
        for (workload, _), group in self._groups.items():
            cases, found = list(group.values()), []
            chosen = self._chosen(cases)
            with progress.progress_bar(shown and bool(chosen), f"{workload} again", chosen) as bar:
                for case in bar:
                    with suppress(MeasurementError):
                        if not (second := case.again()).get("disturbed"):
                            found.append((case, _ratios(case.record, second)))
            for case in cases if len(found) > 1 else ():
                case.record["reruns"] = [each | {"own": of is case} for of, each in found]
                try:
                    if case.path:
                        store.write_record(case.path, case.record)
                except StepbenchError as failure:
                    progress.note(f"The reruns were not stored: {failure}.")
        self._groups = {}
