"""A comparison whose workers are stand-ins in this process, for workloads in simulated time."""

import gc
from contextlib import contextmanager, nullcontext
from pkgutil import resolve_name
from unittest.mock import patch

import stepbench as sb
from stepbench.checking.comparing_results import Examiner
from stepbench.experiments import comparing, rounds
from stepbench.jobs import round_runner
from stepbench.processes import child, worker
from stepbench.processes.packing import pack
from stepbench.timing import phases


class Worker:
    """It keeps apart what a round holds between its calls, and reports errors as a worker does."""

    resumed = resume = nullcontext
    groups = ()

    def __init__(self):
        self.side, self.entered = None, set()

    def call(self, function, *args, timeout):
        round_runner._side = self.side
        with (
            patch.object(phases, "entered", self.entered),
            patch.object(round_runner, "_works_in_background", bool),  # pytest has threads.
        ):
            try:
                return resolve_name(function)(*args)
            except Exception as error:
                raise worker.error_from(child.failure_of(error)) from error
            finally:
                self.side = vars(round_runner).pop("_side", None)


@contextmanager
def lease(payload, new=False):
    yield Worker()


def compare(baseline, candidate, seconds=0.05, steps=None):
    sides = comparing.name_sides(baseline, candidate, "baseline")
    payloads = {name: pack(build, {}) for name, build in sides.items()}
    gc.freeze()  # as in a worker, where the check does not search torch's own objects
    try:
        fields = rounds.run(payloads, Examiner(sides), seconds, 60, steps, lease=lease)
    finally:
        gc.unfreeze()
    results = sb.Comparisons({**fields, "seconds": seconds, "environment": {}})
    return results["candidate"] if callable(candidate) else results
