"""Rebuild `gfn2.npz`: thermal conformers of the molecules in `smiles.txt`, labelled by GFN2-xTB.

pip install rdkit==2026.9.3 tblite==0.8.0 scipy && OMP_NUM_THREADS=1 python data/molecules/make.py

Each molecule is relaxed from two starting shapes. Around each minimum, conformers are drawn along
its normal modes at 300 to 1,200 K, as ANI-1's were.
"""

from pathlib import Path

import numpy as np
from rdkit import Chem
from rdkit.Chem import AllChem
from scipy.optimize import minimize
from scipy.spatial.transform import Rotation
from tblite.interface import Calculator

HERE = Path(__file__).parent
ELEMENTS = [1, 6, 7, 8]
MINIMA, DRAWS = 2, 14
BOHR = 0.529177210903  # Å
BOLTZMANN = 3.166811563e-6  # Hartree/K
SOFTEST = 0.12  # Hartree/Å²; a straight step along a softer mode would tear the molecule


def surface(numbers, start):
    """A function from coordinates (Å) to the energy (Hartree) and its gradient."""
    calculator = Calculator("GFN2-xTB", numbers, start / BOHR)
    calculator.set("verbosity", 0)
    calculator.set("accuracy", 0.01)

    def energy(flat):
        calculator.update(np.reshape(flat, (-1, 3)).astype(float) / BOHR)
        result = calculator.singlepoint()
        return float(result.get("energy")), result.get("gradient").ravel() / BOHR

    return energy


def normal_modes(energy, minimum, step=0.005):
    """Stiffnesses and directions, without the rigid motions."""
    gradient = energy(minimum)[1]
    hessian = np.array([energy(minimum + step * e)[1] - gradient for e in np.eye(minimum.size)])
    stiffness, modes = np.linalg.eigh((hessian + hessian.T) / (2 * step))
    internal = np.argsort(np.abs(stiffness))[6:]
    return np.maximum(stiffness[internal], SOFTEST), modes[:, internal]


def conformers(smiles, seed):
    rng = np.random.default_rng(seed)
    molecule = Chem.AddHs(Chem.MolFromSmiles(smiles))
    numbers = np.array([atom.GetAtomicNum() for atom in molecule.GetAtoms()])
    AllChem.EmbedMultipleConfs(molecule, MINIMA, randomSeed=seed)
    for shape in molecule.GetConformers():
        start = shape.GetPositions()
        energy = surface(numbers, start)
        options = {"gtol": 2e-3, "maxfun": 60}
        minimum = minimize(energy, start.ravel(), jac=True, method="L-BFGS-B", options=options).x
        stiffness, modes = normal_modes(energy, minimum)
        for kelvin in np.linspace(300, 1200, DRAWS):
            moved = minimum + modes @ rng.normal(0, np.sqrt(BOLTZMANN * kelvin / stiffness))
            turned = Rotation.random(random_state=rng).apply(moved.reshape(-1, 3))
            stored = (turned - turned.mean(0)).astype(np.float32)  # labelled as it is stored
            value, gradient = energy(stored)
            yield [ELEMENTS.index(n) for n in numbers], stored, value, -gradient.reshape(-1, 3)


def main():
    listed = [
        word
        for line in (HERE / "smiles.txt").read_text().splitlines()
        if not line.startswith("# ")
        for word in line.split()
    ]
    assert len({Chem.CanonSmiles(smiles) for smiles in listed}) == len(listed), "a molecule repeats"
    rows = [(s, *row) for seed, s in enumerate(listed, 1) for row in conformers(s, seed)]
    width = max(len(row[1]) for row in rows)
    species = np.full((len(rows), width), -1, np.int8)
    coordinates, forces = np.zeros((2, len(rows), width, 3), np.float32)
    for at, (_, kinds, places, _, pulls) in enumerate(rows):
        atoms = slice(len(kinds))
        species[at, atoms], coordinates[at, atoms], forces[at, atoms] = kinds, places, pulls
    np.savez_compressed(
        HERE / "gfn2.npz",
        species=species,
        coordinates=coordinates,
        energies=np.array([row[3] for row in rows]),
        forces=forces,
        smiles=np.array([row[0] for row in rows]),
    )


if __name__ == "__main__":
    main()
