"""Running the check: each side is traced in a fresh process and judged against the baseline.

One trace a side settles most comparisons. Where it leaves a question, both are traced another way.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from stepbench.timing import agreement, gaps, schedules
from stepbench.timing.agreement import Verdict
from stepbench.timing.traces import Plan, Trace, epsilon

# Calls `module:function` with the arguments in a fresh process, on the side of that name.
Call = Callable[..., Any]

FOLLOW_S, MAX_FOLLOW_S = 0.5, 8.0  # for following a schedule; and for reaching a known change
MAX_FOLLOW_STEPS = 2500


class _Side:
    """One side's facts, and its traces by their plans."""

    def __init__(self, call: Call, name: str, payload: bytes, plan: Plan) -> None:
        self._run = lambda plan, counted: call(name, "tracing:run", payload, plan, counted)
        found = self._run(plan, True) or self._run(plan._replace(driven=False), True)
        self.first: Trace = found[0]
        self.facts: dict[str, Any] = found[1]
        self._traces: dict[Plan, Trace | None] = {plan: None, self.first.plan: self.first}
        if self.first.plan.driven == plan.driven:
            self._traces[plan] = self.first

    def trace(self, plan: Plan) -> Trace | None:
        """None if the step fails on test gradients."""
        if plan not in self._traces:
            found = self._run(plan, False)
            self._traces[plan] = found and found[0]._replace(precisions=self.first.precisions)
        return self._traces[plan]


def _judge(ours: _Side, theirs: _Side, plan: Plan, tolerance: float | None) -> Verdict | None:
    """None if test gradients are of no use, as when they reach the update on one side only."""
    a, b = ours.trace(plan), theirs.trace(plan)
    if a is None or b is None:
        return None
    if a.driven or b.driven:
        pairs, *single = agreement.twins(a, b)
        # A parameter that is frozen on one side is a plain difference.
        unlike = any(
            x.fed != y.fed and x.moved == y.moved for x, y in pairs if x.moved or x.fed and y.fed
        )
        if unlike or any(single) or agreement.non_finite(a) or agreement.non_finite(b):
            return None
    return agreement.judge(a, b, lambda x: ours.trace(plan._replace(jitter=x)), tolerance)


def _on_real_gradients(ours: _Side, theirs: _Side, tolerance: float | None) -> Verdict:
    plan = _real_plan(ours)
    verdict = _judge(ours, theirs, plan, tolerance)
    assert verdict is not None
    return verdict


def _real_plan(side: _Side) -> Plan:
    """Up to the third update only, since rounding grows from each to the next."""
    moved = np.any([p.updates.any(1) for p in side.first.parameters] or [[False]], axis=0)
    updates = np.flatnonzero(moved)
    steps = int(updates[2]) + 1 if len(updates) > 2 else side.first.plan.steps
    return Plan(steps=steps, driven=False)


def _masks_are_split_otherwise(ours: Trace, theirs: Trace) -> bool:
    """As by micro-batches: dropout covers as many elements at each rate, in other portions."""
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
    assert a is not None and b is not None
    return gaps.share_lost(agreement.twins(a, b).pairs) > 0.25


def _with_schedules(
    ours: _Side, theirs: _Side, agreed: Verdict, tolerance: float | None
) -> Verdict:
    """Run on to where the learning rates may part, if there is time; else go by the forecast."""
    doubts = schedules.doubts(agreement.twins(ours.first, theirs.first).pairs)
    if not doubts:
        return agreed
    step_s, reached = max(ours.first.step_s, theirs.first.step_s), len(ours.first.results)
    affordable = min(int(MAX_FOLLOW_S / step_s), MAX_FOLLOW_STEPS)
    steps = max(doubt.step or 120 for doubt in doubts)
    steps = min(max(steps if steps <= affordable else 0, int(FOLLOW_S / step_s)), affordable)
    varied = False
    if steps > reached:
        a, b = (side.trace(Plan(steps, brief=True)) for side in (ours, theirs))
        later = agreement.judge_later(a, b, tolerance) if a and b else Verdict(None, "")
        if later.same is False:
            return later
        if a and later.same:
            reached = steps
            varied = any(len({s.get("lr") for s in p.settings if s}) > 1 for p in a.parameters)
    # Rates that changed alike answer a doubt that is only about when the schedulers are stepped.
    left = [d for d in doubts if (d.step > reached if d.step else d.same is False or not varied)]
    for doubt in left:
        if doubt.same is False:
            return Verdict(False, doubt.words)
    for doubt in left:
        if doubt.same is None:
            words = f"unchecked: learning rates after step {reached}, since {doubt.words}"
            return Verdict(None, f"{words}; {agreed.words}")
    return Verdict(agreed.same, f"{agreed.words}; learning rates agree over {reached} steps")


def _verdict(ours: _Side, theirs: _Side, tolerance: float | None) -> Verdict:
    plan = ours.first.plan
    verdict = _judge(ours, theirs, plan, tolerance)
    if verdict and not verdict.same and _masks_are_split_otherwise(ours.first, theirs.first):
        plan = plan._replace(masks=False)
        verdict = _judge(ours, theirs, plan, tolerance)
    if verdict is None:
        verdict = _on_real_gradients(ours, theirs, tolerance)
    elif (
        verdict.same is False
        and ours.first.driven
        and verdict.failed >= {gaps.GRADIENTS, gaps.UPDATES}
    ):
        # The update may undo what differs in the gradients, as with a loss that is scaled by hand.
        real = _on_real_gradients(ours, theirs, tolerance)
        verdict = verdict if real.same is False else real
    elif verdict.same is None and verdict.failed and ours.first.buffers:
        calm = _judge(ours, theirs, plan._replace(calm=True), tolerance)
        if calm and calm.same is not None:
            verdict = calm._replace(
                words=f"{calm.words}; batch-norm biases were raised to tame rounding"
            )
    if verdict.same and _rounded_away(ours, theirs):
        words = "unchecked: parameter updates, which one side's 16-bit parameters round away"
        verdict = Verdict(None, words)
    return verdict if verdict.same is False else _with_schedules(ours, theirs, verdict, tolerance)


class Checker:
    """Holds the baseline's traces. `facts` are its counts and the times that planning needs."""

    def __init__(self, call: Call, name: str, payload: bytes) -> None:
        self._call = call
        self._baseline = _Side(call, name, payload, Plan())
        self.facts = self._baseline.facts

    def examine(
        self, name: str, payload: bytes, tolerance: float | None = None, judged: bool = True
    ) -> dict[str, Any]:
        """A candidate's facts, with its `check`: `same` (True, False or None) and `words`."""
        candidate = _Side(self._call, name, payload, self._baseline.first.plan)
        verdict = Verdict(None, "unchecked: the check was turned off")
        if judged:
            verdict = _verdict(self._baseline, candidate, tolerance)
        return dict(candidate.facts, check={"same": verdict.same, "words": verdict.words})
