"""What the scaling notebook and the summary draw and say."""

from collections.abc import Mapping
from statistics import geometric_mean
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from stepbench import text
from stepbench.experiments.largest_batch import largest_batch as largest_batch
from stepbench.experiments.profiling import Profile
from stepbench.legacy import figures, published
from stepbench.report.run import Run
from stepbench.results.frame import PHASE, with_rate_interval

NEAR = 0.9  # of the best throughput
COLOURS = [figures.BLUE, figures.ORANGE, figures.GREEN, figures.PINK, figures.BLACK, figures.SKY]


def _series(cases: pd.DataFrame, by: list[str]) -> dict[str, pd.DataFrame]:
    """The finished cases, under labels that say what differs between the series."""
    done = cases[cases.status == "ok"]
    if done.empty:
        return {}
    forms = {"size": "{:.0f} px", "batch": "batch {:.0f} each", "total": "batch {:.0f} in all"}
    by = [
        c
        for c in ["model", "precision", "size", *by]
        if c == "model" or c in by or done[c].nunique() > (c != "size")
    ]
    return {
        ", ".join(forms.get(c, "{}").format(v) for c, v in zip(by, key, strict=True)): part
        for key, part in done.groupby(by, sort=False)
    }


def knee(part: pd.DataFrame) -> Any:
    """The case with the smallest batch that comes near the best throughput."""
    return part[part.throughput >= NEAR * part.throughput.max()].sort_values("batch").iloc[0]


def by_batch(cases: pd.DataFrame) -> Figure | None:
    if not (series := _series(cases, ["mode"])):
        return None
    panels = {
        "samples a second": ("throughput", 1),
        "step time (ms)": ("median_s", 1e3),
        "peak memory (MiB)": ("peak_memory", 2**-20),
    }
    title = f"Against batch size: {cases.device_name.dropna().iloc[0]}"
    with figures.canvas(title, len(panels), 3.4) as (figure, row):
        for axes, (name, (column, unit)) in zip(row, panels.items(), strict=True):
            for number, (label, part) in enumerate(series.items()):
                part, colour = part.sort_values("batch"), COLOURS[number % len(COLOURS)]
                batches, at = part.batch.astype(float), knee(part)
                axes.plot(
                    batches, unit * part[column], "o-", color=colour, label=label, markersize=4
                )
                axes.plot(
                    at.batch, unit * at[column], "o", color=colour, markersize=11, fillstyle="none"
                )
                if column != "peak_memory":
                    ends = unit * part.low_s, unit * part.high_s
                    if column == "throughput":
                        rates = with_rate_interval(part, column)
                        ends = rates.low, rates.high
                    axes.vlines(batches, *ends, color=colour, linewidth=1)
            axes.set(title=name, xlabel="batch", xscale="log", yscale="log")
            ticks = sorted({int(batch) for batch in cases.batch})
            axes.set_xticks(ticks, map(str, ticks), fontsize=9 if len(ticks) < 9 else 7)
            axes.set_xticks([], minor=True)
            figures.log_ticks(axes.yaxis, *axes.get_ylim())
            axes.grid()
        figure.legend(handles=row[0].lines[::2], loc="outside lower center", ncols=4)
    return figure


def knee_findings(cases: pd.DataFrame) -> list[str]:
    found = []
    for label, part in _series(cases, ["mode"]).items():
        if len(part) > 1:
            at, first = knee(part), part.sort_values("batch").iloc[0]
            where = "is still rising at" if at.batch == part.batch.max() else "levels off at"
            gain = (
                f", {text.ratio(at.throughput / first.throughput)} that of batch {first.batch:.0f}"
            )
            found.append(
                f"Throughput ({label}) {where} batch {at.batch:.0f}: {text.digits(at.throughput)} "
                f"samples a second{gain * bool(at.batch > first.batch)}."
            )
    return found


def profile_of(found: Mapping[str, Any] | None) -> Profile | None:
    return None if found is None else Profile(**found)


def profile_cells(profile: Profile) -> pd.DataFrame:
    header, *rows = profile.rows()
    return pd.DataFrame(rows, columns=header)


def strong_of(cases: pd.DataFrame) -> pd.DataFrame:
    """The cases whose whole batch is the smallest one that the most workers had."""
    totals = cases.batch * cases.workers
    return cases[totals == totals[cases.workers == cases.workers.max()].min()]


def _scalings(weak: pd.DataFrame, strong: pd.DataFrame) -> dict[str, dict[str, pd.DataFrame]]:
    total = strong.assign(total=strong.batch * strong.workers)
    found = {"weak": _series(weak, ["batch"]), "strong": _series(total, ["total"])}
    return {
        kind: {
            label: part.assign(gain=part.throughput / part.throughput[part.workers == 1].iloc[0])
            for label, part in series.items()
            if len(part) > 1 and (part.workers == 1).any()
        }
        for kind, series in found.items()
    }


def by_workers(weak: pd.DataFrame, strong: pd.DataFrame) -> Figure | None:
    if not any((scalings := _scalings(weak, strong)).values()):
        return None
    counts = sorted({int(n) for n in (*weak.workers, *strong.workers)})
    titles = "weak: the batch is fixed for each worker", "strong: the batch is fixed overall"
    with figures.canvas("Training under DistributedDataParallel", 2, sharey=True) as (figure, row):
        for axes, title, series in zip(row, titles, scalings.values(), strict=True):
            axes.plot(counts, counts, "--", color=figures.GREY, label="ideal")
            for number, (label, part) in enumerate(series.items()):
                part, colour = part.sort_values("workers"), COLOURS[number % len(COLOURS)]
                workers, work = part.workers.astype(int), part.gain * part.median_s
                axes.plot(workers, part.gain, "o-", color=colour, label=label)
                axes.vlines(workers, work / part.high_s, work / part.low_s, color=colour)
            axes.set(title=title, xlabel="workers", xticks=counts, ylim=(0, 1.15 * counts[-1]))
            axes.legend(loc="upper left")
            axes.grid()
        row[0].set_ylabel("throughput over one worker's (x)")
    return figure


def worker_findings(weak: pd.DataFrame, strong: pd.DataFrame) -> list[str]:
    found = []
    for kind, series in _scalings(weak, strong).items():
        for label, part in series.items():
            last = part.sort_values("workers").iloc[-1]
            words = f"In {kind} scaling ({label}), {last.workers} workers give "
            words += f"{text.ratio(last.gain)} the throughput of one."
            if kind == "weak" and pd.notna(last.efficiency):
                words += f" Within one launch, the efficiency is {text.percent(last.efficiency)}."
            if pd.notna(last.communication_s):
                share = text.percent(last.communication_s / last.median_s)
                words += f" Communication that is not hidden takes {share} of their step."
            found.append(words)
    return found


def worker_cells(cases: pd.DataFrame) -> pd.DataFrame:
    def cells(case: Any) -> dict[str, str]:
        named = {"model": case.model, "precision": case.precision}
        named |= {"workers": f"{case.workers}", "batch each": f"{case.batch}"}
        if case.status != "ok":
            return named | {"notes": f"{case.status}: {case.reason}"}
        memory = case.rank_memory if isinstance(case.rank_memory, tuple) else [case.peak_memory]
        return named | {
            "step": text.seconds(case.median_s),
            "samples/s": text.digits(case.throughput),
            "efficiency": text.percent(case.efficiency) if case.workers > 1 else "",
            "communication": text.seconds(case.communication_s) if case.workers > 1 else "",
            "memory of each rank": ", ".join(map(text.memory, memory)),
            "notes": case.cautions if pd.notna(case.cautions) else "",
        }

    return pd.DataFrame(map(cells, cases.drop_duplicates("file").itertuples())).fillna("")


def classic_cells(cases: pd.DataFrame) -> pd.DataFrame:
    """Geometric means over the models that finished on every number of GPUs."""
    rows = []
    for (mode, precision), part in cases[cases.status == "ok"].groupby(["mode", "precision"]):
        rates = part.pivot(index="model", columns="workers", values="throughput").dropna()
        means = {
            text.count(n, "GPU"): f"{text.digits(geometric_mean(rates[n]))} images/s"
            for n in rates
            if len(rates)
        }
        rows.append({"mode": mode, "precision": precision, "models": f"{len(rates)}", **means})
    return pd.DataFrame(rows).fillna("")


def dgx_seconds(cases: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """For each precision, by batch and GPUs, without the copy to the device."""
    return {
        precision: part.assign(seconds=part.median_s - part[PHASE.format("transfer")]).pivot(
            index="global_batch", columns="workers", values="seconds"
        )
        for precision, part in cases[cases.status == "ok"].groupby("precision")
    }


def dgx_cells(cases: pd.DataFrame) -> pd.DataFrame:
    """Ours and the published table, each with speed-ups."""
    tables = [
        published.dgx_cells(published.dgx_seconds(published.load())).assign(where="published, fp32")
    ]
    for precision, seconds in dgx_seconds(cases).items():
        tables.append(published.dgx_cells(seconds).assign(where=f"here, {precision}"))
    return pd.concat(tables).fillna("").set_index("where").reset_index()


def findings(run: Run, device: str) -> list[str]:
    batch, weak, strong = (
        run.cases(f"scaling {device} {part}") for part in ("batch", "weak", "strong")
    )
    return [*knee_findings(batch), *worker_findings(weak, strong_of(pd.concat([weak, strong])))[:1]]
