"""`replicate`: a model under DistributedDataParallel, when there are several workers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

_apart = False


class Replica(DistributedDataParallel):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return (self.module if _apart else super().forward)(*args, **kwargs)


@contextmanager
def apart() -> Iterator[None]:
    """Run replicas without communication in this block. `no_sync` would still broadcast buffers."""
    global _apart
    _apart = True
    try:
        yield
    finally:
        _apart = False


def replicate(model: torch.nn.Module, **options: Any) -> torch.nn.Module:
    """Wrap a model in DistributedDataParallel if there are several workers; otherwise return it.

        model = sb.replicate(torch.nn.Linear(256, 256).to(device))

    Args:
        model: The module, which must already be on its device.
        **options: Keyword arguments for DistributedDataParallel.
    """
    several = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    return Replica(model, **options) if several else model
