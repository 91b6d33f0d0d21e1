"""`measure`: one workload, timed in a fresh process."""

import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from statistics import fmean, median, quantiles
from typing import Any, TypeVar

from stepbench import text
from stepbench.errors import Ended, InputError, MeasurementError, choose, duration
from stepbench.experiments.ceilings import Ceilings
from stepbench.experiments.reruns import Reruns, checked_count
from stepbench.processes import machine, parallel, remote, sharing
from stepbench.processes.packing import pack
from stepbench.results import scripts
from stepbench.results.case_stats import (
    cautions,
    derived,
    loop_time,
    median_time,
    token_rates,
    token_rows,
)
from stepbench.schema import CaseFields
from stepbench.timing import disturbance, stats
from stepbench.timing.clock import Step

Build = Callable[..., Step]
SECONDS = 2.0
COUNTING_S = 1e-4  # about what counting adds to each operation
LARGE_OTHER = 0.1  # A script that spends this share outside all phases has it traced to lines.

Result = TypeVar("Result")


def limits(seconds: float, timeout: float | None) -> tuple[float, float]:
    seconds = duration("seconds", seconds)
    return seconds, 600 + 4 * seconds if timeout is None else duration("timeout", timeout)


def workers_of(build: Build, params: Mapping[str, Any]) -> tuple[int, dict[str, Any]]:
    """Split `params` into the number of ranks to start and the workload's own parameters.

    If the workload itself accepts `workers`, that stays one of its parameters.
    """
    rest = dict(params)
    if "workers" not in rest or not callable(build):
        return 1, rest
    own = inspect.signature(build).parameters.values()
    takes = any(p.name == "workers" or p.kind is p.VAR_KEYWORD for p in own)
    if takes and not hasattr(build, "starts_ranks"):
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


def within_its_steps(attempt: Callable[[int | None], Result]) -> Result:
    """Call `attempt` with no limit on the steps. If its script ends, call it with their number."""
    try:
        return attempt(None)
    except MeasurementError as error:
        if (steps := error.ended_after or 0) < Ended.MIN_STEPS:
            raise
    return attempt(steps)


def _may_vary(case: CaseFields) -> bool:
    """Whether the steps that were counted may differ from those that were timed."""
    if not case["ops"] or case["uncounted"] or case["flops_vary"] is False:
        return False
    low, middle, high = quantiles(samples := case["samples"])
    uneven = case["period"] > 1 or fmean(samples) > 1.1 * middle or high > 1.3 * low
    return bool(case["flops_vary"] or uneven or abs(stats.drift(samples)) > 0.1)


def _in_one_process(
    payload: bytes, twin: bytes | None, seconds: float, timeout: float, limit: int | None
) -> CaseFields:
    case = None
    try:
        with sharing.lease(payload) as worker:
            case = worker.call(remote.case.run, payload, seconds, limit, timeout=timeout)
            if worker.jobs:  # An earlier case has paid for loading and choosing kernels.
                case["first_step_s"] = None
            if twin:
                case["turns"] = worker.call(remote.pairs.take, twin, seconds, timeout=timeout)
    except MeasurementError as error:
        if case is None:
            raise
        case["notes"].append(f"its twin could not run beside it ({error.reason[:120]})")
    return case


def run_packed(
    payload: bytes,
    params: dict[str, Any],
    workers: int,
    seconds: float,
    timeout: float,
    ceilings: Ceilings,
    twin: bytes | None = None,
) -> CaseFields:
    """Measure one packed case and return its fields. A failure raises MeasurementError."""
    if workers > 1:
        job = {"payload": payload, "seconds": seconds, "timeout": timeout}
        plain = {name: v for name, v in params.items() if isinstance(v, int | float | str)}
        job |= {"device": str(params.get("device", "auto")), "name": repr((plain, seconds))}
        together = partial(within_its_steps, lambda n: parallel.run(job | {"limit": n}, workers))
        # Under torchrun, the ranks would have to agree on another try.
        case = together() if parallel.torchrun() else disturbance.undisturbed(together)
    else:
        alone = partial(_in_one_process, payload, twin, seconds, timeout)
        case = disturbance.undisturbed(lambda: within_its_steps(alone))
        if not case["phases_match"]:
            with suppress(MeasurementError), sharing.lease(payload) as worker:  # Keep the times.
                case.update(worker.call(remote.case.split_again, payload, case, timeout=timeout))
        other = case["loop_phases"].get("other", 0) / (sum(case["loop_phases"].values()) or 1)
        if "script" in case and other > LARGE_OTHER:
            with suppress(MeasurementError), sharing.lease(payload) as worker:
                covers = case["covers"]
                case["lines"] = worker.call(remote.lines.take, payload, covers, timeout=timeout)
        if _may_vary(case):
            counted_step_s = fmean(case["samples"]) + COUNTING_S * (case["ops"] or 0)
            budget = max(5, int(seconds / counted_step_s))
            with suppress(MeasurementError), sharing.lease(payload) as worker:  # Keep the times.
                where = case["covers"], case["period"], budget
                case.update(worker.call(remote.case.recount, payload, *where, timeout=timeout))
    device = machine.describe()["devices"].get(case["device"], {})
    ceiling = ceilings.beside(case) if workers == 1 and not case.get("disturbed") else None
    return {**case, "device_name": device.get("name"), "matmul_flops_per_s": ceiling}


def run_case(
    build: Build, params: dict[str, Any], workers: int, seconds: float, timeout: float, *others: Any
) -> CaseFields:
    """Call `run_packed` for a workload that is not packed yet."""
    payload = pack(build, params, timeout, workers == 1)
    return run_packed(payload, params, workers, seconds, timeout, *others)


def _phase_rows(phases: Mapping[str, float]) -> list[tuple[str, str]]:
    total = sum(phases.values())
    return [
        (f"· {name}", f"{text.seconds(seconds)} ({text.percent(seconds / total)})")
        for name, seconds in phases.items()
        if len(phases) > 1
    ]


class Details(CaseFields):
    """The measured fields of a case, and the machine that it ran on."""

    environment: dict[str, Any]


@dataclass(frozen=True, repr=False)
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
        throughput: Samples a second in that loop.
        tokens_per_s: Tokens a second in that loop, if the input is token ids.
        mfu: For such an input, the share of the device's matrix-product rate that is useful work.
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
    details: Details

    @property
    def loop(self) -> float:
        return (loop_time(self.details) or [self.mean])[0]

    @property
    def loop_phases(self) -> dict[str, float]:
        return dict(self.details["loop_phases"])

    @property
    def throughput(self) -> float | None:
        """Samples a second, or None if the number of samples in a step is not known."""
        return self.details["items"] / self.loop if self.details["items"] else None

    @property
    def tokens_per_s(self) -> float | None:
        """Tokens a second, or None if the input is not token ids."""
        return token_rates(self.details).get("tokens_per_s")

    @property
    def mfu(self) -> float | None:
        """The model's own FLOPs a second over the measured matrix-product rate, for token ids."""
        return token_rates(self.details).get("mfu")

    def _rows(self) -> list[tuple[str, str]]:
        details = self.details
        low, high = map(text.seconds, self.interval)
        reach = "" if details.get("reruns") else " within one process"
        spread = f"95% interval {low} to {high}{reach}, {len(self.samples):,} samples"
        rows = [("step", f"{text.seconds(self.median)} ({spread})")]
        rows += _phase_rows(self.phases)
        first, last = details["covers"]
        rows.append(
            ("in a loop", f"{text.seconds(self.loop)} a step, over steps {first:,} to {last:,}")
        )
        if abs(self.loop / self.median - 1) > 0.05:
            rows += _phase_rows(self.loop_phases)
        rows += scripts.line_rows(details, self.loop_phases.get("other", 0))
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
        rows += [("made up", details["assumed"])] if "assumed" in details else []
        rows += scripts.rows(details["script"]) if "script" in details else []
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
    reruns: int = 0,
) -> Measurement:
    """Time the step that `build(**params)` returns, in a fresh process.

        def build(size=256):
            x = torch.randn(size, size)
            return lambda: x @ x

        sb.measure(build, params={"size": 512})

    Args:
        build: The workload: a function that does the set-up and returns the step to time.
        seconds: The time budget for sampling. Building and warming up take extra time.
        params: Keyword arguments for `build`.
        timeout: The seconds allowed in all. The default is 600 plus four times `seconds`.
        workers: The number of processes that run the step together; see `replicate`.
        reruns: How often to measure it again in a new process, so that the interval includes the
            variation between processes. Give 0, or at least 2; 4 is enough.

    Raises:
        MeasurementError: The workload crashed, ran out of memory, timed out or is unsupported.
    """
    seconds, timeout = limits(seconds, timeout)
    count, params = workers_of(build, params or {})
    count = count if workers == 1 else parallel.check(workers)
    params, again = resolve(build, params), Reruns(checked_count(reruns) or 0)
    once = partial(run_case, build, params, count, seconds, timeout, Ceilings())
    case: Any = once()
    again.add(case, None, once)
    again.take(shown=False)
    return as_measurement(case)


def as_measurement(case: CaseFields) -> Measurement:
    interval = median_time(case)[1:]
    return Measurement(
        samples=case["samples"],
        median=median(case["samples"]),
        mean=fmean(case["samples"]),
        interval=interval,
        phases=case["phases"],
        first_step=case["first_step_s"] or math.nan,
        peak_memory=case["peak_memory"],
        flops=case["flops"],
        devices=case["devices"],
        cautions=cautions(case, interval),
        details={**case, "environment": machine.describe()},
    )
