"""The request for a comparison: its sides, how it is measured, and where it is stored."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from stepbench.errors import InputError, whole_number
from stepbench.experiments import live_sides, rounds, storage
from stepbench.experiments.fingerprint import Fingerprint
from stepbench.experiments.measuring import Build, limits, resolve
from stepbench.jobs import remote
from stepbench.processes import sharing
from stepbench.processes.packing import pack
from stepbench.processes.worker import Worker, start_server
from stepbench.results import record
from stepbench.results.comparison import THRESHOLD
from stepbench.schema import ComparisonFields

SECONDS = 10.0
MAX_CANDIDATES = 32

Candidates = Mapping[str, Build] | Sequence[Build]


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


def _note_packages(
    payloads: Mapping[str, bytes], measured: ComparisonFields, timeout: float
) -> None:
    """If a side has an interpreter of its own, note the versions that the sides do not share."""
    if not any(
        start.python for each in payloads.values() if (start := getattr(each, "start", None))
    ):
        return
    versions = {}
    for name, payload in payloads.items():
        with Worker(payload) as worker:
            versions[name] = worker.call(remote.probe.packages, timeout=timeout).items()
    shared = set.intersection(*map(set, versions.values()))
    for name, own in versions.items():
        measured["sides"][name]["packages"] = dict(sorted(own - shared))


def request(
    sides: Mapping[str, Build],
    seconds: float,
    timeout: float | None,
    path: Path | None,
    *,
    check: live_sides.ResultCheck,
    steps: int | None = None,
    threshold: float = THRESHOLD,
    keep_others: bool = False,
    fresh: bool = False,
    progress: bool | str = True,
    until: rounds.Until | None = None,
) -> storage.Request:
    """Return the request for a comparison of the first side with the others, to store at `path`.

    With `keep_others`, the file's name includes a digest of the sides, so that a comparison of
    other workloads under the same name is not replaced.
    """
    if steps is not None:
        steps = max(rounds.MIN_STEPS, whole_number("steps", steps, rounds.MAX_STEPS))
    seconds, limit = limits(seconds, timeout)
    start_server()
    params = {name: resolve(build, {}) for name, build in sides.items()}
    payloads: dict[str, bytes] = {}
    for name, build in sides.items():
        with live_sides.blaming(name):
            payloads[name] = pack(build, params[name], limit)

    def produce() -> ComparisonFields:
        measured = rounds.run(
            payloads, check, seconds, limit, steps, progress, sharing.lease, until
        )
        for name, side in measured["sides"].items():
            side["params"] = {key: record.plain(value) for key, value in params[name].items()}
        _note_packages(payloads, measured, limit)
        return measured

    prints = [Fingerprint(dict(sides), check.unchecked, check.tolerance, steps)] if path else []
    if path and keep_others:
        path = path.with_stem(f"{path.stem}-{prints[0].digest[:8]}")
    return storage.Request(path, produce, prints, seconds, fresh, {"threshold": threshold})
