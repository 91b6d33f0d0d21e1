"""Where stepbench's own files are."""

import os
from pathlib import Path

PACKAGE = Path(__file__).parent


def shipped(name: str) -> Path:
    """`notebooks` or `data`: inside an installed package, or at the top of a checkout."""
    return PACKAGE / name if (PACKAGE / name).exists() else PACKAGE.parents[1] / name


def cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stepbench"
