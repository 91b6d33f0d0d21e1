"""A host and an asynchronous device in simulated time, so that every duration is exact."""

import traceback
from dataclasses import dataclass

from stepbench.timing.clock import Clock


class Host:
    def __init__(self):
        self.time = 0.0

    def now(self):
        return self.time

    def work(self, seconds):
        self.time += seconds


@dataclass
class Event:
    reached_at: float


class Device:
    """`launch` returns at once; the kernel runs when those before it have finished."""

    LAUNCH = 1e-5

    def __init__(self, host, name="sim:0", has_events=True):
        self.host, self.name, self.has_events = host, name, has_events
        self.idle_at = 0.0
        self.waits = 0

    def launch(self, seconds):
        self.idle_at = max(self.idle_at, self.host.time) + seconds
        self.host.work(self.LAUNCH)

    def synchronize(self):
        self.waits += 1
        self.host.time = max(self.host.time, self.idle_at)

    def event(self, slot):
        assert self.has_events
        return Event(max(self.idle_at, self.host.time))

    def between(self, start, end):
        if end.reached_at > self.host.time:
            raise RuntimeError("device not ready")  # as CUDA does
        return end.reached_at - start.reached_at


def install(asynchronous=False, has_events=True):
    """Call it in a workload's build. The worker's clock then follows the simulated host."""
    frames = (frame.f_locals for frame, _ in traceback.walk_stack(None))
    found = (names.get("clock") or getattr(names.get("self"), "clock", None) for names in frames)
    clocks = [clock for clock in found if isinstance(clock, Clock)]
    # A twin is built on its case's clock, and so has the same host.
    hosts = (getattr(clock.now, "__self__", None) for clock in clocks)
    host = next((each for each in hosts if isinstance(each, Host)), None) or Host()
    device = Device(host, has_events=has_events)
    for clock in clocks:
        clock.now, clock.find_devices = host.now, lambda: [device] * asynchronous
    return host, device
