"""Building the sides of a comparison in their workers, and calling them there."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from statistics import fmean
from typing import Any, Protocol

from stepbench import host
from stepbench.errors import MeasurementError, Skipping
from stepbench.jobs import disturbance, remote
from stepbench.processes.packing import FirstRun
from stepbench.processes.worker import Args, Result, Worker
from stepbench.schema import Round, Side, SideRound
from stepbench.timing import turns

BURST_S = 0.003
WARM_S = 0.02
SLOW_BUILD_S = 3.0  # Sides that take longer to build are built at the same time, if they fit.
SAMPLE_SHARE = 1 / 30  # of the budget, for timing the batches of a script's evaluation in a round

Sides = Mapping[str, Side]
Lease = Callable[..., AbstractContextManager[Worker]]  # gives a worker, as `sharing.lease` does
Call = Callable[..., Any]  # runs a job on one built side


class ResultCheck(Protocol):
    """Decides whether the candidates compute what the baseline does."""

    unchecked: list[str]
    tolerance: float | None
    follower: str  # names the function that wraps each side's step in its first pass

    def examine(
        self, payloads: Mapping[str, bytes], timeout: float, lease: Lease
    ) -> dict[str, Side]:
        """Return each side's counts and first step times, and each candidate's `check`."""

    def follow(self, name: str, call: Call, seconds: float) -> None:
        """Take a side further after its first pass. The baseline comes first."""

    def revise(self, sides: Sides) -> None:
        """Change those checks by what the sides did there."""


@contextmanager
def blaming(side: str) -> Iterator[None]:
    try:
        yield
    except MeasurementError as error:
        error.reason, error.side = f"{side}: {error.reason}", side
        raise


def fit_together(sides: Sequence[Side | FirstRun]) -> bool:
    """Estimate whether all sides fit in memory at once. WSL and macOS would swap, not fail."""
    for device in {device for side in sides for device in side["needs"]}:
        users = [side for side in sides if device in side["needs"]]
        needs = sum(side["needs"][device] for side in users)
        if len(users) > 1 and needs > 0.8 * min(side["room"][device] for side in users):
            return False
    return True


def build_together(sides: Sequence[Side | FirstRun]) -> bool:
    return sum(side["build_s"] > SLOW_BUILD_S for side in sides) > 1 and fit_together(sides)


class LiveSides:
    """The sides' workers. Where a method takes `steps`, those of a pass, they set its timeout."""

    def __init__(
        self,
        payloads: Mapping[str, bytes],
        sides: Sides,
        seconds: float,
        timeout: float,
        lease: Lease,
        check: ResultCheck | None,
    ) -> None:
        self.payloads, self.sides, self.seconds, self.timeout = payloads, sides, seconds, timeout
        self.lease, self.check = lease, check
        self.skipping = dict.fromkeys(sides, Skipping())
        self.building_s = 0.0  # in all rounds so far
        self.epoch_s = 0.0  # of the latest side that has shown its epoch
        self._disturbances: list[tuple[float, float]] = []  # each round's share, and its seconds
        self._workers: dict[str, Worker] = {}  # those of the round that is running

    def call(
        self, name: str, function: Callable[[*Args], Result], *args: *Args, steps: int = 0
    ) -> Result:
        """Call `function` on that side. The timeout grows with the `steps` that it will run."""
        limit = self.timeout + 4 * steps * self.sides[name]["step_s"]
        with blaming(name), self._workers[name].resumed():
            return self._workers[name].call(function, *args, timeout=limit)

    @contextmanager
    def built(self, names: Sequence[str], at_once: bool) -> Iterator[None]:
        """Build each of these sides in its own process, which is stopped while the side waits."""
        core, began = host.current_core(), time.monotonic()
        with ExitStack() as stack:
            for name in names:
                payload = self.payloads[name]
                worker = self._workers[name] = stack.enter_context(self.lease(payload))
                if at_once:
                    worker.resume()
                    worker.send(remote.round_runner.build, payload, core)
                else:
                    self.call(name, remote.round_runner.build, payload, core)
            for name in names if at_once else ():
                with blaming(name), self._workers[name].resumed():
                    self._workers[name].receive(self.timeout)
            self.building_s += time.monotonic() - began
            groups = [group for name in names for group in self._workers[name].groups]
            before = disturbance.counts(groups)
            yield
            after = disturbance.counts(groups)
            self._disturbances.append((disturbance.share(before, after), after.wall - before.wall))

    @property
    def disturbance(self) -> float:
        """The share of all rounds' time that went to other work."""
        shares, seconds = zip(*self._disturbances, strict=True)
        return round(fmean(shares, seconds), 3)

    def warm_up(self, names: Sequence[str], seconds: float, noting: bool = False) -> None:
        follower = self.check.follower if self.check else None
        for name in names:
            shortening = self.skipping[name], SAMPLE_SHARE * self.seconds
            self.call(name, remote.round_runner.warm_up, seconds, shortening, noting, follower)

    def observe(self, name: str, bursts: list[list[float]], period: int | None) -> SideRound:
        device = self.sides[name]["device"]
        return {"bursts": bursts, **self.call(name, remote.round_runner.observe, device, period)}

    def finish(self, name: str, steps: int) -> SideRound:
        found = self.call(name, remote.round_runner.finish, steps=steps)
        if "course" in found:
            self.epoch_s = (found["course"]["epoch_steps"] or 0) * self.sides[name]["step_s"]
        return found

    def short_round(self, names: Sequence[str], seconds: float, at_once: bool, steps: int) -> Round:
        def burst(name: str) -> list[float]:
            return self.call(name, remote.round_runner.burst, max(BURST_S, seconds / 200))

        with self.built(names, at_once):
            self.warm_up(names, WARM_S)
            bursts = turns.take(names, burst, 2, seconds)
            taken = {name: self.observe(name, bursts[name], None) for name in names}
            return {name: taken[name] | self.finish(name, steps) for name in names}

    def follow(self, name: str, steps: int) -> None:
        side, before = self.sides[name], self.call(name, remote.round_runner.followed)
        if self.check:
            self.check.follow(name, partial(self.call, name, steps=steps), self.seconds)
        if before and (after := self.call(name, remote.round_runner.followed)):
            side["script"], side["items"] = after[0], before[1]
