"""Steps that wait for no value, and their replay on a stand-in for CUDA graphs."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import stepbench as sb
import with_card
from checked import judge
from stand_in import capture
from stepbench.timing import census
from stepbench.workloads import graphs, transformer
from stepbench.workloads.ani import features, read_molecules, training
from stepbench.workloads.ode import training as ode

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
MOLECULES = read_molecules(limit=40)
STEPS = {
    "forces": partial(training.step, MOLECULES, backward="inputs", batch=8),
    "ode": partial(ode.step, "rational", 20),
    "decode": partial(transformer.build, "tiny", "decode", batch=2, context=8),
}


def waits(step):
    with capture.Waits().watching() as found:
        step()
    return found


@pytest.mark.parametrize("backward", training.BACKWARDS)
@pytest.mark.parametrize("backend", ["fused", partial(features.by_element, backend="fused")])
def test_a_force_step_reads_no_value(backend, backward):
    step = training.step(MOLECULES, backend, backward=backward, batch=8, device="cpu")
    trainer, (batch,) = step.func.__self__, step.args
    # On a GPU this is the optimizer. The CPU's plain one reads its count of steps, from the host.
    trainer.optimizer = graphs.adam(trainer.model.parameters(), 1e-4, CUDA)
    assert waits(step) == []
    unprepared = batch._replace(species=batch.species.clone())
    assert waits(partial(trainer.step, unprepared)) == ["tolist", "flags"]


def test_an_epoch_reads_no_more_values_for_more_steps(monkeypatch):
    adam = graphs.adam
    monkeypatch.setattr(graphs, "adam", lambda weights, lr, *_: adam(weights, lr, CUDA))
    few, many = (
        waits(training.epoch(MOLECULES, "fused", "energy+force", n, "cpu")) for n in (32, 4)
    )
    assert few == many


def test_the_gpu_kernels_launch_on_a_device_that_has_no_values(monkeypatch):
    gpu, launches = pytest.importorskip("stepbench.workloads.ani.gpu"), []
    monkeypatch.setattr("stepbench.workloads.ani.fused.kernel_for", lambda *_: gpu.kernel)
    for kernel in (gpu.gpu_kernel.search, gpu.gpu_kernel.run_pass):
        monkeypatch.setattr(kernel, "run", lambda *_, k=kernel, **__: launches.append(k.__name__))
    assert census.take(STEPS["forces"](device="meta"))["transfers"] == 0
    assert launches == ["search", "run_pass", "run_pass", "run_pass"]


@pytest.mark.parametrize(
    ("change", "words"),
    [(0.0, "atoms 0 and 1 of molecule 0 coincide"), (torch.nan, "atom 1 of molecule 0 has a NaN")],
)
def test_faulty_atoms_are_refused_when_the_batch_is_made(change, words):
    x = MOLECULES.coordinates.copy()
    x[:, 1] = x[:, 0] + change
    with pytest.raises(sb.InputError, match=words):
        training.step(replace(MOLECULES, coordinates=x), device="meta")


@pytest.fixture
def replaying(monkeypatch):
    """`graph=True` then captures with the stand-in, in this process."""
    for name, value in (capture.NAMES | {"synchronize": lambda: None}).items():
        monkeypatch.setattr(torch.cuda, name, value)
    adam, replayed = graphs.adam, graphs.replayed
    monkeypatch.setattr(
        graphs, "adam", lambda weights, lr, _, graph: adam(weights, lr, CUDA, graph)
    )
    monkeypatch.setattr(graphs, "replayed", lambda step, _, *more: replayed(step, CUDA, *more))


@pytest.mark.parametrize("name", STEPS)
def test_replays_are_the_eager_steps_from_the_first_one(replaying, name):
    found = []
    for graph in (False, True):
        torch.manual_seed(0)
        step = STEPS[name](device="cpu", graph=graph)
        found.append([step() for _ in range(4)])
        found.append({key: census.take(step)[key] for key in ("flops", "tokens")})
    assert_close(found[2], found[0], rtol=1e-6, atol=0)
    assert found[3] == found[1] and found[1]["flops"]
    assert name == "decode" or len(set(map(float, found[2]))) == 4


def test_a_replay_that_does_nothing_returns_no_number(replaying, monkeypatch):
    monkeypatch.setattr(capture.CUDAGraph, "replay", lambda _: None)
    scores, tokens = STEPS["decode"](device="cpu", graph=True)()
    assert scores.isnan().all() and (tokens == -1).all()


def test_a_capture_that_fails_says_why(replaying):
    with pytest.raises(sb.StepbenchError, match=r"could not be captured.*nonzero is not permitted"):
        STEPS["forces"](backend="reference", device="cpu", graph=True)


@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        *((build, sb.Unsupported, "needs a CUDA device") for build in STEPS.values()),
        (partial(ode.step, grid="rebuilt"), sb.InputError, "placed"),
        (partial(transformer.build, "tiny"), sb.InputError, "not for training"),
    ],
)
def test_what_no_graph_can_replay_is_refused(build, error, words):
    with pytest.raises(error, match=words):
        build(device="cpu", graph=True)


@pytest.fixture(scope="module")
def card():
    with with_card.inserted("H100"):
        yield


@pytest.mark.slow
@pytest.mark.parametrize("name", STEPS)
def test_the_check_confirms_each_graph(card, name):
    check = judge(
        partial(STEPS[name], device="cuda"), partial(STEPS[name], device="cuda", graph=True)
    )
    assert check["same"] is True, check["words"]
    assert name == "decode" or (
        "updates agree" in check["words"] and "gradients agree" in check["words"]
    )


def regression(graph=False, fault="", scheduled=False, tensor_rate=False):
    model, x = torch.nn.Linear(8, 8), torch.randn(16, 8)
    rate = torch.tensor(1e-2) if tensor_rate else 1e-2
    optimizer = graphs.adam(model.parameters(), rate, CUDA, graph)
    if fault == "betas":
        optimizer.param_groups[0]["betas"] = 0.9, 0.998
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 30) if scheduled else None

    def eager():
        optimizer.zero_grad()
        (loss := model(x).square().mean()).mul(2 if fault == "scale" else 1).backward()
        optimizer.step()
        return loss.detach()

    step = (
        graphs.replayed(eager, CUDA, None if fault == "warm-up" else optimizer) if graph else eager
    )
    return lambda: (step(), scheduler and scheduler.step())[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "words"),
    [("warm-up", "starts from other values"), ("betas", "betas is"), ("scale", "gradients differ")],
)
def test_the_check_finds_a_fault_in_a_graph(card, fault, words):
    check = judge(regression, partial(regression, True, fault))
    assert check["same"] is False and words in check["words"], check["words"]


@pytest.mark.slow
@pytest.mark.parametrize("tensor_rate", [False, True])
def test_a_scheduler_reaches_a_graph_only_through_a_tensor(card, tensor_rate):
    build = partial(regression, scheduled=True, tensor_rate=tensor_rate)
    check = judge(build, partial(build, True))
    assert check["same"] is tensor_rate, check["words"]
