"""Plain sentences about a DataFrame's rows. Each is empty if there are no rows."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from stepbench import text
from stepbench.report import quantities
from stepbench.results.frame import parameters

NAMING = ("workload", "model", "mode", "precision", "batch", "size", "input", "device", "workers")


def _size(factor: float, percent: bool) -> str:
    if percent:
        return f"{factor - 1:.0%}" if abs(factor - 1) >= 0.0095 else f"{factor - 1:.1%}"
    return f"{factor:.0f}x" if factor >= 9.95 else f"{factor:.1f}x"


def change(speedup: float) -> str:
    """Write a speed-up as "9% faster" or "2.3x slower"."""
    factor = max(speedup, 1 / speedup)
    return f"{_size(factor, factor < 1.5)} {'faster' if speedup >= 1 else 'slower'}"


def changes(low: float, high: float) -> str:
    """Write the interval of a speed-up as "3% slower to 9% faster", or "2.1x to 2.4x slower"."""
    if low < 1 <= high:
        return f"{change(low)} to {change(high)}"
    factors = sorted(max(end, 1 / end) for end in (low, high))
    least, most = (_size(factor, factors[1] < 1.5 or factors[0] < 1.05) for factor in factors)
    return f"{least} to {most} {'faster' if low >= 1 else 'slower'}"


def effect(row: Any) -> str:
    """Say what a row of `to_frame()` found, after its name: "is 9% faster (1% to 16%)"."""
    if row.status == "different-results":
        return "gives different results, so its time says nothing"
    if row.status != "ok":
        return f"could not be measured ({row.status})"
    doubt = "; results unchecked" if pd.isna(row.same_results) else ""
    ends = row.speedup_low, row.speedup_high
    if row.verdict not in ("faster", "slower"):
        outcome = "takes the same time" if row.verdict == "same" else "shows no clear difference"
        return f"{outcome} ({changes(*ends)}{doubt})"
    factor, *bounds = (each if row.speedup > 1 else 1 / each for each in (row.speedup, *ends))
    low, high = (_size(bound, factor < 1.5 or min(bounds) < 1.05) for bound in sorted(bounds))
    return f"is {change(row.speedup)} ({low} to {high}{doubt})"


def effects(comparisons: pd.DataFrame, opening: str, by: Sequence[str] = ()) -> str:
    """Say what each candidate gains over its baseline, in one sentence.

        effects(updates, "For the update alone")

    `by` names the columns that tell the rows of one candidate apart.
    """
    rows = comparisons[comparisons.verdict != "baseline"].reset_index(drop=True)
    if rows.empty:
        return ""
    where = quantities.labels(rows, by).map(lambda label: label and f" ({label})")
    said = [f"{row.candidate}{where[row.Index]} {effect(row)}" for row in rows.itertuples()]
    return f"{opening}, against {text.listed(rows.baseline.unique())}: {'; '.join(said)}."


def checked(comparisons: pd.DataFrame) -> str:
    """Say which candidates gave the baseline's results, which did not, and which are not known."""
    outcomes = {
        False: "DIFFERENT results from the baseline",
        True: "The check found the same results as the baseline's",
        None: "Not checked",
    }
    found: dict[Any, list[str]] = {outcome: [] for outcome in outcomes}
    for name, same in comparisons.groupby("candidate", sort=False).same_results:
        found[False if same.isin([False]).any() else None if same.isna().any() else True] += [name]
    lists = {
        k: "; ".join(n) if "," in "".join(n) else text.listed(n) for k, n in found.items() if n
    }
    return " ".join(f"{outcomes[outcome]}: {names}." for outcome, names in lists.items())


def setting(frame: pd.DataFrame, columns: Sequence[str]) -> str:
    """Name the values that all rows share in these columns: "resnet50, batch 32, 224 px"."""
    frame = frame[ok] if (ok := quantities.statuses(frame) == "ok").any() else frame
    shared = [name for name in columns if name in frame and frame[name].nunique(False) == 1]
    return next(iter(quantities.labels(frame, shared)), "")


def differing(frame: pd.DataFrame, columns: Sequence[str]) -> list[str]:
    """Return those of these columns that tell some rows apart, to label the rows with."""
    return [name for name in columns if name in frame and frame[name].nunique(False) > 1]


def case_names(cases: pd.DataFrame, by: Sequence[str] | None = None) -> pd.Series:
    """Name each case by these columns, and by each other parameter that its workload varies.

    By default the columns are all those in which the cases differ.
    """
    others = list(dict.fromkeys([*NAMING, *parameters(cases)]))
    by = differing(cases, others) if by is None else by
    names = quantities.labels(cases := cases.reset_index(drop=True), by)
    for _, alike in cases.groupby("workload"):
        columns = dict.fromkeys([*by, *differing(alike, others)])
        names[alike.index] = quantities.labels(alike, list(columns))
    return names


def amount(row: pd.DataFrame, column: str) -> str:
    """Give the first row's number with its interval: "100 ms (95.0 to 105 ms)"."""
    value, doubt = quantities.cell(row[column].iloc[0], column), quantities.doubts(row, column)[0]
    return f"{value} ({doubt})" if doubt else value


def extremes(frame: pd.DataFrame, column: str, by: Sequence[str]) -> str:
    """Give a column's range: "from 100 ms (resnet18; 95.0 to 105 ms) to 2.00 s (vgg11; ...)"."""
    rows = frame[quantities.statuses(frame) == "ok"].dropna(subset=column)
    rows = rows.sort_values(column, kind="stable")
    if rows.empty:
        return ""
    least, most = (quantities.cell(rows[column].iloc[end], column) for end in (0, -1))
    brackets = zip(quantities.labels(rows, by), quantities.doubts(rows, column), strict=True)
    names = ["; ".join(filter(None, each)) for each in brackets]
    if least == most:
        return f"{least} ({names[0]})" if len(rows) == 1 else f"{least} in every case"
    return f"from {least} ({names[0]}) to {most} ({names[-1]})"
