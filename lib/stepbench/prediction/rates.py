"""The time of a step from a card's rates, and fitting those rates to measured steps.

The device's time is a sum: each kind of operation costs so much for a FLOP and so much for a byte.
The host's time is a cost for each operation. The step takes a smooth maximum of the two.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.optimize import least_squares

from stepbench.prediction.work import Work

Array = NDArray[np.float64]

# What a FLOP and a byte of each kind are first assumed to cost, against a plain matrix product's
# FLOP and an element-wise operation's byte. A kind that the measurements lack keeps this ratio.
ASSUMED = {
    "product": (1, 0.5),
    "unaligned product": (2, 1),
    "batched product": (2, 1),
    "attention": (1.5, 1),
    "masked attention": (3, 1),
    "convolution": (1, 1.5),
    "pointwise convolution": (1, 1.5),
    "first convolution": (3, 2),
    "unaligned convolution": (1.5, 2),
    "grouped convolution": (3, 2),
    "depthwise convolution": (15, 1.5),
    "batch norm": (0, 1),
    "layer norm": (0, 1.2),
    "narrow layer norm": (0, 2.5),
    "group norm": (0, 2),
    "softmax": (0, 1.2),
    "pooling": (0, 2),
    "reduction": (0, 1),
    "joining": (0, 1.2),
    "gathering": (0, 2),
    "optimizer": (0, 1),
    "copy": (0, 1),
    "strided copy": (0, 1.5),
    "element-wise": (0, 1),
    "strided element-wise": (0, 1.2),
    "unknown": (0, 3),
}
# What the host spends on starting an operation and its gradient, against an element-wise one. These
# ratios are from torch.profiler's traces of ResNets on a V100, an A100 and an MI300.
ON_THE_HOST = {"convolution": (3.5, 7), "norm": (3.5, 2.5)}
# The rates that all kinds share: seconds for one, and how far its logarithm may be from that.
SHARED = {
    "flops": (1 / 30e12, 5),
    "bytes": (1 / 600e9, 3),
    "kernel": (2e-6, 0.7),
    "transfer": (1 / 9e9, 0.4),
    "host": (8e-6, 0.7),
}
KIND_SPREAD, BACKWARD_SPREAD, START_SPREAD, NOISE = 0.3, 0.4, 0.5, 0.1  # of logarithms too
SMOOTHNESS = 4  # the power of the norm that stands for the maximum

COSTS = [
    (k, unit)
    for k, costs in ASSUMED.items()
    for unit, c in zip(("flops", "bytes"), costs, strict=True)
    if c
]
TERMS = [f"{kind}{way} {unit}" for way in ("", " backward") for kind, unit in COSTS]
TERMS += ["kernel", "transfer", "host"]
KINDS = [kind for kind, _ in COSTS] * 2 + TERMS[-3:]  # of each term


def amounts(work: Work) -> Array:
    """Return how much of each of `TERMS` a step has."""
    found = dict.fromkeys(TERMS, 0.0)
    for (kind, backward, flops, size), times in work.operations.items():
        name = f"{kind} backward" if backward else kind
        found[f"{name} bytes"] += times * size
        if flops and f"{name} flops" in found:
            found[f"{name} flops"] += times * flops
        found["kernel"] += times
        found["host"] += times * ON_THE_HOST.get(kind.split()[-1], (1, 1))[backward]
    return np.array([*(found | {"transfer": work.transferred}).values()])


def sides(rates: Array, amount: Array) -> tuple[Array, Array, Array]:
    """Return the seconds of the device, of the host and of the transfer, which blocks both."""
    spent = amount * rates
    return spent[..., :-2].sum(-1), spent[..., -1], spent[..., -2]


def seconds(rates: Array, amount: Array) -> Array:
    device, host, transfer = sides(rates, amount)
    return np.asarray((device**SMOOTHNESS + host**SMOOTHNESS) ** (1 / SMOOTHNESS) + transfer)


def shares(rates: Array, amount: Array) -> pd.DataFrame:
    """Return each kind's share of each step. The host has only what the device does not hide."""
    device, _, transfer = sides(rates, amount)
    spent, whole = amount * rates, seconds(rates, amount)
    spent[:, -1] = whole - device - transfer
    return pd.DataFrame(spent.T / whole, KINDS).groupby(level=0, sort=False).sum().T


def _assumptions(start: Array | None) -> tuple[Array, Array]:
    """Return the assumed log rates, and a matrix from standard scores to changes in them."""
    units = [unit for _, unit in COSTS] * 2 + TERMS[-3:]
    ratios = [ASSUMED[kind][unit == "bytes"] for kind, unit in COSTS] * 2 + [1, 1, 1]
    shared = [[spread * (u == name) for name, (_, spread) in SHARED.items()] for u in units]
    own, none = np.eye(n := len(COSTS)), np.zeros((3, n))
    both, backward = np.vstack([own, own, none]), np.vstack([0 * own, own, none])
    if start is not None:
        return np.log(start), np.hstack([np.minimum(shared, START_SPREAD), KIND_SPREAD * both])
    changes = np.hstack([shared, KIND_SPREAD * both, BACKWARD_SPREAD * backward])
    return np.log([SHARED[unit][0] for unit in units]) + np.log(ratios), changes


def fit(
    amount: Array, measured: Array, start: Array | None = None, weights: Array | None = None
) -> Array:
    """Return the most probable rates, given a row of `amounts` for each measured time.

    They stay near `start`, if the rates of a like card or setting are known.
    """
    assumed, changes = _assumptions(start)
    noise = NOISE / (np.ones(len(measured)) if weights is None else weights)
    changes = changes[:, (changes[amount.any(0)] != 0).any(0)]
    identity = np.eye(changes.shape[1])

    def errors(scores: Array) -> Array:
        predicted = seconds(np.exp(assumed + changes @ scores), amount)
        return np.concatenate([np.log(predicted / measured) / noise, scores])

    def slopes(scores: Array) -> Array:
        device, host, transfer = sides(rates := np.exp(assumed + changes @ scores), amount)
        whole = seconds(rates, amount)
        pull = np.ones_like(amount)
        pull[:, :-2] = ((device / (whole - transfer)) ** (SMOOTHNESS - 1))[:, None]
        pull[:, -1] = (host / (whole - transfer)) ** (SMOOTHNESS - 1)
        return np.vstack([pull * amount * rates / (whole * noise)[:, None] @ changes, identity])

    # The loss is robust, since a few models meet a slow kernel that no count foretells.
    best = least_squares(errors, 0 * identity[0], slopes, loss="soft_l1", ftol=1e-5)
    return np.asarray(np.exp(assumed + changes @ best.x))


def held_out(amount: Array, measured: Array, groups: Sequence[str]) -> Array:
    """Predict each group's steps with rates that were fitted to the other groups."""
    predicted, labels = np.empty(len(measured)), np.array(groups)
    for group in dict.fromkeys(groups):
        own = labels == group
        predicted[own] = seconds(fit(amount[~own], measured[~own]), amount[own])
    return predicted
