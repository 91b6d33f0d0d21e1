"""Comparing learning-rate schedules, which may differ only long after the traced steps."""

import math
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from stepbench.checking import settings
from stepbench.checking.traces import Schedule, Tracked

MIN_HORIZON, MAX_HORIZON = 2000, 20_000  # steps of a scheduler that are forecast
PROGRESS = {"last_epoch", "base_lrs", "best", "num_bad_epochs", "cooldown_counter", "T_cur"}


class Doubt(NamedTuple):
    """A reason to expect that the learning rates will differ at a later step."""

    words: str
    step: int | None  # by which it would show, if that is known
    same: bool | None  # the answer if the check cannot run that far
    certain: bool = False  # whether running further could only confirm it


def _numbers(value: Any) -> Iterator[int]:
    if isinstance(value, tuple):
        for item in value:
            yield from _numbers(item)
    elif type(value) is int:
        yield value


def forecast(optimizer: Any, schedulers: list[Any], began: dict[int, int]) -> list[Schedule]:
    """Step the optimizer's schedulers far ahead, and return each parameter group's schedule."""
    own = [s for s in schedulers if getattr(s, "optimizer", None) is optimizer]
    inner = {id(part) for scheduler in own for part in getattr(scheduler, "_schedulers", ())}
    outer = [scheduler for scheduler in own if id(scheduler) not in inner]
    if not outer:
        return []
    described = {
        f"{type(scheduler).__name__}'s {name}": settings.plain(value)
        for scheduler in own
        for name, value in vars(scheduler).items()
        if name not in PROGRESS and (name == "_milestones" or not name.startswith("_"))
    }
    advanced = max(getattr(s, "last_epoch", 0) - began.get(id(s), 0) for s in own)
    reach = max([MIN_HORIZON, *_numbers(tuple(described.values()))]) + 2
    rates = []
    # One that needs a metric raises at once, and one of a fixed length at its end.
    with warnings.catch_warnings(action="ignore"), suppress(Exception):
        for _ in range(min(reach, MAX_HORIZON)):
            rates.append([float(group["lr"]) for group in optimizer.param_groups])
            for scheduler in outer:
                scheduler.step()
    name = " and ".join(sorted(type(scheduler).__name__ for scheduler in outer))
    complete = len(rates) > 1 and reach <= MAX_HORIZON
    return [Schedule(name, described, advanced, row, complete) for row in np.array(rates).T]


def _parting(ours: np.ndarray, theirs: np.ndarray) -> int | None:
    """Return the first index where two forecasts differ clearly, or failing that, slightly."""
    a, b = ours[: len(theirs)], theirs[: len(ours)]
    apart = abs(a - b) / np.max([*a, *b, 1e-300])
    return next((int(np.argmax(apart > x)) for x in (0.05, 1e-6) if (apart > x).any()), None)


def _when(schedule: Schedule, index: int, steps: int) -> int:
    """Estimate the training step at which entry `index` of the forecast takes effect."""
    return steps + (index + 2) * math.ceil((steps + 1) / schedule.advanced)


def _of_two(ours: Schedule, theirs: Schedule, steps: int) -> Doubt | None:
    """Compare the schedules when both sides step a scheduler, or neither has stepped one yet."""
    if (index := _parting(ours.rates, theirs.rates)) is not None:
        rates = settings.contrast(ours.rates[index], theirs.rates[index])
        if not ours.advanced:
            return Doubt(f"lr will be {rates} after {index} steps of the scheduler", None, False)
        step = _when(ours, index, steps)
        # A scheduler that is stepped before the optimizer runs one ahead, to the same effect.
        shifted = _parting(ours.rates[1:], theirs.rates), _parting(ours.rates, theirs.rates[1:])
        certain = ours.advanced == theirs.advanced > steps and None not in shifted
        return Doubt(f"lr will be {rates} by step {step}", step, False, certain)
    if not (ours.complete and theirs.complete):
        for name, value in ours.settings.items():
            if not settings.close(value, other := theirs.settings.get(name, value)):
                return Doubt(f"{name} is {settings.contrast(value, other)}", None, False)
        if ours.name != theirs.name:
            return Doubt(
                f"the scheduler is {settings.contrast(ours.name, theirs.name)}", None, None
            )
    if ours.advanced != theirs.advanced:
        counts = settings.contrast(ours.advanced, theirs.advanced)
        return Doubt(f"the scheduler's count of steps is {counts}", None, None)
    return None if ours.advanced else Doubt("neither side has stepped its scheduler", None, True)


def _of_one(schedule: Schedule, side: str, other: Tracked) -> Doubt | None:
    """Compare the schedules when only `side` uses a scheduler. The other may set rates by hand."""
    steps, rates = len(other.settings), schedule.rates
    seen = [found.get("lr") for found in other.settings if found]
    now = seen[-1] if seen and seen[-1] else rates[0]
    index = _parting(rates, np.full_like(rates, now))
    if index is None and schedule.complete:
        return None
    if not schedule.advanced:
        return Doubt(f"only the {side} has a scheduler, {schedule.name}", None, None)
    words = f"only the {side} steps a scheduler, {schedule.name}"
    step = None if index is None else _when(schedule, index, steps)
    if index is not None:
        words += f", which takes lr from {now:.4g} to {rates[index]:.4g} by step {step}"
    same = True if len(set(seen)) > 1 else False if seen and not other.sets_rate else None
    return Doubt(words, step, same)


def doubts(pairs: list[tuple[Tracked, Tracked]]) -> list[Doubt]:
    found = []
    for ours, theirs in {(id(a.schedule), id(b.schedule)): (a, b) for a, b in pairs}.values():
        a, b = ours.schedule, theirs.schedule
        if a and b and bool(a.advanced) == bool(b.advanced):
            found.append(_of_two(a, b, len(ours.settings)))
        elif a and (a.advanced or not b):
            found.append(_of_one(a, "baseline", theirs))
        elif b:
            found.append(_of_one(b, "candidate", ours))
    return [doubt for doubt in found if doubt]
