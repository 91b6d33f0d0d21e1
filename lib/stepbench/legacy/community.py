"""What the notebook on the community's results draws and says."""

import re
from collections.abc import Mapping
from statistics import geometric_mean
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from stepbench import text
from stepbench.legacy import figures
from stepbench.results import auditing, catalogue
from stepbench.results.difference import difference
from stepbench.results.foreign.classic import IN_DOUBT

BATCH = 12
CASE = ["model", "mode"]
COLOURS = [figures.BLUE, figures.ORANGE, figures.GREEN, figures.PINK, figures.BLACK, figures.SKY]


def _label(run: str, card: str) -> str:
    """The card, and what the path says beyond it."""
    source, *folders = re.sub(r"_\d+_gpus", "", run).split("/")
    plain = re.compile(r"(\w*_)?results|data|AMD", re.IGNORECASE)
    numbers = re.findall(r"\d{3,}", card)
    extra = [
        folder
        for folder in folders
        if not (plain.fullmatch(folder) or catalogue.same_card(folder, card))
        and not any(number in folder for number in numbers)
    ]
    short = re.sub(r"NVIDIA |GeForce |Tesla |Radeon | with| Design", "", card)
    return f"{short} ({', '.join([source, *extra])})"


def arrange(table: pd.DataFrame, findings: pd.DataFrame) -> pd.DataFrame:
    """The torchvision cases with a `label` for each run, and `why` one is left out of rankings."""
    rows = table[(table.workload == "cnn") & (table.timed_region == catalogue.COPY_AND_STEP)]
    runs = rows[["run", "device_name"]].drop_duplicates()
    labels = pd.Series([_label(*run) for run in runs.to_numpy()], runs.index, dtype=object)
    turn = labels.groupby(labels).cumcount()
    runs = runs.assign(label=labels + turn.map(lambda n: f" #{n + 1}" * (n > 0)))
    wrong = findings[findings.severity == auditing.WRONG].rows.explode()
    why = pd.Series("", rows.index).mask(
        rows.batch != BATCH, rows.batch.map("at batch {:.0f}".format)
    )
    why = why.mask(rows.batch.isna(), "its batch is not known")
    why = why.mask(rows.cautions.astype(str).str.contains(IN_DOUBT), IN_DOUBT)
    why = why.mask(rows.index.isin(wrong), "the audit calls it wrong")
    return rows.assign(why=why).merge(runs, on=["run", "device_name"])


def _times(rows: pd.DataFrame, precision: str = "fp32") -> pd.DataFrame:
    """A column for each run, on one GPU."""
    rows = rows[(rows.why == "") & (rows.workers == 1) & (rows.precision == precision)]
    return rows.pivot_table("median_s", CASE, "label")


def common_ground(rows: pd.DataFrame) -> pd.DataFrame:
    """The cases that nearly every run has."""
    times = _times(rows)
    return times[times.notna().mean(axis=1) >= 0.95].dropna(axis=1, how="all")


def _dots(rows: list[dict[str, Any]], title: str, axis: str) -> Figure | None:
    options: Any = {"panel": None, "hue": None, "reference": 1, "interval": ("low", "high")}
    axis += " (x, log scale):\ngeometric mean, and the range over the cases"
    return figures.dots(
        pd.DataFrame(rows), "speed", title=title, axis=axis, label=text.ratio, **options
    )


def _spread(label: str, ratios: pd.Series) -> dict[str, Any]:
    speeds = {"speed": geometric_mean(ratios), "low": ratios.min(), "high": ratios.max()}
    return {"label": label, "status": "ok", **speeds}


def _ranked(times: pd.DataFrame, own: Mapping[str, pd.DataFrame]) -> list[dict[str, Any]]:
    if times.empty:
        return []
    typical = times.dropna(axis=1).median(axis=1)
    found = []
    for label in times:
        if len(ratios := (typical / times[label]).dropna()):
            some = f", {len(ratios)} of {len(times)} cases" * (len(ratios) < len(times))
            found.append(_spread(label + some, ratios))
    for name, cases in own.items():
        shared = cases[(cases.batch == BATCH) & (cases["size"] == 224) & (cases.workers == 1)]
        # The published "float" has TF32 on where the card has it.
        for precision, part in shared[shared.precision.isin(["fp32", "tf32"])].groupby("precision"):
            if len(ratios := (typical / part.groupby(CASE).median_s.median()).dropna()):
                basis = f"{precision}, {len(ratios)} of {len(times)} cases"
                found.append(_spread(f"► HERE: {name} ({basis})", ratios))
    return sorted(found, key=lambda row: -row["speed"])


def ranking(rows: pd.DataFrame, own: Mapping[str, pd.DataFrame]) -> Figure | None:
    times = common_ground(rows)
    left = rows[~rows.label.isin(times.columns)].groupby("label").why.max()
    failed = [
        {"label": label, "status": why or "it has none of these cases", "speed": None}
        for label, why in left.items()
    ]
    title = f'The runs on the same {len(times)} cases: "float", batch {BATCH}, one GPU'
    ranked = _ranked(times, own)
    return _dots(ranked and ranked + failed, title, "speed over the median run")


def ranking_finding(rows: pd.DataFrame) -> str:
    times = common_ground(rows)
    if len(ranked := _ranked(times, {})) < 2:
        return ""
    best, worst = ranked[0], ranked[-1]
    return (
        f"On {text.listed(times.index.unique('model'))}, the fastest of {len(ranked)} runs is "
        f"{best['label']}, at {text.ratio(best['speed'])} the median run, and the slowest "
        f"{worst['label']}, at {text.ratio(worst['speed'])}."
    )


def half_gains(rows: pd.DataFrame) -> Figure | None:
    ratios = (_times(rows) / _times(rows, "fp16")).reindex(common_ground(rows).index)
    cards, found = rows.groupby("label").device_name.first(), []
    for generation in catalogue.GENERATIONS:
        labels = [label for label in ratios if catalogue.generation(cards[label]) == generation]
        part = ratios[labels].dropna(axis=1)
        part = part[part.index.get_level_values("mode") == "fwd-bwd"]
        if not part.empty:
            tf32 = ", over TF32" * (generation in catalogue.WITH_TF32)
            label = f"{generation}, {text.count(part.shape[1], 'run')}{tf32}"
            found.append(_spread(label, part.stack()))
    return _dots(
        found, 'What fp16 gains over "float" in forward and backward, by generation', "speed-up"
    )


def half_finding(rows: pd.DataFrame, model: str = "resnet50") -> str:
    ratios = (_times(rows) / _times(rows, "fp16")).reindex([(model, "fwd-bwd")]).iloc[0].dropna()
    generations = rows.groupby("label").device_name.first().map(catalogue.generation)
    gains = ratios.groupby(generations).median().reindex(catalogue.GENERATIONS).dropna()
    said = [f"{text.ratio(gain)} on {generation}" for generation, gain in gains.items()]
    return f"For {model} alone, the median gain is {text.listed(said)}." if said else ""


def scaling_table(rows: pd.DataFrame) -> pd.DataFrame:
    """Throughput over one GPU's: a row for each run, a column for each number of GPUs."""
    rows = rows[(rows.why == "") & (rows.precision == "fp32") & (rows["mode"] == "fwd-bwd")]
    rates = rows.pivot_table("throughput", ["label", "model"], "workers")
    if 1 not in rates:
        return pd.DataFrame()
    gains = rates.div(rates[1], axis=0).stack().dropna().groupby(["label", "workers"])
    return gains.agg(geometric_mean).unstack().dropna(thresh=2)


def scaling(gains: pd.DataFrame) -> Figure | None:
    if gains.empty:
        return None
    title = f'DataParallel at batch {BATCH} for each GPU: forward and backward in "float"'
    with figures.canvas(title, height=3.6) as (figure, (axes,)):
        axes.plot(gains.columns, gains.columns, "--", color=figures.GREY, label="ideal")
        for number, (label, row) in enumerate(gains.iterrows()):
            axes.plot(row.dropna(), "o-", color=COLOURS[number % len(COLOURS)], label=label)
        axes.set(xlabel="GPUs", ylabel="images a second over one GPU's (x)", xticks=gains.columns)
        axes.set_ylim(0)
        axes.grid()
        figure.legend(loc="outside right center")
    return figure


def scaling_finding(gains: pd.DataFrame) -> str:
    if 4 not in gains or (four := gains[4].dropna()).empty:
        return ""
    return (
        f"Under DataParallel, four GPUs give from {text.ratio(four.min())} ({four.idxmin()}) to "
        f"{text.ratio(four.max())} ({four.idxmax()}) the throughput of one, over all the models."
    )


def _of_card(rows: pd.DataFrame, card: str) -> pd.DataFrame:
    return rows[rows.device_name.str.contains(card) & (rows.why == "") & (rows.workers == 1)]


def clouds(rows: pd.DataFrame, card: str = "V100") -> Figure | None:
    times = _times(_of_card(rows, card)).dropna()
    return _dots(
        _ranked(times, {}), f'A {card} in each place, in "float"', "speed over the median run"
    )


def _systems(rows: pd.DataFrame, card: str) -> tuple[str, dict[str, Any]]:
    """The fastest run of the card, and how each other one differs from it."""
    part = _of_card(rows, card)
    if len(ranked := [row["label"] for row in _ranked(_times(part).dropna(), {})]) < 2:
        return "", {}
    runs = {label: part[part.label == label].drop(columns=["label", "why"]) for label in ranked}
    return ranked[0], {label: difference(runs[ranked[0]], runs[label]) for label in ranked[1:]}


def systems(rows: pd.DataFrame, card: str = "RTX 5090") -> Figure | None:
    best, others = _systems(rows, card)
    if not others:
        return None
    with figures.canvas(f"One {card} under each system: a dot for each case") as (figure, (axes,)):
        for (label, found), colour in zip(others.items(), COLOURS, strict=False):
            pairs = found.pairs
            axes.plot(1e3 * pairs.a_s, pairs.ratio, ".", color=colour, label=label, alpha=0.7)
        axes.axhline(1, color="#777777", linewidth=0.9)
        axes.set(xscale="log", xlabel=f"median step on {best} (ms)", ylabel="time over that (x)")
        figures.log_ticks(axes.xaxis, *axes.get_xlim())
        axes.grid()
        axes.legend()
    return figure


def system_findings(rows: pd.DataFrame, card: str = "RTX 5090") -> list[str]:
    best, others = _systems(rows, card)
    return [f"With {best} as A and {label} as B. {found.cause}" for label, found in others.items()]
