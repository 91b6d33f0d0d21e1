"""Making the libraries around a script's step set it up as they would on a card.

They see no GPU here, and would refuse its precision or quietly choose another.
"""

from functools import wraps
from importlib import import_module
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves
from torch.utils.data.dataloader import DataLoader, _SingleProcessDataLoaderIter

from stepbench.prediction import footprint
from stepbench.processes import importing


class _OnTheHost(_SingleProcessDataLoaderIter):
    """Loads real batches in this process. None of that is the card's work."""

    def __init__(self, loader: Any) -> None:
        vars(loader).update(num_workers=0, persistent_workers=False, pin_memory=False, timeout=0)
        super().__init__(loader)

    def _next_data(self) -> Any:
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            batch = super()._next_data()  # type: ignore[no-untyped-call]
            for tensor in tree_leaves(batch):
                if isinstance(tensor, torch.Tensor):
                    footprint.note_loaded(tensor)
        return batch


def _trainer(module: Any) -> None:
    module.is_torch_bf16_gpu_available = module.is_torch_tf32_available = lambda: True


def _accelerate(module: Any) -> None:
    plain = module.Accelerator.__init__

    @wraps(plain)
    def init(self: Any, *args: Any, **options: Any) -> None:
        plain(self, *args, **options)
        if self.state.mixed_precision == "fp16" and not self.native_amp:
            self.native_amp, self.scaler = True, torch.amp.GradScaler()

    module.Accelerator.__init__ = init


def _lightning(module: Any) -> None:
    plain, package = module._AcceleratorConnector.__init__, module.__name__.partition(".trainer")[0]

    @wraps(plain)
    def init(self: Any, **options: Any) -> None:
        devices = options.get("devices", "auto")
        devices = len(devices) if isinstance(devices, list) else devices
        options |= {"accelerator": "cpu", "devices": 1 if devices in ("auto", -1) else devices}
        if str(options.get("precision")) in ("16", "16-mixed") and not options.get("plugins"):
            mixed = import_module(f"{package}.plugins").MixedPrecision("16-mixed", "cuda")
            options |= {"precision": None, "plugins": [mixed]}
        plain(self, **options)

    module._AcceleratorConnector.__init__ = init


def install() -> None:
    DataLoader._get_iterator = lambda self: _OnTheHost(self)  # type: ignore[method-assign]
    importing.after("transformers.training_args", _trainer)
    importing.after("accelerate.accelerator", _accelerate)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        importing.after(f"{package}.trainer.connectors.accelerator_connector", _lightning)
