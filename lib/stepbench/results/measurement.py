"""A measurement as its user sees it: its figures, and their table."""

import math
from collections.abc import Callable, Mapping
from statistics import fmean
from typing import Any

from stepbench import masking, text
from stepbench.results import epochs, scripts
from stepbench.results.case_stats import cautions, derived, loop_time, median_time, token_rates
from stepbench.schema import CaseFields

Rows = list[tuple[str, str]]
# The label and the form of each derived figure that is shown.
DERIVED: dict[str, tuple[str, Callable[[float], str]]] = {
    "efficiency": ("efficiency", text.percent),
    "communication_s": ("communication, not hidden", text.seconds),
    "sample_joules": ("energy a sample", lambda joules: f"{text.digits(joules)} J"),
}


class Details(CaseFields):
    """The measured fields of a case, and the machine that it ran on."""

    environment: dict[str, Any]


def _phase_rows(phases: Mapping[str, float]) -> Rows:
    total = sum(phases.values())
    return [
        (f"· {name}", f"{text.seconds(seconds)} ({text.percent(seconds / total)})")
        for name, seconds in phases.items()
        if len(phases) > 1
    ]


def token_rows(case: CaseFields) -> Rows:
    rows, rates = [], token_rates(case)
    if rates:
        rate = text.digits(rates["tokens_per_s"])
        rows.append(("tokens", f"{rate} a second ({case['tokens']:,} a step)"))
    if "mfu" in rates:
        share, peak = text.percent(rates["mfu"]), text.flop_rate(case["matmul_flops_per_s"])
        rows.append(("MFU", f"{share} of the {peak} that matrix products reach here"))
    return rows


class Measurement:
    """The times, phases and memory of one workload, as `measure` returns them. Times are seconds.

        result = sb.measure(build)
        result.median, result.loop, result.phases

    Attributes:
        samples: The time of every timed step, with the devices synchronised at both ends.
        median: The median of `samples`, which describes a typical step.
        mean: The mean of `samples`.
        interval: The 95% interval of the median. Without `reruns` it holds for one process only.
        phases: The time of each phase in a typical step. They add up to `median`.
        first_step: The time of the first step, which includes compiling and autotuning.
        peak_memory: The peak number of bytes in use after the warm-up.
        flops: The floating-point operations in a step, or None if they could not be counted.
        devices: The devices that the step used.
        cautions: Reasons to doubt the figures, such as drift, noise or NaN.
        details: Every measured field; docs/results.md lists them.
        loop: The mean step of a plain loop, including slow steps and waits for data.
        loop_phases: The time of each phase in that mean step.
        epoch_s: The time of a script's epoch, with its evaluation and saving, or None.
        steps_per_epoch: The steps in that epoch, or None.
        run_s: The time of the script's whole loop, or None if its length is not known.
        throughput: Samples a second in that loop.
        tokens_per_s: Tokens a second in that loop, if the input is token ids.
        mfu: For such an input, the share of the device's matrix-product rate that is useful work.
    """

    def __init__(self, details: Details) -> None:
        details = masking.fields(details)
        self.details, self.samples, self.devices = details, details["samples"], details["devices"]
        typical, loop, rates = median_time(details), loop_time(details), token_rates(details)
        self.median, self.interval, self.mean = typical.value, typical.interval, fmean(self.samples)
        self.loop = loop.value if loop else self.mean
        self.phases, self.loop_phases = details["phases"], dict(details["loop_phases"])
        for name, seconds in epochs.in_step(details).items():
            self.loop_phases[name] = self.loop_phases.get(name, 0) + seconds
        epoch, run = (epochs.time_of(details, steps) for steps in ("epoch_steps", "run_steps"))
        self.epoch_s, self.run_s = epoch and epoch.value, run and run.value
        self.steps_per_epoch = epoch and epochs.whole_steps(details["course"]["epoch_steps"] or 0)
        self.first_step = details["first_step_s"] or math.nan
        self.peak_memory, self.flops = details["peak_memory"], details["flops"]
        self.throughput = details["items"] / self.loop if details["items"] else None
        self.tokens_per_s, self.mfu = rates.get("tokens_per_s"), rates.get("mfu")
        self.cautions = cautions(details, self.interval)

    def _rows(self) -> Rows:
        details = self.details
        low, high = map(text.seconds, self.interval)
        reach = "" if details.get("reruns") else " within one process"
        spread = f"95% interval {low} to {high}{reach}, {len(self.samples):,} samples"
        rows = [("step", f"{text.seconds(self.median)} ({spread})")]
        rows += _phase_rows(self.phases)
        covers = "steps {:,} to {:,}".format(*details["covers"])
        rows.append(("in a loop", f"{text.seconds(self.loop)} a step, over {covers}"))
        if abs(self.loop / self.median - 1) > 0.05:
            rows += _phase_rows(self.loop_phases)
        rows += scripts.line_rows(details)
        if "course" in details:
            rows.append(("whole run", " ".join(epochs.opening(details, self.loop))))
            rows += epochs.rows(details["course"])
        if self.throughput:
            rows.append(("throughput", f"{text.digits(self.throughput)} samples a second"))
        rows += token_rows(details)
        rows.append(("first step", text.seconds(self.first_step)))
        rows.append(("peak memory", f"{text.memory(self.peak_memory)} ({details['memory_kind']})"))
        if self.flops:
            rate, ceiling = self.flops / self.loop, details["matmul_flops_per_s"]
            kind = "TF32" if details["tf32"] and details["dtype"] == "float32" else details["dtype"]
            words = text.flop_rate(rate)
            if ceiling:
                words += f" ({kind} matrix products reach {text.flop_rate(ceiling)})"
            rows.append(("rate", words))
        elif unknown := details.get("uncounted"):
            rows.append(("rate", f"unknown, as no formula gives the FLOPs of {', '.join(unknown)}"))
        if "ranks" in details:
            rows.append(("workers", f"{len(details['ranks'])}, {details['parallel']}"))
        extra = derived(details)
        rows += [(label, form(extra[n])) for n, (label, form) in DERIVED.items() if n in extra]
        threads = text.count(details["flags"]["threads"], "thread")
        rows.append(("ran on", f"{details['device_name']} ({', '.join(self.devices)}), {threads}"))
        rows += [("made up", details["assumed"])] if "assumed" in details else []
        rows += scripts.rows(details["script"]) if "script" in details else []
        return rows + [("caution", caution) for caution in self.cautions]

    def __repr__(self) -> str:
        return text.plain_table(self._rows())

    def _repr_html_(self) -> str:
        return text.html_table(self._rows())
