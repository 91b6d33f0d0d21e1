"""From the rounds of a comparison to ratios, their intervals and a verdict on each."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median
from typing import Any

from stepbench.schema import Evidence, Round
from stepbench.timing import loops, stats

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


def change(
    ours: Sequence[float | None], theirs: Sequence[float | None], threshold: float
) -> Change:
    """Estimate the ratio, its interval and the verdict from each round's value on both sides."""
    pairs = [(a, b) for a, b in zip(ours, theirs, strict=True) if a and b]
    if len(pairs) < len(ours):
        known = ([value for value in side if value is not None] for side in (ours, theirs))
        base, other = (median(values) if values else None for values in known)
        return Change(base, other)
    centre, half = stats.trimmed_interval([math.log(a / b) for a, b in pairs])
    ratio, interval = math.exp(centre), (math.exp(centre - half), math.exp(centre + half))
    # The candidate's value follows from the ratio, so that the two cannot contradict it.
    level = median(a for a, _ in pairs)
    return Change(level, level / ratio, ratio, interval, verdict(ratio, interval, threshold))


def of_totals(times: Sequence[tuple[float, float]], threshold: float) -> Change:
    """The ratio of the two sides' total times, in which a rare slow round counts in full."""
    ours, theirs = map(fmean, zip(*times, strict=True))
    error = stats.standard_error([a / ours - b / theirs for a, b in times])
    ratio, half = ours / theirs, math.exp(stats.t_quantile(len(times) - 1, 0.98) * error)
    interval = ratio / half, ratio * half
    return Change(ours, theirs, ratio, interval, verdict(ratio, interval, threshold))


def widened(found: Change, ratios: Sequence[float], threshold: float) -> Change:
    """Widen the interval to include `ratios`, and update the verdict."""
    ends = *found.interval, *ratios
    interval = min(ends), max(ends)
    return replace(found, interval=interval, verdict=verdict(found.ratio, interval, threshold))


def step_times(round_: Round, names: Pair, together: bool) -> tuple[float, float]:
    """Return each side's step time in one round of even steps.

    If the sides took turns, neighbouring bursts are paired, since they saw the same noise.
    """
    ours, theirs = ([median(burst) for burst in round_[name]["bursts"]] for name in names)
    if not together:
        return median(ours), median(theirs)
    ratio = math.exp(median(math.log(a / b) for a, b in zip(ours, theirs, strict=True)))
    level = median(ours)
    return level, level / ratio


def round_times(details: Details, names: Pair) -> list[tuple[float, float]]:
    """Return the baseline's and the candidate's time for a step of the loop, in each round."""
    if details["even"]:
        return [step_times(each, names, details["together"]) for each in details["rounds"]]

    def mean(round_: Round, name: str) -> float:
        return loops.mean(loops.times_of(round_[name]), details["periods"][name])

    return [(mean(each, names[0]), mean(each, names[1])) for each in details["rounds"]]


def profile(details: Details, name: str) -> list[float]:
    """Return that side's time for each step that the verdict covers; empty for even steps."""
    if details["even"]:
        return []
    return list(loops.recurring([loops.times_of(each[name]) for each in details["rounds"]]))


def phases(details: Details, names: Pair, step: Change, threshold: float) -> dict[str, Change]:
    """Compare each phase. On each side, the phases add up to that side's step time."""
    rounds, times = details["rounds"], round_times(details, names)

    def one(phase: str) -> Change:
        shares = [[each[name]["shares"].get(phase) for each in rounds] for name in names]
        base, other = (
            None if set(own) == {None} else fmean(share or 0 for share in own) * (total or 0)
            for own, total in zip(shares, (step.baseline, step.candidate), strict=True)
        )
        spent = (
            [share and share * pair[side] for share, pair in zip(own, times, strict=True)]
            for side, own in enumerate(shares)
        )
        by_round = change(next(spent), next(spent), threshold)
        if not (base and other and by_round.verdict) or details.get("shares_of_one_pass"):
            return Change(base, other)
        half = by_round.interval[1] / by_round.ratio
        ratio = base / other
        found = Change(base, other, ratio, by_round.interval)
        return widened(found, (ratio / half, ratio * half), threshold)

    seen = dict.fromkeys(p for each in rounds for name in names for p in each[name]["shares"])
    return {phase: one(phase) for phase in sorted(seen, key="other".__eq__)}
