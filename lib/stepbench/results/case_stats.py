"""Statistics of a case's measured fields: its loop time, cautions and derived figures."""

import math
from collections.abc import Mapping
from operator import sub, truediv
from statistics import fmean, median
from typing import Any

from stepbench import stats
from stepbench.results import epochs
from stepbench.schema import CaseFields
from stepbench.stats import Estimate
from stepbench.timing import loops

PAIRED = ("paired_s", "twin_s", "paired_speedup", "paired_speedup_low", "paired_speedup_high")


def rerun_factor(case: CaseFields, figure: str) -> float:
    """Return the half-width of a figure's 95% interval over processes, as a factor; 1 if unknown.

    A rerun differs from the first run by the variation of two processes. A case that moved further
    in its own rerun is no more certain than that.
    """
    reruns: list[Any] = case.get("reruns") or []
    gaps = [(abs(math.log(each[figure])), each["own"]) for each in reruns if each[figure]]
    if len(gaps) < 3 and figure != "median":
        return rerun_factor(case, "median")
    if not gaps:
        return 1.0
    deviation = math.sqrt(fmean(gap**2 for gap, _ in gaps) / 2)
    return math.exp(max([stats.t_quantile(len(gaps)) * deviation, *(g for g, own in gaps if own)]))


def _over_processes(found: Estimate, case: CaseFields, figure: str) -> Estimate:
    factor = rerun_factor(case, figure)
    return found if factor == 1 else found.including(found.value / factor, found.value * factor)


def median_time(case: CaseFields) -> Estimate:
    """Return the median step."""
    samples = case["samples"]
    found = Estimate(median(samples), *stats.median_interval(samples))
    return _over_processes(found, case, "median")


def loop_time(case: CaseFields) -> Estimate | None:
    """Return a plain loop's mean step, or None if the record lacks it."""
    if not (period := case.get("period")):
        return None
    found = loops.mean_step(case.get("free_samples") or case["samples"], period)
    chores = sum(epochs.in_step(case).values())
    return _over_processes(Estimate(*(seconds + chores for seconds in found)), case, "loop")


def paired_times(case: CaseFields) -> tuple[float, float] | None:
    """Return the mean steps of the case and of its twin in their turns, if it has a twin."""
    if not (turns := case.get("turns")):
        return None
    own, twin = map(fmean, zip(*turns, strict=True))
    return own, twin


def paired_speedup(case: CaseFields) -> Estimate | None:
    """Return the speed-up over the case's twin, or None if it has no twin."""
    if not (turns := case.get("turns")):
        return None
    # Two neighbouring turns have the sides in both orders, so a steady drift cancels in them.
    groups = (zip(*turns[n : n + 2], strict=True) for n in range(0, len(turns), 2))
    found = stats.ratio_of_totals([(sum(twin), sum(own)) for own, twin in groups], 0.95)
    return _over_processes(found, case, "paired")


def disturbed(fields: Mapping[str, Any]) -> str | None:
    """Say how far other work disturbed a case or a series, if that was too far."""
    if not fields.get("disturbed"):
        return None
    return f"other work took {fields.get('disturbance') or 0:.0%} of its time, in the best try"


def cautions(case: CaseFields, interval: tuple[float, float]) -> list[str]:
    """What a reader should know before trusting this case, beside the `interval` that is shown."""
    samples, found = case["samples"], [str(note) for note in case.get("notes") or ()]
    middle, mean = median(samples), fmean(samples)
    low, high = interval
    if words := disturbed(case):
        found.insert(0, f"disturbed: {words}")
    if abs(drift := stats.drift(samples)) > 0.1:
        found.append(f"step time {'rose' if drift > 0 else 'fell'} {abs(drift):.0%} while sampling")
    elif high / low > 1.5:
        found.append("noisy: the interval is wider than ±20%")
    if mean > 1.15 * middle:
        found.append(f"a few slow steps put the mean {mean / middle - 1:.0%} above the median")
        if (case.get("mean_phases") or {}).get("data", 0) > (mean - middle) / 2:
            found.append("the wait for data comes in bursts")
        if case.get("period") == 1 and (lone := loops.lone_step(samples)):
            found.append(
                f"one step adds {lone[1]:.0%} of the time, and more seconds would show how often"
            )
    if case.get("head_start"):
        found.append(loops.HEAD_START)
    if case.get("phases_match") is False:
        found.append("the phases and samples are those of other steps, unlike the timed ones")
    params: Any = case.get("params")
    if case.get("assumed") and params and ":" in str(params.get("model")):  # It can take no loss.
        found.append(f"made up by stepbench ({case['assumed']})")
    if case.get("flops_vary"):
        found.append("the steps' shapes or work vary, so FLOPs are a mean")
    if middle < 20e-6:
        found.append("the step is so short that the clock's own cost shows")
    if case.get("finite") is False:
        found.append("the step returned NaN or infinity")
    found += [
        f"{n} {name.replace('_', ' ')}" for name, n in (case.get("counters") or {}).items() if n
    ]
    return found


def token_rates(case: CaseFields) -> dict[str, float]:
    """Return `tokens_per_s` and `mfu`, as far as they are known."""
    if not ((tokens := case.get("tokens")) and (loop := loop_time(case))):
        return {}
    found = {"tokens_per_s": tokens / loop.value}
    if (flops := case.get("model_flops")) and (peak := case.get("matmul_flops_per_s")):
        found["mfu"] = flops / loop.value / peak
    return found


def derived(case: CaseFields) -> dict[str, Any]:
    """Compute efficiency, energy and similar figures, where the ranks and sensors provide them."""
    found: dict[str, Any] = token_rates(case)
    if epoch := epochs.time_of(case, "epoch_steps"):
        found["epoch_s"] = epoch.value
    times, speedup = paired_times(case), paired_speedup(case)
    if times and speedup:
        found |= zip(PAIRED, (*times, *speedup), strict=True)
    if "ranks" in case:
        found |= {"parallel": case["parallel"], "workers": len(case["ranks"])}
        found["rank_memory"] = tuple(rank["peak_memory"] for rank in case["ranks"])
    if probe := case.get("probe"):
        found["efficiency"] = median(map(truediv, probe["alone"], probe["together"]))
        if "apart" in probe:
            found["communication_s"] = max(0, median(map(sub, probe["together"], probe["apart"])))
    readings = (
        [r.get("sensors") for r in case["ranks"]] if "ranks" in case else [case.get("sensors")]
    )
    cards = [card for each in readings if each for card in each.values()] if all(readings) else []
    for name, combine in (("step_joules", sum), ("sm_mhz", min), ("temperature_c", max)):
        if cards and None not in (values := [card[name] for card in cards]):
            found[name] = combine(values)
    if "step_joules" in found and (items := case.get("items")):
        found["sample_joules"] = found["step_joules"] / items
    return found
