"""Work that a script does once in many steps or epochs, and what each kind of it costs."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from stepbench.scripts.passes import Pace

PARTS = "evaluation", "saving", "other"


@dataclass(eq=False)
class Chore:
    """Work that is due whenever a counter leaves the `remainder`, when divided by `every`.

    The counter of one that comes `at_end` of an epoch is taken to count epochs.
    """

    place: str
    every: float
    at_end: bool = False
    remainder: int = 0
    least: int = 50  # A chore that comes more often, in steps, counts as a part of the step.
    level: int | None = None  # If it is the end of an outer loop, the place of that loop.
    first: int | None = None  # the counter's first value
    latest: tuple[int, int] = (0, 0)  # the step in which it was last read, and its value there
    stride: int = 1  # by which it rises from one reading to the next
    restarts: bool = False  # with each epoch
    is_no_counter: bool = False
    falls: bool = False  # within an epoch, as a sequence's length does
    begins: int | None = None  # the counter's value from which its other conditions hold
    gap: int = 1  # the steps from one reading to the next
    pace: Pace = field(default_factory=Pace)

    def read(self, step: int, counter: int, undisturbed: bool) -> None:
        """Learn how the counter moves. It does so as usual only while the run is `undisturbed`."""
        then, before = self.latest
        if self.first is None:
            self.first = counter
        elif self.at_end and step == then:  # It counts an evaluation's batches, and no epochs.
            self.is_no_counter = True
        elif counter < before:
            self.restarts = True
        elif step > then:
            self.is_no_counter = counter == self.first and not self.restarts
        if undisturbed and not (self.restarts or self.at_end):
            self.stride = counter - before if then and counter > before else self.stride
            if step > then:
                self.gap = step - then if then else 1
                self.pace.note(step, counter)
        self.latest = step, counter

    def period(self, epoch_steps: float | None) -> float:
        """Return the steps from one time to the next, or 0 if it is not timed apart from them."""
        if self.is_no_counter or self.falls:
            return 0
        if self.at_end:
            return self.every * (epoch_steps or 0)
        steps = math.lcm(int(self.every), self.stride) / (self.pace.rate or 1)
        return 0 if steps <= self.least else steps

    def frequency(self, epoch_steps: float | None, run_steps: float | None) -> float:
        """Return how often it comes, a step. A run or an epoch may end before it is due."""
        period = self.period(epoch_steps)
        span = epoch_steps if self.restarts and not self.at_end else run_steps
        if not (period and span) or self.first is None:
            return period and 1 / period
        steps_a_count = (epoch_steps or 0) if self.at_end else 1 / (self.pace.rate or 1)
        begins = self.first if self.begins is None else self.begins
        until_first = (begins - self.first + (self.remainder - begins) % self.every) * steps_a_count
        return max(0, math.ceil((span - until_first) / period - 1e-9)) / span


@dataclass
class Window:
    """Consecutive steps that held chores, and the seconds that they took beyond ordinary ones."""

    chores: set[Chore] = field(default_factory=set)
    evaluation_s: float = 0.0  # with the estimate for its skipped batches
    saving_s: float = 0.0
    other_s: float = 0.0
    error_s: float = 0.0  # half the interval of that estimate
    skipped_batches: int = 0
    run_batches: int = 0  # of an evaluation that was cut short
    after_s: float = 0.0  # what followed that, where a metric may go over its predictions
    untimed: int = 0  # its steps whose time has not been added


def costs(windows: Sequence[Window], among: Iterable[Chore]) -> dict[Chore, np.ndarray]:
    """Return the seconds in the `PARTS` of each chore that came. Several may share a window."""
    chores = [chore for chore in among if any(chore in window.chores for window in windows)]
    if not chores:
        return {}
    came = [[chore in window.chores for chore in chores] for window in windows]
    seconds = [[window.evaluation_s, window.saving_s, window.other_s] for window in windows]
    solved = np.linalg.lstsq(np.array(came, float), np.array(seconds), rcond=None)[0]
    return dict(zip(chores, solved, strict=True))
