"""Reading a run: its stored records, by the parts of the notebooks that asked for them."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from stepbench import masking, names, places
from stepbench.credentials import MASK
from stepbench.processes import machine
from stepbench.progress import MEASURE
from stepbench.results import case_stats, frame, record, store
from stepbench.results.comparisons import Comparisons
from stepbench.results.record import KINDS
from stepbench.results.screening import DISTURBED

MANIFEST = "run.json"
MEMBERS = "runs"  # the folder of a joined report's runs
ABSENT = "this run does not hold it"
PAGES = "STEPBENCH_PAGES"  # set for a notebook whose outputs will become HTML


@dataclass
class Executing:
    """The report's page that this process is executing. Its first cell says so; see `guard`."""

    folder: Path | None = None
    key: str = ""  # the study's name, and the values that set this page apart from its others
    own: bool = False  # whether it is a user's notebook


executing = Executing()


def key_of(study: str, varied: Iterable[tuple[str, Any]]) -> str:
    """Return the words that start the names of a page's parts, such as "cnn cpu fp32"."""
    values = (names.ALIASES.get(str(v), v) if name == "precision" else v for name, v in varied)
    return " ".join([record.slug(study).replace("-", "_"), *map(str, map(record.plain, values))])


def starts(part: str, prefix: str | None) -> bool:
    """Whether the part starts with these whole words. "gpt2" is not the start of "gpt2-medium"."""
    words = [record.slug(word) for word in (prefix or "").split()]
    return [record.slug(word) for word in part.split()[: len(words)]] == words


def _is_under(plan: Path, prefix: str) -> bool:
    try:
        part = record.read_json(plan).get("part")
    except record.Damaged:  # Only its file's name is left to go by.
        return True
    return not isinstance(part, str) or starts(part, prefix)


class Listed(NamedTuple):
    """A record in a part's plan. `postponed` has what is known of one that was left for later."""

    file: str
    reused: bool
    postponed: record.Record | None = None


class Entry(NamedTuple):
    """One stored record that a part of a notebook asked for."""

    part: str
    kind: str
    file: str
    reused: bool
    postponed: record.Record | None = None


def _postponed(listed: Mapping[str, Any]) -> record.Record | None:
    """Return what a plan knows of a postponed record. Raise TypeError if that is damaged."""
    if (given := listed.get("postponed")) is None:
        return None
    known = {"workload": "?", "params": {}, **given, "status": record.POSTPONED}
    if not (isinstance(known["workload"], str) and isinstance(known["params"], dict)):
        raise TypeError("postponed")
    return known


def marked(stored: record.Record) -> record.Record:
    """Return the record, as a failure if other work disturbed it. A comparison keeps its ratios."""
    why = "sides" not in stored and case_stats.disturbed(stored)
    return stored | {"status": DISTURBED, "reason": why} if why else stored


def checksum(records: Iterable[record.Record]) -> str:
    """Return a digest of these records. Once a page shows it, it guards every digit."""
    return record.digest(list(records))[:16]


class Run:
    """The results under `out`, as the notebooks asked for them.

    Each measuring call of a study is a `part`, whose name starts with the study's. A file under
    `plans/` lists the part's records. A notebook that lies inside its run's folder replays: it
    probes no hardware, and gets what was measured for a part then, whatever it asks for now.
    """

    def __init__(self, out: str | os.PathLike[str]) -> None:
        # A user's page runs beside its source, and a report gives it "." for the run.
        out = executing.folder if executing.folder and out == "." else out
        self.folder = places.expanded(out).absolute()
        here = (executing.folder or Path.cwd()).resolve()
        inside = Path(os.path.realpath(self.folder)) == here and (self.folder / MANIFEST).exists()
        # Whatever parameters a received page of ours has, validating it must measure nothing.
        validated = os.environ.get(MEASURE) == "" and not executing.own
        self.replay = validated or (inside and not os.environ.get(MEASURE))

    def device(self, name: str) -> str:
        """The full name of the device that `name` means, such as `cuda:0` for `auto`."""
        return name if self.replay else machine.device(name)

    def forget(self, prefix: str, exactly: bool = False) -> None:
        """Drop the requests whose part starts with these words. Their records stay, for reuse."""
        store.refuse_committed(self.folder)
        for plan in [self._plan(prefix)] if exactly else self._plans(prefix):
            plan.unlink(missing_ok=True)

    def members(self) -> dict[str, "Run"]:
        """The runs that were joined into this one."""
        manifests = sorted(self.folder.glob(f"{MEMBERS}/*/{MANIFEST}"))
        return {path.parent.name: Run(path.parent) for path in manifests}

    def values(self, part: str) -> dict[str, Any] | None:
        kept = self.result(part)
        return dict(kept["steps"][0]["values"]) if kept["status"] == "ok" else None

    def cases(self, study: str | None = None) -> pd.DataFrame:
        """The cases of one study's sweeps, or of all."""
        return self.table(entry for entry in self.entries(study) if entry.kind == "results")

    def comparison(self, part: str) -> Comparisons | None:
        kept = self.result(part)
        return Comparisons(kept) if kept["status"] == "ok" else None

    def entries(self, prefix: str | None = None) -> list[Entry]:
        """Every record that was asked for, or those whose part starts with the words `prefix`."""
        return [entry for plan in self._plans(prefix) for entry in self._entries(plan)]

    def overview(self, prefix: str | None = None) -> pd.DataFrame:
        """A row for each record of any kind: its part, its status, and how it was measured."""
        columns = ["part", "kind", "status", "reason", "measured_at", "reused", "disturbed"]
        rows = (marked(self.read(entry)) | entry._asdict() for entry in self.entries(prefix))
        return pd.DataFrame(rows, columns=columns)

    def environments(self) -> list[dict[str, Any]]:
        """The distinct machines and settings that the results were measured under."""
        found = (self.read(entry)["environment"] for entry in self.entries())
        return list(
            {record.digest(each | {"revision": None}): each for each in found if each}.values()
        )

    def failures(self) -> dict[str, str]:
        """Page -> why its notebook did not finish."""
        manifest = self.folder / MANIFEST
        pages = record.read_json(manifest)["pages"] if manifest.exists() else []
        return {page["name"]: page["failure"] for page in pages if page.get("failure")}

    def checksum(self) -> str:
        return checksum(map(self.read, self.entries()))

    def damage(self) -> list[str]:
        """A line for each record that was asked for and cannot be read."""
        return [each["reason"] for each in map(self.read, self.entries()) if each.get("damaged")]

    def _plans(self, prefix: str | None) -> list[Path]:
        start = f"{record.slug(prefix)}-" if prefix else ""
        named = (p for p in self.folder.glob("plans/*.json") if f"{p.stem}-".startswith(start))
        return sorted(plan for plan in named if not prefix or _is_under(plan, prefix))

    def _plan(self, part: str, writing: bool = False) -> Path:
        """Parts such as "in place" and "in-place" have one slug, so the later gets a digest too."""
        part = masking.text(part)
        if MASK in part:  # An earlier release named the file after the credential.
            alike = (p for p in self._plans(None) if record.read_json(p).get("part") == part)
            if found := next(alike, None):
                return found
        plain = self.folder / "plans" / f"{record.slug(part)}.json"
        marked = plain.with_stem(f"{plain.stem}-{record.digest(part)[:8]}")
        taken = writing and plain.exists() and record.read_json(plain).get("part") != part
        return marked if taken or marked.exists() else plain

    def note(self, part: str, kind: str, files: Iterable[Listed | tuple[str, bool]]) -> None:
        """Store which records of that kind a part stands for, and whether each was reused."""
        listed = [
            {"file": file, "reused": bool(reused)} | ({"postponed": known} if known else {})
            for file, reused, known in (Listed(*each) for each in files)
        ]
        plan = {"part": part, "kind": kind, "records": listed}
        store.write_json(self._plan(part, writing=True), plan)

    def has(self, part: str) -> bool:
        return self._plan(part, writing=True).exists()

    def part(self, part: str) -> list[Entry]:
        return self._entries(self._plan(part)) if self._plan(part).exists() else []

    def _entries(self, path: Path) -> list[Entry]:
        plan = record.read_json(path)
        try:
            kind = KINDS[KINDS.index(plan["kind"])]
            part = "".join([plan["part"]])  # It must be text.
            return [
                Entry(part, kind, Path(e["file"]).name, e["reused"], _postponed(e))
                for e in plan["records"]
            ]
        except (KeyError, TypeError, ValueError):
            raise record.Damaged(
                f"{path} is damaged; restore it, or measure the run again"
            ) from None

    def read(self, entry: Entry) -> record.Record:
        if entry.postponed:
            return entry.postponed | {"environment": {}}
        path = self.folder / entry.kind / entry.file
        try:
            return record.read_any(path)
        except record.Damaged as error:  # It shows as a failure, and does not hide the others.
            reason = str(error).replace(str(path), f"{entry.kind}/{entry.file}")
            blank = {"workload": "?", "params": {}, "environment": {}}
            return blank | {"status": "error", "reason": reason, "damaged": True}

    def result(self, part: str) -> record.Record:
        """The one record of a comparison or a series. Its status says if there is none."""
        for entry in self.part(part):
            return marked(self.read(entry)) | {"reused": entry.reused}
        return {"status": "missing", "reason": ABSENT}

    def table(self, entries: Iterable[Entry]) -> pd.DataFrame:
        rows = {}
        for entry in entries:
            case, name = self.read(entry), entry.file
            if MASK in repr((case["workload"], case["params"])) and not entry.postponed:
                name = record.masked_name(self.folder / entry.kind / entry.file)
            rows[entry.file] = frame.row(case, Path(name)) | {"reused": entry.reused}
        # The folder's name is left out, since a report must not change when it is moved.
        return frame.table(rows.values()).drop(columns="run")
