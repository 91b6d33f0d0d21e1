"""Unmodified scripts: against their own stopwatches and TraceML, and through `ab` and `tune`."""

import gc
import json
import math
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Listener
from pathlib import Path
from statistics import fmean, median
from textwrap import indent

import numpy as np

import stepbench as sb
from common import Result, elapsed, install, stepbench
from stepbench import stats
from stepbench.jobs import remote
from stepbench.processes.packing import pack, prepared
from stepbench.processes.worker import Worker
from stepbench.scripts.command import Launch
from stepbench.timing import devices, memory, sampling
from stepbench.timing.clock import Clock

SCRIPTS = Path(__file__).parents[1] / "tests" / "scripts"
SIZE = {"WIDTH": "512", "BATCH": "64"}
STYLES = dict.fromkeys(("plain", "accumulating", "adversarial", "scaled", "closure"), SIZE)
STYLES |= dict.fromkeys(("by_hand", "inference", "compiled", "with_lightning"), SIZE)
STYLES |= {"with_trainer": {"WIDTH": "64", "BATCH": "8"}}
MODES = {"inference": "infer"}  # Otherwise its first run would go on until its first turn.
# The steps in a turn, if not 8. A turn then takes about 50 ms.
STRETCHES = {"inference": 24, "accumulating": 4, "by_hand": 4}
STRETCHES |= dict.fromkeys(("adversarial", "closure", "with_trainer"), 3)
PAIRS = 6
FRAMEWORKS = "transformers>=4.46,<6", "accelerate", "lightning>=2.6"


def own_step(command: list[str], first: int, last: int, **variables: str) -> float:
    """The mean of these steps, by the script's own stopwatch, in a run without stepbench."""
    environ = os.environ | {"STEPS": str(last), "PYTHONPATH": str(SCRIPTS)} | variables
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(command, env=environ, cwd=folder, capture_output=True, text=True)
    if not (found := re.search(r'"ends": (\[.*?\])', done.stdout)):
        raise sb.StepbenchError(f"{shlex.join(command)} failed:\n{done.stderr[-800:]}")
    ends = json.loads(found[1])
    return (ends[last - 1] - ends[first - 2]) / (last - first + 1)


# Added to toy.py, it has a script run a stretch of steps whenever it is told to. This machine's
# speed drifts by more than is to be measured, so the runs that are compared take turns.
TURNS = """
from multiprocessing.connection import Client

STRETCH, judge, began, waited = int(os.environ["STRETCH"]), None, 0.0, 0.0

def finish_step(loss):
    global judge, began, waited
    ends.append(time.perf_counter())
    if len(ends) % STRETCH == 0:
        judge = judge or Client(os.environ["JUDGE"])
        judge.send((ends[-1] - began) / STRETCH)
        if cores := judge.recv():
            os.sched_setaffinity(0, cores)
        began = time.perf_counter()
        waited += began - ends[-1]
"""
WARM_TURNS, TURN_COUNT = 2, 12
# A process keeps the speed that its heap's layout gives it, so many are needed, each only briefly.
LAUNCHES = 6


def _follow(launch: Callable, stretch: int) -> list[float]:
    """Time a script as `watch` does. Return each turn's mean step, without the waits."""
    gc.unfreeze()
    memory.Peak()
    step, toy = launch(), sys.modules["toy"]
    clock = Clock(devices.in_use, lambda: time.perf_counter() - toy.waited)
    seconds, count = [clock.warm(step)], (1 + WARM_TURNS + TURN_COUNT) * stretch - 1
    seconds += sampling.take(clock, step, math.inf, count)
    return list(np.reshape(seconds, (-1, stretch)).mean(1)[-TURN_COUNT:])


@contextmanager
def _project(files: dict[str, str], mode: str | None, **size: str) -> Iterator[Callable]:
    """Write these scripts to a folder. Yield `_in_turns` for them."""
    with tempfile.TemporaryDirectory() as folder:
        for name, code in (files | {"toy": (SCRIPTS / "toy.py").read_text() + TURNS}).items():
            Path(folder, f"{name}.py").write_text(code)
        # Projects with the same variables share a fork server. The first run takes no turns.
        variables = size | {"JUDGE": f"{tempfile.gettempdir()}/sb-judge-{os.getpid()}"}
        variables |= {"STRETCH": str(10**9)}
        variables |= {"CUDA_VISIBLE_DEVICES": ""}  # A device's events would include the waits.
        script = sb.script("main.py", cwd=folder, env=variables, mode=mode, network=True)
        yield partial(_in_turns, prepared(script, {}))


def _in_turns(
    launch: Launch, stretch: int, peers: list[list[str]], cores: set[int] | None = None
) -> list[np.ndarray]:
    """Let several runs of main.py under stepbench, as many alone, and each peer take turns.

    Return the mean steps of these three groups, with a row for each process and a column for each
    turn. The first are by stepbench, and the others by the scripts' own stopwatches.
    """
    variables = launch.variables | {"STRETCH": str(stretch)}
    payload = pack(_follow, {"launch": replace(launch, variables=variables), "stretch": stretch})
    payload.start = launch.worker_start
    run = partial(subprocess.run, env=os.environ | variables, cwd=launch.cwd, capture_output=True)
    with ThreadPoolExecutor(2 * LAUNCHES + len(peers)) as pool, ExitStack() as stack:
        judge = stack.enter_context(Listener(variables["JUDGE"], backlog=LAUNCHES))
        judge._listener._socket.settimeout(300)  # A script that fails never connects.
        workers = [stack.enter_context(Worker(payload)) for _ in range(LAUNCHES)]
        scripts, running = [], []
        for worker in workers:
            running.append(pool.submit(worker.call, remote.case.value, payload, timeout=900))
            scripts.append(stack.enter_context(judge.accept()))
        for commands in ([[sys.executable, "main.py"]] * LAUNCHES, peers):
            for command in commands:
                pool.submit(run, command)  # It ends with an error when its connection closes.
            scripts += [stack.enter_context(judge.accept()) for _ in commands]
        for script in scripts:
            script.recv()
        own, order = np.zeros((len(scripts), WARM_TURNS + TURN_COUNT)), np.random.default_rng(0)
        for turn in range(WARM_TURNS + TURN_COUNT):
            for number in order.permutation(len(scripts)):
                scripts[number].send(cores)
                own[number, turn] = scripts[number].recv()
        for script in scripts[:LAUNCHES]:
            script.send(cores)
        ours = np.array([each.result() for each in running])
    return [ours, *np.split(own[LAUNCHES:, WARM_TURNS:], [LAUNCHES])]


def _mean_and_margin(values: Sequence[float]) -> tuple[float, float]:
    """Return the mean of independent values, and half the width of its 95% interval."""
    return fmean(values), stats.t_quantile(len(values) - 1) * stats.standard_error(values)


def agreement(name: str, ratios: list[float], step_s: float, limit: float = 0.05) -> Result:
    middle, margin = _mean_and_margin(list(map(math.log, ratios)))
    error = math.expm1(middle)
    words = f"{error:+.1%} ± {margin:.1%} of {step_s * 1e3:.1f} ms"
    what = f"{name}, against its own stopwatch"
    return Result(what, f"within {limit:.0%}", words, abs(error) <= limit)


def stopwatch() -> Iterator[Result]:
    """Each ratio is of two processes' total times, over the same step numbers."""
    install(*FRAMEWORKS[:1], *FRAMEWORKS)
    every, steps = [], []
    for name, size in STYLES.items():
        files = {"main": (SCRIPTS / f"{name}.py").read_text()}
        with _project(files, MODES.get(name), **size) as in_turns:
            ours, alone, _ = in_turns(STRETCHES.get(name, 8), [])
        every += (ratios := list(ours.mean(1) / alone.mean(1)))
        steps.append(alone.mean())
        yield agreement(name, ratios, steps[-1])
    yield agreement("the mean of the ten scripts", every, fmean(steps), 0.02)


def overhead() -> Iterator[Result]:
    """A tiny model, so that microseconds show. TraceML gets the two edits that it needs."""
    install("traceml-ai==0.5.0", "rich", "psutil", "msgspec", "pyyaml")
    plain = (SCRIPTS / "plain.py").read_text()
    head, loop, body = re.split(r"(for x, y in .*\n)", plain)
    traced = f"import traceml_ai\n{head}traceml_ai.init(mode='auto')\n{loop}"
    *step, last = body.splitlines(keepends=True)
    traced += f"    with traceml_ai.trace_step(model):\n{indent(''.join(step), '    ')}{last}"
    peer = [str(Path(sys.executable).with_name("traceml")), "run", "traced.py"]
    files = {"main": plain, "traced": traced}
    core = {max(os.sched_getaffinity(0))} if sys.platform == "linux" else None  # Cores differ.
    with _project(files, None, OMP_NUM_THREADS="1") as in_turns:
        groups = [in_turns(32, [peer] * (not number), core) for number in range(3)]
    added = [us for ours, alone, _ in groups for us in np.median(ours - alone, axis=1) * 1e6]
    us, margin = _mean_and_margin(added)
    _, alone, theirs = groups[0]
    peers = float(np.median(theirs - alone)) * 1e6
    words = f"{us:.0f} ± {margin:.0f} µs, and TraceML {peers:.0f} µs"
    words += f", on a step of {np.median(alone) * 1e6:.0f} µs"
    target = "under 30 µs, and less than TraceML"
    met = abs(us) < 30 and us < peers  # A gain as large would show a fault in the measurement.
    yield Result("what following a script adds to a step", target, words, met)


# Each tensor from a DataLoader's worker comes through shared memory and a new connection.
ASKING = """\
import torch, toy
from torch.utils.data import DataLoader

model = toy.network()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for x, y in DataLoader(toy.dataset(4096), toy.BATCH, num_workers=1):
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    toy.finish_step(loss)
"""


def guard() -> Iterator[Result]:
    """A tiny model with a loader's worker, whose step is mostly calls that the guard answers."""
    with _project({"main": ASKING}, None, OMP_NUM_THREADS="1") as in_turns:
        groups = [in_turns(32, []) for _ in range(3)]
    added = [us for ours, alone, _ in groups for us in np.median(ours - alone, axis=1) * 1e6]
    us, margin = _mean_and_margin(added)
    words = f"{us:.0f} ± {margin:.0f} µs, on a step of {np.median(groups[0][1]) * 1e6:.0f} µs"
    what = "what confining a script adds to a step with two tensors from a worker"
    yield Result(what, "under 200 µs", words, abs(us) < 200)


def trainer() -> Iterator[Result]:
    install(*FRAMEWORKS[:1], *FRAMEWORKS)
    line = f"WIDTH=64 {shlex.quote(str(SCRIPTS / 'with_trainer.py'))}"
    seconds = elapsed(lambda: stepbench("ab", line, f"{line} --optim adamw_torch_fused"))
    yield Result("`ab` on a small Trainer script", "under 90 s", f"{seconds:.0f} s", seconds < 90)


WAITING = """\
import time, torch, toy
from torch.utils.data import DataLoader, Dataset

class Remote(Dataset):
    def __len__(self):
        return 100_000
    def __getitem__(self, index):
        time.sleep(0.001)  # a read from network storage
        return torch.randn(toy.WIDTH), index % 4

loader = DataLoader(Remote(), 32, shuffle=True)
model = toy.network()
optimizer = torch.optim.Adam(model.parameters())
for x, y in loader:
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(x.to(toy.DEVICE)), y.to(toy.DEVICE))
    loss.backward()
    optimizer.step()
    toy.finish_step(loss)
"""


def _edited(code: str, edits: str) -> str:
    """Make the printed edits in `WAITING`, as its author would."""
    lines = code.splitlines()
    for edit in edits.split("\n\n"):
        new = "\n".join(line for line in edit.splitlines() if not line.startswith("#"))
        place = re.match(r"# train\.py:(\d+)", edit)
        at = int(place[1]) - 1 if place else 12
        if "these arguments" in edit:
            lines[at] = f"{lines[at][:-1]}, {new})"
        elif "autocast" in edit:
            call = f"(lambda x: {new[5:-1]}(model)(x).float())("
            lines[at] = lines[at].replace("model(", call)
        else:
            lines[at] += f"\n{new}"
    return "\n".join(lines)


def tuning() -> Iterator[Result]:
    size = {"WIDTH": "512"}
    with tempfile.TemporaryDirectory() as folder:
        before, after = Path(folder, "train.py"), Path(folder, "edited.py")
        before.write_text(WAITING)
        Path(folder, "toy.py").write_text((SCRIPTS / "toy.py").read_text())
        found = sb.tune(sb.script(before.name, cwd=folder, env=size), progress=False)
        after.write_text(_edited(WAITING, found.code))
        gain = median(
            own_step([sys.executable, str(before)], 11, 310, **size)
            / own_step([sys.executable, str(after)], 11, 310, **size)
            for _ in range(5)
        )
    words = f"{gain:.2f}x, and `tune` claimed {found.speedup:.2f}x: {', '.join(found.kept)}"
    met = gain >= 1.5 and abs(gain / found.speedup - 1) <= 0.15
    yield Result("a script that waits for its loader, edited", "1.5x, within 15%", words, met)


BENCHMARKS = {
    "script-stopwatch": stopwatch,
    "script-overhead": overhead,
    "script-guard": guard,
    "script-ab": trainer,
    "script-tune": tuning,
}
