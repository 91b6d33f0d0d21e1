"""Whether a stored case may stand in for a new measurement."""

import json
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from stepbench import places
from stepbench.errors import StepbenchError
from stepbench.results import record, store
from stepbench.timing import inputs

TRIED_AGAIN = ("error", "timeout")


def _listing(digest: str) -> Path:
    """A record is shared, so the paths of its inputs stay in the user's cache."""
    return places.cache() / "inputs" / f"{record.slug(digest)}.json"


def _digest(stamps: Mapping[str, str]) -> str:
    """From another folder or import path, the same names would lead to other files."""
    return record.digest([stamps, os.getcwd(), list(map(str, sys.path))])


def remember(stamps: Mapping[str, str]) -> str | None:
    """Keep a case's input files and their stamps; returns what its record should hold."""
    if not stamps:
        return None
    digest = _digest(stamps)
    with suppress(StepbenchError):  # Without the listing, the case is measured again next time.
        store.write(_listing(digest), json.dumps(stamps))
    return digest


def is_current(stored: record.Record, key: str, seconds: float) -> bool:
    if stored.get("key") != key or stored["status"] in TRIED_AGAIN:
        return False
    if (stored.get("seconds") or 0) < seconds:
        return False
    if stored.get("inputs") is None:
        return True
    try:
        stamps = json.loads(_listing(stored["inputs"]).read_bytes())
    except (OSError, ValueError):
        return False
    return bool(stored["inputs"] == _digest({path: inputs.stamp(path) for path in stamps}))
