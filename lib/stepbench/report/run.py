"""A notebook's handle on its run: measure and store, or replay what is stored."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from stepbench import sweeping
from stepbench.results import frame, record, store
from stepbench.timing import machine
from stepbench.timing.measurement import Build

MANIFEST = "run.json"
MEASURE = "STEPBENCH_MEASURE"  # set by `stepbench report` for the notebooks that it executes


class Run:
    """The results under `out`, as the notebooks asked for them.

    A notebook that lies inside its run's folder replays: it probes no hardware, and gets what
    was measured then, whatever it asks for now. Anywhere else it measures what is not stored.
    """

    def __init__(self, out: str | os.PathLike[str], fresh: bool = False) -> None:
        self.folder, self.fresh = Path(out).expanduser().absolute(), fresh
        inside = self.folder.resolve() == Path.cwd().resolve() and (self.folder / MANIFEST).exists()
        self.replay = inside and not os.environ.get(MEASURE)

    def device(self, name: str) -> str:
        """The full name of the device that `name` means, such as `cuda:0` for `auto`."""
        return name if self.replay else machine.device(name)

    def sweep(
        self,
        part: str,
        build: Build,
        grid: sweeping.Grid,
        seconds: float,
        timeout: float | None = None,
    ) -> pd.DataFrame:
        """`sb.sweep` into this run. `part` names the result, and starts with its study's name."""
        if not self.replay:
            cases = sweeping.sweep(
                build, grid, self.folder, seconds, timeout, fresh=self.fresh, progress=part
            )
            listed = [
                {"file": f, "reused": bool(r)}
                for f, r in zip(cases.file, cases.reused, strict=True)
            ]
            store.write_json(self._plan(part), {"part": part, "cases": listed})
        return self._table([self._plan(part)])

    def cases(self, study: str | None = None) -> pd.DataFrame:
        """The cases that this run's notebooks asked for, of one study or of all."""
        return self._table(self._plans(study))

    def environments(self) -> list[dict[str, Any]]:
        """The distinct machines and settings that the cases were measured under."""
        found = {}
        for case, _, _ in self._records(self._plans(None)):
            if environment := case["environment"]:
                found[record.digest(environment | {"revision": None})] = environment
        return list(found.values())

    def failures(self) -> dict[str, str]:
        """Page -> why its notebook did not finish."""
        manifest = self.folder / MANIFEST
        pages = record.read_json(manifest)["pages"] if manifest.exists() else []
        return {page["name"]: page["failure"] for page in pages if page.get("failure")}

    def checksum(self, cases: pd.DataFrame) -> str:
        """A digest of these cases' records. Once shown, no stored digit can change unnoticed."""
        return record.digest([self._read(name) for name in cases.file])[:16]

    def _read(self, name: str) -> record.Record:
        path = self.folder / "results" / name
        try:
            return record.read(path)
        except record.Damaged as error:  # It becomes a row, so that it does not hide the others.
            reason = str(error).replace(str(path), f"results/{name}")
            return {
                "workload": "?",
                "params": {},
                "status": "error",
                "reason": reason,
                "environment": {},
            }

    def _plan(self, part: str) -> Path:
        return self.folder / "plans" / f"{record.slug(part)}.json"

    def _plans(self, study: str | None) -> list[Path]:
        return sorted(self.folder.glob(f"plans/{record.slug(study) + '-' if study else ''}*.json"))

    def _records(self, plans: Iterable[Path]) -> Iterable[tuple[record.Record, Path, bool]]:
        entries: dict[str, bool] = {}
        for plan in filter(Path.exists, plans):
            try:
                for entry in record.read_json(plan)["cases"]:
                    entries.setdefault(Path(entry["file"]).name, entry["reused"])
            except (KeyError, TypeError):
                raise record.Damaged(f"{plan} is damaged; measure the run again") from None
        for name, reused in entries.items():
            yield self._read(name), self.folder / "results" / name, reused

    def _table(self, plans: Iterable[Path]) -> pd.DataFrame:
        rows = [
            frame.row(case, path) | {"reused": reused}
            for case, path, reused in self._records(plans)
        ]
        # The folder's name is left out, since a report must not change when it is moved.
        return frame.table(rows).drop(columns="run")
