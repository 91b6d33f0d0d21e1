"""The one way from a model and its input to a step. The studies, `workload` and `tune` use it."""

from collections.abc import Callable
from contextlib import suppress
from itertools import repeat
from typing import Any, Literal, NamedTuple

import torch
from torch import nn
from torch.utils.data import DataLoader

from stepbench import phase
from stepbench.errors import InputError
from stepbench.timing.clock import Step
from stepbench.timing.replicas import replicate
from stepbench.workloads import containers, feeding, hugging_face, objectives, steps, zoo
from stepbench.workloads.objectives import Training
from stepbench.workloads.precision import Precision
from stepbench.workloads.steps import Batch

Wrap = Callable[[nn.Module], nn.Module]


class Parts(NamedTuple):
    model: Any  # a module, a function that makes one, or a name
    example: Any = None  # or None, for random numbers of `shape`
    target: Any = None
    loss: steps.Loss | None = None
    optimizer: Callable[[Any], torch.optim.Optimizer] | None = None
    shape: tuple[int, ...] = ()
    items: int | None = None  # samples in a batch, where they are not its first dimension
    usual_shape: bool = False  # Nobody has given `shape`.


def _model(parts: Parts) -> nn.Module:
    made = parts.model
    if isinstance(made, str):
        unknown = 1 if hugging_face.is_named(made) else 224
        made = zoo.create(made, parts.shape[-1] if parts.shape else unknown)
    elif not isinstance(made, nn.Module):
        made = made()
    getattr(made, "configure_model", list)()  # Lightning's hook, in which layers may be made
    return zoo.checked_module(made, "the function that makes the model")


def _calibrate(model: nn.Module, batch: Batch) -> None:
    """Give batch norms that were never trained the statistics of one batch.

    Without them a deep model's outputs shrink to about 1e-9, which fp16 rounds to zero.
    """
    norms = [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    kept = [(m, m.momentum) for m in norms if m.track_running_stats]
    if not kept or any(m.running_mean.any() or (m.running_var != 1).any() for m, _ in kept):  # type: ignore[union-attr]
        return
    for norm, _ in kept:
        norm.train().momentum = 1.0
    with torch.no_grad(), suppress(ValueError):  # One value a channel has no variance.
        model(*batch.args, **batch.keywords)
    for norm, momentum in kept:
        norm.eval().momentum = momentum


def _require_fit(model: nn.Module, way: Training, raw: Any, batch: Batch) -> None:
    """Say what to write for the usual mistakes in a batch, which torch's own errors do not."""
    if batch.target is None and isinstance(way.loss, nn.modules.loss._Loss):
        raise InputError(f"{type(way.loss).__name__} needs a target; give target=")
    if len(batch.args) != 1 or type(batch.args[0]) not in (tuple, list):
        return
    with torch.no_grad():
        why = objectives.failure_of(model, way, raw, batch) or ""
    if why.startswith(("TypeError", "AttributeError")):
        raise InputError(
            f"the model failed on {len(batch.args[0])} values as its one argument ({why}); give "
            "its input as the example and the rest as target=, or a DataLoader of such pairs"
        )


def assemble(
    parts: Parts,
    mode: str,
    numbers: Precision,
    feed: Literal["given", "repeated", "copied"] = "given",
    wrap: Wrap | None = None,
) -> Step:
    """Return the step. Its `user_model` and `user_optimizer` are there for `tune` to change.

    `feed` says where each step's batch comes from:
        given: The example stays on the device, and a DataLoader is read in every step.
        repeated: A DataLoader's first batch stays on the device too. In inference, that batch
            calibrates the batch norms, so that the outputs can be compared between precisions.
        copied: The example is a tensor in unpinned host memory, which every step copies.

    `wrap` spreads the model over several devices. By default, a model that trains is replicated.
    """
    device, storage = numbers.device, numbers.storage
    model = steps.in_mode(_model(parts).to(device, storage), mode)
    signature, loads = feeding.signature_of(model), isinstance(parts.example, DataLoader)
    pinned = loads and parts.example.pin_memory and device.type == "cuda"

    def samples(size: int | None, batch: Batch) -> int | None:
        return parts.items or (feeding.samples_in(batch, model) if size is None else size) or None

    if loads:
        batches = feeding.loaded(parts.example)
        raw, size = next(batches)
        raw = containers.placed(raw, device, storage, pinned)
        first = feeding.item_as_batch(raw, parts.target, signature)
    else:
        example = zoo.random_input(model, parts.shape) if parts.example is None else parts.example
        raw, target = containers.placed((example, parts.target), device, storage, pinned)
        first, size = feeding.as_batch(raw, target, signature), next(iter(parts.shape), None)
        if target is not None:  # as a DataLoader would give it to a `training_step`
            raw = (*raw, target) if type(raw) is tuple else (raw, target)
    if mode == "infer" and feed == "repeated":
        _calibrate(model, first)
    items, assumed, notes = samples(size, first), dict[str, str](), list[str]()

    if mode == "infer":
        way = Training(objectives.Objective(assumed))
    elif parts.loss:
        way = Training(parts.loss)
    else:
        way = objectives.choose_training(model, raw, first, assumed, notes)
    if isinstance(way.loss, nn.Module):
        way.loss.to(device, storage)
    _require_fit(model, way, raw, first)

    def load() -> Batch:
        with phase("data"):
            item, size = next(batches)
        with phase("transfer"):
            item = containers.placed(item, device, storage, pinned)
        batch = feeding.item_as_batch(item, parts.target, signature)
        facts["items"] = samples(size, batch) if size or items else None
        facts["counters"]["batches_of_another_size"] += facts["items"] != items
        return way.arrange(item, batch)

    def copy() -> Batch:
        with phase("transfer"):
            placed = parts.example.to(device)
        return way.arrange(placed, Batch((placed,), {}, target))

    next_batch: Callable[[], Batch] = copy if feed == "copied" else load
    if feed == "repeated" or (feed == "given" and not loads):
        next_batch = repeat(way.arrange(raw, first)).__next__

    optimizer = None
    if mode != "infer" and parts.optimizer:
        optimizer = parts.optimizer(model.parameters())
    elif mode != "infer":
        optimizer = objectives.optimizer_for(model, first, assumed if mode == "train" else {})
    called = way.wrap(model)
    if wrap or mode != "infer":
        called = (wrap or replicate)(called)
    step = steps.make(called, next_batch, way.loss, optimizer, mode, numbers)
    facts = vars(step)
    facts.update(items=items, assumed=assumed, user_model=model, user_optimizer=optimizer)
    facts["notes"] += notes
    facts.update(name=parts.model.rpartition("/")[2] if isinstance(parts.model, str) else None)
    facts.update(usual_shape=parts.usual_shape)
    if loads:
        facts["counters"]["batches_of_another_size"] = 0
    return step
