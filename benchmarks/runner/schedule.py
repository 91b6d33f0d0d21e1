"""Running rows in their order within a time limit, and going on from what an archive holds."""

import json
import math
import time
from dataclasses import dataclass, field
from pathlib import Path

from common import SETTING, Setting, Verdict
from runner.archive import Archive, Outcome
from runner.catalogue import Entry
from runner.privacy import anonymous
from runner.process import ENDING_S, Process

POLL_S = 0.05
MORE_TIME = 1.2  # A row that was stopped starts again only if it gets this many times as long.
PLAIN_TIMEOUT_S = 4 * 3600.0
WAITING = "it has not run yet; the same command goes on from here"
# A row that times nothing must not wait for a quiet machine, nor spin on the others' cores.
SIDE_BY_SIDE = {"STEPBENCH_MAX_DISTURBANCE": "1", "OMP_NUM_THREADS": "1"}


def _line(entry: Entry, words: str, verdict: str) -> list[str]:
    return [entry.what, entry.target, words, verdict]


def _doubted(line: list[str]) -> list[str]:
    """A miss that may be the fault of other rows is left open until its row has run alone."""
    what, target, words, verdict = line
    if verdict != Verdict.MISSED:
        return line
    return [f"{what}, beside other rows", target, words, Verdict.UNSETTLED]


@dataclass
class _Running:
    entry: Entry
    process: Process
    beside: bool = False


@dataclass
class Schedule:
    """One call of the runner.

    Attributes:
        archive: Where each outcome goes as its row ends.
        scratch: The folder for the rows' temporary files.
        setting: What the rows are told. Its `cores` are those of all rows together.
        variables: Environment variables for every row.
        end: When the rows must have stopped, by `time.monotonic`.
        timeout: The seconds after which any row counts as hung, in place of its own limit.
    """

    archive: Archive
    scratch: Path
    setting: Setting
    variables: dict[str, str] = field(default_factory=dict)
    end: float = math.inf
    timeout: float | None = None
    _running: list[_Running] = field(default_factory=list)
    _started: int = 0

    def run(self, entries: list[Entry], fresh: bool = False) -> int:
        """Run the rows that are due and fit the time, and print every row. Return how many ran."""
        for entry in entries:
            known = self.archive.outcomes.get(entry.name)
            if fresh or known is None or known.lacked != anonymous(entry.lacks):
                words = WAITING if self._can_run(entry) else entry.lacks
                line = _line(entry, words, Verdict.NOT_MEASURED)
                stopped = "time" if self._can_run(entry) else ""
                self.archive.put(entry.name, Outcome([line], 0, stopped, entry.lacks))
        self.archive.save()
        due = [entry for entry in entries if self._is_unfinished(entry)]
        refused = [entry for entry in entries if self._was_refused(entry)]
        before = dict(self.archive.outcomes)
        try:
            for by_estimate in (True, False):
                self._run_all(due, by_estimate)
                alone = [entry._replace(cores=0) for entry in entries if self._blames(entry)]
                self._run_all(alone, by_estimate)
                if self._started:  # If nothing fits the estimates, a call must still get further.
                    break
            self._run_all(refused)
        finally:
            self._stop(self._running, "time")
            for entry in entries:
                if (outcome := self.archive.outcomes[entry.name]) is before[entry.name]:
                    print(outcome.table(entry.name), flush=True)
        return self._started

    def left(self, entries: list[Entry]) -> list[Entry]:
        """Return the rows that a later call would go on with."""
        return [entry for entry in entries if self._is_unfinished(entry) or self._blames(entry)]

    # Which rows are due

    def _can_run(self, entry: Entry) -> bool:
        return not entry.lacks or entry.runs_anyway

    def _is_unfinished(self, entry: Entry) -> bool:
        known = self.archive.outcomes[entry.name]
        if known.stopped == "timeout":
            return self._limit(entry) >= MORE_TIME * known.seconds
        return bool(known.stopped)

    def _was_refused(self, entry: Entry) -> bool:
        """Whether the row itself found something missing, which may have been added since."""
        known = self.archive.outcomes[entry.name]
        nothing = set(known.verdicts) == {Verdict.NOT_MEASURED}
        return nothing and not known.stopped and self._can_run(entry)

    def _blames(self, entry: Entry) -> bool:
        """Whether the row missed beside other rows, and that may be their fault."""
        known = self.archive.outcomes[entry.name]
        return entry.again_alone and known.beside and Verdict.UNSETTLED in known.verdicts

    def _limit(self, entry: Entry) -> float:
        """Return the seconds after which a row counts as hung."""
        if self.timeout or entry.plain:
            return self.timeout or PLAIN_TIMEOUT_S
        return 60 + entry.seconds * (15 if self.setting.device == "cpu" else 2)

    def _fits(self, entry: Entry, by_estimate: bool) -> bool:
        known, left = self.archive.outcomes[entry.name], self.end - time.monotonic()
        needs = min(MORE_TIME * known.seconds, self._limit(entry)) if known.stopped else 0
        return left > max(needs, entry.seconds if by_estimate else 0)

    # Running them

    def _cores(self, entry: Entry) -> int:
        """A timed row takes the whole machine."""
        return min(entry.cores or self.setting.cores, self.setting.cores)

    def _run_all(self, entries: list[Entry], by_estimate: bool = True) -> None:
        for entry in entries:
            room = self.setting.cores - self._cores(entry)
            while self._fits(entry, by_estimate):
                if sum(self._cores(each.entry) for each in self._running) <= room:
                    self._start(entry)
                    break
                self._watch()
        while self._running:
            self._watch()

    def _start(self, entry: Entry) -> None:
        told = self.setting._replace(cores=self._cores(entry))
        variables = self.variables | {SETTING: json.dumps(told._asdict())}
        if entry.cores:
            variables |= SIDE_BY_SIDE
        words = "runner.catalogue:results", entry.module, entry.name
        self._running.append(_Running(entry, Process(self.scratch, variables, *words)))
        self._started += 1
        for each in self._running:
            each.beside |= len(self._running) > 1

    def _watch(self) -> None:
        """Wait a moment, and then take the outcome of each row that has ended or must end."""
        time.sleep(POLL_S)
        for each in [each for each in self._running if each.process.has_ended()]:
            self._finish(each, "", each.process.seconds)
        hung = [each for each in self._running if each.process.seconds > self._limit(each.entry)]
        self._stop(hung, "timeout")
        if time.monotonic() >= self.end:
            self._stop(self._running, "time")

    def _stop(self, rows: list[_Running], why: str) -> None:
        stopped, until = (
            [(each, each.process.seconds) for each in rows],
            time.monotonic() + ENDING_S,
        )
        for each in rows:
            each.process.stop()
        for each, seconds in stopped:
            each.process.has_ended(until - time.monotonic())
            self._finish(each, why, seconds)

    def _finish(self, row: _Running, stopped: str, seconds: float) -> None:
        self._running.remove(row)
        row.process.stop()
        entry, earlier = row.entry, self.archive.outcomes[row.entry.name]
        lines = [
            _line(entry, words, verdict) if what is None else [what, target, words, verdict]
            for what, target, words, verdict in row.process.answers()
        ]
        log = row.process.log()
        if stopped == "time":
            words = f"it was stopped after {seconds:.0f} s, and runs again when TIME leaves it more"
            lines.append(_line(entry, words, Verdict.NOT_MEASURED))
        elif stopped:
            words = f"it had not ended after {seconds:.0f} s; if it is only slow, raise TIMEOUT"
            lines.append(_line(entry, words, Verdict.FAILED))
        elif (crash := row.process.crash()) or not lines:
            lines.append(_line(entry, crash or "it gave no result", Verdict.FAILED))
        if self._blames(entry):
            if stopped == "time":  # The first run stands until a whole one has replaced it.
                return
            doubted = [line for line in earlier.lines if line[-1] == Verdict.UNSETTLED]
            lines += [[*words, Verdict.NOT_JUDGED] for *words, _ in doubted]
            log = f"{earlier.log}\nThe row ran again, alone.\n{log}"
        elif entry.again_alone and row.beside:
            lines = list(map(_doubted, lines))
        outcome = Outcome(lines, round(seconds, 2), stopped, entry.lacks, row.beside, log)
        self.archive.put(entry.name, outcome)
        self.archive.save()
        print(self.archive.outcomes[entry.name].table(entry.name), flush=True)
