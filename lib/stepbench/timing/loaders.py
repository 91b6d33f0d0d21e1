"""Telling when a DataLoader's workers have used up their head start.

Workers fill their queue whenever the loop is held up, as in its first step. If they are slower than
the loop, it does not wait for them until that queue is empty, so the steps until then are too
quick. Meanwhile the backlog grows: the batches that are ordered, and that no worker has begun.
"""

import multiprocessing
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from statistics import fmean
from typing import Any

from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from stepbench.timing import lockstep
from stepbench.timing.clock import Clock, Step
from stepbench.timing.loops import MIN_TURNS, HeadStart

MAX_GROWTH = 0.02  # for each batch that is drawn; steps are too quick by this share
MIN_STRETCH = 4  # steps between two looks, so that the host can run ahead of a device
MIN_DRAWS = 32  # With few workers, a backlog's first batch takes a while to show.
MIN_QUEUES = 8
MAX_S = 120.0


class _Seen:
    """One loader's unfinished batches, at each draw of its latest turn."""

    def __init__(self, workers: int, queue: int) -> None:
        self.workers, self.queue, self.draws = workers, queue, 0
        self.unfinished: deque[int] = deque(maxlen=max(workers, MIN_STRETCH))

    @property
    def backlog(self) -> int:
        return max(0, self.unfinished[-1] - self.workers)

    @property
    def keeps_up(self) -> bool:
        """Whether the batches come in half the time that the loop allows them."""
        most = max(self.unfinished)
        return (
            2 * most < self.workers and 4 * most < self.draws - 1
        )  # A few may be quick by chance.

    @property
    def least_draws(self) -> int:
        """A queue that is neither full nor empty may be emptying, behind noise in the loading."""
        between = self.workers < max(self.unfinished) < self.queue
        return max(MIN_DRAWS, MIN_TURNS * self.workers, MIN_QUEUES * self.queue * between)


class Backlog:
    """The backlog of all loaders at each batch that was drawn, in `series`."""

    def __init__(self) -> None:
        self.series: list[int] = []
        self._seen: dict[int, _Seen] = {}
        self._fresh: set[int] = set()  # A later epoch's head start is real, as each epoch has it.

    def note(self, loader: Any) -> None:
        key, workers = id(loader), loader._num_workers
        if not loader._num_yielded:
            self._fresh.add(key)
        queue = workers * loader._prefetch_factor
        ending = loader._send_idx - loader._rcvd_idx < queue
        if not (ending or key in self._fresh):
            with suppress(NotImplementedError):  # macOS cannot tell a queue's length.
                unfinished = loader._tasks_outstanding - loader._data_queue.qsize()
                seen = self._seen.get(key) or self._seen.setdefault(key, _Seen(workers, queue))
                seen.unfinished.append(unfinished)
                seen.draws += 1
        self.series.append(sum(seen.backlog for seen in self._seen.values()))

    @property
    def workers(self) -> int:
        return sum(seen.workers for seen in self._seen.values())

    @property
    def _window(self) -> int:
        """Return a number of draws in whole turns, which grows so that slow growth shows."""
        turn = self.workers or 1
        return min(len(self.series) // 2, turn * max(2, len(self.series) // (4 * turn)))

    @property
    def grows(self) -> bool:
        if not (n := self._window):
            return False
        return fmean(self.series[-n:]) - fmean(self.series[-2 * n : -n]) > MAX_GROWTH * n

    @property
    def _settled(self) -> bool:
        if all(seen.keeps_up for seen in self._seen.values()):
            return True
        return (
            len(self.series) >= max(seen.least_draws for seen in self._seen.values())
            and not self.grows
        )

    def run_on(self, clock: Clock, step: Step, limit: int | None = None) -> int:
        """Run at most `limit` steps, until the backlog is steady. Return how many they were."""
        done, end, drawn = 0, clock.now() + MAX_S, -1
        while True:
            over = self._settled or len(self.series) == drawn or clock.now() > end
            count = max(lockstep.gather(0 if over else max(MIN_STRETCH, self.workers)))
            if (count := count if limit is None else min(count, limit - done)) <= 0:
                return done
            drawn, done = len(self.series), done + count
            clock.flow(step, count)

    def head_start(self, steps: int, timed: int) -> HeadStart:
        """Return what the watched `steps` show, of which `timed` were to count."""
        own = HeadStart()
        if any(max(seen.unfinished) >= seen.workers for seen in self._seen.values()):
            reached = fmean(self.series[-self._window :]) - max(1, MAX_GROWTH * timed)
            first = next(place for place, n in enumerate(self.series) if n >= reached)
            first, each = len(self.series) if self.grows else first, steps / len(self.series)
            own = HeadStart(round(first * each), max(1, round(self.workers * each)), self.grows)
        return HeadStart.longest(lockstep.gather(own))


@contextmanager
def watched() -> Iterator[Backlog]:
    """Note the backlog at each batch that a loader with workers gives."""
    kind: Any = _MultiProcessingDataLoaderIter
    backlog, plain = Backlog(), kind._next_data

    def noting(loader: Any) -> Any:
        backlog.note(loader)
        return plain(loader)

    kind._next_data = noting
    try:
        yield backlog
    finally:
        kind._next_data = plain


def use_up(clock: Clock, step: Step, limit: int | None = None) -> HeadStart:
    """Run at most `limit` steps to use up any head start. All of them count as a part of it."""
    if not any(lockstep.gather(bool(multiprocessing.active_children()))) or limit == 0:
        return HeadStart()
    with watched() as backlog:
        clock.flow(step, steps := min(MIN_STRETCH, limit or MIN_STRETCH))
        steps += backlog.run_on(clock, step, limit and limit - steps)
    return backlog.head_start(steps, 0)._replace(steps=steps)
