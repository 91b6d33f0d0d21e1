"""The order in which a report executes its pages, and how a later command goes on from there.

Without a time limit each page is executed once. With one, our pages are executed in passes: all
of them for their main results, then for the next in rank, and then for the rest. A short limit
skips the middle pass. One that the first alone would use up is spent on one page after another.
"""

import math
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, Self

from stepbench import progress, text
from stepbench.errors import OUT_OF_TIME
from stepbench.experiments import storage
from stepbench.report import execution, findings, repeats
from stepbench.report.execution import NotebookFailed
from stepbench.report.passes import Pass
from stepbench.report.run import Run
from stepbench.report.studies import Page
from stepbench.results import record, store

FILE = ".unfinished.json"
PASSES = (2, 3, math.inf)  # Each measures the ranks below this.
# A page whose measurement was cut off is tried again with this much more time, and comes after
# all others unless there is ample.
LONGER, AMPLE = 1.2, 3.0
# A page takes up to this many times as long to draw as these imports take.
PAGE_COST, IMPORTS = 8.0, "pandas, matplotlib.figure"


@cache
def drawing_seconds() -> float:
    """Estimate the time to draw a page from processor time, which a cold disk does not inflate."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-c", f"import {IMPORTS}"], check=False)
    return PAGE_COST * (sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2]))


@dataclass
class Unfinished:
    """What a run's folder remembers of it until all its pages are complete."""

    command: str  # a digest of the pages, the code and the machine
    fresh: bool
    since: str = field(default_factory=storage.now)
    rank_left: dict[str, float] = field(default_factory=dict)  # the lowest, by page
    too_short_s: dict[str, float] = field(default_factory=dict)  # for a page's next measurement

    @classmethod
    def read(cls, folder: Path, command: str) -> Self | None:
        """Return the folder's unfinished run, if it is one of this command."""
        with suppress(record.Damaged, KeyError, TypeError):
            found = cls(**record.read_json(folder / FILE)["run"])
            if found.command == command:
                began = text.moment(found.since)
                progress.note(f"Going on with the run of {began}; FRESH=1 starts it again.")
                return found
        return None

    def write(self, folder: Path) -> None:
        store.write_json(folder / FILE, {"run": asdict(self)})


class Schedule:
    """Executes pages so that they can all be drawn by `end`, a value of `time.monotonic`.

    `outcomes` has each page's executed notebook or its NotebookFailed, and starts with the pages of
    earlier commands. `execute(page, terms, end)` returns a new one.
    """

    def __init__(
        self,
        folder: Path,
        state: Unfinished,
        outcomes: dict[str, Any],
        execute: Callable[[Page, Pass, float], Any],
        end: float,
    ) -> None:
        self._run, self._state, self._execute = Run(folder), state, execute
        self.outcomes = outcomes
        self._page_s = drawing_seconds() if end < math.inf else 0
        self.end = end - self._page_s  # The summary comes after it.

    def _finding(self, page: Page) -> findings.Finding | None:
        outcome = self.outcomes.get(page.name)
        return findings.of(outcome) if isinstance(outcome, dict) else None

    def is_outdated(self, page: Page) -> bool:
        """Whether later measurements have changed what it read, or which of its times disagree."""
        stated = self._finding(page)
        if repeats.has_changed(stated, self._run):
            return True
        return stated is not None and not stated.is_current(self._run)

    def settle(self, pages: Sequence[Page]) -> None:
        """Execute again each page that has a time which a later, shorter one has put in doubt."""
        for page in pages:
            complete = self._finding(page) and page.name not in self._state.rank_left
            if not complete or page.parameters.get("profile") == "smoke":
                continue
            doubted = repeats.doubted(repeats.disagreements(self._run, page.study))
            if doubted & {entry.file for entry in self._run.entries(page.key)}:
                self._take(page, math.inf, self._last_measurement(pages, self.end))

    def _is_due(self, page: Page, below: float) -> bool:
        if page.name not in self.outcomes or (below == math.inf and self.is_outdated(page)):
            return True
        return self._state.rank_left.get(page.name, math.inf) < below

    def _take(self, page: Page, below: float, end: float) -> None:
        """Execute a page, if the time until `end` may get it further."""
        state, seconds = self._state, end - time.monotonic()
        if seconds <= LONGER * state.too_short_s.get(page.name, 0):
            return
        progress.note(page.title)
        # The time after `end` is for our pages' last figures, and for validating a user's page.
        killed_at = end if page.notebook else end + self._page_s
        outcome = self._execute(page, Pass(state.since, below, end), killed_at)
        self.outcomes[page.name] = outcome
        state.rank_left.pop(page.name, None)
        state.too_short_s.pop(page.name, None)
        left = [entry.postponed for entry in self._run.entries(page.key) if entry.postponed]
        if isinstance(outcome, NotebookFailed):
            if str(outcome) == OUT_OF_TIME:
                state.rank_left[page.name], state.too_short_s[page.name] = 0, seconds
        elif left:
            state.rank_left[page.name] = min(each["rank"] for each in left)
            tried = max(each["tried_s"] for each in left)
            if tried:
                state.too_short_s[page.name] = min(seconds, tried + self._page_s)

    def _last_measurement(self, pages: Sequence[Page], end: float) -> float:
        """Leave time for a page's last figures, and for redrawing the pages that read others."""
        readers = sum(bool(stated and stated.reads) for stated in map(self._finding, pages))
        return end - (1 + math.ceil(readers / execution.at_once())) * self._page_s

    def measure(self, pages: Sequence[Page], in_passes: bool, share: float = 1) -> None:
        """Execute those of these pages that are not complete, in a `share` of the time left."""
        now, too_short = time.monotonic(), self._state.too_short_s
        end = now + share * (self.end - now)
        seconds = self._last_measurement(pages, end) - now
        drawing_s = len(pages) * self._page_s
        passes: Sequence[float] = PASSES[-1:]
        if in_passes and drawing_s < seconds < math.inf:
            passes = PASSES if len(PASSES) * drawing_s < seconds else (PASSES[0], PASSES[-1])
        doubtful = [p for p in pages if p.name in too_short and AMPLE * too_short[p.name] > seconds]
        for group in ([page for page in pages if page not in doubtful], doubtful):
            for below, page in product(passes, group):
                if self._is_due(page, below):
                    self._take(page, below, self._last_measurement(pages, end))
        for page in pages:
            if page.name in too_short and LONGER * too_short[page.name] >= seconds:
                progress.note(f"{page.title} needs a longer limit for its next measurement.")
