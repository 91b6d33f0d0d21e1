"""Keeping the ranks of a job in step. A process on its own is a job of one rank.

Every rank runs the same measuring code, so whatever decides how many steps it takes must be
`agreed`. The ranks talk through a gloo group of their own, which the workload never sees.
"""

import pickle
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import wraps
from typing import Any, TypeVar, cast

from stepbench.errors import StepbenchError

FOREVER = timedelta(days=30)  # The caller's timeout comes first.
FAILING = timedelta(seconds=3)  # for the other ranks to meet the same error
ALONE = "another rank has failed"

Value = TypeVar("Value")
Method = TypeVar("Method", bound=Callable[..., Any])

rank, size = 0, 1
waiting = False  # for the other ranks, here
_group: Any = None
_leading = False


class Broken(BaseException):
    """The ranks cannot go on together after this `error`, so no job may recover from it."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def join(store: Any, own: int, count: int) -> None:
    from torch.distributed import ProcessGroupGloo

    global rank, size, _group
    rank, size = own, count
    try:
        _group = ProcessGroupGloo(store, own, count, FOREVER)
    except RuntimeError as error:  # gloo listens where the host's name points, often on loopback.
        if "connectFullMesh" not in str(error):
            raise
        raise StepbenchError(
            "the ranks could not reach each other; set GLOO_SOCKET_IFNAME to the interface that "
            "leads to the other machines"
        ) from None


def _exchange(value: Any, patience: timedelta) -> list[Any]:
    import torch

    def all_of(own: torch.Tensor) -> list[torch.Tensor]:
        found = [torch.empty_like(own) for _ in range(size)]
        _group.allgather([found], [own]).wait(patience)
        return found

    global waiting
    data, waiting = bytearray(pickle.dumps(value)), True
    try:
        longest = max(map(int, all_of(torch.tensor([len(data)], device="cpu"))))
        padded = torch.frombuffer(data.ljust(longest), dtype=torch.uint8)
        return [pickle.loads(each.numpy().data) for each in all_of(padded)]
    finally:
        waiting = False


def gather(value: Value) -> list[Value]:
    """Wait for all ranks, and return the value of each."""
    if size == 1:
        return [value]
    found = _exchange((None, value), FOREVER)
    if any(failure for failure, _ in found):
        raise Broken(StepbenchError(ALONE))
    return [each for _, each in found]


def agreed(value: Value) -> Value:
    """Wait for all ranks, and return the value of rank 0."""
    return gather(None if rank else value)[0]  # type: ignore[return-value]


def share_failure(error: Exception) -> None:
    """Return only if a step has raised such an error on every rank."""
    kind = type(error).__name__
    with suppress(RuntimeError):
        if size == 1 or all(each == kind for each, _ in _exchange((kind, None), FAILING)):
            return
    raise Broken(error)


def everywhere(method: Method) -> Method:
    """Mark a method that all ranks call when rank 0 does, inside `led`."""

    @wraps(method)
    def ordered(self: object, *args: Any) -> Any:
        global _leading
        if not _leading:
            return method(self, *args)
        agreed((type(self).__name__, method.__name__, args))
        _leading = False
        try:
            return method(self, *args)
        finally:
            _leading = True

    return cast(Method, ordered)


def led(work: Callable[[], Value], *subjects: object) -> Value | None:
    """Do `work` on rank 0, where it may decide by what only that rank knows.

    The other ranks repeat each call that it makes to an `everywhere` method of these `subjects`.
    """
    global _leading
    if rank:
        by_kind = {type(each).__name__: each for each in subjects}
        while order := agreed(cast(Any, None)):
            with suppress(Exception):  # Rank 0 has it too, and decides what follows.
                getattr(by_kind[order[0]], order[1])(*order[2])
        return None
    _leading = size > 1
    try:
        result = work()
    except Exception:
        agreed(None)
        raise
    finally:
        _leading = False
    agreed(None)
    return result
