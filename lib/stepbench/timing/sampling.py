"""How many steps to run: warming up, and sampling until the interval is narrow enough."""

from collections.abc import Sequence
from statistics import fmean, median

from stepbench import stats
from stepbench.schema import Timings
from stepbench.timing import loaders, loops, phases, shares
from stepbench.timing.clock import Clock, Step
from stepbench.timing.loops import HeadStart

WARM_STEPS = 5
SETTLED_RATIO = 0.95  # The warm-up ends once steps take this share of the earlier ones' time.
TARGET_PRECISION = 0.01  # half the interval, as a share of the median
MIN_SAMPLES = 5
MAX_SAMPLES = 10_000
WARMING_DRIFT = -0.2  # Times that fall by more show that the warm-up was not over.
STRETCH_S = 0.2
MAX_BUDGETS = 3  # Slow steps may extend sampling to this many times its budget.
NO_HEAD_START = HeadStart()


def warm_up(
    clock: Clock, step: Step, least: float, most: float, limit: int | None = None
) -> list[float]:
    """Run for `least` seconds and 5 steps, then until times stop falling; give up after `most`.

    A loop that has only `limit` steps spends at most a tenth of them here.
    """
    times: list[float] = []
    start, check_at = clock.agreed_now(), WARM_STEPS
    while True:
        times.append(clock.warm(step))
        spent = clock.agreed_now() - start
        if spent >= most or (limit and len(times) >= limit // 10):
            return times
        if spent >= least and len(times) >= check_at:
            k = max(2, len(times) // 3)
            if median(times[-k:]) >= SETTLED_RATIO * median(times[-2 * k : -k]):
                return times
            check_at = len(times) + k // 2


def stored(seconds: float) -> float:
    return max(1e-9, round(seconds, 9))


def free_times(clock: Clock, step: Step, lead: int, count: int) -> list[float]:
    """Run `lead` steps and time the next `count`, all as one plain loop."""
    return [stored(sample.seconds) for sample in clock.flow(step, lead + count)[lead:]]


def _unresolved(times: Sequence[float]) -> bool:
    """Whether slow steps matter, and too few steps have run to tell how often they come."""
    warming = stats.drift(times) < WARMING_DRIFT
    return len(times) < loops.REACH and fmean(times) > 1.15 * median(times) and not warming


def take(
    clock: Clock,
    step: Step,
    seconds: float,
    limit: int = MAX_SAMPLES,
    ahead: HeadStart = NO_HEAD_START,
) -> list[float]:
    """Sample until the budget is spent, or until half is spent and the times are steady.

    If there are occasional slow steps, sampling may run over the budget to find their period.
    """
    times: list[float] = []
    start = clock.agreed_now()
    check_at = 20 if clock.devices else loops.REACH  # A device has `run_free`.
    limit, count = min(limit, MAX_SAMPLES), 1
    while len(times) < limit:
        times += map(
            stored, clock.totals(step, min(ahead.whole(count, len(times)), limit - len(times)))
        )
        spent = clock.agreed_now() - start
        # Looking at the times cools the caches, so quick steps run many at a time.
        fit = min(STRETCH_S, seconds / 32) / max(spent, 1e-9) * len(times)
        count = max(1, int(min(fit, len(times))))
        if spent >= seconds and len(times) >= MIN_SAMPLES:
            if spent >= MAX_BUDGETS * seconds or not _unresolved(times):
                break
        elif spent >= seconds / 2 and len(times) >= check_at:
            low, high = stats.median_interval(times)
            if max(high / low, fmean(times) / median(times)) <= 1 + 2 * TARGET_PRECISION:
                break
            check_at = len(times) * 11 // 10
    return times


def run_free(
    clock: Clock, step: Step, seconds: float, step_s: float, limit: int | None, ahead: HeadStart
) -> tuple[int, list[float]]:
    """Time steps without synchronising them. Return the number of lead-in steps, and the times.

    The number of steps is fixed beforehand, since the host cannot see how far the device has got.
    """
    count = ahead.whole(max(MIN_SAMPLES, min(MAX_SAMPLES, int(seconds / step_s))))
    longer = ahead.whole(min(loops.REACH, MAX_BUDGETS * count))
    if limit:
        count = longer = min(max(count, longer), limit - 1)
    times = free_times(clock, step, 1, count)
    if longer > count and _unresolved(times):
        return count + 2, free_times(clock, step, 1, longer)
    return 1, times


def collect(
    clock: Clock, step: Step, seconds: float, done: int = 0, limit: int | None = None
) -> Timings:
    """The samples and phases of a warm step that has run `done` times, as fields of a record.

    The samples come from steps without marks, and the phases from a few marked steps after them.
    With a `limit`, the step runs at most that many times in all.
    """
    ahead = loaders.use_up(clock, step, limit and max(0, limit - done) // 3)
    done += ahead.steps
    room = limit and (limit - done) // (1 + bool(clock.devices))
    spare = room and max(2, room // 5)
    part = room and max(2, room - (spare or 0))
    phases.entered.clear()
    times, discarded = take(clock, step, seconds, part or MAX_SAMPLES, ahead), list[float]()
    if not limit and stats.drift(times) < WARMING_DRIFT:
        discarded, times = times, take(clock, step, seconds, ahead=ahead)
    done, loop = done + len(discarded), times
    if clock.devices:
        # Synchronised steps are slower, so workers may have got ahead again.
        ahead = loaders.use_up(clock, step, part and (part - 2) // 3)
        part = part and part - ahead.steps
        lead, loop = run_free(clock, step, seconds, fmean(times), part, ahead)
        done += len(times) + ahead.steps + lead
    period = loops.period(loop)
    return {
        "samples": times,
        "discarded": discarded,
        "free_samples": loop if clock.devices else None,
        "period": period,
        "covers": [done + 1, done + len(loop)],
        "head_start": ahead.left,
        "phase_clock": "synchronised" if clock.stalls else "events" if clock.devices else "host",
        **shares.after(clock, step, shares.Unmarked(times, loop, period), spare),
    }
