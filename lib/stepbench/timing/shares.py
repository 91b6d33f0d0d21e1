"""Splitting a step's time into phases, by the shares of other steps than those that were timed.

Marks take time, and on a GPU each records an event, so no step that gives a total has them.
"""

import math
from collections.abc import Sequence
from statistics import fmean, median
from typing import NamedTuple

from stepbench.schema import Split, Timings
from stepbench.timing import lockstep, loops, phases
from stepbench.timing.clock import Clock, Sample, Step, is_uniform

MARKED_SHARE = 0.2  # marked steps for each timed one
UNSPLIT = Sample(1.0, {phases.OTHER: 1.0})


class Unmarked(NamedTuple):
    """The times that are to be split. On the host, the two lists are the same."""

    synchronised: Sequence[float]
    loop: Sequence[float]
    period: int


def of_mean(samples: Sequence[Sample], total: float, period: int = 1) -> dict[str, float]:
    """Return the phases of the mean step of a loop with that `period`, scaled to `total`."""
    spent: dict[str, float] = {}
    for sample, weight in zip(samples, loops.weights(len(samples), period).tolist(), strict=True):
        for name, seconds in sample.phases.items():
            spent[name] = spent.get(name, 0.0) + weight * seconds
    scale = total / (sum(spent.values()) or 1)
    return {name: spent[name] * scale for name in sorted(spent, key="other".__eq__)}


def of_median(samples: Sequence[Sample], total: float) -> dict[str, float]:
    """Return the mean phases of the middle half of the steps, scaled to `total`."""
    samples = [sample for sample in samples if sample.phases] or [UNSPLIT]
    ranked = sorted(samples, key=lambda sample: sample.seconds)
    cut = len(ranked) // 4
    middle = of_mean(ranked[cut : len(ranked) - cut], total)
    return dict.fromkeys(of_mean(samples, total), 0.0) | middle


def _marked(clock: Clock, step: Step, count: int) -> list[Sample]:
    """Mark steps of a plain loop, or synchronised ones on a device whose free steps show none."""
    if clock.stalls:
        return [clock.sample(step) for _ in range(count)]
    return clock.flow(step, count, marked=True)


def take(
    clock: Clock, step: Step, times: Sequence[float], period: int, limit: int | None = None
) -> tuple[list[Sample], bool]:
    """Mark whole periods of a plain loop, in at most `limit` steps, after steps of these `times`.

    Also return whether the marked steps stand for those, which needs them to have the same phases
    and no slow steps but the period's.
    """
    if not (entered := clock.entered()):
        return [UNSPLIT], True
    lead = min(1, clock.lead_in(median(times)))
    count = period * math.ceil(MARKED_SHARE * len(times) / period)
    if clock.stalls:  # Its free steps show no phases, and no period either.
        count = max(count, min(len(times), loops.REACH // 2))
    count = min(count, limit - lead) if limit else count
    marked, taken = _marked(clock, step, lead + count)[lead:], lead + count
    # A script's steps around the end of an epoch give no phases, so those after them are marked.
    while not all(lockstep.gather(all(sample.phases for sample in marked))):
        if (taken := taken + count) > (limit or loops.REACH):
            return [UNSPLIT], False
        marked = _marked(clock, step, count)
    names = {name for sample in marked for name in sample.phases}
    later = [sample.seconds for sample in marked]
    alike = clock.stalls or loops.goes_on_alike(times, later, period, lead)
    return marked, alike and count >= period and entered <= names


def _split(times: Unmarked, synchronised: list[Sample], free: list[Sample], alike: bool) -> Split:
    # Phases are scaled to the step, which would hide a device clock that runs fast.
    rates = (sum(each.phases.values()) / max(each.seconds, 1e-9) for each in synchronised)
    return {
        "phases": of_median(synchronised, median(times.synchronised)),
        "mean_phases": of_mean(synchronised, fmean(times.synchronised), times.period),
        "loop_phases": of_mean(free, loops.mean(times.loop, times.period), times.period),
        "overrun": median(rates) > 1.05,
        "phases_match": alike,
    }


def after(clock: Clock, step: Step, times: Unmarked, limit: int | None) -> Split:
    """Split the times by marking the steps that follow them."""
    free, alike = take(clock, step, times.loop, times.period, limit)
    synchronised = free
    if clock.devices and not clock.stalls and clock.entered():
        count = times.period * math.ceil(MARKED_SHARE * len(times.synchronised) / times.period)
        synchronised = [clock.sample(step) for _ in range(min(len(free), count))]
    return _split(times, synchronised, free, alike or is_uniform(step))  # Its slow steps are noise.


def again(clock: Clock, step: Step, timed: Timings) -> Split:
    """Split the times by marking the very steps that were timed, in a step that is newly built."""
    times = Unmarked(timed["samples"], timed["free_samples"] or timed["samples"], timed["period"])
    count = len(times.synchronised) if timed["free_samples"] else 0
    for _ in range(timed["covers"][0] - 2 - count):
        clock.warm(step)
    synchronised = [clock.sample(step) for _ in range(count)]
    free = _marked(clock, step, 1 + len(times.loop))[1:]
    return _split(times, synchronised or free, free, alike=True)
