"""One side of one round of a comparison. This runs in a worker, which holds the built step."""

import math
import multiprocessing
import random
import threading
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any

from stepbench import host
from stepbench.jobs import gathering
from stepbench.jobs.built import Built, numbers_in
from stepbench.jobs.case import Shortening
from stepbench.schema import ScriptFields, SideRound
from stepbench.timing import loaders, lockstep, loops, phases, sampling, shares
from stepbench.timing.clock import Loop, Sample

MAX_BURST_STEPS = 25
IDLE_THREADS = ("Inductor", "tqdm", "stepbench")  # They only wait for a compiler, or watch.


class _Side:
    def __init__(self, payload: bytes, core: int | None) -> None:
        # Cores differ, on shared machines by 10% and more, so both sides start from the same one.
        self.core = core if lockstep.size == 1 else None
        host.move_to_core(self.core)
        # Every fork starts with one heap, whose layout would favour the same side in every round.
        sizes = random.SystemRandom()
        self.padding = [bytearray(int(2 ** sizes.uniform(9, 17))) for _ in range(32)][::2]
        self.built = Built(payload, seed=0)
        self.clock, self.noting = self.built.clock, False
        self.step = self.followed = self.built.step
        self.items: list[Any] = []
        self.every: list[float] = []  # also the steps that lead up to a burst
        self.samples: list[Sample] = []
        self.step_s = 0.0

    def noted(self) -> Any:
        result = self.followed()
        self.items.append(getattr(self.built.step, "items", None))
        return result

    def shares(self, period: int | None) -> dict[str, float] | None:
        times = [sample.seconds for sample in self.samples]
        if period is None:
            return shares.of_median(shares.take(self.clock, self.step, times, 1)[0], 1.0)
        if self.noting and not self.clock.stalls:
            return shares.of_mean(self.samples, 1.0, period)
        with suppress(Exception):  # The loop may end with the pass, whose times stand.
            marked, alike = shares.take(self.clock, self.step, times, period)
            if alike or self.clock.stalls:
                return shares.of_mean(marked, 1.0, period)
        return None


_side: _Side  # from `build` until `finish`


def current() -> _Side:
    return _side


def build(payload: bytes, core: int | None) -> None:
    global _side
    _side = _Side(payload, core)


def warm_up(seconds: float, shortening: Shortening, noting: bool, follower: str | None) -> None:
    """Run the side's first step. Then warm it up for `seconds`, or for one step.

    A side that is `noting` marks its phases and keeps each step's samples, and the function that
    `follower` names may wrap its step. All that takes time, so no verdict may rest on it.
    """
    side, clock = _side, _side.clock
    host.move_to_core(side.core)
    if isinstance(side.step, Loop):
        side.step.follow(clock, *shortening)
    if noting:
        side.followed = resolve_name(follower)(side.step) if follower else side.step
        side.step, side.noting = side.noted, True
    clock.warm(side.step)
    phases.entered.clear()
    side.step_s = max(1e-7, min(sampling.warm_up(clock, side.step, seconds, 5 * seconds)))
    side.built.peak.reset()


def advance(lead: int, count: int) -> list[float]:
    """Run `lead` steps and time the next `count`, all as one plain loop."""
    host.move_to_core(_side.core)
    every = _side.clock.flow(_side.step, lead + count, marked=_side.noting)
    _side.every += [sample.seconds for sample in every[bool(_side.clock.devices) :]]
    _side.samples += every[lead:]
    return [sampling.stored(sample.seconds) for sample in every[lead:]]


def watched(lead: int, count: int, run_on: bool) -> tuple[list[float], loops.HeadStart]:
    """Do as `advance` does, and tell of a loader's head start. It may `run_on` to find its end."""
    clock, before = _side.clock, _side.clock.finished
    with loaders.watched() as backlog:
        times = advance(lead, count)
        with suppress(Exception):  # The loop may end with the pass, whose times stand.
            backlog.run_on(clock, _side.step, None if run_on else 0)
    found = backlog.head_start(clock.finished - before, count)
    return times, found._replace(steps=found.steps and before + found.steps)


def burst(seconds: float) -> list[float]:
    """Time steps for about `seconds`, and at least one, after another side's turn."""
    count = min(MAX_BURST_STEPS, math.ceil(seconds / _side.step_s))
    return advance(_side.clock.lead_in(_side.step_s), count)


def finished() -> int:
    return _side.clock.finished


def followed() -> tuple[ScriptFields, float | None] | None:
    """If the side is a script, return how it was followed, and the samples in its mean step."""
    script = getattr(_side.built.step, "script", None)
    counted = gathering.combined({"items": loops.mean_count(_side.items[1:], 1)})
    return (script(), counted["items"]) if script else None


def _works_in_background() -> bool:
    """Whether the step has threads or child processes of its own, such as a DataLoader's."""
    others = set(threading.enumerate()) - {threading.current_thread()}
    busy = [thread for thread in others if not thread.name.startswith(IDLE_THREADS)]
    return bool(busy or multiprocessing.active_children())


def observe(device: str, period: int | None) -> SideRound:
    """Return the round's phase shares, peak memory and other observations.

    With a `period`, the shares are those of the loop's mean step, and otherwise of a typical step.
    They are left out if the steps after a pass are not like its own.
    """
    clock, result = _side.clock, _side.clock.result
    peak_memory, memory_kind = _side.built.peak.read().get(device, (None, None))
    found: SideRound = {
        "peak_memory": peak_memory,
        "memory_kind": memory_kind,
        "can_pause": not (_works_in_background() or clock.stalls or len(clock.devices) > 1),
    }
    if period is None:
        found["stalls"] = loops.stall_share(_side.every)
    if (split := _side.shares(period)) is not None:
        found["shares"] = split
    result = clock.result if result is None else result  # A script's unmarked steps have none.
    found["nan"] = any(bool(each.isnan().any()) for each in numbers_in(result))
    return gathering.combined(found)


def finish() -> SideRound:
    """Free the side. A script first goes to the ends of its epochs."""
    global _side
    step, found = _side.built.step, SideRound()
    if isinstance(step, Loop) and (course := step.course(step, 0)):
        found["course"] = course
    del _side
    return found
