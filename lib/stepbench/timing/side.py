"""One side of one round of a comparison. This runs in a worker, which holds the built step."""

import random
from typing import Any

import numpy as np

from stepbench.timing import case, child, devices, host, memory, sampling, tracing
from stepbench.timing.clock import Clock, Sample
from stepbench.timing.packing import unpack

REWARM_S = 0.007
SLOW = 0.05  # A step this long gains nothing from warm caches.

_side: "_Side"


class _Side:
    def __init__(self, payload: bytes, warm_s: float, core: int | None) -> None:
        # Cores differ, on shared machines by 10% and more, so both sides start from the same one.
        self.core = core
        host.move_to_core(core)
        # Every fork starts with one heap, whose layout would favour the same side in every round.
        sizes = random.SystemRandom()
        self.padding = [bytearray(int(2 ** sizes.uniform(9, 17))) for _ in range(32)][::2]
        self.peak, self.clock = memory.Peak(), Clock(devices.in_use)
        build, params, _ = unpack(payload)
        child.seed(0)
        self.step = case.build_step(build, params)
        self.clock.warm(self.step)
        self.slow = sampling.warm_up(self.clock, self.step, warm_s, 5 * warm_s)[-1] > SLOW
        self.peak.reset()
        self.samples: list[Sample] = []


def prepare(payload: bytes, warm_s: float, core: int | None) -> None:
    global _side
    _side = _Side(payload, warm_s, core)


def burst(seconds: float) -> list[float]:
    """Time steps for about `seconds`, and at least one."""
    host.move_to_core(_side.core)
    clock, step = _side.clock, _side.step
    if not _side.slow:  # The other side has just had the caches, and the GPU.
        warm_at = clock.now() + REWARM_S
        while clock.now() < warm_at:
            clock.total(step)
    samples: list[Sample] = []
    end = clock.now() + seconds
    while not samples or (clock.now() < end and len(samples) < 25):
        samples.append(sampling.one(clock, step))
    _side.samples += samples
    return [sampling.stored(sample.seconds) for sample in samples]


def finish(device: str) -> dict[str, Any]:
    peak_memory, memory_kind = _side.peak.read().get(device, (None, None))
    clock, samples = _side.clock, _side.samples
    values = [value.values for value in tracing.returned(clock.result).values()]
    if clock.stalls:
        samples = [clock.sample(_side.step) for _ in range(3)]
    return {
        "shares": sampling.median_phases(samples, 1.0),
        "peak_memory": peak_memory,
        "memory_kind": memory_kind,
        "nan": any(array.dtype.kind == "f" and bool(np.isnan(array).any()) for array in values),
    }
