"""What a step computes over its first few runs. This runs in a worker; `agreement` judges it."""

import dataclasses
import gc
import math
import time
from importlib import import_module
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy
from torch.utils._pytree import keystr, tree_flatten_with_path

from stepbench.timing import case, child, devices, memory
from stepbench.timing.agreement import Parameter, Returned, Trace
from stepbench.timing.clock import Clock
from stepbench.timing.packing import unpack

STEPS = 3
MOST_STEPS = 16  # for a step that accumulates gradients and updates only now and then
RETURNED_ELEMENTS = 2**20
PARAMETER_ELEMENTS = 4096


def _dtype(tensor: torch.Tensor) -> str:
    return str(tensor.real.dtype).removeprefix("torch.")


def _elements(tensor: torch.Tensor, most: int) -> np.ndarray:
    """Its values, or a fixed random sample of them. A NaN anywhere shows in the sample."""
    flat = tensor.detach().to_dense().reshape(-1)
    has_nan = bool(flat.isnan().any())
    if flat.numel() > most:
        places = np.random.default_rng(0).integers(flat.numel(), size=most)
        flat = flat[torch.from_numpy(places).to(flat.device)]
    flat = flat.cpu()
    if flat.is_complex():
        flat = torch.view_as_real(flat.resolve_conj()).reshape(-1)
    values = (flat.double() if flat.is_floating_point() else flat).numpy().copy()
    if has_nan:
        values[0] = math.nan
    return values


def returned(result: Any, prefix: str = "") -> dict[str, Returned]:
    """The comparable values in what a step returned, by their place in it."""
    found: dict[str, Returned] = {}
    for path, leaf in tree_flatten_with_path(result)[0]:
        place = prefix + keystr(path)
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            found |= returned(
                {f.name: getattr(leaf, f.name) for f in dataclasses.fields(leaf)}, place
            )
        elif isinstance(leaf, torch.Tensor) and not leaf.is_meta:
            shape = tuple(n for n in leaf.shape if n != 1)
            found[place] = Returned(shape, _dtype(leaf), _elements(leaf, RETURNED_ELEMENTS))
        elif isinstance(leaf, Number | str | bytes | np.ndarray | np.generic):
            array = np.array(leaf)
            if array.dtype.kind in "fc":
                found |= returned(torch.from_numpy(array), place)
            elif array.dtype.kind != "O":
                found[place] = Returned(array.squeeze().shape, str(array.dtype), array.ravel())
    return found


def _live_objects() -> tuple[list[torch.Tensor], list[torch.amp.GradScaler]]:
    """Everything trainable in this process, found whether or not an optimizer ever steps."""
    gc.collect()
    tensors: dict[int, torch.Tensor] = {}
    scalers = []
    for thing in gc.get_objects():
        kind = type(thing)  # isinstance would wake lazy proxies
        if issubclass(kind, torch.optim.Optimizer):
            groups = getattr(thing, "param_groups", [])
            tensors |= {id(p): p for group in groups for p in group["params"]}
        elif issubclass(kind, torch.amp.GradScaler) and thing.is_enabled():
            scalers.append(thing)
        elif issubclass(kind, torch.nn.Parameter) or (
            kind is torch.Tensor
            and thing.is_leaf
            and (thing.requires_grad or thing.grad is not None)
        ):
            tensors[id(thing)] = thing
    usable = (t for t in tensors.values() if not is_lazy(t) and not t.is_meta and t.numel())
    return [t for t in usable if t.is_floating_point() or t.is_complex()], scalers


class _Follower:
    """One parameter's start, and its movement and gradient after each step."""

    def __init__(self, tensor: torch.Tensor, scaler: torch.amp.GradScaler | None) -> None:
        self.tensor, self.scaler = tensor, scaler
        start = _elements(tensor, PARAMETER_ELEMENTS)
        self.record = Parameter(tuple(tensor.shape), _dtype(tensor), start, [], [])
        self.gradient: np.ndarray | None = None
        if tensor.requires_grad:  # The step may clear the gradient before it returns.
            tensor.register_post_accumulate_grad_hook(self._note_gradient)

    def _note_gradient(self, tensor: torch.Tensor) -> None:
        if tensor.grad is not None:
            scale = self.scaler.get_scale() if self.scaler else 1
            self.gradient = _elements(tensor.grad, PARAMETER_ELEMENTS) / scale

    def note_step(self) -> None:
        if self.gradient is None:
            self._note_gradient(self.tensor)
        start = self.record.start
        self.record.moved.append(_elements(self.tensor, PARAMETER_ELEMENTS) - start)
        self.record.gradients.append(0 * start if self.gradient is None else self.gradient)
        self.gradient = None


def _precisions(ran: dict[str, Any]) -> list[str]:
    """The dtypes in use, and those that flags put in the place of float32."""
    as_bf16 = ran["device"] == "cpu" and ran["flags"]["mkldnn_matmul"] == "bf16"
    return [*ran["dtypes"], *["tf32"] * ran["tf32"], *["bfloat16"] * as_bf16]


def _dropout(
    input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> torch.Tensor:
    if not training or p == 0:
        return input
    keep = torch.rand(input.shape, device=input.device, dtype=torch.float32) >= p
    mask = keep.to(input.dtype) / (1 - p if p < 1 else 1)
    return input.mul_(mask) if inplace else input * mask


def _draw_alike() -> None:
    """One seed must give one dropout mask, whatever the layout, the dtype or the compiler."""
    import_module("torch._inductor.config").fallback_random = True  # type: ignore[attr-defined]
    torch.nn.functional.dropout = _dropout


def run(payload: bytes, steps: int | None, jitter: float) -> tuple[Trace, dict[str, Any]]:
    """Build from a fixed seed and follow `steps` steps. Also returns what planning rounds needs.

    `jitter` first disturbs every parameter by that relative amount, as rounding would.
    """
    peak, clock, results, times = memory.Peak(), Clock(devices.in_use), [], []
    if True:
        _draw_alike()
        began = time.perf_counter()
        build, params, notes = unpack(payload)
        child.seed(0)
        step = case.build_step(build, params)
        build_s = time.perf_counter() - began

        tensors, scalers = _live_objects()
        for scaler in scalers:  # At its default scale it skips the very steps that are compared.
            state = scaler.state_dict()
            scaler.load_state_dict(state | {"scale": min(state["scale"], 256.0)})
        with torch.no_grad():
            for tensor in tensors if jitter else ():
                tensor.mul_(1 + jitter * torch.randn_like(tensor))
        followers = [_Follower(tensor, next(iter(scalers), None)) for tensor in tensors]
        parameters = [follower.record for follower in followers]

        for number in range(1, (steps or MOST_STEPS) + 1):
            child.seed(number)  # One side's build may have drawn more random numbers.
            times.append(clock.warm(step))
            results.append(returned(clock.result))
            for follower in followers:
                follower.note_step()
            waiting = any(p.gradients[-1].any() for p in parameters) and not any(
                p.moved[-1].any() for p in parameters
            )
            if steps is None and number >= STEPS and not (waiting and sum(times[1:]) < 5):
                break
    footprint = peak.footprint()
    ran = case.survey(step, clock)
    case.check_took_effect(params, ran)
    facts = {"build_s": build_s, "first_step_s": times[0], "step_s": min(times), **footprint}
    facts |= {"notes": notes + ran["notes"], "inherited": child.inherited}
    return Trace(results, parameters, _precisions(ran)), ran | facts | {"inputs": {}}
