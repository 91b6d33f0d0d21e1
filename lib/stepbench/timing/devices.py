"""torch's accelerators behind the clock's `Device` interface. ROCm appears as `cuda`."""

import importlib.util
import os
from functools import cache
from typing import Any

import torch

from stepbench import gpus

offset = 0  # This rank adds it to the index of the GPU that a workload names.


class Accelerator:
    def __init__(self, name: str) -> None:
        self.name = name
        self.device = torch.device(name)
        self.backend: Any = getattr(torch, self.device.type)
        # MPS events can hang, or raise for a short interval (PyTorch pull request 196395).
        self.has_events = self.device.type != "mps"
        self._events: list[Any] = []
        self._stream: Any = None

    def synchronize(self) -> None:
        if self.device.type == "mps":
            self.backend.synchronize()
        else:
            self.backend.synchronize(self.device)

    def event(self, slot: int) -> Any:
        if slot == 0:  # Events are only in order within one stream, so a step keeps to its first.
            self._stream = self.backend.current_stream(self.device)
        if slot == len(self._events):
            self._events.append(self.backend.Event(enable_timing=True))
        self._events[slot].record(self._stream)
        return self._events[slot]

    def between(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end)) / 1000


accelerator = cache(Accelerator)


def name_of(device: torch.device) -> str:
    return (
        device.type
        if device.type in ("cpu", "mps", "meta")
        else f"{device.type}:{device.index or 0}"
    )


def from_ampere(device: torch.device) -> bool:
    nvidia = device.type == "cuda" and not torch.version.hip
    return nvidia and torch.cuda.get_device_capability(device) >= (8, 0)


def has_tf32(device: torch.device) -> bool:
    """Whether the device is an NVIDIA GPU from Ampere on, and no variable turns TF32 off."""
    return from_ampere(device) and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"


def why_unsupported(precision: str, device: torch.device) -> str | None:
    """Say why a device cannot compute in a precision, or return None if it can."""
    ampere, nvidia = from_ampere(device), device.type == "cuda" and not torch.version.hip
    if precision == "tf32" and not ampere:
        return "tf32 needs an NVIDIA GPU from Ampere on"
    if precision == "tf32" and not has_tf32(device):
        return "NVIDIA_TF32_OVERRIDE=0 turns tf32 off; unset it"
    if precision.endswith("bf16") and nvidia and not ampere:
        return "bf16 needs an NVIDIA GPU from Ampere on; this one would only emulate it"
    if precision == "fp64" and device.type == "mps":
        return "MPS has no fp64"
    return None


def why_no_triton(device: torch.device) -> str | None:
    """Say why Triton's kernels cannot run on a CUDA or ROCm device, or return None if they can."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if not torch.version.hip and torch.cuda.get_device_capability(device) < (7, 0):
        return "Triton needs a GPU from Volta on"
    return gpus.why_no_triton()


def cuda_allocator() -> str:
    """Return `native`, `cudaMallocAsync`, or `pluggable` for one that the program has brought.

    Only the native one lists its blocks and tells the profiler of them. A pluggable one refuses
    every question about memory.
    """
    return str(torch.cuda.get_allocator_backend()) if torch.backends.cuda.is_built() else "native"


def counts_memory(kind: str) -> bool:
    """Whether torch keeps statistics of the memory on that kind of device."""
    return kind == "xpu" or (kind == "cuda" and cuda_allocator() != "pluggable")


def _is_used(kind: str, index: int) -> bool:
    if counts_memory(kind):
        return bool(getattr(torch, kind).max_memory_reserved(index))
    return bool(torch._C._cuda_hasPrimaryContext(index))  # type: ignore[attr-defined]


def in_use() -> list[Accelerator]:
    """Return the accelerators on which this process holds memory, without initialising any."""
    names = [
        f"{kind}:{index}"
        for kind, backend in (("cuda", torch.cuda), ("xpu", torch.xpu))
        if backend.is_initialized()
        for index in range(backend.device_count())
        if _is_used(kind, index)
    ]
    if torch.backends.mps.is_available() and torch.mps.current_allocated_memory():
        names.append("mps")
    return [accelerator(name) for name in names]
