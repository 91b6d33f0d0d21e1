"""Statistics of a case's measured fields: its loop time, cautions and derived figures."""

from operator import sub, truediv
from statistics import fmean, median
from typing import Any

from stepbench.schema import CaseFields
from stepbench.timing import loops, stats


def loop_time(case: CaseFields) -> tuple[float, float, float] | None:
    """Return a plain loop's mean step and its 95% interval, or None if the record lacks them."""
    if not (period := case.get("period")):
        return None
    times = case.get("free_samples") or case["samples"]
    return loops.mean(times, period), *loops.mean_interval(times, period)


def cautions(case: CaseFields, interval: tuple[float, float]) -> list[str]:
    """What a reader should know before trusting this case's median."""
    samples, found = case["samples"], [str(note) for note in case.get("notes") or ()]
    middle, mean = median(samples), fmean(samples)
    low, high = interval
    if abs(drift := stats.drift(samples)) > 0.1:
        found.append(f"step time {'rose' if drift > 0 else 'fell'} {abs(drift):.0%} while sampling")
    elif high / low > 1.5:
        found.append("noisy: the interval is wider than ±20%")
    if mean > 1.15 * middle:
        found.append(f"a few slow steps put the mean {mean / middle - 1:.0%} above the median")
        if (wait := (case.get("mean_phases") or {}).get("data", 0)) > (mean - middle) / 2:
            found.append(f"the wait for data comes in bursts, and is {wait / mean:.0%} of the mean")
        if case.get("period") == 1 and (lone := loops.lone_step(samples)):
            found.append(
                f"one step adds {lone[1]:.0%} of the time, and more seconds would show how often"
            )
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


def derived(case: CaseFields) -> dict[str, Any]:
    """Compute efficiency, energy and similar figures, where the ranks and sensors provide them."""
    found: dict[str, Any] = {}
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
