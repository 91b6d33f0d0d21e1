"""A stand-in for one GPU, which computes on the CPU. Its times mean nothing.

It keeps what torch and NVML document: a process opens the card on first use and cannot fork
afterwards; an event has no time until it is waited for; memory is counted, cached and runs out;
cuDNN searches once for each shape in a process. Every torchvision model is a tiny one.
"""

import json
import os
import sys
import time
import weakref
from contextlib import suppress
from functools import wraps
from pathlib import Path
from types import SimpleNamespace

import capture
import torch
import torchvision
from torch.overrides import TorchFunctionMode

from stepbench.processes import child
from stepbench.timing import devices

CARDS = {
    "H100": ("NVIDIA H100 80GB HBM3", (9, 0), None),
    "T4": ("Tesla T4", (7, 5), None),
    "V100": ("Tesla V100-SXM2-16GB", (7, 0), None),
    "ROCm": ("AMD Instinct MI300X", (9, 4), "7.14.0"),
}
BYTES = 2**26
state = SimpleNamespace(opened=False, allocated=0, peak=0, reserved=0, waits=0, model=None)
held, searched = set(), set()


def log(*words):
    if path := os.environ.get("STAND_IN_LOG"):
        with open(path, "a") as file:
            file.write(json.dumps(words) + "\n")


def open_card(*_):
    if not state.opened:
        state.opened = True
        log("opened", os.getpid())


def _free(address, size):
    state.allocated -= size
    held.discard(address)


def _allocate(tensor):
    open_card()
    storage = tensor.untyped_storage()
    if (address := storage.data_ptr()) in held:
        return
    if state.allocated + storage.nbytes() > BYTES:
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate more than is free.")
    held.add(address)
    state.allocated += storage.nbytes()
    state.peak = max(state.peak, state.allocated)
    state.reserved = max(state.reserved, state.allocated)
    weakref.finalize(storage, _free, address, storage.nbytes())


def _is_card(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


def _convolve(images):
    if not (state.allocated and torch.backends.cudnn.benchmark):
        return
    autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
    kind = f"{autocast or images.dtype} {torch.backends.cudnn.conv.fp32_precision == 'tf32'}"
    if images.shape[1] == 3 and (key := (state.model, kind, *images.shape)) not in searched:
        searched.add(key)
        log("search", os.getpid(), *key)


class OnTheCpu(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.conv2d:
            _convolve(args[0])
        moves = func is torch.Tensor.to and any(map(_is_card, args))
        if not (moves or _is_card(kwargs.get("device"))) or func is torch._C._nn._parse_to:
            return func(*args, **kwargs)
        args = ["cpu" if _is_card(each) else each for each in args]
        result = func(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
        _allocate(result)
        return result


class Event:
    def __init__(self, enable_timing=False):
        self.timed, self.at = enable_timing, None

    def record(self, stream=None):
        self.at, self.waits = time.perf_counter(), state.waits

    def elapsed_time(self, end):
        if not (self.timed and end.timed) or None in (self.at, end.at):
            raise RuntimeError("Both events must be recorded with timing enabled")
        if state.waits in (self.waits, end.waits):
            raise RuntimeError("CUDA error: device not ready")
        return 1000 * (end.at - self.at)


def _synchronize(device=None):
    open_card()
    state.waits += 1


def _nvml():
    def unsupported(_):
        raise OSError("Not Supported")

    return SimpleNamespace(
        NVMLError=OSError,
        NVML_CLOCK_SM=1,
        NVML_TEMPERATURE_GPU=0,
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByUUID=lambda uuid: {"GPU-0000": 0}[uuid],
        nvmlDeviceGetClockInfo=lambda *_: 1500,
        nvmlDeviceGetMaxClockInfo=lambda *_: 1900,
        nvmlDeviceGetTemperature=lambda *_: 60,
        nvmlDeviceGetCurrentClocksEventReasons=unsupported,
        nvmlDeviceGetCurrentClocksThrottleReasons=lambda _: 0x4,
        nvmlDeviceGetTotalEnergyConsumption=lambda _: int(time.monotonic() * 200_000),  # mJ
        nvmlDeviceGetComputeRunningProcesses=lambda _: [os.getpid()],
    )


class Profile(torch.profiler.profile):
    """Each operator on the host launches a kernel, which takes the second half of its time."""

    def __init__(self, activities, **options):
        self.traces_card = torch.profiler.ProfilerActivity.CUDA in activities
        super().__init__(activities=[torch.profiler.ProfilerActivity.CPU], **options)

    def export_chrome_trace(self, path):
        super().export_chrome_trace(path)
        if not self.traces_card:
            return
        trace = json.loads(Path(path).read_text())
        operators = [e for e in trace["traceEvents"] if e.get("name", "").startswith("aten::")]
        for number, event in enumerate(sorted(operators, key=lambda e: e["ts"])):
            half, args = event["dur"] / 2, {"correlation": number}
            call = {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "dur": half, "args": args}
            kernel = {"cat": "kernel", "pid": 0, "tid": 7, "ts": event["ts"] + half}
            trace["traceEvents"] += [event | call, event | kernel | {"dur": half, "args": args}]
        Path(path).write_text(json.dumps(trace))


def _tiny(name, **_):
    state.model = name
    pool = torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()
    return torch.nn.Sequential(torch.nn.Conv2d(3, 2, 4, 4), *pool, torch.nn.Linear(2, 1000))


def _for_the_cpu(kind):
    """Make a class that takes a device's type first treat the card as the CPU."""
    original = kind.__init__

    @wraps(original)
    def init(self, device="cuda", *args, **options):
        device = options.pop("device_type", device)
        original(self, "cpu" if device == "cuda" else device, *args, **options)

    kind.__init__ = init


def install(card):
    name, capability, hip = CARDS[card]
    torch.version.hip, torch.version.cuda = hip, None if hip else "13.0"
    properties = SimpleNamespace(name=name, total_memory=BYTES, uuid="0000")
    vars(torch.cuda).update(
        is_available=lambda: True,
        is_initialized=lambda: state.opened,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=open_card,
        get_device_properties=lambda _: open_card() or properties,
        get_device_capability=lambda _=None: capability,
        manual_seed_all=lambda _: None,
        synchronize=_synchronize,
        current_stream=lambda _: None,
        Event=Event,
        memory_allocated=lambda _: state.allocated,
        max_memory_allocated=lambda _: state.peak,
        memory_reserved=lambda _: state.reserved,
        max_memory_reserved=lambda _: state.reserved,
        reset_peak_memory_stats=lambda _: vars(state).update(peak=state.allocated),
        empty_cache=lambda: vars(state).update(reserved=state.allocated),
        mem_get_info=lambda _: (BYTES - state.reserved, BYTES),
        memory_snapshot=list,
        **capture.NAMES,
    )
    torch.accelerator.current_stream = lambda *_: SimpleNamespace(is_capturing=lambda: False)
    torch._C._cuda_clearCublasWorkspaces = lambda: None
    torch.backends.cudnn.m.version = lambda: 91000
    torch.profiler.profile, torchvision.models.get_model = Profile, _tiny
    torch.compile = lambda function, **_: function  # Its kernels would need the real card.
    for kind in (torch.autocast, torch.amp.GradScaler):
        _for_the_cpu(kind)
    sys.modules["pynvml"] = _nvml()
    # A tensor still says that it is on the CPU, so the census is told where the job's tensors are.
    name_of = devices.name_of
    devices.name_of = lambda place: "cuda:0" if state.allocated else name_of(place)

    serve = child.main

    def main(descriptor):
        assert not state.opened, "Cannot re-initialize CUDA in forked subprocess"
        log("process", os.getpid())
        with OnTheCpu(), suppress(SystemExit):
            serve(descriptor)

    child.main = main
