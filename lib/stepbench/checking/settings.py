"""Optimizer settings: reading those that alter the arithmetic, and naming one that differs."""

import math
from collections.abc import Iterator
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from stepbench.checking.traces import Tracked, epsilon

IMPLEMENTATION = {"foreach", "fused", "capturable", "differentiable"}
CLASS, STOCK = "the optimizer", "is torch's own"


class Difference(NamedTuple):
    words: str
    decisive: bool  # even if the updates agree; otherwise it only explains why they do not


def plain(value: Any) -> Any:
    """Convert numbers, text and sequences of them to plain values, and anything else to None."""
    if isinstance(value, bool | int | str):
        return value
    if isinstance(value, list | tuple):
        return tuple(map(plain, value))
    if isinstance(value, dict):
        return tuple(map(plain, value.items()))
    if isinstance(value, Real) or getattr(value, "shape", None) in ((), (1,)):
        return float(value)
    return None


def read(optimizer: Any, group: dict[str, Any]) -> dict[str, Any]:
    kind = type(optimizer)
    found = {CLASS: kind.__name__, STOCK: kind.__module__.startswith("torch.optim.")}
    names = [name for name in getattr(optimizer, "defaults", group) if name not in IMPLEMENTATION]
    found |= {name: plain(group.get(name)) for name in names}
    if not found.get("weight_decay"):
        found.pop("decoupled_weight_decay", None)
    if not found.get("momentum"):
        found.pop("dampening", None)
    return found


def close(ours: Any, theirs: Any, tolerance: float = 1e-6) -> bool:
    if isinstance(ours, tuple) and isinstance(theirs, tuple) and len(ours) == len(theirs):
        return all(close(a, b, tolerance) for a, b in zip(ours, theirs, strict=True))
    if isinstance(ours, int | float) and isinstance(theirs, int | float):
        return math.isclose(ours, theirs, rel_tol=tolerance, abs_tol=1e-20)
    return bool(ours == theirs)


def contrast(ours: Any, theirs: Any) -> str:
    a, b = (f"{value:.7g}" if isinstance(value, float) else value for value in (ours, theirs))
    return f"{a} in the baseline and {b} in the candidate"


def _would_show(name: str, steps: list[tuple[Any, Any]], spacing: float) -> bool:
    """Whether this difference in a setting is large enough to show in the updates.

    If it is, and the updates still agree, then the step compensates for it elsewhere.
    """
    if name == "lr":
        return any(not close(a.get(name), b.get(name), 0.25) for a, b in steps)
    decays = [(a.get("lr") or 0) * ((a.get(name) or 0) - (b.get(name) or 0)) for a, b in steps]
    return bool(np.abs(decays).max() > 4 * spacing)


def differences(
    pairs: list[tuple[Tracked, Tracked]], tolerance: float | None
) -> Iterator[Difference]:
    for ours, theirs in pairs:
        both = list(zip(ours.settings, theirs.settings, strict=True))
        steps, named = [(a, b) for a, b in both if a and b], {STOCK}
        for step, (a, b) in enumerate(both, 1):
            if not a or not b:
                continue
            # AdamW is Adam with one more setting.
            alike = a[STOCK] and b[STOCK] and a[CLASS].rstrip("W") == b[CLASS].rstrip("W")
            for name in a:
                if name in named or name not in b or close(a[name], b[name], tolerance or 1e-6):
                    continue
                named.add(name)
                if name in ("lr", "weight_decay"):
                    decisive = not _would_show(name, steps, epsilon(ours.dtype, theirs.dtype))
                else:
                    decisive = alike and name != CLASS
                words = f"{name} is {contrast(a[name], b[name])}"
                if name == "decoupled_weight_decay" and a[CLASS] != b[CLASS]:
                    words = f"{CLASS} is {contrast(a[CLASS], b[CLASS])}"
                yield Difference(f"{words}, for {ours.label} at step {step}", decisive)
