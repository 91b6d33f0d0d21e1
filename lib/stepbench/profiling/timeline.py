"""Cutting the steps into slices, each of which belongs to one place. They add up to the steps.

While the device works, a slice belongs where its kernel was launched. While the device waits for
the host, or if there is none, it belongs where the host is.
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from stepbench.profiling.places import DATA, OTHER, Places
from stepbench.profiling.reading import Trace, named
from stepbench.profiling.steps import OPERATOR, Steps
from stepbench.profiling.tracks import NONE, innermost, pick

# All kernels of these libraries communicate.
LIBRARY = r"(?i)^(?:void )?(?:[nr]ccl|msccl|oneccl)|nccl(?:Dev)?Kernel"
# What an operator's or a kernel's name says if it communicates. Inductor names a kernel that
# computes after the operators beside it.
EXCHANGE = (
    r"(?i)^(?!triton_|aten::|autograd::|FSDP::|.*(?:matmul|gemm)).*(?:c10d(?![a-z])|^symm_mem::"
    r"|^[nr]ccl:|param_comms|(?:(?<![a-z])all|(?-i:All))_?(?:reduce|gather|(?:to|2)_?all)"
    r"|reduce_?scatter|send_?recv|(?:nv|roc)shmem|multimem|cross_device|deep_ep)"
)
# A device that has not begun a kernel so long after its launch is busy elsewhere.
PATIENCE_S = 1e-3
WAITING = r"^_?c10d\w*::"  # the operators that start a collective, or wait for one
TINY_S = 2e-5  # An operator or kernel this short costs about as much to start as to run.
MAX_EVENT_S = 2.5e-6  # the most that following one Python call or line is taken to cost
MAX_STRETCH = 1.3
UNSEEN, COMMUNICATION = "(in steps that were not profiled)", "(communication)"


def _queued(kernels: pd.DataFrame, moments: np.ndarray) -> np.ndarray:
    """Return the next kernel if the host had launched it in time, and otherwise NONE."""
    in_time = kernels.launch < kernels.end.cummax().shift()
    following = np.searchsorted(kernels.start, moments, side="right")
    overdue = moments >= np.append(kernels.launch + PATIENCE_S, np.inf)[following]
    return np.where(np.append(in_time, False)[following] | overdue, following, NONE)


def _collectives(kernels: pd.DataFrame, host: pd.DataFrame) -> pd.DataFrame:
    """A kernel communicates if the operator that launched it does, or else if its name says so."""
    launchers = host.loc[named(host, OPERATOR).index.union(named(host, EXCHANGE).index)]
    at = pick(launchers.index, innermost(launchers).at(kernels.launch), NONE)
    computes = np.isin(at, named(launchers, "::").index)  # A compiled graph may hold either kind.
    talks = np.isin(at, named(launchers, EXCHANGE).index)
    by_name = kernels.index.isin(named(kernels, EXCHANGE).index) & ~computes
    return kernels[talks | by_name | kernels.index.isin(named(kernels, LIBRARY).index)]


def cut(trace: Trace, steps: Steps, places: Places) -> pd.DataFrame:
    """Return the slices, with the columns of `Places.at` and these:

    start, seconds: The seconds are divided by the number of steps.
    kernel, operator: Positions in `steps.kernels` and `steps.operators`, or NONE.
    communicating, computing: Whether a collective is running, and whether other work is.
    host: Whether the device waits for the host. On a CPU: whether no operator runs, or a tiny one.
    """
    kernels, on_device = steps.kernels.reset_index(drop=True), not steps.kernels.empty
    collectives = _collectives(kernels, steps.host) if on_device else named(trace.host, "^gloo:")
    others = kernels.drop(collectives.index) if on_device else kernels
    tracks = [innermost(each) for each in (steps.windows, collectives, others, steps.operators)]
    overdue = (kernels.launch + PATIENCE_S)[kernels.launch + PATIENCE_S < kernels.start]
    times = np.unique(np.concatenate([places.changes, overdue, *(each.times for each in tracks)]))
    kept = tracks[0].on(times[:-1])
    start, length = times[:-1][kept], np.diff(times)[kept]
    _, collective, other, operator = (track.at(start) for track in tracks)
    kernel = pick(others.index, other, NONE)
    if on_device:
        kernel = np.where(other == NONE, pick(collectives.index, collective, NONE), kernel)
        computing, owner = other != NONE, np.where(kernel == NONE, _queued(kernels, start), kernel)
        host = owner == NONE
    else:
        waiting = innermost(named(steps.host, WAITING)).on(start)  # perhaps inside an operator
        computing, owner = (operator != NONE) & ~waiting, kernel
        host = pick(steps.operators.end - steps.operators.start, operator, 0.0) < TINY_S
    slices = places.at(np.where(owner == NONE, start, pick(kernels.launch, owner, 0.0)))
    slices = slices.assign(start=start, seconds=length / (steps.count or 1), kernel=kernel)
    slices = slices.assign(operator=operator, computing=computing, host=host)
    slices["communicating"] = collective != NONE
    exposed = slices.communicating & ~slices.computing
    slices.loc[exposed, ["row", "part", "host"]] = COMMUNICATION, "communication", False
    return slices


def fit(
    slices: pd.DataFrame,
    wanted: Mapping[str, float],
    typical: Mapping[str, float],
    events: np.ndarray,
    on_device: bool,
) -> pd.DataFrame:
    """Scale the slices so that each phase takes the seconds that it takes without the profiler.

    The profiler slows the host at each event that it records, and leaves long operators and kernels
    as they are. So a phase's excess first comes off the host's time, in proportion to `events`,
    which counts them for each slice. Any rest scales the host's time on a GPU, and all on a CPU.
    A phase that is far longer in the mean step than in a `typical` one or here is not stretched.
    The column `corrected` tells by how much each slice has changed.
    """
    seconds, unseen = slices.seconds.to_numpy().copy(), 0.0
    host, phases = slices.host.to_numpy(), slices.phase.to_numpy()
    if set(wanted) == {OTHER}:  # The measurement has not split the step, so it is scaled whole.
        phases = np.full(len(slices), OTHER)
    place = slices.groupby(["site", "part"]).ngroup().to_numpy()
    for phase in {*wanted, *phases}:
        target, inside = wanted.get(phase, 0.0), phases == phase
        total, idle = seconds[inside].sum(), inside & host
        if total > target and idle.any():
            counted = np.bincount(place[inside], events[inside])
            held = np.bincount(place[idle], seconds[idle], len(counted))
            cost = min(MAX_EVENT_S, (total - target) / max(counted.sum(), 1e-9))
            kept = np.clip(1 - cost * counted / np.maximum(held, 1e-12), 0, 1)
            seconds[idle] *= kept[place[idle]]
        usual = MAX_STRETCH * max(total, typical.get(phase, 0))
        reach = target if phase == DATA else min(target, usual)
        scaled = idle if on_device else inside
        if seconds[scaled].any():
            room = max(0, reach - seconds[inside & ~scaled].sum())
            seconds[scaled] *= room / seconds[scaled].sum()
        unseen += max(0, target - seconds[inside].sum())
    rest = {"row": UNSEEN, "part": "unseen", "phase": "", "seconds": unseen, "start": np.inf}
    rest["corrected"] = unseen
    rest |= dict.fromkeys(("site", "kernel", "operator"), NONE)
    rest |= dict.fromkeys(("computing", "communicating", "host"), False)
    slices = slices.assign(seconds=seconds, corrected=abs(seconds - slices.seconds))
    if unseen > 0.01 * sum(wanted.values()):
        slices = pd.concat([slices, pd.DataFrame([rest])], ignore_index=True)
    return slices.assign(seconds=slices.seconds * sum(wanted.values()) / slices.seconds.sum())
