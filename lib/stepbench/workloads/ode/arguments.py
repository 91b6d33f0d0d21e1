"""A problem's numbers as users give them, checked and placed on the device."""

import math
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepbench import names
from stepbench.errors import InputError, Unsupported
from stepbench.workloads.precision import select

MAX_POINTS = 1_000_000

Span = tuple[float, float]


def numbers(name: str, value: Any) -> Tensor:
    """Finite real numbers in at most one dimension, on the host in float64."""
    try:
        if not isinstance(value, Tensor):
            value = torch.from_numpy(np.array(value))
        usable = not value.is_complex() and value.dtype != torch.bool
    except (TypeError, ValueError, RuntimeError):
        usable = False
    if not usable:
        raise InputError(f"{name} must be real numbers, not {value!r:.60}")
    found: Tensor = value.detach().cpu().double()
    if found.ndim > 1 and found.shape[1:] != (1,):
        raise InputError(f"{name} must have one dimension, not the shape {tuple(found.shape)}")
    if not found.isfinite().all():
        raise InputError(f"{name} must be finite, with no NaN")
    return found.reshape(-1)


def initial_value(u0: Any, device: str | torch.device | None, precision: str) -> Tensor:
    """Return `u0` as a tensor. Its device and dtype decide those of the whole problem."""
    name = names.precision(precision)
    if name not in ("fp64", "fp32", "fp16", "bf16"):
        raise InputError(f"precision must be fp64, fp32, fp16 or bf16 here, not {name}")
    values, dtype = numbers("u0", u0), getattr(torch, names.PRECISIONS[name])
    if not len(values):
        raise InputError("u0 is empty; give a value for each equation")
    wanted = str(device or (u0.device if isinstance(u0, Tensor) else "cpu"))
    try:
        place = select(wanted) if wanted == "auto" else torch.device(wanted)
        torch.empty(1, device=place)
    except (RuntimeError, AssertionError, ImportError) as error:
        why = str(error).splitlines()[0]
        raise InputError(f'device {wanted!r} cannot be used ({why:.100}); try "auto"') from None
    if place.type == "mps" and name == "fp64":
        raise Unsupported('MPS has no fp64; pass precision="fp32"')
    return values.to(dtype).to(place)


def time_span(tspan: Any, dtype: torch.dtype) -> Span:
    ends = numbers("tspan", tspan).tolist()
    if len(ends) != 2 or ends[0] == ends[1]:
        raise InputError(f"tspan must be two different times, (start, end), not {tspan!r:.60}")
    if abs(ends[1] - ends[0]) < 16 * torch.finfo(dtype).eps * max(map(abs, ends)):
        raise InputError(
            f"{dtype} cannot tell the times within {tuple(ends)} apart; count time from the start"
        )
    return ends[0], ends[1]


def within(name: str, value: Any, tspan: Span) -> Tensor:
    """Check that the times lie in `tspan`, allowing for float32's rounding, and return them."""
    times, (low, high) = numbers(name, value), sorted(tspan)
    slack = min(2e-7 * max(abs(low), abs(high)), 1e-3 * (high - low))
    if len(outside := times[(times < low - slack) | (times > high + slack)]):
        raise InputError(f"{name} has {float(outside[0]):g}, outside tspan {tspan}; widen tspan")
    return times


def grid_points(grid: Any, tspan: Span) -> Tensor:
    """Return the times of a grid given as a count (integer), a step (float) or a list of times."""
    start, end = tspan

    def count(size: float, least: int) -> int:
        if not least <= size <= MAX_POINTS:
            raise InputError(
                f"the grid must have {least} to {MAX_POINTS:,} points, not {size:,.0f} "
                "(an integer is a count, and a float a step)"
            )
        return math.ceil(size)

    if getattr(grid, "ndim", None) == 0:
        grid = grid.item()
    if isinstance(grid, Integral):
        return torch.linspace(start, end, count(int(grid), 2), dtype=torch.float64, device="cpu")
    if isinstance(grid, float):
        if not 0 < abs(grid) <= abs(end - start) * (1 + 1e-9) or grid < 0 < end - start:
            raise InputError(
                f"the grid's step must be positive and fit into tspan {tspan}, not {grid:g} "
                "(an integer is a count, and a float a step)"
            )
        steps = count(abs((end - start) / grid) * (1 - 1e-7) + 1, 1) - 1
        inner = start + math.copysign(grid, end - start) * np.arange(steps)
        return torch.from_numpy(np.append(inner, end))
    if hasattr(grid, "__len__"):
        count(len(grid), 1)
    return within("grid", grid, tspan)
