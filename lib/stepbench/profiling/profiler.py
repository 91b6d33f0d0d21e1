"""A step under torch.profiler, in passes of their own. This runs in a worker.

The first pass times the step alone, the second records it, and the third counts its work.
"""

import gc
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from torch._dynamo.utils import get_compilation_metrics

from stepbench import inputs
from stepbench.errors import Skipping
from stepbench.jobs import disturbance
from stepbench.jobs.built import Built, continued, survey
from stepbench.processes.packing import pack
from stepbench.profiling import holdings, stragglers
from stepbench.profiling.analysis import Analysis
from stepbench.profiling.causes import Cause
from stepbench.profiling.places import Places
from stepbench.profiling.reading import Trace
from stepbench.profiling.recorder import Recording
from stepbench.profiling.steps import Steps
from stepbench.profiling.tracer import Cells, Tracer
from stepbench.schema import CaseFields, Survey, Timings
from stepbench.timing import census, devices, lockstep, loops, phases, sampling
from stepbench.timing.clock import Loop, Step, is_uniform

Fields = dict[str, Any]  # of a `Profile`

SECONDS = 1.0  # for the steps without the profiler, and about as much for those with it
MIN_STEPS, USUAL_STEPS = 3, 10
RANKS_STEPS, RANKS_S = 60, 5.0
MAX_RECORDED_S, MAX_STAYS = 10.0, 30_000  # A period of slow steps is recorded whole within these.
MIN_LEAKED_NODES = 2  # a step
MIN_RECOMPILES = 2  # The first makes shapes dynamic, which is as it should be.


def _usual_steps(step_s: float, period: int) -> int:
    """Return whole periods. Telling ranks apart takes more steps than a profile does."""
    most, seconds = (RANKS_STEPS, RANKS_S) if lockstep.size > 1 else (USUAL_STEPS, SECONDS)
    return period * math.ceil(min(most, seconds / step_s) / period)


def _steps(
    built: Built, step_s: float, period: int, limit: float, ordinary: list[bool], tracer: Tracer
) -> None:
    """Run one step to start the device's tracer and fill its queue, and then the marked ones.

    Note which are `ordinary`: a script's may hold the end of an epoch, or another chore.
    """
    built.step()
    room = min(MAX_RECORDED_S / step_s, MAX_STAYS / (len(tracer.stays) or 1))
    count = min(limit, max(MIN_STEPS, min(_usual_steps(step_s, period), room)))
    count = min(lockstep.gather(math.ceil(count)))
    for number in range(1, count + 1):
        with torch.profiler.record_function(f"ProfilerStep#{number}"):
            built.step()
        ordinary.append(getattr(built.step, "was_ordinary", True))
    built.clock.finished += 1 + count


def _without_chores(trace: Trace, ordinary: list[bool]) -> Trace:
    """Unmark the steps in which any rank did more than a step, as the times leave those out."""
    kept = np.all(lockstep.gather(ordinary), axis=0)
    others = [f"ProfilerStep#{number + 1}" for number in np.flatnonzero(~kept)] * int(kept.any())
    return replace(trace, host=trace.host[~trace.host.name.isin(others)])


def _count(built: Built, cells: Cells, steps: int, rows: list[dict[str, Any]]) -> Survey:
    """Add each row's mean FLOPs and bytes over so many steps, and return the first one's survey."""
    counts: list[tuple[float, int, int, bool]] = []

    class Noting(census.Census):
        noted = 0, 0

        def __torch_dispatch__(self, *call: Any, **options: Any) -> Any:
            self.uncounted, earlier = set(), self.uncounted
            result = super().__torch_dispatch__(*call, **options)
            added = self.flops.total() - self.noted[0], self.bytes - self.noted[1]
            self.noted = self.flops.total(), self.bytes
            counts.append((perf_counter(), *added, bool(self.uncounted)))
            self.uncounted |= earlier
            return result

    surveys: list[Survey] = []
    each = (survey(built.step, built.clock, Noting) for _ in range(steps))
    taken = Recording(built.clock, lambda _: surveys.extend(each), cells, counting=True)
    table = pd.DataFrame(counts, columns=["at", "flops", "bytes", "uncounted"])
    where = Places(Steps(taken.trace), taken.sites).at(taken.on_trace(table["at"].tolist()))
    means = table.drop(columns="at").groupby(where.row).sum() / steps

    # Counting runs without torch.compile, so it sees layers that a compiled module hides.
    by_name, names = {row["layer"]: row for row in rows}, taken.names
    calls = ((names[key], names[caller]) for key, caller in taken.tracer.callers.items())
    callers = {layer: caller for layer, caller in calls if layer != caller}
    for name, flops, moved, uncounted in means.itertuples():
        hidden, callers_left = name not in by_name, dict(callers)
        while name and name not in by_name:
            name = callers_left.pop(name, "")
        if row := by_name.get(name):
            for column, value, unknown in (("flops", flops, uncounted), ("bytes", moved, hidden)):
                so_far = row.get(column, 0)
                row[column] = None if unknown or so_far is None else so_far + value
    return surveys[0]


def _recompiles(before: int) -> list[Cause]:
    """Return a cause if torch.compile has compiled one function again and again."""
    again: dict[tuple[str, int], list[Any]] = {}
    for each in get_compilation_metrics()[before:]:
        if each.cache_size and each.co_filename:
            again.setdefault((each.co_filename, each.co_firstlineno or 0), []).append(each)
    place, times = max(again.items(), key=lambda each: len(each[1]), default=(("", 0), []))
    if len(times) < MIN_RECOMPILES:
        return []
    reason = " ".join(str(getattr(times[-1], "recompile_reason", None) or "").split())
    spent = sum(each.entire_frame_compile_time_s or 0 for each in times)
    where = f"{times[0].co_name} at {inputs.name_of(place)}"
    return [
        Cause(kind="recompiled", seconds=spent, place=where, count=len(times), detail=reason[:120])
    ]


def _add_memory(fields: Fields, kinds: dict[str, Any], peak: tuple[Any, str] | None) -> None:
    """The peak is the one that `measure` gives, so `other` holds all that we cannot name."""
    allocator = devices.cuda_allocator() if fields["device"].startswith("cuda") else "native"
    for row in fields["places"]:
        saved = int(kinds["rows"].get(row["layer"], 0))
        row["activation_memory"] = saved if allocator == "native" else None
    if allocator == "native":
        named = sum(kinds["at_peak"].values())
        peak = max(peak or (0, ""), (max(named, kinds["tensors"]), "allocated tensors"))
        fields.update(
            memory=kinds["at_peak"] | {"other": peak[0] - named}, most_memory=kinds["most"]
        )
    else:
        fields["cautions"].append(
            f"the {allocator} allocator tells the profiler nothing, so the memory is not split by "
            "kind or layer, and a leak on the card is not found"
        )
    fields["peak_memory"], fields["memory_kind"] = peak or (None, "")


def run(
    payload: bytes, trace: bool, limit: int | None, cells: Cells, timed: Timings | None
) -> tuple[Fields, Survey]:
    """Return the fields of a `Profile`, and what the step ran on.

    With `trace`, the fields hold the Chrome trace too. The loop may have only `limit` steps.
    `timed` is a measurement of the same workload, which then stands for the first pass.
    """
    built, most = continued(payload), limit or math.inf
    clock, step = built.clock, built.step
    if not clock.finished:
        if isinstance(step, Loop):
            step.follow(clock, Skipping(False, False), 0)
        built.first_step()
        sampling.warm_up(clock, step, 0.2, SECONDS, limit)
    built.peak.reset()
    if timed:
        clock.total(step)
    timed = timed or sampling.collect(clock, step, SECONDS, clock.finished, limit and limit // 2)
    peaks, clock.result, period = built.peak.read(), None, timed["period"]

    nodes, before = holdings.graph_nodes(gc.get_objects()), clock.finished
    step_s = loops.mean(timed["free_samples"] or timed["samples"], period)
    ordinary, started = list[bool](), disturbance.counts()
    steps = partial(_steps, built, step_s, period, max(1, most - before - 2), ordinary)
    taken = Recording(clock, steps, cells, trace)
    lost = disturbance.share(started, disturbance.counts())
    lost *= lost > disturbance.limit()
    nodes_a_step = (holdings.graph_nodes(taken.objects) - nodes) / (clock.finished - before)
    recompiles = _recompiles(built.compilations)
    analysis = Analysis(_without_chores(taken.trace, ordinary), taken.sites)
    names = [*(device.name for device in clock.devices), "cpu"]
    device = next((name for name in names if name.endswith(f":{analysis.steps.device}")), names[0])
    held = holdings.lasting(taken.objects, taken.tracer.modules.values(), device)
    del taken.objects

    spent, work = timed["loop_phases"] or {phases.OTHER: step_s}, stragglers.own_work(analysis)
    if "rank_phases" in timed:
        spent = cast(CaseFields, timed)["rank_phases"][lockstep.rank]
    followed = np.diff([0, *(stay[3] for stay in taken.tracer.stays)])
    analysis.fit(spent, timed["phases"], followed)
    fields = analysis.fields()
    fields |= {"device": device, "overhead": analysis.recorded_s / fields["step_s"] - 1}
    counted = min(analysis.steps.count or 1, period * math.ceil(USUAL_STEPS / period))
    counted = lockstep.agreed(1 if is_uniform(step) else counted)
    ran = _count(built, cells, int(max(1, min(counted, most - clock.finished))), fields["places"])
    _add_memory(fields, analysis.allocations.by_kind(held), peaks.get(device))
    fields["cautions"] += ran["notes"]

    causes = [each for each in fields["causes"] if not (recompiles and each["kind"] == "compiling")]
    if device != "cpu" and not analysis.on_device:  # The host's times say nothing of such a device.
        fields |= {
            "places": [],
            "spent": [],
            "data_wait_s": None,
            "memory": None,
            "most_memory": None,
        }
        causes = [each for each in causes if each["kind"] == "growth"]
    if nodes_a_step >= MIN_LEAKED_NODES:
        causes.append(Cause(kind="graphs", seconds=0, place="", count=nodes_a_step))
    fields["causes"] = causes + recompiles
    return stragglers.of_job(fields | ({"trace": taken.text} if trace else {}), work, lost), ran


def fields_of(build: Callable[..., Step], params: Mapping[str, Any]) -> Fields:
    """Profile a workload in this process, for `profiling.of`. What is stored stays small."""
    return run(pack(build, params), False, None, {}, None)[0] | {"spent": []}
