"""A stored result that is not a case of a sweep, kept and reused by the same rules."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from stepbench import sweeping
from stepbench.errors import MeasurementError
from stepbench.results import record, reuse, store
from stepbench.timing import machine
from stepbench.timing.fingerprint import Fingerprint, own_code


class Kept(NamedTuple):
    record: record.Record
    reused: bool
    error: MeasurementError | None


def path_for(folder: Path, kind: str, name: str) -> Path:
    file = f"{record.slug(name)}-{record.digest(str(name))[:8]}.json"
    return folder.expanduser().absolute() / kind / file


def obtain(
    path: Path | None,
    depends_on: Any,
    seconds: float,
    fresh: bool,
    produce: Callable[[list[str]], dict[str, Any]],
) -> Kept:
    """The record at `path` if it is current; otherwise what `produce(named_files)` measures."""
    key, named_files = None, []
    if path:
        store.refuse_committed(path.parents[1])
        code = Fingerprint(depends_on)
        key, named_files = (
            record.digest([code.digest, own_code(), machine.describe()]),
            sorted(code.files),
        )
    with store.locked(path.parents[1]) if path else nullcontext():
        old = path and sweeping.stored(path, record.read_kept)
        if old and not fresh and reuse.is_current(old, str(key), seconds):
            failed = old["status"] != "ok"
            return Kept(
                old, True, MeasurementError(old["status"], old["reason"]) if failed else None
            )
        error = None
        try:
            new = {"status": "ok", **produce(named_files)}
        except MeasurementError as failure:
            error = failure
            new = {"status": error.status, "reason": error.reason, "inputs": error.inputs}
        stamps = new.pop("inputs")
        new |= sweeping.provenance() | {"measured_at": sweeping.timestamp(), "seconds": seconds}
        if path:
            store.write_json(
                path,
                new
                | {"key": key, "inputs": reuse.remember(stamps), "checksum": record.checksum(new)},
            )
    return Kept(new, False, error)
