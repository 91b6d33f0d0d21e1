"""What a column's name says about its numbers: their title, their unit and their interval."""

import re
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from stepbench import text

Columns = str | Sequence[str] | None  # a column, or several whose values are joined into one label


class Kind(NamedTuple):
    """How to write a value, and the units that an axis may count in, largest first."""

    form: Callable[[Any], str]
    units: tuple[tuple[float, str], ...] = ((1, ""),)


def _number(value: float) -> str:
    if float(value).is_integer():
        return f"{value:,.0f}"
    return f"{value:.1e}" if abs(value) < 1e-3 else text.digits(value)


def _share(value: float) -> str:
    return f"{value:.1%}" if value < 0.0995 else text.percent(value)


PLAIN, SHARE = Kind(_number), Kind(_share, ((0.01, "%"),))
# The first pattern that matches the end of a column's name decides.
KINDS = {
    "flops_per_s": Kind(text.flop_rate, ((1e12, "TFLOP/s"), (1e9, "GFLOP/s"))),
    "bytes_per_s": Kind(lambda value: f"{text.digits(value / 1e9)} GB/s", ((1e9, "GB/s"),)),
    "per_s|throughput": Kind(text.digits),
    "s|seconds": Kind(text.seconds, ((1, "s"), (1e-3, "ms"), (1e-6, "µs"))),
    "memory|bytes": Kind(text.memory, ((2**30, "GiB"), (2**20, "MiB"))),
    "speedup|ratio": Kind(text.ratio, ((1, "x"),)),
    "share|efficiency|mfu": SHARE,
    "accuracy": Kind("{:.1%}".format, ((0.01, "%"),)),
}
RATES = ("throughput", "peak_share", "flops_per_s", "tokens_per_s", "mfu")  # of a case's loop
ENDS = {"median_s": ("low_s", "high_s"), "loop_s": ("loop_low_s", "loop_high_s")}
TITLES = {
    "mfu": "MFU",
    "median_s": "median step",
    "mean_s": "mean step",
    "loop_s": "step",
    "throughput": "samples a second",
    "tokens_per_s": "tokens a second",
    "ops": "operations",
    "bytes": "bytes moved",
    "bytes_per_s": "rate",
    "candidate": "variant",
    "global_batch": "batch in all",
    "rank_memory": "memory of each worker",
}


def kind(column: str) -> Kind:
    return next((k for end, k in KINDS.items() if re.search(f"(^|_)({end})$", column)), PLAIN)


def title(column: str) -> str:
    """Return the words for a column: `phase_forward_s` gives "forward"."""
    words = re.sub(r"^phase_|_s$", "", column.replace("_per_s", " a second"))
    return TITLES.get(column) or words.replace("_", " ").replace("speedup", "speed-up")


def cell(value: Any, column: str = "") -> str:
    """Write one value of a column as text. A missing value is empty."""
    if isinstance(value, tuple | list):
        return ", ".join(cell(item, column) for item in value)
    if pd.isna(value):
        return ""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    return kind(column).form(float(value)) if isinstance(value, Real) else str(value)


def unit(column: str, values: pd.Series) -> tuple[float, str]:
    """Return the size and the name of the unit that suits these values of a column."""
    units, typical = kind(column).units, values.dropna().abs().median()
    return next((each for each in units if typical >= each[0]), units[-1])


def interval(frame: pd.DataFrame, column: str) -> tuple[pd.Series, pd.Series]:
    """Return the ends of a column's interval, which are NaN if it has none.

    They are in `<column>_low` and `<column>_high`, or where a table of cases keeps them. The
    interval of a share that is within 100% ends there.
    """
    if column in RATES and "loop_high_s" in frame:  # It has the interval of the time that it is at.
        work = frame[column] * frame.loop_s.fillna(frame.median_s)
        slow, quick = frame.loop_high_s.fillna(frame.high_s), frame.loop_low_s.fillna(frame.low_s)
        low, high = work / slow, work / quick
    else:
        ends = frame.reindex(columns=ENDS.get(column, (f"{column}_low", f"{column}_high")))
        low, high = (pd.to_numeric(ends[name], errors="coerce").astype(float) for name in ends)
    if kind(column) is SHARE and high.notna().any():
        high = high.mask((high > 1) & (frame[column] <= 1), 1)
    return low, high


def span(low: float, high: float, column: str) -> str:
    """Write an interval as "90.0 to 110 ms", unless an end is missing or both read alike."""
    first, last = cell(low, column), cell(high, column)
    if not (first and last) or first == last:
        return ""
    number, _, first_unit = first.partition(" ")
    if first_unit and last.endswith(f" {first_unit}"):
        first = number
    return f"{first} to {last}"


def notes(frame: pd.DataFrame, column: str) -> pd.Series:
    """Return the doubt about each of a column's numbers, which `<column>_note` holds.

    A rate has that of its step, and a speed-up over a twin that of either time.
    """
    if column in ("speedup", "paired_speedup") and "twin_s_note" in frame:
        either = notes(frame, "paired_s") + notes(frame, "twin_s")
        return either.map(lambda note: note and "times disagree")
    if column in RATES and "loop_s_note" in frame:
        return notes(frame, "loop_s").map(lambda note: note and f"its step was {note}")
    return frame.reindex(columns=[f"{column}_note"]).iloc[:, 0].astype(object).fillna("")


def doubts(frame: pd.DataFrame, column: str) -> list[str]:
    """Return what belongs in brackets after each of a column's numbers: its interval and note."""
    parts = zip(*interval(frame, column), notes(frame, column), strict=True)
    return ["; ".join(filter(None, (span(low, high, column), note))) for low, high, note in parts]


def statuses(frame: pd.DataFrame) -> pd.Series:
    """Return each row's status. A row that has none is `ok`."""
    return frame.reindex(columns=["status"]).status.astype(object).fillna("ok")


def written(frame: pd.DataFrame, columns: Sequence[str] | Mapping[str, str]) -> pd.DataFrame:
    """Return these columns as text, under their titles, which a dict may give.

    A row whose `status` is not `ok` gets no measured numbers. An absent column is left out.
    """
    titles = columns if isinstance(columns, Mapping) else {}
    shown = [name for name in columns if name in frame]

    def write(place: int, name: str) -> list[str]:
        values, measured = frame.iloc[:, place], kind(name) is not PLAIN
        brackets = [""] * len(frame) if name in (*RATES, "median_s") else doubts(frame, name)
        cells = []
        for value, status, bracket in zip(values, statuses(frame), brackets, strict=True):
            hidden = status != "ok" and measured and not isinstance(value, str)
            shown = "" if hidden else cell(value, name)
            cells.append(f"{shown} ({bracket})" if shown and bracket else shown)
        return cells

    cells = {n: write(list(frame).index(name), str(name)) for n, name in enumerate(shown)}
    header = [titles.get(name) or title(str(name)) for name in shown]
    return pd.DataFrame(cells, index=range(len(frame))).set_axis(header, axis=1)


def as_list(columns: Columns) -> list[str]:
    return [columns] if isinstance(columns, str) else list(columns or ())


def labels(frame: pd.DataFrame, columns: Columns) -> pd.Series:
    """Name each row by its values in these columns, as in "resnet50, batch 12"."""

    def word(value: Any, column: str) -> str:
        if isinstance(value, bool | np.bool_):
            return f"{title(column)} {'on' if value else 'off'}"
        if column == "cores" and value == 0:
            return "all cores"
        if isinstance(value, float | np.floating) and np.isfinite(value) and value % 1:
            return f"{title(column)} {value:.7g}"  # Rounding would merge series.
        if isinstance(value, str):  # One of digits alone, such as a shape, needs its title.
            return f"{title(column)} {value}" if re.fullmatch(r"[\d,]+", value) else value
        form = {"size": "{} px", "points": "{} points"}.get(column, f"{title(column)} {{}}")
        return cell(value, column) and form.format(cell(value, column))

    names = as_list(columns)
    rows = frame.reindex(columns=names).astype(object).to_numpy()
    words = [", ".join(filter(None, map(word, row, names))) for row in rows]
    return pd.Series(words, frame.index, dtype=object)
