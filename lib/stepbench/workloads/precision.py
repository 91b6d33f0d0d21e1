"""Selecting a workload's device and precision, and checking that the device supports it."""

import platform
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from stepbench import names
from stepbench.errors import Unsupported
from stepbench.timing import devices, flags


def select(device: str) -> torch.device:
    """Make the named device current and return it. `auto` is the best device.

    With several workers, each gets the GPU after the previous worker's.
    """
    torch.set_grad_enabled(True)  # Our workloads have a mode, which the caller's must not change.
    if device == "auto":
        device = str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    target = torch.device(device)
    if target.type == "cuda":
        target = torch.device("cuda", (target.index or 0) + devices.offset)
        torch.cuda.set_device(target)
        if "microsoft" in platform.release().lower() and devices.counts_memory("cuda"):
            # WSL would spill into host memory, and a batch that does not fit would only get slow.
            free, total = torch.cuda.mem_get_info(target)
            room = free + torch.cuda.memory_reserved(target)
            torch.cuda.set_per_process_memory_fraction(min(1.0, room / total), target)
    return target


def search_kernels(wanted: bool | None = None) -> None:
    """Set `cudnn.benchmark`. By default it is on, except on ROCm, where a search takes minutes."""
    torch.backends.cudnn.benchmark = not torch.version.hip if wanted is None else wanted


class Precision:
    """The dtypes, autocast and loss scaling of a named precision on a device.

    Creating one sets the process's TF32 flags, so do it inside the workload. If `name` is None, a
    model keeps its dtype.
    """

    def __init__(self, name: str | None, device: torch.device, sets_tf32: bool = True) -> None:
        self.name, self.device = names.precision(name or "fp32"), device
        self.compute: torch.dtype = getattr(torch, names.PRECISIONS[self.name])
        self.mixed = self.name.startswith("amp-")
        self.storage: Any = (torch.float32 if self.mixed else self.compute) if name else None
        if obstacle := devices.why_unsupported(self.name, device):
            raise Unsupported(obstacle)
        if sets_tf32:  # torch's default has it on for convolutions, which is not fp32.
            flags.set_tf32(self.name == "tf32")

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.compute) if self.mixed else nullcontext()

    def scaler(self) -> torch.amp.GradScaler:
        """Return a GradScaler, which is enabled only for amp-fp16."""
        return torch.amp.GradScaler(self.device.type, enabled=self.name == "amp-fp16")
