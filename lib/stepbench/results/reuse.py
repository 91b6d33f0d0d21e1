"""Whether a stored result may stand in for a new measurement."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stepbench.results import record

RETRIED_STATUSES = ("error", "timeout")
# How far two probes' times may differ. One process can be that much slower than the next.
MAX_TYPICAL_RATIO, MAX_MEAN_RATIO, SLACK_S = 1.2, 1.15, 50e-6

Probe = Sequence[Mapping[str, Any]]  # for each workload, its signature or how it failed


def is_current(stored: record.Record, key: str, seconds: float) -> bool:
    """Whether the record has this key, at least this budget, and no failure worth retrying."""
    return (
        stored.get("key") == key
        and stored["status"] not in RETRIED_STATUSES
        and not stored.get("transient")
        and (stored.get("seconds") or 0) >= seconds
    )


def same_work(old: Probe, new: Probe) -> bool:
    """Whether two probes read, counted and returned the same, or were refused in the same way."""
    return len(old) == len(new) and all(
        a.get("status") not in RETRIED_STATUSES
        and all(a.get(name) == b.get(name) for name in ("status", "files", "counts"))
        and math.isclose(a.get("returned", 0), b.get("returned", 0), rel_tol=1e-4)
        for a, b in zip(old, new, strict=True)
    )


def same_times(old: Probe, new: Probe) -> bool:
    """Whether two probes' times agree, over the steps that both ran."""
    for a, b in zip(old, new, strict=True):
        if both := list(zip(a.get("times", ()), b.get("times", ()), strict=False)):
            typical = np.quantile(both, 0.25, axis=0)
            # The means are first put on one scale, so that they differ by their slow steps alone.
            figures = (
                (typical, MAX_TYPICAL_RATIO),
                (np.mean(both, axis=0) * typical.min() / typical, MAX_MEAN_RATIO),
            )
            if any(pair.max() > most * pair.min() + SLACK_S for pair, most in figures):
                return False
    return True
