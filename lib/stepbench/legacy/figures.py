"""The report's kinds of figure. A precision or a phase has one colour wherever it appears."""

import io
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import pandas as pd
from matplotlib import style, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.patheffects import withStroke

from stepbench import text
from stepbench.results.comparison import Change, Comparison
from stepbench.results.frame import phases_of

# Okabe and Ito's palette, which the colour-blind can tell apart.
BLUE, ORANGE, GREEN, RED, PINK, SKY, BLACK, GREY = (
    *("#0072b2", "#e69f00", "#009e73", "#d55e00"),
    *("#cc79a7", "#56b4e9", "#222222", "#bbbbbb"),
)
COLOURS = {
    "fp32": BLUE,
    "tf32": SKY,
    "fp16": RED,
    "bf16": ORANGE,
    "fp64": BLACK,
    "amp-fp16": PINK,
    "amp-bf16": GREEN,
    "peak": RED,
    "bandwidth": GREY,
    "transfer": PINK,
    "aev": PINK,
    "forward": SKY,
    "force": RED,
    "loss": RED,
    "backward": ORANGE,
    "optimizer": GREEN,
    "other": GREY,
    **dict(zip("ABCDEFG", (BLUE, ORANGE, GREEN, PINK, BLACK, SKY, RED), strict=True)),  # machines
}
LOOK: Any = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e2e2e2",
    "legend.frameon": False,
    "text.parse_math": False,
    "figure.constrained_layout.use": True,
}
# A label to the right of a point, kept readable where it crosses a line.
BESIDE: Any = {
    "textcoords": "offset points",
    "va": "center",
    "fontsize": 8,
    "path_effects": [withStroke(linewidth=2.5, foreground="white")],
}


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """Lets a notebook show it without pyplot."""
        drawn = io.BytesIO()
        self.savefig(drawn, format="png", dpi=100, facecolor="white")
        return drawn.getvalue()


@contextmanager
def canvas(
    title: str, panels: int = 1, height: float = 3.2, rows: int = 1, **options: Any
) -> Iterator[tuple[Figure, list[Axes]]]:
    """A figure with rows of panels in the report's look. Draw inside the `with` block."""
    with style.context(["default", LOOK]):
        figure = _Figure(figsize=(9, height))
        figure.suptitle(title, x=0.01, ha="left", fontsize=11, fontweight="bold")
        yield figure, list(figure.subplots(rows, panels, squeeze=False, **options).flat)


def log_ticks(axis: Any, low: float, high: float) -> None:
    """Plain numbers on a log axis, at 1, 2 and 5 where there is room."""
    decades = math.log10(high / low)
    locator = ticker.LogLocator(subs=(1, 2, 5) if decades < 2.2 else (1,))
    axis.set_major_locator(ticker.MaxNLocator(7) if decades < 0.8 else locator)
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axis.set_minor_locator(ticker.NullLocator())


def _panels(cases: pd.DataFrame, panel: str | None) -> list[tuple[str, pd.DataFrame]]:
    return (
        [(str(name), part) for name, part in cases.groupby(panel, sort=False)]
        if panel
        else [("", cases)]
    )


def _failed(axes: Axes, y: float, words: str) -> None:
    place = axes.get_yaxis_transform()
    axes.text(0.01, y, f"✕ {words}", transform=place, va="center", fontsize=8, color="#a00000")


def dots(
    cases: pd.DataFrame,
    value: str,
    *,
    title: str,
    axis: str,
    label: Callable[[float], str],
    unit: float = 1.0,
    interval: tuple[str, str] | None = None,
    panel: str | None = "mode",
    hue: str | None = "precision",
    band: str = "family",
    log: bool = True,
    reference: float | None = None,
) -> Figure | None:
    """A labelled dot for each case, on the line of its `label` column and its `hue`.

    The axis counts in `unit`s. Lines with one value of `band` share a background.
    """
    if cases.empty:
        return None
    cases = cases.assign(hue=cases[hue] if hue else "", band=cases.get(band, cases.label))
    lines = cases.drop_duplicates(["label", "hue"]).reset_index(drop=True)
    place = {(line.label, line.hue): y for y, line in enumerate(lines.itertuples())}
    named_hues = lines.hue.nunique() > 1
    numbers = cases[[value, *(interval or ())]].stack().dropna().astype(float) / unit
    extent = [n for n in (*numbers, reference) if n is not None and (n > 0 or not log)] or [1.0]
    low, high = min(extent), max(extent)
    text_lines = sum(1 + str(name).count("\n") for name in lines.label)
    panels = _panels(cases, panel)
    room = 0.17 * len(panels) + 0.08 * named_hues * len(panels)  # for the labels

    with canvas(title, len(panels), 1.25 + 0.2 * text_lines, sharey=True, sharex=True) as (
        figure,
        row,
    ):
        for axes, (name, part) in zip(row, panels, strict=True):
            for _, case in part.iterrows():
                y, prefix = place[case.label, case.hue], f"{case.hue}: " * named_hues
                if pd.isna(case[value]) or (log and case[value] <= 0):
                    _failed(axes, y, prefix + ("not known" if case.status == "ok" else case.status))
                    continue
                colour, end = COLOURS.get(case.hue, BLUE), case[value] / unit
                axes.plot(end, y, "o", color=colour, markersize=4.5)
                if interval and pd.notna(case[interval[1]]):
                    end = case[interval[1]] / unit
                    axes.plot([case[interval[0]] / unit, end], [y, y], color=colour, linewidth=1.4)
                words = prefix + label(case[value])
                axes.annotate(words, (end, y), (5, 0), **BESIDE)
            if log:
                span = max(high / low, 1.1)
                axes.set(xscale="log", xlim=(low / span**0.06, low * span ** (1 + room)))
                log_ticks(axes.xaxis, *axes.get_xlim())
            else:
                axes.set_xlim(0, high * (1 + room))
            if reference is not None:
                axes.axvline(reference, color="#777777", linewidth=0.9, zorder=1)
            for _, members in list(lines.groupby("band", sort=False))[::2]:
                axes.axhspan(
                    members.index[0] - 0.5, members.index[-1] + 0.5, color="#f3f3f3", zorder=0
                )
            axes.set(title=name, xlabel=axis, ylim=(len(lines) - 0.5, -0.5))
            axes.grid(axis="x")
            axes.tick_params(axis="y", length=0)
        firsts = lines.drop_duplicates("label")
        row[0].set_yticks(firsts.index, firsts.label)
    return figure


def speedups(changes: Mapping[str, Change], title: str, wrong: Collection[str] = ()) -> Figure:
    """Each change's ratio with its interval. Those named in `wrong` get a cross instead."""
    rows = [
        {"label": name, "status": "different-results" if name in wrong else "ok"}
        | {"ratio": math.nan if name in wrong else change.ratio}
        | {"low": change.interval[0], "high": change.interval[1]}
        for name, change in changes.items()
    ]
    axis = "speed-up (x, log scale), with its 95% interval"
    figure = dots(
        pd.DataFrame(rows),
        "ratio",
        title=title,
        axis=axis,
        label=text.ratio,
        interval=("low", "high"),
        panel=None,
        hue=None,
        reference=1,
    )
    assert figure is not None
    return figure


def candidates(results: Mapping[str, Comparison], title: str) -> Figure:
    """Each candidate's speed-up, labelled with what its check found."""
    labelled = {}
    for name, result in results.items():
        doubt = "inconclusive; " if result.verdict == "inconclusive" else ""
        labelled[f"{name}\n({doubt}{result.outcome})"] = result
    wrong = [label for label, result in labelled.items() if result.same_results is False]
    return speedups({label: result.step for label, result in labelled.items()}, title, wrong)


def comparison(result: Comparison) -> Figure:
    """The step and each phase that is at least 0.5% of it."""
    least = 0.005 * (result.step.baseline or 0)
    phases = {
        f"· {name}": change
        for name, change in result.phases.items()
        if len(result.phases) > 1 and max(change.baseline or 0, change.candidate or 0) >= least
    }
    changes = {"step": result.step, **phases}
    baseline, candidate = result.names
    title = f"Speed-up of {candidate} over {baseline}: {result.verdict}"
    if result.same_results is not False:
        title += f"\nOver {result.reach}; {result.outcome}"
    return speedups(changes, title, changes if result.same_results is False else ())


def phase_shares(cases: pd.DataFrame, *, title: str, panel: str | None = "mode") -> Figure | None:
    """Each case's step as a bar of 100%, divided by phase."""
    if cases.empty:
        return None
    labels: Sequence[str] = list(dict.fromkeys(cases.label))
    panels, seconds = _panels(cases, panel), phases_of(cases)
    shares = 100 * seconds.div(seconds.sum(axis=1), axis=0).fillna(0)
    known = [name for name in COLOURS if name in shares]
    shares = shares[
        sorted(shares, key=lambda name: known.index(name) if name in known else len(known) - 1.5)
    ]
    spare = iter([BLUE, BLACK] * len(shares.columns))
    colours = {name: COLOURS.get(name) or next(spare) for name in shares}

    with canvas(title, len(panels), 1.55 + 0.24 * len(labels), sharey=True) as (figure, row):
        for axes, (name, part) in zip(row, panels, strict=True):
            for index, case in part.iterrows():
                y, left = labels.index(case.label), 0.0
                if case.status != "ok":
                    _failed(axes, y, case.status)
                    continue
                for phase, share in shares.loc[index].items():
                    axes.barh(y, share, 0.78, left, color=colours[phase])
                    if share >= 4 * len(panels):
                        axes.text(
                            left + share / 2,
                            y,
                            f"{share:.0f}%",
                            ha="center",
                            va="center",
                            fontsize=8,
                        )
                    left += share
            axes.set(title=name, xlabel="share of the step (%)", xlim=(0, 100))
            axes.tick_params(axis="y", length=0)
        row[0].set_yticks(range(len(labels)), labels)
        row[0].set_ylim(len(labels) - 0.5, -0.5)
        if colours:
            patches = [Patch(color=colour, label=name) for name, colour in colours.items()]
            figure.legend(handles=patches, loc="outside lower center", ncols=len(patches))
    return figure
