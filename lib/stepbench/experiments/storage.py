"""Storing a result of any kind, and reusing it while nothing can have changed."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from stepbench import __version__, host, places, progress
from stepbench.errors import MeasurementError, StepbenchError
from stepbench.experiments.fingerprint import Fingerprint, package_digest, stamps
from stepbench.experiments.surroundings import Surroundings
from stepbench.processes import machine, module_values, patches, sharing
from stepbench.results import history, record, store


class Request(NamedTuple):
    """A request for one result. Without a `path`, the result is neither stored nor reused."""

    path: Path | None
    produce: Callable[[], Mapping[str, Any]]  # measures it, and returns its fields
    prints: Sequence[Fingerprint]  # of its inputs, apart from stepbench and the machine
    seconds: float = 0
    fresh: bool = False
    fields: dict[str, Any] | None = None  # what its record holds even after a failure
    since: str | None = None  # when the report began that asks for it, if that has not finished
    resumed: Collection[str] = ()  # the files that its sweep stored before it was interrupted

    @property
    def params(self) -> dict[str, Any]:
        """A case's parameters as they are stored. Other results have none."""
        return dict((self.fields or {}).get("params", {}))


class Kept(NamedTuple):
    """A result that `obtain` measured or reused."""

    record: record.Record
    reused: bool
    error: MeasurementError | None
    path: Path | None = None  # where it is stored, if it is
    replaced: bool = False  # whether a good result of other inputs has become an earlier one

    @property
    def file(self) -> str | None:
        return self.path.name if self.path else None

    @property
    def traceback(self) -> str:
        """The error that a workload raised just now, with its source lines; otherwise empty."""
        lines = getattr(self.error, "__notes__", [])
        if lines and self.record["status"] == "error":
            return "\n".join([str(self.error), *lines])
        return ""


def path_for(folder: Path, kind: str, name: str) -> Path:
    file = f"{record.slug(name)}-{record.digest(str(name))[:8]}.json"
    return places.expanded(folder).absolute() / kind / file


def provenance() -> dict[str, Any]:
    """The fields that say where something was measured."""
    software = {"stepbench": __version__, "revision": host.revision()}
    return {"environment": machine.describe() | software}


@contextmanager
def opened(folder: Path | None, timed: bool = True) -> Iterator[None]:
    """Lock a run's folder while something is timed, and remove half-written files."""
    if folder is not None:
        store.refuse_committed(folder)
    if folder is None or not timed:
        yield
        return
    with store.locked(folder):
        for kind in record.KINDS:
            for partial in folder.glob(f"{kind}/**/.*.partial"):
                partial.unlink()
        yield


def _stored(path: Path) -> record.Record | None:
    """Read the record at `path`. A damaged one is reported and renamed, and gives None."""
    if not path.exists():
        return None
    try:
        return record.read_any(path)
    except record.TooNew:
        raise
    except record.Damaged as error:
        progress.note(f"{error}; measuring it again.")
        with suppress(OSError):
            path.replace(path.with_suffix(".damaged"))
        return None


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def is_since(stored: record.Record, moment: str | None) -> bool:
    """Whether a record was measured at or after a moment that `now` gave."""
    return moment is not None and stored.get("measured_at", "") >= moment


def _patched() -> Fingerprint:
    return Fingerprint(sorted(patches.found(module_values.LENDERS).items()))


def key_of(prints: Sequence[Fingerprint]) -> str:
    """Return a digest of these inputs, stepbench's code, the patches of torch and the machine."""
    digests = [each.digest for each in (*prints, _patched())]
    return record.digest([digests, stamps(prints), package_digest(), machine.describe()])


def _measure(request: Request) -> Kept:
    error, began = None, time.monotonic()
    try:
        outcome = {"status": "ok", **sharing.blameless(request.produce)}
    except MeasurementError as failure:
        error = failure
        outcome = {"status": error.status, "reason": error.reason, "transient": error.transient}
    when = {"measured_at": now()}
    new = {**(request.fields or {}), **outcome, **provenance(), **when}
    took = {"seconds": request.seconds, "took_s": round(time.monotonic() - began, 1)}
    return Kept(new | took, False, error)


def _mentions(prints: Iterable[Fingerprint]) -> set[str]:
    return {text for each in prints for text in each.mentions}


def _reads_unseen(request: Request) -> bool:
    """Whether its result may depend on something that is not in its key."""
    return any(each.unknown for each in (*request.prints, _patched()))


def _still_valid(old: record.Record, file: str, request: Request) -> bool:
    """Whether a record that has this request's key may stand in for a new measurement."""
    if (old.get("seconds") or 0) < request.seconds or old["status"] == "error":
        return False  # An error's cause may have been mended.
    if is_since(old, request.since):
        return True
    # Another job may have had the memory or the cores.
    if request.fresh or old["status"] in ("oom", "timeout") or old.get("transient"):
        return False
    return file in request.resumed or not _reads_unseen(request)


def _own_place(path: Path, request: Request) -> Path:
    """Return `path`, unless a namesake of this case was there first. Then add a digest to it."""
    if not (identity := (request.fields or {}).get("identity")):
        return path
    own = path.with_stem(f"{path.stem}-{record.digest(identity)[:8]}")
    if own.exists() or (_stored(path) or {}).get("identity", identity) != identity:
        return own
    return path


def obtain(request: Request) -> Kept:
    """Return the stored record if it is still valid. Otherwise measure and store it.

    Call this inside `opened`. A failed or disturbed try is stored beside a good record. A good
    record is kept as an earlier one, unless the new one is surely of the same code and machine.
    """
    if request.path is None:
        return _measure(request)
    path = _own_place(request.path, request)
    # The key comes first, so that an edit during the measurement shows next time.
    key, beside = key_of(request.prints), path.with_suffix(record.FAILED)
    olds = {place: old for place in (beside, path) if (old := _stored(place))}
    for place, old in olds.items():
        if old.get("key") == key and _still_valid(old, place.name, request):
            if old["status"] != "ok":
                return Kept(old, True, MeasurementError(old["status"], old["reason"]), place)
            if place == path:
                beside.unlink(missing_ok=True)
            return Kept(old, True, None, place)

    if request.since and _reads_unseen(request):
        Surroundings(path.parents[1]).watch(_mentions(request.prints))
    kept = _measure(request)
    kept.record["key"] = key
    ran = path in olds and olds[path]["status"] == "ok"
    if ran and not olds[path].get("disturbed") and (kept.error or kept.record.get("disturbed")):
        return _store(kept, beside, store.write_record)
    other = ran and olds[path].get("key") != key
    keep = other or (ran and _reads_unseen(request))
    kept = _store(kept, path, history.supersede if keep else store.write_record)
    if kept.path:
        beside.unlink(missing_ok=True)
    return kept._replace(replaced=other and kept.path is not None)


def replace(request: Request, key: str) -> None:
    """Measure again. Only a good result replaces the stored one, which becomes an earlier one."""
    assert request.path
    kept = _measure(request)
    if not (kept.error or kept.record.get("disturbed")):
        kept.record["key"] = key
        _store(kept, _own_place(request.path, request), history.supersede)


def _store(kept: Kept, path: Path, write: Callable[[Path, record.Record], None]) -> Kept:
    try:
        write(path, kept.record)
    except StepbenchError as failure:
        progress.note(f"The result was not stored: {failure}.")
        return kept._replace(path=None)
    return kept._replace(path=path)


def restated(kept: Kept, **fields: Any) -> Kept:
    """Store a reused record with these fields, if it has others. It stays as an earlier one too."""
    if kept.path is None or kept.error or fields.items() <= kept.record.items():
        return kept
    return _store(kept._replace(record=kept.record | fields), kept.path, history.supersede)


class Journal:
    """The files that a sweep has stored so far. It is kept only until the sweep has finished.

    `change` says why the files of an interrupted sweep were set aside, if they were.
    """

    def __init__(
        self, folder: Path | None, asked: Sequence[Request], label: str, fresh: bool
    ) -> None:
        first = asked[0].fields or {}
        name = record.digest([first["workload"], first["identity"][0], label])[:12]
        self._path = folder and folder / f".unfinished-{name}"
        self._around = Surroundings(folder, name) if folder else None
        self.files: set[str] = set()
        self.change = ""
        if self._path is None or self._around is None:
            return
        unseen = [each for request in asked if _reads_unseen(request) for each in request.prints]
        if self._path.exists() and not fresh:
            self.change = self._around.change() if unseen else ""
            if not self.change:
                self.files = set(self._path.read_text(errors="replace").split())
        if not self.files:
            self.finish()
        if unseen and len(asked) > 1:
            if not self.files:
                self._around.begin()
            self._around.watch(_mentions(unseen))

    def add(self, kept: Kept) -> None:
        if self._path and kept.file:
            with suppress(OSError), self._path.open("a") as lines:  # It would be measured again.
                print(kept.file, file=lines)

    def finish(self) -> None:
        if self._path and self._around:
            self._path.unlink(missing_ok=True)
            self._around.forget()
