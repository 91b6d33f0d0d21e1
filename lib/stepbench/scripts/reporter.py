"""What a script's loop statements call, once `statements` has changed them."""

from collections.abc import Callable, Iterable, Iterator
from threading import get_ident
from typing import Any

from stepbench import inputs
from stepbench.errors import Ended
from stepbench.scripts import passes
from stepbench.scripts.chores import Chore
from stepbench.scripts.course import Course
from stepbench.scripts.hooks import state
from stepbench.scripts.rhythm import REQUEST
from stepbench.scripts.steps import Stepper

MIN_REQUESTS = Ended.MIN_STEPS + 5


class Reporter:
    """Tells the course and the stepper what the loops do. `leave` stops the script for good."""

    def __init__(self, course: Course, stepper: Stepper, leave: Callable[[], None]) -> None:
        self.course, self.stepper, self.leave = course, stepper, leave
        self.request_level = stepper.beat.request_level

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, error: BaseException | None, _: object) -> None:
        """Stop the script, unless its loop was so short that it may have been a warm-up."""
        ended = kind in (None, StopIteration) or (isinstance(error, SystemExit) and not error.code)
        long = self.stepper.steps >= Ended.MIN_STEPS or self.course.skipped
        if ended and long and state.thread == get_ident():
            self.leave()

    def over(self, level: int, iterable: Iterable[Any]) -> Iterable[Any]:
        if state.thread != get_ident():
            return iterable
        if level == self.request_level and not self.stepper.started:
            self._take_requests_for_steps(level, passes.length_of(iterable))
        items = self.course.through(level, iterable)
        is_requests = level == self.request_level and self.stepper.beat.key == REQUEST
        return self._requests(items) if is_requests else items

    def _take_requests_for_steps(self, level: int, count: int | None) -> None:
        """With too few requests, a step stays one call of the model."""
        beat = self.stepper.beat
        if count >= MIN_REQUESTS if count else beat.total is None:
            loop = beat.loops[level]
            words = f"one request: a turn of the loop at {inputs.name_of((loop.file, loop.first))}"
            beat = beat._replace(
                key=REQUEST, samples=None, words=words, loops=beat.loops[: level + 1]
            )
            self.stepper.beat = self.course.beat = beat
            self.course.epochs.loops, self.course.most_steps = beat.loops, None

    def _requests(self, items: Iterator[Any]) -> Iterator[Any]:
        for item in items:
            if state.due or not self.stepper.started:
                self.stepper.next_step()
            yield item

    def divides(self, place: tuple[str, int, int], counter: Any, every: Any, remainder: Any) -> Any:
        """Return `counter % every == remainder`, unless the course brings that forward."""
        whole = type(counter) is type(every) is type(remainder) is int and 0 <= remainder < every
        if not whole or state.thread != get_ident():
            return counter % every == remainder
        epochs = self.course.epochs

        def describe() -> Chore:
            at_end = epochs.apart and bool(epochs.current and epochs.current.over)
            return Chore(inputs.name_of(place[:2]), every, at_end, remainder)

        return self.course.is_due((place, every), counter, describe)
