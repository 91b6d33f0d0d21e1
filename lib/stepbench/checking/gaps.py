"""How far apart two traces are, for each returned value, parameter and buffer at each step."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from stepbench import text
from stepbench.checking import pairing
from stepbench.checking.traces import Copy, Returned, Trace, Tracked, epsilon

RETURNS, GRADIENTS, UPDATES = "returned values", "gradients", "parameter updates"
AVERAGES, BUFFERS = "weight averages", "buffers"
STATISTICS = ("running_mean", "running_var")
MIN_FILL = 20  # A value that masks out others is at least this large.
ZERO_ROUNDINGS = 256  # A gradient within this many roundings of its neighbours may be a true zero.

Pairs = list[tuple[Tracked, Tracked]]


class Mismatch(Exception):
    """The sides differ in a way that no tolerance allows, such as in a shape."""


class Gap(NamedTuple):
    """How far one quantity is from the baseline's at each step, relative to the baseline's size."""

    quantity: str
    label: str
    key: int  # tells apart the baseline's tensors of one label
    error: np.ndarray
    size: np.ndarray  # the difference in norm alone, which noise in the direction leaves alone
    share: float = 1.0  # its elements' size over that of the largest tensor near it
    unit: float = 1.0  # the baseline's norm, of which the errors are shares
    zero: bool = False  # whether the baseline's is no more than the rounding of that one
    spacing: float | None = None  # set if only this rounding of stored numbers separates the sides


def _norms(rows: np.ndarray) -> np.ndarray:
    return np.asarray(np.sqrt(np.square(rows).sum(-1)))


def _apart(
    ours: np.ndarray, theirs: np.ndarray, rounding: float | np.ndarray = 0.0, pooled: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's relative error, and the relative difference between its two norms.

    If `pooled`, a row that is smaller than the average is measured against the average row.
    """
    a, b = _norms(ours), _norms(theirs)
    typical = a if a.any() else b
    usual = typical[typical > 0].mean() if typical.any() else 1.0
    scale = np.maximum(a, usual) if pooled else np.where(a > 0, a, usual)
    error, size = _norms(ours - theirs) - rounding, abs(a - b) - rounding
    return np.maximum(0, error) / scale, np.maximum(0, size) / scale


def _bands(values: np.ndarray) -> list[np.ndarray]:
    """Group the values by magnitude, so that large mask values do not hide errors in the rest."""
    sizes = abs(values)
    ordered = np.sort(sizes) if sizes.max() >= MIN_FILL else sizes[:0]
    cuts = ordered[1:][(ordered[1:] >= MIN_FILL) & (ordered[1:] / 8 > ordered[:-1])]
    return [(low <= sizes) & (sizes < high) for low, high in pairwise([0, *cuts, np.inf])]


def _returned(place: str, ours: Returned, theirs: Returned, exact: bool) -> tuple[float, float]:
    a, b = ours.values, theirs.values
    if ours.shape != theirs.shape or a.shape != b.shape:
        raise Mismatch(f"the result{place} has shape {theirs.shape}, not {ours.shape}")
    kinds = {a.dtype.kind, b.dtype.kind}
    if kinds & set("US") or ("f" not in kinds and exact):
        if not np.array_equal(a, b):
            raise Mismatch(f"the result{place} differs, and it holds no floats that could round")
        return 0.0, 0.0
    if "f" not in kinds and a.size > 1:  # In another precision, near ties fall the other way.
        return float(np.mean(a != b)), 0.0
    a, b = a.astype(float), b.astype(float)
    infinite = np.isinf(a) | np.isinf(b)  # A mask may hold infinities, on both sides alike.
    if (a[infinite] != b[infinite]).any() or (infinite.all() and a.size):
        raise Mismatch(f"the result{place} is infinite")
    a, b = a[~infinite], b[~infinite]
    error = size = 0.0
    for band in () if np.array_equal(a, b) else _bands(a):
        scale = abs(a[band]).max() or abs(b[band]).max() or 1.0
        x, y = a[band] / scale, np.clip(b[band] / scale, -1e100, 1e100)
        errors, sizes = _apart(x[None], y[None])
        error, size = max(error, errors[0], abs(x - y).max()), max(size, sizes[0])
    return error, size


def returned(ours: Trace, theirs: Trace) -> Iterator[Gap]:
    exact, found = ours.precisions == theirs.precisions, dict[str, np.ndarray]()
    for step, (a, b) in enumerate(zip(ours.results, theirs.results, strict=True)):
        if a.keys() != b.keys():
            said = [f"{text.count(len(s), 'value')} {''.join(list(s)[:4])}".strip() for s in (a, b)]
            raise Mismatch(f"the baseline returns {said[0]} and the candidate {said[1]}")
        for place in a:
            steps = found.setdefault(place, np.zeros((2, len(ours.results))))
            steps[:, step] = _returned(place, a[place], b[place], exact)
    for place, (error, size) in found.items():
        yield Gap(RETURNS, place, 0, error, size)


def _among(
    quantity: str, rows: list[tuple[Tracked, np.ndarray, np.ndarray, float, int]]
) -> Iterator[Gap]:
    """Yield the gaps of tensors whose true value may be 0, judging each beside its neighbours.

    The gradient of a bias before a batch norm is such a tensor. Each row holds the baseline's
    record, the baseline's and the candidate's values at each step, their rounding error and the
    number of elements.
    """
    sizes = [[_norms(x).max() / math.sqrt(count) for x in (a, b)] for _, a, b, _, count in rows]
    for index, (tensor, a, b, rounding, count) in enumerate(rows):
        # Sizes span decades in a deep network, so only the neighbours say what is tiny.
        largest = max(ours for ours, _ in sizes[max(0, index - 2) : index + 3])
        spacing = min(epsilon(tensor.dtype), epsilon("float32"))
        zero = ZERO_ROUNDINGS * spacing * largest * math.sqrt(count)
        error, apart = _apart(a, b, rounding + zero, pooled=quantity == GRADIENTS)
        share = max(sizes[index]) / largest if largest else 1.0
        is_zero = bool(a.any() and _norms(a).max() < zero)
        yield Gap(quantity, tensor.label, id(tensor), error, apart, share, _norms(a).max(), is_zero)


def gradients(pairs: Pairs, driven: bool) -> Iterator[Gap]:
    """Yield the gaps between gradients. If the step trains, only those used in an update count."""
    trains = any(a.moved for a, _ in pairs)
    rows = []
    for ours, theirs in pairs:
        used = ours.updates.any(1) | theirs.updates.any(1) | (not trains)
        used = used | np.array([settings is not None for settings in ours.settings])
        if not used.any() or not (ours.has_gradient or theirs.has_gradient):
            continue
        if trains and not (ours.has_gradient and theirs.has_gradient) and ours.fed != theirs.fed:
            continue  # One side gets them past autograd, so only the updates are compared.
        a, b = (np.array(side.gradients) * used[:, None] for side in (ours, theirs))
        for step, (x, y) in enumerate(zip(ours.received, theirs.received, strict=True)):
            if not driven and x is not None and y is not None:
                a[step], b[step] = x, y
        rows.append((ours, a, b, 0.0, math.prod(ours.shape)))
    return _among(GRADIENTS, rows)


def _by_element(ours: np.ndarray, theirs: np.ndarray, rounding: np.ndarray) -> np.ndarray:
    """Return, for each step, the relative error that the worst 2% of the elements exceed.

    Each error is relative to the element's largest update so far. Elements whose updates are lost
    in rounding do not count.
    """
    scale = np.maximum.accumulate(np.maximum(abs(ours), abs(theirs)))
    errors = np.maximum(0, abs(ours - theirs) - rounding) / (scale + 1e-300)
    spared = (2 * scale > rounding).sum(1) // 50
    return np.asarray(np.sort(errors)[np.arange(len(errors)), -1 - spared])


def _decays_otherwise(ours: Tracked, theirs: Tracked) -> bool:
    """Whether the updates differ in proportion to the weights, as with another weight decay."""
    start = ours.values[0]
    apart = ours.values[-1] - start - (theirs.values[-1] - theirs.values[0])
    rounding = 2 * epsilon(ours.dtype, theirs.dtype) * len(ours.gradients) * _norms(start)
    if start.size < 64 or not np.ptp(start) or not np.ptp(apart) or _norms(apart) < rounding:
        return False
    moved = ours.values[-1] - start
    proportional = np.ptp(moved) and abs(np.corrcoef(start, moved)[0, 1]) > 0.5
    return bool(not proportional and abs(np.corrcoef(start, apart)[0, 1]) > 0.9)


def updates(pairs: Pairs, driven: bool) -> Iterator[Gap]:
    """Yield the gaps between updates, for parameters that change by more than a rounding error."""
    for ours, theirs in pairs:
        if not (ours.moved or theirs.moved):
            continue
        spacing, values = epsilon(ours.dtype, theirs.dtype), abs(np.array(ours.values))
        rounding = spacing * np.maximum(values[1:], values[:-1])
        if "float16" in (ours.dtype, theirs.dtype):
            rounding += 2**-24  # its smallest number
        moves = np.maximum(abs(ours.updates), abs(theirs.updates))
        if driven and "real" not in ours.fed:
            if not (moves > 4 * rounding).any():
                continue
            error = _by_element(ours.updates, theirs.updates, 2 * rounding)
            yield Gap(UPDATES, ours.label, id(ours), error, 0 * error, spacing=spacing)
        elif _decays_otherwise(ours, theirs):
            raise Mismatch(f"the weight decay of {ours.label} differs")
        elif (_norms(moves) > 2 * _norms(rounding)).any():
            error, size = _apart(ours.updates, theirs.updates, _norms(rounding) / 2)
            yield Gap(UPDATES, ours.label, id(ours), error, size)


def _copy_error(ours: Tracked, a: Copy, theirs: Tracked, b: Copy, driven: bool) -> float:
    x, y = (a.values - ours.values[0])[None], (b.values - theirs.values[0])[None]
    spacing = epsilon(a.dtype, b.dtype, ours.dtype, theirs.dtype)
    rounding = spacing * len(ours.values) * np.maximum(abs(a.values), abs(ours.values[0]))
    if not driven:
        return float(_apart(x, y, _norms(rounding))[0][0])
    # An element's moves may cancel, and then leave only the rounding of each.
    return float(_by_element(x, y, rounding + 16 * spacing * np.median(abs(x)))[0])


def averages(pairs: Pairs, driven: bool) -> Iterator[Gap]:
    """Yield the gaps between moving averages of the weights.

    Each is compared with the other side's closest copy of that parameter, or with its initial
    value.
    """
    for ours, theirs in pairs:
        errors = []
        for one, other in ((ours, theirs), (theirs, ours)):
            copies = [*other.copies, Copy(other.dtype, other.values[0], False)]
            errors += [
                min(_copy_error(one, a, other, b, driven) for b in copies)
                for a in one.copies
                if a.average
            ]
        if errors:
            error = np.zeros(len(ours.gradients))
            error[-1] = max(errors)
            dtypes = [copy.dtype for copy in ours.copies if copy.average]
            spacing = epsilon(ours.dtype, theirs.dtype, *dtypes) if driven else None
            yield Gap(AVERAGES, ours.label, id(ours), error, 0 * error, spacing=spacing)


def buffers(ours: Trace, theirs: Trace) -> Iterator[Gap]:
    """Yield the gaps between buffers. An unpaired one counts only if it is a norm's statistic."""

    def short_name(buffer: Tracked) -> str:
        return buffer.name.rpartition(".")[2]

    def is_statistic(buffer: Tracked) -> bool:
        return short_name(buffer) in STATISTICS and buffer.moved

    if not any(buffer.moved for buffer in ours.buffers + theirs.buffers):
        return iter(())
    named = pairing.twins(ours.buffers, theirs.buffers, short_name)
    renamed = pairing.twins(named.ours, named.theirs)
    for side, single in (("baseline", renamed.ours), ("candidate", renamed.theirs)):
        for buffer in filter(is_statistic, single):
            raise Mismatch(f"only the {side} keeps the buffer {buffer.name}")
    rows = []
    for a, b in named.pairs + [pair for pair in renamed.pairs if any(map(is_statistic, pair))]:
        x, y = (np.nan_to_num(np.array(side.values), posinf=0, neginf=0) for side in (a, b))
        if a.moved or b.moved:
            rounding = epsilon(a.dtype, b.dtype) * _norms(x).max()
            rows.append((a, x[1:] - x[0], y[1:] - y[0], rounding, x.shape[1]))
    return _among(BUFFERS, rows)


def total_movement(trace: Trace) -> float:
    """Estimate the norm of the total change in all parameters, from their sampled elements."""
    return math.sqrt(
        sum(
            math.prod(p.shape) * np.square(p.values[-1] - p.values[0]).mean()
            for p in trace.parameters
        )
    )


def share_lost(pairs: Pairs) -> float:
    """Return the share of the total change that is in elements which change on one side only."""
    lost = whole = 0.0
    for ours, theirs in pairs:
        a, b = (side.values[-1] - side.values[0] for side in (ours, theirs))
        moved = math.prod(ours.shape) / a.size * np.maximum(abs(a), abs(b))
        lost, whole = lost + moved[(a == 0) | (b == 0)].sum(), whole + moved.sum()
    return float(lost / whole) if whole else 1.0
