"""What a process holds between two steps: weights, gradients, optimizer state and old graphs."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves

from stepbench.timing import devices


def _of_type(objects: list[Any], kind: type) -> list[Any]:
    return [each for each in objects if issubclass(type(each), kind)]


def _storages(tensor: Any) -> list[torch.UntypedStorage]:
    if not isinstance(tensor, Tensor) or is_lazy(tensor):
        return []
    if hasattr(tensor, "__tensor_flatten__"):  # a sharded or quantised tensor
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [storage for each in inner for storage in _storages(each)]
    if tensor.is_sparse:
        return [*_storages(tensor._values()), *_storages(tensor._indices())]
    return [tensor.untyped_storage()] if tensor.layout == torch.strided else []


def lasting(
    objects: list[Any], called: Iterable[nn.Module], device: str
) -> dict[int, tuple[str, int]]:
    """Return the kind and the bytes of the training state on a device, by address."""
    optimizers = [
        each for each in _of_type(objects, torch.optim.Optimizer) if "state" in vars(each)
    ]
    weights = [each for module in called for each in (*module.parameters(), *module.buffers())]
    weights += [
        each
        for each in _of_type(objects, Tensor)
        if each.is_leaf and each.requires_grad and (each.grad is not None or type(each) is Tensor)
    ]
    weights += [p for o in optimizers if o.state for g in o.param_groups for p in g["params"]]
    kinds = {
        "optimizer": tree_leaves([list(each.state.values()) for each in optimizers]),
        "gradients": [each.grad for each in weights if each.is_leaf],
        "weights": weights,
    }
    return {
        storage.data_ptr(): (kind, storage.nbytes())
        for kind, tensors in kinds.items()
        for tensor in {id(each): each for each in tensors}.values()
        for storage in _storages(tensor)
        if devices.name_of(tensor.device) == device
    }


def graph_nodes(objects: list[Any]) -> int:
    """Count the nodes of autograd's graphs that live tensors keep."""
    seen = set()
    pending = [each.grad_fn for each in _of_type(objects, Tensor) if not each._is_view()]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return len(seen)
