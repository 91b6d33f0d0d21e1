"""The steps that SINGA's pull request 535 timed, for any way to compute momentum SGD."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from stepbench import phase
from stepbench.errors import InputError
from stepbench.timing.clock import Step
from stepbench.workloads.precision import Precision, search_kernels, select

# A function (weights, gradients, momenta, lr, momentum, weight_decay) that updates its lists of
# weights and momenta in place. It may overwrite the gradients. The notebook 03_sgd has four.
Rule = Callable[..., Any]

SINGA = {"momentum": 0.9, "weight_decay": 1e-5}


def check_rule(rule: object) -> None:
    if isinstance(rule, type) or not callable(rule):
        raise InputError(
            "an update must be a function of (weights, gradients, momenta, lr, momentum, decay) "
            f"that changes the weights and momenta in place, not {rule!r}"
        )


class ByRule(torch.optim.Optimizer):
    """Momentum SGD that leaves the arithmetic to a function. The momenta start at zero."""

    def __init__(
        self,
        parameters: Iterable[torch.Tensor],
        rule: Rule,
        lr: float,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
    ) -> None:
        check_rule(rule)
        super().__init__(parameters, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        self.rule = rule
        for group in self.param_groups:
            for weight in group["params"]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            gradients = [weight.grad for weight in weights]
            momenta = [self.state[weight]["momentum_buffer"] for weight in weights]
            settings = group["lr"], group["momentum"], group["weight_decay"]
            self.rule(weights, gradients, momenta, *settings)


def _trial(rule: Rule, device: torch.device) -> torch.Tensor:
    """Return some weights after three updates with a large rate and weight decay.

    SINGA's decay of 1e-5 is lost in rounding, so the check would pass an update that forgot it.
    The steps below return these weights, which puts them before the check.
    """
    weights = [torch.linspace(-1, n, 50 * n, device=device).requires_grad_() for n in (1, 2)]
    sgd = ByRule(weights, rule, lr=0.3, momentum=0.7, weight_decay=0.2)
    for _ in range(3):
        for weight in weights:
            weight.grad = weight.detach().cos()
        sgd.step()
    return torch.cat(weights).detach()


def _shapes(model: str) -> list[torch.Size]:
    import torchvision

    with torch.device("meta"):
        return [p.shape for p in torchvision.models.get_model(model).parameters()]


def _filled(shape: Iterable[int], value: float, device: torch.device) -> torch.Tensor:
    """Random numbers would cost more to draw than the update costs to run, in every round."""
    return torch.full(tuple(shape), value, device=device)


def update(rule: Rule, device: str, model: str = "resnet50") -> Step:
    """The update alone, on tensors shaped like the model's parameters."""
    target = select(device)
    parameters = [torch.nn.Parameter(_filled(shape, 0.05, target)) for shape in _shapes(model)]
    for number, parameter in enumerate(parameters):
        parameter.grad = _filled(parameter.shape, 0.01 * (1 + number % 7), target)
    sgd, trial = ByRule(parameters, rule, lr=1e-3, **SINGA), _trial(rule, target)

    def step() -> torch.Tensor:
        sgd.step()
        return trial

    return step


def floor(device: str, model: str = "resnet50") -> Step:
    """The least that an update must move: three reads and two writes of the parameters' size."""
    size = sum(shape.numel() for shape in _shapes(model))
    weights, gradients, buffers = (_filled([size], 0.05, select(device)) for _ in range(3))

    def step() -> None:
        buffers.add_(gradients)
        weights.neg_()

    return step


def train_step(
    network: torch.nn.Module, sgd: torch.optim.Optimizer, x: torch.Tensor, y: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """One step in phases; returns the loss and the scores."""
    sgd.zero_grad()
    with phase("forward"):
        scores = network(x)
    with phase("loss"):
        loss = cross_entropy(scores, y)
    with phase("backward"):
        loss.backward()
    with phase("optimizer"):
        sgd.step()
    return loss.detach(), scores.detach()


def whole_step(
    rule: Rule,
    device: str,
    model: str = "resnet50",
    batch: int = 32,
    size: int = 224,
    cudnn_benchmark: bool | None = None,
) -> Step:
    """SINGA's benchmark: training on one random batch that is already on the device, in fp32."""
    import torchvision

    target = select(device)
    Precision("fp32", target)
    search_kernels(cudnn_benchmark)
    network = torchvision.models.get_model(model).to(target)
    x = torch.randn(batch, 3, size, size, device=target)
    y = torch.randint(1000, (batch,), device=target)
    # SINGA's rate of 0.1 takes as long, but makes the run too chaotic to check.
    sgd = ByRule(network.parameters(), rule, lr=1e-4, **SINGA)
    trial = _trial(rule, target)
    return lambda: (train_step(network, sgd, x, y)[0], trial)
