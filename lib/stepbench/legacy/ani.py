"""What the force-training notebook and the summary draw and say. None is a part not measured."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from stepbench import places, text
from stepbench.legacy import figures
from stepbench.legacy.claims import between, claim
from stepbench.report.run import Run
from stepbench.results.comparison import Comparison, Comparisons
from stepbench.results.frame import PHASE

ENERGY, FORCE = "energy", "energy+force"
REFERENCE, FUSED, FREE = "reference", "fused", "free AEV"
REFERENCE_INPUTS, FUSED_INPUTS = "reference, inputs=", "fused, inputs="
PHASES = ["aev", "forward", "force", "backward", "optimizer", "other"]
COLOURS = {"reference": figures.BLACK, "fused": figures.ORANGE, "free": figures.SKY}

Steps = Mapping[tuple[str, int], Comparisons | None]  # by target and batch
Curves = Mapping[tuple[str, str], pd.DataFrame | None]  # by back end and target
Facts = Mapping[str, Any] | None


def published() -> pd.DataFrame:
    rows = pd.read_csv(places.shipped("data") / "published" / "torchani_epoch_phases.csv")
    rows = rows.rename(columns={"aev": "variant"}).replace({"variant": {"pytorch": REFERENCE}})
    rows = rows.rename(columns=lambda name: name.removesuffix("_s"))
    rows["where"] = rows.gpu.str.split(n=1).str[1]
    order = ["where", "target", "variant"]
    return rows.sort_values(order, ascending=[True, True, False], ignore_index=True)


def data_finding(data: Facts) -> str:
    if data is None:
        return ""
    return (
        f"The data: {data['summary']}. A conformer has {data['atoms']:.1f} atoms on average. "
        f"An epoch is {data['training']:,.0f} conformers."
    )


def epoch_table(steps: Steps, data: Facts) -> pd.DataFrame:
    """Seconds an epoch, in all and by phase. Ours is the step times the batches in an epoch."""
    rows = []
    for (target, batch), results in steps.items():
        if results is None or data is None:
            continue
        first = next(iter(results.values()))
        sides = [(REFERENCE, first, "baseline"), *((n, r, "candidate") for n, r in results.items())]
        for variant, result, side in sides:
            changes = {"epoch": result.step, **result.phases}
            seconds = {name: getattr(change, side) for name, change in changes.items()}
            rows.append(
                {"where": "here", "target": target, "batch": batch, "variant": variant}
                | {name: s * data["training"] / batch for name, s in seconds.items() if s}
                | {"memory": getattr(result.memory, side)}
                | {"wrong": side == "candidate" and result.same_results is False}
            )
    table = pd.concat([pd.DataFrame(rows), published().assign(wrong=False)], ignore_index=True)
    table["gain"] = (
        table.groupby(["where", "target", "batch"]).epoch.transform("first") / table.epoch
    )
    return table


def epoch_cells(steps: Steps, data: Facts) -> pd.DataFrame:
    def decimals(row: pd.Series) -> int:
        return max(2, 2 - math.floor(math.log10(row.epoch)))

    columns = [*PHASES, "epoch"]
    return pd.DataFrame(
        {"batch": f"{row['where']}, {row.batch}", "trained on": row.target, "variant": row.variant}
        | {name: f"{row[name]:.{decimals(row)}f}" if row[name] > 0 else "" for name in columns}
        | {"speed-up": "different results" if row.wrong else text.ratio(row.gain)}
        | {
            "memory": text.memory(row.memory)
            if row["where"] == "here"
            else f"({row.gpu_memory_mb:,.0f} MB)"
        }
        for _, row in epoch_table(steps, data).iterrows()
    ).rename(columns={"aev": "AEV", "epoch": "epoch (s)"})


def phase_split(steps: Steps, data: Facts) -> Figure | None:
    rows = epoch_table(steps, data).query("target == @FORCE and variant != @FREE")
    phases = rows[PHASES].rename(columns=PHASE.format)
    labels = [f"{r.where}, batch {r.batch}: {r.variant}" for r in rows.itertuples()]
    status = ["different-results" if wrong else "ok" for wrong in rows.wrong]
    title = "Where a step on energies and forces goes"
    return figures.phase_shares(phases.assign(label=labels, status=status), title=title, panel=None)


def speedups(steps: Steps) -> Figure | None:
    results = {
        f"{target}, batch {batch}: {name}": result
        for (target, batch), compared in steps.items()
        for name, result in (compared or {}).items()
    }
    if not results:
        return None
    title = "ANI-1x training: speed-up over the reference AEV with a plain backward()"
    return figures.candidates(results, title)


def _published_gain(target: str) -> str:
    epochs = published().query("target == @target").pivot(index="where", columns="variant").epoch
    gains = epochs[REFERENCE] / epochs[FUSED]
    return text.listed(f"{gain:.1f}x on a {gpu}" for gpu, gain in gains.items())


def _ceiling(free: Comparison) -> str:
    return f"An AEV that cost nothing would give {text.ratio(free.speedup)} over {free.names[0]}."


def step_findings(steps: Steps) -> list[str]:
    found = []
    for (target, batch), results in steps.items():
        if results is None:
            continue
        words = [f"Training ANI-1x on {target} at batch {batch},"]
        if FUSED in results:
            words.append(f"the fused AEV {claim(results[FUSED])};")
        else:
            words.append("no fused AEV was measured;")
        words.append(f"TorchANI's gained {_published_gain(target)}.")
        if REFERENCE_INPUTS in results:
            words.append(f"backward(inputs=...) alone {claim(results[REFERENCE_INPUTS])}.")
        if FUSED_INPUTS in results:
            both = between(results, REFERENCE_INPUTS, FUSED_INPUTS)
            words.append(
                f"With it on both sides, fused {claim(both).replace(REFERENCE_INPUTS, REFERENCE)}."
            )
        found.append(" ".join([*words, _ceiling(results[FREE])]))
    return found


def gradient_finding(gaps: Facts) -> str:
    if gaps is None:
        return ""
    worst = max(math.inf if gap is None else gap for gap in gaps.values())
    verdict = "the same weight gradients" if worst < 1e-4 else "DIFFERENT weight gradients"
    return (
        f"The back ends give {verdict} in float32: over both targets and both kinds of backward, "
        f"no layer differs by more than {worst:.1e} of its norm."
    )


def learning(curves: Curves) -> Figure | None:
    if all(curve is None for curve in curves.values()):
        return None
    panels = {
        "loss": ("training loss", "Hartree²"),
        "energy_rmse": ("held-out energy error", "RMSE (kcal/mol)"),
        "force_rmse": ("held-out force error", "RMSE (kcal/mol/Å)"),
    }
    with figures.canvas("Learning with each back end and target", len(panels)) as (figure, row):
        for (backend, target), curve in curves.items():
            if curve is None:
                continue
            look: Any = {"color": figures.ORANGE if target == FORCE else figures.BLUE}
            if backend == REFERENCE:
                look = {"color": figures.BLACK, "linestyle": "", "fillstyle": "none"}
                look |= {
                    "marker": "o" if target == FORCE else "s",
                    "markevery": 1 + len(curve) // 25,
                }
            for axes, (column, (title, unit)) in zip(row, panels.items(), strict=True):
                values = curve[column].astype(float)
                axes.plot(
                    curve.index + 1, values, label=f"{backend}, {target}", **{"marker": ".", **look}
                )
                axes.set(title=title, xlabel="epoch", ylabel=unit)
                axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        row[0].set_yscale("log")
        for axes in row[1:]:
            axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        figure.legend(handles=row[0].lines, loc="outside lower center", ncols=len(curves))
    return figure


def learning_finding(curves: Curves, data: Facts) -> str:
    ends = {t: c.astype(float).iloc[-1] for (_, t), c in curves.items() if c is not None}
    if len(ends) < 2 or data is None:
        return ""
    epochs = max(len(curve) for curve in curves.values() if curve is not None)
    return (
        f"After {text.count(epochs, 'epoch')}, the held-out force error is "
        f"{text.digits(ends[FORCE].force_rmse)} kcal/mol/Å with forces in the loss and "
        f"{text.digits(ends[ENERGY].force_rmse)} without; predicting no force at all gives "
        f"{text.digits(data['force_rms'])}."
    )


def curve_finding(curves: Curves) -> str:
    ours, theirs = curves.get((FUSED, FORCE)), curves.get((REFERENCE, FORCE))
    if ours is None or theirs is None:
        return ""
    columns = ["loss", "energy_rmse", "force_rmse"]
    gaps = (ours[columns].astype(float) / theirs[columns].astype(float) - 1).abs()
    gaps = gaps.max(axis=1, skipna=False)
    return (
        f"The back ends' curves on {FORCE} differ by {gaps.iloc[0]:.0e} of their values after the "
        f"first epoch, and by at most {gaps.max(skipna=False):.0e}."
    )


def scaling(cases: pd.DataFrame) -> Figure | None:
    if (ok := cases[cases.status == "ok"]).empty:
        return None
    kind = ok.memory_kind.iloc[0]
    panels = {
        "step time (ms)": 1e3 * ok.median_s,
        "conformers a second": ok.throughput,
        f"peak memory (MiB, {kind})": ok.peak_memory.astype(float) / 2**20,
    }
    title = "Training on energies and forces against batch size, with backward(inputs=...)"
    with figures.canvas(title, len(panels)) as (figure, row):
        for axes, (name, values) in zip(row, panels.items(), strict=True):
            for backend, part in ok.groupby("backend", sort=False):
                label, style = (FREE, "--") if backend == "free" else (backend, "-")
                look: Any = {"color": COLOURS[backend], "label": label}
                axes.plot(
                    part.batch.astype(int), values[part.index], f"o{style}", markersize=4, **look
                )
            axes.set(title=name, xlabel="batch (conformers)", xscale="log", yscale="log")
            figures.log_ticks(axes.xaxis, *axes.get_xlim())
            figures.log_ticks(axes.yaxis, *axes.get_ylim())
            axes.grid()
        figure.legend(handles=row[0].lines, loc="outside lower center", ncols=3)
    return figure


def scaling_finding(cases: pd.DataFrame) -> str:
    if (ok := cases[cases.status == "ok"]).empty:
        return ""
    table = ok.pivot(index="batch", columns="backend", values=["median_s", "peak_memory"]).dropna()
    if table.empty or not set(COLOURS) <= set(ok.backend):
        return ""
    times, memory = table.median_s.iloc[-1], table.peak_memory.iloc[-1]
    return (
        f"At batch {table.index[-1]:,} the fused step takes {text.seconds(times.fused)} and "
        f"{text.memory(memory.fused)}, the reference {text.seconds(times.reference)} and "
        f"{text.memory(memory.reference)}, and one with a free AEV {text.seconds(times.free)}."
    )


def stored_steps(run: Run, device: str) -> Steps:
    parts = [entry.part.split() for entry in run.entries(f"ani {device} step")]
    keys = sorted(((part[3], int(part[4])) for part in parts), key=lambda key: key[::-1])
    return {key: run.comparison(f"ani {device} step {key[0]} {key[1]}") for key in keys}
