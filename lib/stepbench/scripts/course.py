"""The course of a script's whole run, from a few of its steps. This runs in a worker.

The steps around an epoch's end or another chore form a window. The clock gets an ordinary step's
time for each of them, and what they took beyond that is the chore's cost. `exploring` brings the
chores forward, and weighs each by how often it really comes.
"""

import math
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from statistics import fmean
from typing import Any

from stepbench import inputs
from stepbench.errors import Skipping
from stepbench.scripts import passes, statements
from stepbench.scripts.chores import Chore, Window
from stepbench.scripts.epochs import Epochs
from stepbench.scripts.evaluations import Evaluations
from stepbench.scripts.passes import Pass
from stepbench.scripts.rhythm import Rhythm
from stepbench.timing import shares
from stepbench.timing.clock import Clock, Sample

FIRST_STEPS = 3  # These show how the counters move.
RECENT_STEPS = 20  # whose mean is an ordinary step's time
COLD_BATCHES = 2

Kind = tuple[bool, float]  # Chores that come alike: whether at an epoch's end, and their period.


class Course:
    """Follows one run. Nothing is skipped until `skipping` allows it.

    Attributes:
        most_steps: The steps of the run, where a framework or an earlier run has told them.
        sample_s: How long an evaluation's batches are timed. With 0, a fixed few are.
        go_offline: Takes the network away, while the script has it.
        alert: The record of the current step's evaluation and saving, if it may have any.
        forced: The chore that is being brought forward.
        batches_of: Tells how many batches an evaluation takes from a loader of that length.
        evaluation_modes: The `training` flags with which the trained modules were evaluated.
        ordinary: The times of the latest steps outside all windows.
    """

    def __init__(self, beat: Rhythm) -> None:
        self.beat, self.epochs = beat, Epochs(beat.loops, wanted=beat.request_level is None)
        self.steps, self.over = 0, False
        self.latest_window = 0  # the last step that belonged to one
        self.most_steps: float | None = beat.total
        self.skipping, self.sample_s, self.clock = Skipping(False, False), 0.0, Clock()
        self.go_offline: Callable[[], object] | None = None
        self.skipped: Skipping | None = None
        self.alert: Evaluations | None = None
        self.end = Chore("the end of an epoch", 1, at_end=True)
        self.chores: dict[object, Chore] = {None: self.end}
        self.forced: Chore | None = None
        self.just_due: Chore | None = None
        self.batches_of: Callable[[int | None], int | None] = lambda length: length
        self.stretch = 1  # by which the sample of an evaluation is longer
        self.evaluation_modes: set[bool] = set()
        self.window: Window | None = None
        self.windows: list[Window] = []
        self.ordinary: deque[float] = deque(maxlen=RECENT_STEPS)
        self._came: set[Chore] = set()  # in the current step
        # The steps in windows that have no time yet, and whether each holds a training step.
        self._untimed: dict[int, tuple[Window, bool]] = {}
        self._marked: list[Sample] = []

    def note_skip(self, evaluation: bool = False) -> None:
        earlier = self.skipped or Skipping(False, False)
        self.skipped = Skipping(earlier.steps or not evaluation, earlier.evaluation or evaluation)

    def outer_end(self, level: int) -> Chore:
        """Return the chore that follows the loop at this level, as after a fold's epochs."""
        loop = self.beat.loops[level]
        new = Chore(inputs.name_of((loop.file, loop.last)), 0, at_end=True, level=level)
        return self.chores.setdefault(level, new)

    def period(self, chore: Chore) -> float:
        """Return the steps from one time to the next, or 0 if it is not timed apart from them."""
        if chore.level is not None and (epochs := self.epochs.epochs_in(chore.level) or 0) > 1:
            chore.every = epochs
        return chore.period(self.epochs.steps if self.epochs.apart else None)

    def kind(self, *chores: Chore) -> Kind:
        """Return the kind of the rarest of these chores."""
        return max((chore.at_end, round(self.period(chore))) for chore in chores)

    # What the script reports

    def through(self, level: int, iterable: Iterable[Any]) -> Iterator[Any]:
        def begun(this: Pass) -> None:
            self.epochs.levels[level] = this
            if 0 < level < self.epochs.level and self.epochs.apart:
                self._came.add(self.outer_end(level))

        return passes.through(iterable, begun)

    def draw(self, this: Pass, workers: int, prefetch: int) -> None:
        """A DataLoader is asked for a batch, in a step that may hold an evaluation."""
        if not self.alert:
            return
        if not this.given:
            this.length = self.batches_of(this.length)
        may_cut = self.skipping.evaluation and not self.go_offline
        # A pass that gives no more batches than one step takes may be the next epoch's.
        lead = COLD_BATCHES + max(self.beat.batches, workers * prefetch if self.sample_s else 0)
        if may_cut and this.given == lead - 1:
            this.may_be_cut = statements.takes_all(sys._getframe(), self.beat.loops)
        if self.alert.draw(this, workers, lead, self.sample_s, self.stretch):
            self.note_skip(evaluation=True)

    def is_due(
        self, key: object, counter: int, describe: Callable[[], Chore], begun: bool = True
    ) -> bool:
        """Answer the test of a chore whose counter has this value. It may not have `begun` yet."""
        known = key in self.chores
        chore = self.chores[key] if known else self.chores.setdefault(key, describe())
        chore.read(self.steps + 1, counter, undisturbed=not (self.skipped and self.skipped.steps))
        if chore.restarts and not (self.epochs.ends or self.epochs.ending):  # such as a length
            chore.falls = True
        if begun and chore.begins is None:
            chore.begins = counter
        due, self.just_due = begun and counter % chore.every == chore.remainder, None
        if self.steps < FIRST_STEPS or not (period := self.period(chore)):
            return due
        if known and self.forced and self.forced.at_end == chore.at_end:
            multiple = self.period(self.forced) / period
            came = chore in self._came or bool(self.window and chore in self.window.chores)
            due = math.isclose(multiple, round(multiple), rel_tol=1e-6) and not came
        if due:
            self.just_due = None if chore in self._came else chore
            self._came.add(chore)
            self.be_alert()
        return due

    def be_alert(self) -> None:
        """The rest of the current step may hold an evaluation or a checkpoint."""
        self.alert = self.alert or Evaluations(self.clock.now, self.clock.wait)

    def confirm(self, holds: bool) -> None:
        """The rest of the latest test may have kept its chore from running."""
        if not holds and self.just_due:
            self._came.discard(self.just_due)
            self.alert = self.alert if self._came or self.window else None
        self.just_due = None

    # Telling windows from ordinary steps

    def end_step(self, last: bool = False, holds_step: bool = True) -> None:
        """A step has ended. The `last` ends with the script's loop, and may hold only a chore."""
        self.steps, self.over, self.just_due = self.steps + 1, last, None
        epochs, ends = self.epochs, self.epochs.ends
        if not (last or self._came or self.window) and epochs.is_in_the_middle(self.steps):
            return
        if not last:
            epochs.end_step(self.steps)
        elif epochs.ending:
            epochs.end_epoch(self.steps)
        apart = epochs.apart
        if apart and epochs.ends > ends:
            self._came.add(self.end)
            self._came.update(map(self.outer_end, range(1, epochs.level)) if last else ())
        goes_on = not last and (bool(self._came) or (apart and epochs.ending))
        if self._came or goes_on or self.window:
            self._add_to_window(holds_step, goes_on)

    def _add_to_window(self, holds_step: bool, goes_on: bool) -> None:
        window, self.latest_window = self.window or Window(), self.steps
        window.chores |= self._came
        window.untimed += 1
        self._untimed[self.steps], self._came = (window, holds_step), set()
        if self.alert:
            self.alert.add_to(window)
        self.alert = Evaluations(self.clock.now, self.clock.wait) if goes_on else None
        self.window = window if goes_on else None
        if window.chores and not goes_on:
            self.windows.append(window)

    def sift(self, samples: list[Sample]) -> list[Sample]:
        """Return the samples of the latest steps, with an ordinary one for each in a window.

        That has no phases until an ordinary step has been marked.
        """
        numbered = list(enumerate(samples, self.steps + 1 - len(samples)))
        marked = [each for number, each in numbered if each.phases and number not in self._untimed]
        self._marked = [*self._marked, *marked][-RECENT_STEPS:]
        sifted = []
        for number, sample in numbered:
            window, holds_step = self._untimed.pop(number, (None, True))
            if window and self.ordinary:
                usual = fmean(self.ordinary)
                window.other_s += sample.seconds - usual * holds_step
                window.untimed -= 1
                sample = Sample(usual, shares.of_mean(self._marked, usual) if sample.phases else {})
            elif number >= FIRST_STEPS:
                self.ordinary.append(sample.seconds)
            sifted.append(sample)
        return sifted
