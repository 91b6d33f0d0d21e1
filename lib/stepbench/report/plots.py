"""Three general figures. Each takes a tidy DataFrame with any number of series.

A column's name gives its unit and its interval; see `quantities`. A row whose `status` is not `ok`
is drawn as a cross with that status. With no rows, each returns None, which `show` accepts.
"""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.patheffects import withStroke
from matplotlib.ticker import MaxNLocator

from stepbench.errors import InputError, choose
from stepbench.report import quantities
from stepbench.report.canvas import BLUE, COLOURS, DARK_GREY, Plot, canvas, colours
from stepbench.report.quantities import Columns, as_list
from stepbench.results.frame import phases_of

MARKERS = "osD^vP<X>h"
GUIDE: Any = {"color": DARK_GREY, "linewidth": 1, "zorder": 1}
# Words inside a panel, kept readable where they cross a line.
LABEL: Any = {"va": "center", "fontsize": 8, "in_layout": False}
LABEL["path_effects"] = [withStroke(linewidth=2.5, foreground="white")]
BESIDE = LABEL | {"textcoords": "offset points", "annotation_clip": False}
LONG = 0.06  # of the axis. A label stands above an interval that reaches further from its dot.


def _tidy(frame: pd.DataFrame, value: Columns, **roles: Columns) -> pd.DataFrame:
    """Return a text column for each role, and each row's status."""
    for name in (name for columns in (value, *roles.values()) for name in as_list(columns)):
        choose("column", name, map(str, frame.columns))
    rows = {role: quantities.labels(frame, columns) for role, columns in roles.items()}
    return pd.DataFrame(rows | {"status": quantities.statuses(frame)})


def _is_log(frame: pd.DataFrame, column: str, wanted: bool) -> bool:
    """Whether a column gets the log axis that is wanted, which cannot show every number."""
    try:
        values = frame[column].astype(float)
    except (TypeError, ValueError):
        raise InputError(
            f"the column {column!r} must hold numbers; to name rows by it, give it as dots' y"
        ) from None
    return wanted and not (values[quantities.statuses(frame) == "ok"] <= 0).any()


def _scaled(frame: pd.DataFrame, column: str, log: bool) -> tuple[pd.DataFrame, float, str]:
    """Return a column's values and interval in a suitable unit, that unit, and the axis's title."""
    values = frame[column].astype(float).where(quantities.statuses(frame) == "ok")
    values = values.where(np.isfinite(values) & ((values > 0) | (not log)))
    size, unit = quantities.unit(column, values)
    low, high = (end.where(values.notna()) for end in quantities.interval(frame, column))
    notes = ", ".join(filter(None, (unit, "log scale" if log else "")))
    title = quantities.title(column) + (f" ({notes})" if notes else "")
    return pd.DataFrame({"value": values, "low": low, "high": high}) / size, size, title


def _cross(axes: Axes, y: float, words: str) -> None:
    axes.text(0.01, y, f"✕ {words}", color="#a00000", transform=axes.get_yaxis_transform(), **LABEL)


def _doubts(frame: pd.DataFrame) -> pd.Series:
    """Return what must stand beside each number, if the frame comes from a comparison."""
    if not {"verdict", "same_results"} <= set(frame):
        return pd.Series("", frame.index)
    unchecked = frame.same_results.isna() & (frame.verdict != "baseline")
    unclear = (frame.verdict == "inconclusive").map({True: ", inconclusive", False: ""})
    return unclear + unchecked.map({True: ", unchecked", False: ""})


def dots(
    frame: pd.DataFrame,
    x: str,
    y: Columns,
    *,
    title: str,
    hue: Columns = None,
    panel: Columns = None,
    band: Columns = None,
    axis: str | None = None,
    log: bool = True,
    reference: float | None = None,
    overlay: bool = False,
) -> Plot | None:
    """Draw a labelled dot with its interval for each row.

        dots(comparison.to_frame(), x="speedup", y="candidate", title="The update alone")

    Args:
        frame: One row a dot.
        x: The column of numbers.
        y: What names a row down the side.
        title: What is compared.
        hue: What gives a dot its colour, and a line of its own under its name.
        panel: What divides the rows into panels.
        band: What groups lines on one background. By default it is `y`.
        axis: The title of the x axis, in place of the column's name and unit.
        log: Whether the x axis is logarithmic, as long as every value is above 0.
        reference: A value to mark with a line, such as a speed-up of 1.
        overlay: Whether the hues share a line, with a legend in place of the labels.
    """
    if (frame := frame.reset_index(drop=True)).empty:
        return None
    rows = _tidy(frame, x, name=y, hue=hue, panel=panel, band=band or y)
    log = _is_log(frame, x, log)
    values, size, words = _scaled(frame, x, log)
    noted = quantities.notes(frame, x).map(lambda note: note and f", {note}")
    rows = rows.join(values).assign(doubt=_doubts(frame) + noted, lane="" if overlay else rows.hue)
    # Rows that nothing tells apart each get a line, so that none hides another.
    rows["turn"] = rows.groupby(["name", "hue", "panel"]).cumcount()
    lanes = rows.drop_duplicates(["name", "lane", "turn"])
    lanes = lanes.iloc[np.argsort(pd.factorize(lanes.name)[0], kind="stable")].reset_index()
    place = {(lane.name, lane.lane, lane.turn): n for n, lane in enumerate(lanes.itertuples())}
    # Hues that share no name are told apart by a legend, which takes less room than labels.
    colour, named = colours(rows.hue), rows.groupby("name").hue.nunique().max() > 1
    marker = dict(zip(colour, cycle(MARKERS if overlay else "o"), strict=False))
    guide = np.nan if reference is None else reference / size
    known = [v for v in (*values.to_numpy().flat, guide) if np.isfinite(v) and (v > 0 or not log)]
    low, high = min(known, default=1), max(known, default=1)
    margin = max(high / low, 1.5) ** 0.05 if log else 1.03
    extent = low / margin if log else min(0, low * margin), max(high * margin, 0) or 1
    scale = np.log if log else np.asarray
    rows["long"] = scale(rows.high) - scale(rows.value) > LONG * np.ptp(scale(extent))

    panels = rows.groupby("panel", sort=False)
    with canvas(title, len(panels)) as (figure, all_axes):
        for axes, (name, part) in zip(all_axes, panels, strict=True):
            for row in part.itertuples():
                at, prefix = place[row.name, row.lane, row.turn], f"{row.hue}: " if named else ""
                if pd.isna(row.value):
                    _cross(axes, at, prefix + ("not known" if row.status == "ok" else row.status))
                    continue
                look: Any = {"color": colour[row.hue], "fillstyle": "none" if overlay else "full"}
                axes.plot(row.value, at, marker[row.hue], markersize=4.5, **look)
                if pd.notna(row.high):
                    axes.plot([row.low, row.high], [at, at], linewidth=1.4, **look)
                if not overlay:
                    label = prefix + quantities.cell(frame[x][row.Index], x) + row.doubt
                    if row.long:
                        axes.annotate(label, (row.value, at), (3, 6), **BESIDE)
                    else:
                        axes.annotate(label, (np.fmax(row.value, row.high), at), (5, 0), **BESIDE)
            if reference is not None:
                axes.axvline(guide, **GUIDE)
            for _, members in list(lanes.groupby("band", sort=False))[::2]:
                span = members.index[0] - 0.5, members.index[-1] + 0.5
                axes.axhspan(*span, color="#f3f3f3", zorder=0)
            axes.set(title=name, xlabel=axis or words, xscale="log" if log else "linear")
            axes.set_xlim(extent)
            axes.grid(axis="x")
        figure.rows, figure.extent = list(lanes.name.mask(lanes.name.duplicated(), "")), extent
        if overlay or (len(colour) > 1 and not named):
            look = {"linestyle": "", "fillstyle": "none" if overlay else "full"}
            figure.keys = [
                Line2D([], [], color=colour[n], marker=marker[n], label=n, **look) for n in colour
            ]
    return figure


def lines(
    frame: pd.DataFrame,
    x: str,
    y: str | list[str],
    *,
    title: str,
    hue: Columns = None,
    panel: Columns = None,
    each: Columns = None,
    log: str | Sequence[str] = (),
    reference: float | None = None,
    ring: str | None = None,
    join: bool = True,
) -> Plot | None:
    """Draw one column against another, with a line for each series.

        lines(cases, x="batch", y=["throughput", "peak_memory"], hue="model", title="By batch")

    Args:
        frame: One row a point.
        x: The column along the bottom.
        y: The column up the side. Several give a panel each.
        title: What is compared.
        hue: What divides the rows into series, each with a colour and a place in the legend.
        panel: What divides the rows into panels.
        each: What divides a series into lines of one colour, such as a seed.
        log: The columns whose axes are logarithmic, as long as every value is above 0.
        reference: A value of `y` to mark with a dashed line.
        ring: A column of booleans that marks the points to ring.
        join: Whether lines join the points.
    """
    if (frame := frame.reset_index(drop=True)).empty:
        return None
    rows, log = _tidy(frame, [x, *as_list(y)], hue=hue, panel=panel, each=each), as_list(log)
    log = [name for name in (x, *as_list(y)) if _is_log(frame, name, name in log)]
    across, _, x_title = _scaled(frame.assign(status="ok"), x, x in log)
    rows = rows.assign(x=across.value, ring=frame[ring] if ring else False)
    colour = colours(rows.hue)
    looks: dict[str, Any] = {
        name: {"color": colour[name], "marker": "" if name == "ideal" else marker}
        | {"linestyle": "--" if name == "ideal" else "-" if join else "", "fillstyle": "none"}
        | {"linewidth": 1.1, "markersize": 4 if each or not join else 5.5}
        for name, marker in zip(colour, cycle(MARKERS), strict=False)
    }
    panels = [
        (column, name, part)
        for column in as_list(y)
        for name, part in rows.groupby("panel", sort=False)
    ]
    ticks = sorted(set(rows.x.dropna()))
    whole = all(float(tick).is_integer() for tick in ticks)

    columns = rows.panel.nunique() if panel else len(panels)
    with canvas(title, len(panels), columns) as (figure, all_axes):
        for number, (axes, (column, name, part)) in enumerate(zip(all_axes, panels, strict=True)):
            values, size, y_title = _scaled(frame, column, column in log)
            for (series, _), line in part.join(values).groupby(["hue", "each"], sort=False):
                line = line.sort_values("x", kind="stable")
                every = 1 + len(line) // 25 if join else 1
                axes.plot(line.x, line.value, markevery=every, **looks[series])
                axes.vlines(line.x, line.low, line.high, color=colour[series], linewidth=1)
                ringed = looks[series] | {"marker": "o", "markersize": 13, "linestyle": ""}
                axes.plot(line.x[line.ring], line.value[line.ring], **ringed)
            if reference is not None:
                axes.axhline(reference / size, linestyle="--", **GUIDE)
            axes.set(title=name, xlabel=x_title, ylabel=y_title)
            axes.set_xscale("log" if x in log and ticks else "linear")
            axes.set_yscale("log" if column in log and values.value.notna().any() else "linear")
            if whole and len(ticks) <= 8:
                axes.set_xticks(ticks, [f"{tick:,.0f}" for tick in ticks], fontsize=8)
                axes.set_xticks([], minor=True)
            elif whole and x not in log:
                axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
            if column not in log and values.value[part.index].min() >= 0:
                axes.set_ylim(0, 1.04 * axes.get_ylim()[1])
            elif column in log and panel and number % columns:
                axes.sharey(all_axes[number - 1])
                axes.autoscale()
            axes.grid()
        failed = rows[rows.status != "ok"].groupby("hue").status.first()
        figure.keys = [
            Line2D([], [], label=f"{name} (✕ {failed[name]})" if name in failed else name, **look)
            for name, look in looks.items()
            if name or name in failed
        ]
    return figure


def shares(frame: pd.DataFrame, y: Columns, *, title: str, panel: Columns = None) -> Plot | None:
    """Draw each row as a bar of 100%, divided by its `phase_<name>_s` columns.

        shares(cases, y="model", panel="mode", title="Where the step goes")

    Args:
        frame: One row a bar. Whatever its phases leave of `step_s` counts as `other`.
        y: What names a row down the side.
        title: What is compared.
        panel: What divides the rows into panels.
    """
    if (frame := frame.reset_index(drop=True)).empty:
        return None
    rows, seconds = _tidy(frame, None, name=y, panel=panel), phases_of(frame).astype(float)
    known = (seconds.sum(axis=1) > 0) & ~(seconds < 0).any(axis=1)
    rows["status"] = rows.status.mask((rows.status == "ok") & ~known, "its phases are not known")
    rest = frame.reindex(columns=["step_s"]).step_s - seconds.sum(axis=1)
    if (rest := rest.where(rest > 0.001 * seconds.sum(axis=1), 0)).any():
        seconds["other"] = seconds.reindex(columns=["other"]).other.fillna(0) + rest
    order = {name: n for n, name in enumerate(COLOURS)}
    seconds = seconds[sorted(seconds, key=lambda name: order.get(name, order["other"] - 0.5))]
    percent = 100 * seconds.div(seconds.sum(axis=1), axis=0).fillna(0)
    lanes = list(zip(rows.name, rows.groupby(["name", "panel"]).cumcount(), strict=True))
    places, colour = list(dict.fromkeys(lanes)), colours(percent.columns)

    panels = rows.groupby("panel", sort=False)
    with canvas(title, len(panels)) as (figure, all_axes):
        for axes, (name, part) in zip(all_axes, panels, strict=True):
            for row in part.itertuples():
                at, left = places.index(lanes[row.Index]), 0.0
                if row.status != "ok":
                    _cross(axes, at, row.status)
                    continue
                for phase, share in percent.loc[row.Index].items():
                    axes.barh(at, share, 0.78, left, color=colour[phase])
                    if share >= max(11, 4.5 * len(panels)):
                        ink = "white" if colour[phase] in (BLUE, COLOURS["fp64"]) else "black"
                        look: Any = {"ha": "center", "va": "center", "fontsize": 8, "color": ink}
                        axes.text(left + share / 2, at, f"{share:.0f}%", **look)
                    left += share
            axes.set(title=name, xlabel="share of the step (%)", xlim=(0, 100))
        figure.rows = [name for name, _ in places]
        figure.keys = [Patch(color=colour[name], label=name) for name in colour]
    return figure
