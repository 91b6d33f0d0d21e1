"""Whether two sides computed the same thing, judged from their traces."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from stepbench import text


class Returned(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    values: np.ndarray


class Parameter(NamedTuple):
    """Sampled elements of one parameter: at the start, and after each step."""

    shape: tuple[int, ...]
    dtype: str
    start: np.ndarray
    moved: list[np.ndarray]
    gradients: list[np.ndarray]


class Trace(NamedTuple):
    results: list[dict[str, Returned]]
    parameters: list[Parameter]
    precisions: list[str]  # all that its operations used


class Level(NamedTuple):
    name: str
    epsilon: float
    returned: float  # the relative error allowed in what a step returns
    learned: float  # and in gradients and updates, which cancel more
    jitter: float  # what the rounding of one pass amounts to


LEVELS = {  # from the highest precision to the lowest
    "float64": Level("fp64", 2**-52, 1e-7, 1e-6, 2**-48),
    "float32": Level("fp32", 2**-23, 1e-3, 5e-3, 2**-19),
    "tf32": Level("tf32", 2**-10, 2e-2, 0.1, 2**-10),
    "float16": Level("fp16", 2**-10, 2e-2, 0.1, 2**-10),
    "bfloat16": Level("bf16", 2**-7, 5e-2, 0.2, 2**-7),
}
ROOM = 4  # A difference may be this many times what rounding does to the baseline itself.
DRAWS = (1, -1, 1.5, -1.5)  # multiples of the jitter, tried while a difference stands
CHAOS = 0.7  # Past this tolerance, only the size of a quantity can be compared.
RETURNS, UPDATES, GRADIENTS = "returned values", "parameter updates", "gradients"


Key = tuple[str, int, str]  # a quantity, a step, and a place in what the step returned


class Mismatch(Exception):
    """A difference that no tolerance excuses."""


class Gap(NamedTuple):
    """How far one quantity is from the baseline's, as shares of the baseline's."""

    error: float
    size: float  # the difference in norm alone, which noise in the direction leaves alone


def _norm(values: np.ndarray) -> float:
    return math.sqrt(np.square(values).sum())


def _gap(ours: np.ndarray, theirs: np.ndarray, rounding: float = 0.0) -> Gap:
    a, b = _norm(ours), _norm(theirs)
    if a == b == 0:
        return Gap(0.0, 0.0)
    error, size = max(0, _norm(ours - theirs) - rounding), max(0, abs(a - b) - rounding)
    return Gap(error / (a or b), size / (a or b))


def _returned_gaps(
    ours: dict[str, Returned], theirs: dict[str, Returned], exact: bool
) -> Iterator[tuple[str, Gap]]:
    if ours.keys() != theirs.keys():
        said = [
            text.count(len(side), "value") + " " + "".join(list(side)[:4])
            for side in (ours, theirs)
        ]
        raise Mismatch(
            f"the baseline returns {said[0].strip()} and the candidate {said[1].strip()}"
        )
    for place, (shape, _, a) in ours.items():
        b = theirs[place].values
        if shape != theirs[place].shape or a.shape != b.shape:
            raise Mismatch(f"the result{place} has shape {theirs[place].shape}, not {shape}")
        kinds = {a.dtype.kind, b.dtype.kind}
        if kinds & set("US") or ("f" not in kinds and exact):
            if not np.array_equal(a, b):
                raise Mismatch(
                    f"the result{place} differs, and it holds no floats that could round"
                )
            yield place, Gap(0.0, 0.0)
            continue
        if "f" not in kinds and a.size > 1:  # In another precision, near ties fall the other way.
            yield place, Gap(float(np.mean(a != b)), 0.0)
            continue
        a, b = a.astype(float), b.astype(float)
        infinite = np.isinf(a) | np.isinf(b)  # A mask may hold infinities, on both sides alike.
        if (a[infinite] != b[infinite]).any() or (infinite.all() and a.size):
            raise Mismatch(f"the result{place} is infinite")
        a, b = a[~infinite], b[~infinite]
        gap = _gap(a, b)
        worst = np.abs(a - b).max() / np.abs(a).max() if a.any() else 0.0
        yield place, gap._replace(error=max(gap.error, float(worst)))


def _pairs(
    ours: list[Parameter], theirs: list[Parameter], field: str
) -> list[tuple[Parameter, Parameter]] | None:
    """Each active parameter with its twin: the same shape, and the nearest start and history.

    None if the two sides hold their parameters in different shapes.
    """
    shapes: dict[Any, tuple[list[Parameter], list[Parameter]]] = defaultdict(lambda: ([], []))
    for side, parameters in enumerate((ours, theirs)):
        for parameter in parameters:
            shapes[parameter.shape, parameter.start.size][side].append(parameter)
    pairs = []
    for left, right in shapes.values():
        single = [*left, *right]
        if left and right:
            from scipy.optimize import linear_sum_assignment
            from scipy.spatial.distance import cdist

            points = [
                [
                    np.r_[p.start[:256], getattr(p, field)[0][:256], getattr(p, field)[-1][:256]]
                    for p in side
                ]
                for side in (left, right)
            ]
            rows, columns = linear_sum_assignment(cdist(*points))
            pairs += [(left[i], right[j]) for i, j in zip(rows, columns, strict=True)]
            single = [p for i, p in enumerate(left) if i not in rows]
            single += [p for j, p in enumerate(right) if j not in columns]
        if any(getattr(p, field)[-1].any() for p in single):
            return None
    return pairs


def _weight(parameter: Parameter) -> float:
    """Makes a sample's norm stand for the whole tensor's."""
    return math.sqrt(max(1, math.prod(parameter.shape) / parameter.start.size))


def _joined(parameters: list[Parameter], field: str, step: int) -> np.ndarray:
    return np.concatenate([[0.0], *(_weight(p) * getattr(p, field)[step] for p in parameters)])


def _rounding(ours: Parameter, theirs: Parameter) -> float:
    """How much of an update is lost by the twin that is stored in a coarser dtype, if one is."""
    if ours.dtype == theirs.dtype:
        return 0.0
    epsilon = max(LEVELS.get(p.dtype, LEVELS["bfloat16"]).epsilon for p in (ours, theirs))
    return epsilon * _weight(ours) * _norm(ours.start)


def _field_gaps(ours: Trace, theirs: Trace, field: str) -> dict[Key, Gap]:
    """For `moved` or `gradients`. Empty if neither side has any, or rounding would hide them."""
    updates = field == "moved"
    quantity, verb = (UPDATES, "updates") if updates else (GRADIENTS, "computes gradients for")
    sides = [ours.parameters, theirs.parameters]
    active = [any(getattr(p, field)[-1].any() for p in side) for side in sides]
    if active[0] != active[1]:
        does, fails = ("baseline", "candidate") if active[0] else ("candidate", "baseline")
        hint = "backward() or optimizer.step()" if updates else "backward()"
        raise Mismatch(
            f"the {does} {verb} its parameters and the {fails} does not; is {hint} missing?"
        )
    if not active[0]:
        return {}

    steps = range(len(ours.results))
    if not (pairs := _pairs(ours.parameters, theirs.parameters, field)):
        # Different samples of elements give norms that are a few percent apart.
        norms = np.array(
            [[[_norm(_joined(side, field, step))] for side in sides] for step in steps]
        )
        return {
            (f"the sizes of {quantity}", step, ""): _gap(a, b, 0.1 * a[0])
            for step, (a, b) in enumerate(norms)
        }

    sides = [list(side) for side in zip(*pairs, strict=True)]
    whole = _norm(_joined(sides[0], field, -1))
    for a, b in pairs:
        least, most = sorted(_weight(p) * _norm(getattr(p, field)[-1]) for p in (a, b))
        if least == 0 and most > max(1e-4 * whole, 4 * _rounding(a, b) * updates):
            raise Mismatch(f"only one side {verb} a parameter of shape {a.shape}")
    rounding = math.hypot(*(_rounding(*pair) for pair in pairs)) * updates
    if rounding > whole / 4:
        return {}
    return {
        (quantity, step, ""): _gap(
            _joined(sides[0], field, step),
            _joined(sides[1], field, step),
            rounding * math.sqrt(step + 1) / 2,
        )
        for step in steps
    }


def _gaps(ours: Trace, theirs: Trace) -> dict[Key, Gap]:
    for name, side in (("baseline", ours), ("candidate", theirs)):
        arrays = [value.values for result in side.results for value in result.values()]
        if any(values.dtype.kind == "f" and np.isnan(values).any() for values in arrays):
            raise Mismatch(f"the {name} returns NaN")
        if not all(np.isfinite([*p.moved, *p.gradients]).all() for p in side.parameters):
            raise Mismatch(f"the {name} has NaN or infinity in its parameters or gradients")
    exact = ours.precisions == theirs.precisions
    # Gradients may be clipped or accumulated on the way to the same update, so updates come first.
    gaps = _field_gaps(ours, theirs, "moved") or _field_gaps(ours, theirs, "gradients")
    for step, results in enumerate(zip(ours.results, theirs.results, strict=True)):
        gaps |= {(RETURNS, step, place): gap for place, gap in _returned_gaps(*results, exact)}
    return dict(sorted(gaps.items(), key=lambda item: item[0][1]))


def level_of(*traces: Trace) -> Level:
    """The lowest precision that either side used."""
    used = {name for trace in traces for name in trace.precisions}
    used |= {value.dtype for trace in traces for value in trace.results[0].values()}
    level = LEVELS[next((name for name in reversed(LEVELS) if name in used), "float32")]
    if level.name == "tf32" and all("tf32" in trace.precisions for trace in traces):
        # torch convolves in TF32 by default. A step written in fp32 is held to fp32's tolerance.
        return LEVELS["float32"]._replace(jitter=level.jitter)
    return level


def judge(
    ours: Trace, theirs: Trace, disturbed: Callable[[float], Trace], tolerance: float | None = None
) -> dict[str, Any]:
    """`same` (None if nothing could be checked), and `words` that say what was checked.

    Training can amplify rounding far past a fixed tolerance. So before a difference counts, it is
    held against what `disturbed(jitter)` shows: the baseline with its parameters rounded otherwise.
    """
    level = level_of(ours, theirs)

    def allowed(quantity: str) -> float:
        return tolerance or (level.returned if quantity == RETURNS else level.learned)

    try:
        gaps = _gaps(ours, theirs)
    except Mismatch as mismatch:
        return {"same": False, "words": str(mismatch)}
    if not gaps:
        return {"same": None, "words": "unchecked: the steps return no numbers and train nothing"}

    own: dict[Key, Gap] = {}

    def limit(key: Key) -> Gap:
        error, size = (max(allowed(key[0]), ROOM * noise) for noise in own.get(key, (0, 0)))
        # The noise in size can be near zero by chance; the noise in the error is steadier.
        return Gap(error, max(size, error / (1 if key[0] == RETURNS else ROOM)))

    def first_excess() -> Key | None:
        return next((k for k, gap in gaps.items() if np.greater(gap, limit(k)).any()), None)

    for factor in () if tolerance else DRAWS:
        # One draw is a fair yardstick for many parameters, but not for a single loss.
        if (key := first_excess()) is None or (own and key[0] != RETURNS):
            break
        with suppress(Mismatch):  # Then this draw is no yardstick.
            for key, gap in _gaps(ours, disturbed(factor * level.jitter)).items():
                own[key] = Gap(*np.maximum(gap, own.get(key, gap)).tolist())

    if key := first_excess():
        (quantity, step, place), gap, most = key, gaps[key], limit(key)
        how, found, bound = (
            ("", gap.error, most.error)
            if gap.error > most.error
            else (" in size", gap.size, most.size)
        )
        words = f"{f'{quantity} {place}'.strip()} differ{how} by {_share(found)} at step {step + 1}"
        return {"same": False, "words": f"{words}; {level.name} allows {_share(bound)}"}

    worst: dict[str, float] = defaultdict(float)
    chaotic: dict[str, int] = {}
    for key, gap in gaps.items():
        quantity, step, _ = key
        if limit(key).error > CHAOS and gap.error > allowed(quantity):
            chaotic.setdefault(quantity, step)
        elif quantity not in chaotic:
            worst[quantity] = max(worst[quantity], gap.error)

    steps = len(ours.results)
    parts = [
        f"{quantity} {f'agree within {_share(error)}' if error else 'agree'} "
        f"over {text.count(chaotic.get(quantity, steps), 'step')}"
        for quantity, error in sorted(worst.items(), reverse=True)
    ]
    basis = f"tolerance {_share(tolerance)}" if tolerance else f"{level.name} tolerance"
    if own:
        basis += ", widened to what rounding does to the baseline itself"
    clauses = [f"{text.listed(parts)} ({basis})"] if parts else []
    clauses += [
        f"unchecked: {quantity} from step {step + 1}, where the baseline does not reproduce itself"
        for quantity, step in chaotic.items()
    ]
    return {"same": True if parts else None, "words": "; ".join(clauses)}


def _share(value: float) -> str:
    if value < 1e-4:
        return f"{value:.0e}"
    return f"{100 * value:.2g}%" if value < 0.1 else f"{value:.0%}"
