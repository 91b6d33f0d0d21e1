"""The FLOPs of an operator's matrix products, and which operators are known to have none."""

import math
import re
from collections import ChainMap
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._higher_order_ops.flex_attention import flex_attention, flex_attention_backward
from torch._library.custom_ops import OPDEFS
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten

# Of the operators that come with torch and torchvision, only those with such a name multiply
# matrices. Nothing is known of any other's inside.
SHIPPED = (
    r"aten|prims?|\w*c10d\w*|symm_mem|fsdp|_dtensor|inductor|streams|_?quantized|sparse"
    r"|mkl\w*|onednn|torchvision|image"
)
PRODUCTS = (
    r"(^|_)(q?conv(olution|\dd)?|attention|attn|transformer|rnn|q?linear|(bi|tri)linear"
    r"|\w*mm|\w*matmul|(lstm|gru)(?!_cell)|[cp]dist|euclidean"
    r"|linalg(?!_vector_norm|_cross|_check)|cholesky|solve|geqrf|ormqr|lu)(_|$)"
)


def _convolution_backward(*args: Any, **_: Any) -> int:
    """Each gradient costs one forward pass. torch's own count is `groups` times too high."""
    grad_output, images, weight = args[:3]
    transposed, wanted = args[7], args[10]
    forward = 2 * (images if transposed else grad_output).numel() * math.prod(weight.shape[1:])
    return int(forward * sum(wanted[:2]))


def _attention(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    pairs = math.prod(query.shape[:-1]) * key.shape[-2]
    return int(2 * pairs * (query.shape[-1] + value.shape[-1]))


def _attention_backward(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    """Count twice the forward pass plus recomputing the scores, as torch does on CUDA."""
    scores = 2 * query.numel() * key.shape[-2]
    return int(2 * _attention(query, key, value) + scores)


def _attention_layer(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    projections = 2 * query.shape[-1] * (2 * query.numel() + key.numel() + value.numel())
    return int(projections + _attention(query, key, value))


def _encoder_layer(tokens: Any, *args: Any, **_: Any) -> int:
    hidden = args[13].shape[0]
    return int(_attention_layer(tokens, tokens, tokens) + 4 * tokens.numel() * hidden)


OURS: dict[Any, Callable[..., int]] = {
    aten.convolution_backward: _convolution_backward,
    aten._scaled_dot_product_flash_attention_for_cpu: _attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda grad, *args, **_: (
        _attention_backward(*args)
    ),
    flex_attention: _attention,
    flex_attention_backward: _attention_backward,
    aten._native_multi_head_attention: _attention_layer,
    aten._transformer_encoder_layer_fwd: _encoder_layer,
    # MPS has kernels of its own for these, where other devices use mm.
    aten.linear: lambda x, weight, *_, **__: 2 * x.numel() * weight.shape[0],
    aten.linear_backward: lambda x, grad, weight, wanted, **_: (
        2 * x.numel() * weight.shape[0] * sum(wanted[:2])
    ),
    aten._grouped_mm: lambda a, b, *_, **__: (
        2 * math.prod(a.shape[-b.ndim :] if a.ndim == 3 else a.shape) * b.shape[-1]
    ),
    aten.mv: lambda matrix, *_, **__: 2 * matrix.numel(),
    aten.addmv: lambda bias, matrix, *_, **__: 2 * matrix.numel(),
}
if torch.backends.mkldnn.is_available():
    OURS[torch.ops.mkldnn._linear_pointwise] = OURS[aten.linear]
for each in ("addmm", "baddbmm", "addmv"):
    plain = getattr(aten, each)
    OURS[getattr(aten, f"{each}_")] = OURS.get(plain) or flop_registry[plain]
OURS[aten._addmm_activation] = flop_registry[aten.addmm]

FORMULAS = ChainMap(OURS, flop_registry)  # A workload may register a formula at any time.


@cache
def has_no_products(func: Any) -> bool:
    if not hasattr(func, "overloadpacket"):  # a higher-order operator
        return False
    if func.is_view or torch.Tag.pointwise in func.tags:
        return True
    name = func.overloadpacket.__name__
    is_shipped = re.fullmatch(SHIPPED, func.namespace) and func._name not in OPDEFS
    return bool(is_shipped) and (
        name.startswith(("upsample", "_upsample")) or not re.search(PRODUCTS, name)
    )


def multiplies(kernel: Any, seen: frozenset[int] = frozenset()) -> bool:
    """Whether a Triton kernel, or one that it calls, may multiply matrices."""
    names = kernel.fn.__code__.co_names
    owners = [kernel.fn.__globals__]
    owners += [vars(it) for it in map(owners[0].get, names) if type(it) is type(math)]
    called = [owner.get(name) for owner in owners for name in names]
    inner = [it for it in called if isinstance(it, type(kernel)) and id(it) not in seen]
    return any(name.startswith("dot") or "mma" in name for name in names) or any(
        multiplies(it, seen | {id(kernel)}) for it in inner
    )


def without_recomputing(name: str, given: dict[str, Any]) -> float:
    """Return the share of an operation's FLOPs that is no fused attention's recomputing."""
    if not ("attention" in name and name.endswith("_backward") and {"query", "value"} <= {*given}):
        return 1.0
    of_query, of_value = given["query"].shape[-1], given["value"].shape[-1]
    return float((2 * of_query + 2 * of_value) / (3 * of_query + 2 * of_value))
