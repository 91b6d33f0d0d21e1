"""Clearing a worker for its next job, and noticing what a job left behind. This runs in it."""

import gc
import multiprocessing
import os
import sys
import threading
from typing import Any

import torch
from torch.nn.modules import module as modules
from torch.optim import optimizer as optimizers

from stepbench import host, inputs
from stepbench.processes import child
from stepbench.timing import devices, flags

MAX_KEPT_BYTES = 2**20  # A workload may cache small constants on its device.
PATCHABLE = (torch, torch.Tensor, torch.autograd, torch.nn.Module, torch.nn.functional)

_start: dict[str, Any] = {}


def _state() -> dict[str, Any]:
    """Return what can change a later job's time, apart from the flags that can be set back."""
    from torch._dynamo.utils import counters

    hooks = (vars(owner).items() for owner in (modules, optimizers))
    files = (getattr(each, "__dict__", {}).get("__file__") for each in list(sys.modules.values()))
    return {
        "variables": {n: v for n, v in os.environ.items() if n not in host.SET_BY_TORCH},
        "a user's module": {file for file in files if inputs.is_users(file)},
        "threads": threading.active_count() + len(multiprocessing.active_children()),
        "hooks": [
            len(value)
            for each in hooks
            for name, value in each
            if name.startswith("_global_") and isinstance(value, dict)
        ],
        "modes": (
            *(torch.is_grad_enabled(), *map(torch.is_autocast_enabled, ("cpu", "cuda"))),
            *(torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()),
            *(gc.isenabled(), sys.float_info.min / 2 > 0),  # The latter shows flushed subnormals.
        ),
        "compiled code": counters["frames"]["total"],
    }


def remember() -> None:
    """Note the state of a new worker."""
    _start.update(state=_state(), flags=flags.read(), names=[dict(vars(o)) for o in PATCHABLE])


def clear() -> list[str]:
    """Free the last job's memory, and set flags and seeds back. Return what is still changed."""
    gc.collect()
    left = [name for name, value in _state().items() if value != _start["state"][name]]
    flags.apply(_start["flags"])
    child.seed(0)
    for owner, before in zip(PATCHABLE, _start["names"], strict=True):
        left += [name for name, value in before.items() if vars(owner).get(name) is not value]
    for card in devices.in_use():
        if card.device.type != "cuda" or not devices.counts_memory("cuda"):
            return [*left, card.name]
        card.synchronize()  # A kernel that failed raises here, and not in the next job.
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(card.device)
        left += ["device memory"] * (torch.cuda.memory_allocated(card.device) > MAX_KEPT_BYTES)
    return left
