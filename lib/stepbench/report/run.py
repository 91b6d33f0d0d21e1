"""A notebook's handle on its run: measure and store, or replay what is stored."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from stepbench import names, places, text
from stepbench.errors import InputError, StepbenchError
from stepbench.experiments import comparing, queueing, series, storage, sweeping
from stepbench.experiments.measuring import Build
from stepbench.processes import machine
from stepbench.progress import MEASURE
from stepbench.results import case_stats, frame, record, store
from stepbench.results.comparison import Comparisons
from stepbench.results.record import KINDS
from stepbench.results.screening import DISTURBED

MANIFEST = "run.json"
MEMBERS = "runs"  # the folder of a joined report's runs
PAGES = "STEPBENCH_PAGES"  # set for a notebook whose outputs will become HTML


@dataclass
class Executing:
    """The report's page that this process is executing. Its first cell says so; see `guard`."""

    folder: Path | None = None
    key: str = ""  # the study's name, and the values that set this page apart from its others
    own: bool = False  # whether it is a user's notebook
    unseen: bool = False  # whether it runs only to ask for results, so that nothing need be drawn


executing = Executing()


def key_of(study: str, varied: Iterable[tuple[str, Any]]) -> str:
    """Return the words that start the names of a page's parts, such as "cnn cpu fp32"."""
    values = (names.ALIASES.get(str(v), v) if name == "precision" else v for name, v in varied)
    return " ".join([record.slug(study).replace("-", "_"), *map(str, map(record.plain, values))])


def _title(part: str) -> str | bool:
    """Return the title of a part's progress bar. A queue shows a bar of its own."""
    return False if queueing.active else part


class Entry(NamedTuple):
    """One stored record that a part of a notebook asked for."""

    part: str
    kind: str
    file: str
    reused: bool
    postponed: record.Record | None = None  # what stands for it, if a time limit left it for later


def _stand_in(listed: Mapping[str, Any]) -> record.Record | None:
    """Return what a plan has in place of a postponed record. Raise TypeError if it is damaged."""
    if (given := listed.get("postponed")) is None:
        return None
    stand_in = {"workload": "?", "params": {}, **given, "status": record.POSTPONED}
    if not all(record.REQUIRED[name](stand_in[name]) for name in ("workload", "params")):
        raise TypeError("postponed")
    return stand_in


class Run:
    """The results under `out`, as the notebooks asked for them.

    Each request names its `part`, which starts with the name of the study. A notebook that lies
    inside its run's folder replays: it probes no hardware, and gets what was measured for that
    part then, whatever it asks for now. Anywhere else it measures what is not stored.
    """

    def __init__(self, out: str | os.PathLike[str], fresh: bool = False) -> None:
        # A user's page runs beside its source, and a report gives it "." for the run.
        out = executing.folder if executing.folder and out == "." else out
        self.folder, self.fresh = places.expanded(out).absolute(), fresh
        here = (executing.folder or Path.cwd()).resolve()
        inside = Path(os.path.realpath(self.folder)) == here and (self.folder / MANIFEST).exists()
        # Whatever parameters a received page of ours has, validating it must measure nothing.
        validated = os.environ.get(MEASURE) == "" and not executing.own
        self.replay = validated or (inside and not os.environ.get(MEASURE))

    def device(self, name: str) -> str:
        """The full name of the device that `name` means, such as `cuda:0` for `auto`."""
        return name if self.replay else machine.device(name)

    # Asking for results

    def sweep(
        self,
        part: str,
        build: Build,
        grid: sweeping.Grid,
        seconds: float,
        timeout: float | None = None,
        shared: bool = True,
        **options: Any,
    ) -> pd.DataFrame:
        """`sb.sweep` into this run. Parts share the cases of one workload, unless told not to."""
        self._claim(part)
        if not self.replay and grid == []:
            self.note(part, "results", [])
        elif not self.replay:
            cases = sweeping.sweep(
                *(build, grid, self.folder, seconds, timeout),
                fresh=self.fresh,
                progress=_title(part),
                label="" if shared and not executing.own else part,
                **options,
            )
            self.note(part, "results", zip(cases.file, cases.reused, strict=True))
        return self._table(self._part(part))

    def compare(
        self,
        part: str,
        sides: Mapping[str, Build],
        seconds: float,
        timeout: float | None = None,
        check: bool | Collection[str] = True,
        steps: int | None = None,
    ) -> Comparisons | None:
        """`sb.compare` of the first side with the others. None if it failed; `status` says why."""
        self._claim(part)
        if not self.replay:
            path = storage.path_for(self.folder, "comparisons", part)
            kept = comparing.obtain(
                sides,
                seconds,
                timeout,
                path,
                steps=steps,
                fresh=self.fresh,
                check=check,
                progress=_title(part),
            )
            self.note(part, "comparisons", [(kept.file, kept.reused)])
        return self.comparison(part)

    def follow(
        self, part: str, build: Build, steps: int, timeout: float | None = None, wait: bool = True
    ) -> pd.DataFrame | None:
        """The first `steps` steps, a row each: seconds, phases and the dict of numbers it returned.

        `wait=False` leaves the device unsynchronised, which gives wrong times on purpose.
        """
        self._claim(part)
        if not self.replay:
            path = storage.path_for(self.folder, "series", part)
            kept = series.obtain(
                build, steps, timeout, path, wait=wait, fresh=self.fresh, progress=_title(part)
            )
            self.note(part, "series", [(kept.file, kept.reused)])
        return self.series(part)

    def compute(
        self, part: str, function: Callable[[], Mapping[str, Any]], timeout: float | None = None
    ) -> dict[str, Any] | None:
        """What `function` returns in a fresh process: a dict of numbers, texts and lists."""
        self.follow(part, lambda: function, 1, timeout)
        return self.values(part)

    def bandwidth(self, part: str, device: str) -> float | None:
        """The bytes a second of a device's memory. All parts get the same measurement."""
        self._claim(part)
        if not self.replay:
            kept = series.bandwidth(device, self.folder, self.fresh)
            self.note(part, "series", [(kept.file, kept.reused)])
        return (self.values(part) or {}).get("bytes_per_s")

    def forget(self, prefix: str, exactly: bool = False) -> None:
        """Drop the requests whose part starts with these words. Their records stay, for reuse."""
        store.refuse_committed(self.folder)
        for plan in [self._plan(prefix)] if exactly else self._plans(prefix):
            plan.unlink(missing_ok=True)

    # Reading what was asked for

    def members(self) -> dict[str, "Run"]:
        """The runs that were joined into this one."""
        manifests = sorted(self.folder.glob(f"{MEMBERS}/*/{MANIFEST}"))
        return {path.parent.name: Run(path.parent) for path in manifests}

    def devices(self, study: str) -> list[str]:
        """For a study whose parts name the device second."""
        seconds = (word for entry in self.entries(study) for word in entry.part.split()[1:2])
        return list(dict.fromkeys(seconds))

    def values(self, part: str) -> dict[str, Any] | None:
        kept = self._kept(part)
        return dict(kept["steps"][0]["values"]) if kept["status"] == "ok" else None

    def cases(self, study: str | None = None) -> pd.DataFrame:
        """The cases of one study's sweeps, or of all."""
        return self._table(entry for entry in self.entries(study) if entry.kind == "results")

    def comparison(self, part: str) -> Comparisons | None:
        kept = self._kept(part)
        return Comparisons(kept) if kept["status"] == "ok" else None

    def series(self, part: str) -> pd.DataFrame | None:
        if (kept := self._kept(part))["status"] != "ok":
            return None
        return pd.DataFrame(
            {"seconds": step["seconds"], **step["values"]}
            | {frame.PHASE.format(name): seconds for name, seconds in step["phases"].items()}
            for step in kept["steps"]
        )

    def outcome(self, part: str) -> tuple[str, str]:
        """A part's status, and the reason if it failed."""
        kept = self._kept(part)
        return kept["status"], kept.get("reason") or ""

    def status(self, *parts: str) -> str:
        """What a reader must know of these parts: that they failed, or were reused."""
        notes = []
        for kept in map(self._kept, parts):
            if kept["status"] != "ok":
                notes.append(f"Not measured ({kept['status']}): {kept['reason']}.")
            elif kept["reused"]:
                notes.append(f"Reused from {text.moment(kept['measured_at'])}.")
        return " ".join(dict.fromkeys(notes))

    def entries(self, prefix: str | None = None) -> list[Entry]:
        """Every record that was asked for, or those whose part starts with the words `prefix`."""
        return [entry for plan in self._plans(prefix) for entry in self._entries(plan)]

    def overview(self, prefix: str | None = None) -> pd.DataFrame:
        """A row for each record of any kind: its part, status, reason, date and reuse."""
        columns = ["part", "kind", "status", "reason", "measured_at", "reused"]
        rows = (self._read(e) | e._asdict() for e in self.entries(prefix))
        marked = (
            row | {"status": DISTURBED, "reason": why}
            if (why := case_stats.disturbed(row))
            else row
            for row in rows
        )
        return pd.DataFrame(marked, columns=columns)

    def environments(self) -> list[dict[str, Any]]:
        """The distinct machines and settings that the results were measured under."""
        found = (self._read(entry)["environment"] for entry in self.entries())
        return list(
            {record.digest(each | {"revision": None}): each for each in found if each}.values()
        )

    def failures(self) -> dict[str, str]:
        """Page -> why its notebook did not finish."""
        manifest = self.folder / MANIFEST
        pages = record.read_json(manifest)["pages"] if manifest.exists() else []
        return {page["name"]: page["failure"] for page in pages if page.get("failure")}

    def checksum(self, *parts: str) -> str:
        """A digest of these parts' records, or of all. Once shown, it guards every digit."""
        entries = (
            [entry for part in parts for entry in self._part(part)] if parts else self.entries()
        )
        return self._digest(entries)

    def checksum_under(self, prefixes: Iterable[str]) -> str:
        """A digest of the records of every part that starts with one of these."""
        entries = (entry for prefix in prefixes for entry in self.entries(prefix))
        return self._digest(entries)

    def damage(self) -> list[str]:
        """A line for each record that was asked for and cannot be read."""
        return [each["reason"] for each in map(self._read, self.entries()) if each.get("damaged")]

    def _digest(self, entries: Iterable[Entry]) -> str:
        return record.digest([self._read(entry) for entry in entries])[:16]

    def _claim(self, part: str) -> None:
        """In a report, no measurement may take the place of one that a page shows."""
        if executing.folder and not self.replay and self._plan(part, writing=True).exists():
            raise InputError(
                f"this report already has a measurement named {part!r}; give each a name of its "
                "own, or leave out the study that this notebook is a copy of"
            )

    def _plans(self, prefix: str | None) -> list[Path]:
        start = f"{record.slug(prefix)}-" if prefix else ""
        return sorted(p for p in self.folder.glob("plans/*.json") if f"{p.stem}-".startswith(start))

    def _plan(self, part: str, writing: bool = False) -> Path:
        """Parts such as "in place" and "in-place" have one slug, so the later gets a digest too."""
        plain = self.folder / "plans" / f"{record.slug(part)}.json"
        marked = plain.with_stem(f"{plain.stem}-{record.digest(part)[:8]}")
        taken = writing and plain.exists() and record.read_json(plain).get("part") != part
        return marked if taken or marked.exists() else plain

    def note(self, part: str, kind: str, files: Iterable[tuple[str | None, bool]]) -> None:
        """Store which records of that kind a part stands for, and whether each was reused."""
        listed: list[Any] = [{"file": file, "reused": bool(reused)} for file, reused in files]
        if not all(isinstance(each["file"], str) for each in listed):  # A page shows only records.
            raise StepbenchError(f"{part} was not stored; free some space and run again to resume")
        for each in listed:
            if queueing.active and (stand_in := queueing.active.postponed.get(str(each["file"]))):
                each["postponed"] = stand_in
        plan = {"part": part, "kind": kind, "records": listed}
        store.write_json(self._plan(part, writing=True), plan)

    def _part(self, part: str) -> list[Entry]:
        return self._entries(self._plan(part)) if self._plan(part).exists() else []

    def _entries(self, path: Path) -> list[Entry]:
        plan = record.read_json(path)
        try:
            kind = KINDS[KINDS.index(plan["kind"])]
            part = "".join([plan["part"]])  # It must be text.
            return [
                Entry(part, kind, Path(e["file"]).name, e["reused"], _stand_in(e))
                for e in plan["records"]
            ]
        except (KeyError, TypeError, ValueError):
            raise record.Damaged(
                f"{path} is damaged; restore it, or measure the run again"
            ) from None

    def _read(self, entry: Entry) -> record.Record:
        if entry.postponed:
            return entry.postponed | {"environment": {}}
        path = self.folder / entry.kind / entry.file
        try:
            return record.read_any(path)
        except record.Damaged as error:  # It shows as a failure, and does not hide the others.
            reason = str(error).replace(str(path), f"{entry.kind}/{entry.file}")
            blank = {"workload": "?", "params": {}, "environment": {}}
            return blank | {"status": "error", "reason": reason, "damaged": True}

    def _kept(self, part: str) -> record.Record:
        for entry in self._part(part):
            kept = self._read(entry) | {"reused": entry.reused}
            why = case_stats.disturbed(kept)
            return kept | ({"status": DISTURBED, "reason": why} if why else {})
        return {"status": "missing", "reason": "this run does not hold it"}

    def _table(self, entries: Iterable[Entry]) -> pd.DataFrame:
        rows = {
            e.file: frame.row(self._read(e), Path(e.file)) | {"reused": e.reused} for e in entries
        }
        # The folder's name is left out, since a report must not change when it is moved.
        return frame.table(rows.values()).drop(columns="run")
