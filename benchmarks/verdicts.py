"""How often `compare` is right, beside A-then-B with torch.utils.benchmark, and the SGD targets."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import nn

import stepbench as sb
from common import ROOT, Result, Row, Verdict, elapsed, pick, setting, study_time
from figures import Figure, by_device
from stepbench import text
from stepbench.jobs import remote
from stepbench.processes import sharing
from stepbench.processes.packing import pack
from stepbench.processes.worker import Worker
from stepbench.timing.clock import Step
from stepbench.workloads import mnist, sgd

TRIALS = 100
PLANTED_TRIALS = 20
DEFAULT_S = 10  # the default budget of `compare`
OVER_THE_FLOOR = "fused SGD's time over the memory floor's"


def small_cnn() -> Step:
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(16 * 12 * 12, 10)),
    )
    x, y = torch.randn(16, 3, 16, 16), torch.randint(10, (16,))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    return lambda: sgd.train_step(model, optimizer, x, y)[0]


def products(n: int) -> Step:
    a, out = torch.randn(256, 256), torch.empty(256, 256)

    def step() -> torch.Tensor:
        for _ in range(n):
            torch.mm(a, a, out=out)
        return out

    return step


def a_then_b(baseline, candidate, seconds: float) -> str:
    """The usual way: one run of each, a rank test, and the same 2% threshold."""
    from scipy.stats import mannwhitneyu
    from torch.utils import benchmark

    timers = (
        benchmark.Timer("step()", globals={"step": build()}, num_threads=torch.get_num_threads())
        for build in (baseline, candidate)
    )
    a, b = (timer.blocked_autorange(min_run_time=seconds / 2) for timer in timers)
    if mannwhitneyu(a.times, b.times).pvalue > 0.05 or 1 / 1.02 <= a.median / b.median <= 1.02:
        return "same"
    return "faster" if a.median > b.median else "slower"


@contextmanager
def busy_neighbour() -> Iterator[None]:
    """A process that works and rests at random, as a build or a browser does."""
    code = (
        "import os, random, time\n"
        "parent = os.getppid()\n"
        "while os.getppid() == parent:\n"
        "    end = time.time() + random.uniform(0.05, 1)\n"
        "    while time.time() < end: pass\n"
        "    time.sleep(random.uniform(0, 0.3))\n"
    )
    with subprocess.Popen([sys.executable, "-c", code]) as process:
        try:
            yield
        finally:
            process.kill()


def _held(results: list[sb.Comparison], truth: float, what: str) -> Result:
    held = sum(result.interval[0] <= truth <= result.interval[1] for result in results)
    n = len(results)
    return Result(
        f"the interval holds the true ratio, {what}",
        "at least 90%",
        f"{held} of {n}",
        held >= 0.9 * n,
    )


def identical(busy: bool, seconds: float = 0.5, trials: int = TRIALS) -> Iterator[Result]:
    ours, theirs = [], []
    with busy_neighbour() if busy else nullcontext():
        for _ in range(trials):
            ours.append(sb.compare(small_cnn, small_cnn, seconds, progress=False))
            theirs += [a_then_b(small_cnn, small_cnn, seconds)] if trials == TRIALS else []
    wrong = sum(result.verdict not in ("same", "inconclusive") for result in ours)
    measured = f"{wrong} of {trials}"
    if theirs:
        measured += f" (A-then-B: {trials - theirs.count('same')})"
    where = f"{'beside a busy process' if busy else 'quiet'}, {seconds:g} s"
    yield Result(
        f"identical code called different, {where}", "at most 5%", measured, wrong <= 0.05 * trials
    )
    yield _held(ours, 1, f"identical code, {where}")
    marked = sum(bool(result.details.get("disturbed")) for result in ours)
    target = "at least 90%" if busy else "at most 5%"
    met = marked >= 0.9 * trials if busy else marked <= 0.05 * trials
    yield Result(f"times marked as disturbed, {where}", target, f"{marked} of {trials}", met)


def planted() -> Iterator[Result]:
    sides, ours, theirs = (partial(products, 20), partial(products, 21)), [], []
    for _ in range(PLANTED_TRIALS):
        ours.append(sb.compare(*sides, 5, progress=False))
        theirs.append(a_then_b(*sides, 5))
    found = sum(result.verdict == "slower" for result in ours)
    measured = f"{found} of {PLANTED_TRIALS} (A-then-B: {theirs.count('slower')})"
    yield Result(
        "a planted 5% slowdown found in 5 s",
        "at least 90%",
        measured,
        found >= 0.9 * PLANTED_TRIALS,
    )
    yield _held(ours, 20 / 21, "planted slowdown")


def wall_time() -> Iterator[Result]:
    compare = partial(sb.compare, small_cnn, small_cnn, progress=False)
    compare(0.1)  # The fork server starts once in a program.
    shares = [elapsed(compare) / DEFAULT_S for _ in range(5)]
    words = f"{min(shares):.2f}x to {max(shares):.2f}x"
    yield Result(
        "comparing two small steps, over the budget", "at most 2x", words, max(shares) <= 2
    )


def updates() -> dict[str, sgd.Rule]:
    """Return the SGD study's variants, from the cell of its notebook that defines them."""
    cells = json.loads((ROOT / "notebooks" / "03_sgd.ipynb").read_bytes())["cells"]
    sources = ("".join(cell["source"]) for cell in cells)
    names = {"__name__": "__main__", "torch": torch}
    exec(next(source for source in sources if "UPDATES = " in source), names)
    return names["UPDATES"]


def update() -> Iterator[Result]:
    """On a GPU the rounds share processes, as they do in a report."""
    device, model = setting().device, pick("resnet50", "resnet50", "squeezenet1_1")
    rules = updates()
    others = {
        "before": partial(sgd.update, rules["temporaries"], device, model),
        "floor": partial(sgd.floor, device, model),
    }
    fused, seconds = partial(sgd.update, rules["fused"], device, model), pick(4, 15, 0.05)
    with sharing.shared(device != "cpu"):
        results = sb.compare(
            fused, others, seconds, steps=pick(None, None, 10), check=["before"], progress=False
        )
    before, floor = results["before"], results["floor"]

    over, most = Figure(floor.speedup, *floor.interval), 1.15 if device == "cpu" else 1.05
    times = f"{text.seconds(floor.step.baseline)} against {text.seconds(floor.step.candidate)}"
    words = f"{over.words(text.ratio)}; {times}"
    yield Result(OVER_THE_FLOOR, f"at most {most}x", words, by_device(over.within(most=most)))

    gain = Figure(before.speedup, *before.interval).inverse()
    target, verdict = "reported", Verdict.REPORTED
    if device == "cpu":
        target, verdict = "at least 2.5x faster", by_device(gain.within(2.5))
    words = gain.words(text.ratio)
    if not before.same_results:
        words, verdict = f"{words}; {before.check}", Verdict.MISSED
    yield Result("fused SGD against SINGA-before", target, words, verdict)


def accuracy() -> Iterator[Result]:
    reached = []
    for rule in updates().values():
        payload = pack(mnist.epoch, {"rule": rule, "device": "cpu"})
        with Worker() as worker:
            epochs = worker.call(remote.case.follow, payload, 4, True, timeout=600)["steps"]
        reached.append(epochs[-1]["values"]["held_out_accuracy"])
    low, high = min(reached), max(reached)
    met = low >= 0.93 and high - low <= 0.01
    what = "held-out accuracy on the MNIST sample, four variants"
    yield Result(what, "at least 93%, within 1 point", f"{low:.1%} to {high:.1%}", met)


BENCHMARKS = {
    "identical": partial(identical, busy=False),
    "identical-busy": partial(identical, busy=True),
    "identical-default": partial(identical, False, DEFAULT_S, PLANTED_TRIALS),
    "identical-default-busy": partial(identical, True, DEFAULT_S, PLANTED_TRIALS),
    "planted": planted,
    "wall-time": wall_time,
    "sgd-update": Row(update, OVER_THE_FLOOR, "at most 1.05x on an H100; 1.15x on a CPU", 25),
    "mnist": accuracy,
    "sgd-study": lambda: [study_time("sgd", 2)],
}
