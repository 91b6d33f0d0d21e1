"""Saying in words which step was followed: its model, its input and its optimizer."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from stepbench import text
from stepbench.timing.census import tensors_in


class Subject:
    def __init__(self) -> None:
        self.weights, self.model, self.shape = 0, "", ""
        self.optimizers: dict[str, None] = {}
        self._seen: set[int] = set()

    def _called(self, module: nn.Module, args: Any) -> None:
        """The model is the largest module. Its input may show only in the call of a part."""
        if id(module) not in self._seen:
            self._seen.add(id(module))
            given = [each for each in module.parameters() if not nn.parameter.is_lazy(each)]
            if (weights := sum(map(Tensor.numel, given))) > self.weights:
                self.weights, self.model, self.shape = weights, type(module).__name__, ""
            if weights and not self.shape and (inputs := tensors_in(args)):
                self.shape = "x".join(map(str, inputs[0].shape))

    def _stepped(self, optimizer: Any, *_: Any) -> None:
        name = type(optimizer).__name__
        has_momentum = name == "SGD" and optimizer.param_groups[0].get("momentum")
        self.optimizers["momentum SGD" if has_momentum else name] = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        with (
            register_module_forward_pre_hook(self._called),
            register_optimizer_step_pre_hook(self._stepped),
        ):
            yield

    def words(self, step: Any, differentiates: bool, dtype: str | None) -> str:
        assumed = getattr(step, "assumed", {})
        name = getattr(step, "name", None) or self.model or "a function"
        doing = "training" if self.optimizers else "gradients" if differentiates else "inference"
        words = f"{doing} of {name}"
        words += f" ({text.digits(self.weights / 1e6)} million weights)" * (self.weights >= 1e5)
        words += f" in {dtype}"
        if self.shape:
            words += f", on an input of {self.shape}" + " (assumed)" * getattr(
                step, "usual_shape", 0
            )
        if self.optimizers:
            words += f", with {text.listed(self.optimizers)}" + " (assumed)" * (
                "optimizer" in assumed
            )
        return words
