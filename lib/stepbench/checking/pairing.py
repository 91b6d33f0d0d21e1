"""Pairing each parameter and buffer with its twin on the other side, even if the names differ."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from stepbench.checking.traces import Tracked


class Twins(NamedTuple):
    pairs: list[tuple[Tracked, Tracked]]  # in the baseline's order
    ours: list[Tracked]  # without a twin
    theirs: list[Tracked]


def _distances(ours: list[np.ndarray], theirs: list[np.ndarray]) -> np.ndarray:
    """Return the distance, from 0 to 1, between each of our rows and each of theirs."""
    a, b = (np.nan_to_num(np.array(side), posinf=0, neginf=0) for side in (ours, theirs))
    left, right = np.linalg.norm(a, axis=1)[:, None], np.linalg.norm(b, axis=1)
    apart = np.sqrt(np.maximum(0, left**2 + right**2 - 2 * a @ b.T))
    return np.asarray(apart / (left + right + 1e-300))


def _features(tensor: Tracked) -> list[np.ndarray]:
    start = tensor.values[0][:256]
    gradient = tensor.gradients[0][:256] if tensor.gradients else np.zeros_like(start)
    return [start, gradient, tensor.values[-1][:256] - start]


def _assign(ours: list[Tracked], theirs: list[Tracked]) -> list[tuple[Tracked, Tracked]]:
    """Pair tensors by their initial values, first gradients and total change. Names break ties."""
    if len(ours) == len(theirs) == 1:
        return [(ours[0], theirs[0])]
    from scipy.optimize import linear_sum_assignment

    left, right = ([_features(tensor) for tensor in side] for side in (ours, theirs))
    cost = 0.3 * np.array([[a.name != b.name for b in theirs] for a in ours])
    for index, weight in enumerate((10, 1, 0.3)):
        cost += weight * _distances([f[index] for f in left], [f[index] for f in right])
    return [(ours[i], theirs[j]) for i, j in zip(*linear_sum_assignment(cost), strict=True)]


def twins(
    ours: list[Tracked], theirs: list[Tracked], kind: Callable[[Tracked], Hashable] = lambda _: None
) -> Twins:
    """Pair tensors that have one rank, `kind` and shape. Dimensions of length 1 are ignored."""
    groups: dict[Hashable, tuple[list[Tracked], list[Tracked]]] = defaultdict(lambda: ([], []))
    for side, tensors in enumerate((ours, theirs)):
        for tensor in tensors:
            shape = tuple(n for n in tensor.shape if n != 1)
            groups[shape, tensor.values[0].size, tensor.rank, kind(tensor)][side].append(tensor)
    twin = dict(pair for a, b in groups.values() if a and b for pair in _assign(a, b))
    taken = set(twin.values())
    return Twins(
        [(tensor, twin[tensor]) for tensor in ours if tensor in twin],
        [tensor for tensor in ours if tensor not in twin],
        [tensor for tensor in theirs if tensor not in taken],
    )
