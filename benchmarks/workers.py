"""Two CPU workers of one thread each, beside a script that knows nothing of stepbench."""

import os
import subprocess
import sys
from collections.abc import Iterator
from math import exp, log
from pathlib import Path
from statistics import median

import stepbench as sb
from common import Result, study_time
from stepbench.timing import stats
from stepbench.timing.measurement import derived
from stepbench.workloads import scaling

CASE = {"model": "resnet18", "mode": "train", "precision": "fp32", "batch": 12, "size": 224}
ROUNDS = 8


def bare() -> float:
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command += ["--local-addr=127.0.0.1", str(Path(__file__).with_name("bare_ddp.py"))]
    variables = os.environ | {"OMP_NUM_THREADS": "1"}
    return float(subprocess.check_output(command, env=variables, stderr=subprocess.DEVNULL))


def weak_scaling() -> Iterator[Result]:
    efficiencies, gaps = [], []
    for turn in range(ROUNDS):
        theirs = bare() if turn % 2 else None
        ours = sb.measure(scaling.build, 1, params=CASE | {"device": "cpu", "cores": 1}, workers=2)
        gaps.append(log(ours.median / (theirs or bare())))
        efficiencies.append(derived(ours.details)["efficiency"])
    spread = f"{median(efficiencies):.0%} ({min(efficiencies):.0%} to {max(efficiencies):.0%})"
    yield Result("weak-scaling efficiency", "at least 85%", spread, median(efficiencies) >= 0.85)
    centre, half = stats.trimmed_interval(gaps)
    gap = exp(centre) - 1
    yield Result(
        "our step against torchrun's", "within 5%", f"{gap:+.1%} ± {half:.1%}", abs(gap) < 0.05
    )


BENCHMARKS = {"workers": weak_scaling, "scaling-study": lambda: [study_time("scaling", 2)]}
