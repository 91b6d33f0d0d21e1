"""`measure`: one workload, timed in a fresh process."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

from stepbench import text
from stepbench.errors import InputError, choose, duration
from stepbench.timing import machine, stats
from stepbench.timing.clock import Step
from stepbench.timing.packing import pack
from stepbench.timing.worker import Worker

Build = Callable[..., Step]
SECONDS = 2.0


def limits(seconds: float, timeout: float | None) -> tuple[float, float]:
    seconds = duration("seconds", seconds)
    return seconds, 600 + 4 * seconds if timeout is None else duration("timeout", timeout)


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


def run_case(
    payload: bytes,
    seconds: float,
    timeout: float,
    ceilings: machine.Ceilings,
    named_files: Iterable[str] = (),
) -> dict[str, Any]:
    """The measured fields of one case. A failure raises MeasurementError."""
    with Worker() as worker:
        case: dict[str, Any] = worker.call(
            "case:run", payload, seconds, list(named_files), timeout=timeout
        )
    device = machine.describe()["devices"].get(case["device"], {})
    return case | {"device_name": device.get("name"), "matmul_flops_per_s": ceilings.beside(case)}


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
    if middle < 20e-6:
        found.append("the step is so short that the clock's own cost shows")
    if case.get("finite") is False:
        found.append("the step returned NaN or infinity")
    found += [
        f"{n} {name.replace('_', ' ')}" for name, n in (case.get("counters") or {}).items() if n
    ]
    return found


@dataclass(frozen=True, repr=False)
class Measurement:
    """Times are seconds. `details` holds every measured field, as docs/results.md lists them."""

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

    def _rows(self) -> list[tuple[str, str]]:
        details = self.details
        low, high = map(text.seconds, self.interval)
        spread = f"95% interval {low} to {high}, {len(self.samples):,} samples"
        rows = [("step", f"{text.seconds(self.median)} ({spread})")]
        if len(self.phases) > 1:
            rows += [
                (f"· {name}", f"{text.seconds(seconds)} ({text.percent(seconds / self.median)})")
                for name, seconds in self.phases.items()
            ]
        rows.append(("first step", text.seconds(self.first_step)))
        rows.append(("peak memory", f"{text.memory(self.peak_memory)} ({details['memory_kind']})"))
        if self.flops:
            rate, ceiling = self.flops / self.median, details["matmul_flops_per_s"]
            kind = "TF32" if details["tf32"] and details["dtype"] == "float32" else details["dtype"]
            beside = f"{kind} matrix products reach {text.flop_rate(ceiling)}"
            rows.append(("rate", f"{text.flop_rate(rate)} ({beside})"))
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
) -> Measurement:
    """Time the step that `build(**params)` returns, in a fresh process.

    `seconds` is the budget for sampling; building and warming up come on top. A case that fails,
    or outlasts `timeout`, raises MeasurementError.
    """
    seconds, timeout = limits(seconds, timeout)
    payload = pack(build, resolve(build, params or {}))
    case = run_case(payload, seconds, timeout, machine.Ceilings())
    del case["inputs"]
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
