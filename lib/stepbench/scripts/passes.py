"""A pass over a DataLoader or a `for` loop's items: its length, and skipping within it."""

import math
import operator
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from inspect import isgenerator
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data.dataloader import _BaseDataLoaderIter, _DatasetKind
from tqdm import tqdm

SEQUENCES: tuple[Any, ...] = range(0), [], (), np.ones(0)
# Passing over an item of these costs nothing.
LISTED = Tensor, *map(type, SEQUENCES), *(type(iter(each)) for each in SEQUENCES)
MAX_LISTED = 10**7


class Pass:
    """`given` counts the items so far, with the `skipped` ones. The `length` may be unknown."""

    def __init__(self, length: int | None) -> None:
        self.length, self.given, self.skipped, self.over = length, 0, 0, False
        self.may_be_cut = False  # as an evaluation that is known to go to its end

    def skip(self, count: int) -> None:
        """Leave out the next `count` items."""
        self.given += count
        self.skipped += count

    @property
    def spent(self) -> bool:
        return self.over or (self.length is not None and self.given >= self.length)


class Pace:
    """How fast a count rises with the steps. It may rise in only some of them."""

    def __init__(self) -> None:
        self._seen: int | None = None
        self._first: tuple[int, int] | None = None
        self.rate: float | None = None  # a step

    def note(self, step: int, count: int) -> None:
        if self._seen is not None and count > self._seen:
            then, before = self._first = self._first or (step, count)
            if step > then:
                self.rate = (count - before) / (step - then)
        self._seen = count


class Limit:
    """A test of a counter that ends a loop, such as `step >= max_steps`.

    Attributes:
        steps: After how many steps it will do so, once the counter has been seen to move.
        restarts: Whether the counter has been seen to start again.
    """

    def __init__(self) -> None:
        self.steps: int | None = None
        self.restarts = False
        self._pace, self._left = Pace(), math.inf

    def read(self, done: int, left: int, undisturbed: bool) -> None:
        """Note that the counter has that much `left` to go, after `done` steps."""
        self.restarts |= left > self._left
        if undisturbed and not self.restarts and left < self._left:
            self._pace.note(done, -left)
            if self._pace.rate:
                self.steps = done + math.ceil(left / self._pace.rate - 1e-9)
        self._left = left


def _sources(thing: Any) -> list[Any]:
    """Return what an iterable takes its items from, through enumerate, zip and progress bars."""
    if type(thing) is enumerate:
        return _sources(thing.__reduce__()[1][0])
    if type(thing) is zip:
        return [source for each in thing.__reduce__()[1] for source in _sources(each)]
    if isinstance(thing, tqdm):
        return _sources(thing.iterable)
    if isgenerator(thing) and thing.gi_frame and thing.gi_code.co_name == "__iter__":
        return _sources(thing.gi_frame.f_locals.get("self"))
    return [thing]


def _length(source: Any) -> int | None:
    with suppress(Exception):  # `len` of an iterable dataset may raise anything.
        if type(source) is islice:
            with warnings.catch_warnings(action="ignore"):
                parts: Any = source.__reduce__()[1]
            inner, start, stop, stride = parts
            return len(range(start, min(stop, length_of(inner) or stop), stride))
        if not isinstance(source, _BaseDataLoaderIter):
            return operator.length_hint(source) or None
        loader: Any = source
        if loader._dataset_kind != _DatasetKind.Iterable:
            return len(loader) - int(loader._num_yielded)
        size, samples = getattr(loader._index_sampler, "batch_size", 1), len(loader._dataset)
        return int(samples // size if loader._drop_last else -(-samples // size))
    return None


def length_of(iterable: Any) -> int | None:
    """Return how many items are to come, if that is known."""
    return min(filter(None, map(_length, _sources(iterable))), default=None)


def through(iterable: Iterable[Any], begun: Callable[[Pass], None]) -> Iterator[Any]:
    """Yield the items, and hand their `Pass` to `begun` with the first.

    After a skip, the items of a list or a range are its last ones. Any other iterable goes on with
    its next items and ends early, and `enumerate` counts as if they were its last.
    """
    this, items = Pass(length_of(iterable)), iter(iterable)
    listed = (this.length or 0) < MAX_LISTED and all(type(s) in LISTED for s in _sources(iterable))
    counted = type(iterable.iterable if isinstance(iterable, tqdm) else iterable) is enumerate
    dropped = 0
    try:
        for item in items:
            if not this.given:
                begun(this)
            this.given += 1
            yield (item[0] + this.skipped - dropped, item[1]) if counted and this.skipped else item
            if listed and this.skipped > dropped:
                deque(islice(items, this.skipped - dropped), 0)
                dropped = this.skipped
            elif this.skipped and this.spent:
                break
    finally:
        this.over = True
