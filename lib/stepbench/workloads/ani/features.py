"""`aev`: check the molecules, and hand them to a back end."""

from typing import Any

import torch
from torch import Tensor

from stepbench.errors import InputError, choose
from stepbench.workloads.ani import definition as d
from stepbench.workloads.ani import fused, reference

BACKENDS = {"reference": reference.features, "fused": fused.features}


def _tensors(species: Any, coordinates: Any) -> tuple[Tensor, Tensor]:
    try:
        coordinates = torch.as_tensor(coordinates)
        species = torch.as_tensor(species, device=coordinates.device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"species and coordinates must be padded arrays of numbers ({error})"
        ) from None
    if species.ndim != 2 or coordinates.shape != (*species.shape, 3):
        raise InputError(
            "species must have the shape (molecules, atoms) and coordinates (molecules, atoms, 3), "
            f"not {tuple(species.shape)} and {tuple(coordinates.shape)}"
        )
    if species.is_floating_point() or species.dtype == torch.bool:
        raise InputError(f"species must be integers, not {species.dtype}")
    if coordinates.dtype not in (torch.float32, torch.float64):
        raise InputError(f"coordinates must be float32 or float64, not {coordinates.dtype}")
    if species.shape[1] > d.MAX_ATOMS:
        raise InputError(f"a molecule may have {d.MAX_ATOMS:,} atoms, not {species.shape[1]:,}")
    return species.long(), coordinates


def _check_atoms(species: Tensor, coordinates: Tensor) -> None:
    unknown = (species < d.PADDING) | (species >= len(d.ELEMENTS))
    broken = (species != d.PADDING) & ~coordinates.isfinite().all(-1)
    if not (unknown | broken).any():
        return
    molecule, atom = (unknown | broken).nonzero()[0].tolist()
    if unknown[molecule, atom]:
        raise InputError(
            f"atom {atom} of molecule {molecule} has species {int(species[molecule, atom])}; "
            "ANI-1x knows the elements H, C, N and O as 0 to 3 (not as atomic numbers), "
            "and padding as -1"
        )
    raise InputError(
        f"atom {atom} of molecule {molecule} has a NaN or infinite coordinate; "
        "drop the molecule, or mark padding with species -1"
    )


def _in_rows(species: Tensor, coordinates: Tensor, rows: Tensor, size: int, backend: str) -> Tensor:
    try:
        return BACKENDS[choose("backend", backend, BACKENDS)](species, coordinates, rows, size)
    except FloatingPointError:  # A back end notices coincident atoms, and leaves naming them.
        apart = reference.distances(species, coordinates)
        place = torch.unravel_index(apart.argmin(), apart.shape)
        molecule, one, other = map(int, place)
        raise InputError(
            f"atoms {one} and {other} of molecule {molecule} coincide (within {d.COINCIDENT} Å); "
            "remove one, or mark padding with species -1"
        ) from None


def aev(species: Any, coordinates: Any, backend: str = "fused") -> Tensor:
    """Compute ANI-1x's atomic environment vector (AEV), 384 features, for each atom.

        molecules = read_molecules(limit=8)
        features = aev(molecules.species, molecules.coordinates)

    Args:
        species: Integers of the shape (molecules, atoms). H, C, N and O are 0 to 3. Padding is -1,
            and may be anywhere in a row.
        coordinates: Positions in Å, of the shape (molecules, atoms, 3), in float32 or float64.
        backend: `fused`, a kernel for the CPU or CUDA with first and second derivatives, or
            `reference`, plain PyTorch on any device.

    Returns:
        A tensor of the shape (molecules, atoms, 384), with zeros for padding.
    """
    species, coordinates = _tensors(species, coordinates)
    _check_atoms(species, coordinates)
    rows = torch.arange(species.numel(), device=species.device).view(species.shape)
    flat = _in_rows(species, coordinates, rows, species.numel(), backend)
    return flat.view(*species.shape, d.FEATURES)


def by_element(
    species: Tensor, coordinates: Tensor, backend: str
) -> tuple[Tensor, Tensor, list[int]]:
    """The real atoms' AEVs sorted by element, each row's molecule, and each element's count.

    Networks want this order, and a back end can write it directly, which saves a gather.
    """
    species, coordinates = _tensors(species, coordinates)
    _check_atoms(species, coordinates)
    order, padding, counts = sort_atoms(species)
    rows = torch.empty_like(order)
    rows[order] = torch.arange(-padding, len(order) - padding, device=order.device)
    packed = _in_rows(species, coordinates, rows.view(species.shape), sum(counts), backend)
    return packed, order[padding:] // species.shape[1], counts


def sort_atoms(species: Tensor) -> tuple[Tensor, int, list[int]]:
    """All slots in the order of their species, how many are padding, and each element's count."""
    kinds = torch.arange(d.PADDING, len(d.ELEMENTS), device=species.device)
    padding, *counts = (species.flatten() == kinds[:, None]).sum(1).tolist()
    return species.flatten().argsort(stable=True), padding, counts
