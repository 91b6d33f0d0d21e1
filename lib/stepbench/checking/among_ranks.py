"""Tracing a job of several ranks. This runs in each of them.

Ranks may combine their gradients in any way, and a sharded parameter gets its own past autograd.
So a gradient is recorded, and replaced by a test gradient, where the optimizer is about to use it.
"""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from stepbench.checking import recording
from stepbench.checking.recording import Recorder
from stepbench.checking.traces import Plan, Trace
from stepbench.timing import lockstep

ENLARGING = 2.0**13  # A power of two can be undone exactly.
SEED_STRIDE = 2**16


def seed_offsets() -> tuple[int, ...]:
    """Return what to add to the seeds of Python, NumPy and torch on this rank.

    Ranks that drew the same numbers must go on doing so, and those that drew others too.
    """
    states = random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()
    own = list(map(pickle.dumps, states))
    every = zip(*lockstep.gather(own), strict=True)
    return tuple(SEED_STRIDE * ranks.index(mine) for ranks, mine in zip(every, own, strict=True))


class RankRecorder(Recorder):
    def __init__(self, plan: Plan, wait: Callable[[], None]) -> None:
        super().__init__(plan, wait)
        self._given: dict[int, tuple[int, int]] = {}  # each test gradient's id and version

    def _hook(self, follower: recording.Follower) -> None:
        pass

    def _before_update(self, optimizer: Any, args: Any = (), options: Any = None) -> Any:
        if torch.compiler.is_compiling() or recording.capturing():
            return super()._before_update(optimizer)
        plain = args[1] if len(args) > 1 else options.get("closure")
        if not callable(plain):
            return self._feed(optimizer)

        def closure() -> Any:
            loss = plain()
            self._feed(optimizer)
            return loss

        return args[:1], options | {"closure": closure}

    def _feed(self, optimizer: torch.optim.Optimizer) -> None:
        scale = getattr(optimizer, "grad_scale", None)  # A fused optimizer unscales by itself.
        scale = 1.0 if scale is None else float(scale)
        with self._off_the_clock(), torch.no_grad():
            for follower in (f for group in optimizer.param_groups for f in self._members(group)):
                gradient, key = follower.tensor.grad, id(follower)
                # One optimizer may hand the gradients on to another.
                if gradient is None or self._given.get(key) == (id(gradient), gradient._version):
                    continue
                follower.reached = True
                follower.total = recording.fold(gradient, self.elements) / scale
                driven = self.driven and gradient.layout == torch.strided
                follower.record.fed.add("test" if driven else "real")
                if driven:
                    size = scale * recording.ORDINARY
                    test = recording.test_gradient(gradient, follower.seed, self.number, size)
                    gradient.copy_(recording.sharded_like(test, gradient))
                    self._given[key] = id(gradient), gradient._version
        super()._before_update(optimizer)

    @contextmanager
    def _enlarging(self) -> Iterator[None]:
        """Leave the gradients of each backward pass large enough to be clipped."""
        plain, factor = torch.autograd.backward, 1.0

        def multiply(by: float) -> None:
            for follower in self.followers.values():
                if follower.tensor.grad is not None:
                    follower.tensor.grad.mul_(by)

        def backward(*args: Any, **options: Any) -> None:
            nonlocal factor
            if torch._C._current_autograd_node() is not None:  # as under a checkpoint
                return plain(*args, **options)
            multiply(1 / factor)
            plain(*args, **options)
            multiply(factor := ENLARGING)

        with patch.object(torch.autograd, "backward", backward):
            yield

    @contextmanager
    def step(self) -> Iterator[None]:
        self._given.clear()
        with self._enlarging() if self.large else nullcontext(), super().step():
            yield


def joined(own: Trace) -> Trace:
    """Return one trace that holds every rank's. Each is compared with the same rank's only."""
    if lockstep.size == 1:
        return own
    for record in own.parameters + own.buffers:
        record.rank = lockstep.rank
    every = lockstep.gather(own)
    results = [
        {
            f"{place} on rank {rank}".strip(): value
            for rank, result in enumerate(step)
            for place, value in result.items()
        }
        for step in zip(*(each.results for each in every), strict=True)
    ]
    return every[0]._replace(
        results=results,
        parameters=[record for each in every for record in each.parameters],
        buffers=[record for each in every for record in each.buffers],
        clips=tuple(sorted({limit for each in every for limit in each.clips})),
    )
