"""Measuring one case, from the build to the fields of its record. This runs in a worker."""

import math
import os
import random
from collections.abc import Mapping
from contextlib import suppress
from functools import wraps
from statistics import median
from typing import Any

from stepbench.errors import Ended, Skipping
from stepbench.jobs import disturbance, gathering
from stepbench.jobs.built import Built, check_took_effect, continued, numbers_in, survey
from stepbench.processes.packing import unpack
from stepbench.schema import CaseFields, SeriesFields, SeriesStep, Timings
from stepbench.timing import census, lockstep, loops, replicas, sampling, sensors, shares
from stepbench.timing.clock import Loop, Step, is_uniform

MAX_STALLS = 16  # A series is timed once, so waiting at every phase of an epoch would inflate it.

Shortening = tuple[
    Skipping, float
]  # what a script may skip, and an evaluation's seconds of batches


def _noting_items(step: Step, seen: list[Any]) -> Step:
    """Wrap the step so that its `items`, which may change with each call, is added to `seen`."""

    @wraps(step)
    def noted() -> Any:
        result = step()
        seen.append(step.items)  # type: ignore[attr-defined]
        return result

    return noted if hasattr(step, "items") else step


def _mean_work(steps: list[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the mean of each count that grows with a step's shapes, and whether the FLOPs vary."""
    means: dict[str, Any] = {}
    for name in ("flops", "model_flops", "tokens"):
        known = name == "tokens" or not any(each.get("uncounted") for each in steps)
        mean = loops.mean_count([each.get(name) or 0 for each in steps], 1) if known else None
        means[name] = round(mean or 0) or None
    return means | {"flops_vary": len({each["flops"] for each in steps}) > 1}


def observe(
    payload: bytes,
    seconds: float,
    limit: int | None = None,
    shortening: Shortening | None = None,
) -> tuple[CaseFields, Built]:
    """Measure a case in at most `limit` steps. Return its fields, and its step for further use."""
    load, built = os.getloadavg()[0], continued(payload)
    try:
        fields = _observe(built, seconds, limit, shortening)
    except (StopIteration, RuntimeError) as error:  # A generator turns the one into the other.
        ran_out = isinstance(error, StopIteration) or isinstance(error.__cause__, StopIteration)
        if ran_out and built.clock.finished >= Ended.MIN_STEPS:
            raise Ended("the step's data", built.clock.finished) from None
        raise
    fields["load"] = round(load, 2)
    return fields, built


def _observe(
    built: Built, seconds: float, limit: int | None, shortening: Shortening | None
) -> CaseFields:
    seen = list[Any]()
    clock, step, uniform = built.clock, built.step, is_uniform(built.step)
    if shortening and isinstance(step, Loop):
        step.follow(clock, *shortening)
    counters, earlier = getattr(step, "counters", {}), getattr(step, "steps_taken", 0)
    first_step_s = clock.warm(step) if earlier else built.first_step()
    step = step if isinstance(step, Loop) or uniform else _noting_items(step, seen)
    warm = sampling.warm_up(clock, step, min(seconds / 4, 1.0), max(seconds, 0.5), limit)

    before, started = dict(counters), disturbance.counts()
    built.peak.reset()
    timed = sampling.collect(clock, step, seconds, 1 + len(warm), limit and limit - 1)
    peaks = built.peak.read()
    lost = disturbance.share(started, disturbance.counts())
    counted = {str(name): int(value - before.get(name, 0)) for name, value in counters.items()}
    finite = [bool(each.isfinite().all()) for each in numbers_in(clock.result)]
    first, last = timed["covers"]
    timed["covers"] = [earlier + first, earlier + last]
    seen = seen[first - 2 : last - 1] or [getattr(step, "items", built.params.get("batch"))]
    if isinstance(step, Loop):
        seen, alike = step.samples()
        # A timed step does not count its samples, so only its time may show a short batch.
        short = bool(seen) and loops.has_quick_steps(timed["free_samples"] or timed["samples"])
        timed["phases_match"] &= alike and not short
    items = loops.mean_count(seen, timed["period"])
    readings = None if limit else sensors.watch(clock, step, seconds, sensors.uuids(clock))

    with replicas.apart():
        ran = survey(step, clock)
        counts: list[Mapping[str, Any]] = [ran]
        more = min(4, int(seconds / 4 / median(timed["samples"])))  # to show whether shapes vary
        more = lockstep.agreed(more if ran["ops"] and not uniform else 0)
        with suppress(Exception):  # The loop may have run out of data. Keep its times.
            counts += [census.take(step) for _ in range(more)]
    check_took_effect(built.params, ran)
    cards = [peaks[name] for name in ran["devices"] if name in peaks and name != "cpu"]
    peak_memory, memory_kind = max(cards, default=peaks.get(ran["device"], (None, None)))
    fields: CaseFields = {
        **timed,
        **ran,
        **(work := _mean_work(counts)),  # type: ignore[typeddict-item]
        "flops_vary": False if uniform else work["flops_vary"] or None,
        "build_s": built.build_s,
        "first_step_s": None if earlier else first_step_s,
        "warmup_steps": len(warm),
        "peak_memory": peak_memory,
        "memory_kind": memory_kind,
        "finite": all(finite) if finite else None,
        "notes": ran["notes"] + sensors.cautions(readings),
        "items": items,
        "sensors": readings,
        "counters": counted,
        "disturbance": max([lost, *(c["others_busy"] or 0 for c in (readings or {}).values())]),
    }
    if script := getattr(built.step, "script", None):
        fields["script"] = script()
    return fields


def run(
    payload: bytes, seconds: float, limit: int | None = None, shortening: Shortening | None = None
) -> CaseFields:
    return gathering.case(observe(payload, seconds, limit, shortening)[0])


def explore(payload: bytes, seconds: float, shortening: Shortening) -> Any:
    """Take a script to the ends of its epochs. Return its course, and how it was followed there."""
    built = continued(payload)
    step: Any = built.step
    step.follow(built.clock, *shortening)
    return {"course": step.course(step, seconds), "script": step.script()}


def recount(payload: bytes, covers: list[int], period: int, budget: int) -> Any:
    """Build the step again, and return the timed steps' mean FLOPs and tokens, as a case's fields.

    Counting is slow. If there are more than `budget` steps, it counts whole periods chosen at
    random.
    """
    step, counts = Built(payload).step, list[Mapping[str, Any]]()
    first, last = covers
    runs = (last - first + 1) // period
    chosen = set(random.Random(0).sample(range(runs), min(runs, max(1, budget // period))))
    for number in range(1, last + 1):
        if number >= first and (number - first) // period in chosen:
            counts.append(census.take(step))
        else:
            step()
    return gathering.combined(_mean_work(counts))


def split_again(payload: bytes, timed: Timings) -> Any:
    """Build the step again, and return the phases and samples of the steps that were timed."""
    built, seen = Built(payload), list[Any]()
    if isinstance(built.step, Loop):
        built.step.follow(
            built.clock, Skipping(steps=False), timed["period"] * median(timed["samples"])
        )
    split = shares.again(built.clock, _noting_items(built.step, seen), timed)
    if not isinstance(built.step, Loop):
        return split
    items = loops.mean_count(seen[timed["covers"][0] - 1 :], timed["period"])
    return gathering.combined({**split, "items": items})


def value(payload: bytes) -> Any:
    """Call the packed function and return its result."""
    function, params = unpack(payload)
    return function(**params)


def totals(payload: bytes, steps: int) -> list[float]:
    """The seconds of each of the first `steps` steps, with no phases marked."""
    built = Built(payload)
    first = built.clock.warm(built.step)
    return [first, *(built.clock.total(built.step) for _ in range(steps - 1))]


def _storable(value: Any) -> Any:
    if isinstance(value, list):
        return [_storable(item) for item in value]
    if isinstance(value, dict):
        return {str(name): _storable(item) for name, item in value.items()}
    if value is None or isinstance(value, str):
        return value
    return float(value) if math.isfinite(value) else None


def follow(payload: bytes, steps: int, wait: bool) -> SeriesFields:
    """Time each of the first `steps` steps, with no warm-up, and keep the numbers it returns."""
    built, taken = Built(payload), list[SeriesStep]()
    clock, step, started = built.clock, built.step, disturbance.counts()
    for _ in range(steps):
        sample = clock.sample(step, MAX_STALLS) if wait else clock.unsynchronised(step)
        returned = clock.result if isinstance(clock.result, dict) else {}
        values = {name: _storable(value) for name, value in returned.items()}
        taken.append({"seconds": sample.seconds, "phases": sample.phases, "values": values})
    return {"steps": taken, "disturbance": disturbance.share(started, disturbance.counts())}
