"""The step of any model, in any mode and precision, with its phases marked."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from stepbench import names, phase, text
from stepbench.errors import InputError, Unsupported, choose
from stepbench.timing.clock import Step
from stepbench.workloads.precision import Precision

Loss = Callable[..., Tensor]


class Batch(NamedTuple):
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    target: Any


def sgd(parameters: Any) -> torch.optim.Optimizer:
    """Return momentum SGD with a rate so low that repeating one random batch gives no NaN."""
    return torch.optim.SGD(parameters, lr=1e-4, momentum=0.9)


def optimizer_named(name: str) -> Callable[[Any], torch.optim.Optimizer]:
    """Return one of torch's optimizers at that rate. `sgd` has no momentum, and `momentum` has."""
    kinds = {n.lower(): getattr(torch.optim, n) for n in dir(torch.optim) if n[0].isupper()}
    known = {n: partial(kind, lr=1e-4) for n, kind in kinds.items() if n != "optimizer"}
    named: dict[str, Any] = known | {"momentum": sgd}
    return named[choose("optimizer", name.lower(), named)]  # type: ignore[no-any-return]


def in_mode(model: torch.nn.Module, mode: str) -> torch.nn.Module:
    """Set the model to training or evaluation. One that is already training keeps frozen layers."""
    return model if model.training and mode != "infer" else model.train(mode != "infer")


def _needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _without_gradient(optimizer: torch.optim.Optimizer) -> list[str]:
    """Return a caution if the backward pass has left out parameters that are to be trained."""
    groups = optimizer.param_groups
    trainable = [each for group in groups for each in group["params"] if each.requires_grad]
    if not (idle := [each for each in trainable if each.grad is None and not is_lazy(each)]):
        return []
    share = sum(map(torch.numel, idle)) / sum(p.numel() for p in trainable if not is_lazy(p))
    return [
        f"{len(idle):,} of {len(trainable):,} trainable parameters ({text.percent(share)} of the "
        "weights) got no gradient, so the step may be lighter than yours"
    ]


def _inference(model: Callable[..., Any], feed: Callable[[], Batch], numbers: Precision) -> Step:
    differentiates = False

    def infer() -> Any:
        nonlocal differentiates
        args, keywords, _ = feed()
        while True:
            try:
                with phase("forward"), torch.set_grad_enabled(differentiates), numbers.autocast():
                    return model(*args, **keywords)
            except RuntimeError as error:
                if differentiates or "does not require grad" not in str(error):
                    raise
            differentiates = True  # as a potential does, for its forces

    return infer


def make(
    model: Callable[..., Any],
    feed: Callable[[], Batch],
    loss_of: Loss,
    optimizer: torch.optim.Optimizer | None,
    mode: str,
    numbers: Precision,
) -> Step:
    """Return the step for `mode`. `feed` returns a batch on the device."""
    notes: list[str] = []
    if choose("mode", mode, names.MODES) == "infer" or optimizer is None:
        infer = _inference(model, feed, numbers)
        vars(infer).update(counters={}, notes=notes)
        return infer
    scaler, counters = numbers.scaler(), dict[str, Any](skipped_updates=0)
    searches, first = mode == "train" and _needs_closure(optimizer), True
    if searches and scaler.is_enabled():
        raise Unsupported("an optimizer that needs a closure cannot use amp-fp16's loss scaling")

    def note_update(*_: Any) -> None:
        # The scaler always calls a fused optimizer, which then skips by itself, on the device.
        counters["skipped_updates"] -= 1
        if (skipped := getattr(optimizer, "found_inf", None)) is not None:
            counters["skipped_fused_updates"] = counters.get("skipped_fused_updates", 0) + skipped

    optimizer.register_step_post_hook(note_update)

    def passes(args: tuple[Any, ...], keywords: dict[str, Any], target: Any) -> Any:
        nonlocal first
        with numbers.autocast():
            with phase("forward"):
                output = model(*args, **keywords)
            with phase("loss"):
                loss = loss_of(output) if target is None else loss_of(output, target)
        if first and not (isinstance(loss, Tensor) and loss.numel() == 1):
            raise InputError("loss must return one number in a tensor; end it with .mean()")
        with phase("backward"):
            scaler.scale(loss).backward()
        if first:
            first = False
            notes.extend(_without_gradient(optimizer))
        return loss.detach()

    def train() -> Any:
        optimizer.zero_grad()
        loss = passes(*feed())
        if mode == "train":
            with phase("optimizer"):
                counters["skipped_updates"] += 1  # until the optimizer does run
                scaler.step(optimizer)
                scaler.update()
        return loss

    def search() -> Any:
        batch = feed()

        def closure() -> Any:
            optimizer.zero_grad()
            return passes(*batch)

        with phase("optimizer"):
            counters["skipped_updates"] += 1
            return optimizer.step(closure)

    step = search if searches else train
    vars(step).update(counters=counters, notes=notes)
    return step
