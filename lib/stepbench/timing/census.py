"""Counting one step's operations, FLOPs, dtypes and devices. This never runs during timing."""

import inspect
import sys
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from os.path import basename
from typing import Any
from unittest.mock import patch

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from stepbench.timing import devices, formulas, windows
from stepbench.timing.clock import Step
from stepbench.timing.formulas import FORMULAS
from stepbench.timing.tokens import Tokens

aten = torch.ops.aten
SOFTMAXES = aten._softmax, aten._safe_softmax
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


def _by_name(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    if hasattr(func, "_schema"):
        names = [each.name for each in func._schema.arguments]
    else:
        names = list(inspect.signature(func).parameters)
    return dict(zip(names, args, strict=False)) | kwargs


class Census(TorchDispatchMode):
    supports_higher_order_operators = reads_masks = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ops = self.bytes = self.allocations = self.transfers = 0
        self.flops: Counter[str] = Counter()  # by dtype
        self.model_flops = 0  # without recomputation and the optimizer's products
        self.updating = 0  # how many optimizers' steps are open
        self.tokens, self.differentiates = Tokens(), False
        self.convolution_flops = 0
        self.convolves = self.masked_in_full = False
        self.collectives = 0
        self.uncounted: set[str] = set()
        self.dtypes: Counter[str] = Counter()  # operations by floating-point dtype
        self.devices: Counter[str] = Counter()  # operations by device

    def enter_update(self, change: int) -> None:
        self.updating += change

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, packet = kwargs or {}, getattr(func, "overloadpacket", func)
        is_plain = packet is not func  # and no higher-order operator, whose inside is not seen
        if is_plain and packet not in FORMULAS and torch.is_inference_mode_enabled():
            with self:  # In this mode, composite operators such as conv2d arrive whole.
                parts = func.decompose(*args, **kwargs)
            if parts is not NotImplemented:
                return parts
        out = func(*args, **kwargs)
        self.collectives += "c10d" in func.namespace
        if func.namespace != "profiler":
            self._count(func, args, kwargs, out)
            if is_plain and not func.is_view:
                self._count_traffic(func, args, kwargs, out)
        return out

    def _count(self, func: Any, args: Any, kwargs: Any, out: Any) -> None:
        packet = getattr(func, "overloadpacket", func)
        name, tensors = packet.__name__, tensors_in((args, *kwargs.values(), out))
        dtypes = [str(t.dtype).removeprefix("torch.") for t in tensors if t.is_floating_point()]
        self.ops += 1
        self.transfers += _is_transfer(packet, args, out)
        self.convolves |= any(word in name for word in ("convolution", "cudnn_rnn"))
        self.dtypes.update(set(dtypes))
        self.devices.update({devices.name_of(t.device) for t in tensors})
        dense = all(t.layout == torch.strided and not t.is_nested for t in tensors)
        self.differentiates |= torch._C._current_autograd_node() is not None
        if packet in FORMULAS and dense and dtypes:
            flops = FORMULAS[packet](*args, **kwargs, out_val=out)
            given = _by_name(func, args, kwargs) if "attention" in name or "attn" in name else {}
            window = windows.of_attention(given) if self.reads_masks else windows.Window()
            self.flops[dtypes[0]] += round(flops * window.share) if window.skips else flops
            self.convolution_flops += flops * ("convolution" in name)
            self.tokens.products += 1
            if not self._outside_the_model():
                useful = window.share * formulas.without_recomputing(name, given)
                self.model_flops += round(flops * useful)
                self.masked_in_full |= not window.is_all
        elif packet in FORMULAS or not formulas.has_no_products(func):
            self.uncounted.add(name if func.namespace == "aten" else f"{func.namespace}::{name}")
            self.tokens.products += 1
        elif packet is aten.embedding and args[1].ndim == 2 and not self._outside_the_model():
            self.tokens.look_up(args[0], args[1])
        elif packet in SOFTMAXES and self.tokens.starts and self.reads_masks:
            self.masked_in_full = self.masked_in_full or windows.hides_keys(args[0])

    def launched(self, kernel: Any) -> None:
        """Note a Triton kernel. Inside an operator this mode is off, and the operator counts."""
        if self in _get_current_dispatch_mode_stack() and formulas.multiplies(kernel):
            self.uncounted.add(kernel.fn.__name__)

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
        given = _by_name(func, args, kwargs)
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


def _noting_kernels(census: Census) -> AbstractContextManager[Any]:
    """A Triton kernel that the step launches itself is no operator, and so is not dispatched."""
    if not (jit := sys.modules.get("triton.runtime.jit")):
        return nullcontext()
    plain = jit.JITFunction.run

    def run(kernel: Any, *args: Any, **options: Any) -> Any:
        census.launched(kernel)
        return plain(kernel, *args, **options)

    return patch.object(jit.JITFunction, "run", run)


def take(step: Step, kind: Callable[[], Census] = Census) -> dict[str, Any]:
    """Run `step` once more, and return its counts as fields of a record."""
    with (
        torch.compiler.set_stance("force_eager"),  # Compiled code bypasses the dispatcher.
        patch.object(torch.nn.DataParallel, "parallel_apply", _in_turn),
        torch.autograd.set_multithreading_enabled(False),  # Each GPU's thread would count at once.
        kind() as census,
        _noting_kernels(census),
        register_optimizer_step_pre_hook(lambda *_: census.enter_update(1)),
        register_optimizer_step_post_hook(lambda *_: census.enter_update(-1)),
    ):
        getattr(step, "uncaptured", step)()  # A CUDA graph's replay dispatches nothing.
    # An accelerator comes before the host, which also prepares batches and keeps step counts.
    used = sorted(census.devices, key=lambda name: (name == "cpu", -census.devices[name], name))
    passes = census.tokens.passes(census.differentiates)
    generates = len(set(passes)) > 1 and not census.differentiates
    return {
        "notes": [GENERATES] * generates
        + [windows.IN_FULL] * (census.masked_in_full and bool(passes)),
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
