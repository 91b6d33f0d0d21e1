"""Judging what two sides did after the traced steps. `following` notes it. This needs no torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from stepbench import text
from stepbench.checking import settings
from stepbench.schema import Check


@dataclass
class Reach:
    """How far a side was followed."""

    steps: int = 0  # with none skipped on purpose
    chores: int = 0  # the step by which a script's periodic work had been brought forward
    ends: int = 0  # of epochs, after that
    epochs: int | None = None  # in its run, if it went on to the last of them


@dataclass
class History:
    """What a side did. `settings` holds each setting's values, by the epochs ended and the step."""

    reach: Reach = field(default_factory=Reach)
    losses: list[float] = field(default_factory=list)  # if each step returned one number
    unskipped: int = 0  # the steps before anything was skipped
    random_state: int = 0
    settings: dict[tuple[int, int], dict[str, set[Any]]] = field(default_factory=dict)
    # The `training` flags, by what they follow.
    flags: dict[str, dict[tuple[str, str], bool]] = field(default_factory=dict)
    evaluation_modes: set[bool] = field(default_factory=set)  # the model's `training` flags there
    skipped_batches: int = 0
    last_epoch: float = math.inf  # the count of ends at which it had skipped to that
    failure: str | None = None


def parting_step(ours: Sequence[float], theirs: Sequence[float]) -> int | None:
    """Return the step at which two loops' identical results suddenly differ, or None.

    Rounding is not the cause of such a jump, since it shows from the start or in the last digit
    first.
    """
    for number, (a, b) in enumerate(zip(ours, theirs, strict=False), 1):
        if a != b:
            return number if number > 3 and abs(a - b) > 1e-5 * max(abs(a), abs(b)) else None
    return None


def _parting(ours: History, theirs: History) -> int | None:
    return parting_step(ours.losses[: ours.unskipped], theirs.losses[: theirs.unskipped])


def _other_results(ours: History, theirs: History, on_cpu: bool) -> tuple[bool | None, str] | None:
    if not (step := _parting(ours, theirs)):
        return None
    a, b = ours.losses[step - 1], theirs.losses[step - 1]
    words = f"the sides return the very same until step {step}, and there {a:.6g} against {b:.6g}"
    if on_cpu and ours.random_state == theirs.random_state:
        return False, words
    return None, f"unchecked: later steps, as {words}; other random numbers may explain that"


def _flipped(side: History, moment: str) -> list[tuple[str, str]]:
    first = next(iter(side.flags.values()))
    return [key for key, flag in side.flags[moment].items() if flag != first[key]]


def _other_flags(ours: History, theirs: History) -> tuple[bool, str] | None:
    """Find a module that changes its `training` flag on one side only."""
    sides = ("candidate", theirs, ours), ("baseline", ours, theirs)
    for side, own, other in sides:
        if own.evaluation_modes == {True} and other.evaluation_modes == {False}:
            return False, f"only the {side} evaluates in training mode; is model.eval() missing?"
    for moment in (each for each in ours.flags if each in theirs.flags):
        for side, own, other in sides:
            others = _flipped(other, moment)
            for key in _flipped(own, moment):
                flag = own.flags[moment][key]
                # Under other names, only a side that changes nothing at all shows a difference.
                if other.flags[moment].get(key, flag if others else not flag) != flag:
                    name, mode = key[0].rstrip(".") or key[1], "training" if flag else "evaluation"
                    words = f"after {moment}, only the {side} trains with {name} in {mode} mode"
                    return False, words + ("" if flag else "; is model.train() missing?")
    return None


def _compared(ours: History, theirs: History) -> list[tuple[int, int]]:
    """Return the moments at which both sides updated. One skipped update may shift a schedule."""
    found = []
    for moment in (each for each in ours.settings if each in theirs.settings):
        if bool(ours.settings[moment]) != bool(theirs.settings[moment]):
            break
        if ours.settings[moment]:
            found.append(moment)
    return found


def _values(values: set[Any]) -> Any:
    ordered = tuple(
        sorted(values, key=lambda value: (value, "") if type(value) is float else (0, repr(value)))
    )
    return ordered[0] if len(ordered) == 1 else ordered


def _other_settings(
    ours: History, theirs: History, tolerance: float
) -> tuple[bool | None, str] | None:
    """Find a setting that was the same at the first update, and is not at a later one."""
    followed: list[str] | None = None
    agreed = 0  # the last step at which they did
    for ends, step in _compared(ours, theirs):
        a, b = ours.settings[ends, step], theirs.settings[ends, step]
        names = [name for name in followed or a if name in a and name in b]
        apart = [n for n in names if not settings.close(_values(a[n]), _values(b[n]), tolerance)]
        if followed is None:
            followed = [name for name in names if name not in apart]
        elif name := next((each for each in apart if each in followed), None):
            skipped = step > min(ours.unskipped, theirs.unskipped)
            when = f"after the end of epoch {ends}" if ends and skipped else f"at step {step:,}"
            when = "in the last epoch" if ends >= ours.last_epoch else when
            words = f"{name} is {settings.contrast(_values(a[name]), _values(b[name]))}, {when}"
            identical = ours.losses[:agreed] == theirs.losses[:agreed] and ours.losses
            if ends < 2 or (identical and ours.skipped_batches == theirs.skipped_batches):
                return False, words
            doubt = "a metric's rounding may explain that"
            return None, f"unchecked: later epochs, as {words}; {doubt}"
        agreed = step
    return None


def revised_on_ranks(
    check: Check,
    ours: Sequence[History],
    theirs: Sequence[History],
    on_cpu: bool,
    tolerance: float | None,
) -> Check:
    """Call `revised` for each rank. Once the results of one part, those of the others follow."""
    pairs = list(zip(ours, theirs, strict=True))
    parts = [_parting(*pair) or math.inf for pair in pairs]
    order = sorted(range(len(pairs)), key=parts.__getitem__)
    found = {n: revised(check, *pairs[n], on_cpu, tolerance, n == order[0]) for n in order}
    rank = min(found, key=lambda n: (False, None, True).index(found[n]["same"]))
    if "late" in found[rank] and any(each != found[rank] for each in found.values()):
        return found[rank] | {"words": f"{found[rank]['words']} (on rank {rank})"}
    return found[rank]


def revised(
    check: Check,
    ours: History,
    theirs: History,
    on_cpu: bool,
    tolerance: float | None,
    by_results: bool = True,
) -> Check:
    """Add the sides' histories to the check of their traces. `ours` is the baseline's."""
    if check["same"] is False:
        return check
    found = [_other_flags(ours, theirs), _other_settings(ours, theirs, tolerance or 1e-6)]
    if check["same"] and by_results and not tolerance:
        found.append(_other_results(ours, theirs, on_cpu))
    if ours.failure:
        found.append((None, f"unchecked: later steps, as the baseline fails at {ours.failure}"))
    for same, words in sorted(filter(None, found), key=lambda each: each[0] is None):
        if same is False or check["same"]:
            return check | {"same": same, "words": words, "late": True}
    if compared := _compared(ours, theirs):
        until = max(step for _, step in compared if step <= max(ours.reach.steps, compared[0][1]))
        check = check | {"rates_until": until}
        check["words"] += f"; the learning rate was followed to step {until:,}"
        if ends := compared[-1][0]:
            check["words"] += f" and over {text.count(ends, 'end')} of an epoch"
        check["words"] += ", and no further"
    if any(moment.startswith("the end") and moment in theirs.flags for moment in ours.flags):
        check = check | {"words": f"{check['words']}; the training flags agree in the next epoch"}
    return check
