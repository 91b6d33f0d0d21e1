"""Applying `tune`'s changes to a workload from outside. This runs in a worker.

The step is built as it is. Its models and optimizers are then found among the live objects, and
changed before the first step. A DataLoader's options are set just before it is iterated.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, IterableDataset

from stepbench.checking.inventory import Inventory
from stepbench.processes.packing import FirstRun, Start
from stepbench.timing.clock import Step
from stepbench.tuning import changes
from stepbench.tuning.changes import Change
from stepbench.workloads.assembly import Parts, assemble
from stepbench.workloads.precision import Precision, select

Identity = tuple[str, ...]


@dataclass(frozen=True)
class ModelStep:
    """A model's workload on one repeated batch. Its loop is ours, so it can take a GradScaler."""

    parts: Parts
    mode: str
    device: str

    def __call__(self, autocast: str | None = None) -> Step:
        numbers = Precision(autocast, select(self.device), sets_tf32=False)
        return assemble(self.parts, self.mode, numbers, "repeated")


def identity(module: nn.Module) -> Identity:
    """Return what a model is recognised by in another process."""
    return type(module).__name__, *(name for name, _ in module.named_parameters())


def fusable(found: Inventory) -> list[Optimizer]:
    """Return the optimizers that could be fused, and are not."""
    return [o for o in found.optimizers if not vars(o).get("defaults", {}).get("fused", True)]


def _in_bfloat16(forward: Callable[..., Any], kind: str, *args: Any, **options: Any) -> Any:
    with torch.autocast(kind, torch.bfloat16):
        output = forward(*args, **options)
    return tree_map_only(Tensor, lambda t: t.float() if t.dtype == torch.bfloat16 else t, output)


def _set_loaders(options: Mapping[str, int | None]) -> None:
    plain = DataLoader._get_iterator

    def changed(self: DataLoader[Any]) -> Any:
        if not isinstance(self.dataset, IterableDataset):
            vars(self).update(options)
            self.prefetch_factor = (self.prefetch_factor or 2) if self.num_workers else None
            self.timeout *= bool(self.num_workers)
        return plain(self)

    DataLoader._get_iterator = changed  # type: ignore[method-assign]


def _run(change: Change, thing: Any) -> Any:
    """Run a change's code on its subject. Return the subject, or the module that replaces it."""
    scope = {"torch": torch, change.subject: thing}
    exec(change.code, scope)
    if scope[change.subject] is not thing:  # The step still calls the old one.
        vars(thing)["forward"] = scope[change.subject]
    return scope[change.subject]


@dataclass(frozen=True)
class Changed:
    """A workload that is `build` with a recipe applied to the models that have these identities."""

    build: Callable[..., Step]
    models: Sequence[Identity]
    kind: str  # of device
    recipe: Sequence[Change]

    @property
    def worker_start(self) -> Start | None:
        return getattr(self.build, "worker_start", None)

    @property
    def first_run(self) -> FirstRun | None:
        return getattr(self.build, "first_run", None)

    def __call__(self) -> Step:
        if options := changes.loader_options(self.recipe):
            _set_loaders(options)
        own_loop = isinstance(self.build, ModelStep)
        step = self.build(changes.autocast_of(self.recipe)) if own_loop else self.build()
        subjects: dict[str, list[Any]] = {"": [None]}
        if hasattr(step, "user_model"):
            subjects |= {"model": [step.user_model], "optimizer": [vars(step)["user_optimizer"]]}
        elif any(change.subject or change.autocast for change in self.recipe):
            found = Inventory()
            subjects["model"] = [each for _, each in found.modules if identity(each) in self.models]
            subjects["optimizer"] = fusable(found)
        for change in changes.in_order(self.recipe):
            subjects[change.subject] = [_run(change, each) for each in subjects[change.subject]]
            if change.autocast and not own_loop:
                for model in subjects["model"]:
                    model.forward = partial(_in_bfloat16, model.forward, self.kind)
        return step
