"""Whether a comparison lets a change pass: only if it has shown the change to be sound."""

import math
from enum import IntEnum

from stepbench import text
from stepbench.results.comparison import Comparison


class Outcome(IntEnum):
    """The exit status of `ab --fail-slower`."""

    SOUND = 0
    UNSOUND = 1
    OPEN = 3


def _slowdowns(found: Comparison) -> tuple[float, float, float]:
    """Return the least slowdown that the interval allows, the estimate, and the most."""
    low, high = found.interval
    return 1 / high - 1, 1 / found.speedup - 1, 1 / low - 1


def _unshown(found: Comparison) -> str | None:
    """Return why the change cannot pass, whatever its time."""
    doubt = None if found.same_results else found.check
    if lengths := found.lengths(found.unit):
        doubt = doubt or f"the {found.unit} has {lengths[1]:,} steps in place of {lengths[0]:,}"
    if doubt and found.names[1] not in found.details["unchecked"]:
        remedy = "if that is as you intend, give --no-check"
        return f"the results were not shown to be the same ({doubt}); {remedy}"
    return found.missed and f"the time leaves out {found.missed}"


def wants_more(found: Comparison, allowed: float) -> bool:
    """Whether more rounds could change the outcome to a pass."""
    least, _, most = _slowdowns(found)
    blocked = found.same_results is False or found.incomparable or _unshown(found)
    return not blocked and least <= allowed < most


def judge(found: Comparison, allowed: float) -> tuple[Outcome, str | None]:
    """Return the outcome and its reason. `allowed` is a share, as 0.05 for a slowdown of 5%."""
    name, (least, slowdown, most) = found.names[1], _slowdowns(found)
    limit = f"{100 * allowed:g}% is allowed"
    if found.same_results is False:
        return Outcome.UNSOUND, f"the results differ: {found.check}"
    if found.incomparable:
        return Outcome.OPEN, f"there is no verdict, as {found.incomparable}"
    if least > allowed:
        return (
            Outcome.UNSOUND,
            f"{name}'s {found.unit} is {100 * slowdown:.3g}% slower, and {limit}",
        )
    if words := _unshown(found):
        return Outcome.OPEN, words
    if most <= allowed:
        return Outcome.SOUND, None
    room = max(abs(math.log((1 + allowed) * found.speedup)), 0.005)
    seconds = found.seconds_to_narrow(room, found.details["took_s"])
    remedy = (
        f"--steps {found.steps_needed}" if found.steps_needed else f"--max-seconds {seconds:.0f}"
    )
    words = (
        f"{name} may be up to {text.percent(most)} slower (speed-up {text.span(found.interval)})"
    )
    return Outcome.OPEN, f"{words}, and {limit}; {remedy} or a quieter machine may settle it"
