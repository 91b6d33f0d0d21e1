"""`compare`: is the candidate faster than the baseline, and does it compute the same thing?"""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

from stepbench import keeping
from stepbench.errors import InputError, choose
from stepbench.results import record
from stepbench.results.comparison import Comparison, Comparisons
from stepbench.sweeping import progress_bar
from stepbench.timing import rounds
from stepbench.timing.measurement import Build, limits, resolve
from stepbench.timing.packing import pack
from stepbench.timing.worker import start_server

SECONDS = 10.0
THRESHOLD = 0.02
MOST_CANDIDATES = 32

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
    if not 1 <= len(others) <= MOST_CANDIDATES:
        raise InputError(f"give 1 to {MOST_CANDIDATES} candidates, not {len(others)}")
    if baseline_name in others:
        raise InputError(f"a candidate is named {baseline_name!r}, like the baseline; rename it")
    return {baseline_name: baseline, **others}


def obtain(
    sides: Mapping[str, Build],
    seconds: float,
    timeout: float | None,
    path: Path | None,
    *,
    fresh: bool = False,
    check: bool | Collection[str] = True,
    tolerance: float | None = None,
    progress: bool | str = True,
) -> keeping.Kept:
    """The record of a comparison: the one at `path` if it is current, or else a new one."""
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

    def produce(named_files: list[str]) -> dict[str, Any]:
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
                named_files=named_files,
                advance=advance,
            )
        for name, side in measured["sides"].items():
            side["params"] = {key: record.plain(value) for key, value in params[name].items()}
        return measured | {"unchecked": unchecked}

    return keeping.obtain(path, [dict(sides), unchecked, tolerance], seconds, fresh, produce)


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
    """Compare two workloads in balanced rounds of fresh processes, after checking their results.

    `seconds` is the budget for sampling; building the sides for each round comes on top. A change
    within `threshold` counts as the same. `tolerance` replaces the relative error that the check
    allows, and `check` may name the candidates to check. Several candidates, as a dict or a list,
    give a dict of comparisons. With `out`, the comparison is stored under `name`, and reused while
    nothing about it changes.
    """
    _share("threshold", threshold)
    sides = name_sides(baseline, candidate, str(baseline_name))
    path = None if out is None else keeping.path_for(Path(out), "comparisons", name)
    kept = obtain(
        sides,
        seconds,
        timeout,
        path,
        fresh=fresh,
        check=check,
        tolerance=tolerance,
        progress=progress,
    )
    if kept.error:
        raise kept.error
    results = Comparisons(kept.record | {"reused": kept.reused}, threshold)
    return results["candidate"] if callable(candidate) else results
