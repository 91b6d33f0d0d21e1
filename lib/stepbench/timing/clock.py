"""Timing one step, on the host or on asynchronous devices."""

import itertools
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from stepbench.errors import Skipping
from stepbench.schema import CourseFields
from stepbench.timing import lockstep, phases

Step = Callable[[], Any]
MAX_QUEUED_STEPS = 500  # between two synchronisations; this bounds the number of device events
SLOW_STEP_S = 0.05  # A step this long gains nothing from warm caches.
REWARM_S = 0.007


def is_uniform(step: Step) -> bool:
    """Whether the step promises that each of its calls does the same work."""
    return getattr(step, "uniform", False) is True


class Device(Protocol):
    """A device that works through a queue while the host runs ahead."""

    name: str
    has_events: bool

    def synchronize(self) -> None: ...

    def event(self, slot: int) -> Any:
        """Record an event behind the queued work. A slot's event may be reused in the next step."""

    def between(self, start: Any, end: Any) -> float:
        """Seconds from one finished event to another."""


class Loop(ABC):
    """A step that is a part of someone else's loop, which takes time to leave and to enter."""

    @abstractmethod
    def __call__(self) -> Any:
        """Run one step."""

    @abstractmethod
    def repeat(self, count: int, read: Callable[[], Any], ends: list[Any]) -> None:
        """Run `count` steps without leaving the loop, and add `read()` to `ends` after each."""

    @abstractmethod
    def samples(self) -> tuple[list[int], bool]:
        """Return the samples of the steps that counted them, and whether they stand for all."""

    @abstractmethod
    def follow(self, clock: "Clock", skipping: Skipping, sample_s: float) -> None:
        """Have the clock leave out the ends of epochs, and time evaluations for `sample_s` only."""

    @abstractmethod
    def course(self, step: Step, seconds: float) -> CourseFields | None:
        """Skip to the ends of epochs by calling `step`, and return what they take."""


class Sample(NamedTuple):
    seconds: float
    phases: dict[str, float]


class Clock:
    """Times steps with all devices synchronised at both ends. Phases are timed on the first.

    The ranks of a job start each run of steps together. Each gets the slowest rank's times, and
    keeps its own phases.
    """

    def __init__(
        self,
        find_devices: Callable[[], Sequence[Device]] = tuple,
        now: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.find_devices, self.now = find_devices, now
        self.devices = find_devices()
        self.result: Any = None  # what the latest step returned
        self.finished = 0  # how many steps have run to their end
        # A `Loop` may replace the samples of the latest steps, if they held more than a step.
        self.sift: Callable[[list[Sample]], list[Sample]] = list

    @property
    def stalls(self) -> bool:
        """Whether marking a phase has to drain the queue, which slows the step."""
        return bool(self.devices) and not self.devices[0].has_events

    def wait(self) -> None:
        for device in self.devices:
            device.synchronize()

    def entered(self) -> set[str]:
        """Return the phases that the unmarked steps have gone through."""
        return set().union(*lockstep.gather(phases.entered))

    def agreed_now(self) -> float:
        """Read the clock, to decide whether to take more steps."""
        return lockstep.agreed(self.now())

    def _line_up(self) -> None:
        self.result = None
        self.wait()
        lockstep.gather(None)

    def _settled(self, own: list[Sample]) -> list[Sample]:
        """Return the samples of the latest steps as they count."""
        if lockstep.size == 1:
            return self.sift(own)
        slowest = max(lockstep.gather(times := [each.seconds for each in own]), key=sum)
        waited = (sum(slowest) - sum(times)) / len(own)
        for _, spent in filter(lambda each: each.phases, own):
            spent[phases.OTHER] += waited
        sifted = self.sift([Sample(s, each.phases) for s, each in zip(slowest, own, strict=True)])
        times = lockstep.agreed([each.seconds for each in sifted])
        return [Sample(s, each.phases) for s, each in zip(times, sifted, strict=True)]

    def total(self, step: Step) -> float:
        """Seconds for one step, with nothing marked but its ends."""
        with phases.left_out():
            return self._settled([Sample(self._time(step), {})])[0].seconds

    def _time(self, step: Step) -> float:
        self._line_up()
        start = self.now()
        self.result = step()
        self.wait()
        seconds = self.now() - start
        self.finished += 1
        return seconds

    def totals(self, step: Step, count: int) -> list[float]:
        """Call `total` for `count` steps. On the host, only a clock is read between them."""
        if self.devices:
            return [self.total(step) for _ in range(count)]
        return [sample.seconds for sample in self.flow(step, count)]

    def warm(self, step: Step) -> float:
        """Time an early step, and notice any device that it starts to use."""

        def step_and_look() -> Any:
            result = step()
            self.devices = self.find_devices()
            return result

        return self._settled([Sample(self._time(step_and_look), {})])[0].seconds

    def sample(self, step: Step, max_stalls: float = math.inf) -> Sample:
        """Seconds for one step and for each of its phases.

        If marking them would drain a device's queue over `max_stalls` times, they are left out.
        """
        read, between = self._readings()
        if self.stalls:
            read = lambda: self._now_when_idle() if len(marks) < max_stalls else 0.0  # noqa: E731
        with phases.recording(read) as marks:
            seconds = self._time(step)
        if self.stalls and len(marks) > max_stalls:
            marks.clear()
        return self._settled([Sample(seconds, phases.split(marks, between, seconds))])[0]

    def flow(self, step: Step, count: int, marked: bool = False) -> list[Sample]:
        """Run `count` steps as a plain loop does, with the host free to run ahead of a device.

        A step's time runs from when the device finishes the previous step to when it finishes this
        one. The first step therefore includes the time to fill the queue.

        Only `marked` steps have phases. Their times include the marks, and so give only shares.
        """
        stretches = (
            min(MAX_QUEUED_STEPS, count - start) for start in range(0, count, MAX_QUEUED_STEPS)
        )
        taken = (self._settled(self._stretch(step, size, marked)) for size in stretches)
        return [sample for samples in taken for sample in samples]

    def lead_in(self, step_s: float) -> int:
        """Return how many steps refill the caches, and a device's queue, after other work."""
        if step_s >= SLOW_STEP_S:
            return len(self.devices)
        return math.ceil(REWARM_S / max(step_s, 1e-5))

    def _readings(self) -> tuple[Callable[[], Any], Callable[[Any, Any], float]]:
        """Return a function that notes a moment, and one for the seconds between two moments."""
        if self.stalls or not self.devices:
            return self.now, lambda start, end: end - start
        device, slots = self.devices[0], itertools.count()
        return lambda: device.event(next(slots)), device.between

    def _stretch(self, step: Step, count: int, marked: bool) -> list[Sample]:
        read, between = self._readings()
        self._line_up()
        cuts = [0]  # how many marks there were at each step's end
        with phases.recording(read) if marked else phases.left_out() as marks:
            start = self.now()
            ends = [read()]
            try:
                if isinstance(step, Loop) and not marked:
                    step.repeat(count, read, ends)
                for _ in range(count + 1 - len(ends)):
                    self.result = None
                    self.result = step()
                    ends.append(read())
                    if marked:
                        cuts.append(len(marks))
            finally:
                self.finished += len(ends) - 1
            self.wait()
            wall = self.now() - start
        if self.stalls:  # Only the whole is known.
            return [Sample(wall / count, {})] * count
        # Another device or stream may end later than the one that is followed.
        rest = max(0.0, wall - between(ends[0], ends[-1])) / count if self.devices else 0.0
        times = [between(began, ended) + rest for began, ended in itertools.pairwise(ends)]
        if not marked:
            return [Sample(seconds, {}) for seconds in times]
        return [
            Sample(seconds, phases.split(marks[first:last], between, seconds))
            for seconds, (first, last) in zip(times, itertools.pairwise(cuts), strict=True)
        ]

    def unsynchronised(self, step: Step) -> Sample:
        """Time a step without waiting for the device, to show how wrong such a timer is."""
        self.wait()
        return Clock(now=self.now).sample(step)

    def _now_when_idle(self) -> float:
        self.wait()
        return self.now()
