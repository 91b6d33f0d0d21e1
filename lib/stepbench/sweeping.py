"""`sweep`: many cases, each measured in a fresh process and stored as it ends."""

import itertools
import math
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pandas as pd
from tqdm import tqdm

from stepbench import __version__, text
from stepbench.errors import InputError, MeasurementError
from stepbench.results import frame, record, reuse, store
from stepbench.timing import host, machine, parallel
from stepbench.timing.fingerprint import Fingerprint, own_code
from stepbench.timing.measurement import SECONDS, Build, limits, resolve, run_case, workers_of
from stepbench.timing.packing import pack
from stepbench.timing.worker import start_server

MOST_CASES = 100_000
BAR = "{desc}: {n_fmt}/{total_fmt} |{bar:12}| {elapsed} spent, {remaining} left{postfix}"

Grid = Mapping[str, Any] | Iterable[Mapping[str, Any]]


@dataclass(frozen=True, slots=True)
class Case:
    params: dict[str, Any]
    shown: dict[str, Any]  # the parameters as they are stored
    file: str
    values: str  # a digest of the parameters' values
    named_files: tuple[str, ...]
    workers: int  # the ranks to start


def _choices(name: str, values: Any) -> list[Any]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        return [values]
    if not (choices := list(itertools.islice(values, MOST_CASES + 1))):
        raise InputError(f"the grid has no values for {name!r}; give at least one")
    return choices


def combinations(grid: Grid) -> Iterator[dict[str, Any]]:
    """Every combination in a grid, or in each of a list of grids."""
    total = 0
    for part in (
        [grid] if isinstance(grid, str | Mapping) or not isinstance(grid, Iterable) else grid
    ):
        if not isinstance(part, Mapping) or not all(isinstance(name, str) for name in part):
            raise InputError('a grid maps names to values, such as {"batch": [1, 8]}')
        choices = [_choices(name, values) for name, values in part.items()]
        total += math.prod(map(len, choices))
        if total > MOST_CASES:
            raise InputError(
                f"the grid has over {MOST_CASES:,} cases; split it into several sweeps"
            )
        yield from (dict(zip(part, values, strict=True)) for values in itertools.product(*choices))


def name_of(build: Build) -> str:
    inner = getattr(build, "func", build)  # functools.partial
    module = getattr(inner, "__module__", None) or ""
    own = getattr(inner, "__name__", type(inner).__name__)
    if module.startswith("stepbench.workloads."):
        return module.split(".")[2] + ("" if own == "build" else f".{own}")
    return f"{module}.{own}".removeprefix("__main__.").removeprefix(".")


def plan(build: Build, grid: Grid, workload: str) -> list[Case]:
    """Every case of the grid, checked, and each of them once."""
    cases: dict[str, Case] = {}
    namesakes: dict[str, list[str]] = {}  # Two lambdas, say, have one name and must stay apart.
    for given in combinations(grid):
        workers, given = workers_of(build, given)
        params, shown, identity = resolve(build, given), {}, {}
        prints = {name: Fingerprint(value) for name, value in params.items()}
        for name, value in params.items():
            shown[name] = record.plain(value)
            if isinstance(value, str | os.PathLike):
                identity[name] = str(value)
                continue
            others = namesakes.setdefault(repr((name, shown[name])), [])
            if prints[name].digest not in others:
                others.append(prints[name].digest)
            if place := others.index(prints[name].digest):
                shown[name] = f"{shown[name]} #{place + 1}"
            identity[name] = shown[name]
        if workers > 1:
            shown["workers"], identity["workers"] = workers, str(workers)
        words = (value for value in shown.values() if not isinstance(value, bool))
        file = f"{record.slug(workload, *words)}-{record.digest([workload, identity])[:12]}.json"
        values = record.digest({name: each.digest for name, each in prints.items()})
        named = tuple(path for each in prints.values() for path in each.files)
        cases[file] = Case(params, shown, file, values, named, workers)
    if not cases:
        raise InputError("the grid has no cases; give at least one")
    return list(cases.values())


def stored(path: Path, reader: Any = record.read) -> record.Record | None:
    """The record at `path`. A damaged one is named and set aside, to be measured again."""
    if not path.exists():
        return None
    try:
        return reader(path)  # type: ignore[no-any-return]
    except record.TooNew:
        raise
    except record.Damaged as error:
        print(f"{error}; measuring it again.", file=sys.stderr)
        with suppress(OSError):
            path.replace(path.with_suffix(".damaged"))
        return None


def progress_bar(progress: bool | str, title: str, items: list[Any] | None = None) -> Any:
    """On stderr. `progress` may be a title of its own."""
    title = progress if isinstance(progress, str) else title
    return tqdm(items, title, disable=not progress, bar_format=BAR, smoothing=0, miniters=1)


def provenance() -> dict[str, Any]:
    """The fields that say where and when something was measured."""
    software = {"stepbench": __version__, "revision": host.revision()}
    return {"environment": machine.describe() | software}


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def sweep(
    build: Build,
    grid: Grid,
    out: str | os.PathLike[str] | None = None,
    seconds: float = SECONDS,
    timeout: float | None = None,
    *,
    name: str | None = None,
    fresh: bool = False,
    inputs: Iterable[str | os.PathLike[str]] = (),
    progress: bool | str = True,
) -> pd.DataFrame:
    """Measure `build(**combination)` for each combination in `grid`; one row for each.

    With `out`, each case is stored as it ends, and one that is stored and still current is reused
    unless `fresh` is set. `inputs` names files that the workload reads unseen, from C code or
    another process. `seconds` and `timeout` apply to each case; one that fails becomes a row.
    """
    seconds, timeout = limits(seconds, timeout)
    start_server()  # It imports torch while the plan is checked.
    workload = name or name_of(build)
    cases = plan(build, grid, workload)
    pack(build, [case.params for case in cases])  # Fail now if it cannot travel.
    code = Fingerprint(build)
    declared = {os.path.abspath(path) for path in _choices("inputs", inputs)} if inputs else set()
    if absent := [path for path in declared if not os.path.exists(path)]:
        raise InputError(f"the input {absent[0]} does not exist")
    if (launched := parallel.torchrun()) and any(case.workers > 1 for case in cases):
        fresh = True  # Only rank 0 stores, and the others could not know what it holds.
        out, progress = (None, False) if launched[0] else (out, progress)
    folder = None if out is None else Path(out).expanduser().absolute()
    if folder:
        store.refuse_committed(folder)

    with store.locked(folder) if folder else nullcontext():
        common = [code.digest, sorted(declared), own_code(), machine.describe()]
        keys = {case.file: record.digest([common, case.values]) for case in cases}
        rows: dict[str, dict[str, Any]] = {}
        outdated = 0
        if folder:
            for partial in folder.glob("results/.*.partial"):
                partial.unlink()
            for case in cases:
                path = folder / "results" / case.file
                old = stored(path)
                if old and not fresh and reuse.is_current(old, keys[case.file], seconds):
                    rows[case.file] = frame.row(old, path) | {"reused": True}
                elif old and old.get("key") != keys[case.file]:
                    outdated += 1

        title = progress if isinstance(progress, str) else workload
        if rows and progress:
            print(f"{title}: reusing {text.count(len(rows), 'stored case')}", file=sys.stderr)
        if outdated and progress is True:
            changed = f"replacing {text.count(outdated, 'stored case')} of other code or settings"
            print(f"{title}: {changed}; another name or folder would keep both", file=sys.stderr)
        waiting = [case for case in cases if case.file not in rows]
        ceilings, where = machine.Ceilings(), provenance()
        with progress_bar(progress if waiting else False, workload, waiting) as bar:
            for case in bar:
                bar.set_postfix_str(" ".join(map(str, list(case.shown.values())[:3]))[:40])
                named = {*case.named_files, *code.files, *declared}
                outcome = _attempt(build, case, seconds, timeout, ceilings, named)
                new = {"workload": workload, "params": case.shown, **outcome, **where}
                new |= {"measured_at": timestamp(), "seconds": seconds, "key": keys[case.file]}
                if target := folder and folder / "results" / case.file:
                    store.write_json(target, new | {"inputs": reuse.remember(new["inputs"])})
                rows[case.file] = frame.row(new, target) | {"reused": False}
    return frame.table(rows[case.file] for case in cases)


def _attempt(
    build: Build,
    case: Case,
    seconds: float,
    timeout: float,
    ceilings: machine.Ceilings,
    named: set[str],
) -> dict[str, Any]:
    try:
        measured = run_case(build, case.params, case.workers, seconds, timeout, ceilings, named)
    except MeasurementError as failure:
        device = machine.describe()["devices"].get(str(case.params.get("device")), {})
        return {
            "status": failure.status,
            "reason": failure.reason,
            "device_name": device.get("name"),
            "inputs": failure.inputs,
        }
    return {"status": "ok", **measured}
