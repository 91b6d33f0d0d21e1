"""Saying in words which step was followed: its model, its input and its optimizer."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from stepbench import text
from stepbench.timing.census import tensors_in


class Subject:
    def __init__(self) -> None:
        self.rank, self.model, self.shape = (False, 0), "", ""
        self.optimizers: dict[str, None] = {}
        self.calls = Counter[int]()  # of each module
        self._model = 0

    def _called(self, module: nn.Module, args: Any) -> None:
        """The model is the largest module that learns, or else the largest of all.

        Its input may show only in the call of a part.
        """
        self.calls[id(module)] += 1
        if self.calls[id(module)] == 1:
            given = [each for each in module.parameters() if not nn.parameter.is_lazy(each)]
            learns = torch.is_grad_enabled() and any(each.requires_grad for each in given)
            if (rank := (learns, sum(map(Tensor.numel, given)))) > self.rank:
                self.rank, self.model, self.shape = rank, type(module).__name__, ""
                self._model = id(module)
            if given and not self.shape and (inputs := tensors_in(args)):
                self.shape = "x".join(map(str, inputs[0].shape))

    def passes(self, steps: int) -> int:
        """Return how often the model ran in each of so many steps."""
        return max(1, round(self.calls[self._model] / steps))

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

    def words(self, step: Any, steps: int, differentiates: bool, dtype: str | None) -> str:
        name, weights = getattr(step, "name", None) or self.model or "a function", self.rank[1]
        doing = "training" if self.optimizers else "gradients" if differentiates else "inference"
        words = f"{doing} of {name}"
        words += f" ({text.digits(weights / 1e6)} million weights)" * (weights >= 1e5)
        words += f" in {dtype}"
        if self.shape:
            inputs = "an input" if self.passes(steps) == 1 else f"{self.passes(steps)} inputs"
            words += f", on {inputs} of {self.shape}"
            words += " (assumed)" * getattr(step, "usual_shape", False)
        if self.optimizers:
            words += f", with {text.listed(self.optimizers)}"
            words += " (assumed)" * ("optimizer" in getattr(step, "assumed", {}))
        return words
