"""A run as one notebook in JupyterLab sees it, while the summary may still see its last one."""

from collections.abc import Iterable
from pathlib import Path

from stepbench.report.run import Entry, Listed, Run, starts
from stepbench.results import store


class Draft(Run):
    """The plans of the study `key` stay in memory, until `publish` replaces the stored ones."""

    def __init__(self, folder: Path, key: str) -> None:
        super().__init__(folder)
        store.refuse_committed(self.folder)
        self._key = key
        self._held: dict[str, tuple[str, list[Listed]]] = {}
        self._published: dict[str, tuple[str, list[Listed]]] | None = None

    def note(self, part: str, kind: str, files: Iterable[Listed | tuple[str, bool]]) -> None:
        self._held[part] = kind, [Listed(*each) for each in files]

    def forget(self, prefix: str, exactly: bool = False) -> None:
        for part in list(self._held):
            if part == prefix or (not exactly and starts(part, prefix)):
                del self._held[part]

    def has(self, part: str) -> bool:
        return part in self._held if starts(part, self._key) else super().has(part)

    def part(self, part: str) -> list[Entry]:
        if not starts(part, self._key):
            return super().part(part)
        kind, files = self._held.get(part, ("", []))
        return [Entry(part, kind, *each) for each in files]

    def entries(self, prefix: str | None = None) -> list[Entry]:
        found = [each for each in super().entries(prefix) if not starts(each.part, self._key)]
        found += [each for part in self._held if starts(part, prefix) for each in self.part(part)]
        return sorted(found, key=lambda each: self._plan(each.part))

    def publish(self) -> None:
        if self._published is None:
            super().forget(self._key)
        before = self._published or {}
        for part in before.keys() - self._held.keys():
            super().forget(part, exactly=True)
        for part, plan in self._held.items():
            if before.get(part) != plan:
                super().note(part, *plan)
        self._published = dict(self._held)
