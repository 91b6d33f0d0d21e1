"""Statistics of consecutive step times: a loop's period, mean step and recurring slow steps.

A loop's cost is its mean step, since slow steps count too. A slow step is a real cost and not noise
if it recurs, either after a fixed number of steps or in every independent build.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from stepbench import stats
from stepbench.stats import Estimate, Series

REACH = 120  # After the warm-up, this many steps contain any period of up to 50 twice.
SLOW_RATIO = 1.5  # times the median step
STALL_S = 5e-4  # Cold caches alone can add this much to a step.
MIN_SHARE = 0.02  # A cost below this share of the loop's time is ignored.
MAX_STRAY_SHARE = 0.05  # of the time, in slow steps that marked steps may fail to explain
MIN_TURNS = 4  # of a DataLoader's workers
HEAD_START = "the DataLoader's workers were using up a head start, so later steps may be slower"

Passes = Sequence[Sequence[float]]  # the same step numbers, in several builds


class HeadStart(NamedTuple):
    """What a DataLoader's workers mean for the steps that may be timed. See `loaders`."""

    steps: int = 0  # that it took to use up their head start
    turn: int = 1  # The loop waits once in so many steps, as each worker gives a batch in turn.
    left: bool = False  # whether the head start outlasted the steps

    @classmethod
    def longest(cls, found: Sequence["HeadStart"]) -> "HeadStart":
        return cls(*map(max, zip(*found, strict=True)))

    def whole(self, count: int, done: int = 0) -> int:
        """Return at least `count` steps that, with those `done`, make enough whole turns."""
        if self.turn == 1:
            return count
        return self.turn * max(MIN_TURNS, -(-(done + count) // self.turn)) - done


def times_of(side: Mapping[str, Any]) -> list[float]:
    """One side's step times in one round of a comparison."""
    return [seconds for burst in side["bursts"] for seconds in burst]


def period(times: Series) -> int:
    """Return the number of steps after which the times repeat, or 1 if no period shows."""
    changes = np.diff(times)  # A trend would match itself at every distance.
    n = len(changes)
    lags = np.arange(2, (n + 1) // 2 + 1)
    if n < 5 or not changes.any():
        return 1
    products = np.fft.irfft(np.abs(np.fft.rfft(changes, 2 * n)) ** 2)[lags]
    energy = np.cumsum(changes**2)
    # Twice the product over the sum of squares is 1 only where the two stretches are equal.
    match = 2 * products / (energy[n - lags - 1] + energy[-1] - energy[lags - 1])
    return int(lags[np.argmax(match >= 0.98 * match.max())]) if match.max() > 0.8 else 1


@lru_cache(maxsize=16)
def weights(count: int, period: int) -> np.ndarray:
    """Return weights under which each position in the period counts equally. They are shared."""
    places = np.arange(count) % period
    return np.asarray(1 / np.bincount(places)[places] / min(period, count))


def mean(values: Series, period: int) -> float:
    return float(np.dot(values, weights(len(values), period)))


def mean_count(counts: Sequence[Any], period: int) -> float | None:
    """Return `mean` of a count, as an integer if it never varies, or None if a step lacks it."""
    if not counts or not all(isinstance(n, Real) and not isinstance(n, bool) for n in counts):
        return None
    constant = len(set(counts)) == 1 and counts[0] % 1 == 0
    return int(counts[0]) if constant else mean(counts, period)


def mean_step(times: Series, period: int) -> Estimate:
    """Return `mean` with its interval, which comes from up to 10 blocks of whole periods."""
    middle, periods = mean(times, period), len(times) // period
    count = min(periods, max(5, min(10, len(times) // 50)))
    if count < 2:
        return Estimate(middle)
    size = periods // count * period
    blocks = np.log(np.reshape(times[: count * size], (count, size)).sum(1) / size).tolist()
    return Estimate.around(middle, stats.margin(blocks) * stats.dependence(times, count))


def recurring(passes: Passes) -> np.ndarray:
    """Return each step's lowest time over the passes. Noise only adds time, so this removes it."""
    return np.asarray(np.min(passes, axis=0))


def _bumps_recur(times: np.ndarray) -> bool:
    """Whether the same step numbers are slower than their neighbours in every build."""
    around = np.lib.stride_tricks.sliding_window_view(
        np.pad(times, ((0, 0), (7, 7)), "reflect"), 15, axis=1
    )
    bumps = np.maximum(0, times / np.quantile(around, 0.25, axis=2) - 1)
    shared = bumps.min(0).mean()
    if len(times) == 1:  # One build can only raise a suspicion.
        return bool(shared > max(MIN_SHARE, 1 / times.size))
    random = np.random.default_rng(0)
    chance = [random.permuted(bumps, axis=1).min(0).mean() for _ in range(100)]
    return bool(shared - np.mean(chance) > MIN_SHARE / 2 and shared >= np.quantile(chance, 0.98))


def uneven(passes: Passes) -> bool:
    """Whether, in every pass, a typical early step differs from the loop's mean step."""
    times = np.array(passes)
    third = max(1, times.shape[1] // 3)
    skew = np.log(times.mean(1) / np.median(times, 1))
    trend = np.log(times[:, -third:].mean(1) / np.median(times[:, :third], 1))
    return any(
        (signs > limit).all() or (signs < -limit).all()
        for signs, limit in ((skew, 0.05), (trend, 0.08))
    ) or _bumps_recur(times)


def lone_step(times: Series) -> tuple[int, float] | None:
    """Find a single unusually slow step. Return its index and its share of the time, or None.

    One occurrence does not show how often such a step comes.
    """
    middle, place = np.median(times), int(np.argmax(times))
    excess = np.subtract(times, middle)
    share = float(excess[place] / np.sum(times))
    alone = (excess > excess[place] / 3).sum() == 1
    return (
        (place, share)
        if alone and share > MIN_SHARE and times[place] > SLOW_RATIO * middle
        else None
    )


def _strays(passes: Passes, reference: Series) -> bool:
    """Whether every pass has slow steps at step numbers where `reference` has none."""
    times, known = np.array(passes), np.array(reference) / np.median(reference)
    relative = times / np.median(times, 1, keepdims=True)
    lost = np.where(relative > SLOW_RATIO * np.maximum(1, known), relative - known, 0)
    return bool((lost.sum(1) > MIN_SHARE * relative.sum(1)).all())


def slow_alike(plain: Passes, paired: Passes) -> bool:
    """Whether passes that took turns have the same slow steps as the undisturbed ones."""
    known = recurring(plain)
    return not _strays(paired, known) and not _strays([list(known)], recurring(paired))


def stall_share(times: Series, known: Series | None = None) -> float:
    """The share of the time that is lost in slow steps, beyond those that `known` has too."""
    expected = np.full(len(times), np.median(times))
    if known is not None:
        expected *= np.maximum(1, np.divide(known, np.median(known)))
    lost = np.subtract(times, expected)
    return float(lost[lost > (SLOW_RATIO - 1) * expected + STALL_S].sum() / np.sum(times))


def goes_on_alike(times: Series, later: Series, period: int, skipped: int) -> bool:
    """Whether steps that follow `times`, after some `skipped` ones, can stand for them.

    They cannot if the times drift, or if either stretch has slow steps besides the period's.
    """
    pattern = [np.min(times[place::period]) for place in range(period)]
    onward = np.resize(np.roll(pattern, -len(times) - skipped), len(later))
    usual = max(np.mean(times), onward.mean())
    if len(later) <= 2 and np.mean(later) > SLOW_RATIO * usual + STALL_S:
        return False  # So few steps are their own median, and none of them would stand out.
    stray = max(stall_share(times, np.resize(pattern, len(times))), stall_share(later, onward))
    return stray <= MAX_STRAY_SHARE and abs(stats.drift(list(times))) <= 0.1


def has_quick_steps(times: Series) -> bool:
    """Whether some steps are so quick, as with a short batch, that they lower the mean by 1%."""
    saved = 1 - np.divide(times, np.median(times))
    return bool(saved[saved > 0.2].sum() > 0.01 * len(times))


def one_sided(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    """Whether one side stalls more than the other, judging by each round's `stall_share`.

    Noise affects both sides alike. A real cost falls on one side, either heavily or in many rounds.
    """
    least, most = sorted((np.mean(ours), np.mean(theirs)))
    chance = stats.margin(np.subtract(ours, theirs).tolist(), 0.99) if len(ours) >= 4 else np.inf
    return bool(most - least > max(MIN_SHARE / 2, chance) or most > 0.06 + 3 * least)
