"""A step under torch.profiler, in a pass of its own. This runs in a worker."""

import json
import os
import shutil
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from stepbench.processes.packing import unpack
from stepbench.timing import case, devices, sampling
from stepbench.timing.clock import Clock, Step

ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")  # and not the annotations that span them
TOP = 8


def _covered(spans: Iterable[tuple[float, float]]) -> float:
    total, reached = 0.0, -torch.inf
    for start, end in sorted(spans):
        total, reached = total + max(0, end - max(start, reached)), max(reached, end)
    return total


def on_device(events: Iterable[Mapping[str, Any]]) -> tuple[float, list[tuple[str, float, int]]]:
    """Read a Chrome trace: the busiest device's busy µs, and each kernel's µs and calls."""
    spans, spent, calls = defaultdict(list), defaultdict[str, float](float), Counter[str]()
    for event in events:
        if event.get("ph") == "X" and event.get("cat") in ON_DEVICE:
            spans[event["pid"]].append((event["ts"], event["ts"] + event["dur"]))
            spent[event["name"]] += event["dur"]
            calls[event["name"]] += 1
    busy = max(map(_covered, spans.values()), default=0)
    return busy, [(name, spent[name], calls[name]) for name in spent]


def take(step: Step, trace: str | None = None) -> dict[str, Any]:
    """Profile a few steps. The step time is taken without the profiler, which slows the host."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # It logs errors where there is no GPU.
    clock = Clock(devices.in_use)
    clock.warm(step)
    sampling.warm_up(clock, step, 0.1, 0.5)
    seconds = median(clock.total(step) for _ in range(3))
    steps = max(1, min(10, int(0.2 / seconds)))
    kinds = {device.name.partition(":")[0].upper() for device in clock.devices} - {"MPS"}
    activities = [getattr(ProfilerActivity, kind) for kind in ("CPU", *kinds)]
    for count in (1, steps) if kinds else (steps,):  # The first use starts the device's tracer.
        with torch.profiler.profile(activities=activities) as profiler:
            for _ in range(count):
                clock.total(step)
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(path := f"{folder}/trace.json")
        content = Path(path).read_text(errors="replace")
        busy, rows = on_device(json.loads(content, strict=False)["traceEvents"])
        if trace:
            shutil.copyfile(path, trace)
    if not busy:
        rows = [(e.key, e.self_cpu_time_total, e.count) for e in profiler.key_averages()]
    total = sum(spent for _, spent, _ in rows)
    top = [row for row in sorted(rows, key=lambda row: -row[1])[:TOP] if row[1] > 0]
    return {
        "step_s": seconds,
        "device": clock.devices[0].name if clock.devices else "cpu",
        "busy_share": min(1.0, busy / 1e6 / steps / seconds) if busy else torch.nan,
        "kind": "kernel" if busy else "operator on the host",
        "top": [[name[:120], spent / total, calls / steps] for name, spent, calls in top],
    }


def of(build: Any, **params: Any) -> Any:
    """Return a function that builds and profiles the workload in the process that calls it."""
    return partial(_built, build, params, None)


def _built(build: Any, params: Mapping[str, Any], trace: str | None) -> dict[str, Any]:
    return take(case.build_step(build, params), trace)


def run(payload: bytes, trace: str | None) -> dict[str, Any]:
    build, params, _ = unpack(payload)
    return _built(build, params, trace)
