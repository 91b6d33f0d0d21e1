"""The look of every figure, and its layout for a wide or a narrow screen."""

import io
import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, cycle
from typing import Any

from matplotlib import colormaps, style, ticker
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Annotation

# Okabe and Ito's palette, which the colour-blind can tell apart.
PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#222222", "#56b4e9", "#d55e00")
BLUE, ORANGE, GREEN, PINK, BLACK, SKY, RED = PALETTE
GREY, DARK_GREY = "#bbbbbb", "#555555"  # Only the second shows as a line on a dark page.
# A precision or a phase has one colour wherever it appears.
COLOURS = {
    "fp32": BLUE,
    "tf32": SKY,
    "fp16": RED,
    "bf16": ORANGE,
    "fp64": BLACK,
    "amp-fp16": PINK,
    "amp-bf16": GREEN,
    "transfer": PINK,
    "aev": PINK,
    "forward": SKY,
    "force": RED,
    "loss": RED,
    "backward": ORANGE,
    "optimizer": GREEN,
    "other": GREY,
    "ideal": DARK_GREY,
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
}
WIDE, NARROW = 9.0, 4.2  # inches
LINE, LETTER = 0.15, 0.075  # the inches that a line of text and a letter take


def colours(names: Iterable[str]) -> dict[str, Any]:
    """Give each name a colour that no other name has, as far as there are colours."""
    names = list(dict.fromkeys(names))
    taken = {COLOURS[name] for name in names if name in COLOURS}
    more = (colormaps["tab20b"](n % 4 + 4 * (n % 5)) for n in range(20))
    spare = cycle(chain((colour for colour in PALETTE if colour not in taken), more))
    return {name: COLOURS.get(name) or next(spare) for name in names}


def _wrapped(words: str, letters: float) -> str:
    return "\n".join(textwrap.fill(line, int(letters)) for line in words.split("\n"))


def _log_ticks(axis: Any, most: int) -> None:
    """Put plain numbers on a log axis, at 1, 2 and 5 where there is room."""
    low, high = sorted(axis.get_view_interval())
    decades = math.log10(high / low)
    steps = (1, 2, 5) if 3 * decades <= most else (1, 3) if 2 * decades <= most else (1,)
    locator = ticker.LogLocator(subs=steps, numticks=99 if len(steps) > 1 else most + 1)
    even = ticker.MaxNLocator(min(most + 1, 8), steps=[1, 2, 5, 10])
    axis.set_major_locator(even if decades < 0.8 else locator)
    axis.set_major_formatter(lambda v, _: f"{v:.0e}" if low < 1e-4 else f"{v:,.10g}")
    axis.set_minor_locator(ticker.NullLocator())


class Plot(Figure):
    """A matplotlib figure that can lay out its panels for either width."""

    title = ""
    columns = 1  # the panels side by side in the wide layout
    rows: Sequence[str] = ()  # the labels down the side, if the panels have a row for each thing
    keys: Sequence[Any] = ()  # the artists in the legend
    extent: tuple[float, float] | None = None  # the x range of the data, if labels stand beside it

    def arrange(self, width: float) -> None:
        """Set the width in inches. A narrow figure stacks its panels and wraps its labels."""
        across = self.columns if width == WIDE else 1
        down = math.ceil(len(self.axes) / across)
        rows = [_wrapped(row, 0.36 * width / LETTER) for row in self.rows]
        row_height = 0.08 + LINE * max((row.count("\n") + 1 for row in rows), default=0)
        panel = 0.75 + len(rows) * row_height if rows else 2.7 if down == 1 else 2.3
        title = _wrapped(self.title, width / 0.094)
        longest = max((len(key.get_label()) for key in self.keys), default=0)
        per_line = max(1, int(width / (0.6 + LETTER * longest)))
        legend = 0.2 * math.ceil(len(self.keys) / per_line)
        with style.context(["default", LOOK]):
            self.set_size_inches(width, down * panel + legend + 0.2 * (title.count("\n") + 2))
            self.suptitle(title, x=0.01, ha="left", fontsize=10.5, fontweight="bold")
            grid = self.add_gridspec(down, across)
            for number, axes in enumerate(self.axes):
                axes.set_subplotspec(grid[number])
                room = (0.8 if not rows or width == WIDE else 0.6) * width / across / LETTER
                axes.set_xlabel(_wrapped(axes.get_xlabel().replace("\n", " "), room))
                if rows:
                    places = [y for y, row in enumerate(rows) if row and not number % across]
                    axes.set_yticks(places, [rows[y] for y in places])
                    axes.set_ylim(len(rows) - 0.5, -0.75)
                    axes.tick_params(axis="y", length=0)
            self.legends.clear()
            if self.keys:
                names = [_wrapped(key.get_label(), width / LETTER - 9) for key in self.keys]
                self.legend(self.keys, names, loc="outside lower center", ncols=per_line)
            self._fit()

    def _fit(self) -> None:
        """Widen the x axis until the labels beside the dots fit, and choose the ticks."""
        for axes in self.axes if self.extent else ():
            axes.set_xlim(self.extent)
            axes.xaxis.set_major_locator(ticker.AutoLocator())
        self._choose_ticks()
        self.get_layout_engine().execute(self)  # type: ignore[union-attr]
        if self.extent:
            scale = self.axes[0].xaxis.get_transform()
            low, high = scale.transform(self.extent)
            for axes in self.axes:
                for label in (each for each in axes.texts if isinstance(each, Annotation)):
                    taken = min(0.8, (label.get_window_extent().width + 12) / axes.bbox.width)
                    high = max(high, low + (scale.transform([label.xy[0]])[0] - low) / (1 - taken))
            for axes in self.axes:
                axes.set_xlim(*scale.inverted().transform([low, high]))
        self._choose_ticks()
        if self.extent:
            self._end_axis(*self.extent)

    def _end_axis(self, low: float, high: float) -> None:
        """End the x axis with the data, so that the room for labels has no numbers under it."""
        for axes in self.axes:
            axes.spines["bottom"].set_bounds(low, high)
            ticks = [tick for tick in axes.get_xticks() if low <= tick <= high]
            if ticks:  # One is enough, as each point is labelled with its value.
                axes.xaxis.set_major_locator(ticker.FixedLocator(ticks))

    def _choose_ticks(self) -> None:
        for axes in self.axes:
            for axis, pixels in ((axes.xaxis, axes.bbox.width / 1.6), (axes.yaxis, 200)):
                fixed = isinstance(axis.get_major_locator(), ticker.FixedLocator)
                if axis.get_scale() == "log" and not fixed:
                    _log_ticks(axis, max(3, int(pixels / 34)))

    def _repr_png_(self) -> bytes:
        """Let a notebook show the figure without pyplot."""
        drawn = io.BytesIO()
        self.savefig(drawn, format="png", dpi=100, facecolor="white")
        return drawn.getvalue()


@contextmanager
def canvas(title: str, panels: int = 1, columns: int = 3) -> Iterator[tuple[Plot, list[Axes]]]:
    """Give a figure and its panels to draw on inside the `with` block, and then lay them out."""
    with style.context(["default", LOOK]):
        figure = Plot(layout="constrained")
        FigureCanvasAgg(figure)
        figure.title, figure.columns = title, min(panels, columns, 4)
        yield figure, list(figure.subplots(panels, squeeze=False).flat)
    figure.arrange(WIDE)
