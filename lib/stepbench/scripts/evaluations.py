"""Timing a script's evaluation and saving within one step, and cutting a long evaluation short."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean

from stepbench import stats
from stepbench.scripts.chores import Window
from stepbench.scripts.passes import Pass
from stepbench.timing import lockstep

MIN_BATCHES = 4  # in a sample, and all there are if no time is given for it
RANKS_BATCHES = 16  # Ranks must all stop at the same batch, so no clock can decide that.
BLOCKS = 4  # from which the interval of a sample's mean comes


@dataclass
class _Drawing:
    """A pass over a DataLoader, as far as it lies in the current step."""

    began: float
    from_start: bool
    latest: float = 0.0
    stamps: list[float] = field(default_factory=list)  # of the sample's batches


class Evaluations:
    """The evaluation and the saving in one step. `add_to` gives them to its window.

    An evaluation lasts from its first call of a model, or first batch, to its last.
    """

    def __init__(self, now: Callable[[], float], wait: Callable[[], None]) -> None:
        self.now, self.wait = now, wait
        self._moments: list[float] = []
        self._saves: list[tuple[float, float]] = []
        self._waits: list[tuple[float, float]] = []  # those that only skipping has caused
        self._drawings: dict[Pass, _Drawing] = {}
        self._depth = self._skipped = 0
        self._skipped_s = self._error_s = 0.0
        self._cut: tuple[float, int] | None = (
            None  # when the latest was, and after how many batches
        )

    def note_call(self) -> None:
        self._moments.append(self.now())

    @contextmanager
    def saving(self) -> Iterator[None]:
        self.wait()
        began, self._depth = self.now(), self._depth + 1
        try:
            yield
        finally:
            self._depth -= 1
            if not self._depth:
                self._saves.append((began, self.now()))

    @contextmanager
    def left_out(self) -> Iterator[None]:
        """The block waits for something that a run without skipping would not."""
        self.wait()
        began = self.now()
        yield
        self._waits.append((began, self.now()))

    def draw(self, this: Pass, workers: int, lead: int, seconds: float, stretch: int) -> bool:
        """Note that a batch is asked for. After a sample of `seconds`, skip the rest and say so.

        The first `lead` batches are left out of the sample: they are cold, or were loaded ahead.
        Workers deliver in turns, so the sample holds as many batches from each.
        """
        now = self.now()
        drawing = self._drawings.setdefault(this, _Drawing(now, not this.given))
        drawing.latest, stamps = now, drawing.stamps
        if not this.may_be_cut or this.skipped or not (drawing.from_start and this.length):
            return False
        if this.given < lead or this.spent:
            return False
        if not stamps:
            self.wait()
        stamps.append(self.now())
        count, left, spent = len(stamps) - 1, this.length - this.given, stamps[-1] - stamps[0]
        least, seconds = (
            (RANKS_BATCHES, 0) if seconds and lockstep.size > 1 else (MIN_BATCHES, seconds)
        )
        if count < stretch * least or spent < stretch * seconds:
            return False
        if seconds and count % max(1, workers):
            return False
        if spent / count * left < seconds and stretch == 1:  # It is nearly over.
            return False
        self.wait()
        mean = (self.now() - stamps[0]) / count
        edges = [round(count * block / BLOCKS) for block in range(BLOCKS + 1)]
        blocks = [(stamps[b] - stamps[a]) / (b - a) for a, b in pairwise(edges)]
        error = stats.margin(blocks) / (fmean(blocks) or 1) * mean * left
        self._error_s = math.hypot(self._error_s, error)
        self._skipped_s, self._skipped = self._skipped_s + mean * left, self._skipped + left
        self._cut = self.now(), this.given
        this.skip(left)
        return True

    def add_to(self, window: Window) -> None:
        moments = list(self._moments)
        for this, drawing in self._drawings.items():
            if drawing.from_start and this.spent:
                moments += [drawing.began, drawing.latest]
        first, last = min(moments, default=0.0), max(moments, default=0.0)
        saving, apart = sum(b - a for a, b in self._saves), self._saves + self._waits
        evaluating = last - first - sum(b - a for a, b in apart if first <= a < last)
        window.evaluation_s += evaluating + self._skipped_s
        window.saving_s += saving
        window.other_s -= evaluating + sum(b - a for a, b in apart)
        window.error_s = math.hypot(window.error_s, self._error_s)
        window.skipped_batches += self._skipped
        if self._cut:
            at, window.run_batches = self._cut
            end = min(
                (e.began for e in self._drawings.values() if e.began > at), default=self.now()
            )
            window.after_s = end - at - sum(b - a for a, b in apart if at <= a < end)
