"""What a model is trained on when the user gives no loss: its own, or one that we make up."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from stepbench.errors import InputError
from stepbench.processes import child
from stepbench.workloads import containers, feeding
from stepbench.workloads.steps import Batch, Loss, optimizer_named

TARGET_NAMES = ("labels", "targets", "target", "label", "y")


@cache
def _labels(rows: int, classes: int, device: torch.device) -> Tensor:
    return torch.arange(rows, device=device) % classes


def _against(output: Tensor, target: Tensor) -> tuple[Tensor, str] | None:
    """Return a loss of one output on a target and its name, or None if their shapes do not fit."""
    if target.is_floating_point():
        if output.numel() == target.numel():
            return functional.mse_loss(output, target.reshape(output.shape)), "a squared error"
    elif output.numel() == target.numel():
        fitted = target.reshape(output.shape).to(output.dtype)
        return functional.binary_cross_entropy_with_logits(output, fitted), "binary cross-entropy"
    elif target.shape in (output.shape[:-1], (*output.shape[:1], *output.shape[2:])):
        scores = output.movedim(-1, 1) if target.shape == output.shape[:-1] else output
        return functional.cross_entropy(scores, target.long()), "cross-entropy"
    return None


def _without_target(output: Tensor) -> tuple[Tensor, str]:
    if output.ndim == 2 and output.shape[1] > 1:
        labels = _labels(*output.shape, output.device)
        return functional.cross_entropy(output, labels), "cross-entropy on made-up labels"
    # Not the distance to 0, which has no gradient behind a normalisation.
    return (output.float() - 1).square().mean(), "a squared distance from 1"


class Objective:
    """A loss for any output. After a call, `assumed` says what was made up for it."""

    def __init__(self, assumed: dict[str, str], has_targets: bool = False) -> None:
        self.assumed, self.has_targets = assumed, has_targets  # whether the model was given them

    def __call__(self, output: Any, target: Any = None) -> Tensor:
        own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
        if isinstance(own, Tensor):
            return own.mean()
        outputs = [each for each in containers.tensors(output) if each.requires_grad]
        if not outputs:
            raise InputError(
                "the model returns no tensor to train on; give a loss, or use mode infer"
            )
        terms = [each for each in outputs if not each.ndim]
        if not terms or not (self.has_targets or len(terms) == len(outputs)):
            made_up = list(self._made_up(outputs, target))
            terms = [term for term, _ in made_up]
            self.assumed["loss"] = " plus ".join(dict.fromkeys(name for _, name in made_up))
        return sum(terms[1:], terms[0])

    def _made_up(self, outputs: list[Tensor], target: Any) -> Iterator[tuple[Tensor, str]]:
        """Give every output a term: on its own target, on one that fits it, or on none."""
        targets, used = containers.tensors(target), False
        for number, output in enumerate(outputs):
            fitting = (_against(output, each) for each in [*targets[number:], *targets[:number]])
            term = next(filter(None, fitting), None)
            used |= term is not None
            yield term or _without_target(output)
        if targets and not used:
            raise InputError(
                f"no usual loss takes an output of shape {tuple(outputs[0].shape)} and a target "
                f"of shape {tuple(targets[0].shape)}; give loss=lambda output, target: ..."
            )


class _OwnStep(nn.Module):
    """Calls a model's `training_step`. It is a module, so that it can be replicated."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module = module
        self.numbered = len(inspect.signature(module.training_step).parameters) > 1
        self.numbers = count()
        names = "on_before_batch_transfer", "on_after_batch_transfer"  # Lightning's, for augmenting
        self.hooks = [getattr(module, name) for name in names if hasattr(module, name)]

    def forward(self, batch: Any) -> Any:
        for hook in self.hooks:
            batch = hook(batch, 0)
        return self.module.training_step(batch, *[next(self.numbers)] * self.numbered)


class _KeptWhole(TorchFunctionMode):
    """Stops a `training_step` that takes the rows of one tensor for its inputs and targets."""

    def __init__(self, batch: Any) -> None:
        self.batch = batch

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if args and args[0] is self.batch:
            row = function.__name__ == "__getitem__" and type(args[1]) is int
            if row or (function.__name__ == "unbind" and args[1:] in ((), (0,)) and not kwargs):
                raise InputError("it takes its batch apart, so give a tuple or target=")
        return function(*args, **(kwargs or {}))


class Training(NamedTuple):
    """How to train a model. `arrange` takes a batch as the user gave it, and as it was split."""

    loss: Loss
    arrange: Callable[[Any, Batch], Batch] = lambda _, batch: batch
    wrap: Callable[[nn.Module], nn.Module] = lambda same: same


def failure_of(model: nn.Module, way: Training, raw: Any, batch: Batch) -> str | None:
    """Try a way on one batch. Return why it fails, or None."""
    args, keywords, _ = way.arrange(raw, batch)
    try:
        with _KeptWhole(args[0]) if way.wrap is _OwnStep else nullcontext():
            way.wrap(model)(*args, **keywords)
    except Exception as error:
        status, reason = child.classify(error)
        if status != "error":
            raise
        return reason[:120]
    return None


def _own_steps(raw: Any, assumed: dict[str, str]) -> Iterator[tuple[Training, dict[str, str]]]:
    def labelled(x: Tensor, _: Batch) -> Batch:
        return Batch(((x, _labels(len(x), 2, x.device)),), {}, None)

    def twice(x: Tensor, _: Batch) -> Batch:
        return Batch(((x, x),), {}, None)

    loss = Objective(assumed, has_targets=True)
    if isinstance(raw, Tensor) and raw.ndim:  # This comes first, since a tensor unpacks too.
        yield Training(loss, labelled, _OwnStep), {"targets": "labels of 0 and 1"}
        yield Training(loss, twice, _OwnStep), {"targets": "the input itself"}
    yield Training(loss, lambda raw, _: Batch((raw,), {}, None), _OwnStep), {}


def _target_name(model: nn.Module, batch: Batch) -> tuple[str | None, bool]:
    """Return the name under which the model takes targets, and whether the batch has them."""
    names = list(signature.parameters) if (signature := feeding.signature_of(model)) else []
    name = next((each for each in names[1:] if each in TARGET_NAMES), None)
    return name, bool(name) and (
        batch.keywords.get(str(name)) is not None or name in names[: len(batch.args)]
    )


def _tokens(batch: Batch) -> Tensor | None:
    """Return the batch's token ids, if its first input is of integers."""
    given = containers.tensors([batch.keywords.get("input_ids"), batch.args, batch.keywords])
    return given[0].long() if given and given[0].dtype in (torch.int32, torch.int64) else None


def choose_training(
    model: nn.Module, raw: Any, batch: Batch, assumed: dict[str, str], notes: list[str]
) -> Training:
    """Find the model's own way to train on this first batch, or else make up a loss.

    What is made up goes into `assumed`, and a way of its own that does not run into `notes`.
    """
    name, filled = _target_name(model, batch)

    def giving(targets: Callable[[Batch], Any]) -> Training:
        def arrange(_: Any, each: Batch) -> Batch:
            return Batch(each.args, each.keywords | {str(name): targets(each)}, targets(each))

        return Training(Objective(assumed, has_targets=True), arrange)

    ways: list[tuple[Training, dict[str, str]]] = []
    if own := callable(getattr(model, "training_step", None)):
        if not getattr(model, "automatic_optimization", True):
            raise InputError("the model steps its own optimizers; measure it with sb.script")
        ways += _own_steps(raw, assumed)
    if name and not filled and batch.target is not None:
        ways.append((giving(lambda each: each.target), {}))
    elif name and not filled and _tokens(batch) is not None:
        ways.append((giving(_tokens), {"targets": "the input's own tokens"}))
    chosen, why = Training(Objective(assumed, filled)), None
    for way, made_up in ways:
        if not (failure := failure_of(model, way, raw, batch)):
            chosen = way
            assumed.update(made_up)
            break
        why = failure if way.wrap is _OwnStep or not own else why
    if why and chosen.wrap is not _OwnStep:
        what = "training_step" if own else f"forward with {name}"
        if own and failure_of(model, chosen, raw, batch):
            raise InputError(
                f"the model's training_step failed ({why}); give loss=, or measure its script "
                "with sb.script"
            )
        notes.append(f"the model's own {what} failed ({why}), so this step may be lighter")
    return chosen


def optimizer_for(model: Any, batch: Batch, assumed: dict[str, str]) -> Optimizer:
    """Return the optimizer that the model configures for itself, or else the usual one.

    That is AdamW for a language model, which looks its input up in an embedding.
    """
    has_tokens = _tokens(batch) is not None
    is_language = has_tokens and any(isinstance(each, nn.Embedding) for each in model.modules())
    words = "AdamW" if is_language else "momentum SGD"
    if callable(getattr(model, "configure_optimizers", None)):
        try:
            made = model.configure_optimizers()
        except (TypeError, RuntimeError, AttributeError):  # It needs arguments, or a Trainer.
            made, words = None, f"{words}, as configure_optimizers() does not run on its own"
        several = made[0] if isinstance(made, tuple) and made and type(made[0]) is list else made
        if isinstance(several, tuple | list) and sum(isinstance(o, Optimizer) for o in several) > 1:
            raise InputError("the model has several optimizers; measure its script with sb.script")
        while isinstance(made, tuple | list | Mapping) and made:
            made = made.get("optimizer") if isinstance(made, Mapping) else made[0]
        if isinstance(made, Optimizer):
            return made
    assumed["optimizer"] = words
    return optimizer_named("adamw" if is_language else "momentum")(model.parameters())
