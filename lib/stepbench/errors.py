"""The errors that users see, and the checks that raise them."""

import difflib
import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import NamedTuple

from stepbench import masking

OUT_OF_TIME = "the time limit came first"


class Skipping(NamedTuple):
    """What may be skipped to reach the end of a script's epoch, or what was."""

    steps: bool = True
    evaluation: bool = True
    failure: str | None = None  # the error for which no steps may be


class StepbenchError(Exception):
    """The base of stepbench's errors. Its `message` names the cause and the remedy.

    try:
        sb.measure(build)
    except sb.StepbenchError as error:
        print(error)
    """

    def __init__(self, *message: object) -> None:
        super().__init__(*(masking.message(m) if isinstance(m, str) else m for m in message))

    def add_note(self, note: str) -> None:
        """Add a traceback or a script's output, without the credentials in it."""
        super().add_note(masking.message(note))

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback."""
        return [f"{type(self).__name__}: {self}", *getattr(self, "__notes__", [])]


class Interrupted(KeyboardInterrupt):
    def _render_traceback_(self) -> list[str]:
        return ["Interrupted: the measurement has stopped."]


class InputError(StepbenchError, ValueError):
    """An argument or a file cannot be used, and `message` says why. This is also a ValueError.

    Example:
        sb.measure(build, seconds=-1)  # raises InputError
    """


class Unsupported(StepbenchError):
    """Raise this in a workload that cannot run here. Its case gets the status `unsupported`.

    The `message` becomes the case's reason.

    Example:
        raise sb.Unsupported("this variant needs CUDA")
    """


class MeasurementError(StepbenchError, RuntimeError):
    """A measurement did not finish. A sweep returns a row for such a case instead of raising.

        try:
            sb.measure(build)
        except sb.MeasurementError as error:
            print(error.status, error.reason)

    Attributes:
        status: `oom`, `timeout`, `unsupported` or `error`.
        reason: The cause, in one line.
    """

    def __init__(self, status: str, reason: str) -> None:
        super().__init__(status, reason)
        self.status, self.reason = status, reason
        self.died = False  # The process ended, and raised nothing.
        self.transient = False  # The cause may lie outside the case, so it is never reused.
        self.of_script = False  # Its notes hold a script's traceback and last output.
        self.ended_after: int | None = None  # the steps that its loop had, if that ended
        self.side: str | None = None  # of a comparison, that failed
        self.skipped: Skipping | None = None  # what its script had skipped, which may be the cause

    def skipping_less(self) -> Skipping | None:
        """Return what to skip in another try, or None if skipping was not the cause."""
        if not self.skipped or self.ended_after:
            return None
        return (
            Skipping(evaluation=False)
            if self.skipped.evaluation
            else Skipping(False, False, self.reason)
        )

    @property
    def reason(self) -> str:
        return self._reason

    @reason.setter
    def reason(self, words: str) -> None:
        self._reason = masking.message(words)

    def __str__(self) -> str:
        return self.reason if self.status == "error" else f"{self.status}: {self.reason}"


class Ended(StepbenchError):
    """A loop has no further step. With at least `MIN_STEPS`, it is measured within those."""

    MIN_STEPS = 15

    def __init__(self, subject: str, steps: int | None) -> None:
        self.steps = steps
        when = f"after {steps} step{'s' * (steps != 1)}" if steps else "within its first steps"
        super().__init__(
            f"{subject} ended {when}, which is too early to measure it; "
            f"give it arguments for more steps or epochs (at least {self.MIN_STEPS + 5} steps)"
        )


def choose(kind: str, name: object, valid: Iterable[str]) -> str:
    """Return `name` if it is valid; otherwise raise one line with the nearest valid name."""
    names = list(valid)
    if isinstance(name, str) and name in names:
        return name
    typed = str(name).lower()
    letters = sorted(filter(str.isalnum, typed))
    transposed = [valid for valid in names if sorted(filter(str.isalnum, valid.lower())) == letters]
    nearest = difflib.get_close_matches(typed, transposed or names, n=1, cutoff=0)
    if not nearest:
        raise InputError(f"unknown {kind} {name!r}; there are none to choose from")
    choices = f" (choices: {', '.join(names)})" if 1 < len(names) <= 12 else ""
    raise InputError(f"unknown {kind} {name!r}; did you mean {nearest[0]!r}?{choices}")


def whole_number(name: str, value: object, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= most:
        raise InputError(f"{name} must be a whole number from 1 to {most:,}, not {value!r}")
    return int(value)


def duration(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} must be a positive number of seconds, not {value!r}")
    return float(value)
