"""A script's epoch against a stopwatch around a real one, the gate, and scripts that start slowly.

The public scripts are those of github.com/pytorch/examples, from the checkout that
STEPBENCH_EXAMPLES names. They run on MNIST's test images, and on a text of random words.
"""

import gzip
import json
import os
import random
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean

from common import Result, Verdict, elapsed, external, install, python, stepbench
from stepbench import StepbenchError, stats, text
from unmodified import FRAMEWORKS

OWN = Path(__file__).with_name("epochs.py")
TURNS, GATES = 5, 20
# Each script's command line, and a line that it prints once in each epoch.
OURS = {
    name: (f"{shlex.quote(str(OWN))} {name}", "^epoch begins")
    for name in ("plain", "lightning", "accelerate", "trainer")
}
PUBLIC = {
    "mnist": ("main.py --test-batch-size 100", r"^Train Epoch: \d+ \[0/"),
    "vae": ("main.py --batch-size 16", r"^Train Epoch: \d+ \[0/"),
    "dcgan": ("main.py --dataset fake --batchSize 4 --ngf 24 --ndf 24", r"^\[\d+/\d+\]\[0/"),
    "word_language_model": ("main.py --data ../text --log-interval 100", r"\|\s+100/"),
}


def _real_epoch_s(line: str, marker: str) -> float:
    """Run the script on its own, and time it from one epoch's marker to the next one's."""
    command, seen = [sys.executable, "-u", *shlex.split(line)], []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for printed in process.stdout:
            if re.search(marker, printed):
                seen.append(time.perf_counter())
            if len(seen) == 2:
                process.kill()
                return seen[1] - seen[0]
    raise StepbenchError(f"{line} did not reach its second epoch")


def _watched(line: str) -> dict:
    return json.loads(stepbench("watch", "--json", *shlex.split(line)).splitlines()[-1])


def _in_turns(name: str, line: str, marker: str) -> Result:
    pairs, held = [], 0
    for _ in range(TURNS):
        found, real = _watched(line), _real_epoch_s(line, marker)
        pairs.append((found["epoch_s"], real))
        held += found["epoch_interval"][0] <= real <= found["epoch_interval"][1]
    ratio = stats.ratio_of_totals(pairs, 0.95)
    words = f"{ratio.value - 1:+.1%} ± {ratio.high / ratio.value - 1:.1%}"
    words += f" of {text.seconds(fmean(real for _, real in pairs))}"
    words += f"; the interval held {held} of {TURNS}; estimated and real epochs: "
    words += ", ".join(f"{text.digits(ours)} and {text.digits(real)}" for ours, real in pairs)
    met = abs(ratio.value - 1) <= 0.05
    if met and not 0.95 <= ratio.low <= ratio.high <= 1.05:
        met = Verdict.UNSETTLED
    return Result(f"an epoch of {name}", "within 5%", words, met)


def own(name: str) -> Iterator[Result]:
    install(*FRAMEWORKS[:1], *FRAMEWORKS)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        yield _in_turns(name, *OURS[name])


def _write_data(folder: Path) -> None:
    (raw := folder / "data/MNIST/raw").mkdir(parents=True)
    for file in external("mnist").glob("t10k-*.gz"):
        for part in ("train", "t10k"):
            (raw / file.stem.replace("t10k", part)).write_bytes(gzip.decompress(file.read_bytes()))
    (folder / "text").mkdir()
    draw = random.Random(0)
    for part, lines in {"train": 12_000, "valid": 1200, "test": 100}.items():
        rows = (" ".join(f"w{draw.randrange(2000)}" for _ in range(19)) for _ in range(lines))
        (folder / f"text/{part}.txt").write_text("\n".join(rows))


def public(name: str) -> Iterator[Result]:
    examples = os.environ.get("STEPBENCH_EXAMPLES")
    if not (examples and external("mnist").is_dir()):
        needs = "needs STEPBENCH_EXAMPLES, and mnist under STEPBENCH_EXTERNAL_DATA"
        yield Result(f"an epoch of {name}", "within 5%", needs, Verdict.NOT_MEASURED)
        return
    with tempfile.TemporaryDirectory() as folder:
        _write_data(Path(folder))
        with chdir(shutil.copytree(Path(examples, name), Path(folder, name))):
            Path("results").mkdir(exist_ok=True)
            yield _in_turns(name, *PUBLIC[name])


def long_epoch() -> Iterator[Result]:
    found = {}
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        seconds = elapsed(lambda: found.update(_watched(f"{OURS['plain'][0]} --times 200")))
    words = f"{seconds:.0f} s, for an epoch of {text.durations(found['epoch_s'])[0]}"
    met = seconds < 60 and found["epoch_s"] >= 600
    yield Result("`watch` on an epoch of ten minutes or more", "under 60 s", words, met)


def gate() -> Iterator[Result]:
    line, statuses = OURS["plain"][0], []
    words = "-m", "stepbench", "ab", line, line, "--fail-slower", "5"
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        seconds = elapsed(lambda: statuses.extend(python(*words).returncode for _ in range(GATES)))
    measured = f"{statuses.count(0)} of {GATES}, and {statuses.count(3)} left open; "
    measured += f"{seconds / GATES:.0f} s each"
    met = statuses.count(0) >= GATES - 1
    yield Result("`ab --fail-slower 5` passes identical code", "19 of 20", measured, met)


SLOW_START = """\
import time, torch
time.sleep({})
model = torch.nn.Linear(16, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in range(100_000):
    time.sleep(0.004)
    optimizer.zero_grad()
    model(torch.ones(8, 16)).square().mean().backward()
    optimizer.step()
"""
# `ab` as it goes with a slow start: the sides start together, for three rounds.
AS_IF_SLOW = """\
import sys
from stepbench import cli
from stepbench.experiments import live_sides, rounds
live_sides.SLOW_BUILD_S = rounds.BUILDING_S = rounds.MAX_BUDGETS = 0
sys.exit(cli.main(["ab", "train.py", "train.py --same", "--json"]))
"""


@contextmanager
def _starting_in(seconds: float) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path("train.py").write_text(SLOW_START.format(seconds))
        yield


def slow_start() -> Iterator[Result]:
    with _starting_in(20):
        for limit, *words in ((60, "watch", "train.py"), (180, "ab", "train.py", "train.py -x")):
            seconds = elapsed(partial(stepbench, *words))
            what = f"`{words[0]}` on a script that takes 20 s to start"
            yield Result(what, f"under {limit} s", f"{seconds:.0f} s", seconds < limit)


def few_rounds() -> Iterator[Result]:
    with _starting_in(0):
        printed = [python("-c", AS_IF_SLOW).stdout.splitlines()[-1] for _ in range(GATES)]
    alarms = sum(json.loads(line)["verdict"] not in ("same", "inconclusive") for line in printed)
    what = "false alarms from the three rounds of a slow start"
    yield Result(what, "at most 5%", f"{alarms} of {GATES}", alarms <= 0.05 * GATES)


BENCHMARKS = {f"epoch-{name}": partial(own, name) for name in OURS}
BENCHMARKS |= {f"epoch-{name.partition('_')[0]}": partial(public, name) for name in PUBLIC}
BENCHMARKS |= {"epoch-long": long_epoch, "gate": gate}
BENCHMARKS |= {"slow-start": slow_start, "few-rounds": few_rounds}
