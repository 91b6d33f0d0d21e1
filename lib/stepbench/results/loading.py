"""`load`: find result files of every kind, and join them into one table."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from stepbench import places
from stepbench.errors import InputError, choose, whole_number
from stepbench.results import comparison, frame, history, namesakes, record, series
from stepbench.results.comparisons import Comparisons
from stepbench.results.foreign import classic, published, timm
from stepbench.results.history import LATER_FAILURE

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
Rows = list[dict[str, Any]]
MAX_BATCH = 2**20
KINDS = ("cases", "comparisons", "series")


def _walk(root: Path) -> Iterator[Path]:
    for folder, below, files in os.walk(root):
        below[:] = [name for name in below if name[0] != "." and name != "site-packages"]
        holds_records = Path(folder).resolve().name == "results"
        for name in files:
            is_record = holds_records and name.endswith(".json") and name != classic.CONFIG
            is_derived = name == "cases.csv" and "run.json" in files
            if name[0] != "." and (is_record or (name.lower().endswith(".csv") and not is_derived)):
                yield Path(folder, name)
        if Path(folder, "results").is_symlink():  # which os.walk does not enter
            yield from Path(folder).glob("results/[!.]*.json")


def _files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InputError(f"{path} does not exist; give a run's folder, such as reports/local-quick")
    # A pipe or a device has no end. A link that leads nowhere is reported as damaged.
    found = sorted(file for file in _walk(path) if file.is_file() or not file.exists())
    if not found and (path / "comparisons").is_dir():
        raise InputError(
            f'{path} holds comparisons and no cases; sb.load(..., kind="comparisons") reads them'
        )
    if not found:
        raise InputError(
            f"{path} holds no results/*.json and no CSV file; measure with `stepbench run --out`"
        )
    return found


def _read_each(
    files: Iterable[Path], read: Callable[[Path], Rows]
) -> tuple[dict[Path, Rows], list[str]]:
    """Return the rows of each sound file, and what is wrong with each of the others."""
    found, damaged = {}, []
    for file in dict.fromkeys(files):
        try:
            found[file] = read(file)
        except record.Damaged as error:
            damaged.append(str(error))
    if damaged and not any(found.values()):
        raise InputError("no record could be read: " + "; ".join(damaged[:5]))
    return found, damaged


def _cases(file: Path) -> Rows:
    """Return our record, or the rows of another tool's file, or none if it is no result file."""
    if file.suffix.lower() in (".xlsx", ".xls", ".ods"):
        return []
    if file.suffix.lower() == ".csv":
        return classic.read(file) or timm.read(file) or published.read(file) or []
    case = record.read(file)
    if file.with_suffix(record.FAILED).exists():
        case["notes"] = [*(case.get("notes") or ()), LATER_FAILURE]
    return [dict(case)]


def _rows(records: Mapping[Path, record.Record], wanted: Iterable[Path]) -> Rows:
    """Return the rows of these files. Namesakes are told apart among all `records` of a folder."""
    folders = defaultdict(list)
    for file in records:
        folders[history.current_of(file).parent].append(file)
    renamed: dict[Path, record.Record] = {}
    for files in folders.values():
        renamed |= zip(files, namesakes.told_apart([records[f] for f in files]), strict=True)
    return [frame.row(renamed[f], f) | history.location(f) for f in wanted if f in renamed]


def _content(row: Mapping[str, Any]) -> tuple[object, ...]:
    """What the copies of a case share, whatever their last digits."""
    times = np.array(row.get("samples", row.get("mean_s", 0)), float).clip(-1e30, 1e30)
    return *map(row.get, ("model", "mode", "precision")), times.astype(np.float32).tobytes()


def _originals(files: Mapping[Path, Rows]) -> set[Path]:
    """Of several copies, the one of which most is known, and then the plainest name."""

    def rank(file: Path) -> tuple[int, ...]:
        row = files[file][0]
        return "batch" not in row, "system" not in row, bool(row.get("cautions")), len(row["run"])

    chosen: dict[object, Path] = {}
    for file in sorted(files, key=rank):
        chosen.setdefault(frozenset(map(_content, files[file])), file)
    return set(chosen.values())


def _absolute(path: Paths) -> list[Path]:
    several = isinstance(path, Iterable) and not isinstance(path, str | bytes)
    paths: list[Any] = list(path) if several else [path]  # type: ignore[arg-type]
    return [Path(os.path.abspath(places.expanded(each))) for each in paths]


def quietly(path: Paths, batch: int | None = None, earlier: bool = False) -> pd.DataFrame:
    """Return the cases as `load` does, but warn of nothing. `notes` has what it would say."""
    if batch is not None:
        whole_number("batch", batch, MAX_BATCH)
    roots = _absolute(path)
    older = [file for root in roots if earlier for file in history.files(root, "results", True)]
    found, damaged = _read_each(chain(*map(_files, roots), older), _cases)
    skipped = [str(file) for file, rows in found.items() if not rows]
    if skipped and not any(found.values()):
        raise InputError(
            f"{skipped[0]} is no result file: the formats are stepbench's, "
            "and the CSV files of pytorch-gpu-benchmark and timm under their own names"
        )
    others = {file: rows for file, rows in found.items() if rows and file.suffix.lower() == ".csv"}
    ours = {file: rows[0] for file, rows in found.items() if rows and file not in others}
    rows = _rows(ours, dict.fromkeys(older) if earlier else ours)
    originals = set() if earlier else _originals(others)
    top = Path(os.path.commonpath([r if r.is_dir() else r.parent for r in roots] or [Path()]))
    for file in (file for file in others if file in originals):
        folder = file.parent.relative_to(top.parent).as_posix()
        for row in others[file]:
            known = {"batch": batch} | row | {"run": folder + row["run"], "file": file.name}
            rows.append(frame.foreign_row(known))
    table = frame.table(rows)
    copies = [str(file) for file in others if file not in originals]
    table.attrs = {"damaged": damaged, "skipped": skipped, "copies": copies}
    return table


def notes(table: pd.DataFrame) -> list[str]:
    found = [f"{message} (left out)" for message in table.attrs["damaged"]]
    if skipped := table.attrs["skipped"]:
        more = f" and {len(skipped) - 3} more" if len(skipped) > 3 else ""
        found.append(f"skipped, as no result file: {', '.join(skipped[:3])}{more}")
    return found


def _candidates(stored: record.Record) -> Rows:
    """Return a row for each candidate of a stored comparison, or one if it failed as a whole."""
    rows = Comparisons(stored).to_frame().to_dict("records")
    return rows or [{"status": stored["status"]}]


def _steps(stored: record.Record) -> Rows:
    """Return a row for each step of a stored series, or one if it failed."""
    rows = series.steps(stored).to_dict("records") if stored["status"] == "ok" else [{}]
    return [row | {"status": stored["status"], "step": n} for n, row in enumerate(rows, 1)]


def _kept(file: Path) -> Rows:
    """Return the rows of a comparison or a series, with where and when it was measured."""
    stored, current = record.read_kept(file), history.current_of(file)
    where = {key: stored.get(key) for key in ("reason", "measured_at")}
    where |= {"torch": stored["environment"].get("versions", {}).get("torch")}
    where |= {"name": re.sub(r"(-[0-9a-f]{8})+$", "", current.stem), **history.location(file)}
    if current.parent.name == "series":
        rows = _steps(stored)
    else:
        rows, where["threshold"] = _candidates(stored), stored.get("threshold")
    for row in rows:
        for name in where.keys() & row.keys():
            row[f"param_{name}"] = row.pop(name)
        if file.with_suffix(record.FAILED).exists():
            row["cautions"] = "; ".join(filter(None, (row.get("cautions"), LATER_FAILURE)))
    return [row | where for row in rows]


def _all_kept(paths: list[Path], kind: str, earlier: bool) -> pd.DataFrame:
    for path in paths:
        if not history.files(path, kind, False):
            raise InputError(f"{path} holds no {kind}/*.json; store one with `out=`")
    files = (file for path in paths for file in history.files(path, kind, earlier))
    found, damaged = _read_each(files, _kept)
    rows = list(chain(*found.values()))
    table = pd.DataFrame(rows) if kind == "series" else comparison.table(rows)
    table.attrs = {"damaged": damaged, "skipped": [], "copies": []}
    return table


def load(
    path: Paths, *, batch: int | None = None, kind: str | None = None, earlier: bool = False
) -> pd.DataFrame:
    """Read stored results, ours or another tool's, as one DataFrame.

        sb.load("reports/local-quick")                      # one row a case
        sb.load("reports/local-quick", kind="comparisons")  # one row a candidate
        sb.load("reports/local-quick", earlier=True)        # what those cases have replaced

    A damaged file, and one that is no result file, is named in a warning and in the table's
    `.attrs`. The other files still load.

    Args:
        path: A file, a folder, or a list of these.
        batch: The batch on each device, for other tools' files that do not give it.
        kind: `"cases"`, `"comparisons"` or `"series"`. The default is cases, unless `path` holds
            only comparisons.
        earlier: Read the results that newer ones have replaced, in place of the current ones.
    """
    paths = _absolute(path)
    if kind is None:
        only = all(not any(_walk(p)) and history.files(p, "comparisons", False) for p in paths)
        kind = "comparisons" if paths and only else "cases"
    cases = choose("kind", kind, KINDS) == "cases"
    table = quietly(paths, batch, earlier) if cases else _all_kept(paths, kind, earlier)
    for note in notes(table):
        warnings.warn(note, stacklevel=2)
    return table
