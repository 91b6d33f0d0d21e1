"""`compare`: is the candidate faster than the baseline, and does it compute the same thing?"""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

from stepbench.errors import InputError, MeasurementError, choose, whole_number
from stepbench.experiments import rounds, storage
from stepbench.experiments.fingerprint import Fingerprint
from stepbench.experiments.measuring import Build, limits, resolve
from stepbench.processes.packing import pack
from stepbench.processes.worker import start_server
from stepbench.progress import note, progress_bar
from stepbench.results import record
from stepbench.results.comparison import Comparison, Comparisons
from stepbench.schema import ComparisonFields

SECONDS = 10.0
THRESHOLD = 0.02
MAX_CANDIDATES = 32

Candidates = Mapping[str, Build] | Sequence[Build]


def _share(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1:
        raise InputError(f"{name} must lie between 0 and 1, such as 0.02 for 2%, not {value!r}")
    return value


def name_sides(
    baseline: Build, candidate: Build | Candidates, baseline_name: str
) -> dict[str, Build]:
    others: dict[str, Any]
    if isinstance(candidate, Mapping):
        others = {str(name): build for name, build in candidate.items()}
    elif isinstance(candidate, list | tuple):
        others = {f"candidate {number}": build for number, build in enumerate(candidate, 1)}
    else:
        others = {"candidate": candidate}
    if not 1 <= len(others) <= MAX_CANDIDATES:
        raise InputError(f"give 1 to {MAX_CANDIDATES} candidates, not {len(others)}")
    if baseline_name in others:
        raise InputError(f"a candidate is named {baseline_name!r}, like the baseline; rename it")
    return {baseline_name: baseline, **others}


def obtain(
    sides: Mapping[str, Build],
    seconds: float,
    timeout: float | None,
    path: Path | None,
    *,
    steps: int | None = None,
    keep_others: bool = False,
    fresh: bool = False,
    check: bool | Collection[str] = True,
    tolerance: float | None = None,
    progress: bool | str = True,
) -> storage.Kept:
    """The record of a comparison: the one at `path` if it is current, or else a new one.

    With `keep_others`, the file's name also follows the sides, so that it replaces no others.
    """
    if steps is not None and whole_number("steps", steps, rounds.MAX_STEPS) < rounds.MIN_STEPS:
        steps = rounds.MIN_STEPS
    steps = steps and int(steps)
    seconds, limit = limits(seconds, timeout)
    if tolerance is not None:
        _share("tolerance", tolerance)
    candidates = list(sides)[1:]
    if isinstance(check, bool):
        check = candidates if check else ()
    checked = [
        choose("candidate", n, candidates) for n in ([check] if isinstance(check, str) else check)
    ]
    unchecked = [name for name in candidates if name not in checked]
    start_server()
    params = {name: resolve(build, {}) for name, build in sides.items()}
    payloads = {name: pack(build, params[name]) for name, build in sides.items()}

    def produce() -> ComparisonFields:
        with progress_bar(progress, "compare") as bar:

            def advance(done: int, total: int) -> None:
                bar.total = total
                bar.update(done - bar.n)

            measured = rounds.run(
                payloads,
                seconds,
                limit,
                unchecked=unchecked,
                tolerance=tolerance,
                steps=steps,
                advance=advance,
            )
        for name, side in measured["sides"].items():
            side["params"] = {key: record.plain(value) for key, value in params[name].items()}
        return measured

    prints = [Fingerprint(dict(sides), unchecked, tolerance, steps)] if path else []
    if path and keep_others:
        path = path.with_stem(f"{path.stem}-{prints[0].digest[:8]}")

    def holds(old: record.Record) -> bool:
        """A setting may have changed the results, and neither the counts nor the time."""
        if old["status"] != "ok" or not checked:
            return True
        try:
            now = rounds.examine(payloads, limit, unchecked, tolerance)
        except MeasurementError:
            return False
        checks = ((old["sides"][name]["check"], now[name]["check"]) for name in checked)
        return all(new["same"] == (was.get("late") or was["same"]) for was, new in checks)

    request = storage.Request(
        path, prints, lambda: list(payloads.values()), seconds, limit, fresh, steps, holds=holds
    )
    with storage.opened(path and path.parents[1]):
        return storage.obtain(request, produce)


@overload
def compare(
    baseline: Build, candidate: Build, seconds: float = ..., **options: Any
) -> Comparison: ...
@overload
def compare(
    baseline: Build, candidate: Candidates, seconds: float = ..., **options: Any
) -> Comparisons: ...
def compare(  # type: ignore[misc]
    baseline: Build,
    candidate: Build | Candidates,
    seconds: float = SECONDS,
    *,
    steps: int | None = None,
    threshold: float = THRESHOLD,
    check: bool | Collection[str] = True,
    tolerance: float | None = None,
    timeout: float | None = None,
    baseline_name: str = "baseline",
    out: str | os.PathLike[str] | None = None,
    name: str = "comparison",
    fresh: bool = False,
    progress: bool = True,
) -> Comparison | Comparisons:
    """Say whether a loop of the candidate's steps is faster, and computes the same thing.

        sb.compare(build, lambda: build(fused=True), steps=500)

    Each side is a workload. Several candidates, as a dict or a list, give a dict of comparisons.
    `seconds` is the budget; small, even steps take up to twice that. `steps` is how far into
    training the verdict must reach: by default about 120 steps, or fewer if they are slow.
    A change within `threshold` counts as the same. `tolerance` replaces the relative error that
    the check allows, and `check` may name the candidates to check. `timeout` bounds each build and
    each stretch of steps. With `out`, the comparison is stored under `name`, and unless `fresh` is
    set it is reused while nothing about it changes.
    """
    _share("threshold", threshold)
    sides = name_sides(baseline, candidate, str(baseline_name))
    path = None if out is None else storage.path_for(Path(out), "comparisons", name)
    kept = obtain(
        sides,
        seconds,
        timeout,
        path,
        steps=steps,
        keep_others=True,
        fresh=fresh,
        check=check,
        tolerance=tolerance,
        progress=progress,
    )
    if kept.replaced:
        note(
            f"Replaced {kept.file}, as the code, its inputs or the machine have changed; "
            "another name would keep both."
        )
    if kept.error:
        raise kept.error
    results = Comparisons(kept.record | {"reused": kept.reused}, threshold)
    return results["candidate"] if callable(candidate) else results
