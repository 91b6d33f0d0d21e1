"""What a script's loop statements call, once `rewriting` has changed them."""

import operator
from collections.abc import Callable, Iterable, Iterator
from threading import get_ident
from typing import Any

import numpy as np
from torch.compiler import is_dynamo_compiling

from stepbench import inputs
from stepbench.errors import Ended
from stepbench.scripts import passes
from stepbench.scripts.chores import Chore
from stepbench.scripts.course import Course
from stepbench.scripts.hooks import state
from stepbench.scripts.rhythm import REQUEST
from stepbench.scripts.steps import Stepper

MIN_REQUESTS = Ended.MIN_STEPS + 5


def _are_whole(*values: Any) -> bool:
    return all(type(each) is int or isinstance(each, np.integer) for each in values)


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

    def compares(self, place: tuple[str, int, int, str, int | None], left: Any, right: Any) -> Any:
        """Return the comparison that `place` names, which decides a `break` or a `while`."""
        *_, name, level = place
        answer, leaves_if, epochs = (
            getattr(operator, name)(left, right),
            level is None,
            self.course.epochs,
        )
        if not (_are_whole(left, right) and state.thread == get_ident()):
            return answer
        # The counter must come to the other value, or one further if equal values do not leave.
        further = getattr(operator, name)(0, 0) != leaves_if
        to_go = 0 if answer == leaves_if else int(abs(right - left)) + further
        if level:
            return epochs.goes_on(level, to_go)
        return (
            leaves_if if epochs.is_cut_by(place, self.course.steps + state.due, to_go) else answer
        )

    def divides(
        self, place: tuple[str, int, int], counter: Any, every: Any, remainder: Any, *begun: Any
    ) -> Any:
        """Return `counter % every == remainder and all(begun)`, unless that is brought forward."""
        own = not (is_dynamo_compiling() or state.inside) and state.thread == get_ident()
        if not (
            own and self.stepper.started and _are_whole(counter, every, remainder) and every > 0
        ):
            answer = counter % every == remainder
            return answer and all(begun) if begun else answer
        epochs = self.course.epochs

        def describe() -> Chore:
            over = (
                epochs.own().spent if epochs.own else bool(epochs.current and epochs.current.over)
            )
            return Chore(
                inputs.name_of(place[:2]), int(every), epochs.apart and over, int(remainder)
            )

        return self.course.is_due((place, every), int(counter), describe, all(begun))

    def holds(self, _: None, answer: Any) -> Any:
        """Return the answer of a whole test, of which `divides` has answered a part."""
        if not is_dynamo_compiling() and self.course.just_due:
            answer = bool(answer)
            self.course.confirm(answer)
        return answer
