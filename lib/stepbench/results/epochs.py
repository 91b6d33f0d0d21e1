"""The time of a script's epoch and of its whole run, and the words for them."""

import math
from collections.abc import Mapping
from typing import Any

from stepbench import stats, text
from stepbench.schema import CaseFields, CourseFields
from stepbench.stats import Estimate
from stepbench.timing import loops

# One process shows another's epoch no better than this; docs/benchmarks.md has the errors.
MIN_MARGIN = 0.15
MIN_SHARE = 0.001  # of an epoch, for a part to be named
NAMES = {"other": "other work"}


def beside_s(course: CourseFields | None) -> float:
    """Return the seconds that a script spends between its steps, for each step."""
    return sum(course["beside"].values()) if course else 0.0


def in_step(fields: Mapping[str, Any]) -> dict[str, float]:
    """Return the work between steps that counts as a part of them, as it does without epochs."""
    course = fields.get("course")
    if not course or course["epoch_steps"]:
        return {}
    return {name: seconds for name, seconds in course["beside"].items() if seconds}


def _each_step(case: CaseFields) -> Estimate:
    """Return a step with its share of the work between steps. Drift widens the interval."""
    course, times = case["course"], case["free_samples"] or case["samples"]
    step = loops.mean_step(times, case["period"])
    total = step.value + beside_s(course)
    own = max(0.0, step.high - step.value, abs(stats.drift(times)) * step.value)
    return Estimate.around(total, max(MIN_MARGIN, math.hypot(own, course["beside_error"]) / total))


def time_of(case: CaseFields, steps: str) -> Estimate | None:
    """Return the time of the `epoch_steps` or the `run_steps`, if they are known."""
    course: Any = case.get("course") or {}
    if not (count := course.get(steps)):
        return None
    return Estimate(*(count * seconds for seconds in _each_step(case)))


def whole_steps(count: float) -> int:
    """A last step may have fewer batches than the others."""
    return math.ceil(count - 0.05)


def _span(found: Estimate) -> str:
    value, low, high = text.durations(*found)
    if found.high > 4 * found.low:
        return f"very roughly {value}, from steps that were too uneven for an interval"
    return f"{value} ({low.split()[0]} to {high.split()[0]})"


def opening(case: CaseFields, step_s: float) -> list[str]:
    """Return the first sentences of `watch`: an epoch or why there is none, and the whole run."""
    course = case["course"]
    found = [f"The end of an epoch cannot be reached, as {course['no_epoch']}."]
    if (count := course["epoch_steps"]) and (epoch := time_of(case, "epoch_steps")):
        parts = [f"{text.count(whole_steps(count), 'step')} of {text.seconds(step_s)}"] + [
            f"{NAMES.get(name, name)} {text.durations(count * seconds)[0]}"
            for name, seconds in course["beside"].items()
            if count * seconds > MIN_SHARE * epoch.value
        ]
        found = [f"An epoch takes {_span(epoch)}: {', '.join(parts)}."]
    if count and course["varies"]:
        found[0] += f" That is an early one, and {course['varies']} may make later ones differ."
    elif not (count or course["missed"]):
        found = [f"There is no end of an epoch to reach, as {course['no_epoch']}."]
    if (steps := course["run_steps"]) and steps != count and (run := time_of(case, "run_steps")):
        length = text.count(whole_steps(steps), "step")
        if count:
            epochs = f"{steps / count:,.2f}".rstrip("0").rstrip(".")
            length = length if epochs == "0" else f"{epochs} epoch{'s' * (epochs != '1')}"
        unless = f", unless {course['exit']} ends it sooner" if course["exit"] else ""
        unless += ", if all epochs are alike" if count and course["varies"] else ""
        found.append(f"The whole loop of {length} takes {_span(run)}{unless}.")
    return found


def rows(course: CourseFields, with_chores: bool = True) -> list[tuple[str, str]]:
    """Say what comes between the steps, what was skipped, and what is missing."""
    found = [
        ("periodic", f"{chore['place']} takes {text.seconds(chore['seconds'])} {every}")
        for chore in course["chores"]
        for every in [f"every {text.count(round(chore['every']), 'step')}"]
        if with_chores and chore["seconds"] / chore["every"] > 0.1 * beside_s(course)
    ]
    skipped = []
    if course["skipped_steps"]:
        skipped.append(f"{text.count(course['skipped_steps'], 'step')} of an epoch")
    if course["skipped_batches"]:
        skipped.append(f"{course['skipped_batches']:,} of an evaluation's batches")
    if skipped:
        words = "counted as the timed ones are; a cost that grows or comes later is not seen"
        found.append(("skipped", f"up to {text.listed(skipped)}, {words}"))
    if course["missed"]:
        found.append(("left out", course["missed"]))
    return found
