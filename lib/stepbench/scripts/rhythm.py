"""Learning what a script's step is, from the calls of its first few. This needs no torch."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple

from stepbench import inputs
from stepbench.errors import Ended
from stepbench.processes.packing import FirstRun
from stepbench.scripts.statements import Loop, Stack, loops_in

STEPS = 3  # that must have been seen
# An optimizer that has not stepped after this many backward passes is not the one that updates.
MAX_ACCUMULATION, MAX_IDLE_PASSES = 65, 2048
QUIET_S = 10.0  # A script that does not train for this long, and has no optimizer, never will.
ANY, LOADER, REQUEST = -2, -3, -4  # in place of the number of an optimizer or a module


class Event(NamedTuple):
    kind: str  # data, forward, backward or update
    point: int  # how many places to pause the script has passed
    key: int = -1  # which module or optimizer, by first use; -1 for a module without parameters
    name: str = ""
    weight: int = 0  # a module's parameters
    rows: bool = False  # whether its first input is known to have a row for each sample
    changed: bool = False  # whether the parameters have changed since the last backward pass
    stack: Stack = ()


class Rhythm(NamedTuple):
    """When a script's steps begin. A step ends at the first pause after the call that closes it."""

    closer: str  # update, backward or, in inference, forward
    key: int  # the optimizer that closes a step, or in inference the module that opens one
    every: int  # how many such calls make a step
    start: int  # the place to pause at which the first step begins
    samples: int | None  # what shows the samples in a step: LOADER, or a module's input
    words: str
    batches: int = 1  # that a training step takes from DataLoaders
    loops: tuple[Loop, ...] = ()  # the statements that hold its steps, the outermost first
    total: int | None = None  # its steps, if it has been seen to end

    @property
    def trains(self) -> bool:
        return self.closer != "forward"

    @property
    def by_call(self) -> bool:
        """Whether a step is only a call of a model, and no batch or request."""
        return not self.trains and self.key >= -1

    @property
    def request_level(self) -> int | None:
        """The place among the loops of the user's `for` around a loop that generates, if any."""
        if not (self.loops and self.by_call):
            return None
        *outer, inner = self.loops
        if inner.over_items and inputs.is_users(inner.file):
            return None
        return max((n for n, loop in enumerate(outer) if inputs.is_users(loop.file)), default=None)

    def _closing(self, events: Sequence[Event]) -> list[Event]:
        closing = _of(events, "data" if self.key == LOADER else self.closer)
        return [event for event in closing if self.key in (ANY, LOADER, event.key)]

    def steps_in(self, events: Sequence[Event]) -> int:
        return len(self._closing(events)) // self.every

    def with_loops(self, events: Sequence[Event]) -> "Rhythm":
        """Add the loops. The first steps may be a warm-up before them, and the last may follow."""
        own = [event for event in self._closing(events) if event.point >= self.start]
        inside = own[Ended.MIN_STEPS * self.every :] or own[: STEPS + 1][-1:]
        return self._replace(loops=loops_in(inside[0].stack) if own else ())


class Discovery(NamedTuple):
    """What a script's first run shows. `imports.Log` explains the last two."""

    rhythms: tuple[Rhythm, ...]  # one for each rank
    first_run: FirstRun
    early: dict[str, str]
    modules: list[str]


def _of(events: Sequence[Event], kind: str) -> list[Event]:
    return [event for event in events if event.kind == kind]


def _counted(step: Sequence[Event], passes: int) -> int | None:
    """Return what shows the samples of such a step, in which the model must run `passes` times."""
    if _of(step, "data"):
        return LOADER
    model = max(_of(step, "forward"), key=lambda event: event.weight, default=None)
    calls = [event for event in _of(step, "forward") if model and event.key == model.key]
    return model.key if model and model.rows and len(calls) == passes else None


def _training(events: Sequence[Event], ends: list[int], *rule: object) -> Rhythm:
    """Describe the loop whose steps close at the events numbered `ends`."""
    steps = [events[a + 1 : b + 1] for a, b in pairwise(ends)]
    steps = [step for step in steps if _of(step, "backward")] or [events]
    # The first step begins as long before its backward pass as the others do.
    lead = min(_of(step, "backward")[0].point - step[0].point for step in steps)
    step = min(steps, key=len)
    passes, updates = len(_of(step, "backward")), _of(step, "update")
    closer, key, every, how = rule
    names = list({event.key: event.name for event in updates}.values())
    whose = f"each of {len(names)} optimizers" if len(names) > 1 else "".join(names)
    words = f"an update by {whose}" if names else str(how)
    if passes > 1:
        words += f", after {passes} backward passes"
    several_models = len(updates) > 1 and passes > 1  # Each may see the same batch.
    samples = _counted(step, -1 if several_models else passes)
    start = _of(events, "backward")[0].point - lead
    return Rhythm(closer, key, every, start, samples, words, len(_of(step, "data")))  # type: ignore[arg-type]


def _by_optimizer(events: Sequence[Event], optimizers: int) -> Rhythm | None:
    """A step ends with the last of the optimizers that step most often."""
    counts = Counter(event.key for event in _of(events, "update"))
    if max(counts.values()) <= STEPS:
        return None
    closer = [key for key, count in counts.items() if count >= STEPS][-1]
    ends = [n for n, event in enumerate(events) if event.kind == "update" and event.key == closer]
    return _training(events, ends, "update", closer if optimizers > 1 else ANY, 1, "")


def _by_hand(events: Sequence[Event], optimizers: int, over: bool, quiet: bool) -> Rhythm | None:
    """Without an optimizer, a step has as many backward passes as lie between two changes."""
    passes = [n for n, event in enumerate(events) if event.kind == "backward"]
    changes = [count for count, n in enumerate(passes) if events[n].changed]
    if len(changes) >= STEPS and (over or not optimizers or len(passes) > MAX_ACCUMULATION):
        every = median_low(b - a for a, b in pairwise(changes))
        how = "an update by hand"
    elif len(passes) > STEPS and (
        over or len(passes) > MAX_IDLE_PASSES or (quiet and not optimizers and not changes)
    ):
        every, how = 1, "a backward pass, as the parameters never changed"
    else:
        return None
    return _training(events, passes[every - 1 :: every], "backward", ANY, every, how)


def _inference(events: Sequence[Event], patient: bool) -> Rhythm | None:
    """A step is one batch of a DataLoader, or else one pass through the largest module."""
    calls = _of(events, "forward")
    counts = Counter(event.key for event in calls)
    if not (repeated := [event for event in calls if counts[event.key] > STEPS]):
        return None
    model = max(repeated, key=lambda event: event.weight)
    own = [event for event in calls if event.key == model.key]
    feeds = [a for a, b in pairwise(events) if (a.kind, b.kind) == ("data", "forward")]
    feeds = [event for event in feeds if event.point >= own[0].point - len(counts)]
    if len(feeds) > STEPS:
        return Rhythm("forward", LOADER, 1, feeds[0].point, LOADER, "inference on one batch")
    if feeds and patient:  # A batch may take many calls, as in generating text.
        return None
    first = next(event for event in repeated if abs(counts[event.key] - len(own)) <= 1)
    samples = model.key if model.rows and not feeds else None
    return Rhythm("forward", first.key, 1, first.point, samples, f"one call of {model.name}")


def find(
    events: Sequence[Event], optimizers: int, mode: str | None, seconds: float, over: bool
) -> Rhythm | None:
    """Return the script's rhythm, or None if these events do not show it yet.

    It has made that many `optimizers`, and first called a model that many `seconds` ago. It is
    `over` if it has ended.
    """
    kinds = {event.kind for event in events}
    quiet = seconds > QUIET_S
    if mode != "infer" and "backward" in kinds:
        if "update" in kinds:
            return _by_optimizer(events, optimizers)
        return _by_hand(events, optimizers, over, quiet)
    if mode == "infer" or (mode is None and not optimizers and (over or quiet)):
        return _inference(events, not over and seconds < 6 * QUIET_S)
    return None
