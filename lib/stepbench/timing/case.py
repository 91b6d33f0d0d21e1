"""Measuring one case, from the build to the fields of its record. This runs in a worker."""

import gc
import inspect
import math
import os
import random
from collections.abc import Callable, Mapping
from contextlib import suppress
from statistics import median
from typing import Any, cast

import torch
from torch.utils._pytree import tree_leaves

from stepbench import names
from stepbench.errors import InputError, StepbenchError
from stepbench.processes import child
from stepbench.processes.packing import unpack
from stepbench.schema import CaseFields, SeriesFields, SeriesStep, Survey
from stepbench.timing import census, devices, flags, loops, memory, replicas, sampling, sensors
from stepbench.timing.clock import Clock, Step


def build_step(build: Callable[..., Any], params: Mapping[str, Any]) -> Step:
    step = build(**params)
    if not callable(step):
        raise InputError(
            f"the workload returned {type(step).__name__}, not a step; pass a function that does "
            "the set-up and returns the function to time, such as `lambda: step`"
        )
    if inspect.isgeneratorfunction(step) or inspect.iscoroutinefunction(step):
        raise InputError("calling the step would not run its body; write it without yield or async")
    return step  # type: ignore[no-any-return]


def is_finite(result: Any) -> bool | None:
    """Whether what a step returned is free of NaN and infinity; None if it holds no numbers."""
    checks = [
        math.isfinite(leaf) if isinstance(leaf, float) else bool(leaf.isfinite().all())
        for leaf in tree_leaves(result)
        if isinstance(leaf, float)
        or (isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_meta)
    ]
    return all(checks) if checks else None


def check_took_effect(params: Mapping[str, Any], ran: Survey) -> None:
    """Raise an error if the step did not run in the precision or on the device in `params`."""
    precision = str(params.get("precision")).lower().removeprefix("torch.")
    precision = names.ALIASES.get(precision, precision)
    dtype = names.PRECISIONS.get(precision, precision)
    if dtype in names.PRECISIONS.values() and ran["dtype"] not in (None, dtype):
        raise StepbenchError(
            f"precision {precision} did not take effect: the step computed in {ran['dtype']}"
        )
    if precision in ("fp32", "tf32") and ran["dtype"] and ran["tf32"] != (precision == "tf32"):
        raise StepbenchError(
            f"precision {precision} did not take effect: TF32 was "
            f"{'on' if ran['tf32'] else 'off'}; "
            "set allow_tf32 in torch.backends.cudnn and torch.backends.cuda.matmul"
        )
    kind, _, index = str(params.get("device")).partition(":")
    if kind in ("cpu", "cuda", "mps", "xpu") and ran["ops"]:
        wanted = (
            f"{kind}:{int(index) + devices.offset}"
            if index.isdecimal() and kind in ("cuda", "xpu")
            else None
        )
        if not ran["device"].startswith(kind) or wanted not in (None, *ran["devices"]):
            raise StepbenchError(
                f"device {params['device']} did not take effect: the step ran on {ran['device']}"
            )


def survey(step: Step, clock: Clock) -> Survey:
    """Count one more step, and make sure that the clock waited for every device it used."""
    ran: dict[str, Any]
    try:
        ran = census.take(step) | {"notes": []}
    except Exception as error:  # It may fit in memory only when compiled. Keep its times.
        unknown = dict.fromkeys(
            ("ops", "bytes", "allocations", "transfers", "flops", "dtype", "convolves")
        )
        why = f"counting a step failed, so its dtype is unchecked ({child.classify(error)[1]:.120})"
        ran = unknown | {"dtypes": [], "devices": [], "notes": [why]}
    waited_for = [device.name for device in clock.devices]
    if missed := set(ran["devices"]) - {"cpu", "meta", *waited_for}:
        raise StepbenchError(
            f"the step used {', '.join(sorted(missed))}, which the clock could not wait for; "
            "the device must be CUDA, ROCm, MPS or XPU, with torch's caching allocator on"
        )
    # A replayed CUDA graph or a raw kernel dispatches nothing.
    ran["devices"] = ran["devices"] or waited_for or ["cpu"]
    device, in_force = ran["devices"][0], flags.read()
    allowed = in_force["tf32_matmul"] or (in_force["tf32_conv"] and ran["convolves"])
    tf32 = bool(allowed) and "float32" in ran["dtypes"] and devices.has_tf32(torch.device(device))
    return cast(Survey, ran | {"device": device, "flags": in_force, "tf32": tf32})


def run(payload: bytes, seconds: float) -> CaseFields:
    return observe(payload, seconds, Clock(devices.in_use))[0]


def _noting_items(step: Step, seen: list[Any]) -> Step:
    """Wrap the step so that its `items`, which may change with each call, is added to `seen`."""

    def noted() -> Any:
        result = step()
        seen.append(step.items)  # type: ignore[attr-defined]
        return result

    return noted if hasattr(step, "items") else step


def _typical(values: list[Any], period: int) -> float | None:
    """Return the mean of a count over the loop's steps, as an integer if it never varies."""
    if not values or not all(type(value) is int for value in values):
        return None
    return int(values[0]) if len(set(values)) == 1 else loops.mean(values, period)


def _flops_of(step: Step) -> int | None:
    counts = census.take(step)
    return None if counts["uncounted"] else counts["flops"] or 0


def recount(payload: bytes, covers: list[int], period: int, budget: int) -> tuple[int | None, bool]:
    """Build the step again, and return the mean FLOPs of the timed steps and whether they vary.

    Counting is slow. If there are more than `budget` steps, it counts whole periods chosen at
    random.
    """
    build, params, _ = unpack(payload)
    step, counts = build_step(build, params), []
    first, last = covers
    runs = (last - first + 1) // period
    chosen = set(random.Random(0).sample(range(runs), min(runs, max(1, budget // period))))
    for number in range(1, last + 1):
        if number >= first and (number - first) // period in chosen:
            counts.append(_flops_of(step))
        else:
            step()
    return round(_typical(counts, 1) or 0) or None, len(set(counts)) > 1


def observe(payload: bytes, seconds: float, clock: Clock) -> tuple[CaseFields, Step]:
    """Measure a case with `clock`. Return its fields, and its step, which is still warm."""
    gc.unfreeze()  # A full collection must cost what it does in a script, which visits torch too.
    load, peak, seen = os.getloadavg()[0], memory.Peak(), list[Any]()
    build, params, notes = unpack(payload)
    build_s = clock.warm(lambda: build_step(build, params))
    step = clock.result
    first_step_s = clock.warm(step)
    counters = getattr(step, "counters", {})
    uniform = getattr(step, "uniform", False) is True  # Every step does the same work.
    step = _noting_items(step, seen)
    warm = sampling.warm_up(clock, step, min(seconds / 4, 1.0), max(seconds, 0.5))

    before = dict(counters)
    peak.reset()
    timed = sampling.collect(clock, step, seconds, 1 + len(warm))
    peaks = peak.read()
    counted = {str(name): int(value - before.get(name, 0)) for name, value in counters.items()}
    finite = is_finite(clock.result)
    first, last = timed["covers"]
    items = _typical(seen[first - 2 : last - 1] or [params.get("batch")], timed["period"])

    readings = sensors.watch(clock, step, seconds, sensors.uuids(clock))

    with replicas.apart():
        ran = survey(step, clock)
        flops: list[int | None] = [ran["flops"] or 0]
        # A few more show whether shapes vary. Every rank finds the same number.
        more = min(4, int(seconds / 4 / median(timed["samples"])))
        with suppress(Exception):  # The loop may have run out of data. Keep its times.
            flops += [_flops_of(step) for _ in range(more if ran["ops"] and not uniform else 0)]
    check_took_effect(params, ran)
    cards = [peaks[name] for name in ran["devices"] if name in peaks and name != "cpu"]
    peak_memory, memory_kind = max(cards, default=peaks.get(ran["device"], (None, None)))
    return {
        **timed,
        **ran,  # type: ignore[typeddict-item]  # After **, mypy asks for the optional keys too.
        "flops": round(_typical(flops, 1) or 0) or None,
        "flops_vary": False if uniform else len(set(flops)) > 1 or None,
        "build_s": build_s,
        "first_step_s": first_step_s,
        "warmup_steps": len(warm),
        "peak_memory": peak_memory,
        "memory_kind": memory_kind,
        "finite": finite,
        "notes": notes + ran["notes"] + sensors.cautions(readings),
        "items": items,
        "sensors": readings,
        "counters": counted,
        "load": round(load, 2),
    }, step


def value(payload: bytes) -> Any:
    """Call the packed function and return its result."""
    function, params, _ = unpack(payload)
    return function(**params)


def totals(payload: bytes, steps: int) -> list[float]:
    """The seconds of each of the first `steps` steps, with no phases marked."""
    clock = Clock(devices.in_use)
    build, params, _ = unpack(payload)
    clock.warm(lambda: build_step(build, params))
    step = clock.result
    return [clock.warm(step), *(clock.total(step) for _ in range(steps - 1))]


def _storable(value: Any) -> Any:
    if isinstance(value, list):
        return [_storable(item) for item in value]
    if isinstance(value, str):
        return value
    return float(value) if math.isfinite(value) else None


MAX_STALLS = 16  # A series is timed once, so waiting at every phase of an epoch would inflate it.


def follow(payload: bytes, steps: int, wait: bool) -> SeriesFields:
    """Time each of the first `steps` steps, with no warm-up, and keep the numbers it returns."""
    clock, taken = Clock(devices.in_use), list[SeriesStep]()
    build, params, _ = unpack(payload)
    clock.warm(lambda: build_step(build, params))
    step = clock.result
    for _ in range(steps):
        sample = clock.sample(step, MAX_STALLS) if wait else clock.unsynchronised(step)
        returned = clock.result if isinstance(clock.result, dict) else {}
        values = {name: _storable(value) for name, value in returned.items()}
        taken.append({"seconds": sample.seconds, "phases": sample.phases, "values": values})
    return {"steps": taken}
