"""Questions about the hardware. They initialise the accelerators, so they run in a worker."""

import platform
import time
from contextlib import suppress
from functools import partial
from importlib.metadata import PackageNotFoundError, distributions, version
from typing import Any

import torch

from stepbench import host, names, text
from stepbench.errors import StepbenchError
from stepbench.jobs import disturbance
from stepbench.timing import devices, flags, sensors
from stepbench.timing.clock import Clock

STREAMED_BYTES = 2**30  # more than the last cache of any GPU, and of nearly any CPU


def _devices() -> dict[str, dict[str, Any]]:
    """Every device, the best first."""
    found: dict[str, dict[str, Any]] = {}
    for kind, backend in (("cuda", torch.cuda), ("xpu", torch.xpu)):
        for index in range(backend.device_count() if backend.is_available() else 0):
            card = backend.get_device_properties(index)
            found[f"{kind}:{index}"] = {"name": card.name, "memory": card.total_memory}
    if torch.backends.mps.is_available():
        found["mps"] = {
            "name": f"{host.cpu_name()} GPU",
            "memory": torch.mps.recommended_max_memory(),
        }
    return found | {"cpu": {"name": host.cpu_name(), "memory": None}}


def _cudnn() -> str:
    try:
        return str(torch.backends.cudnn.version())
    except RuntimeError as error:  # Another cuDNN is on the path, or it has dropped this card.
        return f"unusable ({text.anonymous(' '.join(str(error).split()))[:160]})"


def describe() -> dict[str, Any]:
    found = _devices()
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for name in ("torchvision", "numpy", "scipy", "numba", *["triton"] * ("cuda:0" in found)):
        with suppress(PackageNotFoundError):  # Only the fused AEV needs the last two.
            versions[name] = version(name)
    if "cuda:0" in found and torch.version.hip:
        versions |= {"rocm": torch.version.hip, "miopen": _cudnn()}
    elif "cuda:0" in found:
        versions |= {"cuda": str(torch.version.cuda), "cudnn": _cudnn()}
        query = host.output_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
        if query:
            versions["driver"] = query.splitlines()[0]
    return host.describe() | {
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "devices": found,
        "unsupported": {
            name: [p for p in names.PRECISIONS if devices.why_unsupported(p, torch.device(name))]
            for name in found
        },
        "versions": versions,
        "flags": flags.stored(),
    }


def packages() -> dict[str, str]:
    """The version of each package that would be imported here."""
    found = {
        str(each.name).lower().replace("_", "-"): each.version for each in [*distributions()][::-1]
    }
    return found | {"python": platform.python_version(), "torch": str(torch.__version__)}


def _matmul_rate(device: str, dtype: str) -> float:
    """The best FLOP/s that square matrix products reach, over growing sizes and two layouts."""
    best, size, transposed = 0.0, 256, [False, True]
    while True:
        a, b, out = torch.randn(3, size, size, device=device).to(getattr(torch, dtype)).unbind()
        clock = Clock(devices.in_use)
        products = {t: partial(torch.mm, a, b.T if t else b, out=out) for t in transposed}
        times = {t: min(clock.total(each), clock.total(each)) for t, each in products.items()}
        product = products[min(times, key=times.__getitem__)]
        # An emulated layout would take seconds at the next size.
        transposed = [t for t in times if times[t] < max(0.01, 4 * min(times.values()))]
        fastest = clock.total(product)
        last = fastest > 0.01 or size >= 8192
        until = time.perf_counter() + 0.5 * last
        while time.perf_counter() < until:
            fastest = min(fastest, clock.total(product))
        best = max(best, 2 * size**3 / fastest)
        if last:
            return best
        size *= 2


def _bandwidth(device: str) -> float:
    """The best bytes a second of a copy, a sum and a matrix-vector product, past the caches."""
    memory = _devices()[devices.name_of(torch.device(device))]["memory"] or host.available_memory()
    rows = int(min(STREAMED_BYTES, memory / 8)) // (4 * 4096) // 2 * 2
    matrix, vector = torch.ones(rows, 4096, device=device), torch.ones(4096, device=device)
    source, target = matrix.chunk(2)
    clock = Clock(devices.in_use)
    passes = lambda: target.copy_(source), matrix.sum, lambda: matrix @ vector
    return 4 * matrix.numel() / min(clock.total(each) for each in passes for _ in range(4))


def checked_rate(device: str, dtype: str | None, in_force: dict[str, Any]) -> tuple[float, float]:
    """Return the rate of products, or of memory for no dtype, and the share of time lost."""
    flags.set_tf32(in_force.get("tf32_matmul", False))
    flags.apply(in_force)
    before = disturbance.counts()
    rate = _matmul_rate(device, dtype) if dtype else _bandwidth(device)
    lost = disturbance.share(before, disturbance.counts())
    cards = sensors.cards(sensors.uuids(Clock(devices.in_use)))
    return rate, max([lost, *(card.others_busy() or 0 for card in cards.values())])


def first_kernel(device: str) -> str | None:
    """Multiply two small matrices on a GPU, or raise. Returns why Triton cannot run there."""
    ones = torch.ones(8, 8, device=device)
    if (total := (ones @ ones).sum().item()) != 512:
        raise StepbenchError(f"a small matrix product gave {total}, and not 512")
    return devices.why_no_triton(ones.device) if ones.is_cuda else None


def cuda_trouble() -> dict[str, Any]:
    """What torch was built for, and what it says when it is made to start CUDA or ROCm."""
    error = "no error"
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as failure:
        error = " ".join(text.anonymous(str(failure)).split())[:300]
    return {"cuda": torch.version.cuda, "hip": torch.version.hip, "error": error}
