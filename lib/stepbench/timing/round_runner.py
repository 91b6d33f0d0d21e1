"""One side of one round of a comparison. This runs in a worker, which holds the built step."""

import gc
import math
import multiprocessing
import random
import threading
import zlib
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepbench.checking import tracing
from stepbench.processes import child
from stepbench.processes.packing import unpack
from stepbench.schema import ScriptFields, SideRound
from stepbench.timing import case, devices, host, leftovers, loops, memory, phases, sampling, shares
from stepbench.timing.clock import Clock, Sample

REWARM_S = 0.007
SLOW_STEP_S = 0.05  # A step this long gains nothing from warm caches.
IDLE_THREADS = ("Inductor", "tqdm")  # They only wait for a compiler or watch a progress bar.


class _Side:
    def __init__(self, payload: bytes, core: int | None, noting: bool) -> None:
        # Cores differ, on shared machines by 10% and more, so both sides start from the same one.
        self.core = core
        host.move_to_core(core)
        # Every fork starts with one heap, whose layout would favour the same side in every round.
        sizes = random.SystemRandom()
        self.padding = [bytearray(int(2 ** sizes.uniform(9, 17))) for _ in range(32)][::2]
        gc.unfreeze()  # A full collection must cost what it does in a script.
        self.peak, self.clock = memory.Peak(), Clock(devices.in_use)
        build, params, _ = unpack(payload)
        child.seed(0)
        built, self.items = case.build_step(build, params), list[Any]()
        self.script = getattr(built, "script", None)
        self.built = case.noting_items(built, self.items) if self.script else built
        self.noting, self.step = noting, self._noted if noting else built
        self.losses: list[Any] = []
        self.every: list[float] = []  # also the steps that lead up to a burst
        self.step_s = self.clock.warm(self.step)
        self.samples: list[Sample] = []
        phases.entered.clear()

    def _noted(self) -> Any:
        result = self.built()
        if type(result) is float or (isinstance(result, Tensor) and not result.ndim):
            self.losses.append(result.detach() if isinstance(result, Tensor) else result)
        return result

    def time(self, lead: int, count: int) -> list[float]:
        host.move_to_core(self.core)
        every = self.clock.flow(self.step, lead + count, marked=self.noting)
        self.every += [sample.seconds for sample in every[bool(self.clock.devices) :]]
        self.samples += (samples := every[lead:])
        return [sampling.stored(sample.seconds) for sample in samples]


def _side() -> _Side:
    side: _Side = leftovers.held["side"]
    return side


def prepare(payload: bytes, core: int | None, warm_s: float | None, noting: bool = False) -> None:
    """Build the side and run its first step. Then warm it up for `warm_s`, or for one step.

    A side that is `noting` marks its phases, and keeps each step's result and samples. All that
    takes time, so no verdict may rest on it.
    """
    side = leftovers.held["side"] = _Side(payload, core, noting)
    times = sampling.warm_up(side.clock, side.step, warm_s or 0, 5 * (warm_s or 0))
    side.step_s = max(1e-7, min(times))
    side.peak.reset()


def burst(seconds: float) -> list[float]:
    """Time steps for about `seconds`, and at least one."""
    clock, step_s = _side().clock, _side().step_s
    # The other side has just had the caches, and a device's queue is empty.
    lead = math.ceil(REWARM_S / max(step_s, 1e-5)) if step_s < SLOW_STEP_S else len(clock.devices)
    count = min(25, math.ceil(seconds / step_s))
    return _side().time(lead, count)


def advance(lead: int, count: int) -> list[float]:
    """Run `lead` steps and time the next `count`, all as one plain loop."""
    return _side().time(lead, count)


def finished() -> int:
    return _side().clock.finished


def returned() -> tuple[list[float], int]:
    """Return each step's result, if all were single numbers, and a digest of the random state."""
    losses = _side().losses if len(_side().losses) == finished() else []
    real = (x for x in losses if type(x) is float or not (x.is_meta or x.is_complex()))
    return list(map(float, real)), zlib.crc32(torch.get_rng_state().numpy().tobytes())


def followed() -> tuple[ScriptFields, float | None] | None:
    """If the side is a script, return how it was followed, and the samples in its mean step."""
    side = _side()
    return (side.script(), case.typical(side.items[1:], 1)) if side.script else None


def _works_in_background() -> bool:
    """Whether the step has threads or child processes of its own, such as a DataLoader's."""
    others = set(threading.enumerate()) - {threading.current_thread()}
    busy = [thread for thread in others if not thread.name.startswith(IDLE_THREADS)]
    return bool(busy or multiprocessing.active_children())


def _shares(side: _Side, period: int | None) -> dict[str, float] | None:
    times = [sample.seconds for sample in side.samples]
    if period is None:
        return shares.of_median(shares.take(side.clock, side.step, times, 1)[0], 1.0)
    if side.noting and not side.clock.stalls:
        return shares.of_mean(side.samples, 1.0, period)
    with suppress(Exception):  # The loop may end with the pass, whose times stand.
        marked, alike = shares.take(side.clock, side.step, times, period)
        if alike or side.clock.stalls:
            return shares.of_mean(marked, 1.0, period)
    return None


def finish(device: str, period: int | None) -> SideRound:
    """Return the round's phase shares, peak memory and other observations.

    With a `period`, the shares are those of the loop's mean step, and otherwise of a typical step.
    They are left out if the steps after a pass are not like its own.
    """
    side, clock = _side(), _side().clock
    peak_memory, memory_kind = side.peak.read().get(device, (None, None))
    result = clock.result
    found: SideRound = {
        "peak_memory": peak_memory,
        "memory_kind": memory_kind,
        "can_pause": not (_works_in_background() or clock.stalls or len(clock.devices) > 1),
    }
    if period is None:
        found["stalls"] = loops.stall_share(side.every)
    if (split := _shares(side, period)) is not None:
        found["shares"] = split
    result = clock.result if result is None else result  # A script's unmarked steps have none.
    values = [value.values for value in tracing.returned(result).values()]
    found["nan"] = any(array.dtype.kind == "f" and bool(np.isnan(array).any()) for array in values)
    return found
