"""Results as one table: its columns, and a row for a record or for another tool's case."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from statistics import fmean, median
from typing import Any, cast

import numpy as np
import pandas as pd

from stepbench import masking, stats
from stepbench.results import catalogue, record
from stepbench.results.case_stats import PAIRED, cautions, derived, loop_time, median_time
from stepbench.schema import CaseRecord

# A parameter with one of these names fills that column.
IDENTITY = ("workload", "model", "mode", "precision", "batch", "workers", "device")
LOOP = ("loop_s", "loop_low_s", "loop_high_s")
INTEGERS = ("n", "ops")
FLOATS = (
    *("median_s", "low_s", "high_s", "mean_s", "first_step_s", "throughput", "peak_memory"),
    *LOOP,
    *("flops", "flops_per_s", "matmul_flops_per_s", "peak_share", "load"),
)
OUTCOME = (
    *("device_name", "status", "reason", *INTEGERS, *FLOATS, "memory_kind", "dtype", "cautions"),
    *("disturbed", "threads", "torch", "measured_at", "run", "file", "samples"),
)
# What two results may differ in. A parameter with one of these names fills that column too.
CONTEXT = (
    "source",
    "timed_region",
    "tf32",
    "system",
    "cpu",
    "driver",
    "cuda",
    "rocm",
    "cudnn",
    "parallel",
)
# Only where something was made up, or there were reruns, a twin, tokens, several workers, NVML or a
# known size of memory. A parameter may fill these too.
OPTIONAL = (
    *("assumed", "reruns", "case_digest", *PAIRED, "tokens_per_s", "mfu"),
    *("efficiency", "communication_s", "rank_memory"),
    *("step_joules", "sample_joules", "sm_mhz", "temperature_c", "device_memory"),
)
# A study adds these, for a time that disagrees with another of the same step.
NOTES = ("loop_s_note", "paired_s_note", "twin_s_note")
VERSIONS = ("torch", "driver", "cuda", "rocm", "cudnn")
COPYING_WORKLOADS = ("cnn", "scaling", "scaling.data_parallel")
PHASE = "phase_{}_s"


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


def _column_for(parameter: str) -> str:
    taken = parameter in (*OUTCOME, "workload", "reused") or parameter.startswith("phase_")
    return f"param_{parameter}" if taken else parameter


def _statistics(samples: list[float], low: float | None, high: float | None) -> dict[str, Any]:
    cells = {"n": len(samples), "median_s": median(samples), "mean_s": fmean(samples)}
    return cells | {"low_s": low, "high_s": high, "samples": np.array(samples, dtype=float)}


def foreign_row(facts: dict[str, Any]) -> dict[str, Any]:
    """Make a row from another tool's figures. If it has no samples, the rates use its mean."""
    cells: dict[str, Any] = {"status": "ok", **facts}
    if "samples" in facts:
        samples = facts["samples"]
        low, high = stats.median_interval(samples) if min(samples) > 0 else (None, None)
        cells |= _statistics(samples, low, high)
    seconds = cells.get("median_s", cells.get("mean_s", 0))
    if cells["batch"] and cells["timed_region"] != "an epoch":
        images = cells["batch"] * cells["workers"]
        each = catalogue.flops_an_image(cells.get("model"), cells["mode"], cells.get("size"))
        if each and cells["workload"] == "cnn":
            cells["flops"] = each * images
        if seconds > 0:
            cells["throughput"] = images / seconds
            cells["flops_per_s"] = cells.get("flops") and cells["flops"] / seconds
    return cells


def seconds_of(frame: pd.DataFrame) -> pd.Series:
    """The median step, or the mean where only that is known."""
    return frame.median_s.fillna(frame.mean_s)


def with_loop(frame: pd.DataFrame) -> pd.DataFrame:
    """Fill `loop_s` with the median where a record has no plain loop, as its rates are filled."""
    typical = dict(zip(LOOP, ("median_s", "low_s", "high_s"), strict=True))
    has_loop = frame.loop_s.notna()
    return frame.assign(**{n: frame[n].where(has_loop, frame[m]) for n, m in typical.items()})


def _figures(case: CaseRecord) -> dict[str, Any]:
    """The cells of a case that ran."""
    copied = ("assumed", "ops", "first_step_s", "peak_memory", "memory_kind", "dtype", "disturbed")
    cells: dict[str, Any] = {n: case.get(n) for n in (*copied, "flops", "matmul_flops_per_s")}
    middle, low, high = median_time(case)
    cells |= _statistics(case["samples"], low, high) | derived(case)
    loop = loop_time(case)
    cells |= zip(LOOP, loop or (), strict=False)
    cells |= {PHASE.format(name): s for name, s in (case.get("phases") or {}).items()}
    cells["reruns"] = len(case.get("reruns") or ())
    cells["threads"] = (case.get("flags") or {}).get("threads")
    cells["cautions"] = "; ".join(cautions(case, loop.interval if loop else (low, high))) or None
    seconds = cells.get("loop_s", middle)
    batch = case["params"].get("batch")  # Only the earliest records have no `items`.
    if type(items := case.get("items", type(batch) is int and batch)) in (int, float):
        cells["throughput"] = items / seconds
    if cells["flops"]:
        cells["flops_per_s"] = cells["flops"] / seconds
        if cells["matmul_flops_per_s"]:
            cells["peak_share"] = cells["flops_per_s"] / cells["matmul_flops_per_s"]
    return cells


def row(stored: CaseRecord | record.Record, path: Path | None) -> dict[str, Any]:
    """The table row of a case's record. `path` is its file, if it was stored."""
    case = cast(CaseRecord, stored)
    machine = case["environment"]
    copied = ("workload", "device", "device_name", "status", "reason", "measured_at", "load")
    cells: dict[str, Any] = {name: case.get(name) for name in (*copied, "tf32")}
    cells |= {name: machine.get("versions", {}).get(name) for name in VERSIONS}
    cells |= {name: machine.get(name) for name in ("system", "cpu")}
    region = catalogue.COPY_AND_STEP if case["workload"] in COPYING_WORKLOADS else catalogue.STEP
    cells |= {"workers": 1, "source": "stepbench", "timed_region": region}
    if identity := case.get("identity"):
        cells["case_digest"] = record.digest(identity)[:12]
    card = machine.get("devices", {}).get(case.get("device") or "", {})
    cells["device_memory"] = card.get("memory")
    if path:
        cells |= {"run": path.parent.parent.name, "file": path.name}
    if case["status"] == "ok":
        cells |= _figures(case)
    return cells | {_column_for(name): _hashable(value) for name, value in case["params"].items()}


def parameters(frame: pd.DataFrame) -> list[str]:
    """The columns beyond the standard ones."""
    standard = (*IDENTITY, *OUTCOME, *CONTEXT, *OPTIONAL, *NOTES, "reused")
    return [name for name in frame if name not in standard and not name.startswith("phase_")]


def table(rows: Iterable[dict[str, Any]]) -> pd.DataFrame:
    """Make a DataFrame of the rows, with every standard column and one for each parameter."""
    frame = pd.DataFrame(list(rows))
    phases = [name for name in frame.columns if name.startswith("phase_")]
    last = [*phases, "reused"] if "reused" in frame else phases
    order = [*IDENTITY, *parameters(frame), *OUTCOME, *CONTEXT, *OPTIONAL, *last]
    kinds = dict.fromkeys(INTEGERS, "Int64") | dict.fromkeys(FLOATS, "float64")
    frame = frame.reindex(columns=order).astype(kinds)
    return frame.assign(disturbed=frame.disturbed.isin([True]))


def phases_of(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the seconds a step in each phase, with one column a phase and `other` last."""
    names = {c: c[6:-2] for c in frame.columns if c.startswith("phase_") and frame[c].notna().any()}
    return frame[sorted(names, key=PHASE.format("other").__eq__)].rename(columns=names)


def to_csv(frame: pd.DataFrame) -> str:
    """Return CSV without samples or credentials. Text that a spreadsheet would run is escaped."""

    @cache
    def safe(words: str) -> str:
        words = masking.text(words)
        return f"'{words}" if words.startswith(tuple("=+-@\t\r")) else words

    def inert(cell: Any) -> Any:
        return safe(cell) if isinstance(cell, str) else cell

    flat = frame.drop(columns="samples").astype(object).map(inert).rename(columns=inert)
    return str(flat.to_csv(index=False, lineterminator="\n"))
