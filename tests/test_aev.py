"""Both AEV back ends against closed forms, TorchANI's numbers, finite differences and symmetry."""

import math
import os
import subprocess
import sys
from itertools import combinations, combinations_with_replacement

import numpy as np
import pytest
import torch
from torch.autograd import grad
from torch.testing import assert_close

import stepbench as sb
from stepbench.workloads.ani import aev, cells, cpu, faults, features, fused
from stepbench.workloads.ani import definition as d

both = pytest.mark.parametrize("backend", ["reference", "fused"])
TOLERANCES = [(torch.float64, 1e-10), (torch.float32, 5e-5)]


@pytest.fixture(autouse=True)
def seeded():
    pass


def cluster(molecules, atoms, side):
    return torch.randint(4, (molecules, atoms)), side * torch.rand(molecules, atoms, 3).double()


def passes(species, x, g, v, backend):
    x, g = x.clone().requires_grad_(), g.clone().requires_grad_()
    value = aev(species, x, backend)
    (pulled,) = grad(value, x, g, create_graph=True)
    return value, pulled, *grad(pulled, (g, x), v)


def by_hand(species, x):
    """The paper's sums, term by term, with no constant shared with the library."""
    out, pairs = np.zeros((len(x), 384)), list(combinations_with_replacement(range(4), 2))

    def fc(r, radius):
        return (0.5 * math.cos(math.pi * r / radius) + 0.5) * (r <= radius)

    for i in range(len(x)):
        bonds = [(species[j], x[j] - x[i], math.dist(x[j], x[i])) for j in range(len(x)) if j != i]
        for kind, _, r in bonds:
            for k in range(16):
                out[i, 16 * kind + k] += (
                    0.25 * math.exp(-16 * (r - 0.9 - 0.26875 * k) ** 2) * fc(r, 5.2)
                )
        for (one, u, r), (other, w, s) in combinations(bonds, 2):
            theta, slot = (
                math.acos(0.95 * (u @ w) / (r * s)),
                pairs.index(tuple(sorted((one, other)))),
            )
            for a, z in np.ndindex(4, 8):
                angle = ((1 + math.cos(theta - (2 * z + 1) * math.pi / 16)) / 2) ** 32
                shell = math.exp(-8 * ((r + s) / 2 - 0.9 - 0.65 * a) ** 2)
                out[i, 64 + 32 * slot + 8 * a + z] += 2 * angle * shell * fc(r, 3.5) * fc(s, 3.5)
    return out


@pytest.mark.slow
@both
@pytest.mark.parametrize(
    ("species", "x"),
    [
        ([2], [[1, 2, 3]]),
        ([0, 3], [[0, 0, 0], [0, 0, 1e6]]),
        ([0, 1, 1, 2], [[0, 0, -1.1], [0, 0, 0], [0, 0, 1.2], [0, 0, 2.5]]),
        ([0, 1, 3], [[0, 0, 0], [3.5, 0, 0], [0, 5.2, 0]]),
        ([0, 1, 2, 3] * 3, np.random.default_rng(0).uniform(0, 4.5, (12, 3))),
    ],
    ids=["one atom", "far apart", "linear", "on the cutoffs", "every pair of elements"],
)
def test_the_formulas(backend, species, x):
    x = np.array(x, float)
    found = passes(
        [species],
        torch.tensor(x[None]),
        torch.ones(1, len(x), 384).double(),
        torch.tensor(x[None]).sin(),
        backend,
    )
    assert_close(found[0][0], torch.tensor(by_hand(species, x)), atol=1e-12, rtol=0)
    assert all(each.isfinite().all() for each in found)


@pytest.mark.slow
@both
@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
def test_torchanis_golden_vectors(external, backend, dtype, tolerance):
    golden = np.load(external / "molecules/aev_golden.npz")
    given = (torch.tensor(golden[n]).to(dtype) for n in ("coordinates", "cotangent", "cotangent2"))
    names = "aev", "vjp", "double_backward_aev", "double_backward_coordinates"
    for name, found in zip(names, passes(golden["species"], *given, backend), strict=True):
        assert found.dtype == dtype
        assert_close(found.double(), torch.tensor(golden[name]), atol=tolerance, rtol=0)


@both
def test_finite_differences(backend):
    species, x = torch.tensor([[0, 1, -1, 3, 2], [1, 1, 0, 0, -1]]), cluster(2, 5, 3)[1]
    mix = torch.randn(384, 3).double()

    def function(x):
        return (aev(species, x, backend) @ mix).sin()

    assert torch.autograd.gradcheck(function, x.requires_grad_())
    assert torch.autograd.gradgradcheck(function, x)


def test_hessians_and_their_products_match_the_reference():
    (species, x), weights = cluster(1, 5, 3), torch.randn(384).double()
    v, functional = torch.randn_like(x), torch.autograd.functional
    found = []
    for backend in ("reference", "fused"):

        def energy(x, backend=backend):
            return (aev(species, x, backend) @ weights).tanh().sum()

        found.append([functional.hessian(energy, x), functional.hvp(energy, x, v)[1]])
    assert_close(*found)
    assert found[0][0].abs().max() > 0.1


def test_a_third_derivative_is_refused_and_not_zero():
    species, x = cluster(1, 4, 3)
    value = aev(species, x.requires_grad_())
    for _ in range(2):
        (value,) = grad(value.square().sum(), x, create_graph=True)
    with pytest.raises(sb.Unsupported, match="reference"):
        value.square().sum().backward()


@pytest.mark.parametrize("only_weights", [False, True])
def test_the_second_derivative_runs_only_when_it_is_wanted(monkeypatch, only_weights):
    ran = []
    run = cpu._run
    monkeypatch.setattr(cpu, "_run", lambda *args: ran.append(args[0]) or run(*args))
    (species, x), weights = cluster(1, 4, 3), torch.randn(384).double().requires_grad_()
    energy = (aev(species, x.requires_grad_()) @ weights).tanh().sum()
    grad(energy, x, create_graph=True)[0].square().sum().backward(
        inputs=[weights] if only_weights else None
    )
    assert sorted(ran) == sorted(
        [d.FORWARD, d.PULL, d.PUSH] + [d.PULL, d.CURVE] * (not only_weights)
    )


@both
def test_rotation_translation_permutation_and_padding_change_nothing(backend):
    species, x = cluster(3, 9, 4)
    plain, turn = aev(species, x, backend), torch.linalg.qr(torch.randn(3, 3).double())[0]
    assert_close(aev(species, x @ turn + 7, backend), plain)

    # Padding may hold anything: NaN, or the place of a real atom.
    order = torch.randperm(12)
    padded = torch.cat([species, torch.full((3, 3), -1)], 1)[:, order]
    places = torch.cat([x, x[:, :2], torch.full((3, 1, 3), math.nan)], 1)[:, order]
    found = passes(padded, places, torch.randn(3, 12, 384).double(), places.nan_to_num(), backend)
    assert_close(found[0], torch.cat([plain, plain.new_zeros(3, 3, 384)], 1)[:, order])
    assert all(each.isfinite().all() and not each[padded < 0].any() for each in found)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "threads"), [((1, 132, 2.0), 1), ((37, 11, 5.0), 2)], ids=["dense", "threaded"]
)
def test_every_pass_matches_the_reference(shape, threads):
    torch.set_num_threads(threads)
    species, x = cluster(*shape)
    given = species, x, torch.randn(*species.shape, 384).double(), torch.randn_like(x)
    for ours, theirs in zip(passes(*given, "fused"), passes(*given, "reference"), strict=True):
        assert_close(ours, theirs, atol=1e-11 * theirs.abs().max().item(), rtol=0)
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize("offset", [-7.0, 5.2052 * cells.SIDE - 7])
def test_cells_lose_no_neighbour(monkeypatch, offset):
    monkeypatch.setattr(cells, "FEW_ATOMS", 0)
    species, x = cluster(2, 150, 14)
    species[:, ::7], x[:, ::7] = -1, math.nan
    x[0, 1], x[1, :40] = 1e30, x[1, :40] + cells.SIDE * cells.EDGE  # These share others' cells.
    given = species, x + offset, torch.randn(2, 150, 384).double(), torch.randn_like(x)
    for ours, theirs in zip(passes(*given, "fused"), passes(*given, "reference"), strict=True):
        assert_close(ours, theirs, atol=1e-11 * theirs.abs().max().item(), rtol=0)


def test_an_atom_scans_no_more_others_in_a_larger_cluster():
    for atoms in (1000, 10_000):
        x = cluster(1, atoms, (10 * atoms) ** (1 / 3))[1].numpy()
        found = cells.sort(x, np.ones((1, atoms), bool))
        scanned = np.diff(found.spans).sum((1, 2))[found.cell]
        assert 59 < scanned.mean() < 0.1 * 27 * cells.EDGE**3


def test_coincident_atoms_are_found_behind_others_on_the_same_line():
    across = np.cross(faults.DIRECTION, [1, 0, 0])
    x = np.arange(6)[:, None] * (across + 1e-5 * np.array(faults.DIRECTION))
    x = np.stack([x, x])
    x[1, 5] = x[1, 0] + 9e-5 * np.array(faults.DIRECTION)
    assert faults.coincident(x, np.ones((2, 6), bool)) == {1: [0, 5]}


@both
def test_views_and_empty_batches(backend):
    species, x = cluster(4, 6, 4)
    strided = x.permute(2, 1, 0).contiguous().permute(2, 1, 0)[::2]
    assert_close(aev(species.int()[::2], strided, backend), aev(species, x, "reference")[::2])
    assert aev(species[:0], x[:0], backend).shape == (0, 6, 384)
    assert not aev(torch.full((1, 6), -1), x[:1], backend).any()


@both
def test_rows_by_element(backend):
    species, x = torch.tensor([[3, -1, 0, 1], [0, 3, -1, -1]]), cluster(2, 4, 3)[1]
    rows, owners, counts = features.by_element(species, x, backend)
    assert (owners.tolist(), counts) == ([0, 1, 0, 0, 1], [2, 1, 0, 2])
    assert_close(rows, aev(species, x, "reference")[owners, [2, 0, 3, 0, 1]])


@both
@pytest.mark.parametrize(
    ("species", "x", "words"),
    [
        ([[0, -1, 1]], [[[1.0, 2, 3]] * 3], "atoms 0 and 2 of molecule 0 coincide"),
        ([[0]], [[[0, math.nan, 0]]], "atom 0 of molecule 0 has a NaN"),
        ([[0, 1]], [[[0, 0, 0], [math.inf, 0, 0]]], "atom 1 of molecule 0 has a NaN or infinite"),
        ([[1, 6]], [[[0.0, 0, 0], [1, 0, 0]]], "species 6.*H, C, N and O"),
        ([[-2]], [[[0.0, 0, 0]]], "species -2"),
        ([["H"]], [[[0.0, 0, 0]]], "arrays of numbers"),
        ([0, 1], torch.rand(2, 3), r"\(molecules, atoms\)"),
        ([[0]], torch.rand(1, 1, 3).half(), "float32 or float64"),
        ([[0] * 10_001], torch.zeros(1, 10_001, 3), "10,000 atoms"),
    ],
)
def test_bad_molecules_are_named(backend, species, x, words):
    with pytest.raises(sb.InputError, match=words):
        aev(species, x, backend)


def test_a_device_without_a_kernel_is_unsupported():
    with pytest.raises(sb.Unsupported, match="no fused AEV for mps"):
        fused.kernel_for(torch.device("mps"), torch.float32)


@pytest.mark.parametrize("broken", range(4))
def test_the_self_check_finds_a_fault_in_any_pass(broken):
    def faulty(*atoms):
        def fill(which, *tensors):
            cpu.kernel(*atoms)(which, *tensors)
            tensors[-1].mul_(1 + 0.001 * (which == broken))

        return fill

    with torch.inference_mode():
        fused.self_check(cpu.kernel, torch.device("cpu"), torch.float32)
    with pytest.raises(sb.StepbenchError, match="is wrong on cpu"):
        fused.self_check(faulty, torch.device("cpu"), torch.float32)


@pytest.mark.slow
def test_a_new_process_loads_the_kernel_from_disk_and_keeps_torchs_threads():
    torch.set_num_threads(2)
    aev(*cluster(4, 3, 3))
    code = """
import numba, torch
from stepbench.workloads.ani import aev, cpu
torch.set_num_threads(2)
original = cpu._threaded
cpu._threaded = lambda *args: print(numba.get_num_threads()) or original(*args)
aev(torch.zeros(4, 3).long(), torch.rand(4, 3, 3).double())
print(torch.get_num_threads(), len(original.stats.cache_hits), len(original.stats.cache_misses))
"""
    more = os.environ | {"NUMBA_NUM_THREADS": "4"}
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=more).split()
        == b"2 2 1 0".split()
    )
