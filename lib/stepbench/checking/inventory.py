"""Finding the modules, optimizers and tensors that a built step holds. This runs in a worker."""

import gc
import math
import re
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

WRAPPERS = re.compile(r"^module\.|\b(_orig_mod|_checkpoint_wrapped_module)\.")


def is_freed(tensor: Tensor) -> bool:
    """Whether FSDP has taken the memory from under a tensor. Reading it would crash."""
    with suppress(RuntimeError):  # A sparse tensor has no storage to ask, for one.
        return type(tensor) in (Tensor, nn.Parameter) and not tensor.untyped_storage().nbytes()
    return False


def _first_hook(root: nn.Module) -> float:
    """Hooks are numbered as they are added, so sharded models get one order on every rank."""
    return min((n for each in root.modules() for n in each._forward_hooks), default=math.inf)


def usable(tensor: Tensor | None) -> bool:
    """Whether the tensor holds floating-point numbers that can be read."""
    return (
        tensor is not None
        and not (is_lazy(tensor) or tensor.is_meta or tensor.is_nested)
        and not isinstance(tensor, torch._subclasses.FakeTensor)
        and tensor.numel() > 0
        and not is_freed(tensor)
        and (tensor.is_floating_point() or tensor.is_complex())
    )


def kept_with(tensors: list[Tensor]) -> set[int]:
    """Return the ids of everything in the lists and dicts that hold mainly these tensors."""
    known, found = set(map(id, tensors)), set()
    for holder in gc.get_referrers(*tensors) if tensors else ():
        if issubclass(type(holder), list | dict):
            held = set(map(id, holder.values() if isinstance(holder, dict) else holder))
            if 3 * len(held & known) >= len(held):
                found |= held
    return found


class Inventory:
    """The modules, optimizers, schedulers and tensors that are alive in this process.

    A step is only a closure, so they are found through the garbage collector.
    """

    def __init__(self) -> None:
        gc.collect()
        things = gc.get_objects()
        kinds = set(map(type, things))  # isinstance would wake lazy proxies

        def every(base: type) -> list[Any]:
            wanted = {kind for kind in kinds if issubclass(kind, base)}
            return [thing for thing in things if type(thing) in wanted]

        self.optimizers = [o for o in every(torch.optim.Optimizer) if hasattr(o, "param_groups")]
        self.schedulers = every(torch.optim.lr_scheduler.LRScheduler)
        self.loaders = every(torch.utils.data.DataLoader)
        self.scalers = [scaler for scaler in every(torch.amp.GradScaler) if scaler.is_enabled()]
        self.tensors = [
            t for t in every(Tensor) if type(t) is Tensor or issubclass(type(t), nn.Parameter)
        ]
        modules = [module for module in every(nn.Module) if "_modules" in vars(module)]
        children = {id(child) for module in modules for child in module.children()}
        roots = sorted((each for each in modules if id(each) not in children), key=_first_hook)
        named = {
            id(module): (f"{name}." if name else "", module)
            for root in roots
            for name, module in root.named_modules()
        }
        self.modules: list[tuple[str, nn.Module]] = [
            (WRAPPERS.sub("", prefix), module) for prefix, module in named.values()
        ]

    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def trainable(self) -> list[Tensor]:
        """Return the tensors that an optimizer holds, and any others that could be trained."""
        leaves = (t for t in self.tensors if t.is_leaf and (t.requires_grad or t.grad is not None))
        parameters = (t for t in self.tensors if isinstance(t, nn.Parameter))
        return [*(p for group in self.groups() for p in group["params"]), *leaves, *parameters]
