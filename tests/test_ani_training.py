"""The ANI-1x workload, and what the report makes of it."""

import numpy as np
import pytest
import torch
from pytest import approx

import stepbench as sb
from stepbench.report import studies
from stepbench.timing import census
from stepbench.workloads.ani import Molecules, aev, fused, read_molecules, training

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def data():
    return read_molecules(limit=400)


def test_the_networks_and_the_loss_are_ani1xs(data):
    model = training.Trainer("fused", "energy+force", "plain", CPU, 0).model.double()
    assert sum(p.numel() for p in model.parameters()) == 326_660
    batch = training.to_batch(training.draw(data, 3), training.self_energies(data), CPU)
    batch = training.Batch(batch.species, *(t.double() for t in batch[1:]))

    expected = 0
    for species, x, energy, forces, n in zip(*batch, strict=True):
        x = x.clone().requires_grad_()
        rows = zip(species, aev(species[None], x[None], "reference")[0], strict=True)
        total = sum(model.networks[kind](row) for kind, row in rows if kind >= 0).sum()
        errors = -torch.autograd.grad(total, x)[0] - forces
        expected += ((total - energy) ** 2 / n.sqrt() + 0.1 * errors.square().sum() / n).item() / 3
    assert training.loss_of(model, batch, True).item() == approx(expected, rel=1e-10)


def test_self_energies_are_taken_out_before_float32(data):
    energies = training.compositions(data) @ [-0.6, -38.1, -54.7, -75.2]
    heavy = Molecules(data.species, data.coordinates, energies, data.forces)
    assert training.to_batch(heavy, training.self_energies(heavy), CPU).energies.abs().max() < 1e-9


def test_the_gradient_check_passes_and_can_fail(data, monkeypatch):
    assert max(training.gradient_gaps(data, "cpu").values()) < 1e-4
    push = fused._push
    monkeypatch.setattr(fused, "_push", lambda *args: 0.5 * push(*args))
    assert max(training.gradient_gaps(data, "cpu").values()) > 1e-4


@pytest.mark.slow
def test_forces_in_the_loss_lower_the_held_out_force_error(data):
    ends = {}
    for target in training.TARGETS:
        torch.manual_seed(0)
        epoch = training.epoch(data, "fused", target, batch=8, device="cpu")
        ends[target] = [epoch() for _ in range(5)][-1]["force_rmse"]
    assert ends["energy+force"] < 0.8 * min(ends["energy"], training.survey(data)["force_rms"])


def test_the_split_shares_no_conformer(data):
    kept, held = training.split(data)
    assert (len(kept), len(held)) == (320, 80)
    assert not np.intersect1d(kept.energies, held.energies).size


def test_the_free_aev_leaves_the_networks_all_their_work(data):
    free, real = (
        census.take(training.step(data, b, backward="inputs", batch=20, device="cpu"))
        for b in ("free", "fused")
    )
    assert free["flops"] == real["flops"]


def test_the_free_aev_holds_no_feature_whose_square_is_subnormal(data):
    batch = training.to_batch(training.draw(data, 64), training.self_energies(data), CPU)
    rows = training._free(batch)(batch.species, batch.coordinates)[0]
    assert rows[rows != 0].abs().min() > torch.finfo().tiny ** 0.5


def test_a_report_checks_the_molecules_before_it_measures(tmp_path):
    (path := tmp_path / "a.xyz").write_text("1\nenergy=-1\nH 0 0 0\n" * 9)
    with pytest.raises(sb.InputError, match="no forces"):
        studies.plan(["ani"], "smoke", ["cpu"], None, {"molecules": str(path)})
    with pytest.raises(sb.InputError, match="did you mean 'energy_unit'"):
        studies.plan(["ani"], "smoke", ["cpu"], None, {"reading": {"energy_units": "eV"}})
    pages = studies.plan(["cnn", "ani"], "smoke", ["cpu"], None, {"batch": [3]})
    assert [page.parameters.get("batch") for page in pages] == [[3], None]


@pytest.mark.parametrize("backward", training.BACKWARDS)
def test_around_the_aev_nothing_is_left_on_the_host(data, backward):
    def describe(species, x):  # A real AEV's shapes depend on values, which meta has not.
        rows = x.flatten(0, 1).sin().repeat(1, 128)
        return rows, species.flatten(), [len(rows) - 3, 1, 1, 1]

    ran = census.take(training.step(data, describe, backward=backward, batch=4, device="meta"))
    assert (ran["devices"][0], ran["transfers"]) == ("meta", 0)
