"""What a step computes over its first few runs. This runs in a worker; `agreement` judges it."""

import dataclasses
import math
import time
from contextlib import ExitStack
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import keystr, tree_flatten_with_path

from stepbench.checking import among_ranks, batches, clipping, masks
from stepbench.checking.recording import NORMS, Recorder, densified, dtype_of, sample
from stepbench.checking.traces import Plan, Returned, Trace
from stepbench.jobs import gathering
from stepbench.jobs.built import build_step, check_took_effect, survey
from stepbench.processes import child, module_values
from stepbench.processes.packing import unpack
from stepbench.schema import Side, Survey
from stepbench.timing import devices, lockstep, memory
from stepbench.timing.clock import Clock, Step

MIN_STEPS = 3
CHEAP_STEPS, CHEAP_S = 12, 0.2  # Training is followed further while that takes no longer.
MAX_STEPS, MAX_S = 200, 5.0  # for a step that accumulates gradients and updates now and then
RETURNED_ELEMENTS = 2**20


def returned(result: Any, prefix: str = "") -> dict[str, Returned]:
    """Return the comparable values in a step's result, keyed by their path in it."""
    found: dict[str, Returned] = {}
    for path, leaf in tree_flatten_with_path(result)[0]:
        place = prefix + keystr(path)
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            found |= returned(
                {f.name: getattr(leaf, f.name) for f in dataclasses.fields(leaf)}, place
            )
        elif isinstance(leaf, torch.Tensor) and not leaf.is_meta:
            shape = tuple(n for n in leaf.shape if n != 1)
            values = sample(leaf, RETURNED_ELEMENTS)
            if densified(leaf).isnan().any():  # The sample may have missed it.
                values[0] = math.nan
            found[place] = Returned(shape, dtype_of(leaf), values)
        elif isinstance(leaf, Number | str | bytes | np.ndarray | np.generic):
            array = np.array(leaf)
            if array.dtype.kind in "fc":
                found |= returned(torch.from_numpy(array), place)
            elif array.dtype.kind != "O":
                found[place] = Returned(array.squeeze().shape, str(array.dtype), array.ravel())
    return found


def _precisions(ran: Survey) -> list[str]:
    """Return the dtypes that the step used, including those that flags substitute for float32."""
    as_bf16 = ran["device"] == "cpu" and ran["flags"]["mkldnn_matmul"] == "bf16"
    used = list(ran["dtypes"])
    if ran["tf32"]:
        used.append("tf32")
    if as_bf16:
        used.append("bfloat16")
    return used


class _Steps:
    """Runs a built step under a recorder, and chooses the number of steps if the plan has none."""

    def __init__(self, step: Step, plan: Plan, clock: Clock) -> None:
        self.step, self.plan, self.clock = step, plan, clock
        clock.warm(lambda: None)  # It now knows the devices that the build took.
        kind = among_ranks.RankRecorder if lockstep.size > 1 else Recorder
        self.recorder, self.offsets = kind(plan, clock.wait), among_ranks.seed_offsets()
        self.results: list[dict[str, Returned]] = []
        self.times: list[float] = []  # of the step alone
        self.costs: list[float] = []  # with the recording
        self.updates = 0
        self.before: list[tuple[torch.Tensor, torch.Tensor]] = []

    def take(self) -> None:
        if not self.plan.untouched:  # One side's build may have drawn more random numbers.
            child.seed(len(self.times) + 1, self.offsets)
        began = time.perf_counter()
        with self.recorder.step():
            seconds = self.clock.warm(self.step)
        self.times.append(max(seconds - self.recorder.spent, 1e-9))
        self.results.append({} if self.plan.brief else returned(self.clock.result))
        self.updates += self.recorder.updated
        self.costs.append(time.perf_counter() - began)

    def wants_more(self) -> bool:
        """Whether another step with ordinary gradients is due."""
        taken, spent = len(self.times), sum(self.costs[1:])
        if self.plan.steps:
            return taken < (self.plan.large_from or self.plan.steps + 1) - 1
        if taken < MIN_STEPS:
            return True
        affordable = spent < (MAX_S if self.recorder.coarse else CHEAP_S)
        if self.recorder.fed and taken < CHEAP_STEPS - 1 and affordable:
            return True
        if self.updates >= 2 or not (self.updates or self.recorder.accumulating):
            return False
        # With no update and no optimizer, it is likely a plain forward and backward pass.
        expected = self.updates or self.recorder.found.optimizers or taken < 16
        return taken < MAX_STEPS and spent < (MAX_S if expected else CHEAP_S)

    def end_on_large_gradients(self) -> Plan:
        """Run one update on large gradients, to trigger clipping. Return the plan as it ran."""
        taken, driven = len(self.times), self.recorder.fed
        if self.plan.steps is None and not (driven and self.updates and lockstep.size == 1):
            return self.plan._replace(steps=taken)
        if self.plan.steps == taken:
            return self.plan
        self.before = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in driven]
        self.recorder.large, updates = True, self.updates
        while len(self.times) < (self.plan.steps or 2 * taken):
            self.take()
            if self.plan.steps is None and self.updates > updates:
                break
        return self.plan._replace(steps=len(self.times), large_from=taken + 1)

    def undo_large_gradients(self) -> None:
        """Restore the weights from before the large gradients, so that the next step is finite."""
        for tensor, values in self.before:
            tensor.data.copy_(values)


class _Build:
    """A side, built from a fixed seed. Its random numbers are made alike until `patches` close."""

    def __init__(self, payload: bytes, plan: Plan) -> None:
        self.peak, self.clock = memory.Peak(), Clock(devices.in_use)
        self.drawn: list[tuple[float, int]] = []
        with ExitStack() as patches:
            self.clips = patches.enter_context(clipping.noted())
            if not plan.untouched:
                self.drawn = patches.enter_context(masks.alike(plan.masks))
                patches.enter_context(batches.alike())
            began = time.perf_counter()
            build, self.params = unpack(payload)
            child.seed(lockstep.rank)
            self.step = build_step(build, self.params)
            self.seconds, self.patches = time.perf_counter() - began, patches.pop_all()


_started: list[_Build] = []


def start(payload: bytes) -> None:
    """Build the side for its first trace ahead of `run`."""
    _started.append(_Build(payload, Plan()))


def run(payload: bytes, plan: Plan, counted: bool = True) -> tuple[Trace, Side | None] | None:
    """Build the side and trace it. If `counted`, also return counts and times.

    The result is None if the step failed on test gradients or enlarged ones, which may be why.
    So it is if a script failed without the network, which it loses before its weights are touched.
    """
    built = _started.pop() if _started else _Build(payload, plan)
    step, clock, drawn = built.step, built.clock, built.drawn
    with built.patches:
        cut_off = not plan.untouched and hasattr(step, "go_offline") and step.go_offline()
        steps = _Steps(step, plan, clock)
        recorder = steps.recorder
        try:
            drawn.clear()
            steps.take()
            dropouts = tuple(drawn)
            while lockstep.agreed(steps.wants_more()):
                steps.take()
            needs, room = built.peak.footprint()
            plan = steps.end_on_large_gradients()
        except Exception:
            if recorder.fed or recorder.large or cut_off:
                return None
            raise
    recorder.stop()
    trace = Trace(
        steps.results,
        recorder.parameters(),
        list(recorder.buffers.values()),
        precisions=[],
        plan=plan,
        accumulating=recorder.accumulating and bool(recorder.found.optimizers),
        dropouts=dropouts,
        normalises=any(isinstance(module, NORMS) for _, module in recorder.found.modules),
        clips=tuple(sorted(built.clips)),
        step_s=min(steps.costs),
    )
    if not counted:
        return among_ranks.joined(trace), None
    steps.undo_large_gradients()
    ran = survey(step, clock)
    recorder.forecast()
    check_took_effect(built.params, ran)
    facts: Side = {
        **ran,  # type: ignore[typeddict-item]  # After **, mypy asks for the optional keys too.
        "build_s": built.seconds,
        "first_step_s": steps.times[0],
        "step_s": min(steps.times),
        "inherited": child.inherited | dict.fromkeys(module_values.patched, "patched"),
        "needs": needs,
        "room": room,
    }
    if lockstep.size > 1:
        facts["ranks"] = lockstep.size
    trace = trace._replace(precisions=_precisions(ran))
    return among_ranks.joined(trace), gathering.combined(facts)
