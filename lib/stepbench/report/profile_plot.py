"""The figures of a `Profile`, and of the difference between two."""

import numpy as np
import pandas as pd
from matplotlib.patches import Patch

from stepbench import text
from stepbench.profiling import differences
from stepbench.profiling.profile import Profile
from stepbench.report import quantities
from stepbench.report.canvas import BLUE, COLOURS, GREY, RED, Plot, canvas
from stepbench.report.plots import BESIDE

SHOWN = 12
PARTS = ("forward", "backward", "other")


def draw(profile: Profile, title: str) -> Plot:
    """Draw the slowest layers and lines, or the top kernels if the trace has no layers."""
    layers = profile.folded()
    if layers.empty:
        top = pd.DataFrame(profile.top, columns=["name", "share", "calls"])
        names = [name.removeprefix("void ")[:42] for name in top.name]
        bars, notes = 100 * top[["share"]], list(map(text.percent, top.share))
        axis = f"share of the time in each {profile.kind} (%)"
    else:
        names, notes = [], []
        for row in layers[:SHOWN].itertuples():
            names.append(
                (row.layer if row.type in row.layer else f"{row.layer} ({row.type})")[-42:]
            )
            notes.append(text.percent(row.share) + ("" if pd.isna(row.bound) else f", {row.bound}"))
        if len(layers) > SHOWN:
            names.append(f"{len(layers) - SHOWN:,} more")
            notes.append(text.percent(layers.share[SHOWN:].sum()))
        size, unit = quantities.unit("total_s", layers.total_s[:1])
        times = layers[[f"{part}_s" for part in PARTS]].set_axis(PARTS, axis=1) / size
        bars = times.groupby(np.minimum(range(len(times)), SHOWN)).sum()  # The rest share a bar.
        axis = f"time ({unit}), with each row's share and what bounds most of it"

    with canvas(title) as (figure, [axes]):
        left = pd.Series(0.0, bars.index)
        for part in bars:
            axes.barh(bars.index, bars[part], 0.75, left, color=COLOURS.get(part, BLUE))
            left += bars[part]
        for at, note in enumerate(notes):
            axes.annotate(note, (left[at], at), (4, 0), **BESIDE)
        axes.set_xlabel(axis)
        figure.rows, figure.extent = names, (0, left.max() or 1)
        figure.keys = [Patch(color=COLOURS[part], label=part) for part in PARTS if part in bars]
    return figure


def difference(found: pd.DataFrame, title: str) -> Plot:
    """Draw the largest changes. All others share the last bar, so the bars add up to the step's."""
    rows = differences.largest(found, SHOWN)
    names, changes = list(map(differences.label, rows.itertuples())), rows.change_s
    if rows.empty:
        names, changes = (
            ["the whole step"],
            pd.Series([found.attrs["new_s"] - found.attrs["old_s"]]),
        )
    size, unit = quantities.unit("total_s", changes.abs())
    with canvas(title) as (figure, [axes]):
        colours = [*np.where(changes[:-1] > 0, RED, BLUE), GREY]
        axes.barh(changes.index, changes / size, 0.75, color=colours)
        for at, change in enumerate(changes):
            axes.annotate(differences.signed(change), (max(0, change) / size, at), (4, 0), **BESIDE)
        axes.axvline(0, color=GREY, linewidth=1)
        axes.set_xlabel(f"change in the step ({unit}); slower to the right")
        figure.rows = names
        figure.extent = (min(0, 1.05 * changes.min() / size), max(1e-9, changes.max() / size))
    return figure
