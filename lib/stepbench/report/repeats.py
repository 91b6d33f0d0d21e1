"""Steps that a study has timed more than once, and whether their times agree.

A case is timed as a plain loop. It may be timed again in turns with its twin, as the twin of
another case, or as a side of a comparison.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import combinations
from typing import Any, NamedTuple

import pandas as pd

from stepbench import text
from stepbench.report import words
from stepbench.report.findings import Finding
from stepbench.report.run import Entry, Run
from stepbench.results import case_stats, record
from stepbench.results.comparisons import Comparisons
from stepbench.results.frame import NOTES

# Two times of one step agree within the case's interval, held between these factors.
MIN_GAP, MAX_GAP = 1.05, 1.15
AGAIN = "measured_again"  # the field of a record that has replaced one which disagreed
COUNTS = ("ops", "bytes", "flops", "device")  # A side stores only its plain parameters, and these.
HOW = {"loop_s": "on its own", "paired_s": "in turns with its twin", "twin_s": "as a case's twin"}

Records = list[tuple[Entry, Any]]


class Reading(NamedTuple):
    """One time of a step. `place` is a comparison's side, or the column of a table of cases."""

    entry: Entry
    place: str
    seconds: float
    again: bool
    gap: float = MAX_GAP  # Another time disagrees if it is further away than this factor.

    def disagrees(self, other: "Reading") -> bool:
        shorter, longer = sorted((self.seconds, other.seconds))
        return longer > shorter * min(self.gap, other.gap)

    def __str__(self) -> str:
        how = HOW[self.place] if self.entry.kind == "results" else "in a comparison"
        return f"{text.seconds(self.seconds)} {how}" + (" (second try)" if self.again else "")


class Disagreement(NamedTuple):
    """All times of one step, of which some disagree."""

    name: str  # from the step's parameters
    readings: list[Reading]

    def unlike(self, reading: Reading) -> list[float]:
        """Return the times that disagree with this one."""
        return [other.seconds for other in self.readings if reading.disagrees(other)]

    def __str__(self) -> str:
        return f"The same step ({self.name}) took {text.listed(self.readings)}."


def _step(case: Mapping[str, Any], changed: Mapping[str, Any] | None = None) -> str:
    return record.digest([case["workload"], case["params"] | (changed or {})])


def _is_side(case: Mapping[str, Any], side: Mapping[str, Any]) -> bool:
    given = side.get("params")
    return bool(
        given
        and side.get("ops")
        and "ranks" not in case
        and given.items() <= case["params"].items()
        and all(side.get(name) == case.get(name) for name in COUNTS)
    )


def _readings(cases: Records, comparisons: Records) -> Iterator[tuple[str, Reading]]:
    """Yield each time with a digest of its step. A case's own time comes first."""
    for entry, case in cases:
        loop = case_stats.loop_time(case) or case_stats.median_time(case)
        # An interval from one process says nothing of the time in another.
        gap = min(max(loop.high / loop.value, MIN_GAP), MAX_GAP) if case.get("reruns") else MAX_GAP
        yield _step(case), Reading(entry, "loop_s", loop.value, AGAIN in case, gap)
    for entry, case in cases:
        if (times := case_stats.paired_times(case)) and case.get("twin"):
            yield _step(case), Reading(entry, "paired_s", times[0], AGAIN in case)
            yield _step(case, case["twin"]), Reading(entry, "twin_s", times[1], AGAIN in case)
    for entry, stored in comparisons:
        for row in Comparisons(stored).to_frame(baseline=True).itertuples():
            same = [case for _, case in cases if _is_side(case, stored["sides"][row.candidate])]
            if len(same) == 1:
                yield _step(same[0]), Reading(entry, row.candidate, row.step_s, AGAIN in stored)


def _name(run: Run, entries: Iterable[Entry], first: Reading) -> str:
    cases = run.table(entry for entry in entries if entry.part == first.entry.part)
    names = words.case_names(cases, ["model", "mode", "precision", "batch"])
    name = str(names[list(cases.file).index(first.entry.file)] or cases.workload[0])
    return name if first.place == "loop_s" else f"the twin of {name}"


def disagreements(run: Run, study: str, before: Iterable[Entry] = ()) -> list[Disagreement]:
    """Return the steps of one study whose times disagree. A disturbed time is marked already.

    `before` has a notebook's last execution, which stands in for the parts that are still to come.
    """
    entries = run.entries(study)
    parts = {entry.part for entry in entries}
    entries += [entry for entry in before if entry.part not in parts]
    entries.sort(key=lambda entry: entry.part)
    files = {entry.file: entry for entry in entries if entry.kind != "series"}
    read = ((entry, run.read(entry)) for entry in files.values())
    good = [(entry, r) for entry, r in read if r["status"] == "ok" and not r.get("disturbed")]
    cases = [each for each in good if each[0].kind == "results"]
    steps: dict[str, list[Reading]] = {}
    for step, reading in _readings(cases, [each for each in good if each[0].kind != "results"]):
        steps.setdefault(step, []).append(reading)
    found = []
    for readings in steps.values():
        namesakes = sum(each.place == "loop_s" for each in readings) > 1  # They may do other work.
        if any(a.disagrees(b) for a, b in combinations(readings, 2)) and not namesakes:
            found.append(Disagreement(_name(run, entries, readings[0]), readings))
    return found


def of_run(run: Run) -> list[Disagreement]:
    """Return the disagreements within each of a run's studies."""
    studies = dict.fromkeys(entry.part.partition(" ")[0] for entry in run.entries())
    return [each for study in studies for each in disagreements(run, study)]


def doubted(found: Iterable[Disagreement]) -> set[str]:
    """Return the files to measure a second time. Noise only adds time, so they have the longest."""
    longest = (max(each.readings, key=lambda reading: reading.seconds) for each in found)
    return {reading.entry.file for reading in longest if not reading.again}


def notes(found: Iterable[Disagreement]) -> dict[tuple[str, str], str]:
    """Return the words that must stand beside each of these times, by its file and its place."""
    said = {}
    for each in found:
        for reading in filter(each.unlike, each.readings):
            others = text.listed(map(text.seconds, each.unlike(reading)))
            said[reading.entry.file, reading.place] = f"also timed at {others}"
    return said


def noted(cases: pd.DataFrame, found: Iterable[Disagreement]) -> pd.DataFrame:
    """Return a table of cases with those words in its `frame.NOTES`."""
    said, columns = notes(found), {}
    for column in NOTES:
        columns[column] = [said.get((file, column.removesuffix("_note"))) for file in cases.file]
    return cases.assign(**columns)


def sentences(found: Iterable[Disagreement], part: str) -> list[str]:
    """Return the disagreements that concern a part's records, in words."""
    return [str(each) for each in found if any(r.entry.part == part for r in each.readings)]


def has_changed(finding: Finding | None, run: Run) -> bool:
    """Whether later measurements have changed which of a page's times disagree."""
    if finding is None or not finding.disagreements:
        return False
    found = disagreements(run, finding.key.partition(" ")[0])
    return any(said != sentences(found, part) for part, said in finding.disagreements.items())
