"""`load`: stored records as one table."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
import pandas as pd

from stepbench.errors import InputError
from stepbench.results import record
from stepbench.timing import stats
from stepbench.timing.measurement import cautions

# A parameter with one of these names fills that column.
IDENTITY = ("workload", "model", "mode", "precision", "batch", "workers", "device")
WHOLE = ("n", "ops")
REAL = (
    *("median_s", "low_s", "high_s", "mean_s", "first_step_s", "throughput", "peak_memory"),
    *("flops", "flops_per_s", "matmul_flops_per_s", "peak_share", "load"),
)
OUTCOME = (
    *("device_name", "status", "reason", *WHOLE, *REAL, "memory_kind", "dtype", "cautions"),
    *("threads", "torch", "measured_at", "run", "file", "samples"),
)
PHASE = "phase_{}_s"


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


def column_for(parameter: str) -> str:
    taken = parameter in (*OUTCOME, "workload", "reused") or parameter.startswith("phase_")
    return f"param_{parameter}" if taken else parameter


def row(case: record.Record, path: Path | None) -> dict[str, Any]:
    copied = ("workload", "device", "device_name", "status", "reason", "measured_at", "load")
    cells = {name: case.get(name) for name in copied}
    cells |= {"workers": 1, "torch": case["environment"].get("versions", {}).get("torch")}
    if path:
        cells |= {"run": path.parent.parent.name, "file": path.name}
    if case["status"] == "ok":
        copied_ok = ("ops", "first_step_s", "peak_memory", "memory_kind", "flops", "dtype")
        cells |= {name: case.get(name) for name in (*copied_ok, "matmul_flops_per_s")}
        samples = case["samples"]
        middle, interval = median(samples), stats.median_interval(samples)
        cells |= {
            "n": len(samples),
            "median_s": middle,
            "low_s": interval[0],
            "high_s": interval[1],
            "mean_s": fmean(samples),
            "samples": np.array(samples, dtype=float),
            "threads": (case.get("flags") or {}).get("threads"),
            "cautions": "; ".join(cautions(case, interval)) or None,
        }
        cells |= {PHASE.format(name): s for name, s in (case.get("phases") or {}).items()}
        if type(batch := case["params"].get("batch")) is int:
            cells["throughput"] = batch / middle
        if cells["flops"]:
            cells["flops_per_s"] = cells["flops"] / middle
            if cells["matmul_flops_per_s"]:
                cells["peak_share"] = cells["flops_per_s"] / cells["matmul_flops_per_s"]
    return cells | {column_for(name): _hashable(value) for name, value in case["params"].items()}


def table(rows: Iterable[dict[str, Any]]) -> pd.DataFrame:
    """Rows as a table that has every standard column, with the parameters in front."""
    frame = pd.DataFrame(list(rows))
    extra = [name for name in frame.columns if name not in (*IDENTITY, *OUTCOME)]
    phases = [name for name in extra if name.startswith("phase_")]
    params = [name for name in extra if name not in (*phases, "reused")]
    order = [*IDENTITY, *params, *OUTCOME, *phases, *({"reused"} & set(extra))]
    kinds = dict.fromkeys(WHOLE, "Int64") | dict.fromkeys(REAL, "float64")
    return frame.reindex(columns=order).astype(kinds)


def phases_of(frame: pd.DataFrame) -> pd.DataFrame:
    """Seconds a step, a column a phase, `other` last."""
    names = {c: c[6:-2] for c in frame.columns if c.startswith("phase_") and frame[c].notna().any()}
    return frame[sorted(names, key=PHASE.format("other").__eq__)].rename(columns=names)


def to_csv(frame: pd.DataFrame) -> str:
    """Without the samples, and with no text that a spreadsheet would run as a formula."""

    def inert(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell

    flat = frame.drop(columns="samples").astype(object).map(inert).rename(columns=inert)
    return str(flat.to_csv(index=False, lineterminator="\n"))


def _files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InputError(f"{path} does not exist; give a run's folder, such as reports/local-quick")
    own = path.glob("*.json") if path.resolve().name == "results" else ()
    found = sorted(f for f in (*own, *path.rglob("results/*.json")) if not f.name.startswith("."))
    if not found and (path / "comparisons").is_dir():
        raise InputError(
            f"{path} holds comparisons and no cases; call `sb.compare` with the same `out` to "
            f"read one"
        )
    if not found:
        raise InputError(
            f"{path} holds no results/*.json; measure with `stepbench run --out` first"
        )
    return found


def load(path: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> pd.DataFrame:
    """One row for each stored case in a run, a folder of runs, one record, or a list of these.

    A damaged record is named in a warning and in `.attrs["damaged"]`; the others still load.
    """
    paths = [path] if isinstance(path, str | os.PathLike) else path
    roots = (Path(os.path.abspath(os.path.expanduser(each))) for each in paths)
    rows, damaged = [], []
    for file in dict.fromkeys(file for root in roots for file in _files(root)):
        try:
            rows.append(row(record.read(file), file))
        except record.Damaged as error:
            damaged.append(str(error))
    if damaged and not rows:
        raise InputError("no record could be read: " + "; ".join(damaged[:5]))
    for message in damaged:
        warnings.warn(f"{message} (left out)", stacklevel=2)
    frame = table(rows)
    frame.attrs["damaged"] = damaged
    return frame
