"""Marking the parts of a step."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from threading import get_ident
from typing import Any

OTHER = "other"

# A mark is the phase that was entered (None when one was left) and a reading of some clock.
Mark = tuple[str | None, Any]

_marks: list[Mark] = []
_read: Any = None  # reads the clock for a mark
_thread: int | None = None  # the one whose marks are recorded
_timed_thread: int | None = None  # the one whose steps are timed without marks
entered: set[str] = set()  # the phases of those steps


def mark(name: str | None) -> None:
    """Enter a phase, or leave the innermost one. This must not be compiled."""
    if _thread == get_ident():
        _marks.append((name, _read()))
    elif name is not None and _timed_thread == get_ident():
        entered.add(name)


def are_recorded() -> bool:
    return _thread is not None


def are_left_out() -> bool:
    """Whether the step runs only for its total time, so that nothing may be added to it."""
    return _timed_thread is not None


def _compiling() -> bool:
    # torch.compile must not see `_thread`, or it would compile again when the timing starts.
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_compiling()


class phase:
    """Credit the time inside a `with` block to a phase. Outside a measurement it does nothing.

        with sb.phase("forward"):
            loss = model(x).mean()

    Time in an inner phase does not count towards the outer one. A phase has no effect on another
    thread than the step's, or inside a function that torch.compile compiles.

    Args:
        name: The phase's name in the results.
    """

    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = str(name)

    def __enter__(self) -> None:
        if not _compiling():
            mark(self.name)

    def __exit__(self, *exception: object) -> None:
        if not _compiling():
            mark(None)


@contextmanager
def _noting(read: Any, thread: int | None, timed_thread: int | None) -> Iterator[list[Mark]]:
    """A step that is being timed may itself time steps. Only the innermost timing gets marks."""
    global _marks, _read, _thread, _timed_thread
    outer = _marks, _read, _thread, _timed_thread
    _marks, _read, _thread, _timed_thread = [], read, thread, timed_thread
    try:
        yield _marks
    finally:
        _marks, _read, _thread, _timed_thread = outer


def recording(read: Callable[[], Any]) -> AbstractContextManager[list[Mark]]:
    """Collect the marks that `phase` makes on this thread, each with a value of `read()`."""
    return _noting(read, get_ident(), None)


def left_out() -> AbstractContextManager[list[Mark]]:
    """Collect no marks and read no clock for them. Only their names are noted, in `entered`."""
    return _noting(None, None, get_ident())


def split(
    marks: list[Mark], between: Callable[[Any, Any], float], total: float
) -> dict[str, float]:
    """Return each phase's seconds without its inner phases. With `other` they add up to `total`."""
    spent: dict[str, float] = {}
    open_phases: list[str] = []
    previous = None
    for name, reading in marks:
        if open_phases:
            spent[open_phases[-1]] += between(previous, reading)
        if name is not None:
            open_phases.append(name)
            spent.setdefault(name, 0.0)
        elif open_phases:
            open_phases.pop()
        previous = reading
    spent.pop(OTHER, None)
    return spent | {OTHER: max(0.0, total - sum(spent.values()))}
