"""Making one result of what each rank has found. This runs in a worker."""

import gc
import socket
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import Any, TypeVar

import torch

from stepbench.schema import CaseFields, Rank
from stepbench.timing import lockstep

SPLIT_SAMPLES = "model parallel"
UNCOUNTED = "the ranks work on the same samples together, so the throughput is not known"
INDEPENDENT = "no collective ran in the counted steps, so the ranks may each train on their own"

Fields = TypeVar("Fields", bound=Mapping[str, Any])


def _total(counts: Sequence[Any]) -> Any:
    return None if None in counts else sum(counts)


def _by_name(combine: Callable[[list[float]], float], found: Sequence[dict[str, float]]) -> Any:
    names = dict.fromkeys(name for each in found for name in each)
    return {name: combine([each[name] for each in found if name in each]) for name in names}


def _mean_phases(found: Sequence[dict[str, float]]) -> Any:
    return _by_name(lambda times: sum(times) / len(found), found)


# How the ranks' values of a field become the job's. Any other field is that of rank 0.
RULES: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("flops", "model_flops", "tokens", "items"), _total),
    **dict.fromkeys(("phases", "mean_phases", "loop_phases", "shares"), _mean_phases),
    **dict.fromkeys(("phases_match", "can_pause"), all),
    "nan": any,
    "disturbance": max,
    "build_s": fmean,
    "peak_memory": lambda peaks: max(filter(None, peaks), default=None),
    "finite": lambda found: False if False in found else found[0],
    "notes": lambda found: list(dict.fromkeys(note for each in found for note in each)),
    "needs": partial(_by_name, sum),
    "room": partial(_by_name, min),
}


def parallelism() -> str | None:
    """Name the wrapper through which the ranks share their model, if they have one."""
    things = gc.get_objects()
    names = {kind: {base.__name__ for base in kind.__mro__} for kind in set(map(type, things))}
    live = set().union(*names.values())
    sharded = bool(live & {"FSDPModule", "FullyShardedDataParallel"})
    split = (t.placements for t in things if "DTensor" in names[type(t)] and "_is_param" in vars(t))
    cuts = {sum(not each.is_replicate() for each in placements) for placements in split}
    if "_PipelineStageBase" in live or max(cuts, default=0) > sharded:
        return SPLIT_SAMPLES
    return "FSDP" if sharded else "DDP" if "DistributedDataParallel" in live else None


def combined(own: Fields) -> Fields:
    """Return the job's fields, of which every rank gives its `own`."""
    if lockstep.size == 1:
        return own
    every = lockstep.gather(own)
    whole: Any = dict(every[0])
    for name in RULES.keys() & whole.keys():
        whole[name] = RULES[name]([each[name] for each in every if name in each])
    if "loop_phases" in whole:
        whole["rank_phases"] = [each["loop_phases"] for each in every]
    if (counts := whole.keys() & {"items", "tokens"}) and parallelism() == SPLIT_SAMPLES:
        whole |= dict.fromkeys(counts)
    return whole  # type: ignore[no-any-return]


def place_of(device: str) -> tuple[str, str]:
    """Return the machine, and what tells this device from the others in it."""
    card = torch.cuda.get_device_properties(device).uuid if device.startswith("cuda") else device
    return socket.gethostname(), str(card)


def case(own: CaseFields) -> CaseFields:
    """Return a whole case, with what it holds of each rank."""
    if lockstep.size == 1:
        return own
    whole = combined(own)
    whole["ranks"] = lockstep.gather(
        Rank(device=own["device"], peak_memory=own["peak_memory"], sensors=own["sensors"])
    )
    whole["machines"] = len(set(lockstep.gather(socket.gethostname())))
    whole["parallel"] = parallelism() or ("collectives" if "collectives" in own else "independent")
    if whole["parallel"] == SPLIT_SAMPLES:
        whole["notes"].append(UNCOUNTED)
    elif whole["parallel"] == "independent" and "script" in own and own["script"]["trains"]:
        whole["notes"].append(INDEPENDENT)
    return whole
