"""The peak memory of the process that runs a case."""

import resource
import sys
from contextlib import suppress
from pathlib import Path

import torch

from stepbench.timing import devices, host

STATUS = Path("/proc/self/status")


def _status() -> dict[str, int]:
    with suppress(OSError):
        rows = (line.split() for line in STATUS.read_text().splitlines() if line.endswith(" kB"))
        return {name.rstrip(":"): int(kib) * 1024 for name, kib, _ in rows}
    return {}


def _host_peak() -> int:
    status = _status()
    if "VmHWM" in status and "RssFile" in status:
        # Pages of library code are counted as resident too, and are not the workload's.
        return status["VmHWM"] - status["RssFile"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def _forget_host_peak() -> None:
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def _graph_pools(device: torch.device) -> int:
    """Return the bytes that CUDA graphs hold for their replays, which no statistic counts."""
    segments = torch.cuda.memory_snapshot() if device.type == "cuda" else []
    return sum(
        segment["total_size"] - segment["allocated_size"]
        for segment in segments
        if segment["device"] == device.index and any(segment["segment_pool_id"])
    )


class Peak:
    """Tracks peak memory. Create it before unpacking the workload; `reset` it after the warm-up."""

    def __init__(self) -> None:
        # Receiving a model made copies of it, which are gone and must not hide its weights.
        host.release_freed_memory()
        _forget_host_peak()
        self.host_before, self.host_room = _host_peak(), host.available_memory()

    def reset(self) -> None:
        """Reset the peaks, to leave out the memory that building and autotuning needed."""
        _forget_host_peak()
        for accelerator in devices.in_use():
            if accelerator.name != "mps":
                accelerator.backend.reset_peak_memory_stats(accelerator.device)

    def read(self) -> dict[str, tuple[int, str]]:
        """Return each device's peak in bytes, with a description of what those bytes count."""
        peaks: dict[str, tuple[int, str]] = {
            "cpu": (max(0, _host_peak() - self.host_before), "process growth")
        }
        for accelerator in devices.in_use():
            if accelerator.name == "mps":  # It keeps no peak, but it holds on to freed blocks.
                peaks["mps"] = torch.mps.driver_allocated_memory(), "held by the driver"
            else:
                peak = accelerator.backend.max_memory_allocated(accelerator.device)
                peaks[accelerator.name] = peak, "allocated tensors"
                if pooled := _graph_pools(accelerator.device):
                    peaks[accelerator.name] = peak + pooled, "allocated tensors and CUDA graphs"
        return peaks

    def footprint(self) -> tuple[dict[str, float], dict[str, float]]:
        """For each device, the bytes that this process needs, and the bytes free without it."""
        needs: dict[str, float] = {name: peak for name, (peak, _) in self.read().items()}
        room = {"cpu": self.host_room}
        for accelerator in devices.in_use():
            backend, name = accelerator.backend, accelerator.name
            if name == "mps":
                room[name] = backend.recommended_max_memory()
            else:
                needs[name] = backend.max_memory_reserved(accelerator.device)
                free = backend.mem_get_info(accelerator.device)[0]
                room[name] = free + backend.memory_reserved(accelerator.device)
        return needs, room
