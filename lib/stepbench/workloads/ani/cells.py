"""Sorting atoms into cubic cells, so that the CPU's search for neighbours takes linear time."""

from typing import NamedTuple

import numpy as np

from stepbench.workloads.ani import definition as d

FEW_ATOMS = 600  # Up to about here, scanning the whole molecule is faster than sorting it.
EDGE = 1.001 * d.RADIAL_CUTOFF  # The spare is for the rounding of a distance.
SIDE = 2**10  # Cells along an axis. Beyond that they repeat, which only adds atoms to scan.


class Cells(NamedTuple):
    """An atom in cell c has its neighbours in `members[start:end]`, for each of `spans[c]`."""

    cell: np.ndarray  # molecules x atoms
    spans: np.ndarray  # cells x spans x 2
    members: np.ndarray  # each real atom's place in its molecule


def sort(x: np.ndarray, real: np.ndarray) -> Cells:
    molecules, atoms = np.nonzero(real)
    cell = np.zeros(real.shape, np.int64)
    if real.shape[1] <= FEW_ATOMS:  # Each molecule is one cell.
        cell[:] = np.arange(len(real))[:, None]
        sizes = real.sum(1)
        ends = sizes.cumsum()
        return Cells(cell, np.stack([ends - sizes, ends], 1)[:, None], atoms.copy())

    def key(molecule: np.ndarray, place: np.ndarray) -> np.ndarray:
        return np.asarray(molecule * SIDE**3 + place % SIDE @ [SIDE**2, SIDE, 1])

    places = (np.floor(x[real].astype(float) / EDGE) % SIDE).astype(np.int64)
    keys = key(molecules, places)
    order = keys.argsort(kind="stable")
    _, first, cell[real] = np.unique(keys, return_index=True, return_inverse=True)
    steps = np.indices((3, 3, 3)).reshape(3, -1).T - 1
    around = key(molecules[first, None], places[first, None] + steps)
    spans = np.searchsorted(keys[order], np.stack([around, around + 1], -1))
    return Cells(cell, spans, atoms[order])
