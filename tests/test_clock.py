"""The timer against known durations, on the host and on a simulated asynchronous device."""

import threading
from types import SimpleNamespace

import pytest
import torch
from pytest import approx

from simulated import Device, Event, Host
from stepbench import phase
from stepbench.timing import devices, phases, sampling
from stepbench.timing.clock import Clock


def test_nested_and_repeated_phases_are_exclusive_and_add_up():
    host = Host()

    def step():
        host.work(1)
        with phase("outer"):
            host.work(2)
            with phase("inner"):
                host.work(4)
            host.work(8)
        with phase("inner"):
            host.work(16)
        with phase("other"):
            host.work(32)

    sample = Clock(now=host.now).sample(step)
    assert sample.seconds == 63
    assert sample.phases == {"outer": 10, "inner": 20, "other": 33}


def test_a_phase_left_by_an_exception_is_closed():
    host = Host()

    def step():
        try:
            with phase("fails"):
                host.work(1)
                raise KeyError
        except KeyError:
            host.work(2)

    assert Clock(now=host.now).sample(step).phases == {"fails": 1, "other": 2}


def test_phases_do_nothing_outside_a_measurement_or_on_another_thread():
    def marked():
        with phase("elsewhere"):
            pass

    with phases.recording(lambda: 0) as marks:
        thread = threading.Thread(target=marked)
        thread.start()
        thread.join()
    marked()
    assert marks == []


def gpu_step(device):
    def step():
        with phase("forward"):
            device.launch(0.010)
        with phase("backward"):
            device.launch(0.020)

    return step


def assert_times_the_device(clock_type):
    host = Host()
    device = Device(host)
    device.launch(5)  # Work that was queued earlier is not the step's.
    seconds = clock_type(lambda: [device], host.now).total(gpu_step(device))
    assert seconds == approx(0.030)


def test_the_clock_waits_for_the_device():
    assert_times_the_device(Clock)


@pytest.mark.parametrize("forgotten", [{1}, {2}, {1, 2}], ids=["before", "after", "both"])
def test_a_clock_that_forgets_to_wait_fails(forgotten):
    class Forgetful(Clock):
        waits = 0

        def wait(self):
            self.waits += 1
            if self.waits not in forgotten:
                super().wait()

    with pytest.raises(AssertionError):
        assert_times_the_device(Forgetful)


def test_phases_are_the_devices_and_do_not_stall_it():
    host = Host()
    device = Device(host)
    sample = Clock(lambda: [device], host.now).sample(gpu_step(device))
    assert sample.phases == approx({"forward": 0.010, "backward": 0.020, "other": 0})
    assert device.waits == 2


def test_the_slowest_of_several_devices_ends_the_step():
    host = Host()
    first, second = Device(host), Device(host, "sim:1")
    clock = Clock(lambda: [first, second], host.now)
    assert clock.total(lambda: (second.launch(0.5), first.launch(0.1))) == approx(0.5)


def test_a_device_that_the_first_step_starts_using_is_waited_for():
    host, found = Host(), []
    device = Device(host)
    clock = Clock(lambda: list(found), host.now)
    assert clock.warm(lambda: (found.append(device), device.launch(0.25))) == approx(0.25)


def test_without_events_the_stalls_stay_out_of_the_samples():
    host = Host()
    device = Device(host, has_events=False)

    def step():  # The host's 10 ms overlap the device's 30.
        with phase("device"):
            device.launch(0.030)
        with phase("host"):
            host.work(0.010)

    fields = sampling.collect(Clock(lambda: [device], host.now), step, 1)
    assert set(fields["samples"]) == {0.030}
    assert fields["phases"] == approx({"device": 0.0225, "host": 0.0075, "other": 0})
    assert fields["phase_clock"] == "synchronised"


def test_cuda_is_driven_as_its_documentation_says(monkeypatch):
    """Milliseconds, start.elapsed_time(end), and the device's own stream, not the current one's."""
    host = Host()
    card = Device(host)

    class CudaEvent:
        def __init__(self, enable_timing=False):
            assert enable_timing

        def record(self, stream):
            self.event: Event = stream.event(0)

        def elapsed_time(self, end):
            return 1000 * card.between(self.event, end.event)

    cards = {torch.device("cuda:1"): card}
    cuda = SimpleNamespace(
        Event=CudaEvent,
        is_initialized=lambda: True,
        get_allocator_backend=lambda: "native",
        device_count=lambda: 2,
        max_memory_reserved=lambda index: 2**20 * index,
        current_stream=cards.__getitem__,
        synchronize=lambda device: cards[device].synchronize(),
    )
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(devices, "accelerator", devices.Accelerator)
    clock = Clock(devices.in_use, host.now)
    for _ in range(2):  # The second step reuses the events.
        sample = clock.sample(gpu_step(card))
        assert sample.seconds == approx(0.030)
        assert sample.phases == approx({"forward": 0.010, "backward": 0.020, "other": 0})


def test_the_unsynchronised_timer_sees_only_the_launches():
    host = Host()
    device = Device(host)
    sample = Clock(lambda: [device], host.now).unsynchronised(gpu_step(device))
    assert sample.seconds == approx(2 * Device.LAUNCH)
    assert sample.phases["backward"] == approx(Device.LAUNCH)
