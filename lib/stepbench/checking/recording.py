"""Following a step's parameters and buffers, and feeding its update test gradients.

The real gradients are recorded and then replaced by numbers that are the same on both sides. The
sides' parameters then stay together, so rounding does not grow from step to step, and whatever
comes after backward() can be compared almost exactly, in any precision of the forward pass.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.lazy import LazyModuleMixin
from torch.optim.optimizer import register_optimizer_step_pre_hook

from stepbench.checking import averages, schedules, settings
from stepbench.checking.inventory import Inventory, is_freed, kept_with, usable
from stepbench.checking.traces import Plan, Tracked

ELEMENTS = 1021  # kept of each tensor; a prime, so that folding does not line up with its rows
BRIEF_ELEMENTS = 31
MAX_DENSE_ELEMENTS = 2**28
ORDINARY, LARGE = 1e-2, 1e2  # the sizes of test gradients
NORMS = _NormBase, nn.LayerNorm, nn.GroupNorm
CALM_SHIFT = 2.0


def dtype_of(tensor: Tensor) -> str:
    return str(tensor.dtype.to_real()).removeprefix("torch.")


@lru_cache(256)
def _places(size: int, most: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).integers(size, size=most))


def densified(tensor: Tensor) -> Tensor:
    """Return the tensor as a dense one, or only its entries if it is sparse and too large.

    A sharded one is gathered, so every rank must ask for it.
    """
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.detach().full_tensor()  # type: ignore[attr-defined]
    if is_freed(tensor):
        return torch.zeros_like(tensor)
    if "sparse" in str(tensor.layout) and tensor.numel() > MAX_DENSE_ELEMENTS:
        tensor = tensor.detach().to_sparse_coo().coalesce().values()
    return tensor.detach().to_dense()


def sharded_like(whole: Tensor, like: Any) -> Tensor:
    """Return this rank's part of a tensor that every rank has, if `like` is sharded."""
    if not hasattr(like, "full_tensor"):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)


def _flat(tensor: Tensor) -> Tensor:
    dense = densified(tensor)
    return (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).reshape(-1)


def sample(tensor: Tensor, most: int) -> np.ndarray:
    """Return the tensor's values, or a fixed random sample of `most` of them."""
    flat = _flat(tensor)
    if len(flat) > most:
        flat = flat[_places(len(flat), most).to(flat.device)]
    flat = flat.cpu()
    return (flat.double() if flat.is_floating_point() else flat).numpy().copy()


def fold(tensor: Tensor, width: int) -> np.ndarray:
    """Reduce a tensor to `width` sums with random signs, which roughly preserves distances."""
    flat = _flat(tensor)
    if len(flat) <= width:
        return sample(flat, width)
    rows = len(flat) // width
    signs = (2 * _places(2, rows) - 1).to(flat.device, torch.float32)
    folded = sample((flat[: rows * width].view(rows, width) * signs[:, None]).sum(0), width)
    rest = sample(flat[rows * width :], width)
    folded[: len(rest)] += rest
    return folded


def test_gradient(like: Tensor, seed: int, step: int, size: float) -> Tensor:
    """Make a reproducible gradient. Its zeros reveal weight decay, and its tiny values `eps`."""
    pattern = size * np.random.default_rng([seed, step]).normal(size=min(like.numel(), ELEMENTS))
    pattern[3::4] = 0
    pattern[2::16] *= 1e-3
    if like.dtype != torch.float16:
        pattern[10::16] *= 1e-6
    tile = torch.from_numpy(pattern).to(like.dtype).to(like.device)
    return tile.repeat(math.ceil(like.numel() / len(tile)))[: like.numel()].view(like.shape)


def capturing() -> bool:
    """Whether a CUDA graph is being recorded, which reading a tensor would break."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _version(tensor: Tensor) -> int:
    """How often torch has written to the tensor. It keeps no count for inference tensors."""
    return 0 if tensor.is_inference() else tensor._version


class Follower:
    """One parameter, and what has happened to it in the current step."""

    def __init__(self, name: str, tensor: Tensor, elements: int) -> None:
        self.tensor, self.elements = tensor, elements
        start = sample(tensor, elements)
        self.record = Tracked(name, tuple(tensor.shape), dtype_of(tensor), [start])
        # Twins get one seed in any dtype, and other parameters of their shape get another.
        self.seed = int.from_bytes(np.packbits(np.signbit(start[:16])).tobytes())
        self.zero = np.zeros_like(start)
        self.total = self.zero  # the real gradients since .grad was last cleared
        self.begin_step()

    def begin_step(self) -> None:
        self.reached = self.carried = False  # by a backward pass; from an earlier step
        self.version = _version(self.tensor)
        self.used: np.ndarray | None = None
        self.received: np.ndarray | None = None
        self.settings: dict[str, Any] | None = None

    def end_step(self) -> None:
        record = self.record
        record.values.append(sample(self.tensor, self.elements))
        left = self.total if self.reached else self.zero
        if not record.fed and self.tensor.grad is not None:  # written by hand, or by a CUDA graph
            left = fold(self.tensor.grad, self.elements)
        record.gradients.append(left if self.used is None else self.used)
        record.received.append(self.received)
        record.settings.append(self.settings)

    @property
    def moved(self) -> bool:
        return bool((self.record.values[-1] != self.record.values[-2]).any())

    @property
    def replayed(self) -> bool:
        """Whether the latest step changed it unseen by any hook and by torch, as a graph does."""
        unseen = not (self.record.fed or self.settings) and self.version == _version(self.tensor)
        return unseen and self.moved


class Recorder:
    """Records the parameters, gradients and buffers at each step.

    Create it after the build, and run each step inside `step()`. `spent` is the time that recording
    added to that step.
    """

    def __init__(self, plan: Plan, wait: Callable[[], None]) -> None:
        self.plan, self.wait, self.found = plan, wait, Inventory()
        self.elements = BRIEF_ELEMENTS if plan.brief else ELEMENTS
        self.followers: dict[int, Follower] = {}
        self.buffers: dict[tuple[nn.Module, str], Tracked] = {}
        self.number, self.large, self.spent = 0, False, 0.0
        # A line search needs gradients that belong to the loss.
        searches = any(isinstance(o, torch.optim.LBFGS) for o in self.found.optimizers)
        self.driven = plan.driven and not searches
        self.began = {id(s): getattr(s, "last_epoch", 0) for s in self.found.schedulers}
        # A CUDA graph keeps the numbers that each group had at the capture, and reads tensors anew.
        self.captured = {id(group): dict(group) for group in self.found.groups()}
        self.fixed_rates: set[int] = set()  # the groups whose scheduler cannot reach their graph
        self.hooks = [register_optimizer_step_pre_hook(self._before_update)]
        for scaler in self.found.scalers:  # At its default scale it skips the first steps.
            state = scaler.state_dict()
            scaler.load_state_dict(state | {"scale": min(state["scale"], 256.0)})
        for _, module in self.found.modules:
            if hasattr(type(module), "reshard"):  # An evaluation leaves FSDP's copies in place.
                module.reshard()  # type: ignore[operator]
        self._adopt_all()
        for prefix, module in self.found.modules:
            if isinstance(module, LazyModuleMixin):  # This hook runs after the one that fills it.
                adopt = torch.compiler.disable(partial(self._adopt_module, prefix))
                self.hooks.append(module.register_forward_pre_hook(adopt))

    def _adopt_all(self) -> None:
        for prefix, module in self.found.modules:
            self._adopt_module(prefix, module)
        for tensor in self.found.trainable():
            self._adopt("", tensor)

    def _adopt_module(self, prefix: str, module: nn.Module, *_: Any) -> None:
        for name, parameter in module.named_parameters(recurse=False):
            calm = self.plan.calm and name == "bias" and isinstance(module, NORMS)
            self._adopt(prefix + name, parameter, CALM_SHIFT if calm else 0.0)
        for name, buffer in module.named_buffers(recurse=False):
            if usable(buffer) and (module, name) not in self.buffers and not self.plan.brief:
                values = [sample(buffer, self.elements)] * max(1, self.number)
                record = Tracked(prefix + name, tuple(buffer.shape), dtype_of(buffer), values)
                self.buffers[module, name] = record

    def _adopt(self, name: str, tensor: Tensor, shift: float = 0.0) -> None:
        if id(tensor) in self.followers or not usable(tensor):
            return
        if shift:  # The ReLU that follows is then nearly linear.
            tensor.data.add_(shift)
        if self.plan.jitter:  # Not from torch's generator, which a lazy module's step is using.
            rng = np.random.default_rng(len(self.followers))
            noise = torch.from_numpy(np.asarray(rng.standard_normal(tensor.shape, np.float32)))
            noise = sharded_like(noise.to(tensor.device, tensor.dtype), tensor)
            tensor.data.addcmul_(tensor.data, noise, value=self.plan.jitter)
        follower = self.followers[id(tensor)] = Follower(name, tensor, self.elements)
        if tensor.requires_grad:
            self._hook(follower)

    def _hook(self, follower: Follower) -> None:
        hook = torch.compiler.disable(partial(self._on_gradient, follower))
        self.hooks.append(follower.tensor.register_hook(hook))

    @contextmanager
    def _off_the_clock(self) -> Iterator[None]:
        self.wait()
        began = time.perf_counter()
        yield
        self.spent += time.perf_counter() - began

    def _on_gradient(self, follower: Follower, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or capturing():
            return None
        with self._off_the_clock():
            scale = self.found.scalers[0].get_scale() if self.found.scalers else 1.0
            held = follower.tensor.grad
            cleared = held is None or not _flat(held).any()
            first = cleared or not follower.reached
            follower.carried |= not cleared and not follower.reached
            follower.reached = True
            real = fold(gradient, self.elements) / scale
            follower.total = real if cleared else follower.total + real
            if not self.driven or gradient.requires_grad or gradient.layout != torch.strided:
                follower.record.fed.add("real")
                enlarged = self.large and not self.plan.driven
                return gradient * (LARGE / ORDINARY) if enlarged else None
            follower.record.fed.add("test")
            if not first:  # Micro-batches add up to one test gradient, as a whole batch does.
                return torch.zeros_like(gradient)
            size = scale * (LARGE if self.large else ORDINARY)
            return test_gradient(gradient, follower.seed, self.number, size)

    def _before_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if torch.compiler.is_compiling():  # Then only updates are compared.
            return
        if capturing():
            self.captured |= {id(group): dict(group) for group in optimizer.param_groups}
            return
        with self._off_the_clock():
            scale = getattr(optimizer, "grad_scale", None)  # A fused optimizer unscales by itself.
            for group in optimizer.param_groups:
                in_force = settings.read(optimizer, group)
                for follower in self._members(group):
                    if follower.tensor.grad is not None:
                        received = fold(follower.tensor.grad, self.elements)
                        follower.received = received / (1.0 if scale is None else float(scale))
                        follower.settings = in_force
                        follower.used = follower.total if follower.record.fed else None

    def _members(self, group: dict[str, Any]) -> list[Follower]:
        return [self.followers[id(p)] for p in group["params"] if id(p) in self.followers]

    @contextmanager
    def step(self) -> Iterator[None]:
        self.number, self.spent = self.number + 1, 0.0
        for follower in self.followers.values():
            follower.begin_step()
        rates = []
        for group in self.found.groups():
            if type(group.get("lr")) is float:  # A new object shows whether the step assigns one.
                group["lr"] = float(repr(group["lr"]))
            rates.append((group, group.get("lr")))
        yield
        for group, rate in rates:
            for follower in self._members(group):
                follower.record.sets_rate |= group.get("lr") is not rate or type(rate) is not float
        if self.number == 1:
            self._adopt_late()
        for follower in self.followers.values():
            follower.end_step()
        self._note_replays()
        for (module, name), record in self.buffers.items():
            buffer = getattr(module, name, None)  # The step may have replaced it.
            if buffer is not None and usable(buffer) and buffer.shape == record.shape:
                record.values.append(sample(buffer, self.elements))
            else:
                record.values.append(record.values[-1])

    def _note_replays(self) -> None:
        """Record the settings of the updates that a CUDA graph made."""
        for optimizer in self.found.optimizers:
            for group in optimizer.param_groups:
                captured = self.captured.get(id(group), group)
                for follower in self._members(group):
                    if follower.replayed:
                        follower.record.settings[-1] = settings.read(optimizer, captured)
                        if not isinstance(captured.get("lr"), Tensor):
                            self.fixed_rates.add(id(group))

    def _adopt_late(self) -> None:
        """Follow the modules and optimizers that the first step made, but not its temporaries."""
        self.found = Inventory()
        self.found.tensors = []
        plan, self.plan = self.plan, self.plan._replace(jitter=0.0, calm=False)
        self._adopt_all()
        self.plan = plan

    @property
    def updated(self) -> bool:
        """Whether the latest step updated a parameter, or tried to."""
        return any(f.settings is not None or f.moved for f in self.followers.values())

    @property
    def accumulating(self) -> bool:
        """Whether the latest step added to the gradients of the one before."""
        return any(follower.carried for follower in self.followers.values())

    @property
    def coarse(self) -> bool:
        """Whether a parameter has 16 bits, in which a small difference needs more steps to show."""
        return any(f.record.fed and f.tensor.element_size() < 4 for f in self.followers.values())

    @property
    def fed(self) -> list[Tensor]:
        """The parameters that have had a test gradient."""
        return [f.tensor for f in self.followers.values() if "test" in f.record.fed]

    def stop(self) -> None:
        for hook in self.hooks:
            hook.remove()

    def parameters(self) -> list[Tracked]:
        """Return the parameters' records. A copy, such as an average, is attached to its source."""
        records = [follower.record for follower in self.followers.values()]
        # Master weights have gradients, but not from autograd, and so count as copies.
        trained = [r for r in records if r.fed] or [r for r in records if r.has_gradient]
        paths = averages.Paths([record for record in trained if record.moved])
        others = [record for record in set(records) - set(trained) if record.moved]
        copies = {o for o in others if paths.attach(o.shape, o.dtype, o.values[-1], alone=False)}
        if paths.by_shape and not (self.plan.brief or self.plan.jitter):
            self._attach_loose(paths)
        return [record for record in records if record not in copies]

    def _attach_loose(self, paths: averages.Paths) -> None:
        def attach(tensor: Tensor, alone: bool) -> bool:
            with suppress(RuntimeError):  # Compilers and vmap leave tensors without storage.
                values = sample(tensor, self.elements)
                return paths.attach(tensor.shape, dtype_of(tensor), values, alone)
            return False

        loose = {
            id(tensor): tensor
            for tensor in Inventory().tensors
            if id(tensor) not in self.followers
            and usable(tensor)
            and tensor.shape in paths.by_shape
        }
        copies = [loose.pop(key) for key in list(loose) if attach(loose[key], alone=True)]
        for key in loose.keys() & kept_with(copies):
            attach(loose[key], alone=False)

    def forecast(self) -> None:
        """Attach a learning-rate forecast to each parameter. The schedulers are unusable after."""
        for optimizer in self.found.optimizers:
            found = schedules.forecast(optimizer, self.found.schedulers, self.began)
            for group, schedule in zip(optimizer.param_groups, found, strict=False):
                for follower in self._members(group):
                    follower.record.schedule = None if id(group) in self.fixed_rates else schedule
