"""`read_molecules`: a file's usable conformers, in one set of units."""

import logging
import os
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from stepbench import places, text
from stepbench.errors import InputError, choose, whole_number
from stepbench.workloads.ani import definition as d
from stepbench.workloads.ani import layouts, xyz
from stepbench.workloads.ani.faults import coincident
from stepbench.workloads.ani.layouts import Block, Raw

KCAL_PER_MOL = 627.5094740631  # in a Hartree; this and the next are CODATA 2018's
PER_HARTREE = {
    "hartree": 1.0,
    "rydberg": 2.0,
    "ev": 27.211386245988,
    "kcal/mol": KCAL_PER_MOL,
    "kj/mol": 4.184 * KCAL_PER_MOL,
}
ANGSTROMS = {"angstrom": 1.0, "bohr": 0.529177210903, "nm": 10.0}
SPELLINGS = {
    **dict.fromkeys(("å", "a", "ang", "angstroms"), "angstrom"),
    **dict.fromkeys(("ha", "eh", "hartrees"), "hartree"),
    "nanometer": "nm",
    "kilojoule/mole": "kj/mol",
    "kilocalorie/mole": "kcal/mol",
}
MAX_SLOTS = 400_000_000  # conformers x the widest one's atoms; all of ANI-1x is about 3e8
FREE_ATOMS = (-0.5, -37.8, -54.6, -75.0)  # the energies of H, C, N and O, in Hartree
CHUNK = 4096
NO_FORCES = "missing forces"


@dataclass(frozen=True, repr=False, eq=False)
class Molecules:
    """What `read_molecules` returns: padded NumPy arrays with one row for each conformer.

        molecules = read_molecules(limit=8)
        molecules.species, molecules.coordinates

    Attributes:
        species: Each atom's element. H, C, N and O are 0 to 3, and padding is -1.
        coordinates: Each atom's position in Å.
        energies: Each conformer's energy in Hartree, as float64.
        forces: The force on each atom in Hartree/Å, or None if the file has none.
        in_file: The number of conformers in the file.
        skipped: The number of conformers that were skipped for each reason.
        cautions: Signs that a unit, or the sign of the forces, is wrong.
    """

    species: np.ndarray  # H, C, N, O are 0 to 3, and padding is -1
    coordinates: np.ndarray  # Å
    energies: np.ndarray  # Hartree, float64
    forces: np.ndarray | None  # Hartree/Å; None if the file has none
    in_file: int = 0
    skipped: dict[str, int] = field(default_factory=dict)  # reason -> conformers
    cautions: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.species)

    def take(self, rows: np.ndarray) -> "Molecules":
        forces = None if self.forces is None else self.forces[rows]
        return Molecules(self.species[rows], self.coordinates[rows], self.energies[rows], forces)

    def __repr__(self) -> str:
        words = f"{text.count(len(self), 'conformer')} of up to {self.species.shape[1]} atoms"
        if self.in_file > len(self):
            words += f", of {self.in_file:,} in the file"
        if self.forces is None:
            words += ", without forces"
        return "; ".join(filter(None, [words, _skips(self.skipped), *self.cautions]))


def _skips(skipped: dict[str, int]) -> str:
    reasons = [f"{count:,} for {reason}" for reason, count in skipped.items()]
    return f"skipped {text.listed(reasons)}" if reasons else ""


def _tree(points: np.ndarray) -> Any:
    from scipy.spatial import KDTree  # It would add half a second to every worker's start.

    return KDTree(points)


def _usable(raw: Raw, skipped: Counter[str]) -> Raw:
    real = raw.numbers > 0
    coordinates = np.where(real[..., None], raw.coordinates, 0)
    forces = None if raw.forces is None else np.where(real[..., None], raw.forces, 0)
    placed = np.asarray(np.isfinite(coordinates).all((1, 2)))
    crowded = coincident(coordinates, real & placed[:, None])
    faults = {
        "elements beyond H, C, N and O": ~np.isin(raw.numbers, (0, *d.ATOMIC_NUMBERS)).all(1),
        "having no atoms": ~real.any(1),
        "missing coordinates": ~placed,
        "a missing energy": ~np.isfinite(raw.energies),
        NO_FORCES: np.zeros_like(placed) if forces is None else ~np.isfinite(forces).all((1, 2)),
        "coincident atoms": np.isin(range(len(real)), list(crowded)),
    }
    keep = np.ones(len(real), bool)
    for reason, faulty in faults.items():
        skipped[reason] += int((keep & faulty).sum())
        keep &= ~faulty
    kept = None if forces is None else forces[keep]
    return Raw(raw.numbers[keep], coordinates[keep], raw.energies[keep], kept)


def _energy_doubts(molecules: Molecules, per_hartree: float) -> tuple[str, ...]:
    """Return a caution if the energies, read in that unit, cannot be those of these atoms.

    A total energy is within 3% of the sum of its free atoms'. Any other kind, such as a valence or
    an atomisation energy, is smaller.
    """
    atoms = np.array([*FREE_ATOMS, 0.0])[molecules.species].sum(1)
    ratio = float(np.median(ratios := molecules.energies / atoms))
    others = int((abs(ratios - 1) > 0.5).sum())
    if others and (abs(ratios - 1) < 0.03).mean() > 0.1:
        return (f"{others:,} of the energies are unlike the rest, so check for mixed units",)
    for unit, size in PER_HARTREE.items():
        if size != per_hartree and abs(ratio * per_hartree / size - 1) < 0.03:
            return (f"the energies look like total energies in {unit}, so check energy_unit",)
    if abs(ratio) > 1.3:
        size_words = f"{abs(ratio):.3g} times those of the free atoms"
        return (f"the energies are {size_words}, so check energy_unit",)
    return ()


def _doubts(molecules: Molecules) -> tuple[str, ...]:
    """Return cautions about the units and the sign of the forces, judged from bonds to hydrogen.

    Such a bond is about 1 Å long, and its stiffness is 1 to 2 Hartree/Å².
    """
    if molecules.species.shape[1] > 500:
        return ()
    some = molecules.take(np.arange(len(molecules))[:: 1 + len(molecules) // 300])
    lengths, pulls, partners = [], [], []
    for row, (kinds, x) in enumerate(zip(some.species, some.coordinates, strict=True)):
        if (kinds == 0).any() and (kinds > 0).any():
            r, nearest = _tree(x[kinds > 0]).query(x[kinds == 0])
            outward = (x[kinds == 0] - x[kinds > 0][nearest]) / r[:, None]
            lengths += list(r)
            partners += list(kinds[kinds > 0][nearest])
            if some.forces is not None:
                pulls += list((some.forces[row, kinds == 0] * outward).sum(1))
    if lengths and not 0.8 < np.median(lengths) < 1.4:
        return (f"bonds to hydrogen are {np.median(lengths):.2f} Å long, so check length_unit",)
    if len(pulls) < 30:
        return ()
    r, pull, partner = np.array(lengths), np.array(pulls), np.array(partners)
    bonded = (r < 1.3) & (partner == np.bincount(partner).argmax())
    r, pull = r[bonded], pull[bonded]
    if len(r) < 20 or not r.std() * pull.std() or abs(np.corrcoef(r, pull)[0, 1]) < 0.5:
        return ()
    stiffness = -np.polyfit(r, pull, 1)[0]
    return tuple(
        doubt
        for doubt, holds in {
            "the forces push stretched bonds further apart, so check gradients": stiffness < 0,
            f"bonds to hydrogen have a stiffness of {abs(stiffness):.2g} Hartree/Å², so check "
            "energy_unit and force_unit": not 0.2 < abs(stiffness) < 8,
        }.items()
        if holds
    )


def _unit(kind: str, name: str, known: dict[str, float]) -> float:
    spelled = str(name).lower().strip()
    spelled = SPELLINGS.get(spelled, spelled)
    return known[choose(kind, spelled, known)]


def read_molecules(
    path: str | os.PathLike[str] | None = None,
    *,
    limit: int | None = None,
    seed: int = 0,
    key: str | None = None,
    energy_unit: str | None = None,
    length_unit: str | None = None,
    force_unit: str | None = None,
    gradients: bool | None = None,
    quiet: bool = False,
) -> Molecules:
    """Read the usable conformers of a molecule file, in Å and Hartree.

        read_molecules("ani1x-release.h5", limit=20_000)

    Args:
        path: An HDF5, extended XYZ or npz file. The default is the set that stepbench ships.
        limit: Read only this many conformers, drawn at random from the whole file.
        seed: The seed for that draw.
        key: The name of the energies in the file. The name of the forces follows from it.
        energy_unit: The file's unit: `hartree`, `rydberg`, `ev`, `kcal/mol` or `kj/mol`. The
            default is the one that it states, or else `ev` for XYZ files,
            `kcal/mol` for MD17 and rMD17, and otherwise `hartree`.
        length_unit: The file's unit: `angstrom`, `bohr` or `nm`. The default is the one that it
            states, or else `bohr` for SPICE, and otherwise `angstrom`.
        force_unit: The file's unit, such as `hartree/bohr`. The default is the energy unit over
            the length unit.
        gradients: Whether the file holds gradients, which have the opposite sign to forces. The
            default is True for COMP6 and SPICE files only.
        quiet: Do not log skipped conformers and cautions.
    """
    file = places.expanded(path) if path else places.shipped("data") / "molecules" / "gfn2.npz"
    if not file.is_file():
        raise InputError(f"there is no file {file}; name one in a format of {layouts.FORMATS}")
    if limit is not None:
        whole_number("limit", limit, MAX_SLOTS)
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise InputError(f"seed must be a whole number from 0, not {seed!r}")
    if np.ndim(gradients) or gradients not in (None, True, False):  # type: ignore[arg-type]
        raise InputError(f"gradients must be True or False, not {gradients!r}")
    if not isinstance(key, str | None):
        raise InputError(f"key is the name of the energies in the file, not {key!r}")
    given_length = length_unit and _unit("length_unit", length_unit, ANGSTROMS)
    per_hartree = energy_unit and _unit("energy_unit", energy_unit, PER_HARTREE)
    force = None
    if force_unit is not None:
        above, _, below = str(force_unit).rpartition("/")
        if not above:
            raise InputError(
                f"force_unit is an energy over a length, such as hartree/bohr, not {below!r}"
            )
        force = _unit("energy in force_unit", above, PER_HARTREE)
        force *= _unit("length in force_unit", below, ANGSTROMS)

    def energy_of(block: Block) -> float:
        return per_hartree or _unit("energy_unit in the file", block.energy_unit, PER_HARTREE)

    def fetch(block: Block, chosen: np.ndarray) -> Raw:
        raw, energy = block.fetch(chosen), energy_of(block)
        length = given_length or _unit("length_unit in the file", block.length_unit, ANGSTROMS)
        sign = -1 if (block.gradients if gradients is None else gradients) else 1
        forces = None if raw.forces is None else raw.forces * (sign / (force or energy * length))
        return Raw(
            raw.numbers, raw.coordinates * length, raw.energies.astype(float) / energy, forces
        )

    skipped: Counter[str] = Counter()
    with _layout(file)(file, key) as blocks:
        parts = _draw(
            blocks, limit, seed, lambda *which: _usable(fetch(*which), skipped), file.name
        )
        held = ", ".join(blocks[0].names()[:20])
    if any(part.forces is not None for part in parts):
        skipped[NO_FORCES] += sum(len(part.numbers) for part in parts if part.forces is None)
        parts = [part for part in parts if part.forces is not None]
    if not sum(len(part.numbers) for part in parts):
        why = _skips(+skipped) or f"the formats are {layouts.FORMATS}, with coordinates"
        wanted = key or " or ".join(xyz.ENERGIES)
        hint = f"; it holds {held}, and {wanted} is wanted, so name the energies with key="
        hint = hint if skipped["a missing energy"] else ""
        raise InputError(f"{file.name} holds no usable conformer; {why}{hint}")

    raw = layouts.join([part for part in parts if len(part.numbers)])
    index = np.full(max(d.ATOMIC_NUMBERS) + 1, d.PADDING)
    index[list(d.ATOMIC_NUMBERS)] = range(len(d.ELEMENTS))
    found = Molecules(index[raw.numbers], raw.coordinates, raw.energies, raw.forces)
    doubts = *_energy_doubts(found, energy_of(blocks[0])), *_doubts(found)
    in_file = sum(block.size for block in blocks)
    found = replace(found, in_file=in_file, skipped=dict(+skipped), cautions=doubts)
    if (found.skipped or found.cautions) and not quiet:
        logging.getLogger("stepbench").warning("%s: %r", file.name, found)
    return found


def _layout(file: Path) -> Callable[[Path, str | None], AbstractContextManager[list[Block]]]:
    try:
        with file.open("rb") as opened:
            start = opened.read(8)
    except OSError as error:
        raise InputError(
            f"{file} cannot be read ({error.strerror}); check its permissions"
        ) from None
    if start.startswith((b"\x1f\x8b", b"BZh", b"\xfd7zXZ")):
        raise InputError(f"{file.name} is compressed; unpack it first")
    if start.startswith(b"PK\x03\x04"):
        return layouts.npz
    import h5py  # The shipped set needs none.

    return layouts.hdf5 if start.startswith(b"\x89HDF") or h5py.is_hdf5(file) else xyz.blocks


def _draw(
    blocks: list[Block],
    limit: int | None,
    seed: int,
    fetch: Callable[[Block, np.ndarray], Raw],
    name: str,
) -> list[Raw]:
    """All conformers in the file's order, or random ones until `limit` of them were usable."""
    ends = np.cumsum([0, *(block.size for block in blocks)])
    total, width = int(ends[-1]), max((block.atoms for block in blocks), default=0)
    wanted = min(limit or total, total)
    if wanted * width > MAX_SLOTS or total > MAX_SLOTS:
        raise InputError(
            f"{name} has {total:,} conformers of up to {width:,} atoms, past {MAX_SLOTS:,} padded "
            "atoms; read a subset with limit="
        )
    order = np.arange(total) if wanted == total else np.random.default_rng(seed).permutation(total)
    parts: list[Raw] = []
    seen = 0
    while wanted and seen < total:
        drawn = np.sort(order[seen : (seen := seen + wanted)])
        owners, firsts = np.unique(np.searchsorted(ends, drawn, "right") - 1, return_index=True)
        for owner, own in zip(owners, np.split(drawn, firsts[1:]), strict=True):
            for start in range(0, len(own), CHUNK):
                parts.append(fetch(blocks[owner], own[start : start + CHUNK] - ends[owner]))
                wanted -= len(parts[-1].numbers)
    return parts
