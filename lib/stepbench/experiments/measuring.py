"""`measure`: one workload, timed in a fresh process."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from statistics import fmean, quantiles
from typing import Any

from stepbench import host, stats
from stepbench.errors import InputError, MeasurementError, choose, duration
from stepbench.experiments import whole_runs
from stepbench.experiments.ceilings import Ceilings
from stepbench.experiments.reruns import Reruns, checked_count
from stepbench.experiments.whole_runs import Meanwhile
from stepbench.jobs import disturbance, remote
from stepbench.processes import machine, parallel, sharing
from stepbench.processes.packing import pack
from stepbench.processes.worker import Worker
from stepbench.results.measurement import Measurement
from stepbench.schema import CaseFields
from stepbench.timing.clock import Step

Build = Callable[..., Step]
SECONDS = 2.0
COUNTING_S = 1e-4  # about what counting adds to each operation
SLOW_BUILD_S = 5.0  # A script that takes longer to start is not started for a closer look.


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
            job = remote.pairs.run_case if twin else remote.case.run
            case = worker.call(job, payload, seconds, limit, timeout=timeout)
            if worker.jobs:  # An earlier case has paid for loading and choosing kernels.
                case["first_step_s"] = None
            if twin:
                case["turns"] = worker.call(remote.pairs.run_twin, twin, seconds, timeout=timeout)
    except MeasurementError as error:
        if case is None:
            raise
        case["notes"].append(f"its twin could not run beside it ({error.reason[:120]})")
    return case


def _on_ranks(payload: bytes, size: int, device: str, seconds: float, timeout: float) -> CaseFields:
    (kind, _, first), local = device.partition(":"), not parallel.torchrun()
    last = f"cuda:{int(first or 0) + size - 1}"
    if local and kind == "cuda" and last not in machine.describe()["devices"]:
        raise MeasurementError("unsupported", f"this machine has no {size} GPUs from {device} on")
    with Worker(payload, size) as worker:
        threads = size if local else 1  # torchrun has set those of its ranks.
        return worker.call(remote.ranks.run, payload, seconds, device, threads, timeout=timeout)


def _look_again(payload: bytes, case: CaseFields, seconds: float, timeout: float) -> None:
    """Add what only a new build of the timed steps can show. If that fails, the times stand."""

    def again(job: Callable[..., Any] | str, *args: Any) -> None:
        with suppress(MeasurementError), sharing.lease(payload) as worker:
            case.update(worker.call(job, payload, *args, timeout=timeout))

    if not case["phases_match"]:
        again(remote.case.split_again, case)
    if _may_vary(case):
        counted_step_s = fmean(case["samples"]) + COUNTING_S * (case["ops"] or 0)
        budget = max(5, int(seconds / counted_step_s))
        again(remote.case.recount, case["covers"], case["period"], budget)


def run_packed(
    payload: bytes,
    params: dict[str, Any],
    workers: int,
    seconds: float,
    timeout: float,
    ceilings: Ceilings | None,
    twin: bytes | None = None,
    *,
    meanwhile: Meanwhile | None = None,
) -> CaseFields:
    """Measure one packed case and return its fields. A failure raises MeasurementError."""
    if getattr(payload, "first_run", None):
        case = whole_runs.measure(payload, seconds, timeout, meanwhile)
        if case["build_s"] < SLOW_BUILD_S:
            _look_again(payload, case, seconds, timeout)
    elif workers > 1:
        plain = {name: v for name, v in params.items() if isinstance(v, int | float | str)}
        parallel.require_same(repr((plain, seconds)))
        on = workers, str(params.get("device", "auto"))
        case = disturbance.undisturbed(partial(_on_ranks, payload, *on, seconds, timeout))
    else:
        attempt = partial(_in_one_process, payload, twin, seconds, timeout)
        case = disturbance.undisturbed(partial(whole_runs.within_its_steps, attempt))
        _look_again(payload, case, seconds, timeout)
    size, cores = len(case.get("ranks", ())) // case.get("machines", 1), host.usable_cores()
    if case["device"] == "cpu" and size * case["flags"]["threads"] > cores:
        case["notes"].append(f"{size} workers shared {cores} cores")
    device = machine.describe()["devices"].get(case["device"], {})
    ceiling = (
        ceilings.beside(case)
        if ceilings and "ranks" not in case and not case.get("disturbed")
        else None
    )
    return {**case, "device_name": device.get("name"), "matmul_flops_per_s": ceiling}


def run_case(
    build: Build, params: dict[str, Any], workers: int, seconds: float, timeout: float, *others: Any
) -> CaseFields:
    """Call `run_packed` for a workload that is not packed yet."""
    payload = pack(build, params, timeout, workers)
    return run_packed(payload, params, workers, seconds, timeout, *others)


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
    return Measurement({**case, "environment": machine.describe()})
