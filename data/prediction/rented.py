"""The rates of the cards that people rent, from milabench's scaling files and from `h100.csv`.

These have few models, so no setting can be fitted on its own. The H100 has most, and its settings
start from one fit to all of them. Another card's rates are the H100's, with one correction for
each kind of operation. A family that is held out is left out of all these fits.
"""

import gc
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
import yaml

from stepbench.prediction import calibration, rates
from stepbench.prediction.calibration import Calibration
from stepbench.results import catalogue

FIELDS = ["model", "mode", "precision", "batch", "size", "layout", "optimizer"]
SETTING = ["mode", "precision", "layout"]
H100 = "H100 SXM 80GB"
CARDS = {"H100": H100, "H200": "H200 SXM", "L40S": "L40S", "MI325": "Instinct MI325X"}
MILABENCH, OURS = (
    "milabench (torch not recorded, 2025)",
    "stepbench (torch 2.11.0, CUDA 13.0, 2027)",
)
# What each of milabench's benchmarks trains, by its source. The others use several cards or
# operators that we cannot predict, and `resnet50` is bound by its loader.
AS_NAMED = {"fp32": "fp32", "tf32": "tf32", "fp16": "amp-fp16", "tf32-fp16": "amp-fp16"}
BENCHMARKS = {
    **{f"bert-{n}": ("bert-base", it, 512, "nchw", "adam") for n, it in AS_NAMED.items()},
    **{
        f"convnext_large-{name}": ("convnext_large", precision, 224, "nchw", "sgd")
        for name, precision in AS_NAMED.items()
    },
    "t5": ("t5-small", "amp-fp16", 1024, "nchw", "adam"),
    "regnet_y_128gf": ("regnet_y_128gf", "amp-fp16", 224, "nchw", "sgd"),
    "resnet50-noio": ("resnet50", "amp-fp16", 224, "nhwc", "sgd"),
    "lightning": ("resnet152", "amp-bf16", 224, "nchw", "adam"),
    "focalnet": ("focalnet_base_lrf", "amp-bf16", 224, "nchw", "momentum"),
}
# Its fixed batch keeps a second set of activations, so the memory is that of the other benchmark.
MEMORY_OF = {"resnet50-noio": "resnet50"}
FAMILIES = {"resnext": "resnet", "qwen": "llama", "opt": "gpt"}  # Others go by their first word.
TWO_BATCHES = 8, 16  # All that a step counts is linear in its batch.
FOLLOWED_CASES = 4  # A model's many batches weigh as much as so many cases.


def _milabench(folder):
    """Yield each benchmark at each batch, from its runs in which 8 or more workers loaded.

    The memory is the least of them, since it is the whole card's, and so holds others' too.
    """
    for file, card in CARDS.items():
        runs = yaml.safe_load((Path(folder) / f"{file}.yaml").read_text())

        def observed(name, runs=runs):
            rows = pd.DataFrame(runs[name]["observations"]).query("cpu >= 8")
            used = rows.memory.str.removesuffix(" MiB").astype(float) * 2**20
            by_batch = rows.assign(used=used).groupby("batch_size")
            return by_batch.agg({"perf": "median", "used": "min"})

        for name in BENCHMARKS.keys() & runs.keys():
            model, precision, *rest = BENCHMARKS[name]
            if precision == "tf32" and not catalogue.has_tf32(card):
                precision = "fp32"
            used = observed(MEMORY_OF.get(name, name)).used
            for batch, rate in observed(name).perf.items():
                case = dict(zip(FIELDS, (model, "train", precision, batch, *rest), strict=True))
                yield case | {
                    "measured_s": batch / rate,
                    "used_bytes": used.get(batch),
                    "card": card,
                }


def measurements(folder):
    theirs = pd.DataFrame(_milabench(folder)).groupby([*FIELDS, "card"], as_index=False).median()
    ours = pd.read_csv(Path(__file__).with_name("h100.csv")).assign(card=H100, data=OURS)
    rows = pd.concat([theirs.assign(data=MILABENCH), ours], ignore_index=True)
    stem = rows.model.str.extract("^([a-z]+)")[0]
    return rows.assign(family=stem.replace(FAMILIES))


def _follow(case):
    import plain
    from stepbench.prediction import following
    from stepbench.prediction.hollow import Hollow

    gc.collect()
    params = dict(zip(FIELDS, case, strict=True)) | {"device": "cpu"}
    return following.listed(plain.build, params, Hollow(), steady=True)


def counted(rows):
    """Add each case's `amount` of every term, and the bytes of its tensors as `peak`."""

    def wanted(row):
        batches = TWO_BATCHES if row.data == MILABENCH else [row.batch]
        return [tuple(n if it == "batch" else getattr(row, it) for it in FIELDS) for n in batches]

    cases = sorted({case for row in rows.itertuples() for case in wanted(row)})
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:  # Following changes torch for good.
        works = dict(zip(cases, pool.map(_follow, cases), strict=True))
    found = []
    for row in rows.itertuples():
        first, last = (works[wanted(row)[end]] for end in (0, -1))
        further = (row.batch - first.items) / ((last.items - first.items) or 1)
        amount = rates.amounts(first) + further * (rates.amounts(last) - rates.amounts(first))
        peak = (last.held @ [1, row.batch / last.items]).max()
        found.append({"amount": amount, "peak": peak, "tokens": row.size * bool(last.tokens)})
    return rows.join(pd.DataFrame(found, rows.index))


def _slowness(card, precision):
    """Return what each term costs in a precision by the vendor's peaks, against 16 bits."""
    facts = calibration.card_facts(card)
    exact = facts.flops_in_16_bits / facts.flops_without_tf32
    products, convolutions = {"fp32": (exact, exact), "tf32": (2, 2), "default": (exact, 2)}.get(
        precision, (1, 1)
    )
    of_flops = np.where(["convolution" in term for term in rates.TERMS], convolutions, products)
    return np.where(np.char.endswith(rates.TERMS, "flops"), of_flops, 1)


def _fit(cases, scales, start):
    batches = cases.groupby([*SETTING, "model", "data"]).batch.transform("size")
    weights = np.sqrt(np.minimum(1, FOLLOWED_CASES / batches)).to_numpy()
    amount = np.stack(cases.amount) * np.stack(scales)
    return rates.fit(amount, cases.measured_s.to_numpy(), start, weights)


def fitted(cases, wanted):
    """Return the rates for each card and setting of `wanted`."""
    own, found = cases[cases.card == H100], {}
    common = own[own.layout == "nchw"]
    start = _fit(common, [_slowness(H100, each) for each in common.precision], None)
    for setting in sorted(set(map(tuple, pd.concat([cases, wanted])[SETTING].to_numpy()))):
        mode, precision, layout = setting
        part, base = own[(own[SETTING] == setting).all(axis=1)], start * _slowness(H100, precision)
        if precision == "amp-fp16":  # Few models were measured in it, and many in bf16.
            base = found[H100, mode, "amp-bf16", layout]
        found[H100, *setting] = _fit(part, [np.ones_like(base)], base) if len(part) else base
    for card in set(wanted.card) - {H100}:
        peaks = (calibration.card_facts(each).flops_in_16_bits for each in (H100, card))
        slower = np.where(np.char.endswith(rates.TERMS, "flops"), np.divide(*peaks), 1)
        like = {
            key[1:]: it * slower * _slowness(card, key[2]) / _slowness(H100, key[2])
            for key, it in found.items()
            if key[0] == H100
        }
        part = cases[cases.card == card]
        scales = [like[tuple(setting)] for setting in part[SETTING].to_numpy()]
        correction = _fit(part, scales, np.ones_like(start))
        found |= {(card, *setting): it * correction for setting, it in like.items()}
    return found


def held_out(cases):
    """Add each case's `ratio` of predicted to measured time, from the other families alone."""
    parts = []
    for family, part in cases.groupby("family"):
        known = fitted(cases[cases.family != family], part)
        keys = map(tuple, part[["card", *SETTING]].to_numpy())
        seconds = [rates.seconds(known[key], it) for key, it in zip(keys, part.amount, strict=True)]
        parts.append(part.assign(ratio=np.array(seconds) / part.measured_s))
    return pd.concat(parts)


def calibrations(cases):
    """Yield one for each setting that was measured. What they cover is the card's in that mode."""
    known = fitted(cases, cases)
    for (card, mode), whole in held_out(cases).groupby(["card", "mode"]):
        keys = map(tuple, whole[["card", *SETTING]].to_numpy())
        shares = [
            rates.shares(known[k], it[None]) for k, it in zip(keys, whole.amount, strict=True)
        ]
        for (precision, layout), part in whole.groupby(["precision", "layout"]):
            yield Calibration(
                **calibration.coverage(whole, pd.concat(shares)) | {"cases": len(part)},
                card=card,
                memory=calibration.card_facts(card).memory,
                data=" and ".join(sorted(set(part.data))),
                precision="fp32" if precision == "default" else precision,
                tf32=precision in ("default", "tf32"),
                trains=mode == "train",
                channels_last=layout == "nhwc",
                rates=known[card, mode, precision, layout],
            )
