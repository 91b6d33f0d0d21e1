"""`sb.workload` times the step that the user means, and says what it made up."""

import copy
import dataclasses
import resource
from collections import UserDict, namedtuple
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

import stepbench as sb
from stepbench.experiments import sweeping
from stepbench.experiments.fingerprint import Fingerprint
from stepbench.processes.packing import pack, unpack
from stepbench.workloads import cnn, containers

R = torch.randn


def first_step(model, *args, **options):
    step = sb.workload(copy.deepcopy(model), *args, device="cpu", **options)()
    return step(), step


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(6, 2), nn.Linear(2, 6)

    def forward(self, x):
        return self.encoder(x)

    def training_step(self, batch, index):
        return {"loss": mse_loss(self.decoder(self(batch)), batch)}

    def configure_optimizers(self):
        return [torch.optim.Adam(self.parameters())], []


class Classifier(nn.Linear):
    def training_step(self, batch):
        x, y = batch
        return 3 * cross_entropy(self(x), y)


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 8), nn.Linear(8, 50)

    def forward(self, ids, targets=None):
        if targets is None:
            return self.head(self.embed(ids)[:, -1:]), None
        logits = self.head(self.embed(ids))
        return logits, cross_entropy(logits.flatten(0, 1), targets.flatten())


def test_a_models_own_step_and_optimizer_are_used():
    model, x = Autoencoder(), R(2, 6)
    loss, step = first_step(model, x)
    assert (loss, step.assumed, step.notes) == (model.training_step(x, 0)["loss"], {}, [])
    model, y = Classifier(6, 3), torch.tensor([2, 0])
    for example in (
        {"example": x, "target": y},
        {"example": DataLoader(list(zip(x, y, strict=True)), 2)},
    ):
        loss, step = first_step(model, **example)
        assert loss == model.training_step((x, y))
        assert (step.assumed, step.items) == ({"optimizer": "momentum SGD"}, 2)


def test_a_model_that_takes_targets_gets_them():
    model, (ids, targets) = Language(), torch.randint(50, (2, 4, 7))
    assert first_step(model, ids, target=targets)[0] == model(ids, targets)[1]
    assert first_step(model, (ids, targets))[0] == model(ids, targets)[1]
    loss, step = first_step(model, ids)
    assert (loss, step.assumed["targets"]) == (model(ids, ids)[1], "the input's own tokens")


def test_a_model_by_name_does_all_its_work_and_the_row_says_what_was_made_up():
    grid = {"model": f"{__file__}:Language", "input": "7", "batch": 4, "device": "cpu"}
    (row,) = sb.sweep(cnn.build, grid, seconds=0.01, progress=False).itertuples()
    assert row.flops == 3 * 2 * 4 * 7 * 8 * 50
    assert "AdamW" in row.assumed and row.assumed in row.cautions


def test_a_step_that_leaves_parameters_out_is_a_caution():
    class Broken(Autoencoder):
        def training_step(self, batch, index):
            raise RuntimeError("it needs a Trainer")

    found = sb.measure(sb.workload(Broken(), R(2, 6)), 0.01)
    assert "2 of 4 trainable parameters (56% of the weights) got no gradient" in str(found.cautions)
    assert "training_step failed (RuntimeError: it needs a Trainer)" in str(found.cautions)
    assert "loss: cross-entropy on made-up labels" in repr(found)


@dataclasses.dataclass(frozen=True)
class Box:
    x: torch.Tensor
    index: torch.Tensor = None


class Graph:
    def __init__(self, x, index):
        self.x, self.index, self.num_graphs = x, index, 2

    def to(self, *args):
        return Graph(self.x.to(*args), self.index.to(*args))


Pair = namedtuple("Pair", "x index")
HOLDERS = {
    "dataclass": Box,
    "object with to": Graph,
    "named tuple": Pair,
    "namespace": lambda x, index: SimpleNamespace(x=x, index=index),
    "mapping": lambda x, index: UserDict(x=x, index=[index]),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_any_container_is_moved_and_only_its_floats_are_cast(name):
    before = HOLDERS[name](R(3), torch.arange(3))
    after = containers.placed(before, torch.device("meta"), torch.float64, False)
    assert type(after) is type(before) and all(t.is_cpu for t in containers.tensors(before))
    found = [(t.device.type, t.dtype) for t in containers.tensors(after)]
    assert found == [("meta", torch.float64), ("meta", torch.int64)]


@pytest.mark.parametrize("name", HOLDERS)
def test_every_output_is_trained(name):
    class TwoHeads(Autoencoder):
        training_step = None

        def forward(self, x):
            return HOLDERS[name](self.encoder(x), self.decoder(x[:, :2]))

    for target in (None, torch.tensor([0, 1, 1])):
        assert first_step(TwoHeads(), R(3, 6), target=target)[1].notes == []


def test_losses_suit_their_targets_and_a_loss_module_follows_the_precision():
    one, three, x, y = nn.Linear(4, 1), nn.Linear(4, 3), R(2, 4), torch.tensor([1, 0])
    assert first_step(one, x, target=y)[0] == binary_cross_entropy_with_logits(
        one(x)[:, 0], y.float()
    )
    assert first_step(three, x, target=y.int())[0] == cross_entropy(three(x), y)
    weighted = nn.CrossEntropyLoss(torch.ones(3))
    assert first_step(three, x, target=y, loss=weighted, precision="fp64")[0].dtype == torch.float64
    with pytest.raises(sb.InputError, match=r"shape \(2, 3\) and a target of shape \(5,\)"):
        first_step(three, x, target=R(5))


def test_an_optimizer_with_a_closure_trains():
    loss, step = first_step(nn.Linear(4, 4), R(3, 4), target=R(3, 4), optimizer=torch.optim.LBFGS)
    assert step() < loss / 100


def test_a_model_may_differentiate_in_inference():
    class Potential(nn.Linear):
        def forward(self, places):
            return torch.autograd.grad(super().forward(places.requires_grad_()).sum(), places)[0]

    model = Potential(3, 1)
    assert torch.equal(first_step(model, R(2, 3), mode="infer")[0], model.weight.expand(2, 3))


class OnList(nn.Conv2d):
    def forward(self, images, targets=None):
        return {"box": super().forward(torch.stack(list(images))).mean()}


class Takes(nn.Linear):
    def forward(self, x, other=None):
        return super().forward(x if isinstance(x, torch.Tensor) else x.x)


class Looped(nn.GRUCell):
    def forward(self, x):
        return sum(map(super().forward, x))


def detections(size):
    pairs = [(R(3, 4, 4), {"boxes": R(1, 4)}) for _ in range(8)]
    return DataLoader(pairs, size, collate_fn=lambda batch: tuple(zip(*batch, strict=True)))


SAMPLES = {
    "a list as the argument": (OnList(3, 2, 1), ([R(3, 4, 4)] * 8,), 8),
    "a list as the example": (OnList(3, 2, 1), [R(3, 4, 4)] * 2, 2),
    "a detection loader": (OnList(3, 2, 1), detections(2), 2),
    "one image": (nn.Conv2d(3, 2, 1), R(3, 4, 4), None),
    "sequence first": (nn.GRU(3, 3), R(35, 20, 3), None),
    "batch first": (nn.GRU(3, 3, batch_first=True), R(20, 35, 3), 20),
    "a packed sequence": (nn.GRU(3, 3), pack_sequence([R(5, 3), R(2, 3)]), None),
    "a loader that puts the sequence first": (
        nn.GRU(3, 3),
        DataLoader([R(9, 3)] * 8, 4, collate_fn=lambda rows: torch.stack(rows, 1)),
        4,
    ),
    "nodes and edges": (Takes(3, 3), (R(40, 3), torch.zeros(2, 90)), None),
    "graphs": (Takes(3, 3), Graph(R(40, 3), torch.arange(40)), 2),
    "one sequence": (nn.GRU(3, 3, batch_first=True), R(20, 3), None),
    "one row of tokens": (nn.Embedding(9, 3), torch.arange(9), None),
    "a loop over a cell": (Looped(3, 3), R(20, 4, 3), None),
    "a loader of whole batches": (
        nn.Linear(3, 3),
        DataLoader([R(8, 3)] * 4, collate_fn=lambda rows: rows[0]),
        None,
    ),
    "a loader that drops samples": (
        nn.Linear(3, 3),
        DataLoader([R(3)] * 8, 8, collate_fn=lambda rows: torch.stack(rows[:5])),
        None,
    ),
    "an object": (Takes(3, 3), Box(R(40, 3)), None),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_samples_are_counted_right_or_not_at_all(name):
    model, example, samples = SAMPLES[name]
    assert first_step(model, example)[1].items == samples


def test_a_step_can_state_its_samples():
    def build():
        def step():
            step.items = torch.tensor(4).numpy()[()] * 8

        step.items = None
        return step

    assert sb.measure(build, 0.01).details["items"] == 32


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("change", [nn.utils.parametrizations.weight_norm, torch.jit.script])
def test_parametrized_and_scripted_modules_reach_a_worker(change):
    assert (
        sb.measure(sb.workload(change(nn.Linear(4, 5)), R(2, 4)), 0.01).flops == 2 * 2 * 2 * 4 * 5
    )


def test_large_tensors_travel_in_a_file_and_keep_their_sharing():
    weights = R(600, 600).bfloat16()
    payload = pack(print, {"a": nn.Parameter(weights), "b": weights.T[5:], "small": R(3)})
    assert len(payload) - len(pack(print, {})) < 2000
    a, b, _ = unpack(payload)[1].values()
    assert torch.equal(a, weights) and torch.equal(b, weights.T[5:]) and a.requires_grad
    assert a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


@pytest.mark.filterwarnings("ignore")
def test_a_sparse_tensor_stays_sparse():
    size = 10**6  # It would be 4 TB.
    graph = torch.sparse_coo_tensor(torch.tensor([[0, 5], [3, 5]]), torch.ones(2), (size, size))
    assert len({Fingerprint(g).digest for g in (graph, graph.clone(), 2 * graph, graph.t())}) == 3

    def build():
        holder, x = nn.Module(), torch.ones(size, 1)
        holder.register_buffer("graph", graph)
        return lambda: (holder.graph @ x).sum()

    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    assert sb.sweep(build, {}, seconds=0.01, progress=False).status[0] == "ok"
    assert sb.compare(build, build, 0.01, steps=10, progress=False).same_results
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2 * before


def test_two_files_of_one_name_get_two_labels():
    grid = {"model": ["/a/b/old/src/net.py:f", "/a/b/new/src/net.py:f", "/a/b/other.py:f"]}
    shown = [case.shown["model"] for case in sweeping.plan(lambda model: None, grid, "mine")]
    assert shown == [".../old/src/net.py:f", ".../new/src/net.py:f", ".../other.py:f"]


def test_a_training_step_gets_whole_batches_its_number_and_its_hook():
    seen = []

    class Paired(nn.Linear):
        def on_after_batch_transfer(self, batch, loader):
            return 2 * batch[0], batch[1]

        def training_step(self, batch, index):
            seen.append(index)
            return (self(batch[0]) - batch[1]).square().mean()

    model, x = Paired(6, 6), R(4, 6)
    loss, step = first_step(model, x)
    step(), step()
    assert loss == mse_loss(model(2 * x), x) and seen[-3:] == [0, 1, 2]


def test_rows_are_not_taken_for_inputs_and_targets():
    class Indexing(nn.Linear):
        def training_step(self, batch):
            return self(batch[0]).sum() + batch[1].sum() * (batch[0].ndim == 1 or None)

    assert "it takes its batch apart" in first_step(Indexing(6, 2), R(4, 6))[1].notes[0]


class Lettered(Language):
    def forward(self, ids, y=None):
        return super().forward(ids, y)


@pytest.mark.parametrize(
    ("wrap", "given"),
    [
        (lambda model: model, lambda ids: ids.int()),
        (lambda model: model, lambda ids: {"ids": ids, "y": None}),
        (nn.DataParallel, lambda ids: ids),
    ],
)
def test_a_language_model_gets_targets_in_other_forms(wrap, given):
    model, ids = Lettered(), torch.randint(50, (4, 7))
    assert first_step(wrap(model), given(ids))[0] == model(ids, ids)[1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"example": (R(2, 4), R(2, 4))}, "the rest as target="),
        ({"example": R(2, 4).numpy()}, "from_numpy"),
        ({"loss": nn.MSELoss}, r"loss=MSELoss\(\)"),
        ({"loss": nn.MSELoss()}, "give target="),
        ({"loss": lambda output: output}, "one number"),
    ],
)
def test_a_usual_mistake_is_told_what_to_write(options, words):
    with pytest.raises(sb.InputError, match=words):
        first_step(nn.Linear(4, 4), **{"example": R(2, 4)} | options)
