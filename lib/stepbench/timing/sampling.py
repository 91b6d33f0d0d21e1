"""How many steps to run: warming up, and sampling until the answer is tight."""

from collections.abc import Sequence
from statistics import fmean, median
from typing import Any

from stepbench.timing import stats
from stepbench.timing.clock import Clock, Sample, Step

WARM_STEPS = 5
SETTLED = 0.95  # the latest steps are at least this share of those before
TIGHT = 0.01  # half the interval, as a share of the median
FEWEST_SAMPLES = 5
MOST_SAMPLES = 10_000


def warm_up(clock: Clock, step: Step, least: float, most: float) -> list[float]:
    """Run for `least` seconds and 5 steps, then until times stop falling; give up after `most`."""
    times: list[float] = []
    start, check_at = clock.now(), WARM_STEPS
    while True:
        times.append(clock.warm(step))
        spent = clock.now() - start
        if spent >= most:
            return times
        if spent >= least and len(times) >= check_at:
            k = max(2, len(times) // 3)
            if median(times[-k:]) >= SETTLED * median(times[-2 * k : -k]):
                return times
            check_at = len(times) + k // 2


def one(clock: Clock, step: Step) -> Sample:
    """A sample, with its phases only where marking them does not slow the step."""
    return Sample(clock.total(step), {}) if clock.stalls else clock.sample(step)


def stored(seconds: float) -> float:
    return max(1e-9, round(seconds, 9))


def take(clock: Clock, step: Step, seconds: float) -> list[Sample]:
    """Sample until the budget is spent, or half of it is and the interval is tight."""
    samples: list[Sample] = []
    start, check_at = clock.now(), 20
    while len(samples) < MOST_SAMPLES:
        samples.append(one(clock, step))
        spent = clock.now() - start
        if spent >= seconds and len(samples) >= FEWEST_SAMPLES:
            break
        if spent >= seconds / 2 and len(samples) >= check_at:
            low, high = stats.median_interval([sample.seconds for sample in samples])
            if high / low <= 1 + 2 * TIGHT:
                break
            check_at = len(samples) * 11 // 10
    return samples


def mean_phases(samples: Sequence[Sample]) -> dict[str, float]:
    names = dict.fromkeys(name for sample in samples for name in sample.phases)
    order = sorted(names, key="other".__eq__)
    return {name: fmean(sample.phases.get(name, 0.0) for sample in samples) for name in order}


def median_phases(samples: Sequence[Sample], total: float) -> dict[str, float]:
    """The split of a typical step: that of the middle half of the steps, scaled to `total`."""
    ranked = sorted(samples, key=lambda sample: sample.seconds)
    cut = len(ranked) // 4
    middle = mean_phases(ranked[cut : len(ranked) - cut])
    return _scaled(dict.fromkeys(mean_phases(samples), 0.0) | middle, total)


def _scaled(phases: dict[str, float], total: float) -> dict[str, float]:
    scale = total / sum(phases.values())
    return {name: seconds * scale for name, seconds in phases.items()}


def collect(clock: Clock, step: Step, seconds: float) -> dict[str, Any]:
    """The samples and phases of a warm step, as fields of a record."""
    samples = take(clock, step, seconds)
    discarded: list[Sample] = []
    if stats.drift([sample.seconds for sample in samples]) < -0.2:  # The warm-up was not over.
        discarded, samples = samples, take(clock, step, seconds)
    times = [stored(sample.seconds) for sample in samples]
    if clock.stalls:  # Extra steps give the shares, so that the stalls stay out of the samples.
        samples = [clock.sample(step) for _ in range(FEWEST_SAMPLES)]
    return {
        "samples": times,
        "discarded": [stored(sample.seconds) for sample in discarded],
        "phases": median_phases(samples, median(times)),
        "mean_phases": _scaled(mean_phases(samples), fmean(times)),
        # Phases are scaled to the step, which would hide a device clock that runs fast.
        "overrun": median(sum(s.phases.values()) / stored(s.seconds) for s in samples) > 1.05,
        "phase_clock": "synchronised" if clock.stalls else "events" if clock.devices else "host",
    }
