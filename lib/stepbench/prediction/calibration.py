"""A calibration: one card's rates in one setting, with their errors and their data's limits."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from stepbench import places, text
from stepbench.prediction import measured, rates
from stepbench.prediction.rates import Array
from stepbench.results import catalogue, community

LEVEL = 0.9  # of every interval
MIN_CASES = 4
MAX_FACTOR = 3  # A run that fits worse, such as one on a stalling host, says too little to ship.
SEEN_SHARE = 0.05  # A kind of operation is known if it took this much of some measured step.


@dataclass
class Calibration:
    card: str
    memory: float  # bytes, or NaN
    data: str  # who measured it, and with which software
    precision: str
    tf32: bool
    trains: bool
    channels_last: bool
    tokens: int  # in the longest sequence of a language model among the cases, or 0
    min_batch: int
    max_batch: int
    shortest_s: float  # of the measured steps
    longest_s: float
    cases: int
    families: int
    median_error: float
    mean_error: float
    factor: float  # The interval reaches from the prediction over this to the prediction times it.
    seen: str  # the known kinds, with | between them
    rates: Array  # seconds for one of each of `rates.TERMS`


def table(name: str) -> pd.DataFrame:
    return pd.read_csv(places.shipped("data") / "prediction" / f"{name}.csv")


class Card(NamedTuple):
    name: str
    memory: float = math.nan
    flops_without_tf32: float = math.nan  # the vendor's peaks
    flops_in_16_bits: float = math.nan
    bytes_per_s: float = math.nan


@cache
def card_facts(device_name: str) -> Card:
    """Return what the vendor's sheet says of a card, if it is listed."""
    same = [c for c in table("cards").itertuples() if catalogue.same_card(c.card, device_name)]
    if len(same) != 1:
        return Card(device_name)
    _, name, gib, *peaks = same[0]
    return Card(name, 2**30 * gib, *(1e12 * each for each in peaks))


def one_run_each(rows: pd.DataFrame) -> pd.DataFrame:
    """Keep one of the community's runs for each listed card and setting.

    Of timm's it is the one with the newest torch. Of the others it is the one in the middle by
    speed, and of two the faster. The runs of 2018 have too few models.
    """
    cards = rows.device_name.map(lambda name: card_facts(name).name)
    rows = rows.assign(device_name=cards)[cards.isin(table("cards").card)]
    rows = rows[(rows.source == "timm") | (rows.timed_region == catalogue.COPY_AND_STEP)]
    rows, kept = rows[~rows.run.str.endswith("NO_OPT")], []  # a build without its card's kernels
    for _, part in rows.groupby(["device_name", "source", "precision", "trains", "channels_last"]):
        if part.source.iloc[0] == "timm":
            run = max(part.itertuples(), key=lambda row: [*map(int, row.torch.split("."))]).run
        else:
            times = np.log(part.pivot_table("measured_s", "model", "run").dropna()).mean()
            run = times.sort_values().index[(len(times) - 1) // 2]
        kept.append(part[part.run == run])
    return pd.concat(kept) if kept else rows


def factor_of(ratios: Any) -> float:
    """Return the factor within which a further ratio lies, either way, with probability `LEVEL`."""
    errors = np.sort(np.abs(np.log(np.asarray(ratios, float))))
    if (n := len(errors)) >= 20:
        return math.exp(errors[math.ceil(LEVEL * (n + 1)) - 1])
    return math.exp(stats.t.ppf((1 + LEVEL) / 2, n) * math.sqrt(np.mean(errors**2)))


def amounts_of(cases: pd.DataFrame) -> Array:
    return np.array([rates.amounts(work) for work in cases.work])


def held_out(cases: pd.DataFrame) -> pd.DataFrame:
    """Add `predicted_s` to one setting's counted cases, each from the other families.

    With under three families it is from the other models, or else from the other cases.
    """
    choices = cases.family, cases.model, pd.Series(range(len(cases)))
    groups = next(each for each in choices if each.nunique() >= 3).astype(str)
    predicted = rates.held_out(amounts_of(cases), cases.measured_s.to_numpy(), list(groups))
    return cases.assign(predicted_s=predicted, ratio=predicted / cases.measured_s)


def _data(case: Any) -> str:
    software = {"torch": case.torch, "CUDA": case.cuda, "ROCm": case.rocm}
    known = [f"{name} {version}" for name, version in software.items() if pd.notna(version)]
    if pd.isna(case.torch):
        known.append("torch not recorded")
    if pd.notna(case.measured_at):
        known.append(str(case.measured_at)[:4])
    who = case.source if case.source == "timm" or pd.isna(case.run) else case.run
    return text.anonymous(f"{who} ({', '.join(known)})")


def coverage(cases: pd.DataFrame, shares: pd.DataFrame) -> dict[str, Any]:
    """Return a calibration's errors and limits, from its scored cases and their kinds' shares."""
    errors = (cases.ratio - 1).abs()
    return {
        "tokens": int(cases.tokens.max()),
        "min_batch": int(cases.batch.min()),
        "max_batch": int(cases.batch.max()),
        "shortest_s": float(cases.measured_s.min()),
        "longest_s": float(cases.measured_s.max()),
        "cases": len(cases),
        "families": cases.family.nunique(),
        "median_error": errors.median(),
        "mean_error": errors.mean(),
        "factor": factor_of(cases.ratio),
        "seen": "|".join(shares.columns[shares.max() >= SEEN_SHARE]),
    }


def calibrate(cases: pd.DataFrame) -> Calibration:
    """Fit one setting's cases, which `held_out` has scored."""
    first, amount = cases.iloc[0], amounts_of(cases)
    fitted = rates.fit(amount, cases.measured_s.to_numpy())
    card, memory, *_ = card_facts(first.device_name)
    if pd.notna(first.device_memory):
        card, memory = first.device_name, float(first.device_memory)
    cases = cases.assign(tokens=[(work.tokens or 0) // work.items for work in cases.work])
    return Calibration(
        card=card,
        memory=memory,
        data=_data(first),
        precision=first.precision,
        tf32=bool(cases.tf32.eq(True).any()),
        trains=bool(first.trains),
        channels_last=bool(first.channels_last),
        rates=fitted,
        **coverage(cases, rates.shares(fitted, amount)),
    )


def borrowed(known: Calibration, card: str) -> Calibration | None:
    """Return another card's rates for this one, by the ratios of the vendors' peaks."""
    theirs, ours = card_facts(known.card), card_facts(card)
    arithmetic = "flops_in_16_bits" if known.precision.endswith("16") else "flops_without_tf32"
    ratios = {"flops": arithmetic, "bytes": "bytes_per_s"}
    ratios = {unit: getattr(theirs, peak) / getattr(ours, peak) for unit, peak in ratios.items()}
    scales = np.array([ratios.get(term.split()[-1], 1) for term in rates.TERMS], float)
    data = f"the {known.card}, scaled by the peaks"
    return None if np.isnan(scales).any() else replace(known, data=data, rates=known.rates * scales)


def check_on_the_community() -> dict[str, list[Any]]:
    """Return the held-out predictions for what `make data` has fetched, as columns.

    To save time it takes 16 bits only, and one model of each of timm's families.
    """
    rows = one_run_each(measured.usable(community.load()))
    rows = rows[rows.precision.str.endswith("fp16") & ~rows.channels_last]
    columns = ["device_name", "source", "model", "mode", "batch", "measured_s", "predicted_s"]
    scored = [pd.DataFrame(columns=columns)]
    for part in map(held_out, measured.settings(measured.counted(rows, 1, progress=False))):
        if (fitted := calibrate(part)).factor <= MAX_FACTOR:
            kinds = rates.shares(fitted.rates, amounts_of(part)).idxmax(axis=1)
            scored.append(part[columns].assign(kind=kinds.to_numpy()))
    return dict(pd.concat(scored).to_dict("list"))


@cache
def shipped() -> list[Calibration]:
    rows = table("rates")
    facts = rows.drop(columns=rates.TERMS).to_dict("records")
    return [
        Calibration(**known | {"memory": card_facts(known["card"]).memory}, rates=fitted)
        for known, fitted in zip(facts, rows[rates.TERMS].to_numpy(), strict=True)
    ]
