"""Timing the sides of a comparison: long passes over the same steps, and balanced short rounds.

The first pass runs each side as a plain loop, with its phases marked and its results noted, so no
verdict rests on its times. Steps that the passes show to be even are then timed in many short
rounds. Any others are timed in further passes.
"""

import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from statistics import median
from typing import NamedTuple, cast

from stepbench.errors import Ended, MeasurementError
from stepbench.experiments.evidence import Taken
from stepbench.experiments.live_sides import (
    Lease,
    LiveSides,
    ResultCheck,
    Sides,
    build_together,
    fit_together,
)
from stepbench.jobs import disturbance, remote
from stepbench.processes import machine, sharing
from stepbench.progress import progress_bar
from stepbench.schema import ComparisonFields, Round, Side
from stepbench.timing import loops, turns
from stepbench.timing.loops import times_of

MIN_ROUNDS = 6
MIN_PASSES = 4
MIN_STEPS, MAX_STEPS = 10, 100_000
ROUND_S = 0.125  # sampling for each side in a short round, at the least
TURN_S = 0.03  # a side's turn in a pass, long enough to make up for cold caches
PASS_S = 6.0  # A pass may take this long whatever the budget.
MAX_BUDGETS = 1.8  # The whole comparison aims to end within this many budgets.
# Once building has taken this long, so few rounds do. Their interval is wider for it.
BUILDING_S, FEW_ROUNDS = 60.0, 3
REAL_EPOCH_S = 15.0


class Until(NamedTuple):
    """Has a comparison measure on while its fields leave a question open, for that many seconds."""

    wants_more: Callable[[ComparisonFields], bool]
    seconds: float


def schedule(seconds: float, sides: Sequence[Side]) -> tuple[int, float]:
    """Return how many short rounds fit in the budget, and the sampling time of each.

    More rounds give a tighter interval, so they are kept short unless building the sides is slow.
    """
    setup = sum(side["build_s"] + side["first_step_s"] + side["step_s"] for side in sides)
    length = max(ROUND_S * len(sides), setup / 2, 2 * sum(side["step_s"] for side in sides))
    rounds = max(MIN_ROUNDS, 2 * int(seconds / length / 2))
    return rounds, seconds / rounds


def reach(seconds: float, sides: Collection[Side]) -> int:
    """Return the number of steps in a pass: more for quick steps, and fewer for slow ones."""
    each = max(1e-4, sum(side["step_s"] for side in sides))
    if PASS_S / each >= loops.REACH / 2:  # A small budget is no reason to miss a periodic cost.
        seconds = max(seconds, PASS_S / 2)
    fit = seconds / each
    return int(max(MIN_STEPS, min(loops.REACH, 2 * fit), min(10 * loops.REACH, fit / 5)))


class _Exhausted(Exception):
    """The baseline failed before the end of a pass, for example because its data ran out."""


class Trial:
    """Takes a comparison's timings. Each call of `take` adds a pass or a round to `taken`.

    The first side is the baseline. `steps` is the length of a pass; by default it follows from
    `seconds`.
    """

    def __init__(
        self,
        payloads: Mapping[str, bytes],
        sides: Sides,
        seconds: float,
        timeout: float,
        steps: int | None = None,
        lease: Lease = sharing.lease,
        check: ResultCheck | None = None,
    ) -> None:
        length, fit = steps or reach(seconds, sides.values()), fit_together(list(sides.values()))
        self.taken = Taken(sides, length, steps is not None, fit)
        self.live = LiveSides(payloads, sides, seconds, timeout, lease, check)
        self.sides, self._ahead = sides, dict[str, loops.HeadStart]()

    @property
    def enough(self) -> bool:
        least = MIN_ROUNDS if self.taken.even else MIN_PASSES
        if self.live.building_s > BUILDING_S:
            least = FEW_ROUNDS
        return len(self.taken.evidence) >= least

    def take(self, seconds: float) -> None:
        """Run the next pass or round that is needed. A short round samples for `seconds`."""
        taken = self.taken
        number = len(taken.plain + taken.paired + taken.short)
        turn = turns.order(list(self.sides), number)
        try:
            self._take(turn, seconds)
        except _Exhausted:
            self.take(seconds)
        except MeasurementError as error:
            if self._stays_within_script(error) or self._skips_less(error):
                self.take(seconds)
            elif self._only_fails_together(error, turn):
                taken.notes.append(
                    f"the sides ran one at a time, after this crash with all loaded: {error.reason}"
                )
                taken.together, taken.paired, taken.short = False, [], []
            else:
                if error.skipped:
                    error.reason += (
                        " (it crashed after a skip to its epoch's end or its periodic work; if it "
                        "needs every step, give both sides less data)"
                    )
                elif error.status == "error" and not error.ended_after:
                    error.reason += f" (it crashed in round {number + 1}, having run in the check)"
                raise

    def _stays_within_script(self, error: MeasurementError) -> bool:
        """If a script has ended, plan passes that stop before its end. Return False if none do."""
        taken = self.taken
        if (ended := error.ended_after or 0) < Ended.MIN_STEPS:
            return False
        if ended < taken.steps and taken.chosen:
            cause = error.reason.partition(", which")[0]
            error.reason = f"{cause}; ask for no more steps than that"
            return False
        if ended < taken.steps or taken.ends:  # It may end sooner in one run than in another.
            taken.steps = ended if ended < taken.steps else taken.steps * 2 // 3
            taken.plain, taken.paired = [], []
        taken.ends, taken.short = True, []
        return taken.steps >= MIN_STEPS

    def _skips_less(self, error: MeasurementError) -> bool:
        """If a script may have failed for what was skipped, plan to skip less. Return whether so.

        A candidate must bear the skipping of steps that the baseline has borne, unless an epoch is
        short enough to be run in full.
        """
        if not (less := error.skipping_less()) or not error.side:
            return False
        if less.steps:
            self.live.skipping[error.side] = less
        elif error.side == next(iter(self.sides)) or 0 < self.live.epoch_s < REAL_EPOCH_S:
            self.live.skipping = dict.fromkeys(self.sides, less)
            self.taken.paired, self.taken.short, self.taken.plain = [], [], []
        return self.live.skipping[error.side] == less

    @property
    def _builds_together(self) -> bool:
        return self.taken.together and build_together(list(self.sides.values()))

    def _short_round(self, names: Sequence[str], seconds: float) -> Round:
        return self.live.short_round(names, seconds, self._builds_together, self.taken.steps)

    def _take(self, turn: list[str], seconds: float) -> None:
        taken = self.taken
        if taken.even:
            groups = [turn] if taken.together else [[name] for name in turn]
            parts = [self._short_round(group, seconds / len(groups)) for group in groups]
            taken.short.append({name: side for part in parts for name, side in part.items()})
        elif taken.plain and taken.pairing_is_fair():
            with self.live.built(turn, self._builds_together):
                taken.paired.append(self._pass(turn))
        else:
            found: Round = {}
            for group in [turn] if self._builds_together else [[name] for name in turn]:
                with self.live.built(group, self._builds_together):
                    found |= {name: self._pass([name])[name] for name in group}
            taken.plain.append(found)
            if len(taken.plain) == 1:  # It cannot run on to the end of a head start.
                taken.first = dict(self._ahead)
            else:
                taken.plan_after(loops.HeadStart.longest(list(self._ahead.values())))

    def _only_fails_together(self, error: MeasurementError, turn: list[str]) -> bool:
        """Whether `error` happened only because all sides were loaded at once.

        Memory may be short, or a GPU may allow one process only. A failure that does not repeat is
        an ordinary crash.
        """
        taken = self.taken
        shared = taken.together and (taken.even or (taken.plain and taken.pairing_is_fair()))
        if not (shared or self._builds_together) or error.skipped or error.status == "timeout":
            return False
        if error.status == "oom":
            return True
        if error.died or taken.paired or taken.short:
            return False
        try:
            self._short_round(turn, 0)
        except MeasurementError:
            return True
        return False

    def _pass(self, names: Sequence[str]) -> Round:
        """Time the same step numbers on each of these sides, in turns if there are several."""
        taken = self.taken
        size = total = taken.steps - taken.warm
        if len(names) > 1:
            size = math.ceil(TURN_S / min(median(taken.times(name)[0]) for name in names))
        found: Round = {name: {"bursts": []} for name in names}
        self.live.warm_up(names, 0, noting=not taken.plain)
        for turn, start in enumerate(range(0, total, size)):
            lead, count = 0 if turn else taken.warm - 2, min(size, total - start)
            for name in turns.order(names, turn):
                found[name]["bursts"].append(self._advance(name, lead, count))
        for name, side in found.items():
            period = loops.period(loops.recurring([*taken.times(name), times_of(side)]))
            found[name] = self.live.observe(name, side["bursts"], period)
            if not taken.plain:
                self.live.follow(name, taken.steps)
            found[name] |= self.live.finish(name, taken.steps)
        return found

    def _advance(self, name: str, lead: int, count: int) -> list[float]:
        """Time a part of a pass. If the baseline fails in its first, the passes are shortened."""
        taken = self.taken
        run_on = bool(taken.plain) and not taken.ends  # The check needs first passes of one length.
        try:
            times, ahead = self.live.call(
                name, remote.round_runner.watched, lead, count, run_on, steps=lead + count
            )
        except MeasurementError as error:
            if error.died or error.status != "error" or error.ended_after or error.skipped:
                raise
            with suppress(MeasurementError):
                done = self.live.call(name, remote.round_runner.finished)
                error.reason += f" at step {done + 1}"
                first = name == next(iter(self.sides)) and not (taken.plain or taken.notes)
                if first and not taken.chosen and done > MIN_STEPS:
                    taken.steps, taken.ends = done, True  # A short round could run past its end.
                    taken.notes.append(f"the verdict stops early, after a crash in {error.reason}")
                    raise _Exhausted from None
            raise
        self._ahead[name] = ahead
        return times


def run(
    payloads: Mapping[str, bytes],
    check: ResultCheck,
    seconds: float,
    timeout: float,
    steps: int | None = None,
    progress: bool | str = False,
    lease: Lease = sharing.lease,
    until: Until | None = None,
) -> ComparisonFields:
    """Check and time the sides, and return the record's fields. The baseline's payload is first."""
    start = time.monotonic()
    end = start + MAX_BUDGETS * seconds
    with progress_bar(progress, "compare") as bar:
        sides = check.examine(payloads, timeout, lease)
        trial = Trial(payloads, sides, seconds, timeout, steps, lease, check)
        most, length = schedule(seconds, list(sides.values()))
        # When to stop depends on the clock and on evenness, and never on the ratio that was seen.
        fit = most
        while not trial.enough or (fit > 0 and len(trial.taken.evidence) < most):
            have, began = len(trial.taken.evidence), time.monotonic()
            bar.total = bar.n + max(1, max(MIN_ROUNDS, min(most, have + fit)) - have)
            trial.take(length)
            fit = int((end - time.monotonic()) / (time.monotonic() - began))
            bar.update()
        check.revise(sides)

        def so_far() -> ComparisonFields:
            fields = {"sides": sides, **trial.taken.fields(), "unchecked": check.unchecked}
            fields["disturbance"] = lost = trial.live.disturbance
            if lost > disturbance.limit():  # The ratio stands, and is never reused.
                fields |= {"disturbed": True, "transient": True}
            return cast(ComparisonFields, fields)

        # Each look is a chance to be misled, so the rounds are doubled from one to the next.
        while until and time.monotonic() < start + until.seconds and until.wants_more(so_far()):
            bar.total = bar.n + (more := len(trial.taken.evidence))
            while not trial.enough or (more > 0 and time.monotonic() < start + until.seconds):
                trial.take(length)
                more -= 1
                bar.update()
        bar.total = bar.n

    for side in sides.values():
        del side["needs"], side["room"]
        side["device_name"] = machine.describe()["devices"].get(side["device"], {}).get("name")
    return so_far()
