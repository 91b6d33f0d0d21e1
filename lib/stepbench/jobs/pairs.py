"""Timing a case in turns with its twin. Both run in the case's worker.

These are two calls, so that a twin that crashes the process does not take the case's times along.
"""

import math
from statistics import fmean
from typing import Any, NamedTuple

from stepbench.jobs import case
from stepbench.jobs.built import Built, check_took_effect, survey
from stepbench.schema import CaseFields
from stepbench.timing import flags, sampling, turns
from stepbench.timing.clock import is_uniform

MIN_TURNS = 8
BURST_S = 0.015


class _Side(NamedTuple):
    built: Built
    step_s: float
    period: int
    flags: dict[str, Any]

    def burst(self) -> float:
        """Return the mean free step of whole periods, under this side's flags."""
        flags.apply(self.flags)
        clock, step = self.built.clock, self.built.step
        count = self.period * math.ceil(BURST_S / max(self.step_s, 1e-5) / self.period)
        lead = min(1, clock.lead_in(self.step_s))
        return sampling.stored(fmean(sampling.free_times(clock, step, lead, count)))


_waiting: list[_Side] = []  # the case, between the two calls


def run_case(payload: bytes, seconds: float, limit: int | None = None) -> CaseFields:
    """Measure a case and keep its step. The flags are set back for the twin's build."""
    defaults = flags.read()
    fields, built = case.observe(payload, seconds, limit)
    period = 1 if fields["flops_vary"] is False else fields["period"]
    _waiting.append(_Side(built, fmean(fields["samples"]), period, flags.read()))
    flags.apply(defaults)
    return fields


def run_twin(payload: bytes, seconds: float) -> list[list[float]]:
    """Build the twin beside the case that has just run. Return both step times for each turn."""
    own = _waiting.pop()
    twin = Built(payload, own.built.clock, seed=0)
    clock, step = twin.clock, twin.step
    clock.warm(step)
    times, period = sampling.warm_up(clock, step, seconds / 8, seconds / 2), 1
    if not is_uniform(step):
        timed = sampling.collect(clock, step, seconds)
        times, period = timed["samples"], timed["period"]
    sides = {"own": own, "twin": _Side(twin, fmean(times), period, flags.read())}
    taken = turns.take(list(sides), lambda name: sides[name].burst(), MIN_TURNS, seconds, clock.now)
    flags.apply(sides["twin"].flags)
    check_took_effect(twin.params, survey(step, clock))
    return list(map(list, zip(*taken.values(), strict=True)))
