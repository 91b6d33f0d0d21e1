"""Running the check: each side is traced in a fresh process and judged against the baseline.

One trace of each side settles most comparisons. Otherwise both are traced again with another plan.
"""

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

import numpy as np

from stepbench.checking import agreement, gaps, schedules, settings
from stepbench.checking.agreement import Verdict
from stepbench.checking.gaps import GRADIENTS, UPDATES
from stepbench.checking.traces import Plan, Trace, epsilon
from stepbench.jobs import remote
from stepbench.processes.packing import ranks_of
from stepbench.processes.worker import Args, Result
from stepbench.schema import Check, Side

if TYPE_CHECKING:
    from stepbench.checking import tracing
else:
    tracing = remote.Module("stepbench.checking.tracing")

FOLLOW_S, MAX_FOLLOW_S = 0.5, 8.0  # for following a schedule; and for reaching a known change
MAX_FOLLOW_STEPS = 2500
EPOCH_STEPS = 120  # how long to wait for a scheduler that has not been stepped yet
NEEDS_NETWORK = Verdict(
    None, "unchecked: the script's steps need the network, and the check's weights must not leave"
)


class Call(Protocol):
    """Calls a function from `remote` in a fresh process. A failure is blamed on `side`."""

    def __call__(
        self, side: str, function: Callable[[*Args], Result], /, *args: *Args
    ) -> Result: ...


class _Side:
    """One side's counts and times (`facts`), and a cache of its trace under each plan."""

    def __init__(self, call: Call, name: str, payload: bytes, plan: Plan) -> None:
        def run(plan: Plan, counted: bool) -> tuple[Trace, Side | None] | None:
            return call(name, tracing.run, payload, plan, counted)

        self._run, self.is_script = run, getattr(payload, "first_run", None) is not None
        self.ranks, asked = ranks_of(payload), run(plan, True)
        found = asked or run(plan._replace(driven=False), True)
        found = found or run(Plan(driven=False, untouched=True), True)
        assert found and found[1]  # An untouched step never gives None, and this trace is counted.
        self.first: Trace = found[0]
        self.facts: Side = found[1]
        self._traces = {plan: self.first if asked else None, self.first.plan: self.first}

    def trace(self, plan: Plan) -> Trace | None:
        """Return the trace under `plan`, or None if the step fails on test gradients."""
        if plan not in self._traces:
            found = self._run(plan, False)
            self._traces[plan] = found and found[0]._replace(precisions=self.first.precisions)
        return self._traces[plan]


def _judge(ours: _Side, theirs: _Side, plan: Plan, tolerance: float | None) -> Verdict | None:
    """Judge the sides under `plan`. Return None if test gradients do not work on both."""
    a, b = ours.trace(plan), theirs.trace(plan)
    if a is None or b is None:
        return None
    if a.driven or b.driven:
        pairs, *single = agreement.twins(a, b)
        # A parameter that moves on one side only is a plain difference.
        unlike = any(x.fed != y.fed for x, y in pairs if (x.moved and y.moved) or (x.fed and y.fed))
        if unlike or any(single) or agreement.non_finite(a) or agreement.non_finite(b):
            return None

    def disturbed(side: int, jitter: float) -> Trace | None:
        return (ours, theirs)[side].trace(plan._replace(jitter=jitter))

    return agreement.judge(a, b, disturbed, tolerance)


def _noting(verdict: Verdict | None, how: str) -> Verdict | None:
    return verdict and verdict._replace(words=f"{verdict.words}; compared {how}")


def _on_real_gradients(ours: _Side, theirs: _Side, plan: Plan, tolerance: float | None) -> Verdict:
    plan = _real_plan(ours)._replace(masks=plan.masks)
    verdict = _judge(ours, theirs, plan, tolerance) or NEEDS_NETWORK
    return _with_clipping(ours, theirs, plan, tolerance, verdict) if verdict.same else verdict


def _updating_steps(side: _Side) -> list[int]:
    moved = np.any([p.updates.any(1) for p in side.first.parameters], axis=0)
    return [int(index) + 1 for index in np.flatnonzero(moved)]


def _real_plan(side: _Side) -> Plan:
    """Plan a trace on real gradients. It ends at the third update, as rounding errors grow."""
    updates = _updating_steps(side)
    return Plan(steps=updates[2] if len(updates) > 2 else side.first.plan.steps, driven=False)


def _can_be_enlarged(trace: Trace) -> bool:
    """Whether hooks reach all of its gradients, and no line search holds them against the loss."""
    moved = [parameter for parameter in trace.parameters if parameter.moved]
    kinds = {each[settings.CLASS] for p in moved for each in p.settings if each}
    return bool(moved) and all(parameter.fed for parameter in moved) and "LBFGS" not in kinds


def _with_clipping(
    ours: _Side, theirs: _Side, plan: Plan, tolerance: float | None, rest: Verdict
) -> Verdict:
    """Add clipping to a verdict on real gradients, which may be too small to trigger it.

    The sides run again with the gradients of their second update enlarged. Where that cannot be
    done, they must give torch's functions the same limits.
    """
    if _can_be_enlarged(ours.first) and _can_be_enlarged(theirs.first):
        period = _updating_steps(ours)[0]
        large = plan._replace(steps=2 * period, large_from=period + 1, driven=False)
        traces = ours.trace(large), theirs.trace(large)
        if all(trace and not agreement.non_finite(trace) for trace in traces):
            found = _noting(_judge(ours, theirs, large, tolerance), "on enlarged gradients")
            if found and found.same is not None:
                return rest if found.same else found
    if ours.first.clips == theirs.first.clips:
        return rest
    limits = settings.contrast(*(", ".join(s.first.clips) or "not seen" for s in (ours, theirs)))
    return Verdict(None, f"unchecked: gradient clipping, which is {limits}; {rest.words}")


def _masks_are_split_otherwise(ours: Trace, theirs: Trace) -> bool:
    """Whether dropout covers the same number of elements in masks of other sizes.

    That happens when one side splits its batch into micro-batches.
    """
    totals = [Counter[float](), Counter[float]()]
    for total, trace in zip(totals, (ours, theirs), strict=True):
        for rate, size in trace.dropouts:
            total[rate] += size
    return ours.dropouts != theirs.dropouts and totals[0] == totals[1]


def _rounded_away(ours: _Side, theirs: _Side) -> bool:
    """Whether one side stores its parameters in 16 bits, and real updates get lost in them."""
    pairs = agreement.twins(ours.first, theirs.first).pairs
    if not any(
        a.moved and a.dtype != b.dtype and epsilon(a.dtype, b.dtype) > 1e-4 for a, b in pairs
    ):
        return False
    a, b = (side.trace(_real_plan(ours)) for side in (ours, theirs))
    return not (a and b) or gaps.share_lost(agreement.twins(a, b).pairs) > 0.25


def _steps_to_follow(doubts: list[schedules.Doubt], step_s: float) -> int:
    """Return how many steps to run: enough to settle the last doubt that there is time for."""
    wanted = [(d.step + 2, MAX_FOLLOW_S) if d.step else (EPOCH_STEPS, 4 * FOLLOW_S) for d in doubts]
    affordable = [n for n, seconds in wanted if n * step_s <= seconds and n <= MAX_FOLLOW_STEPS]
    return max([*affordable, min(int(FOLLOW_S / step_s), MAX_FOLLOW_STEPS)])


def _with_schedules(ours: _Side, theirs: _Side, rest: Verdict, tolerance: float | None) -> Verdict:
    """Add the learning-rate schedules to the verdict on the `rest`.

    If there is time, both sides run until their rates may differ. Otherwise the forecast decides.
    """
    doubts = schedules.doubts(agreement.twins(ours.first, theirs.first).pairs)
    if ours.is_script:  # Its schedulers are seen at work when it is followed over its epochs.
        doubts = [doubt for doubt in doubts if not doubt.same]
    if not doubts:
        return rest
    for doubt in doubts:
        if doubt.certain:
            return Verdict(False, doubt.words)
    reached, varied = len(ours.first.results), False
    steps = _steps_to_follow(doubts, max(ours.first.step_s, theirs.first.step_s))
    if steps > reached:
        a, b = (side.trace(Plan(steps, brief=True)) for side in (ours, theirs))
        later = agreement.judge_later(a, b, tolerance) if a and b else Verdict(None, "")
        if later.same is False:
            return later
        if a and b and later.same:
            rates = [{s.get("lr") for s in p.settings if s} for p in a.parameters + b.parameters]
            reached, varied = steps, any(len(seen) > 1 for seen in rates)
    # Rates that changed alike answer a doubt that is only about when the schedulers are stepped.
    left = [d for d in doubts if not varied or (d.step > reached if d.step else d.same is False)]
    for doubt in left:
        if doubt.same is False:
            return Verdict(False, doubt.words)
    for doubt in left:
        if doubt.same is None:
            words = f"unchecked: learning rates after step {reached}, since {doubt.words}"
            return Verdict(None, f"{words}; {rest.words}")
    return Verdict(rest.same, f"{rest.words}; learning rates agree over {reached} steps")


def _verdict(ours: _Side, theirs: _Side, tolerance: float | None) -> Verdict:
    plan = ours.first.plan
    if plan.untouched or theirs.first.plan.untouched:
        return NEEDS_NETWORK
    verdict = _judge(ours, theirs, plan, tolerance)
    if verdict and not verdict.same and _masks_are_split_otherwise(ours.first, theirs.first):
        plan = plan._replace(masks=False)
        verdict = _noting(_judge(ours, theirs, plan, tolerance), "without dropout's masks")
    if verdict is None:
        verdict = _on_real_gradients(ours, theirs, plan, tolerance)
    elif verdict.same and (ours.ranks > 1 or not ours.first.driven):
        verdict = _with_clipping(ours, theirs, plan, tolerance, verdict)
    elif verdict.same is False and ours.first.driven and verdict.failed >= {GRADIENTS, UPDATES}:
        # The update may undo what differs in the gradients, as with a loss that is scaled by hand.
        real = _on_real_gradients(ours, theirs, plan, tolerance)
        verdict = verdict if real.same is False else real
    elif verdict.same is None and verdict.failed and ours.first.normalises:
        calm = _judge(ours, theirs, plan._replace(calm=True), tolerance)
        if calm and calm.same is not None:
            verdict = _noting(calm, "with normalisation biases raised, to tame rounding") or calm
    if verdict.same and _rounded_away(ours, theirs):
        verdict = Verdict(None, f"unchecked: {UPDATES}, which 16-bit parameters round away")
    return verdict if verdict.same is False else _with_schedules(ours, theirs, verdict, tolerance)


class Checker:
    """Checks candidates against one baseline. `facts` holds the baseline's counts and times.

    `follows` tells whether a difference may lie far ahead, where no scheduler foretells it.
    """

    def __init__(self, call: Call, name: str, payload: bytes) -> None:
        self._call = call
        self._baseline = _Side(call, name, payload, Plan())
        self.facts, self.follows = self._baseline.facts, False

    def examine(
        self, name: str, payload: bytes, tolerance: float | None = None, judged: bool = True
    ) -> Side:
        """Return a candidate's counts and times, with the result of its `check`."""
        ours, theirs = self._baseline.ranks, ranks_of(payload)
        plan = self._baseline.first.plan if ours == theirs else Plan()
        candidate = _Side(self._call, name, payload, plan)
        verdict = Verdict(None, "unchecked: the check was turned off")
        if judged and ours != theirs:
            why = f"the sides have {ours} and {theirs} ranks, so a rank's batches are not the same"
            verdict = Verdict(None, f"unchecked: {why}")
        elif judged:
            verdict = _verdict(self._baseline, candidate, tolerance)
            traced = self._baseline.first.parameters + candidate.first.parameters
            by_hand = any(p.sets_rate and any(p.settings) and not p.schedule for p in traced)
            self.follows |= verdict.same is not False and (by_hand or candidate.is_script)
        check = Check(same=verdict.same, words=verdict.words, steps=len(candidate.first.results))
        return {**candidate.facts, "check": check}
