"""`sweep`: many cases, each measured in a fresh process and stored as it ends."""

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from stepbench import masking, places, text
from stepbench.errors import InputError
from stepbench.experiments import storage
from stepbench.experiments.ceilings import Ceilings
from stepbench.experiments.fingerprint import Fingerprint, Outline, is_named, stamp
from stepbench.experiments.measuring import SECONDS, Build, limits, resolve, run_packed, workers_of
from stepbench.experiments.reruns import Reruns, checked_count
from stepbench.processes import machine, parallel
from stepbench.processes.packing import pack
from stepbench.processes.worker import start_server
from stepbench.progress import note, progress_bar
from stepbench.results import frame, namesakes, record
from stepbench.schema import CaseFields

MAX_CASES = 100_000
# A smaller or briefer sweep has no reruns unless it asks for them.
MIN_CASES_TO_RERUN, MIN_SECONDS_TO_RERUN = 6, 0.25

Grid = Mapping[str, Any] | Iterable[Mapping[str, Any]]


@dataclass(frozen=True, slots=True)
class Case:
    params: dict[str, Any]
    shown: dict[str, Any]  # the parameters as they are stored
    digests: list[str]  # of what each of those stands for, in the order of their names
    file: str
    prints: list[Fingerprint]  # of the parameters' values
    workers: int  # the ranks to start


def _choices(name: str, values: Any) -> list[Any]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        return [values]
    if not (choices := list(itertools.islice(values, MAX_CASES + 1))):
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
        if total > MAX_CASES:
            raise InputError(f"the grid has over {MAX_CASES:,} cases; split it into several sweeps")
        yield from (dict(zip(part, values, strict=True)) for values in itertools.product(*choices))


def name_of(build: Build) -> str:
    inner = getattr(build, "func", build)  # functools.partial
    module = getattr(inner, "__module__", None) or ""
    own = getattr(inner, "__name__", type(inner).__name__)
    if module.startswith("stepbench.scripts."):
        return f"script.{own}"
    if module.startswith("stepbench.workloads."):
        name = module.split(".")[2].replace("user_model", "own")  # Stored cases have that name.
        return name if own == "build" else f"{name}.{own}"
    return f"{module}.{own}".removeprefix("__main__.").removeprefix(".")


def _digest_of(value: Any, shown: Any) -> str:
    """Return a digest of a parameter's whole value, of which `shown` may hide a part."""
    if isinstance(value, os.PathLike):
        value = str(value)
    return Outline(shown if isinstance(shown, int | float) else value).digest[:12]


def _digest_beyond_name(build: Build, cases: list[Case]) -> str:
    """Return a digest of what a workload's name and parameters leave out, or nothing."""
    bound: list[Any] = []
    if isinstance(build, partial):
        hidden = (name for name in build.keywords if any(name not in c.params for c in cases))
        bound = [*build.args, *((name, build.keywords[name]) for name in sorted(hidden))]
        build = build.func
    return "" if is_named(build) and not bound else Outline(build, bound).digest[:12]


def plan(build: Build, grid: Grid, workload: str, label: str = "") -> list[Case]:
    """Return the cases of the grid, with their parameters checked and duplicates removed."""
    cases: dict[str, Case] = {}
    meanings: dict[str, list[str]] = {}  # Different values, such as lambdas, may share a name.
    split = (workers_of(build, given) for given in combinations(grid))
    resolved = [(workers, resolve(build, given)) for workers, given in split]
    texts = (v for _, each in resolved for v in each.values() if isinstance(v, str | os.PathLike))
    labels = record.told_apart(map(str, texts))
    for workers, params in resolved:
        shown, identity = {}, {}
        prints = {name: Fingerprint(value) for name, value in params.items()}
        for name, value in params.items():
            shown[name] = record.plain(value)
            if isinstance(value, str | os.PathLike):
                shown[name], identity[name] = labels[str(value)], str(value)
                continue
            others = meanings.setdefault(repr((name, shown[name])), [])
            if prints[name].digest not in others:
                others.append(prints[name].digest)
            if place := others.index(prints[name].digest):
                shown[name] = f"{shown[name]} #{place + 1}"
            identity[name] = shown[name]
        if workers > 1:
            shown["workers"], identity["workers"] = workers, str(workers)
        shown = masking.fields(shown, "params")
        words = (value for value in shown.values() if not isinstance(value, bool))
        digest = record.digest([workload, identity, label] if label else [workload, identity])
        file = f"{record.slug(workload, *words)}-{digest[:12]}.json"
        digests = [_digest_of(params.get(name), shown[name]) for name in sorted(shown)]
        ordered = [prints[name] for name in sorted(prints)]
        cases[file] = Case(params, shown, digests, file, ordered, workers)
    if not cases:
        raise InputError("the grid has no cases; give at least one")
    return list(cases.values())


def _twin(build: Build, case: Case, against: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the parameters of the case's twin, or None if it would be the case itself."""
    if against and case.workers > 1:
        raise InputError("against is for cases with one worker; leave out it or workers")
    params = resolve(build, case.params | dict(against)) if against else case.params
    same = params is case.params or Fingerprint(params).digest == Fingerprint(case.params).digest
    return None if same else params


def _packed(build: Build, case: Case, twin: dict[str, Any] | None, timeout: float) -> list[bytes]:
    each = [case.params] if twin is None else [case.params, twin]
    return [pack(build, params, timeout, case.workers) for params in each]


def requests(
    build: Build,
    grid: Grid,
    folder: Path | None,
    seconds: float,
    timeout: float | None,
    *,
    name: str | None = None,
    label: str = "",
    inputs: Iterable[str | os.PathLike[str]] = (),
    against: Mapping[str, Any] | None = None,
) -> list[storage.Request]:
    """Check the arguments of `sweep`, and return the request for each of its cases."""
    seconds, limit = limits(seconds, timeout)
    start_server()  # It imports torch while the plan is checked.
    workload = name or name_of(build)
    cases = plan(build, grid, workload, label)
    pack(build, [case.params for case in cases])  # Fail now if it cannot be pickled.
    if against is not None and not isinstance(against, Mapping):
        raise InputError('against maps names to values, such as {"precision": "fp32"}')
    declared = sorted(map(os.path.abspath, _choices("inputs", inputs))) if inputs else []
    if absent := [path for path in declared if not os.path.exists(path)]:
        raise InputError(f"the input {absent[0]} does not exist")
    code = Fingerprint(build, list(map(stamp, declared)))
    ceilings = Ceilings(folder)
    which = "" if name else _digest_beyond_name(build, cases)

    def request(case: Case) -> storage.Request:
        card = machine.describe()["devices"].get(str(case.params.get("device")), {})
        twin = _twin(build, case, against or {})

        def produce() -> CaseFields:
            own, *other = _packed(build, case, twin, limit)
            found = run_packed(own, case.params, case.workers, seconds, limit, ceilings, *other)
            if twin:
                found["twin"] = {name: record.plain(twin[name]) for name in against or ()}
            return found

        fields = {"workload": workload, "params": case.shown, "identity": [which, *case.digests]}
        return storage.Request(
            folder and folder / "results" / case.file,
            produce,
            [code, *case.prints, *([Fingerprint(twin)] if twin else [])],
            seconds,
            fields=fields | {"device_name": card.get("name")},
        )

    return list(map(request, cases))


def sweep(
    build: Build,
    grid: Grid,
    out: str | os.PathLike[str] | None = None,
    seconds: float = SECONDS,
    timeout: float | None = None,
    *,
    name: str | None = None,
    label: str = "",
    fresh: bool = False,
    inputs: Iterable[str | os.PathLike[str]] = (),
    progress: bool | str = True,
    reruns: int | None = None,
    against: Mapping[str, Any] | None = None,
) -> pd.DataFrame:
    """Measure `build(**combination)` for each combination in `grid`, each in a fresh process.

        sb.sweep(build, {"size": [64, 256], "batch": [1, 32]}, out="reports/local-mine")

    Args:
        build: The workload: a function that does the set-up and returns the step to time.
        grid: A dict from each parameter's name to its values, or a list of such dicts.
        out: A folder to store each case in as it ends. An interrupted sweep goes on from there.
            Otherwise a stored case is reused only if the workload reads no file or variable.
            A stored case of other code or another machine is kept; see `load`'s `earlier`.
        seconds: The time budget for sampling each case.
        timeout: The seconds allowed for each case. The default is 600 plus four times `seconds`.
        name: The workload's name in the table and in `out`. The default is the function's name.
        label: Text that keeps these cases' files apart from others of that name in `out`.
        fresh: Measure again even if a stored case could be reused.
        inputs: Files or folders that the workload depends on. If one changes, nothing is reused.
        progress: Whether to show a progress bar, or a title for it.
        reruns: How many cases to measure again in new processes, so that the intervals include
            the variation between them. The default is 4 to 6, or 0 in a sweep of under 6 cases.
        against: Parameters, such as `{"precision": "fp32"}`, that give each case a twin. The two
            take turns in one process, and `paired_speedup` is the case's speed-up over the twin.

    Returns:
        A DataFrame with one row for each case; docs/results.md lists the columns. A case that
        failed has its `status` and a `reason`.
    """
    workload = name or name_of(build)
    folder = None if out is None else places.expanded(out).absolute()
    launched = parallel.torchrun()
    options: dict[str, Any] = {"name": name, "label": label, "inputs": inputs, "against": against}
    asked = requests(build, grid, folder, seconds, timeout, **options)
    if launched and any(each.params.get("workers", 1) != 1 for each in asked):
        fresh = True  # Only rank 0 stores, and the others could not know what it holds.
        if launched[0]:
            folder, progress = None, False
            asked = [each._replace(path=None) for each in asked]
    small = len(asked) < MIN_CASES_TO_RERUN or seconds < MIN_SECONDS_TO_RERUN
    again = Reruns(0 if launched or (small and reruns is None) else checked_count(reruns))

    results = []
    with storage.opened(folder):
        journal = storage.Journal(folder, asked, label, fresh)
        if journal.change and progress:
            note(f"{workload}: starting again after an interruption, as {journal.change}")
        if journal.files and progress:
            note(f"{workload}: going on after an interruption; fresh=True (--fresh) starts again")
        with progress_bar(progress, workload, asked) as bar:
            for request in bar:
                bar.set_postfix_str(" ".join(map(str, list(request.params.values())[:3]))[:40])
                kept = storage.obtain(request._replace(fresh=fresh, resumed=journal.files))
                results.append(kept)
                journal.add(kept)
                again.add(kept.record, kept.path, request.produce)
        again.take(bool(progress))
        journal.finish()
    tracebacks = (kept.traceback for kept in results)
    reused, replaced = sum(kept.reused for kept in results), sum(kept.replaced for kept in results)
    title = progress if isinstance(progress, str) else workload
    if progress and (first := next(filter(None, tracebacks), "")):  # The rows hold every reason.
        note(f"{title}: {first}")
    if reused and progress:
        note(f"{title}: reusing {text.count(reused, 'stored case')}")
    if replaced and progress is True:
        moved = f"{text.count(replaced, 'stored case')} had other code or settings"
        note(f"{title}: {moved}; sb.load(out, earlier=True) still reads what was measured then")
    stems = {each.path.stem for each in asked if each.path}
    if progress is True and any(kept.path and kept.path.stem not in stems for kept in results):
        note(f"{title}: other cases there have the same names, so sb.load adds a digest to each")
    records = namesakes.told_apart([kept.record for kept in results])
    rows = zip(records, results, strict=True)
    return frame.table(frame.row(case, kept.path) | {"reused": kept.reused} for case, kept in rows)
