"""A step's time by phase, layer, line and kernel together, which is what two profiles compare."""

from typing import Any

import numpy as np
import pandas as pd

from stepbench.profiling.places import FORWARD, OTHER, Places, Site
from stepbench.profiling.steps import Steps
from stepbench.profiling.timeline import COMMUNICATION
from stepbench.profiling.tracks import NONE, innermost, pick

# `sync` names the synchronisation after which the device was idle here, and `sync_line` its line.
KEYS = ["phase", *Site._fields, "kernel", "on_host", "sync", "sync_line"]
MAX_NAME = 120


def _after_syncs(
    slices: pd.DataFrame, waits: pd.DataFrame, places: Places, count: int
) -> pd.DataFrame:
    """Label the idle time after each wait of the host's, up to the length of that wait."""
    waits = waits.sort_values("end")
    latest = np.searchsorted(waits.end, slices.start + 1e-7, side="right") - 1
    idle = slices.host.to_numpy() & (latest != NONE)
    following = np.bincount(latest[idle], slices.seconds[idle] * count, len(waits))
    share = idle * pick(np.minimum(1, waits.seconds / np.maximum(following, 1e-12)), latest, 0.0)
    sites = list(map(places.site, waits.site))
    names = [
        f"{operator} in {site.code.removeprefix('in ') or site.layer or part}"
        for operator, site, part in zip(waits.within, sites, waits.part, strict=True)
    ]
    labels = {
        "sync": pick(names, latest, ""),
        "sync_line": pick([s.line for s in sites], latest, ""),
    }
    exposed = slices.assign(seconds=slices.seconds * share, corrected=0.0, **labels)
    return pd.concat([slices.assign(seconds=slices.seconds * (1 - share)), exposed])


def rows(
    slices: pd.DataFrame, steps: Steps, places: Places, waits: pd.DataFrame | None
) -> list[dict[str, Any]]:
    """Return the `seconds` a step for each of the `KEYS`, in the order in which they first come.

    The `noise` is what one unusual step and the usual scatter could have made of those seconds.
    `corrected` is what was added or taken off for the profiler's own cost, which is an estimate.
    """
    on_device, count = not steps.kernels.empty, steps.count or 1
    talks = (slices.row == COMMUNICATION).to_numpy()
    named = places.known.iloc[np.where(talks, NONE, slices.site)].set_axis(slices.index)
    work, at = (steps.kernels, slices.kernel) if on_device else (steps.operators, slices.operator)
    # What is in no other part counts as the forward pass, which only a layer or a mark confirms.
    unsure = (slices.part == FORWARD) & ((slices.phase != OTHER) | (named.layer == ""))
    phase = slices.phase.where(unsure, slices.part)
    phase = phase if places.sites.known else phase.replace(OTHER, f"{FORWARD} or {OTHER}")
    slices = slices.assign(
        **named,
        phase=phase,
        kernel=pick([name[:MAX_NAME] for name in work.name], at.to_numpy(), ""),
        on_host=slices.host | (not on_device),
        corrected=slices.get("corrected", 0.0),
        sync="",
        sync_line="",
        step=np.maximum(0, innermost(steps.windows).at(slices.start)),
    )
    slices = slices if waits is None else _after_syncs(slices, waits, places, count)
    slices = slices[slices.seconds + slices.corrected > 0]
    groups = slices.groupby(KEYS, sort=False)
    each = np.zeros((groups.ngroups, count))
    np.add.at(each, (groups.ngroup(), slices.step), slices.seconds * count)
    usual = np.median(each, axis=1)
    scatter = 3 * np.median(abs(each - usual[:, None]), axis=1) / np.sqrt(count)
    found = groups[["seconds", "corrected"]].sum().reset_index()
    found["noise"] = scatter + (each.max(1) - usual) / count
    return list(found.to_dict("records"))
