"""Which pass is a script's epoch, how many steps it has, and where the script stands in it.

An epoch is a pass of the innermost loop that holds many steps, if its length is known and it either
repeats or goes over a DataLoader. Otherwise it is a pass over the DataLoader that feeds the steps.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from stepbench import inputs
from stepbench.scripts.passes import Limit, Pace, Pass
from stepbench.scripts.statements import Loop

MIN_STEPS = 10  # The end of a shorter epoch counts as a part of its steps.
LAST_STEPS = 2  # that still run after a skip
MAX_STEPS_BETWEEN = 4  # two passes
LOOK_EVERY = 50  # steps, at least
NO_PASS = "its steps go over no DataLoader and no inner loop of a known length"
ENDLESS = "its DataLoader is not started again when it has run out"
OTHER_STEPS = "other steps follow its pass over the data, in another loop or with another length"
LEFT_EARLY = "it leaves its pass over the data before the end, somewhere in the skipped steps"


class Epochs:
    """Follows a script's passes. Call `end_step` after each step.

    Attributes:
        levels: The latest pass of each `for` among the `loops`, by its place there.
        drawn: The passes over DataLoaders that the current step has drawn from.
        own: A framework's function that returns its current epoch's pass.
        current: The pass of the current epoch, if there are epochs.
        ends: How many epochs have ended.
        skipped_steps: The most that were skipped in one epoch.
        limits: The tests of counters that end a loop, by their places.
        lost: Why the passes turned out to be no epochs.
    """

    def __init__(self, loops: Sequence[Loop], wanted: bool = True) -> None:
        self.loops, self.wanted = loops, wanted
        self.levels: dict[int, Pass] = {}
        self.drawn: dict[Pass, None] = {}
        self.own: Callable[[], Pass] | None = None
        self.current: Pass | None = None
        self.ends = self.skipped_steps = 0
        self.lost: str | None = None
        self.limits: dict[tuple[Any, ...], Limit] = defaultdict(Limit)
        self._to_go: dict[int, int] = {}  # for the counter of each inner `while`
        self._cap: Limit | None = None  # the one that ends an epoch before its data does
        self.level = 0  # that of the innermost loop that holds many steps
        self._by_level = False
        self._items: int | None = None  # in an epoch
        self._earlier = 0  # the items of all earlier epochs
        self._began = 0  # the step after which the current epoch began
        self._waited = self._turns_an_epoch = self._turns = 0
        self._pace, self._loop_pace = Pace(), Pace()
        self._first: dict[int, tuple[Pass, int]] = {}  # each loop's, and its items, after step 1

    @property
    def steps(self) -> float | None:
        """The steps in an epoch, if that is known."""
        known = self.current and self._items and self._pace.rate
        return round(self._items / self._pace.rate, 3) if known else None  # type: ignore[operator]

    @property
    def apart(self) -> bool:
        """Whether an epoch is long enough for its end to be timed apart from its steps."""
        return (self.steps or 0) >= MIN_STEPS

    @property
    def ending(self) -> bool:
        """Whether the current epoch has had all its items, and the next has not begun."""
        current = self.current
        return bool(current and (current.over or current.given >= (self._items or math.inf)))

    @property
    def is_settled(self) -> bool:
        """Whether further steps would tell no more about the length of an epoch or the run."""
        if self.current:
            return self._pace.rate is not None
        return self.level not in self.levels or self._loop_pace.rate is not None

    @property
    def can_skip(self) -> bool:
        """A library's own loop may count its batches, and then miss an early end of its loader."""
        users = not self.loops or inputs.is_users(self.loops[self.level].file)
        whole = self._cap or (self.current and self.current.length == self._items)
        return self.apart and bool(whole and (self._by_level or self.own or users))

    def _choose(self) -> None:
        def holds_many(level: int) -> bool:
            this = self.levels.get(level)
            lasting = level in self._first and this is self._first[level][0]
            return not this or (lasting and (this.length or MIN_STEPS) >= MIN_STEPS)

        long = list(filter(holds_many, range(len(self.loops))))
        moved = [n for n in long if n in self._first and self.levels[n].given > self._first[n][1]]
        self.level = min(moved) if moved else max(long, default=0)
        loop = self.levels.get(self.level)
        feeding = [each for each in self.drawn if not each.over] or list(self.drawn)
        loader = max(feeding, key=lambda each: each.length or math.inf, default=None)
        if loop and loop.length and not (loader and (loader.length or MIN_STEPS) < MIN_STEPS):
            self._by_level = self.level > 0 or bool(loader and loader.length == loop.length)
        if self.wanted:
            self.current = self.own() if self.own else loop if self._by_level else loader
            self._items = self.current.length if self.current else None

    def _successor(self, current: Pass) -> Pass | None:
        """Return the next epoch's pass, if it has begun. An evaluation has another length."""
        found = list(self.drawn)
        if self.own or self._by_level:
            found = [self.own() if self.own else self.levels[self.level]]
        elif not self.ending and current in self.drawn:
            return None
        for each in found:
            alike = math.isclose(each.length or 0, current.length or 0, rel_tol=0.05)
            if each is not current and alike and not each.over:
                return each
        return None

    def _turns_in(self, levels: range) -> int:
        """Return the product of these loops' lengths: 0 if one is unknown, or there are none."""
        passes = [self.levels.get(level) for level in levels]
        return math.prod((each and each.length) or 0 for each in passes) if passes else 0

    def _turns_taken(self) -> int:
        """Return how many turns the loop around the steps' own has finished."""
        taken = 0
        for each in (self.levels.get(level) for level in range(self.level)):
            taken = taken * (each.length or 0) + each.given - 1 if each else 0
        return taken

    def end_epoch(self, step: int, following: Pass | None = None) -> None:
        """Note an epoch's end. If no pass is `following`, it was the last."""
        assert self.current
        ended, turns = self.current, self._turns_taken() + (not following)
        if ended.skipped and ended.given < (self._items or 0) and not self.own:
            self.current, self.lost = None, LEFT_EARLY
            return
        all_turns = self._turns_in(range(self.level)) or math.inf
        if self._cap and not (following or self._cap.restarts) and turns < all_turns:
            self._cap, self._items = None, ended.length  # It has ended the whole run.
        elif not (ended.skipped or self._cap):
            self._items = ended.given
        # A loop over ("train", "test") takes two turns for one epoch.
        self._turns_an_epoch = self._turns_an_epoch or turns - self._turns
        self._earlier, self._turns = self._earlier + ended.given, turns
        self.current, self._began, self._waited = following or ended, step - 1, 0
        self.ends += 1

    def is_in_the_middle(self, step: int) -> bool:
        """Whether the step that has ended can tell nothing new. That saves its time."""
        current, pace = self.current, self._pace if self.current else self._loop_pace
        if step < 3 or not step % LOOK_EVERY or self.own or 0 < (pace.rate or 0) < 1:
            return False
        if current:
            going = not current.over and current.given < (self._items or math.inf)
            if not (pace.rate and going and (self._by_level or current in self.drawn)):
                return False
        elif self.level in self.levels and not pace.rate:
            return False
        self.drawn.clear()
        return True

    def end_step(self, step: int) -> None:
        """Take note of the step with this number, which has just ended."""
        if step == 1:
            self._first = {level: (each, each.given) for level, each in self.levels.items()}
            return
        if step == 2:
            self._choose()
        elif self.own:
            self.own()
        if self.level in self._first and not self.skipped_steps:
            self._loop_pace.note(step, self._first[self.level][0].given)
        if (current := self.current) and (following := self._successor(current)):
            self.end_epoch(step, following)
        elif current and self.ending and self._pace.rate:
            self._waited += 1
            if self._waited > MAX_STEPS_BETWEEN + 1 / self._pace.rate:
                self.current, self.lost = None, OTHER_STEPS if self.level else ENDLESS
        if self.current and not (self.skipped_steps or (self.apart and self.ending)):
            self._pace.note(step, self._earlier + self.current.given)
        self.drawn.clear()

    def is_cut_by(self, place: tuple[Any, ...], done: int, to_go: int) -> bool:
        """Note a limit's reading. Return whether it is due now, counting the skipped steps."""
        limit, current, rate = self.limits[place], self.current, self._pace.rate
        limit.read(done, to_go, undisturbed=not self.skipped_steps)
        if not (current and rate and limit.steps):
            return False
        if not self.ends and limit.steps * rate < (current.length or 0):
            self._cap, self._items = limit, round(limit.steps * rate)
        elif limit is self._cap and done > self._began + 1 and not limit.restarts:
            self._cap, self._items = None, current.length  # It is the whole run's.
        if limit is not self._cap or current.over:
            return False
        current.over = not to_go or bool(current.skipped and self.steps_left(done) <= 0)
        return current.over

    def goes_on(self, level: int, to_go: int) -> bool:
        """Follow an inner `while` as a pass. Its counter has that much to go."""
        this, before = self.levels.get(level), self._to_go.get(level, 0)
        if not this or this.over or to_go > before:
            this = self.levels[level] = Pass(None)
        elif this.length is None and to_go < before:
            this.length = this.given + math.ceil(to_go / (before - to_go))
        this.over, self._to_go[level] = not to_go or bool(this.skipped and this.spent), to_go
        this.given += not this.over
        return not this.over

    def varies(self) -> tuple[str, int] | None:
        """Return a line that tests an epoch's number, so that later epochs may differ."""
        outer = (loop for loop in self.loops[: self.level] if inputs.is_users(loop.file))
        turns = ((loop, self.epochs_in(level) or 2) for level, loop in enumerate(outer))
        return next(
            ((e.file, e.tests_turn) for e, epochs in turns if e.tests_turn and epochs > 1), None
        )

    def steps_left(self, step: int) -> int:
        """Return how many steps of the current epoch are still to come."""
        assert self.current and self.steps and self._pace.rate
        return int(self.steps - self.current.skipped / self._pace.rate) - (step - self._began)

    def skip(self, step: int) -> None:
        """Skip all but the last steps of the current epoch."""
        assert self.current and self._pace.rate
        if (count := self.steps_left(step) - LAST_STEPS) > 0:
            self.current.skip(round(count * self._pace.rate))
            self.skipped_steps = max(count, self.skipped_steps)

    def was_cut_short(self, loader: Pass) -> bool:
        """Whether skipping has left this pass over a DataLoader, which would have gone on."""
        if self.current and self.current.length == loader.length:
            return bool(self.current.skipped and not self._cap)
        return bool(loader.skipped)

    def epochs_in(self, level: int) -> float | None:
        """Return the epochs in one pass of the loop at this level, if that is known."""
        turns = self._turns_in(range(level, self.level))
        return turns / self._turns_an_epoch if turns and self._turns_an_epoch else None

    def run_steps(self) -> float | None:
        """Return the steps of the whole loop, if its limits or the lengths of its passes tell."""
        limits = (e.steps for e in self.limits.values() if not (e.restarts or e is self._cap))
        return min(filter(None, (*limits, self._steps_of_passes())), default=None)

    def open_exit(self) -> tuple[str, int] | None:
        """Return a line of the user's that may leave a loop, at a step that is not known."""
        known = {place[:2] for place, limit in self.limits.items() if limit.steps}
        lines = ((loop.file, line) for loop in self.loops for line in loop.exits)
        return next(
            (each for each in lines if inputs.is_users(each[0]) and each not in known), None
        )

    def _steps_of_passes(self) -> float | None:
        if self.steps and self.level:
            epochs = self.epochs_in(0)
            return epochs and epochs * self.steps
        turns, rate = self._turns_in(range(self.level + 1)), self._loop_pace.rate
        if self.lost in (None, ENDLESS) and turns and rate:
            return round(turns / rate, 3)
        return None
