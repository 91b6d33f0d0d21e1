"""Whether `measure`, `watch` and `ab` agree with a stopwatch, and a shared process with a new one.

`watch` and `ab` are called as the library's functions that those commands print, which saves
importing torch for every turn. The row `commands` runs the commands themselves.
"""

import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import stepbench as sb
import stopwatch
from common import Result, Row, Verdict, lacking, pick, setting
from figures import Figure, as_error, measure, on_a_gpu
from stepbench import text
from stepbench.jobs import disturbance
from stepbench.processes import sharing
from stepbench.processes.packing import prepared
from stepbench.processes.worker import Worker

SCRIPT = Path(__file__).with_name("ordinary.py")
LOOPS = {
    "device": "a device-bound loop",
    "host": "a host-bound loop",
    "loader": "a loader-bound loop",
    "head-start": "a loader-bound loop with a slow first step",
    "uneven": "an uneven loop",
}
PERIOD = 10  # steps from one evaluation to the next
QUEUE = 32  # batches; the head start lasts four times as many steps
SHORT_STEP_S = 1.5e-3  # Up to this, a step counts as one of 1 ms.
TARGET = "within 2% on a GPU; 5% for a step of 1 ms"

lacks_greenlet = partial(lacking, "greenlet")


def options(loop: str, heavier: bool = False) -> dict[str, Any]:
    """Return the script's arguments for a kind of loop, or for one with half as much work again."""
    width, batch = pick((2048, 4096), (512, 128), (8, 4))
    more = 1.5 if heavier else 1
    large, small = {"width": width, "batch": batch}, {"width": 32, "batch": 16}
    chosen = {
        "device": large,
        "host": small,
        "loader": small | {"wait": more * pick(0.02, 0.02, 0.001)},
        "head-start": small
        | {"wait": more * (wait := pick(0.04, 0.04, 0.001)), "pause": 0.375 * wait, "queue": QUEUE},
        "uneven": large | {"batch": batch // 2, "evaluate": PERIOD},
    }[loop]
    return {"device": setting().device, "layers": int(4 * more), **chosen}


def flags(given: dict[str, Any]) -> list[str]:
    return [f"--{name}={value}" for name, value in given.items()]


def _build(given: dict[str, Any]) -> stopwatch.Step:
    import ordinary  # Only workers need torch.

    return ordinary.build(**given)


def _turns(loop: str) -> int:
    """A host-bound step differs more from one process to the next."""
    return pick(8 if loop == "host" else 4, 6, 2)


def _seconds() -> float:
    return pick(0.6, 1.0, 0.02)


def _by_stopwatch(given: dict[str, Any]) -> float:
    # The stopwatch leaves out its first period, so one that long outlasts the head start.
    period = 5 * QUEUE if "queue" in given else PERIOD
    return stopwatch.alone(partial(_build, given), _seconds(), period)


def _against_the_stopwatch(what: str, ratio: Figure, step_s: float, more: str = "") -> Result:
    allowed = 0.05 if step_s <= SHORT_STEP_S else 0.02
    return Result(
        f"{what}, against a stopwatch",
        f"within {allowed:.0%} on a GPU",
        f"{ratio.words(as_error)} on a step of {text.seconds(step_s)}{more}",
        on_a_gpu(ratio.within(1 - allowed, 1 + allowed)),
    )


def step_times(loop: str) -> Iterator[Result]:
    """The tools and the stopwatch take turns, each in a fresh process every time."""
    given = options(loop)
    timers: dict[str, Callable[[], float]] = {
        "measure": lambda: measure(partial(_build, given), _seconds()).loop,
        "stopwatch": partial(_by_stopwatch, given),
    }
    if lack := lacks_greenlet():
        yield Result(f"`watch` on {LOOPS[loop]}", TARGET, lack, Verdict.NOT_MEASURED)
    else:
        script = prepared(sb.script(SCRIPT, *flags(given), unguarded=True), {})
        timers["watch"] = lambda: measure(script, _seconds()).loop
    times: dict[str, list[float]] = {name: [] for name in timers}
    for turn in range(_turns(loop)):
        for name in reversed(timers) if turn % 2 else timers:
            times[name].append(timers[name]())
            print(f"{name}: {times[name][-1]:.7f} s")
    truth = times.pop("stopwatch")
    for tool, ours in times.items():
        what = f"`{tool}` on {LOOPS[loop]}"
        yield _against_the_stopwatch(what, Figure.of_ratios(ours, truth), fmean(truth))


def speedups(loop: str) -> Iterator[Result]:
    """Half of the stopwatch's turns come before the comparison, and half after it."""
    heavy, light = options(loop, heavier=True), options(loop)
    tool = "ab"
    sides = [sb.script(SCRIPT, *flags(given), unguarded=True) for given in (heavy, light)]
    if lack := lacks_greenlet():
        yield Result(f"`ab` on {LOOPS[loop]}", TARGET, lack, Verdict.NOT_MEASURED)
        tool, sides = "compare", [partial(_build, given) for given in (heavy, light)]
    slow, quick = [], []
    for turn in range(_turns(loop)):
        if turn == _turns(loop) // 2:
            budget = {"seconds": pick(10, 10, 0.05), "steps": pick(None, None, 10)}
            found = sb.compare(*sides, **budget, check=False, progress=False)
        order = [(slow, heavy), (quick, light)]
        for times, given in reversed(order) if turn % 2 else order:
            times.append(_by_stopwatch(given))
    ours, truth = Figure(found.speedup, *found.interval), Figure.of_ratios(slow, quick)
    more = f": {ours.words(text.ratio)} against {truth.words(text.ratio)}"
    what = f"the speed-up by `{tool}` on {LOOPS[loop]}"
    yield _against_the_stopwatch(what, ours.over(truth), fmean(quick), more)


def _cost_and_step(mode: str, shared: bool) -> tuple[tuple[float, float], float]:
    """Measure a CNN. Return its seconds beyond the samples and its step, and the disturbance."""
    from stepbench.workloads import cnn

    model, batch, size = pick(("resnet50", 12, 224), ("resnet18", 4, 96), ("squeezenet1_1", 2, 32))
    case = {"model": model, "mode": mode, "batch": batch, "size": size}
    start = time.perf_counter()
    found = measure(cnn.build, _seconds(), **case, device=setting().device)
    spent = time.perf_counter() - start
    if (found.details["first_step_s"] is None) != shared:
        raise sb.StepbenchError(f"the case ran in a {'fresh' if shared else 'used'} process")
    cost = spent - sum(found.samples) - sum(found.details["free_samples"] or [])
    return (cost, found.loop), found.details["disturbance"]


def _two_cases(first: str, second: str) -> dict[str, Any]:
    """Try each case once in one process. A second try would add to its cost and use the process."""
    with sharing.shared(), patch.dict(os.environ, {disturbance.VARIABLE: "1"}):
        fresh, before = _cost_and_step(first, shared=False)
        shared, after = _cost_and_step(second, shared=True)
    return {"fresh": fresh, "shared": shared, "disturbance": max(before, after)}


def case_cost() -> Iterator[Result]:
    """Inference and training take turns in coming first, as the first case has a fresh process."""
    Worker().close()  # The fork server starts once in a program.
    fresh, shared = [], []
    for _ in range(pick(2, 3, 1)):
        one = disturbance.undisturbed(partial(_two_cases, "infer", "train"))
        other = disturbance.undisturbed(partial(_two_cases, "train", "infer"))
        if one.get("disturbed") or other.get("disturbed"):
            raise sb.StepbenchError("other work disturbed every try; stop it and run this again")
        fresh += [one["fresh"], other["fresh"]]
        shared += [other["shared"], one["shared"]]
    for kind, found in (("fresh", fresh), ("shared", shared)):
        cost = Figure.of([cost for cost, _ in found])
        what = f"a CNN case's cost beyond its sampling, in a {kind} process"
        yield Result(what, "reported", cost.words(text.seconds), Verdict.REPORTED)
    ratio = Figure.of_ratios([step for _, step in shared], [step for _, step in fresh])
    what = "its step in a shared process, against a fresh one"
    yield Result(what, "reported", ratio.words(as_error), Verdict.REPORTED)


def _row(run: Callable[[str], Iterator[Result]], tools: str, loop: str, seconds: float) -> Row:
    what = f"{tools} on {LOOPS[loop]}, against a stopwatch"
    return Row(partial(run, loop), what, TARGET, seconds, lacks=lacks_greenlet, runs_anyway=True)


BENCHMARKS = {
    "case-cost": Row(case_cost, "a case's cost in a fresh and in a shared process", "reported", 40)
}
for name in LOOPS:
    estimate = {"host": 70, "head-start": 150}.get(name, 45)
    BENCHMARKS[f"stopwatch-{name}"] = _row(step_times, "`measure` and `watch`", name, estimate)
    BENCHMARKS[f"ab-{name}"] = _row(speedups, "`ab`", name, estimate + 10)
