"""From a step's work and some calibrations to a row for each card."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from functools import cache, partial
from statistics import geometric_mean
from typing import Any

import numpy as np
import pandas as pd

from stepbench import names, text
from stepbench.errors import Unsupported
from stepbench.prediction import calibration, rates
from stepbench.prediction.calibration import Calibration
from stepbench.prediction.work import Work
from stepbench.results import catalogue

# Beside its tensors, a process holds the CUDA context, workspaces and the allocator's spare room.
RESERVED_BYTES, SPARE = 2**30, 1.05
REACH = 2  # how far beyond the measured batches and times a prediction counts as like them
UNLIKE_SHARE = 0.15  # of the step, in kinds of operation that the data lacks
SLIGHT_SHARE = 0.001  # of the bytes, below which sorting does not stop a prediction
LENDER = "H100 SXM 80GB"  # It has the most language models.
BITS = {"float16": 16, "bfloat16": 16, "float32": 32, "float64": 64}


@cache
def extrapolation_factor() -> float:
    """Return the interval's factor for a step that is unlike the data, as it was measured."""
    return float(calibration.table("extrapolation").factor.max())


def room_on(known: Calibration) -> float:
    """Return the bytes that tensors may take on a card, or NaN if its memory is unknown."""
    return (known.memory - RESERVED_BYTES) / SPARE


def obstacle(work: Work, known: Calibration) -> str | None:
    """Return why a calibration can say nothing about a step, or None."""
    generation = catalogue.generation(known.card)
    has_bf16 = generation in catalogue.WITH_BF16 or known.precision.endswith("bf16")
    if work.dtype == "bfloat16" and not has_bf16:
        return "no bf16 hardware" if generation else "no measurements in bf16"
    bits, learns = BITS[str(work.dtype)], any(each.backward for each in work.operations)
    if BITS[names.PRECISIONS[known.precision]] != bits or known.trains > learns:
        return f"no measurements {'' if learns else 'of inference '}in {bits} bits"
    return None


def _far_batch(work: Work, known: Calibration) -> bool:
    low, high = known.min_batch / REACH, known.max_batch * REACH
    return bool(work.items and not low <= work.items / work.parts <= high)


def _other_settings(work: Work, known: Calibration) -> list[str]:
    """Return where a step and a calibration differ in TF32 or in the layout of images."""
    found = []
    if work.dtype == "float32" and (known.tf32 or catalogue.has_tf32(known.card)):
        if work.convolves and work.tf32 != known.tf32:
            found.append(f"measured with TF32 {'on' if known.tf32 else 'off'}")
        elif work.tf32_products and known.precision != "tf32":
            found.append("matrix products measured with TF32 off")
    if work.convolves and work.channels_last != known.channels_last:
        found.append(f"measured {'with' if known.channels_last else 'without'} channels_last")
    return found


def differences(work: Work, known: Calibration) -> list[str]:
    """Return the ways in which a step is unlike those behind a calibration."""
    found, low, high = [], known.min_batch, known.max_batch
    if work.trains != known.trains:
        found.append("measured in inference only" if work.trains else "it is mostly inference")
    if work.mixed:
        found.append("it multiplies in several number types")
    if _far_batch(work, known):
        found.append(f"measured at batch {low:,}" + (f" to {high:,}" if high > low else ""))
    step = rates.seconds(_costs(work, known), rates.amounts(work))
    if not known.shortest_s / REACH <= step <= known.longest_s * REACH:
        shortest, longest = map(text.seconds, (known.shortest_s, known.longest_s))
        found.append(f"the measured steps took {shortest} to {longest}")
    shares = rates.shares(known.rates, rates.amounts(work)[None]).iloc[0]
    unseen = shares.drop([*known.seen.split("|"), "transfer"], errors="ignore")
    if unseen.sum() > UNLIKE_SHARE:
        kind = str(unseen.idxmax()).replace("product", "matrix product")
        most = {"host": "waiting for the host", "kernel": "starting kernels"}.get(kind)
        found.append(f"the measured steps spent little time on {most or f'{kind} kernels'}")
    if work.tokens and not known.tokens:
        found.append("no language model measured")
    elif work.tokens and work.items and work.tokens / work.items > REACH * known.tokens:
        found.append(f"measured at up to {known.tokens:,} tokens")
    found += _other_settings(work, known)
    if work.compiled:
        found.append("measured without torch.compile")
    if known.families < 3 and not (work.tokens and known.tokens):
        families = "families" if known.families > 1 else "family"
        found.append(f"measured on {known.families} {families} of models")
    return found


def _costs(work: Work, known: Calibration) -> rates.Array:
    if not known.tf32:
        return known.rates
    least = 1 / calibration.card_facts(known.card).flops_without_tf32
    fast = [work.tf32 if "convolution" in term else work.tf32_products for term in rates.TERMS]
    strict = np.char.endswith(rates.TERMS, "flops") & ~np.array(fast)
    return np.asarray(np.fmax(known.rates, least * strict))  # These get no tensor cores.


def _least_seconds(work: Work, card: str) -> float:
    """Return the time of the matrix products at the vendor's peak. Convolutions have shortcuts."""
    facts = calibration.card_facts(card)
    fast = BITS[str(work.dtype)] == 16 or (work.tf32_products and catalogue.has_tf32(card))
    products = (n * o.flops for o, n in work.operations.items() if "convolution" not in o.kind)
    peak = facts.flops_in_16_bits if fast else facts.flops_without_tf32
    return float(np.fmax(0, sum(products) / peak))


def _basis(used: list[Calibration]) -> list[str]:
    cases = Counter[str]()
    for each in used:
        cases[f"{each.precision} cases of {each.data}"] += each.cases
    return [f"{count} {what}" for what, count in cases.items()]


def _without_folders(known: Calibration) -> str:
    return re.sub(r"/\S*", "", known.data)


def _row(
    work: Work, able: list[Calibration], lender: Calibration | None, price: float
) -> dict[str, Any]:
    known, amount = min(able, key=partial(_distance, work)), rates.amounts(work)
    unlike, used = differences(work, known), [known]
    # At a small batch the host hides most of a training step, so the card's own rates are poorly
    # known. Its inference then gives a second estimate, and the interval covers both.
    if known.trains and _far_batch(work, known):
        used += sorted((k for k in able if not k.trains), key=partial(_distance, work))[:1]
    # CNNs say little of a card's matrix products and attention.
    if lender and not known.tokens:
        used += filter(None, [calibration.borrowed(lender, known.card)])
    times = [float(rates.seconds(_costs(work, each), amount)) for each in used]
    device, host, _ = map(float, rates.sides(_costs(work, known), amount))
    if (step := geometric_mean(times)) < (least := _least_seconds(work, known.card)):
        step = device = least
        unlike.append("its fitted rates pass the vendor's peak here, so the peak is used")
    factor = max(known.factor, extrapolation_factor() if unlike else 1)
    room, items = room_on(known), work.items or math.nan
    return {
        "device_name": known.card,
        "step_s": step,
        "low_s": max(min(times) / factor, least),
        "high_s": max(step, *times) * factor,
        "throughput": items / step,
        "bound": "host" if host > device else "device",
        "peak_memory": work.peak_memory,
        "device_memory": known.memory,
        "fits": None if math.isnan(room) else work.peak_memory <= room,
        "largest_batch": None if math.isnan(room) else work.largest_batch(room),
        "cost_per_million": price * 1e6 * step / items / 3600,
        "unlike": "; ".join(unlike),
        "basis": "predicted from " + " and ".join(_basis(used)),
        "source": " and ".join(dict.fromkeys(map(_without_folders, used))),
        "shares": rates.shares(_costs(work, known), amount[None]).iloc[0].to_dict(),
    }


def forecast(
    work: Work, calibrations: list[Calibration], prices: Mapping[str, float]
) -> pd.DataFrame:
    """Return a row for each card, from the calibration that is most like the step."""
    needs = f"Its tensors would take {text.memory(work.peak_memory)}"
    traffic = Counter[bool]()
    for operation, times in work.operations.items():
        traffic[operation.kind == "unknown"] += round(times * operation.bytes)
    slight = traffic[True] < SLIGHT_SHARE * traffic[False]  # such as a top-5 accuracy
    if not all(slight and re.search("sort|topk|unique", name) for name in work.unknown):
        raise Unsupported(
            f"no calibration has {text.listed(work.unknown)}, so this step's time cannot be "
            f"predicted; measure it on the card. {needs}"
        )
    if work.dtype not in BITS:
        raise Unsupported(
            "the step computes nothing in floating point with torch; pass a model's workload"
        )
    rows, declined = [], {}
    lenders = [
        k for k in calibrations if k.card == LENDER and work.tokens and not obstacle(work, k)
    ]
    lender = min(lenders, key=partial(_distance, work), default=None)
    for card in dict.fromkeys(each.card for each in calibrations):
        own = [each for each in calibrations if each.card == card]
        if able := [each for each in own if not obstacle(work, each)]:
            rows.append(_row(work, able, lender, prices.get(card, math.nan)))
        else:
            declined[card] = str(obstacle(work, own[0]))
    if not rows:
        why = "; ".join(f"{card}: {reason}" for card, reason in declined.items())
        raise Unsupported(
            f"this step cannot be predicted ({why}); measure such cases first. {needs}"
        )
    found = pd.DataFrame(rows).astype({"largest_batch": "Int64"})
    found = found.sort_values("step_s", ignore_index=True)
    found["cost_per_million"] = found.cost_per_million.mask(found.fits.eq(False))
    sources = dict(zip(found.device_name, found.pop("source"), strict=True))
    shares = dict(zip(found.device_name, found.pop("shares"), strict=True))
    unused = "the price of {} is not used, as it has no prediction"
    found.attrs = {
        "declined": declined,
        "cautions": work.notes + [unused.format(card) for card in declined if card in prices],
        "dtype": work.dtype,
        "step": work.words,
        "sources": sources,
        "shares": shares,
    }
    return found


def _distance(work: Work, known: Calibration) -> tuple[int, ...]:
    """Another setting runs other kernels, so that counts before how much else is unlike."""
    settings, unlike = _other_settings(work, known), differences(work, known)
    other_type = names.PRECISIONS[known.precision] != work.dtype
    other_products = (known.precision == "tf32") != work.tf32_products
    other_mode = known.trains != work.trains
    return other_mode, len(settings), len(unlike), other_type, other_products, -known.cases


def fastest(cards: pd.DataFrame) -> list[str]:
    """Return the cards that fit the step, and that no other such card is clearly faster than."""
    able = cards[cards.fits.ne(False)]
    return list(able.device_name[able.low_s <= able.high_s.min()])
