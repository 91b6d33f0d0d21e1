"""Counting one step's operations, FLOPs, dtypes and devices. This never runs during timing."""

import math
import traceback
from collections import Counter
from collections.abc import Callable
from os.path import basename
from typing import Any
from unittest.mock import patch

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from stepbench.timing import devices
from stepbench.timing.clock import Step
from stepbench.timing.tokens import Tokens

aten = torch.ops.aten


def _convolution_backward(*args: Any, **_: Any) -> int:
    """Each gradient costs one forward pass. torch's own count is `groups` times too high."""
    grad_output, images, weight = args[:3]
    transposed, wanted = args[7], args[10]
    forward = 2 * (images if transposed else grad_output).numel() * math.prod(weight.shape[1:])
    return int(forward * sum(wanted[:2]))


def _attention(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    pairs = math.prod(query.shape[:-1]) * key.shape[-2]
    return int(2 * pairs * (query.shape[-1] + value.shape[-1]))


def _attention_backward(grad: Any, query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    """Count twice the forward pass plus recomputing the scores, as torch does on CUDA."""
    scores = 2 * query.numel() * key.shape[-2]
    return int(2 * _attention(query, key, value) + scores)


def _useful_share(name: str, args: Any) -> float:
    """Return the share of an operation's FLOPs that is no fused attention's recomputing."""
    if not ("attention" in name and name.endswith("_backward")):
        return 1.0
    of_query, of_value = args[1].shape[-1], args[3].shape[-1]
    return float((2 * of_query + 2 * of_value) / (3 * of_query + 2 * of_value))


def _attention_layer(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    projections = 2 * query.shape[-1] * (2 * query.numel() + key.numel() + value.numel())
    return int(projections + _attention(query, key, value))


def _encoder_layer(tokens: Any, *args: Any, **_: Any) -> int:
    hidden = args[13].shape[0]
    return int(_attention_layer(tokens, tokens, tokens) + 4 * tokens.numel() * hidden)


FORMULAS: dict[Any, Callable[..., int]] = {
    **flop_registry,
    aten.convolution_backward: _convolution_backward,
    aten._scaled_dot_product_flash_attention_for_cpu: _attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: _attention_backward,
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
    FORMULAS[torch.ops.mkldnn._linear_pointwise] = FORMULAS[aten.linear]
# Kernels with these words in their names hold matrix products. Without a formula for one, a
# total would be too low, so there is none.
PRODUCTS = {
    "conv",
    "convolution",
    "attention",
    "rnn",
    "lstm",
    "linear",
    "trilinear",
    "mm",
    "addmm",
    "addbmm",
}
GATHERERS = {"embedding", "index_select", "gather", "index"}  # They read only what they return.
OVERWRITERS = {"copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "_foreach_zero_"}
GENERATES = "its tokens are all that its forward passes read, prompts included, and not new ones"


def tensors_in(values: Any) -> list[torch.Tensor]:
    """Return the tensors among an operation's arguments or results."""
    if isinstance(values, tuple | list):
        return [tensor for each in values for tensor in tensors_in(each)]
    return [values] if isinstance(values, torch.Tensor) else []


def _size(tensor: torch.Tensor) -> int:
    sparse = "sparse" in str(tensor.layout)
    return int(tensor._nnz() if sparse else tensor.numel()) * tensor.element_size()


def _is_transfer(packet: Any, args: Any, out: Any) -> bool:
    """Whether the operation copies from the host to a device.

    `torch.tensor(data, device=...)` shows up only as `lift_fresh`.
    """
    if packet not in (aten._to_copy, aten.copy_, aten.lift_fresh) or out.is_cpu:
        return False
    source = args[1] if packet is aten.copy_ else args[0]
    return packet is aten.lift_fresh or (isinstance(source, torch.Tensor) and source.is_cpu)


class Census(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ops = self.bytes = self.allocations = self.transfers = 0
        self.flops: Counter[str] = Counter()  # by dtype
        self.model_flops = 0  # without recomputation and the optimizer's products
        self.updating = 0  # how many optimizers' steps are open
        self.tokens, self.differentiates = Tokens(), False
        self.convolution_flops = 0
        self.convolves = False
        self.collectives = 0
        self.uncounted: set[str] = set()
        self.dtypes: Counter[str] = Counter()  # operations by floating-point dtype
        self.devices: Counter[str] = Counter()  # operations by device

    def enter_update(self, change: int) -> None:
        self.updating += change

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        packet = getattr(func, "overloadpacket", None)
        if packet is None:  # a higher-order operator, whose inside is not seen
            self.uncounted.add(func.__name__)
            return func(*args, **kwargs)
        if packet not in FORMULAS and torch.is_inference_mode_enabled():
            with self:  # In this mode, composite operators such as conv2d arrive whole.
                parts = func.decompose(*args, **kwargs)
            if parts is not NotImplemented:
                return parts
        out = func(*args, **kwargs)
        self.collectives += "c10d" in func.namespace
        if func.namespace != "profiler":
            self._count(packet, args, kwargs, out)
            if not func.is_view:
                self._count_traffic(func, args, kwargs, out)
        return out

    def _count(self, packet: Any, args: Any, kwargs: Any, out: Any) -> None:
        tensors = tensors_in((args, *kwargs.values(), out))
        dtypes = [str(t.dtype).removeprefix("torch.") for t in tensors if t.is_floating_point()]
        self.ops += 1
        self.transfers += _is_transfer(packet, args, out)
        self.convolves |= any(word in packet.__name__ for word in ("convolution", "cudnn_rnn"))
        self.dtypes.update(set(dtypes))
        self.devices.update({devices.name_of(t.device) for t in tensors})
        dense = all(t.layout == torch.strided and not t.is_nested for t in tensors)
        self.differentiates |= torch._C._current_autograd_node() is not None
        if packet in FORMULAS and dense and dtypes:
            self.flops[dtypes[0]] += (flops := FORMULAS[packet](*args, **kwargs, out_val=out))
            self.convolution_flops += flops * ("convolution" in packet.__name__)
            self.tokens.products += 1
            if not self._outside_the_model():
                self.model_flops += round(flops * _useful_share(packet.__name__, args))
        elif packet in FORMULAS or PRODUCTS.intersection(packet.__name__.split("_")):
            self.uncounted.add(packet.__name__)
            self.tokens.products += 1
        elif packet is aten.embedding and args[1].ndim == 2 and not self._outside_the_model():
            self.tokens.look_up(args[0], args[1])

    def _outside_the_model(self) -> bool:
        """Whether a checkpoint is computing activations again, or an optimizer is at work."""
        if torch._C._current_autograd_node() is None:
            return self.updating > 0 and not torch.is_grad_enabled()
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
        # Gradients are also on in a backward pass with create_graph.
        return torch.is_grad_enabled() and any("checkpoint" in basename(file) for file in files)

    def _count_traffic(self, func: Any, args: Any, kwargs: Any, out: Any) -> None:
        """Count each input as read once and each output as written once, ignoring caches."""
        name, schema = func.overloadpacket.__name__, func._schema
        given = dict(zip((a.name for a in schema.arguments), args, strict=False)) | kwargs
        for argument in schema.arguments:
            written = argument.alias_info is not None and argument.alias_info.is_write
            # Fused optimizers declare that they write gradients, but do so only to unscale them.
            written &= argument.name != "grads" or given.get("grad_scale") is not None
            read = not (
                argument.is_out or (written and name in OVERWRITERS) or name.endswith("_like")
            )
            size = sum(map(_size, tensors_in(given.get(argument.name))))
            if name in GATHERERS and argument.name in ("weight", "self"):
                size = min(size, _size(out))
            self.bytes += (read + written) * size
        if all(result.alias_info is None for result in schema.returns):
            new = tensors_in(out)
            self.allocations += len(new)
            self.bytes += 0 if "empty" in name else sum(map(_size, new))


def _in_turn(_: Any, replicas: Any, inputs: Any, keywords: Any) -> list[Any]:
    """Run DataParallel's replicas one by one, since a dispatch mode does not see its threads."""
    return [r(*x, **k) for r, x, k in zip(replicas, inputs, keywords, strict=True)]


def take(step: Step, kind: Callable[[], Census] = Census) -> dict[str, Any]:
    """Run `step` once more, and return its counts as fields of a record."""
    with (
        torch.compiler.set_stance("force_eager"),  # Compiled code bypasses the dispatcher.
        patch.object(torch.nn.DataParallel, "parallel_apply", _in_turn),
        torch.autograd.set_multithreading_enabled(False),  # Each GPU's thread would count at once.
        kind() as census,
        register_optimizer_step_pre_hook(lambda *_: census.enter_update(1)),
        register_optimizer_step_post_hook(lambda *_: census.enter_update(-1)),
    ):
        getattr(step, "uncaptured", step)()  # A CUDA graph's replay dispatches nothing.
    # An accelerator comes before the host, which also prepares batches and keeps step counts.
    used = sorted(census.devices, key=lambda name: (name == "cpu", -census.devices[name], name))
    passes = census.tokens.passes(census.differentiates)
    generates = len(set(passes)) > 1 and not census.differentiates
    return {
        "notes": [GENERATES] * generates,
        "ops": census.ops,
        "bytes": census.bytes,
        "allocations": census.allocations,
        "transfers": census.transfers,
        "convolves": census.convolves,
        "convolution_flops": census.convolution_flops,
        "dtypes": sorted(census.dtypes),
        "flops": None if census.uncounted else census.flops.total() or None,
        "model_flops": None if census.uncounted else census.model_flops or None,
        "tokens": sum(passes) or None,
        "uncounted": sorted(census.uncounted),
        "dtype": next((name for name, _ in (census.flops or census.dtypes).most_common(1)), None),
        "devices": used,
    } | ({"collectives": census.collectives} if census.collectives else {})
