"""Timing the sides of a comparison: long passes over the same steps, and balanced short rounds.

The first pass runs each side as a plain loop, with its phases marked and its results noted, so no
verdict rests on its times. Steps that the passes show to be even are then timed in many short
rounds. Any others are timed in further passes.
"""

import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from statistics import fmean, median
from typing import Any, NamedTuple, Protocol

from stepbench import host
from stepbench.errors import Ended, MeasurementError, Skipping
from stepbench.jobs import remote
from stepbench.processes import machine, sharing
from stepbench.processes.packing import FirstRun
from stepbench.processes.worker import Args, Result, Worker
from stepbench.progress import progress_bar
from stepbench.schema import ComparisonFields, Evidence, Round, Side, SideRound
from stepbench.timing import loops, turns
from stepbench.timing.loops import times_of

MIN_ROUNDS = 6
MIN_PASSES = 4
MIN_STEPS, MAX_STEPS = 10, 100_000
ROUND_S = 0.125  # sampling for each side in a short round, at the least
BURST_S = 0.003
TURN_S = 0.03  # a side's turn in a pass, long enough to make up for cold caches
WARM_S = 0.02
PASS_S = 6.0  # A pass may take this long whatever the budget.
MAX_PAUSE_GAIN = 1.3  # A side that gains more from taking turns works in the background.
MAX_BUDGETS = 1.8  # The whole comparison aims to end within this many budgets.
SLOW_BUILD_S = 3.0  # Sides that take longer to build are built at the same time, if they fit.
# Once building has taken this long, so few rounds do. Their interval is wider for it.
BUILDING_S, FEW_ROUNDS = 60.0, 3
REAL_EPOCH_S = 15.0
SAMPLE_SHARE = 1 / 30  # of the budget, for timing the batches of a script's evaluation in a round

Sides = Mapping[str, Side]
Lease = Callable[..., AbstractContextManager[Worker]]  # gives a worker, as `sharing.lease` does
Call = Callable[..., Any]  # runs a job on one built side


class Until(NamedTuple):
    """Has a comparison measure on while its fields leave a question open, for that many seconds."""

    wants_more: Callable[[ComparisonFields], bool]
    seconds: float


class ResultCheck(Protocol):
    """Decides whether the candidates compute what the baseline does."""

    unchecked: list[str]
    tolerance: float | None
    follower: str  # names the function that wraps each side's step in its first pass

    def examine(
        self, payloads: Mapping[str, bytes], timeout: float, lease: Lease
    ) -> dict[str, Side]:
        """Return each side's counts and first step times, and each candidate's `check`."""

    def follow(self, name: str, call: Call, seconds: float) -> None:
        """Take a side further after its first pass. The baseline comes first."""

    def revise(self, sides: Sides) -> None:
        """Change those checks by what the sides did there."""


@contextmanager
def blaming(side: str) -> Iterator[None]:
    try:
        yield
    except MeasurementError as error:
        error.reason, error.side = f"{side}: {error.reason}", side
        raise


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


def fit_together(sides: Sequence[Side | FirstRun]) -> bool:
    """Estimate whether all sides fit in memory at once. WSL and macOS would swap, not fail."""
    for device in {device for side in sides for device in side["needs"]}:
        users = [side for side in sides if device in side["needs"]]
        needs = sum(side["needs"][device] for side in users)
        if len(users) > 1 and needs > 0.8 * min(side["room"][device] for side in users):
            return False
    return True


def build_together(sides: Sequence[Side | FirstRun]) -> bool:
    return sum(side["build_s"] > SLOW_BUILD_S for side in sides) > 1 and fit_together(sides)


class _Exhausted(Exception):
    """The baseline failed before the end of a pass, for example because its data ran out."""


class Trial:
    """The timings of a comparison's sides so far. Each call of `take` adds a pass or a round.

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
        self.check, self.seconds = check, seconds
        self.payloads, self.sides, self.timeout, self.lease = payloads, sides, timeout, lease
        self.steps, self.chosen = steps or reach(seconds, sides.values()), steps is not None
        self.together = fit_together(list(sides.values()))
        self.plain: list[Round] = []  # passes in which each side ran undisturbed
        self.paired: list[Round] = []  # passes in which the sides took turns
        self.short: list[Round] = []
        self.notes: list[str] = []
        self.skipping = dict.fromkeys(sides, Skipping())
        self.building_s = self._epoch_s = 0.0
        self.assume_even = False  # Then no pass is run.
        self.ends = False  # A side's loop is too short for anything but passes.
        self._workers: dict[str, Worker] = {}  # those of the round that is running

    # What the evidence shows

    @property
    def warm(self) -> int:
        """The steps at the start of a pass that do not count."""
        return max(2, min(10, self.steps // 10))

    def _times(self, name: str, rounds: Sequence[Round] | None = None) -> list[list[float]]:
        return [times_of(each[name]) for each in rounds or self.plain + self.paired]

    def _can_pause(self) -> bool:
        """Whether the sides may take turns. Background work would get ahead while a side waits."""
        if not all(side["can_pause"] for side in self.plain[0].values()):
            return False
        paused = self.paired + self.short
        return len(paused) < 2 or all(
            min(map(fmean, self._times(name, self.plain)))
            < MAX_PAUSE_GAIN * median(map(fmean, self._times(name, paused)))
            for name in self.sides
        )

    def _stalling(self) -> list[str]:
        """Return the sides whose slow steps come at random or on a timer, not at fixed steps."""

        def shares(name: str) -> list[float]:
            passes = self._times(name)
            known = loops.recurring(passes)
            own = [loops.stall_share(times, known) for times in passes]
            return own + [each[name]["stalls"] for each in self.short]

        (baseline, ours), *others = ((name, shares(name)) for name in self.sides)
        lopsided = [(name, theirs) for name, theirs in others if loops.one_sided(ours, theirs)]
        return sorted({name if sum(theirs) > sum(ours) else baseline for name, theirs in lopsided})

    @property
    def even(self) -> bool:
        """Whether the steps are so alike that short rounds represent the whole loop."""
        return (self.assume_even and not self.ends) or (
            bool(self.plain)
            and not self.ends
            and self._can_pause()
            and not self._stalling()
            and not any(loops.uneven(self._times(name)) for name in self.sides)
        )

    def _pairing_is_fair(self) -> bool:
        """Whether the sides may take turns within a pass without changing what is measured.

        Turns would let a device's queue run empty, and would shift work that runs on a timer.
        """
        if not (self.together and self._can_pause()) or self._stalling():
            return False
        if any(side["device"] != "cpu" for side in self.sides.values()):
            return False
        return len(self.paired) < 2 or all(
            loops.slow_alike(self._times(name, self.plain), self._times(name, self.paired))
            for name in self.sides
        )

    @property
    def evidence(self) -> list[Round]:
        """The rounds that a verdict would rest on now."""
        if self.even:
            return self.paired + self.short
        return self.paired if self.paired and self._pairing_is_fair() else self.plain[1:]

    @property
    def enough(self) -> bool:
        least = MIN_ROUNDS if self.even else MIN_PASSES
        return len(self.evidence) >= (FEW_ROUNDS if self.building_s > BUILDING_S else least)

    def fields(self) -> Evidence:
        """The evidence as the fields of a record."""
        evidence, even = self.evidence, self.even
        # A side that has no shares gets those of its first pass, which marked the same steps.
        first = (self.plain or evidence)[0]
        lacking = any("shares" not in side for each in evidence for side in each.values())
        return {
            "rounds": [
                {n: {"shares": first[n].get("shares", {}), **side} for n, side in each.items()}
                for each in evidence
            ],
            "shares_of_one_pass": lacking and not even,
            "together": self.together and (even or evidence is self.paired),
            "even": even,
            "covers": [self.warm + 1, self.steps],
            "reach_chosen": self.chosen,
            "periods": {
                n: 1 if even else loops.period(loops.recurring(self._times(n))) for n in self.sides
            },
            "stalling": [] if even else self._stalling(),
            "notes": self.notes,
            "nan": [n for n in self.sides if any(each[n]["nan"] for each in self.plain + evidence)],
        }

    # Taking more

    def take(self, seconds: float) -> None:
        """Run the next pass or round that is needed. A short round samples for `seconds`."""
        number = len(self.plain + self.paired + self.short)
        turn = turns.order(list(self.payloads), number)
        try:
            self._take(turn, seconds)
        except _Exhausted:
            self.take(seconds)
        except MeasurementError as error:
            if self._stays_within_script(error) or self._skips_less(error):
                self.take(seconds)
            elif self._only_fails_together(error, turn):
                self.notes.append(
                    f"the sides ran one at a time, after this crash with all loaded: {error.reason}"
                )
                self.together, self.paired, self.short = False, [], []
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
        if (ended := error.ended_after or 0) < Ended.MIN_STEPS:
            return False
        if ended < self.steps and self.chosen:
            cause = error.reason.partition(", which")[0]
            error.reason = f"{cause}; ask for no more steps than that"
            return False
        if ended < self.steps or self.ends:  # It may end sooner in one run than in another.
            self.steps = ended if ended < self.steps else self.steps * 2 // 3
            self.plain, self.paired = [], []
        self.ends, self.short = True, []
        return self.steps >= MIN_STEPS

    def _skips_less(self, error: MeasurementError) -> bool:
        """If a script may have failed for what was skipped, plan to skip less. Return whether so.

        A candidate must bear the skipping of steps that the baseline has borne, unless an epoch is
        short enough to be run in full.
        """
        if not (less := error.skipping_less()) or not error.side:
            return False
        if less.steps:
            self.skipping[error.side] = less
        elif error.side == next(iter(self.sides)) or 0 < self._epoch_s < REAL_EPOCH_S:
            self.skipping = dict.fromkeys(self.sides, less)
            self.paired, self.short, self.plain = [], [], []
        return self.skipping[error.side] == less

    @property
    def _builds_together(self) -> bool:
        return self.together and build_together(list(self.sides.values()))

    def _take(self, turn: list[str], seconds: float) -> None:
        if self.even:
            groups = [turn] if self.together else [[name] for name in turn]
            parts = [self._short_round(group, seconds / len(groups)) for group in groups]
            self.short.append({name: side for part in parts for name, side in part.items()})
        elif self.plain and self._pairing_is_fair():
            with self._built(turn):
                self.paired.append(self._pass(turn))
        else:
            taken: Round = {}
            for group in [turn] if self._builds_together else [[name] for name in turn]:
                with self._built(group):
                    taken |= {name: self._pass([name])[name] for name in group}
            self.plain.append(taken)

    def _only_fails_together(self, error: MeasurementError, turn: list[str]) -> bool:
        """Whether `error` happened only because all sides were loaded at once.

        Memory may be short, or a GPU may allow one process only. A failure that does not repeat is
        an ordinary crash.
        """
        shared = self.together and (self.even or (self.plain and self._pairing_is_fair()))
        if not (shared or self._builds_together) or error.skipped or error.status == "timeout":
            return False
        if error.status == "oom":
            return True
        if error.died or self.paired or self.short:
            return False
        try:
            self._short_round(turn, 0)
        except MeasurementError:
            return True
        return False

    def _call(
        self, name: str, function: Callable[[*Args], Result], *args: *Args, steps: int = 0
    ) -> Result:
        """Call `function` on that side. The timeout grows with the `steps` that it will run."""
        limit = self.timeout + 4 * steps * self.sides[name]["step_s"]
        with blaming(name), self._workers[name].resumed():
            return self._workers[name].call(function, *args, timeout=limit)

    @contextmanager
    def _built(self, names: Sequence[str]) -> Iterator[None]:
        """Build each of these sides in its own process, which is stopped while the side waits."""
        core, began = host.current_core(), time.monotonic()
        with ExitStack() as stack:
            for name in names:
                payload = self.payloads[name]
                worker = self._workers[name] = stack.enter_context(self.lease(payload))
                if self._builds_together:
                    worker.resume()
                    worker.send(remote.round_runner.build, payload, core)
                else:
                    self._call(name, remote.round_runner.build, payload, core)
            for name in names if self._builds_together else ():
                with blaming(name), self._workers[name].resumed():
                    self._workers[name].receive(self.timeout)
            self.building_s += time.monotonic() - began
            yield

    def _warm_up(self, names: Sequence[str], seconds: float, noting: bool = False) -> None:
        follower = self.check.follower if self.check else None
        for name in names:
            shortening = self.skipping[name], SAMPLE_SHARE * self.seconds
            self._call(name, remote.round_runner.warm_up, seconds, shortening, noting, follower)

    def _observe(self, name: str, bursts: list[list[float]], period: int | None) -> SideRound:
        device = self.sides[name]["device"]
        return {"bursts": bursts, **self._call(name, remote.round_runner.observe, device, period)}

    def _finish(self, name: str) -> SideRound:
        found = self._call(name, remote.round_runner.finish, steps=self.steps)
        if "course" in found:
            self._epoch_s = (found["course"]["epoch_steps"] or 0) * self.sides[name]["step_s"]
        return found

    def _short_round(self, names: Sequence[str], seconds: float) -> Round:
        def burst(name: str) -> list[float]:
            return self._call(name, remote.round_runner.burst, max(BURST_S, seconds / 200))

        with self._built(names):
            self._warm_up(names, WARM_S)
            bursts = turns.take(names, burst, 2, seconds)
            taken = {name: self._observe(name, bursts[name], None) for name in names}
            return {name: taken[name] | self._finish(name) for name in names}

    def _pass(self, names: Sequence[str]) -> Round:
        """Time the same step numbers on each of these sides, in turns if there are several."""
        size = total = self.steps - self.warm
        if len(names) > 1:
            size = math.ceil(TURN_S / min(median(self._times(name)[0]) for name in names))
        taken: Round = {name: {"bursts": []} for name in names}
        self._warm_up(names, 0, noting=not self.plain)
        for turn, start in enumerate(range(0, total, size)):
            lead, count = 0 if turn else self.warm - 2, min(size, total - start)
            for name in turns.order(names, turn):
                taken[name]["bursts"].append(self._advance(name, lead, count))
        for name, side in taken.items():
            period = loops.period(loops.recurring([*self._times(name), times_of(side)]))
            taken[name] = self._observe(name, side["bursts"], period)
            if not self.plain:
                self._follow(name)
            taken[name] |= self._finish(name)
        return taken

    def _follow(self, name: str) -> None:
        side, before = self.sides[name], self._call(name, remote.round_runner.followed)
        if self.check:
            self.check.follow(name, partial(self._call, name, steps=self.steps), self.seconds)
        if before and (after := self._call(name, remote.round_runner.followed)):
            side["script"], side["items"] = after[0], before[1]

    def _advance(self, name: str, lead: int, count: int) -> list[float]:
        """Time a part of a pass. If the baseline fails in its first, the passes are shortened."""
        try:
            return self._call(name, remote.round_runner.advance, lead, count, steps=lead + count)
        except MeasurementError as error:
            if error.died or error.status != "error" or error.ended_after or error.skipped:
                raise
            with suppress(MeasurementError):
                done = self._call(name, remote.round_runner.finished)
                error.reason += f" at step {done + 1}"
                first = name == next(iter(self.sides)) and not (self.plain or self.notes)
                if first and not self.chosen and done > MIN_STEPS:
                    self.steps, self.ends = done, True  # A short round could run past its end.
                    self.notes.append(f"the verdict stops early, after a crash in {error.reason}")
                    raise _Exhausted from None
            raise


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
        while not trial.enough or (fit > 0 and len(trial.evidence) < most):
            have, began = len(trial.evidence), time.monotonic()
            bar.total = bar.n + max(1, max(MIN_ROUNDS, min(most, have + fit)) - have)
            trial.take(length)
            fit = int((end - time.monotonic()) / (time.monotonic() - began))
            bar.update()
        check.revise(sides)

        def so_far() -> ComparisonFields:
            return {"sides": sides, **trial.fields(), "unchecked": check.unchecked}

        # Each look is a chance to be misled, so the rounds are doubled from one to the next.
        while until and time.monotonic() < start + until.seconds and until.wants_more(so_far()):
            bar.total = bar.n + (more := len(trial.evidence))
            while not trial.enough or (more > 0 and time.monotonic() < start + until.seconds):
                trial.take(length)
                more -= 1
                bar.update()
        bar.total = bar.n

    for side in sides.values():
        del side["needs"], side["room"]
        side["device_name"] = machine.describe()["devices"].get(side["device"], {}).get("name")
    return so_far()
