"""Selecting a workload's device and precision, and checking that the device supports it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from stepbench import names
from stepbench.errors import Unsupported
from stepbench.timing import devices


def select(device: str) -> torch.device:
    """Make the named device current and return it. `auto` is the best device.

    With several workers, each gets the GPU after the previous worker's.
    """
    if device == "auto":
        device = str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    target = torch.device(device)
    if target.type == "cuda":
        target = torch.device("cuda", (target.index or 0) + devices.offset)
        torch.cuda.set_device(target)
    return target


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
        if obstacle := self._obstacle():
            raise Unsupported(obstacle)
        if sets_tf32:  # torch's default has it on for convolutions, which is not fp32.
            torch.backends.cuda.matmul.allow_tf32 = self.name == "tf32"
            torch.backends.cudnn.allow_tf32 = self.name == "tf32"

    def _obstacle(self) -> str | None:
        kind = self.device.type
        ampere = devices.from_ampere(self.device)
        if self.name == "tf32" and not ampere:
            return "tf32 needs an NVIDIA GPU from Ampere on"
        if self.name == "tf32" and not devices.has_tf32(self.device):
            return "NVIDIA_TF32_OVERRIDE=0 turns tf32 off; unset it"
        if self.compute == torch.bfloat16 and kind == "cuda" and not (ampere or torch.version.hip):
            return "bf16 needs an NVIDIA GPU from Ampere on; this one would only emulate it"
        if self.name == "fp64" and kind == "mps":
            return "MPS has no fp64"
        return None

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.compute) if self.mixed else nullcontext()

    def scaler(self) -> torch.amp.GradScaler:
        """Return a GradScaler, which is enabled only for amp-fp16."""
        return torch.amp.GradScaler(self.device.type, enabled=self.name == "amp-fp16")
