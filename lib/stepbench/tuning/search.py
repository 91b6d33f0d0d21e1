"""`tune`'s search: try each change on top of those kept so far, then confirm them all together."""

import math
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple
from unittest.mock import patch

from torch import nn
from torch.utils.data import DataLoader

from stepbench import names, stats, text
from stepbench.checking.checker import Checker
from stepbench.checking.comparing_results import compare
from stepbench.errors import InputError, MeasurementError, choose, duration
from stepbench.experiments import comparing, rounds
from stepbench.experiments.live_sides import Sides
from stepbench.experiments.measuring import resolve
from stepbench.jobs import remote
from stepbench.processes import temporary
from stepbench.processes.packing import pack, prepared
from stepbench.processes.worker import Args, Result, Worker, start_server
from stepbench.progress import progress_bar
from stepbench.results.comparison import THRESHOLD, Comparison
from stepbench.results.estimates import round_times, whole_times
from stepbench.schema import Check
from stepbench.timing import loops
from stepbench.tuning import changes, edits, outside, surveying
from stepbench.tuning.changes import Change
from stepbench.tuning.outcome import Tuning
from stepbench.workloads import user_model

SECONDS = {"infer": 180, "fwd-bwd": 600, "train": 600}
COMPILE_S = 900  # more seconds, with `compile`
CLEAR_GAIN = 1.35  # A speed-up or a slowdown this large needs no second round.
LONE_GAIN = 1.05  # With time for one round only, a change must show this much.
# Screening only chooses what the last comparison will judge, so its intervals are less sure.
SURE, LIKELY = 0.9, 0.6
MAX_ROUNDS, ROUND_S = 8, 0.3  # in one screening
MAX_VISITS = 5  # screenings of one change


class Screened(NamedTuple):
    kept: bool
    words: str
    decided: bool = True  # False if more rounds may change the answer


def settled(times: stats.Pairs) -> bool:
    """Whether more rounds are unlikely to move the speed-up across the threshold."""
    if len(times) < 3:
        gains, clear = [a / b for a, b in times], CLEAR_GAIN ** (1 / len(times))
        return bool(min(gains) > clear or max(gains) < 1 / clear)
    gain = stats.ratio_of_totals(times, SURE)
    return not gain.low <= 1 + THRESHOLD <= gain.high


def promising(times: stats.Pairs) -> bool:
    """Whether the speed-up is over the threshold, and probably no noise."""
    if len(times) == 1:
        return times[0][0] > LONE_GAIN * times[0][1]
    gain = stats.ratio_of_totals(times, LIKELY)
    return gain.value > 1 + THRESHOLD and gain.low > 1


class Bench:
    """Takes the measurements of one search, and keeps track of its time budget."""

    def __init__(self, build: Callable[[Sequence[Change]], Any], end: float) -> None:
        self.build, self.end = build, end
        self.checker = Checker(self._call, "before", pack(build([]), {}))
        # For each change on top of each recipe, both sides' times so far, and the check.
        self.times: dict[tuple[Change, ...], list[tuple[float, float]]] = {}
        self.checks: dict[tuple[Change, ...], Check] = {}
        self.facts = self.checker.facts
        self.step_s: float = self.facts["step_s"]  # of the recipe so far
        self.eager_s, self.even = self.step_s, False
        self.compiling_s: dict[str, float] = {}
        self.payback: dict[str, int] = {}

    def left(self) -> float:
        return self.end - time.monotonic()

    def _call(self, side: str, function: Callable[[*Args], Result], *args: *Args) -> Result:
        # Only the baseline's trace can show that the budget is too small, and by how much.
        least = 60 if side == "before" else 1
        with Worker(args[0]) as worker:  # type: ignore[misc]  # It is the payload.
            return worker.call(function, *args, timeout=max(least, round(self.left())))

    def _visit(self, step_s: float) -> float:
        """Estimate one side's time in a round or a check: a build, and four or five steps."""
        first = max(0, self.facts["first_step_s"] - self.facts["step_s"])
        return float(0.3 + self.facts["build_s"] + first + 4.5 * step_s)

    def confirming_s(self) -> float:
        # A pass costs as much as two rounds, and there may be two passes.
        both = self._visit(self.facts["step_s"]) + self._visit(self.step_s)
        return (rounds.MIN_ROUNDS + 6) * (both + max(self.compiling_s.values(), default=0) / 3)

    def spare(self) -> float:
        """Return the seconds left after reserving the confirmation and one short screening."""
        return self.left() - self.confirming_s() - 3 * self._visit(self.step_s)

    def screen(self, recipe: list[Change], change: Change, seconds: float) -> Screened:
        trial, until = changes.added(recipe, change), time.monotonic() + seconds
        payloads = {"before": pack(self.build(recipe), {}), "after": pack(self.build(trial), {})}
        sides: Sides = {name: {**self.facts, "step_s": self.step_s} for name in payloads}
        limit = max(1, round(self.left() - self.confirming_s()))
        if change.compiles and change.name not in self.compiling_s:
            with Worker(payloads["after"]) as worker:
                cold = worker.call(remote.case.totals, payloads["after"], 3, timeout=limit)
            self.compiling_s[change.name] = max(0, sum(cold) - self.facts["first_step_s"])
        timing = rounds.Trial(payloads, sides, min(seconds / 8, comparing.SECONDS), limit)
        taken = timing.taken
        # Once slow steps have proved even, only the confirmation pays for passes again.
        taken.assume_even = self.even and 2 * loops.REACH * self.step_s > seconds / 8
        earlier = self.times.get(key := (*recipe, change), [])
        while True:
            began = time.monotonic()
            timing.take(ROUND_S)
            times = whole_times(taken.fields(), ("before", "after")) if taken.evidence else []
            so_far = self.times[key] = earlier + times
            late = 2 * time.monotonic() - began > until
            if times and (settled(so_far) or late or len(times) >= MAX_ROUNDS):
                break
        self.even, steps = taken.even, round_times(taken.fields(), ("before", "after"))
        before, after = (fmean(each) for each in zip(*steps, strict=True))
        gain = sum(a for a, _ in so_far) / sum(b for _, b in so_far)
        replaced = [each.name for each in recipe if each not in trial]
        words = " than ".join([text.gain(gain), *replaced]) + " in screening"
        if not promising(so_far):
            words = words if gain < 0.9 else f"no clear gain ({words})"
            return Screened(False, words, settled(so_far))
        if key not in self.checks:
            self.checks[key] = self.checker.examine("after", payloads["after"])["check"]
        if not (check := self.checks[key])["same"]:
            return Screened(False, f"its results were not shown to agree: {check['words']}")
        self.step_s = after
        if change.compiles:  # against the recipe without any compiling
            self.eager_s = self.eager_s if any(kept.compiles for kept in recipe) else before
            saved = max(1e-9, self.eager_s - self.step_s)
            self.payback[change.name] = math.ceil(self.compiling_s[change.name] / saved)
        if change.lowers_precision:
            words += f"; lowers precision: {check['words']}"
        return Screened(True, words, settled(so_far))

    def confirm(self, recipe: Sequence[Change], progress: bool) -> Comparison:
        seconds = min(comparing.SECONDS, max(0.5, (self.left() - self.confirming_s()) / 3))
        tuned = {"tuned": self.build(recipe)}
        found = compare(self.build([]), tuned, seconds, baseline_name="defaults", progress=progress)
        found["tuned"].option_form = None
        return found["tuned"]


def _doubt(result: Comparison) -> str | None:
    """Return why the comparison does not confirm the recipe, or None if it does."""
    if not result.same_results:
        return result.check
    if result.verdict == "faster":
        return None
    advice = "; more seconds may settle it" if result.verdict == "inconclusive" else ""
    return f"{result.verdict} (speed-up {text.span(result.interval)}){advice}"


class _Search:
    """The recipe so far, and the changes that more rounds may still add to it or take from it."""

    def __init__(self, bench: Bench, found: changes.Facts) -> None:
        self.bench, self.found, self.recipe = bench, found, list[Change]()
        self.reasons: dict[str, str] = {}
        self.undecided: list[Change] = []

    def visit(self, change: Change, seconds: float) -> None:
        """Screen a change against the recipe without it."""
        without = [kept for kept in self.recipe if kept != change]
        if change.name.startswith("prefetch") and not changes.workers(without, self.found):
            self.reasons[change.name], self.recipe = "not tried, as it needs workers", without
            return
        try:
            kept, words, decided = self.bench.screen(without, change, seconds)
        except MeasurementError as error:
            if change.name in self.reasons and error.status == "timeout":
                return  # Its earlier rounds stand.
            kept, words, decided = False, f"it failed: {str(error).replace('after: ', '', 1)}", True
        self.reasons[change.name] = words
        self.undecided += [] if decided else [change]
        if not kept:
            self.recipe = without
        elif change not in self.recipe:
            self.recipe = changes.added(without, change)
            replaced = (each for each in without if each not in self.recipe)
            self.reasons |= {each.name: f"{change.name} is faster" for each in replaced}

    def go_through(self, offered: Sequence[Change], again: bool, progress: bool) -> None:
        self.undecided = []
        with progress_bar(progress, "screen again" if again else "screen", list(offered)) as bar:
            for number, change in enumerate(bar):
                if change in self.recipe and not again:
                    continue
                bar.set_postfix_str(change.name)
                if (spare := self.bench.spare()) < 0:
                    self.reasons.setdefault(
                        change.name, "not tried, for lack of time; raise seconds"
                    )
                else:
                    self.visit(change, spare / (len(offered) - number))
                bar.set_postfix_str("")


def search(bench: Bench, offered: Sequence[Change], found: changes.Facts, progress: bool) -> Tuning:
    """Screen each change, go back to the undecided ones while time is left, and confirm."""
    state = _Search(bench, found)
    state.go_through(offered, False, progress)
    for _ in range(MAX_VISITS - 1):
        if state.undecided and bench.spare() > 0:
            state.go_through(list(dict.fromkeys(state.undecided)), True, progress)
    recipe, reasons = state.recipe, state.reasons

    chosen, result = [change.name for change in recipe], None
    if recipe:
        try:
            result = bench.confirm(recipe, progress)
            doubt = _doubt(result)
        except MeasurementError as error:
            doubt = str(error)
        if doubt:
            reasons |= dict.fromkeys(chosen, f"not confirmed: {doubt}")
            recipe = []
    if not (recipe and result):
        return Tuning([], list(reasons), reasons, comparison=result)
    return Tuning(
        kept=chosen,
        rejected=[name for name in reasons if name not in chosen],
        reasons=reasons,
        speedup=result.speedup,
        interval=result.interval,
        code=edits.written(recipe, found),
        lowers_precision=[change.name for change in recipe if change.lowers_precision],
        check=result.check,
        payback_steps=next((bench.payback[c.name] for c in recipe if c.compiles), None),
        comparison=result,
    )


def surveyed(
    workload: Callable[..., Any], timeout: float
) -> tuple[changes.Facts, Callable[[Sequence[Change]], outside.Changed]]:
    """Return a workload's facts, and a function that applies a recipe to it."""
    ready = prepared(workload, {}, timeout)
    payload, mode = pack(ready, {}), ready.mode if isinstance(ready, outside.ModelStep) else None
    with Worker(payload) as worker:
        found = worker.call(surveying.survey, payload, mode, timeout=timeout)
    if not found:
        raise InputError("give the model an example input, or one sample's shape as input=")
    return found, partial(outside.Changed, ready, found["models"], found["kind"])


def tune(
    model: Any,
    example: Any = None,
    *,
    mode: str = "train",
    device: str = "auto",
    seconds: float | None = None,
    compile: bool = False,
    exact: bool = False,
    progress: bool = True,
    **options: Any,
) -> Tuning:
    """Try the settings that apply here, and keep those that are faster and give the same results.

        sb.tune(model, torch.randn(32, 3, 224, 224), mode="infer")
        sb.tune(sb.script("train.py", "--batch", 64))

    Args:
        model: A module, a function that makes one, or a model's name, as for `workload`. Without
            an example or a shape, it may be any workload, such as a `script`. That is measured
            as it is, with its loading, and `mode` and `device` do not apply.
        example: An input, as for `workload`. Only the first batch of a DataLoader is used, so the
            speed-up does not include loading.
        mode: `infer`, `fwd-bwd` or `train`.
        device: The device to run on. `auto` is the model's own GPU, or else the best device.
        seconds: The budget for the whole search. The default is 180 for inference and 600
            otherwise, plus 900 with `compile`.
        compile: Also try torch.compile and CUDA graphs.
        exact: Leave out the changes that lower the precision.
        progress: Whether to show progress bars.
        **options: `target`, `loss`, `optimizer`, `batch`, `size` and `input`, as for `workload`.
    """
    began, mode = time.monotonic(), choose("mode", mode, names.MODES)
    budget = duration(
        "seconds", SECONDS[mode] + COMPILE_S * compile if seconds is None else seconds
    )
    for name in options:
        choose("option", name, ("target", "loss", "optimizer", "batch", "size", "input"))
    start_server()
    if callable(model) and not isinstance(model, nn.Module) and example is None and not options:
        workload: Callable[..., Any] = partial(model, **resolve(model, {}))
    else:
        parts = user_model.parts_of(model, example, **options)
        workload = outside.ModelStep(parts, mode, user_model.home(model, device))
    with tempfile.TemporaryDirectory(dir=temporary.own()) as folder:
        # An earlier compilation's cache would hide what compiling costs.
        caches = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), folder)
        with patch.dict(os.environ, caches):
            found, build = surveyed(workload, max(60, budget))
            with progress_bar(progress, "baseline", [None]) as bar:
                bench = Bench(build, began + budget)
                bar.update()
            if bench.spare() < 0:
                needed = 10 * math.ceil(0.15 * (budget - bench.spare()))
                raise InputError(
                    f"a step takes {text.seconds(bench.step_s)}, so {budget:g} s cannot try and "
                    f"confirm one change; give about {needed} seconds or more"
                )
            offered = changes.applicable(found, compile, exact)
            tuning = search(bench, offered, found, progress)
    return replace(tuning, loading_left_out=isinstance(example, DataLoader))
