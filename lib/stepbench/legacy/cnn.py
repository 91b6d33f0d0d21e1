"""What the CNN notebook and the summary both draw and say from a table of CNN cases."""

import re
from statistics import geometric_mean
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from stepbench import names, text
from stepbench.legacy import figures
from stepbench.results.frame import phases_of, with_rate_interval

TWIN = ["device", "model", "mode", "batch", "size", "input"]  # what two precisions must share
# Separate processes of the same code differ by several percent, which no interval here includes.
CLEAR = 1.1
ACTIVITY = {"infer": "inference", "fwd-bwd": "forward and backward", "train": "training"}


def arrange(cases: pd.DataFrame) -> pd.DataFrame:
    """The cases with `family` and `label` columns, in the order in which figures list them."""
    cases = cases.reindex(columns=cases.columns.union(["size", "input"], sort=False)).dropna(
        subset="model"
    )
    cases = cases.astype({"batch": int, "size": "Int64"})
    labels = cases.model.astype(str)
    for column, form in (("batch", ", batch {}"), ("size", ", {} px"), ("device", ", {}")):
        if cases[column].nunique() > 1:
            labels = labels + cases[column].astype(object).map(form.format)
    cases = cases.assign(family=cases.model.map(names.family), label=labels)

    def rank(column: pd.Series) -> pd.Series:
        if column.name == "model":  # resnet50 before resnet101
            return column.map(lambda name: re.sub(r"\d\d+", lambda n: n[0].zfill(5), name))
        order = {"precision": list(names.PRECISIONS), "mode": names.MODES}.get(str(column.name))
        return column.map(order.index) if order else column

    by = ["family", "model", "batch", "size", "device", "precision", "mode"]
    return cases.sort_values(by, key=rank).reset_index(drop=True)


def setting(cases: pd.DataFrame) -> str:
    """What all of `cases` share, in words."""
    forms = {"device_name": "{}", "precision": "{}", "batch": "batch {}", "size": "{} px"}
    forms["input"] = "input {}"
    shared = (
        form.format(cases[c].dropna().iloc[0])
        for c, form in forms.items()
        if cases[c].nunique() == 1
    )
    return ", ".join(shared)


def against_fp32(cases: pd.DataFrame) -> pd.DataFrame:
    """Other precisions' cases with `speedup` (fp32's time over theirs) and its interval."""
    base = cases[(cases.precision == "fp32") & (cases.status == "ok")]
    times = base[[*TWIN, "median_s", "high_s", "peak_memory"]]
    pairs = cases[cases.precision != "fp32"].merge(times, on=TWIN, suffixes=("", "_fp32"))
    speedup = pairs.median_s_fp32 / pairs.median_s
    spreads = np.log(pairs.high_s / pairs.median_s), np.log(pairs.high_s_fp32 / pairs.median_s_fp32)
    factor = np.exp(np.hypot(*spreads))
    return pairs.assign(
        speedup=speedup, speedup_low=speedup / factor, speedup_high=speedup * factor
    )


def step_times(cases: pd.DataFrame) -> Figure | None:
    return figures.dots(
        cases,
        "median_s",
        title=f"Step time by model: {setting(cases)}",
        axis="median step (ms, log scale)",
        label=text.seconds,
        unit=1e-3,
        interval=("low_s", "high_s"),
    )


def precision_gains(cases: pd.DataFrame) -> Figure | None:
    pairs = against_fp32(cases)
    return figures.dots(
        pairs,
        "speedup",
        title=f"Speed against fp32: {setting(pairs)}",
        axis="speed-up over fp32 (x, log scale)",
        label=text.gain,
        interval=("speedup_low", "speedup_high"),
        reference=1,
    )


def phase_split(cases: pd.DataFrame) -> Figure | None:
    return figures.phase_shares(cases, title=f"Where the step goes: {setting(cases)}")


def memory(cases: pd.DataFrame) -> Figure | None:
    title = f"Peak memory by model: {setting(cases)}"
    axis = "peak memory (MiB, log scale)"
    return figures.dots(cases, "peak_memory", title=title, axis=axis, label=text.memory, unit=2**20)


def share_of_peak(cases: pd.DataFrame) -> Figure | None:
    return figures.dots(
        with_rate_interval(cases, "peak_share"),
        "peak_share",
        title=f"Share of the matrix-product rate: {setting(cases)}",
        axis="% of the rate in the same precision",
        label=text.percent,
        unit=0.01,
        interval=("low", "high"),
        log=False,
        reference=100,
    )


def _heaviest_mode(cases: pd.DataFrame) -> pd.DataFrame:
    """The finished cases of the fullest mode that has any."""
    done = cases[cases.status == "ok"]
    return done[done["mode"] == max(done["mode"], key=names.MODES.index, default=None)]


def _extremes(cases: pd.DataFrame, column: str) -> tuple[Any, Any]:
    ranked = cases.dropna(subset=column).sort_values(column, kind="stable")
    return ranked.iloc[0], ranked.iloc[-1]


def _span(cases: pd.DataFrame, column: str, form: Any) -> str:
    least, most = _extremes(cases, column)
    if least.label == most.label:
        return f"{form(least[column])} ({least.label})"
    if form(least[column]) == form(most[column]):
        return f"{form(least[column])} in every case"
    return f"from {form(least[column])} ({least.label}) to {form(most[column])} ({most.label})"


def speed_finding(cases: pd.DataFrame) -> str:
    """This and the next three findings are about one device and one precision."""
    if (part := _heaviest_mode(cases)).empty:
        return ""
    rates = " to ".join(
        dict.fromkeys(map(text.digits, (part.throughput.min(), part.throughput.max())))
    )
    return (
        f"A step of {ACTIVITY[part['mode'].iloc[0]]} ({setting(part)}) takes "
        f"{_span(part, 'median_s', text.seconds)}, or {rates} samples a second."
    )


def phase_finding(cases: pd.DataFrame) -> str:
    if (part := _heaviest_mode(cases)).empty:
        return ""
    shares = (
        phases_of(part)
        .div(part.median_s, axis=0)
        .mean()
        .sort_values(ascending=False, kind="stable")
    )
    parts = [f"{name} {text.percent(share)}" for name, share in shares.items() if share >= 0.005]
    average = ", on average over the models" if len(part) > 1 else ""
    return (
        f"In {ACTIVITY[part['mode'].iloc[0]]} the step divides into {text.listed(parts)}{average}."
    )


def memory_finding(cases: pd.DataFrame) -> str:
    if (part := _heaviest_mode(cases).dropna(subset="peak_memory")).empty:
        return ""
    activity, kind = ACTIVITY[part["mode"].iloc[0]], part.memory_kind.iloc[0]
    return f"Peak memory in {activity} ({kind}) is {_span(part, 'peak_memory', text.memory)}."


def peak_finding(cases: pd.DataFrame) -> str:
    if (part := _heaviest_mode(cases).dropna(subset="peak_share")).empty:
        return ""
    return (
        f"Matrix products reach {text.flop_rate(part.matmul_flops_per_s.max())} in "
        f"{part.precision.iloc[0]} here. Of that rate, {ACTIVITY[part['mode'].iloc[0]]} achieves "
        f"{_span(part, 'peak_share', text.percent)}."
    )


def precision_findings(cases: pd.DataFrame) -> list[str]:
    """A sentence for each precision of one device, on the cases that it shares with fp32."""
    found = []
    pairs = against_fp32(cases).dropna(subset="speedup")
    for precision in names.PRECISIONS:
        if (part := pairs[pairs.precision == precision]).empty:
            continue
        faster = (part.speedup > CLEAR) & (part.speedup_low > 1)
        slower = (part.speedup < 1 / CLEAR) & (part.speedup_high < 1)
        mean = geometric_mean(part.speedup)
        if faster.any() and slower.any():
            claim = "is faster than fp32 in some cases and slower in others"
        elif (faster.any() and mean > CLEAR) or (slower.any() and mean < 1 / CLEAR):
            claim = f"is {text.gain(mean)} than fp32"
        else:
            claim = "shows no clear difference from fp32 overall"
        ends = sorted((part.speedup.min(), part.speedup.max()), key=lambda s: abs(np.log(s)))
        spread = f"from {text.gain(ends[0])} to {text.gain(ends[1])}"
        basis = f"geometric mean of {len(part)} cases, {spread}" if len(part) > 1 else "one case"
        found.append(f"{precision} {claim} ({basis}).")
        if broken := sum("NaN" in str(caution) for caution in part.cautions.dropna()):
            found[-1] += f" It returned NaN or infinity in {text.count(broken, 'case')}."
    return found


def baseline(cases: pd.DataFrame) -> pd.DataFrame:
    """The cases of fp32 or, where none finished, of the next precision that has any."""
    finished = cases.precision[cases.status == "ok"]
    order = list(names.PRECISIONS)
    return cases[
        cases.precision
        == min(finished if len(finished) else cases.precision, key=order.index, default=None)
    ]


def findings(cases: pd.DataFrame) -> list[str]:
    """What the summary says of one device."""
    base = baseline(arrange(cases))
    return list(filter(None, [speed_finding(base), phase_finding(base)]))
