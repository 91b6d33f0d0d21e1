"""Scripts on two ranks: against their own stopwatch under torchrun, and with a slow rank."""

import sys
from collections.abc import Iterator
from statistics import fmean

import stepbench as sb
from common import Result
from stepbench.processes.packing import prepared
from stepbench.profiling.running import with_measurement
from unmodified import SCRIPTS, SIZE, agreement, own_step

FILE, VARIABLES = str(SCRIPTS / "ranked.py"), SIZE | {"BATCHES": "1200"}
TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
PAIRS, TRIALS, DELAY = 10, 20, 0.2


def _job(*args: object) -> object:
    return prepared(sb.script(*TORCHRUN, FILE, *args, env=VARIABLES), {})


def stopwatch() -> Iterator[Result]:
    """Each pair is one `measure`, and one plain run of the same steps."""
    for sharing in ("ddp", "fsdp", "all_reduce"):
        job, ratios, steps = _job("--sharing", sharing), [], []
        command = [sys.executable, *TORCHRUN, FILE, "--sharing", sharing]
        for _ in range(PAIRS):
            found = sb.measure(job, 4)
            ratios.append(found.loop / own_step(command, *found.details["covers"], **VARIABLES))
            steps.append(found.loop)
        yield agreement(f"two ranks with {sharing}", ratios, fmean(steps))


def _named(job: object) -> list[str]:
    """Return what `watch` says of a slow rank."""
    return [each for each in with_measurement(job, 2, None)[1].findings if each.kind == "straggler"]


def straggler() -> Iterator[Result]:
    """Rank 1 sleeps for a fifth of the step: in the loop in half of the trials, else in loading."""
    plain = _job()
    delay = DELAY * fmean(sb.measure(plain, 2).loop for _ in range(3))
    right = 0
    for fault, phase in (("loop", "other"), ("data", "data")):
        job, words = _job("--fault", fault, "--delay", delay), ("Rank 1", phase, f"in the {fault}")
        for _ in range(TRIALS // 2):
            right += any(all(word in said for word in words) for said in _named(job))
    what = "a rank with a delay of 20%, named with its phase and line"
    yield Result(what, "19 of 20", f"{right} of {TRIALS}", right >= TRIALS - 1)
    wrong = sum(bool(_named(plain)) for _ in range(TRIALS))
    yield Result("a rank named without a delay", "never", f"{wrong} of {TRIALS}", not wrong)


BENCHMARKS = {"script-ranks": stopwatch, "straggler": straggler}
