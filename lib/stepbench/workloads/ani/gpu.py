# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
# ruff: noqa: SIM109
"""The fused AEV on a GPU, in Triton: one launch a pass, and one program for each centre atom.

The symbols are those of cpu_kernel.py. A program holds a block of neighbours k, a row each, and
visits every j for them. So k's gradient adds up in registers, with no sum across the block.
"""

import math
from contextlib import nullcontext
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepbench.workloads.ani import definition as d

FORWARD, PULL, PUSH, CURVE = map(tl.constexpr, (d.FORWARD, d.PULL, d.PUSH, d.CURVE))
RADIAL_CUTOFF, RADIAL_ETA = tl.constexpr(d.RADIAL_CUTOFF), tl.constexpr(d.RADIAL_ETA)
ANGULAR_CUTOFF, ANGULAR_ETA = tl.constexpr(d.ANGULAR_CUTOFF), tl.constexpr(d.ANGULAR_ETA)
FEATURES, RADIAL_FEATURES = tl.constexpr(d.FEATURES), tl.constexpr(d.RADIAL_FEATURES)
SQUEEZE, COINCIDENT, PI = map(tl.constexpr, (d.SQUEEZE, d.COINCIDENT, math.pi))
BLOCK, WARPS = 8, 1  # 8 vectors of 4 lanes fill a warp; a larger block spills registers.


@triton.jit
def _dot(a, b):
    return tl.sum(a * b, axis=1)[:, None]


@triton.jit
def _outer(e, a):
    return e[:, :, None] * a[:, None, :]


@triton.jit
def _from_centre(vectors, centre, others, real):
    axis = tl.arange(0, 4)[None, :]
    there = tl.load(vectors + 3 * others + axis, mask=real & (axis < 3), other=0.0)
    here = tl.load(vectors + 3 * centre + axis, mask=axis < 3, other=0.0)
    return tl.where(real, there - here, 0.0)


@triton.jit
def _bond(x, v, centre, others, real):
    """Where there is no atom, the length is beyond every cutoff."""
    vector, vector_v = _from_centre(x, centre, others, real), _from_centre(v, centre, others, real)
    r = tl.where(real, tl.sqrt(_dot(vector, vector)), 2 * RADIAL_CUTOFF)
    u = vector / r
    r_v = _dot(u, vector_v)
    return u, (vector_v - r_v * u) / r, r, r_v


@triton.jit
def _cutoff(r, radius: tl.constexpr):
    inside, turn = (r < radius).to(r.dtype), r * (PI / radius)
    cos = tl.cos(turn) * inside
    df = tl.sin(turn) * inside * (-0.5 * PI / radius)
    return (cos + inside) * 0.5, df, cos * (-0.5 * PI * PI / radius / radius)


@triton.jit
def _gaussians(offsets, eta: tl.constexpr):
    e, slope = tl.exp(offsets * offsets * -eta), offsets * (-2 * eta)
    return e, slope * e, (slope * slope - 2 * eta) * e


@triton.jit
def _by_angle(c, cosines, sines):
    cos = c * SQUEEZE
    sin = tl.sqrt(1 - cos * cos)
    b = 0.5 + cos * cosines + sin * sines
    db = (cosines - cos / sin * sines) * SQUEEZE
    ddb = sines / (sin * sin * sin) * (-SQUEEZE * SQUEEZE)
    b2 = b * b
    b4 = b2 * b2
    b8 = b4 * b4
    b16 = b8 * b8
    b30 = b2 * b4 * b8 * b16
    return b16 * b16, 32 * b * db * b30, (992 * db * db + 32 * b * ddb) * b30


@triton.jit
def _radial(WHICH: tl.constexpr, table, row, kinds, real, u, u_v, r, r_v):
    """Adds to the row, or reads it and returns each bond's gradient."""
    shift = tl.arange(0, 16)[None, :]
    e, de, dde = _gaussians(r - tl.load(table + shift), RADIAL_ETA)
    f, df, ddf = _cutoff(r, RADIAL_CUTOFF)
    slope, push = 0.25 * (de * f + e * df), tl.zeros_like(u)
    if WHICH == FORWARD or WHICH == PUSH:
        terms = 0.25 * e * f if WHICH == FORWARD else slope * r_v
        for kind in tl.static_range(4):
            total = tl.sum(tl.where(real & (kinds == kind), terms, 0.0), axis=0)
            tl.atomic_add(row + 16 * kind + shift, total[None, :], sem="relaxed")
    else:
        g = tl.load(row + 16 * kinds + shift, mask=real, other=0.0)
        if WHICH == PULL:
            push = _dot(g, slope) * u
        else:
            bend = 0.25 * (dde * f + 2 * de * df + e * ddf)
            push = _dot(g, bend) * r_v * u + _dot(g, slope) * u_v
    return push


@triton.jit
def _angular(WHICH: tl.constexpr, table, g, counted, uj, uj_v, rj, rj_v, uk, uk_v, rk, rk_v):
    """For one j and each counted k: the term or its rate, or from `g` the gradient for k."""
    angle = tl.arange(0, 8)[None, :]
    c, c_v = _dot(uj, uk), _dot(uj_v, uk) + _dot(uj, uk_v)
    a, da, dda = _by_angle(c, tl.load(table + 20 + angle), tl.load(table + 28 + angle))
    shifts = tl.load(table + 16 + tl.arange(0, 4)[None, :])
    e, de, dde = _gaussians(0.5 * (rj + rk) - shifts, ANGULAR_ETA)
    fj, dfj, _ = _cutoff(rj, ANGULAR_CUTOFF)
    fk, dfk, ddfk = _cutoff(rk, ANGULAR_CUTOFF)
    two = 2 * counted.to(c.dtype)
    w, w_k = two * fj * fk, two * fj * dfk
    w_v, m_v = two * dfj * fk * rj_v + w_k * rk_v, 0.5 * (rj_v + rk_v)
    if WHICH == FORWARD:
        result = _outer(w * e, a)
    elif WHICH == PUSH:
        result = _outer(w_v * e + w * m_v * de, a) + _outer(w * c_v * e, da)
    else:
        ge, gde = tl.sum(g * e[:, :, None], axis=1), tl.sum(g * de[:, :, None], axis=1)
        s, s_m, s_c = _dot(ge, a), _dot(gde, a), _dot(ge, da)
        along, across, q = w_k * s + 0.5 * w * s_m, w * s_c, (uj - c * uk) / rk
        if WHICH == PULL:
            result = along * uk + across * q
        else:
            s_mm = _dot(tl.sum(g * dde[:, :, None], axis=1), a)
            s_mc, s_cc = _dot(gde, da), _dot(ge, dda)
            along_v = two * (ddfk * rk_v * fj + dfk * dfj * rj_v) * s
            along_v += w_k * (s_m * m_v + s_c * c_v)
            along_v += 0.5 * (w_v * s_m + w * (s_mm * m_v + s_mc * c_v))
            across_v = w_v * s_c + w * (s_mc * m_v + s_cc * c_v)
            q_v = (uj_v - c_v * uk - c * uk_v - rk_v * q) / rk
            result = along_v * uk + along * uk_v + across_v * q + across * q_v
    return result


@triton.jit
def _slot(one, other):
    low, high = tl.minimum(one, other), tl.maximum(one, other)
    return 16 * low * (7 - low) + 32 * high + RADIAL_FEATURES


@triton.jit(do_not_specialize=["count"])
def kernel(
    table, species, rows, x, g, v, out, coincide, count, WHICH: tl.constexpr, BLOCK: tl.constexpr
):
    centre = tl.program_id(0).to(tl.int64)
    if tl.load(species + centre) < 0:
        return
    first = centre - centre % count
    WRITES: tl.constexpr = WHICH == FORWARD or WHICH == PUSH
    row = (out if WRITES else g) + tl.load(rows + centre) * FEATURES
    axis, cell = tl.arange(0, 4)[None, :], tl.arange(0, 4)[:, None] * 8 + tl.arange(0, 8)[None, :]
    one = tl.zeros((1, 1), tl.int64)

    for start in range(0, count, BLOCK):
        k = first + start + tl.arange(0, BLOCK)[:, None]
        kinds = tl.load(species + k, mask=k < first + count, other=-1)
        real = (kinds >= 0) & (k != centre)
        uk, uk_v, rk, rk_v = _bond(x, v, centre, k, real)
        if WHICH == FORWARD:
            tl.store(coincide + 0 * k, 1, mask=rk < COINCIDENT)
        push = _radial(WHICH, table, row, kinds, real, uk, uk_v, rk, rk_v)

        for kind in range(4 * (tl.min(rk) < ANGULAR_CUTOFF).to(tl.int32)):  # j's element
            cells = tl.zeros((BLOCK, 4, 8), rk.dtype)
            if not WRITES:
                places = row + _slot(kind, kinds)[:, :, None] + cell[None, :, :]
                cells = tl.load(places, mask=real[:, :, None], other=0.0)
            for offset in range(count):
                j = first + offset
                if (tl.load(species + j) == kind) & (j != centre):
                    uj, uj_v, rj, rj_v = _bond(x, v, centre, j + one, one == 0)
                    if tl.min(rj) < ANGULAR_CUTOFF:
                        # A pair adds to the features once, and to the gradients of both its atoms.
                        counted = (k < j) if WRITES else (k != j)
                        result = _angular(
                            WHICH, table, cells, counted, uj, uj_v, rj, rj_v, uk, uk_v, rk, rk_v
                        )
                        if WRITES:
                            cells += result
                        else:
                            push += result
            if WRITES:
                for other in tl.static_range(4):
                    total = tl.sum(tl.where((kinds == other)[:, :, None], cells, 0.0), axis=0)
                    tl.atomic_add(row + _slot(kind, other) + cell, total, sem="relaxed")

        if not WRITES:
            tl.atomic_add(out + 3 * k + axis, push, mask=real & (axis < 3), sem="relaxed")
            recoil = -tl.sum(push, axis=0)[None, :]
            tl.atomic_add(out + 3 * centre + axis, recoil, mask=axis < 3, sem="relaxed")


@cache
def _table(device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.tensor(d.TABLE, dtype=dtype, device=device)


def run(
    which: int, species: Tensor, rows: Tensor, x: Tensor, g: Tensor, v: Tensor, out: Tensor
) -> bool:
    coincide = torch.zeros(1, dtype=torch.int32, device=x.device)
    given = _table(x.device, x.dtype), species, rows, x, g, v, out.zero_(), coincide
    with torch.cuda.device(x.device) if x.is_cuda else nullcontext():
        kernel[(species.numel(),)](*given, species.shape[1], which, BLOCK, num_warps=WARPS)
    return which == d.FORWARD and bool(coincide)  # Only the forward pass waits for the device.
