"""The one file that a run leaves, and from which the next run goes on.

Its name holds a digest of the code and the machine, so results of other code or of another device
are in another file.
"""

import fcntl
import hashlib
import io
import json
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from common import ROOT, Verdict
from runner.privacy import anonymous
from stepbench import InputError, text

# What a result depends on, within the checkout.
SOURCES = (
    *("lib/**/*.py", "benchmarks/**/*.py", "notebooks/*.ipynb", "data/*.*"),
    *("tests/conftest.py", "tests/test_gpu.py", "tests/scripts/*.py"),
)
HEADER = "| name | what | target | measured | |\n|---|---|---|---|---|"


@dataclass
class Outcome:
    """The latest run of a row."""

    lines: list[list[str]]  # each with what, target, measured and the verdict
    seconds: float = 0.0
    stopped: str = ""  # "time" if the run's time limit ended it, and "timeout" if its own did
    lacked: str = ""  # what the machine lacked for it
    beside: bool = False  # whether other rows ran at the same time
    log: str = ""

    @property
    def verdicts(self) -> list[Verdict]:
        return [Verdict(verdict) for *_, verdict in self.lines]

    def table(self, name: str) -> str:
        rows = ([name, *line] for line in self.lines)
        cells = ([" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in rows)
        return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def code_digest(root: Path = ROOT) -> str:
    digest = hashlib.sha256()
    for path in sorted(path for pattern in SOURCES for path in root.glob(pattern)):
        if path.is_file():
            digest.update(f"{path.relative_to(root)}\0".encode() + path.read_bytes())
    return digest.hexdigest()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder, and refuse it if another run is using it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        handle = os.open(folder, os.O_RDONLY)
    except OSError as error:
        cause = "it is a file" if folder.is_file() else error.strerror
        raise InputError(f"cannot write into {folder}: {cause}; choose another folder") from None
    try:
        with suppress(OSError):  # Some cluster file systems have no locks.
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"another run is writing into {folder}, and each would spoil the other's "
                    "times; wait for it to end"
                ) from None
        yield
    finally:
        os.close(handle)


class Archive:
    """The outcomes of the rows for one `subject`, which describes the code and the machine."""

    def __init__(self, folder: Path, label: str, subject: dict[str, Any], revision: str = ""):
        self.subject, self.revision = anonymous(subject), revision
        self.key = hashlib.sha256(json.dumps(self.subject, sort_keys=True).encode()).hexdigest()
        self.path = folder / f"bench-{label}-{self.key[:10]}.zip"
        self.outcomes = self._read() if os.path.lexists(self.path) else {}

    def _read(self) -> dict[str, Outcome]:
        unreadable = OSError, KeyError, ValueError, TypeError, AttributeError, EOFError
        with suppress(*unreadable, zipfile.BadZipFile, zlib.error):
            with zipfile.ZipFile(self.path) as archive:
                stored = json.loads(archive.read("results.json"))
                outcomes = {
                    name: Outcome(**fields, log=archive.read(f"logs/{name}.txt").decode())
                    for name, fields in stored["rows"].items()
                }
            if stored["key"] == self.key and all(each.verdicts for each in outcomes.values()):
                return outcomes
        raise InputError(
            f"{self.path} is damaged, or is not an archive of these benchmarks; "
            "move it away, or choose another folder"
        )

    def put(self, name: str, outcome: Outcome) -> None:
        """Take in a row's outcome, without private names. `save` writes it."""
        lines = [[*anonymous(words), verdict] for *words, verdict in outcome.lines]
        lacked, log = anonymous(outcome.lacked), anonymous(outcome.log)
        self.outcomes[name] = replace(outcome, lines=lines, lacked=lacked, log=log)

    def tally(self, names: list[str]) -> str:
        found = [verdict for name in names for verdict in self.outcomes[name].verdicts]
        return text.listed(f"{found.count(each)} {each}" for each in Verdict if each in found)

    def save(self) -> None:
        from stepbench.results import store

        rows = {name: asdict(outcome) for name, outcome in self.outcomes.items()}
        logs = {f"logs/{name}.txt": fields.pop("log") for name, fields in rows.items()}
        about = {"revision": self.revision, **self.subject}
        table = "\n".join([HEADER, *(each.table(name) for name, each in self.outcomes.items())])
        files = {
            "results.md": f"{table}\n\n```json\n{json.dumps(about, indent=1)}\n```\n",
            "results.json": json.dumps({"key": self.key, **about, "rows": rows}, indent=1),
        }
        with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in (files | logs).items():
                archive.writestr(name, content)
        store.write(self.path, packed.getvalue())
