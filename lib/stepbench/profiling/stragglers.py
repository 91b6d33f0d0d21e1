"""Finding a rank that holds up the others. This runs in each rank.

All ranks take equally long, since they wait for each other. So a rank's own work is its step
without the communication that is not hidden, which holds that waiting.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from stepbench import stats
from stepbench.profiling.analysis import Analysis
from stepbench.profiling.causes import Cause
from stepbench.profiling.places import Site
from stepbench.profiling.profile import TIMES
from stepbench.profiling.timeline import COMMUNICATION
from stepbench.profiling.tracks import innermost
from stepbench.timing import lockstep

MIN_SHARE = 0.08  # of the step
MIN_SPREAD_SHARE = 0.3  # on a CPU, if no one place has the excess; cores differ by less
CONFIDENCE = 0.99
PLACES = ["phase", "layer", "line", "code"], ["phase", "line"], ["layer"], ["phase"]

Fields = dict[str, Any]  # of a `Profile`


def own_work(analysis: Analysis) -> np.ndarray:
    """Return the seconds of each recorded step in which this rank did not wait for a collective."""
    slices, count = analysis.slices, analysis.steps.count or 1
    own = slices[slices.row != COMMUNICATION]
    return np.bincount(innermost(analysis.steps.windows).at(own.start), own.seconds * count, count)


def _mean_interval(values: Sequence[float], confidence: float) -> tuple[float, float]:
    return fmean(values), stats.margin(values, confidence)


def _slowest(work: np.ndarray, least_s: float) -> tuple[int, int, float] | None:
    """Return the rank with clearly more work than the others, a typical one, and the excess.

    The mean finds a rank that is slow in some steps. The typical step finds one that is slow in
    all, even if a stall elsewhere has blurred the mean.
    """
    for centre, estimate in ((np.mean, _mean_interval), (np.median, stats.trimmed_interval)):
        order = np.argsort(centre(work, axis=1))
        rank, typical = int(order[-1]), int(order[(len(order) - 2) // 2])
        excess = (work[rank] - np.median(np.delete(work, rank, 0), 0)).tolist()
        if len(excess) > 2:
            size, margin = estimate(excess, CONFIDENCE)
            if size > max(margin, least_s):
                return rank, typical, size
    return None


def _place(slow: Fields, usual: Fields, excess: float) -> dict[str, str] | None:
    """Return the narrowest place that has half of the excess, beyond the rank's speed elsewhere."""
    ours, theirs = (
        pd.DataFrame(each["spent"]).query("phase != 'communication'") for each in (slow, usual)
    )
    for columns in PLACES:
        own, other = (
            ours.groupby(columns)
            .seconds.sum()
            .align(theirs.groupby(columns).seconds.sum(), fill_value=0)
        )
        elsewhere = (own.sum() - own) / (other.sum() - other).clip(lower=1e-9)
        beyond = own - other * elsewhere.clip(lower=1)
        if beyond.max() >= excess / 2:
            return dict(beyond.index.to_frame().iloc[beyond.argmax()])
    return None


def _cause(rank: int, excess: float, slow: Fields, usual: Fields) -> Cause | None:
    cause = Cause(
        kind="straggler", seconds=excess, place="", count=rank, detail=", in all its work"
    )
    if not (found := _place(slow, usual, excess)):
        return (
            None
            if slow["device"] == "cpu" and excess < MIN_SPREAD_SHARE * slow["span_s"]
            else cause
        )
    site = Site(found.get("layer", ""), "", found.get("line", ""), found.get("code", ""))
    cause["detail"] = f", in the phase {found['phase']}" if "phase" in found else ""
    return cause | {"place": site.words, "row": site.layer or site.line}


def of_job(own: Fields, work: np.ndarray, disturbance: float) -> Fields:
    """Return the profile of the rank that holds up the others, or else of rank 0.

    Other work on the machine took that share of the time, and may have taken it from one rank.
    """
    if lockstep.size == 1:
        return own
    every = lockstep.gather({name: own[name] for name in (*TIMES, "device", "spent")})
    files = [{"rank": n} | {name: each[name] for name in TIMES} for n, each in enumerate(every)]
    shown, cause, works = 0, None, np.array(lockstep.gather(work))
    least = max(MIN_SHARE, *lockstep.gather(disturbance))
    talks = all(each["communication_s"] for each in every)
    if talks and (slowest := _slowest(works, least * every[0]["span_s"])):
        rank, typical, excess = slowest
        if cause := _cause(rank, excess, every[rank], every[typical]):
            shown = rank
    found = lockstep.gather(own if lockstep.rank == shown else {})[shown]
    return found | {
        "files": files,
        "rank": shown,
        "causes": found["causes"] + [cause] * bool(cause),
    }
