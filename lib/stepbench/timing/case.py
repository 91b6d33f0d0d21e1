"""Measuring one case, from the build to the fields of its record. This runs in a worker."""

import gc
import inspect
import math
import os
import random
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import wraps
from numbers import Real
from statistics import median
from typing import Any, cast

import torch
from torch.utils._pytree import tree_leaves

from stepbench import names
from stepbench.errors import Ended, InputError, StepbenchError
from stepbench.processes import child
from stepbench.processes.packing import unpack
from stepbench.schema import CaseFields, SeriesFields, SeriesStep, Survey, Timings
from stepbench.timing import (
    census,
    devices,
    disturbance,
    flags,
    leftovers,
    loops,
    memory,
    replicas,
    sampling,
    sensors,
    shares,
)
from stepbench.timing.clock import Clock, Loop, Step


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


def survey(step: Step, clock: Clock, kind: type[census.Census] = census.Census) -> Survey:
    """Count one more step, and make sure that the clock waited for every device it used."""
    ran: dict[str, Any]
    try:
        ran = census.take(step, kind)
    except Ended:
        raise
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
    ran["notes"] += getattr(step, "notes", [])
    if assumed := getattr(step, "assumed", None):
        ran["assumed"] = "; ".join(f"{name}: {assumed[name]}" for name in sorted(assumed))
    # A replayed CUDA graph or a raw kernel dispatches nothing.
    ran["devices"] = ran["devices"] or waited_for or ["cpu"]
    device, in_force = ran["devices"][0], flags.read()
    allowed = in_force["tf32_matmul"] or (in_force["tf32_conv"] and ran["convolves"])
    tf32 = bool(allowed) and "float32" in ran["dtypes"] and devices.has_tf32(torch.device(device))
    return cast(Survey, ran | {"device": device, "flags": in_force, "tf32": tf32})


def run(payload: bytes, seconds: float, limit: int | None = None) -> CaseFields:
    """Measure a case, and hold on to its step for `pairs`."""
    defaults, clock = flags.read(), Clock(devices.in_use)
    fields, step = observe(payload, seconds, clock, limit)
    leftovers.held["case"] = clock, step, fields, defaults
    return fields


def noting_items(step: Step, seen: list[Any]) -> Step:
    """Wrap the step so that its `items`, which may change with each call, is added to `seen`."""

    @wraps(step)
    def noted() -> Any:
        result = step()
        seen.append(step.items)  # type: ignore[attr-defined]
        return result

    return noted if hasattr(step, "items") else step


def typical(values: list[Any], period: int) -> float | None:
    """Return the mean of a count over the loop's steps, as an integer if it never varies."""
    if not values or not all(isinstance(v, Real) and not isinstance(v, bool) for v in values):
        return None
    constant = len(set(values)) == 1 and values[0] % 1 == 0
    return int(values[0]) if constant else loops.mean(values, period)


def _mean_work(steps: list[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the mean of each count that grows with a step's shapes, and whether the FLOPs vary."""
    means: dict[str, Any] = {}
    for name in ("flops", "model_flops", "tokens"):
        known = name == "tokens" or not any(each.get("uncounted") for each in steps)
        mean = typical([each.get(name) or 0 for each in steps], 1) if known else None
        means[name] = round(mean or 0) or None
    return means | {"flops_vary": len({each["flops"] for each in steps}) > 1}


def recount(payload: bytes, covers: list[int], period: int, budget: int) -> Any:
    """Build the step again, and return the timed steps' mean FLOPs and tokens, as a case's fields.

    Counting is slow. If there are more than `budget` steps, it counts whole periods chosen at
    random.
    """
    build, params, _ = unpack(payload)
    step, counts = build_step(build, params), list[Mapping[str, Any]]()
    first, last = covers
    runs = (last - first + 1) // period
    chosen = set(random.Random(0).sample(range(runs), min(runs, max(1, budget // period))))
    for number in range(1, last + 1):
        if number >= first and (number - first) // period in chosen:
            counts.append(census.take(step))
        else:
            step()
    return _mean_work(counts)


def split_again(payload: bytes, timed: Timings) -> Any:
    """Build the step again, and return the phases and samples of the steps that were timed."""
    gc.unfreeze()  # A full collection must cost what it does in a script.
    build, params, _ = unpack(payload)
    clock = Clock(devices.in_use)
    clock.warm(lambda: build_step(build, params))
    step, seen = clock.result, list[Any]()
    split = shares.again(clock, noting_items(step, seen), timed)
    if not isinstance(step, Loop):
        return split
    return {**split, "items": typical(seen[timed["covers"][0] - 1 :], timed["period"])}


def observe(
    payload: bytes, seconds: float, clock: Clock, limit: int | None = None
) -> tuple[CaseFields, Step]:
    """Measure a case with `clock`, in at most `limit` steps. Return its fields and its step."""
    gc.unfreeze()  # A full collection must cost what it does in a script, which visits torch too.
    load, peak, seen = os.getloadavg()[0], memory.Peak(), list[Any]()
    build, params, notes = unpack(payload)
    build_s = clock.warm(lambda: build_step(build, params))
    step = clock.result
    first_step_s = clock.warm(step)
    counters = getattr(step, "counters", {})
    uniform = getattr(step, "uniform", False) is True  # Every step does the same work.
    script, earlier = getattr(step, "script", None), getattr(step, "steps_before", 0)
    step = step if isinstance(step, Loop) or uniform else noting_items(step, seen)
    warm = sampling.warm_up(clock, step, min(seconds / 4, 1.0), max(seconds, 0.5), limit)

    before, started = dict(counters), disturbance.counts()
    peak.reset()
    timed = sampling.collect(clock, step, seconds, 1 + len(warm), limit and limit - 1)
    peaks = peak.read()
    lost = disturbance.share(started, disturbance.counts())
    counted = {str(name): int(value - before.get(name, 0)) for name, value in counters.items()}
    finite = is_finite(clock.result)
    first, last = timed["covers"]
    seen = seen[first - 2 : last - 1] or [getattr(step, "items", params.get("batch"))]
    if isinstance(step, Loop):
        seen, alike = step.samples()
        # A timed step does not count its samples, so only its time may show a short batch.
        short = bool(seen) and loops.has_quick_steps(timed["free_samples"] or timed["samples"])
        timed["phases_match"] &= alike and not short
    items = typical(seen, timed["period"])

    timed["covers"] = [earlier + first, earlier + last]

    readings = None if limit else sensors.watch(clock, step, seconds, sensors.uuids(clock))

    with replicas.apart():
        ran = survey(step, clock)
        counts: list[Mapping[str, Any]] = [ran]
        # A few more show whether shapes vary. Every rank finds the same number.
        more = min(4, int(seconds / 4 / median(timed["samples"])))
        with suppress(Exception):  # The loop may have run out of data. Keep its times.
            counts += [census.take(step) for _ in range(more if ran["ops"] and not uniform else 0)]
    check_took_effect(params, ran)
    cards = [peaks[name] for name in ran["devices"] if name in peaks and name != "cpu"]
    peak_memory, memory_kind = max(cards, default=peaks.get(ran["device"], (None, None)))
    fields: CaseFields = {
        **timed,
        **ran,
        **(work := _mean_work(counts)),  # type: ignore[typeddict-item]
        "flops_vary": False if uniform else work["flops_vary"] or None,
        "build_s": build_s,
        "first_step_s": None if earlier else first_step_s,
        "warmup_steps": len(warm),
        "peak_memory": peak_memory,
        "memory_kind": memory_kind,
        "finite": finite,
        "notes": notes + ran["notes"] + sensors.cautions(readings),
        "items": items,
        "sensors": readings,
        "counters": counted,
        "load": round(load, 2),
        "disturbance": max([lost, *(c["others_busy"] or 0 for c in (readings or {}).values())]),
    }
    if script:
        fields["script"] = script()
    return fields, step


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
    if isinstance(value, dict):
        return {str(name): _storable(item) for name, item in value.items()}
    if value is None or isinstance(value, str):
        return value
    return float(value) if math.isfinite(value) else None


MAX_STALLS = 16  # A series is timed once, so waiting at every phase of an epoch would inflate it.


def follow(payload: bytes, steps: int, wait: bool) -> SeriesFields:
    """Time each of the first `steps` steps, with no warm-up, and keep the numbers it returns."""
    clock, taken = Clock(devices.in_use), list[SeriesStep]()
    build, params, _ = unpack(payload)
    clock.warm(lambda: build_step(build, params))
    step, started = clock.result, disturbance.counts()
    for _ in range(steps):
        sample = clock.sample(step, MAX_STALLS) if wait else clock.unsynchronised(step)
        returned = clock.result if isinstance(clock.result, dict) else {}
        values = {name: _storable(value) for name, value in returned.items()}
        taken.append({"seconds": sample.seconds, "phases": sample.phases, "values": values})
    return {"steps": taken, "disturbance": disturbance.share(started, disturbance.counts())}
