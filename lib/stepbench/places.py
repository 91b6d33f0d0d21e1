"""Where stepbench's own files are."""

import os
from pathlib import Path

PACKAGE = Path(__file__).parent


def shipped(name: str) -> Path:
    """Return the `notebooks` or `data` folder of the installed package or of the checkout."""
    return PACKAGE / name if (PACKAGE / name).exists() else PACKAGE.parents[1] / name


def cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stepbench"
