"""Other tools' result files, as rows of the table that `load` gives."""

from pathlib import Path
from typing import Any

from stepbench.results.foreign import classic, published, timm

Rows = list[dict[str, Any]]


def read(path: Path) -> Rows | None:
    """Read another tool's result file. Return None if it is not one; raise `Damaged` if broken."""
    for reader in (classic.read, timm.read, published.read):
        if (rows := reader(path)) is not None:
            return rows
    return None
