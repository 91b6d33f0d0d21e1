"""Building a workload's step, and finding out what it did. This runs in a worker."""

import dataclasses
import gc
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import numpy as np
import torch
from torch._dynamo.utils import get_compilation_metrics
from torch.utils._pytree import tree_leaves

from stepbench import names
from stepbench.errors import Ended, InputError, StepbenchError
from stepbench.processes import child
from stepbench.processes.packing import unpack
from stepbench.schema import Survey
from stepbench.timing import census, devices, flags, lockstep, memory
from stepbench.timing.clock import Clock, Loop, Step

NUMBERS = float, complex, np.ndarray, np.generic


def build_step(build: Callable[..., Any], params: Mapping[str, Any]) -> Step:
    step = build(**params)
    if not callable(step):
        raise InputError(
            f"the workload returned {type(step).__name__}, not a step; pass a function that does "
            "the set-up and returns the function to time, such as `lambda: step`"
        )
    if inspect.isgeneratorfunction(step) or inspect.iscoroutinefunction(step):
        raise InputError("calling the step would not run its body; write it without yield or async")
    return step  # type: ignore[no-any-return]


class Built:
    """A packed workload's step, built in this process, with its clock and its peak memory.

    A `seed` is set just before the build, since unpacking may import code that draws numbers.
    """

    def __init__(self, payload: bytes, clock: Clock | None = None, seed: int | None = None) -> None:
        gc.unfreeze()  # A full collection must cost what it does in a script, which visits torch.
        self.clock, self.peak = clock or Clock(devices.in_use), memory.Peak()
        build, self.params = unpack(payload)
        if seed is not None:
            child.seed(seed + lockstep.rank)
        self.build_s = self.clock.warm(lambda: build_step(build, self.params))
        self.step: Step = self.clock.result
        self.clock.finished = 0  # The build was no step.
        self.compilations = 0  # by torch.compile, until the end of the first step

    def first_step(self) -> float:
        seconds = self.clock.warm(self.step)
        self.compilations = len(get_compilation_metrics())
        return seconds


_running: list[Built] = []


def continued(payload: bytes) -> Built:
    """Build the step, unless it is a script's that an earlier job in this process has started."""
    built = _running[0] if _running else Built(payload)
    if isinstance(built.step, Loop):
        _running[:] = [built]
    return built


def numbers_in(result: object) -> Iterator[torch.Tensor]:
    """Yield tensors that have a NaN or an infinity wherever a step's result has one."""
    for leaf in tree_leaves(result):
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            yield from numbers_in([getattr(leaf, each.name) for each in dataclasses.fields(leaf)])
        elif isinstance(leaf, torch.Tensor) and not leaf.is_meta:
            if leaf.layout == torch.strided:
                yield leaf
            elif "sparse" in str(leaf.layout):
                yield leaf.detach().to_sparse_coo().coalesce().values()
        elif isinstance(leaf, NUMBERS) and np.asarray(leaf).dtype.kind in "fc":
            largest = float(np.max(np.abs(leaf), initial=0))
            yield torch.tensor(largest, dtype=torch.float64, device="cpu")


def check_took_effect(params: Mapping[str, Any], ran: Survey) -> None:
    """Raise an error if the step did not run in the precision or on the device in `params`."""
    precision = str(params.get("precision")).lower().removeprefix("torch.")
    precision = names.ALIASES.get(precision, precision)
    dtype = names.PRECISIONS.get(precision, precision)
    if dtype in names.PRECISIONS.values() and ran["dtype"] not in (None, dtype):
        raise StepbenchError(
            f"precision {precision} did not take effect: the step computed in {ran['dtype']}"
        )
    if precision in ("fp32", "tf32") and ran["dtype"] and ran["tf32"] != (precision == "tf32"):
        raise StepbenchError(
            f"precision {precision} did not take effect: TF32 was "
            f"{'on' if ran['tf32'] else 'off'}; "
            "set allow_tf32 in torch.backends.cudnn and torch.backends.cuda.matmul"
        )
    kind, _, index = str(params.get("device")).partition(":")
    if kind in ("cpu", "cuda", "mps", "xpu") and ran["ops"]:
        wanted = (
            f"{kind}:{int(index) + devices.offset}"
            if index.isdecimal() and kind in ("cuda", "xpu")
            else None
        )
        if not ran["device"].startswith(kind) or wanted not in (None, *ran["devices"]):
            raise StepbenchError(
                f"device {params['device']} did not take effect: the step ran on {ran['device']}"
            )


def survey(step: Step, clock: Clock, kind: type[census.Census] = census.Census) -> Survey:
    """Count one more step, and make sure that the clock waited for every device it used."""
    ran: dict[str, Any]
    try:
        ran = census.take(step, kind)
    except Ended:
        raise
    except Exception as error:  # It may fit in memory only when compiled. Keep its times.
        unknown = dict.fromkeys(
            ("ops", "bytes", "allocations", "transfers", "flops", "dtype", "convolves")
        )
        why = f"counting a step failed, so its dtype is unchecked ({child.classify(error)[1]:.120})"
        ran = unknown | {"dtypes": [], "devices": [], "notes": [why]}
    waited_for = [device.name for device in clock.devices]
    if missed := set(ran["devices"]) - {"cpu", "meta", *waited_for}:
        raise StepbenchError(
            f"the step used {', '.join(sorted(missed))}, which the clock could not wait for; "
            "the device must be CUDA, ROCm, MPS or XPU, with torch's caching allocator on"
        )
    ran["notes"] += getattr(step, "notes", [])
    if assumed := getattr(step, "assumed", None):
        ran["assumed"] = "; ".join(f"{name}: {assumed[name]}" for name in sorted(assumed))
    # A replayed CUDA graph or a raw kernel dispatches nothing.
    ran["devices"] = ran["devices"] or waited_for or ["cpu"]
    device, in_force = ran["devices"][0], flags.stored()
    allowed = in_force["tf32_matmul"] or (in_force["tf32_conv"] and ran["convolves"])
    tf32 = bool(allowed) and "float32" in ran["dtypes"] and devices.has_tf32(torch.device(device))
    return cast(Survey, ran | {"device": device, "flags": in_force, "tf32": tf32})
