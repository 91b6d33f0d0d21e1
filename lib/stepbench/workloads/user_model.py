"""`workload`: a user's model and example input as something to measure, compare or tune."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from stepbench import names
from stepbench.errors import InputError, choose, whole_number
from stepbench.processes import machine
from stepbench.timing.clock import Step
from stepbench.workloads import steps, zoo
from stepbench.workloads.assembly import Parts, assemble
from stepbench.workloads.precision import Precision, select


def build(parts: Parts, mode: str, device: str, precision: str | None = None) -> Step:
    return assemble(parts, mode, Precision(precision, select(device), precision is not None))


def _check(mode: str, device: str, precision: str | None = None) -> dict[str, Any]:
    checked = {"mode": choose("mode", mode, names.MODES), "device": machine.device(str(device))}
    return checked | ({} if precision is None else {"precision": names.precision(precision)})


def parts_of(
    model: Any,
    example: Any = None,
    target: Any = None,
    loss: steps.Loss | None = None,
    optimizer: Callable[[Any], torch.optim.Optimizer] | str | None = None,
    batch: int | None = None,
    size: int | None = None,
    input: str | Sequence[int] | None = None,
) -> Parts:
    if not isinstance(model, str) and not callable(model):
        raise InputError("a model is a torch.nn.Module, a function that makes one, or a name")
    optimizer = steps.optimizer_named(optimizer) if isinstance(optimizer, str) else optimizer
    if optimizer is not None and not callable(optimizer):
        raise InputError(
            "optimizer is a name such as adamw, or a function of the parameters, such as "
            "lambda p: torch.optim.Adam(p)"
        )
    if loss is not None and not callable(loss):
        raise InputError("loss is a function of the output, and of the target if there is one")
    if isinstance(loss, type):
        raise InputError(f"loss is a class; write loss={loss.__name__}()")
    if any(type(each).__module__ == "numpy" for each in (example, target)):
        raise InputError("an example and a target hold tensors; use torch.from_numpy(...)")
    model = zoo.check_name(model) if isinstance(model, str) else model
    if example is not None:
        if (size, input) != (None, None):
            raise InputError("the example has its own shape; leave out size and input")
        if isinstance(example, DataLoader) and not isinstance(target, str | None):
            raise InputError("a DataLoader gives its own targets; target may name a batch's key")
        if isinstance(example, tuple | list) and all(type(n) is int for n in example):
            raise InputError(f"an example holds tensors; for a shape, write input={example}")
        items = None if batch is None else whole_number("batch", batch, zoo.MAX_BATCH)
        return Parts(model, example, target, loss, optimizer, items=items)
    if not isinstance(model, str) and size is None and input is None:
        raise InputError("give the model an example input, or one sample's shape as input=")
    count = whole_number("batch", 12 if batch is None else batch, zoo.MAX_BATCH)
    shape, is_usual = (count, *zoo.shape_of(model, size, input)), size is None and input is None
    return Parts(model, None, target, loss, optimizer, shape, usual_shape=is_usual)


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
    optimizer: Callable[[Any], torch.optim.Optimizer] | str | None = None,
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
        example: A tensor, a tuple of arguments, a dict of keyword arguments, any other batch that
            the model takes, or a DataLoader.
            Without it, the input is random.
        target: The target for the loss. With a DataLoader of dicts, it is the target's key.
        loss: A function of the output, and of the target if there is one. The default is the
            model's `training_step`, or the loss that it returns. Otherwise one is made up over all
            its outputs, and the result names it.
        optimizer: A function from the parameters to an optimizer, or a name such as `adamw`, `sgd`
            or `momentum`. The default is the model's `configure_optimizers()`, or else AdamW for
            a model that takes tokens, and momentum SGD for any other.
        mode: `infer`, `fwd-bwd` (gradients without an update) or `train`.
        precision: A name such as `fp32` or `amp-bf16`. By default the model's dtype and torch's
            flags stay as they are.
        device: The device to run on. `auto` is the model's own GPU, or else the best device.
        batch: The number of random samples, 12 by default. With an `example`, it is the number of
            samples in it, which is needed only if its shapes leave that in doubt.
        size: The side of a random square RGB image, in pixels.
        input: The shape of one random sample, such as (1, 28, 28), in place of `size`.
    """
    parts = parts_of(model, example, target, loss, optimizer, batch, size, input)
    made = partial(build, parts, **_check(mode, home(model, device), precision))
    vars(made)["check"] = _check
    return made


def _at_batch(
    parts: Parts, batch: int, mode: str, device: str, precision: str | None = None
) -> Step:
    return build(parts._replace(shape=(batch, *parts.shape[1:])), mode, device, precision)


def without_a_shape(made: Any, params: Mapping[str, Any]) -> str | None:
    """Return the name of the user's own model, if this workload would have to guess its input."""
    given = {**getattr(made, "keywords", {}), **params}
    name, guessed = given.get("model"), given.get("size") is None and given.get("input") is None
    if isinstance(made, partial) and made.func is build:
        name, guessed = made.args[0].model, made.args[0].usual_shape
    elif not getattr(getattr(made, "func", made), "__module__", "").startswith(__package__):
        return None
    return name.rpartition("/")[2] if guessed and isinstance(name, str) and ":" in name else None


def with_batch(made: Callable[..., Step]) -> Callable[..., Step]:
    """Give a `workload` with random input a `batch` parameter. Return any other as it is."""
    if not (isinstance(made, partial) and made.func is build and made.args[0].shape):
        return made
    return partial(_at_batch, made.args[0], batch=made.args[0].shape[0], **made.keywords)
