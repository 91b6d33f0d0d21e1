"""`workload`: a user's model and example input as something to measure, compare or tune."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import DataLoader

from stepbench import names, phase
from stepbench.errors import InputError, choose, whole_number
from stepbench.processes import machine
from stepbench.timing.clock import Step
from stepbench.timing.replicas import replicate
from stepbench.workloads import cnn, steps, zoo
from stepbench.workloads.precision import Precision, select
from stepbench.workloads.steps import Batch


class Parts(NamedTuple):
    model: Any
    example: Any  # or None, for random numbers of `shape`
    target: Any
    loss: steps.Loss | None
    optimizer: Callable[[Any], torch.optim.Optimizer] | None
    shape: tuple[int, ...] = ()
    items: int | None = None  # samples in a batch, where they are not its first dimension


def _as_batch(inputs: Any, target: Any) -> Batch:
    if isinstance(inputs, Mapping):
        return Batch((), dict(inputs), target)
    return Batch(tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}, target)


def _length(batch: Batch) -> int | None:
    return next((len(t) for t in tree_leaves(batch) if isinstance(t, Tensor) and t.ndim), None)


def _split(item: Any, key: str | None) -> Batch:
    """Split a loader's item into inputs and target. The target is `key`, or else the last value."""
    if key is not None:
        choose("target", key, item if isinstance(item, Mapping) else ())
        rest = {name: value for name, value in item.items() if name != key}
        return _as_batch(rest if len(rest) > 1 else tuple(rest.values()), item[key])
    if isinstance(item, tuple | list) and len(item) > 1:
        return _as_batch(item[0] if len(item) == 2 else item[:-1], item[-1])
    return _as_batch(item, None)


def _loaded(loader: DataLoader[Any], key: str | None) -> Iterator[Batch]:
    """Yield the loader's batches without end, starting a new epoch whenever one finishes."""
    while True:
        batch = None
        for item in loader:
            yield (batch := _split(item, key))
        if batch is None:
            raise InputError("the DataLoader gave no batch; check its dataset and drop_last")


def make_model(parts: Parts) -> nn.Module:
    if isinstance(parts.model, str):
        return zoo.create(parts.model, parts.shape[-1] if parts.shape else 224)
    made = parts.model if isinstance(parts.model, nn.Module) else parts.model()
    return zoo.checked_module(made, "the function that makes the model")


def make_optimizer(parts: Parts, model: nn.Module) -> torch.optim.Optimizer:
    return (parts.optimizer or steps.sgd)(model.parameters())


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


def build(
    parts: Parts,
    mode: str,
    device: str,
    precision: str | None = None,
    setup: str = "",
    mixed: str | None = None,
    live: bool = True,
) -> Step:
    """Build the step of a user's model.

    For `tune`, `setup` is code to run on `model` and `optimizer`, and `mixed` names an autocast
    precision. If `live` is false, a DataLoader's first batch is repeated.
    """
    numbers = Precision(precision or mixed, select(device), sets_tf32=precision is not None)

    def place(tensor: Tensor) -> Tensor:
        dtype = numbers.storage if tensor.is_floating_point() else None
        return tensor.to(numbers.device, dtype, non_blocking=tensor.is_cpu and pinned)

    model = steps.in_mode(make_model(parts).to(numbers.device, numbers.storage), mode)
    if loads := isinstance(parts.example, DataLoader):
        first = next(batches := _loaded(parts.example, parts.target))
    else:
        example = zoo.random_input(model, parts.shape) if parts.example is None else parts.example
        first = _as_batch(example, parts.target)
    pinned = loads and parts.example.pin_memory and numbers.device.type == "cuda"
    resident: Batch = tree_map_only(Tensor, place, first)
    if mode == "infer" and not live:
        _calibrate(model, resident)

    def feed() -> Batch:
        if not (loads and live):
            return resident
        with phase("data"):
            batch = next(batches)
        vars(step)["items"] = parts.items or _length(batch)
        counters["batches_of_another_size"] += vars(step)["items"] != items
        with phase("transfer"):
            return tree_map_only(Tensor, place, batch)  # type: ignore[no-any-return]

    optimizer = None if mode == "infer" else make_optimizer(parts, model)
    scope: dict[str, Any] = {"torch": torch, "model": model, "optimizer": optimizer}
    exec(setup, scope)
    model = scope["model"] if mode == "infer" else replicate(scope["model"])
    items = parts.items or _length(first)
    step = steps.make(model, feed, parts.loss or steps.some_loss, optimizer, mode, numbers, items)
    counters = vars(step).setdefault("counters", {})
    counters["batches_of_another_size"] = 0
    return step


def _check(mode: str, device: str, precision: str | None = None) -> dict[str, Any]:
    checked = {"mode": choose("mode", mode, names.MODES), "device": machine.device(str(device))}
    return checked | ({} if precision is None else {"precision": names.precision(precision)})


def parts_of(
    model: Any,
    example: Any = None,
    target: Any = None,
    loss: steps.Loss | None = None,
    optimizer: Callable[[Any], torch.optim.Optimizer] | None = None,
    batch: int | None = None,
    size: int | None = None,
    input: str | Sequence[int] | None = None,
) -> Parts:
    if not isinstance(model, str) and not callable(model):
        raise InputError("a model is a torch.nn.Module, a function that makes one, or a name")
    if optimizer is not None and not callable(optimizer):
        raise InputError(
            "optimizer is a function of the parameters, such as lambda p: torch.optim.Adam(p)"
        )
    if loss is not None and not callable(loss):
        raise InputError("loss is a function of the output, and of the target if there is one")
    model = zoo.check_name(model) if isinstance(model, str) else model
    if example is not None:
        if (size, input) != (None, None):
            raise InputError("the example has its own shape; leave out size and input")
        if isinstance(example, DataLoader) and not isinstance(target, str | None):
            raise InputError("a DataLoader gives its own targets; target may name a batch's key")
        if isinstance(example, tuple | list) and all(type(n) is int for n in example):
            raise InputError(f"an example holds tensors; for a shape, write input={example}")
        items = None if batch is None else whole_number("batch", batch, cnn.MAX_BATCH)
        return Parts(model, example, target, loss, optimizer, items=items)
    if not isinstance(model, str) and size is None and input is None:
        raise InputError("give the model an example input, or one sample's shape as input=")
    count = whole_number("batch", 12 if batch is None else batch, cnn.MAX_BATCH)
    return Parts(model, None, target, loss, optimizer, (count, *zoo.shape_of(model, size, input)))


def home(model: Any, device: str) -> str:
    """Return the device to run on. With `auto`, a model that is on an accelerator stays there."""
    weights = model.parameters() if isinstance(model, nn.Module) and device == "auto" else ()
    return machine.device(next((str(p.device) for p in weights if not p.is_cpu), str(device)))


def workload(
    model: nn.Module | Callable[[], nn.Module] | str,
    example: Any = None,
    *,
    target: Any = None,
    loss: steps.Loss | None = None,
    optimizer: Callable[[Any], torch.optim.Optimizer] | None = None,
    mode: str = "train",
    precision: str | None = None,
    device: str = "auto",
    batch: int | None = None,
    size: int | None = None,
    input: str | Sequence[int] | None = None,
) -> Callable[..., Step]:
    """Make a workload for `measure`, `compare`, `profile` or `sweep` from a model and an input.

        sb.measure(sb.workload(model, torch.randn(32, 784), optimizer=torch.optim.AdamW))

    A sweep of the result may vary `mode`, `precision` and `device`.

    Args:
        model: A module, a function that makes one, or a name such as "resnet50" or "net.py:build".
            The module is copied to a fresh process, so yours does not change.
        example: A tensor, a tuple of arguments, a dict of keyword arguments or a DataLoader.
            Without it, the input is random.
        target: The target for the loss. With a DataLoader of dicts, it is the target's key.
        loss: A function of the output, and of the target if there is one. The default is the
            output's own `loss`, or else cross-entropy or a squared error.
        optimizer: A function from the parameters to an optimizer. The default is momentum SGD.
        mode: `infer`, `fwd-bwd` (gradients without an update) or `train`.
        precision: A name such as `fp32` or `amp-bf16`. By default the model's dtype and torch's
            flags stay as they are.
        device: The device to run on. `auto` is the model's own GPU, or else the best device.
        batch: The number of random samples, 12 by default. With an `example`, it is the number of
            samples in it, which is needed only if that is not its first dimension.
        size: The side of a random square RGB image, in pixels.
        input: The shape of one random sample, such as (1, 28, 28), in place of `size`.
    """
    parts = parts_of(model, example, target, loss, optimizer, batch, size, input)
    settings = _check(mode, home(model, device), precision)
    made = partial(build, parts, **settings)
    offered = inspect.signature(made).parameters
    visible = inspect.Signature([offered[name] for name in ("mode", "device", "precision")])
    vars(made).update(check=_check, __signature__=visible)
    return made
