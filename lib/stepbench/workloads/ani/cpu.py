# mypy: disable-error-code="no-untyped-def, no-untyped-call"
"""The fused AEV on a CPU: the kernel over a batch, on torch's threads, cached on disk."""

import hashlib
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from stepbench.workloads.ani import cells, cpu_kernel, faults, lanes
from stepbench.workloads.ani import definition as d
from stepbench.workloads.ani.cpu_kernel import BOND, TABLE, atom_pass
from stepbench.workloads.ani.fused import Pass
from stepbench.workloads.ani.lanes import at

_LAUNCH = threading.Lock()  # Without OpenMP, numba aborts when two threads launch at once.
_SOURCES = b"".join(Path(str(each.__file__)).read_bytes() for each in (d, lanes, cpu_kernel))


@numba.njit(nogil=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _share(
    first, stride, which, table, species, rows, cell, spans, members, x, g, v, out, scratch, near
):
    """Process every `stride`th molecule, which balances the threads on a batch sorted by size."""
    count, coincide = species.shape[1], False
    place, atoms = at(scratch, first * scratch.shape[1]), at(near, first * near.shape[1])
    rate, sums, bonds = at(place, 4 * count), at(place, 8 * count), at(place, 12 * count)
    writes_rows = which == d.FORWARD or which == d.PUSH
    for molecule in range(first, len(species), stride):
        for atom in range(count):
            for axis in range(3):
                source, target = 3 * (molecule * count + atom) + axis, 4 * atom + axis
                place[target], rate[target], sums[target] = x[source], v[source], 0
        kinds = at(species, molecule * count)
        for atom in range(count):
            if rows[molecule, atom] < 0:
                continue
            row = at(out if writes_rows else g, d.FEATURES * rows[molecule, atom])
            if writes_rows:
                for feature in range(d.FEATURES):
                    row[feature] = 0
            if kinds[atom] == d.PADDING:
                continue
            around = spans[cell[molecule, atom]], at(members, 0)
            args = at(table, 0), *around, kinds, place, rate, atom, row, sums, bonds, atoms
            # A constant for each pass lets the compiler drop what that pass does not use.
            if which == d.FORWARD:
                coincide |= atom_pass(d.FORWARD, *args)
            elif which == d.PULL:
                atom_pass(d.PULL, *args)
            elif which == d.PUSH:
                atom_pass(d.PUSH, *args)
            else:
                atom_pass(d.CURVE, *args)
        if not writes_rows:
            for atom in range(count):
                for axis in range(3):
                    out[3 * (molecule * count + atom) + axis] = sums[4 * atom + axis]
    return coincide


def _entry_points(revision: int) -> tuple[Any, Any]:
    """Return the entry points. They close over `revision`, so a new one makes numba recompile.

    numba's cache notices changes in this file and in a closure, but not in imported modules.
    """

    def serial(which, table, species, rows, cell, spans, members, x, g, v, out, scratch, near):
        args = which, table, species, rows, cell, spans, members, x, g, v, out, scratch, near
        return _share(np.int64(0), np.int64(1), *args), revision

    def threaded(which, table, species, rows, cell, spans, members, x, g, v, out, scratch, near):
        coincide, threads = 0, len(near)
        for first in numba.prange(threads):
            coincide += _share(
                np.int64(first),
                threads,
                which,
                table,
                species,
                rows,
                cell,
                spans,
                members,
                x,
                g,
                v,
                out,
                scratch,
                near,
            )
        return coincide, revision

    compiled = numba.njit(serial, nogil=True), numba.njit(threaded, nogil=True, parallel=True)
    for each in compiled:
        with suppress(RuntimeError):  # no folder can be written
            each.enable_caching()
    return compiled


_serial, _threaded = _entry_points(int.from_bytes(hashlib.sha256(_SOURCES).digest()[:4]))


def kernel(species: Tensor, rows: Tensor, x: Tensor, checked: bool) -> Pass:
    if not checked and faults.unusable(species, x).any():
        raise faults.Noticed
    kinds = (
        species.numpy().copy()
    )  # The passes index with them, after the caller may have moved on.
    fixed = kinds, rows.numpy(), *cells.sort(x.numpy(), kinds != d.PADDING)

    def fill(which: int, x: Tensor, g: Tensor, v: Tensor, out: Tensor) -> None:
        if _run(which, fixed, [tensor.numpy().reshape(-1) for tensor in (x, g, v, out)]):
            raise faults.Noticed

    return fill


def _run(which: int, fixed: tuple[np.ndarray, ...], flat: list[np.ndarray]) -> bool:
    """Run one pass, and return whether two atoms coincide."""
    wanted, dtype, (molecules, count) = torch.get_num_threads(), flat[0].dtype, fixed[0].shape
    threads = min(wanted, molecules, numba.config.NUMBA_NUM_THREADS)
    room = count + 16  # The spare keeps threads off each other's cache lines.
    scratch = np.zeros((threads, (12 + BOND) * room), dtype), np.zeros((threads, room), np.int64)
    args = which, TABLE.astype(dtype), *fixed, *flat, *scratch
    if threads == 1:  # as in a DataLoader's worker, where OpenMP must not run after the fork
        return bool(_serial(*args)[0])
    with _LAUNCH:
        before = numba.get_num_threads()
        numba.set_num_threads(threads)
        try:
            return bool(_threaded(*args)[0])
        finally:
            numba.set_num_threads(before)
            if torch.get_num_threads() != wanted:  # Starting numba's OpenMP resets the count.
                torch.set_num_threads(wanted)
