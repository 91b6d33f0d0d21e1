"""Steps that a study has timed more than once, and whether their times agree.

A case is timed as a plain loop. It may be timed again in turns with its twin, as the twin of
another case, or as a side of a comparison.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import pandas as pd

from stepbench import text
from stepbench.report import words
from stepbench.report.run import Entry, Run
from stepbench.results import case_stats
from stepbench.results.comparisons import Comparisons
from stepbench.results.frame import NOTES

MAX_GAP = 1.15  # Two times of one step agree within this factor.
AGAIN = "measured_again"  # the field of a record that has replaced one which disagreed
COUNTS = ("ops", "bytes", "flops", "device")  # A side stores only its plain parameters, and these.


class Reading(NamedTuple):
    """One time of a step. `place` is a comparison's side, or the column of a case's table."""

    entry: Entry
    place: str
    seconds: float
    how: str  # it was measured, in words
    again: bool


class Disagreement(NamedTuple):
    """A case's own time, and another time of the same step."""

    name: str  # the step's, from its parameters
    case: Reading
    repeat: Reading

    @property
    def slower(self) -> Reading:
        return max(self.case, self.repeat, key=lambda each: each.seconds)

    def __str__(self) -> str:
        own, other = (f"{text.seconds(r.seconds)} {r.how}" for r in (self.case, self.repeat))
        tried = " The longer is from a second try." if self.slower.again else ""
        return f"The same step ({self.name}) took {own} and {other}.{tried}"


def _is_side(case: Mapping[str, Any], side: Mapping[str, Any]) -> bool:
    given = side.get("params")
    return bool(
        given
        and side.get("ops")
        and "ranks" not in case
        and given.items() <= case["params"].items()
        and all(side.get(name) == case.get(name) for name in COUNTS)
    )


def _repeats(records: Mapping[str, tuple[Entry, Any]]) -> Iterator[tuple[list[str], Reading]]:
    """Yield each time that is not a case's plain loop, with the files of that step's cases."""
    cases = {file: stored for file, (entry, stored) in records.items() if entry.kind == "results"}
    for file, (entry, stored) in records.items():
        again = AGAIN in stored
        if entry.kind == "comparisons":
            for row in Comparisons(stored).to_frame(baseline=True).itertuples():
                side = stored["sides"][row.candidate]
                same = [name for name, case in cases.items() if _is_side(case, side)]
                yield same, Reading(entry, row.candidate, row.step_s, "in a comparison", again)
        elif times := case_stats.paired_times(stored):
            twin = stored["workload"], stored["params"] | stored.get("twin", {})
            same = [
                n for n, c in cases.items() if n != file and (c["workload"], c["params"]) == twin
            ]
            yield [file], Reading(entry, "paired_s", times[0], "in turns with its twin", again)
            yield same, Reading(entry, "twin_s", times[1], "as another case's twin", again)


def _name(run: Run, entry: Entry) -> str:
    cases = run.table(run.part(entry.part))
    names = words.case_names(cases, ["model", "mode", "precision", "batch"])
    return str(names[list(cases.file).index(entry.file)] or cases.workload[0])


def disagreements(run: Run, entries: Iterable[Entry]) -> list[Disagreement]:
    """Return the pairs of times that disagree among one study's records.

    A disturbed record is left out, as it is marked already.
    """
    read = ((entry, run.read(entry)) for entry in entries if entry.kind != "series")
    records: dict[str, tuple[Entry, Any]] = {
        entry.file: (entry, stored)
        for entry, stored in read
        if stored["status"] == "ok" and not stored.get("disturbed")
    }
    found = []
    for files, repeat in _repeats(records):
        if len(files) != 1:  # Namesakes may do other work.
            continue
        entry, case = records[files[0]]
        seconds = (case_stats.loop_time(case) or case_stats.median_time(case)).value
        if not 1 / MAX_GAP <= repeat.seconds / seconds <= MAX_GAP:
            own = Reading(entry, "loop_s", seconds, "on its own", AGAIN in case)
            found.append(Disagreement(_name(run, entry), own, repeat))
    return found


def of_run(run: Run) -> list[Disagreement]:
    """Return the disagreements within each of a run's studies."""
    studies: dict[str, list[Entry]] = {}
    for entry in run.entries():
        studies.setdefault(entry.part.partition(" ")[0], []).append(entry)
    return [each for entries in studies.values() for each in disagreements(run, entries)]


def doubted(found: Iterable[Disagreement]) -> set[str]:
    """Return the files to measure a second time. Noise only adds time, so those are the slower."""
    return {each.slower.entry.file for each in found if not each.slower.again}


def notes(found: Iterable[Disagreement]) -> dict[tuple[str, str], str]:
    """Return the words that must stand beside each of these times, by its file and its place."""
    others: dict[tuple[str, str], list[str]] = {}
    for each in found:
        for own, other in ((each.case, each.repeat), (each.repeat, each.case)):
            others.setdefault((own.entry.file, own.place), []).append(text.seconds(other.seconds))
    return {place: f"also timed at {text.listed(times)}" for place, times in others.items()}


def noted(cases: pd.DataFrame, found: Iterable[Disagreement]) -> pd.DataFrame:
    """Return a table of cases with those words in its `frame.NOTES`."""
    words_at = notes(found)
    places = {column: column.removesuffix("_note") for column in NOTES}
    return cases.assign(
        **{c: [words_at.get((f, p)) for f in cases.file] for c, p in places.items()}
    )


def sentences(found: Iterable[Disagreement], part: str) -> list[str]:
    """Return the disagreements that concern a part's records, in words."""
    return [str(each) for each in found if part in (each.case.entry.part, each.repeat.entry.part)]
