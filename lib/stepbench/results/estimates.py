"""From the rounds of a comparison to ratios, their intervals and a verdict on each."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

from stepbench import stats
from stepbench.results import epochs
from stepbench.schema import CourseFields, Evidence, Round, SideRound
from stepbench.stats import Estimate
from stepbench.timing import loops

Details = Evidence | Mapping[str, Any]  # a comparison's rounds, or its whole record
Pair = tuple[str, str]  # the baseline's name and a candidate's


def verdict(speedup: float, interval: tuple[float, float], threshold: float) -> str:
    low, high = interval
    if low > 1 and speedup > 1 + threshold:
        return "faster"
    if high < 1 and speedup < 1 / (1 + threshold):
        return "slower"
    return "same" if 1 / (1 + threshold) <= low and high <= 1 + threshold else "inconclusive"


@dataclass(frozen=True)
class Change:
    """One quantity on both sides. `ratio` is the baseline's over the candidate's."""

    baseline: float | None
    candidate: float | None
    ratio: float = math.nan
    interval: tuple[float, float] = (math.nan, math.nan)
    verdict: str | None = None

    @classmethod
    def of(cls, baseline: float, ratio: Estimate, threshold: float) -> "Change":
        """The candidate's value follows from the ratio, so that the two cannot contradict it."""
        word = verdict(ratio.value, ratio.interval, threshold)
        return cls(baseline, baseline / ratio.value, ratio.value, ratio.interval, word)


def round_times(details: Details, names: Pair, whole: bool = False) -> list[tuple[float, float]]:
    """Return the baseline's and the candidate's time for a step of the loop, in each round.

    With `whole`, a step has its share of the work at an epoch's end too.
    """

    def typical_steps(round_: Round) -> tuple[float, float]:
        ours, theirs = ([median(burst) for burst in round_[name]["bursts"]] for name in names)
        if not details["together"]:
            return median(ours), median(theirs)
        # Neighbouring bursts are paired, since they saw the same noise.
        ratio = math.exp(median(math.log(a / b) for a, b in zip(ours, theirs, strict=True)))
        return median(ours), median(ours) / ratio

    def mean_steps(round_: Round) -> tuple[float, float]:
        ours, theirs = (loops.mean(loops.times_of(round_[n]), details["periods"][n]) for n in names)
        return ours, theirs

    def with_chores(round_: Round) -> tuple[float, float]:
        ours, theirs = typical_steps(round_) if details["even"] else mean_steps(round_)
        a, b = (epochs.beside_s(round_[name].get("course")) * whole for name in names)
        return ours + a, theirs + b

    whole = whole or unit(details, names) != "epoch"  # Without epochs, chores are a step's.
    return list(map(with_chores, details["rounds"]))


def courses(details: Details, name: str) -> list[CourseFields]:
    """Return the course of a script's run as each round found it, or none for another workload."""
    return [each[name]["course"] for each in details["rounds"] if "course" in each[name]]


def steps_in(details: Details, name: str, unit: str) -> float | None:
    """Return the steps in a side's epoch or run, if every round knew them."""
    counts: list[Any] = [course.get(f"{unit}_steps") for course in courses(details, name)]
    return median(counts) if counts and all(counts) else None


def unit(details: Details, names: Pair) -> str:
    """Return what the sides are compared by: an epoch, or a run of other lengths, or a step."""
    if all(steps_in(details, name, "epoch") for name in names):
        return "epoch"
    ours, theirs = (steps_in(details, name, "run") for name in names)
    sides: Any = details.get("sides") or {}
    by_call = any(sides.get(name, {}).get("script", {}).get("by_call") for name in names)
    return (
        "run"
        if ours and theirs and not (by_call or math.isclose(ours, theirs, rel_tol=0.005))
        else "step"
    )


def whole_times(details: Details, names: Pair) -> list[tuple[float, float]]:
    """Return both sides' time for their `unit`, in each round."""
    a, b = (steps_in(details, name, unit(details, names)) or 1 for name in names)
    return [(a * ours, b * theirs) for ours, theirs in round_times(details, names, whole=True)]


def speedup(details: Details, times: stats.Pairs) -> tuple[float, Estimate]:
    """Return the baseline's time, and the candidate's speed-up, from their times in each round."""
    if details["even"]:
        return median(ours for ours, _ in times), stats.typical_ratio(times)
    return fmean(ours for ours, _ in times), stats.ratio_of_totals(times)


def parts(details: Details, names: Pair, whole: Change) -> dict[str, Change]:
    """Split each side's epoch or run into its steps and the work between them."""
    found: dict[str, list[float]] = {}
    times = round_times(details, names, whole=True)
    for side, (name, total) in enumerate(
        zip(names, (whole.baseline, whole.candidate), strict=True)
    ):
        own, step_s = courses(details, name), fmean(each[side] for each in times)
        shares = {part: fmean(c["beside"][part] for c in own) / step_s for part in own[0]["beside"]}
        for part, share in ({"steps": 1 - sum(shares.values())} | shares).items():
            found.setdefault(epochs.NAMES.get(part, part), []).append(share * (total or 0))
    least = epochs.MIN_SHARE * (whole.baseline or 0)
    return {part: Change(a, b) for part, (a, b) in found.items() if max(a, b) > least}


def profile(details: Details, name: str) -> list[float]:
    """Return that side's time for each step that the verdict covers; empty for even steps."""
    if details["even"]:
        return []
    return list(loops.recurring([loops.times_of(each[name]) for each in details["rounds"]]))


def memory(rounds: Sequence[Round], names: Pair, threshold: float) -> Change:
    """Compare the peaks. There is no ratio unless all are known, and count the same thing."""
    peaks = [[each[name]["peak_memory"] for each in rounds] for name in names]
    pairs = [(a, b) for a, b in zip(*peaks, strict=True) if a and b]
    if len(pairs) < len(rounds):
        known = ([peak for peak in side if peak is not None] for side in peaks)
        ours, theirs = (median(side) if side else None for side in known)
        return Change(ours, theirs)
    found = Change.of(median(a for a, _ in pairs), stats.typical_ratio(pairs), threshold)
    kinds = {rounds[0][name]["memory_kind"] for name in names}
    return found if len(kinds) == 1 else Change(found.baseline, found.candidate)


def phases(details: Details, names: Pair, step: Change, threshold: float) -> dict[str, Change]:
    """Compare each phase. On each side, the phases add up to that side's step time."""
    rounds, times = details["rounds"], round_times(details, names)

    def split(side: SideRound, step_s: float) -> dict[str, float]:
        chores = {name: s / step_s for name, s in epochs.in_step(side).items() if s < step_s}
        found = {name: share * (1 - sum(chores.values())) for name, share in side["shares"].items()}
        return found | {name: found.get(name, 0) + share for name, share in chores.items()}

    every = [
        [split(each[name], both[side]) for each, both in zip(rounds, times, strict=True)]
        for side, name in enumerate(names)
    ]

    def one(phase: str) -> Change:
        shares = [[each.get(phase) for each in own] for own in every]
        ours, theirs = (
            None if set(own) == {None} else fmean(share or 0 for share in own) * (total or 0)
            for own, total in zip(shares, (step.baseline, step.candidate), strict=True)
        )
        spent = [(a * x, b * y) for a, b, (x, y) in zip(*shares, times, strict=True) if a and b]
        if not (ours and theirs) or len(spent) < len(rounds) or details.get("shares_of_one_pass"):
            return Change(ours, theirs)
        by_round = stats.typical_ratio(spent)
        ratio = Estimate.around(ours / theirs, math.log(by_round.high / by_round.value))
        return Change.of(ours, ratio.including(*by_round), threshold)

    seen = dict.fromkeys(
        phase for both in zip(*every, strict=True) for each in both for phase in each
    )
    return {phase: one(phase) for phase in sorted(seen, key="other".__eq__)}
