"""What `tune` must know of a workload: its device, models, optimizers and loaders, and their lines.

This runs in a worker of its own, since it patches torch's constructors for good.
"""

import os
import platform
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from linecache import getline
from traceback import walk_stack
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset

from stepbench import host, inputs, masking
from stepbench.checking.inventory import Inventory
from stepbench.jobs import built
from stepbench.processes import importing
from stepbench.profiling import recorder
from stepbench.timing import devices
from stepbench.timing.clock import Clock, Sample, Step
from stepbench.tuning import changes, outside
from stepbench.tuning.edits import Site

MIN_WAIT = 0.02  # A loop that waits for less of its time cannot gain from another loader.
WATCHED_STEPS = 4  # after the first
ARGUMENTS = 0  # stands for a Trainer's arguments, among the ids of what was made


def _site(own: object = None) -> Site | None:
    """Find the user's innermost line, outside the constructors of `own`.

    A model that a line only returns is followed to the line that gives it a name.
    """
    direct, found = True, None
    for frame, number in walk_stack(sys._getframe(2)):
        file = frame.f_code.co_filename
        constructing = own is not None and frame.f_locals.get("self") is own
        if not (constructing or file.startswith(("<", inputs.PACKAGE))):
            if inputs.is_users(file):
                code = masking.code(getline(file, number).strip())
                found = Site(f"{os.path.relpath(file)}:{number}", code, direct)
                if not (isinstance(own, nn.Module) and code.startswith("return ")):
                    break
            elif found:
                break
            direct &= inputs.is_users(file) or f"{os.sep}torch{os.sep}" in file
    return found


def _note_constructors() -> tuple[dict[int, Site | None], list[DataLoader[Any]]]:
    """From now on, note where each module, optimizer and loader is made, and keep the loaders."""
    made: dict[int, Site | None] = {}
    loaders: list[DataLoader[Any]] = []

    def noting(plain: Callable[..., None]) -> Callable[..., None]:
        @wraps(plain)
        def construct(self: Any, *args: Any, **options: Any) -> None:
            made[id(self)] = _site(self)
            if hasattr(self, "dataloader_num_workers"):
                made[ARGUMENTS] = made[id(self)]
            if isinstance(self, DataLoader):
                loaders.append(self)
            plain(self, *args, **options)

        return construct

    def note_arguments(module: Any) -> None:
        kind = module.TrainingArguments
        kind.__post_init__ = noting(kind.__post_init__)

    kinds: tuple[Any, ...] = nn.Module, Optimizer, DataLoader
    for kind in kinds:
        kind.__init__ = noting(kind.__init__)
    importing.after("transformers.training_args", note_arguments)
    return made, loaders


def _watch(
    clock: Clock, step: Step, count: int
) -> tuple[dict[nn.Module, Site | None], list[Sample]]:
    """Run the first steps. Return the outermost modules that they call, and their phases."""
    called: dict[nn.Module, Site | None] = {}
    depth = 0

    def enter(module: nn.Module, _: object) -> None:
        nonlocal depth
        if not depth and next(module.parameters(), None) is not None:
            called.setdefault(module, _site())
        depth += 1

    def leave(*_: object) -> None:
        nonlocal depth
        depth -= 1

    with register_module_forward_pre_hook(enter), register_module_forward_hook(leave):
        clock.warm(step)
        return called, [clock.sample(step) for _ in range(count)]


def _loading(loaders: Sequence[DataLoader[Any]], samples: list[Sample]) -> dict[str, int] | None:
    """Return the loaders' options, unless the loop hardly waits for them."""
    marked = [sample for sample in samples if len(sample.phases) > 1]
    waits = sum(s.phases.get(name, 0) for s in marked for name in ("data", "transfer"))
    keeps_up = waits < MIN_WAIT * sum(sample.seconds for sample in marked)
    # Workers that keep up in these few steps may only have had a head start.
    if not loaders or (keeps_up and not any(loader.num_workers for loader in loaders)):
        return None
    return {
        "workers": min(loader.num_workers for loader in loaders),
        "pinned": all(loader.pin_memory for loader in loaders),
        "prefetch": min(loader.prefetch_factor or 2 for loader in loaders),
    }


def attention_in(step: Step) -> str | None:
    """Run a step. Return the back end of its `scaled_dot_product_attention`, if it calls that."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with recorder.quiet(), torch.profiler.profile(activities=activities) as profiler:
        step()
    called = " ".join(e.key for e in profiler.key_averages() if "_scaled_dot_product" in e.key)
    return next((name for name in changes.BACK_ENDS if f"_{name}" in called), None)


def facts_of(models: Sequence[nn.Module], place: torch.device) -> changes.Facts:
    """Return what the models hold, and what the device and the host can do."""
    nvidia = place.type == "cuda" and not torch.version.hip
    bf16 = not nvidia or devices.from_ampere(place)
    if place.type == "cpu":
        bf16 = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    modules = [module for model in models for module in model.modules()]

    def has(*kinds: type) -> bool:
        return any(isinstance(module, kinds) for module in modules)

    return {
        "kind": place.type,
        "images": has(nn.Conv2d),
        "convolves": has(nn.Conv1d, nn.Conv2d, nn.Conv3d),
        "norms": has(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d),
        "eager_attention": any(
            getattr(module, "_supports_sdpa", False)
            and module.config._attn_implementation == "eager"  # type: ignore[union-attr]
            for module in modules
        ),
        "float32": all(p.dtype == torch.float32 for model in models for p in model.parameters()),
        "compilable": bool(models)
        and not any(hasattr(model, "_orig_mod") or model._compiled_call_impl for model in models),
        "tf32": devices.has_tf32(place) and torch.backends.cuda.matmul.fp32_precision != "tf32",
        "bf16": bf16,
        "benchmark": torch.backends.cudnn.benchmark,
        "glibc": platform.libc_ver()[0] == "glibc",
        "nvidia": nvidia,
        "other_allocator": place.type == "cuda" and devices.cuda_allocator() != "native",
        "threads": torch.get_num_threads(),
        "cores": host.usable_cores(),
    }


def survey(payload: bytes, mode: str | None) -> changes.Facts:
    """Return a workload's facts, or none if it only makes a model. `mode` is a `ModelStep`'s."""
    made, loaders = _note_constructors()
    workload = built.Built(payload)
    step, clock = workload.step, workload.clock
    if isinstance(step, nn.Module):
        return {}
    with torch.compiler.set_stance("force_eager"):
        called, samples = _watch(clock, step, 0 if mode else WATCHED_STEPS)
        attention = attention_in(step)
    if hasattr(step, "user_model"):  # A `training_step` may call only the model's parts.
        called = {step.user_model: None}
    ran, found = built.survey(step, clock), Inventory()
    # The caller may have made a workload's loader. Workers would repeat an iterable's samples.
    loaders = [e for e in loaders or found.loaders if not isinstance(e.dataset, IterableDataset)]
    fusable = [] if mode == "fwd-bwd" else outside.fusable(found)
    by_trainer = hasattr(step, "script") and step.script().get("framework") == "Trainer"
    if by_trainer:  # It has an argument for no other fused optimizer.
        fusable = [each for each in fusable if type(each) is torch.optim.AdamW]
    known = facts_of(list(called), torch.device(ran["device"]))
    return known | {
        "mode": mode,
        "attention": attention,
        "can_fuse": bool(fusable),
        "float32": known["float32"] and ran["dtype"] == "float32",
        "loader": None if mode else _loading(loaders, samples),
        "models": list(map(outside.identity, called)),
        "sites": {
            "model": [made.get(id(getattr(m, "_orig_mod", m))) for m in called],
            "arguments": [made.get(ARGUMENTS)] if by_trainer else [],
            "call": list(called.values()),
            "optimizer": [made.get(id(optimizer)) for optimizer in fusable],
            "loader": [made.get(id(loader)) for loader in loaders],
        },
    }
