"""A stand-in for capturing and replaying a CUDA graph, which computes on the CPU.

It keeps what torch and CUDA document. A capture computes nothing, and leaves its results unwritten.
It fails on a read of a value, a copy from the host and an optimizer that is not capturable, and
ending it then fails too. A replay runs the same operations on the same memory, with the numbers
that Python gave at the capture. No hook and no dispatch mode sees it.
"""

from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from stepbench.workloads.ani import fused

aten = torch.ops.aten
active = []


def waits_for_the_device(func, args):
    """Whether on a GPU this operation needs a value on the host, or copies one from there."""
    if func.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        return any(each is not None and each.dtype == torch.bool for each in args[1])
    reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
    return bool(reads) or func.overloadpacket in (aten.lift_fresh, aten.item, aten.is_nonzero)


class Waits(TorchDispatchMode):
    """Lists what would make the host wait for a GPU. The AEV's CPU kernel counts as launches."""

    def __init__(self):
        super().__init__()
        self.found, self.in_kernel = [], False

    def wait(self, name):
        if not self.in_kernel:
            self.found.append(name)

    def run(self, func, args, kwargs):
        return func(*args, **kwargs)

    def launch(self, function, *args):
        with patch.object(self, "in_kernel", True):
            return function(*args)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if waits_for_the_device(func, args):
            self.wait(func.overloadpacket.__name__)
        return self.run(func, args, kwargs or {})

    @contextmanager
    def watching(self):
        kernel_for = fused.kernel_for

        def kernel(species, rows, x, checked):
            if not checked:  # The GPU's search then reads its flags.
                self.wait("flags")
            fill = Waits.launch(self, kernel_for(x.device, x.dtype), species, rows, x, checked)
            return lambda *args: self.launch(fill, *args)

        with self, _Exits(self), patch.object(fused, "kernel_for", lambda *_: kernel):
            yield self.found


class _Exits(TorchFunctionMode):
    """The ways to the host that dispatch nothing for a tensor that is there already."""

    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") in ("tolist", "numpy", "__array__", "cpu"):
            self.waits.wait(func.__name__)
        return func(*args, **kwargs or {})


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


class _Recording(Waits):
    """It runs each operation to learn the shapes, and `undo` takes back all that was written."""

    def __init__(self):
        super().__init__()
        self.calls, self.made, self.before = [], {}, {}

    def wait(self, name):
        super().wait(name)
        if self.found:
            raise RuntimeError(f"CUDA error: {name} is not permitted when stream is capturing")

    def run(self, func, args, kwargs):
        if func.namespace == "profiler" or self.in_kernel or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        given = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | kwargs
        written = [given.get(a.name) for a in func._schema.arguments if a.is_write]
        for tensor in _tensors(written):
            if _address(tensor) not in self.made | self.before:
                storage = tensor.untyped_storage()
                self.before[_address(tensor)] = storage, storage.clone()
        out = func(*args, **kwargs)
        inputs = set(map(_address, _tensors(given)))
        new = {n: t for n, t in enumerate(_tensors(out)) if _address(t) not in inputs}
        self.made |= {_address(t): t.untyped_storage() for t in new.values()}
        if new or written:
            self.calls.append(tree_map_only(torch.Tensor, aten.alias, (func, args, kwargs, new)))
        return out

    def launch(self, function, *args):
        self.calls.append((function, args, {}, {}))
        return super().launch(function, *args)

    def undo(self):
        for storage, saved in self.before.values():
            storage.copy_(saved)
        for storage in self.made.values():
            storage.fill_(0x3F)  # as floats, a plausible 0.75


class CUDAGraph:
    def replay(self):
        with torch._C._DisableTorchDispatch(), torch.inference_mode():
            for function, args, kwargs, new in self.calls:
                out = _tensors(function(*args, **kwargs))
                for number, tensor in new.items():
                    tensor.copy_(out[number])


def _needs_capturable(optimizer, *_):
    if not all(group.get("capturable", True) for group in optimizer.param_groups):
        raise RuntimeError("Attempting CUDA graph capture of step(), but capturable is False.")


@contextmanager
def graph(captured, stream=None):
    active.append(recording := _Recording())
    try:
        with register_optimizer_step_pre_hook(_needs_capturable), recording.watching():
            yield
    finally:
        active.pop()
        recording.undo()
        if recording.found:
            raise RuntimeError("CUDA error: operation failed due to a previous error in capture")
    captured.calls = recording.calls


# What takes the place of these names in torch.cuda.
NAMES = {
    "CUDAGraph": CUDAGraph,
    "graph": graph,
    "Stream": object,
    "stream": nullcontext,
    "is_current_stream_capturing": lambda: bool(active),
}
