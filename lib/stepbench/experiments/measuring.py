"""`measure`: one workload, timed in a fresh process."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from operator import sub, truediv
from statistics import fmean, median, quantiles
from typing import Any

from stepbench import text
from stepbench.errors import InputError, MeasurementError, choose, duration
from stepbench.processes import machine, parallel
from stepbench.processes.packing import pack
from stepbench.processes.worker import Worker
from stepbench.timing import loops, stats
from stepbench.timing.clock import Step

Build = Callable[..., Step]
SECONDS = 2.0
COUNTING_S = 1e-4  # about what counting adds to each operation


def limits(seconds: float, timeout: float | None) -> tuple[float, float]:
    seconds = duration("seconds", seconds)
    return seconds, 600 + 4 * seconds if timeout is None else duration("timeout", timeout)


def workers_of(build: Build, params: Mapping[str, Any]) -> tuple[int, dict[str, Any]]:
    """The ranks to start, and the other parameters. A workload that takes `workers` keeps it."""
    rest = dict(params)
    if "workers" not in rest or not callable(build):
        return 1, rest
    own = inspect.signature(build).parameters.values()
    if any(p.name == "workers" or p.kind is p.VAR_KEYWORD for p in own):
        return 1, rest
    return parallel.check(rest.pop("workers")), rest


def resolve(build: Build, params: Mapping[str, Any]) -> dict[str, Any]:
    """Check keywords against `build`, add its plain defaults, and apply its own `check`, if any."""
    if not callable(build):
        raise InputError(f"a workload is a function that builds a step, not {type(build).__name__}")
    try:
        signature = inspect.signature(build).parameters.values()
    except ValueError:  # a builtin
        return dict(params)
    named = [p for p in signature if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    if not any(p.kind is p.VAR_KEYWORD for p in signature):
        for name in params:
            choose("parameter", name, [p.name for p in named])
    resolved = {}
    for p in named:
        if p.name in params:
            resolved[p.name] = params[p.name]
        elif p.default is p.empty:
            raise InputError(f"the workload needs a value for its parameter {p.name!r}")
        elif type(p.default) in (bool, int, float, str) and p.kind is not p.POSITIONAL_ONLY:
            resolved[p.name] = p.default
    resolved |= params
    check = getattr(build, "check", None)
    return dict(check(**resolved)) if check else resolved


def _may_vary(case: Mapping[str, Any]) -> bool:
    """Whether the steps that were counted may differ from those that were timed."""
    if not case["ops"] or case["uncounted"] or case["flops_vary"] is False:
        return False
    low, middle, high = quantiles(samples := case["samples"])
    uneven = case["period"] > 1 or fmean(samples) > 1.1 * middle or high > 1.3 * low
    return bool(case["flops_vary"] or uneven or abs(stats.drift(samples)) > 0.1)


def loop_time(case: Mapping[str, Any]) -> tuple[float, float, float] | None:
    """The mean step of a plain loop and its 95% interval. The first release did not measure it."""
    if not (period := case.get("period")):
        return None
    times = case.get("free_samples") or case["samples"]
    return loops.mean(times, period), *loops.mean_interval(times, period)


def run_case(
    build: Build,
    params: dict[str, Any],
    workers: int,
    seconds: float,
    timeout: float,
    ceilings: machine.Ceilings,
) -> dict[str, Any]:
    """The measured fields of one case. A failure raises MeasurementError."""
    payload = pack(build, params)
    if workers > 1:
        job = {"payload": payload, "seconds": seconds, "timeout": timeout}
        plain = {name: v for name, v in params.items() if isinstance(v, int | float | str)}
        job |= {"device": str(params.get("device", "auto")), "name": repr((plain, seconds))}
        case = parallel.run(job, workers)
    else:
        with Worker() as worker:
            case = worker.call("case:run", payload, seconds, timeout=timeout)
        if _may_vary(case):
            budget = max(5, int(seconds / (fmean(case["samples"]) + COUNTING_S * case["ops"])))
            with suppress(MeasurementError), Worker() as worker:  # Its times stand all the same.
                where = case["covers"], case["period"], budget
                case |= worker.call("case:recount", payload, *where, timeout=timeout)
    device = machine.describe()["devices"].get(case["device"], {})
    ceiling = ceilings.beside(case) if workers == 1 else None
    return case | {"device_name": device.get("name"), "matmul_flops_per_s": ceiling}


def cautions(case: Mapping[str, Any], interval: tuple[float, float]) -> list[str]:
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


def derived(case: Mapping[str, Any]) -> dict[str, Any]:
    """What follows from a case's ranks and sensors. What they do not show is left out."""
    found: dict[str, Any] = {}
    if "ranks" in case:
        found |= {"parallel": case["parallel"], "workers": len(case["ranks"])}
        found["rank_memory"] = tuple(rank["peak_memory"] for rank in case["ranks"])
    if probe := case.get("probe"):
        found["efficiency"] = median(map(truediv, probe["alone"], probe["together"]))
        if "apart" in probe:
            found["communication_s"] = max(0, median(map(sub, probe["together"], probe["apart"])))
    readings = [rank.get("sensors") for rank in case.get("ranks", [case])]
    cards = [card for each in readings if each for card in each.values()] if all(readings) else []
    for name, combine in (("step_joules", sum), ("sm_mhz", min), ("temperature_c", max)):
        if cards and None not in (values := [card[name] for card in cards]):
            found[name] = combine(values)
    if "step_joules" in found and case.get("items"):
        found["sample_joules"] = found["step_joules"] / case["items"]
    return found


def _phase_rows(phases: Mapping[str, float]) -> list[tuple[str, str]]:
    total = sum(phases.values())
    return [
        (f"· {name}", f"{text.seconds(seconds)} ({text.percent(seconds / total)})")
        for name, seconds in phases.items()
        if len(phases) > 1
    ]


@dataclass(frozen=True, repr=False)
class Measurement:
    """Times are seconds. `details` holds every measured field, as docs/results.md lists them.

    `median` and its `phases` describe a typical step, synchronised at both ends. `loop` and
    `loop_phases` describe the mean step of a plain loop, and `throughput` follows from `loop`.
    """

    samples: list[float]
    median: float
    mean: float
    interval: tuple[float, float]
    phases: dict[str, float]
    first_step: float
    peak_memory: int | None
    flops: int | None
    devices: list[str]
    cautions: list[str]
    details: dict[str, Any]

    @property
    def loop(self) -> float:
        return (loop_time(self.details) or [self.mean])[0]

    @property
    def loop_phases(self) -> dict[str, float]:
        return dict(self.details["loop_phases"])

    @property
    def throughput(self) -> float | None:
        """Samples a second, if the step says how many it has."""
        return self.details["items"] / self.loop if self.details["items"] else None

    def _rows(self) -> list[tuple[str, str]]:
        details = self.details
        low, high = map(text.seconds, self.interval)
        spread = f"95% interval {low} to {high}, {len(self.samples):,} samples"
        rows = [("step", f"{text.seconds(self.median)} ({spread})")]
        rows += _phase_rows(self.phases)
        first, last = details["covers"]
        rows.append(
            ("in a loop", f"{text.seconds(self.loop)} a step, over steps {first:,} to {last:,}")
        )
        if abs(self.loop / self.median - 1) > 0.05:
            rows += _phase_rows(self.loop_phases)
        if self.throughput:
            rows.append(("throughput", f"{text.digits(self.throughput)} samples a second"))
        rows.append(("first step", text.seconds(self.first_step)))
        rows.append(("peak memory", f"{text.memory(self.peak_memory)} ({details['memory_kind']})"))
        if self.flops:
            rate, ceiling = self.flops / self.loop, details["matmul_flops_per_s"]
            kind = "TF32" if details["tf32"] and details["dtype"] == "float32" else details["dtype"]
            beside = f"{kind} matrix products reach {text.flop_rate(ceiling)}"
            rows.append(("rate", text.flop_rate(rate) + f" ({beside})" * bool(ceiling)))
        extra = derived(details)
        if "ranks" in details:
            rows.append(("workers", f"{len(details['ranks'])}, {details['parallel']}"))
        forms: dict[str, tuple[str, Callable[[float], str]]] = {
            "efficiency": ("efficiency", text.percent),
            "communication_s": ("communication, not hidden", text.seconds),
            "sample_joules": ("energy a sample", lambda joules: f"{text.digits(joules)} J"),
        }
        rows += [
            (label, form(extra[name])) for name, (label, form) in forms.items() if name in extra
        ]
        threads = text.count(details["flags"]["threads"], "thread")
        rows.append(("ran on", f"{details['device_name']} ({', '.join(self.devices)}), {threads}"))
        return rows + [("caution", caution) for caution in self.cautions]

    def __repr__(self) -> str:
        return text.plain_table(self._rows())

    def _repr_html_(self) -> str:
        return text.html_table(self._rows())


def measure(
    build: Build,
    seconds: float = SECONDS,
    *,
    params: Mapping[str, Any] | None = None,
    timeout: float | None = None,
    workers: int = 1,
) -> Measurement:
    """Time the step that `build(**params)` returns, in a fresh process.

    `seconds` is the budget for sampling; building and warming up come on top. A case that fails,
    or outlasts `timeout`, raises MeasurementError. Several `workers` each run the step, together.
    """
    seconds, timeout = limits(seconds, timeout)
    count, params = workers_of(build, params or {})
    count = count if workers == 1 else parallel.check(workers)
    case = run_case(build, resolve(build, params), count, seconds, timeout, machine.Ceilings())
    return as_measurement(case)


def as_measurement(case: dict[str, Any]) -> Measurement:
    interval = stats.median_interval(case["samples"])
    return Measurement(
        samples=case["samples"],
        median=median(case["samples"]),
        mean=fmean(case["samples"]),
        interval=interval,
        phases=case["phases"],
        first_step=case["first_step_s"],
        peak_memory=case["peak_memory"],
        flops=case["flops"],
        devices=case["devices"],
        cautions=cautions(case, interval),
        details=case | {"environment": machine.describe()},
    )
