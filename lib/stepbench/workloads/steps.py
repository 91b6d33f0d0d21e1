"""The step of any model, in any mode and precision, with its phases marked."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils._pytree import tree_leaves

from stepbench import names, phase
from stepbench.errors import InputError, choose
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


def in_mode(model: torch.nn.Module, mode: str) -> torch.nn.Module:
    """Set the model to training or evaluation. One that is already training keeps frozen layers."""
    return model if model.training and mode != "infer" else model.train(mode != "infer")


@cache
def _labels(count: int, classes: int, device: torch.device) -> Tensor:
    return torch.arange(count, device=device) % classes


def some_loss(output: Any, target: Any = None) -> Tensor:
    """Return the output's own loss, or else a cross-entropy or squared error that suits it."""
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(own, Tensor):
        return own.mean()
    leaves = [t for t in tree_leaves(output) if isinstance(t, Tensor) and t.requires_grad]
    if not leaves:
        raise InputError("the model returns no tensor to train on; give a loss, or use mode infer")
    first = leaves[0]
    if isinstance(target, Tensor) and target.is_floating_point():
        return mse_loss(first, target.reshape(first.shape))
    if isinstance(target, Tensor):
        by_token = first.shape[:-1] == target.shape
        return cross_entropy(first.movedim(-1, 1) if by_token else first, target)
    if first.ndim == 2 and first.shape[1] > 1:
        return cross_entropy(first, _labels(*first.shape, first.device))
    # Not the distance to 0, which has no gradient behind a normalisation.
    return torch.stack([(leaf.float() - 1).square().mean() for leaf in leaves]).sum()


def make(
    model: Callable[..., Any],
    feed: Callable[[], Batch],
    loss_of: Loss,
    optimizer: torch.optim.Optimizer | None,
    mode: str,
    numbers: Precision,
    items: int | None,
) -> Step:
    """Return the step for `mode`. `feed` returns a batch of `items` samples on the device."""

    def infer() -> Any:
        args, keywords, _ = feed()
        with phase("forward"), torch.no_grad(), numbers.autocast():
            return model(*args, **keywords)

    infer.items = items  # type: ignore[attr-defined]
    if choose("mode", mode, names.MODES) == "infer" or optimizer is None:
        return infer
    scaler, counters = numbers.scaler(), dict[str, Any](skipped_updates=0)

    def note_update(*_: Any) -> None:
        # The scaler always calls a fused optimizer, which then skips by itself, on the device.
        counters["skipped_updates"] -= 1
        if (skipped := getattr(optimizer, "found_inf", None)) is not None:
            counters["skipped_fused_updates"] = counters.get("skipped_fused_updates", 0) + skipped

    optimizer.register_step_post_hook(note_update)

    def train() -> Any:
        optimizer.zero_grad()
        args, keywords, target = feed()
        with numbers.autocast():
            with phase("forward"):
                output = model(*args, **keywords)
            with phase("loss"):
                loss = loss_of(output) if target is None else loss_of(output, target)
        with phase("backward"):
            scaler.scale(loss).backward()
        if mode == "train":
            with phase("optimizer"):
                counters["skipped_updates"] += 1  # until the optimizer does run
                scaler.step(optimizer)
                scaler.update()
        return loss.detach()

    vars(train).update(items=items, counters=counters)
    return train
