"""What the ODE notebook and the summary draw and say. None is a part not measured."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from stepbench import text
from stepbench.legacy import figures
from stepbench.legacy.claims import between, claim
from stepbench.report.run import Run
from stepbench.results.comparison import Comparison, Comparisons

LOOP, BATCHED, REBUILT, ON_DEVICE = "the loop", "batched", "the rebuilt grid", "the device"
AIM = 1e-5
METHODS = {
    "adam": ("Adam", figures.ORANGE),
    "lbfgs": ("L-BFGS", figures.PINK),
    "lm": ("Levenberg-Marquardt", figures.GREEN),
    "solve": ("solve", figures.BLUE),
    "solve_ivp": ("scipy's solve_ivp", figures.BLACK),
}

Steps = Mapping[tuple[str, int], Comparisons | None]  # by problem and points
Curves = Mapping[tuple[str, str, str], pd.DataFrame | None]  # by problem, precision and method
Facts = Mapping[str, Any] | None


def pairs_of(steps: Steps, change: str) -> dict[str, Comparison]:
    found = {}
    for (problem, points), results in steps.items():
        if results is not None:
            placed = ON_DEVICE if ON_DEVICE in results else BATCHED
            sides = {
                "batch": (LOOP, BATCHED),
                "grid": (REBUILT, placed),
                "device": (BATCHED, ON_DEVICE),
            }
            if sides[change][1] in results:
                found[f"{problem}, {points:,} points"] = between(results, *sides[change])
    return found


def gains(steps: Steps, change: str) -> Figure | None:
    title = {
        "batch": "An Adam step on the CPU: f batched, over f called in a loop",
        "grid": "An Adam step: the grid placed once, over the grid rebuilt and moved every time",
        "device": "A batched Adam step: the device over the CPU",
    }[change]
    if not (pairs := pairs_of(steps, change)):
        return None
    return figures.candidates(pairs, title)


def batch_finding(steps: Steps) -> str:
    if not (pairs := pairs_of(steps, "batch")):
        return ""
    ordered = sorted(pairs, key=lambda name: pairs[name].speedup)
    wrong = [name for name in ordered if pairs[name].same_results is False]
    names = dict.fromkeys(wrong or [ordered[-1], ordered[0]])
    said = "; ".join(f"for {name}, it {claim(pairs[name])}" for name in names)
    return f"Batching an ODE's right-hand side on the CPU: {said}."


def grid_finding(steps: Steps) -> str:
    if not (pairs := pairs_of(steps, "grid")):
        return ""
    clear = [n for n, result in pairs.items() if result.verdict not in ("same", "inconclusive")]
    if not clear:
        costs = [
            (r.phases["transfer"].baseline or 0) / (r.step.baseline or 1) for r in pairs.values()
        ]
        return (
            "Placing the grid once gains nothing that shows in the step's time on this device: "
            f"rebuilding and moving it takes at most {max(costs):.1%} of a step."
        )
    said = "; ".join(f"for {name}, it {claim(pairs[name])}" for name in clear)
    return f"Placing the grid once shows in {len(clear)} of {len(pairs)} comparisons: {said}."


def device_findings(steps: Steps) -> list[str]:
    return [
        f"For {name}, the device {claim(result).replace(BATCHED, 'the CPU')}."
        for name, result in pairs_of(steps, "device").items()
    ]


def transfer_finding(counts: Facts) -> str:
    if counts is None:
        return ""
    return (
        "On the meta device, which is sent what a GPU would be, a step makes "
        f"{text.count(int(counts['rebuilt']), 'transfer')} with the grid rebuilt and "
        f"{counts['placed']:.0f} with it placed once."
    )


def count_cells(steps: Steps, counts: Facts) -> pd.DataFrame:
    def whole(value: float | None) -> str:
        return text.MISSING if value is None else f"{value:,.0f}"

    rows = []
    for (problem, points), results in steps.items():
        if results is None:
            continue
        times = {name: result.step.candidate for name, result in results.items()}
        for name, side in results.details["sides"].items():
            rows.append(
                {
                    "problem": problem,
                    "points": f"{points:,}",
                    "f": "batched" if side["params"]["ode_batch_eval"] else "loop",
                    "grid": side["params"]["grid"],
                    "on": side["device"],
                    "step": text.seconds(times.get(name, results[BATCHED].step.baseline)),
                    "calls of f": whole((counts or {}).get(f"{problem} {points} {name}")),
                    "operations": whole(side["ops"]),
                    "allocations": whole(side["allocations"]),
                    "transfers": whole(side["transfers"]),
                }
            )
    return pd.DataFrame(rows)


def _solved(found: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    problems: dict[str, dict[str, Any]] = {}
    for name, value in found.items():
        problem, key = name.split()
        problems.setdefault(problem, {})[key] = value
    return problems


def solutions(found: Facts) -> Figure | None:
    if found is None:
        return None
    problems = _solved(found)
    title = "solve (lines) against the true solutions (circles), and the difference"
    with figures.canvas(title, len(problems), 4.2, rows=2, sharex="col") as (figure, panels):
        columns = zip(panels, panels[len(problems) :], problems.items(), strict=False)
        for top, bottom, (name, each) in columns:
            times, truth, values = (np.array(each[k], float) for k in ("times", "truth", "values"))
            for part, colour in zip(
                range(truth.shape[1]), (figures.BLUE, figures.RED), strict=False
            ):
                top.plot(times, values[:, part], color=colour)
                top.plot(times[::20], truth[::20, part], "o", color=colour, fillstyle="none")
                gaps = abs(values - truth)[:, part]
                bottom.plot(times, np.where(gaps > 0, gaps, np.nan), color=colour, linewidth=0.9)
            top.set(title=name)
            bottom.set(xlabel="t", yscale="log", ylim=(1e-17, 1e-3))
            bottom.grid(axis="y")
        panels[0].set_ylabel("u")
        panels[len(problems)].set_ylabel("absolute error")
    return figure


def _small(value: float | None) -> str:
    return f"{value:.1e}" if value is not None and math.isfinite(value) else text.MISSING


def solution_cells(found: Facts) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "problem": name,
            "largest error": _small(each["error"]),
            "its own estimate": _small(each["estimate"]),
            "pieces": f"{each['pieces']:.0f}",
            "converged": f"no: {each['reason']}" if each["reason"] else "yes",
        }
        for name, each in _solved(found or {}).items()
    )


def timed(curves: Curves) -> pd.DataFrame:
    """A row for each error, with the time that it took to get there. Evaluating is left out."""
    parts = []
    for (problem, precision, method), curve in curves.items():
        if curve is not None:
            seconds = curve.seconds - curve.phase_evaluate_s
            if not method.startswith("solve"):
                seconds = seconds.groupby(curve.seed).cumsum()
            error = curve.error.astype(float).fillna(math.inf)
            names = {"problem": problem, "precision": precision, "method": method}
            parts.append(curve.assign(seconds=seconds, error=error, **names))
    columns = ["problem", "precision", "method", "seed", "seconds", "error"]
    return pd.concat(parts)[columns] if parts else pd.DataFrame(columns=columns)


def _widest(rows: pd.DataFrame) -> pd.DataFrame:
    """The widest precision that the networks ran in, and the classical solver."""
    precision = "fp64" if "fp64" in set(rows.precision[rows.method != "solve_ivp"]) else "fp32"
    return rows[(rows.precision == precision) | (rows.method == "solve_ivp")]


def accuracy(curves: Curves) -> Figure | None:
    if (rows := _widest(timed(curves))).empty:
        return None
    title = f"Error against wall time, in {rows.precision.min()}: a line for each initialisation"
    with figures.canvas(title, rows.problem.nunique(), 3.8, sharey=True) as (figure, row):
        lines = {}
        for axes, (problem, part) in zip(row, rows.groupby("problem", sort=False), strict=True):
            for (method, _), curve in part.groupby(["method", "seed"], sort=False):
                label, colour = METHODS[method]
                look: Any = {"color": colour, "label": label, "linewidth": 0.9, "markersize": 3}
                style = "o" if method == "solve" else "o-"
                (lines[method],) = axes.plot(1e3 * curve.seconds, curve.error, style, **look)
            axes.axhline(AIM, color="#777777", linewidth=0.9, linestyle="--", zorder=1)
            axes.set(title=problem, xlabel="wall time (ms)", xscale="log", yscale="log")
            figures.log_ticks(axes.xaxis, *axes.get_xlim())
            axes.grid()
        row[0].set_ylabel("largest error on 1,001 points")
        figure.legend(handles=list(lines.values()), loc="outside lower center", ncols=len(lines))
    return figure


def standings(rows: pd.DataFrame) -> pd.DataFrame:
    """Medians over seeds: the time to AIM (infinite if never), the least error, time spent."""
    keys = ["problem", "precision", "method"]
    rows = rows.assign(to_aim=rows.seconds.where(rows.error <= AIM))
    seeds = rows.groupby([*keys, "seed"], sort=False).agg(
        to_aim=("to_aim", "first"), error=("error", "min"), spent=("seconds", "max")
    )
    seeds = seeds.astype(float).fillna({"to_aim": math.inf})
    return seeds.groupby(keys, sort=False).median().reset_index()


def _to_aim(row: Any) -> str:
    reached = math.isfinite(row.to_aim)
    return text.seconds(row.to_aim) if reached else f"over {text.seconds(row.spent)}"


def standing_cells(curves: Curves) -> pd.DataFrame:
    cells: dict[tuple[str, str], dict[str, str]] = {}
    for row in standings(timed(curves)).itertuples():
        line = cells.setdefault(
            (row.problem, row.method), {"problem": row.problem, "method": METHODS[row.method][0]}
        )
        line[f"time to {AIM:g}, {row.precision}"] = _to_aim(row)
        line[f"least error, {row.precision}"] = _small(row.error)
    return pd.DataFrame(cells.values()).fillna("")


def accuracy_findings(curves: Curves) -> list[str]:
    found = []
    for problem, part in standings(_widest(timed(curves))).groupby("problem", sort=False):
        rows = list(part.sort_values("to_aim", kind="stable").itertuples())
        times = text.listed(f"{METHODS[row.method][0]} {_to_aim(row)}" for row in rows)
        wins = rows[0].method == "solve_ivp" and math.isfinite(rows[0].to_aim) and len(rows) > 1
        verdict = " The classical solver wins." * wins
        found.append(f"To solve the {problem} ODE within {AIM:g}: {times}.{verdict}")
    return found


def precision_finding(curves: Curves) -> str:
    table = standings(timed(curves)).pivot(index=["problem", "method"], columns="precision")
    if not {("error", "fp32"), ("error", "fp64")} <= set(table):
        return ""
    if (least := table.error.dropna().groupby("problem").min()).empty:
        return ""
    said = (f"{_small(r.fp32)} against {_small(r.fp64)} on {r.Index}" for r in least.itertuples())
    return f"The least error of any network in fp32, against fp64: {text.listed(said)}."


def stored_steps(run: Run, device: str) -> Steps:
    parts = {entry.part: entry.part.split()[3:] for entry in run.entries(f"ode {device} step")}
    return {(problem, int(n)): run.comparison(part) for part, (problem, n) in parts.items()}


def stored_curves(run: Run, device: str) -> Curves:
    parts = {entry.part: entry.part.split()[3:] for entry in run.entries(f"ode {device} race")}
    return {(a, b, c): run.series(part) for part, (a, b, c) in parts.items()}
