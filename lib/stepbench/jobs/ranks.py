"""One rank's part in a case of a workload that is a function. A script sets up its own ranks."""

import gc
import os
from contextlib import nullcontext
from statistics import median

import torch
import torch.distributed as dist

from stepbench.errors import InputError, Unsupported
from stepbench.jobs import case, gathering
from stepbench.processes import child
from stepbench.schema import CaseFields
from stepbench.timing import devices, flags, lockstep, replicas, sampling, turns
from stepbench.timing.clock import Clock, Step


def _trains(thing: object) -> bool:
    if issubclass(type(thing), torch.nn.Parameter):
        return getattr(thing, "grad", None) is not None
    return issubclass(type(thing), torch.optim.Optimizer) and bool(getattr(thing, "state", None))


def _probe(clock: Clock, step: Step, rounds: int) -> dict[str, list[float]]:
    """Time, in turns, the real step, the step without communication, and rank 0 alone."""
    lone = (lambda: None) if lockstep.rank else step

    def time(name: str) -> float:
        with nullcontext() if name == "together" else replicas.apart():
            return sampling.stored(clock.total(lone if name == "alone" else step))

    return turns.take(["together", "apart", "alone"], time, rounds)


def _join(device: str) -> None:
    """Join the process group on this rank's GPU, if any."""
    if device.partition(":")[0] in ("mps", "xpu"):
        raise Unsupported(f"several workers need CUDA or the CPU, not {device}")
    backend, devices.offset = "gloo", int(os.environ["LOCAL_RANK"])
    if device != "cpu" and torch.cuda.is_available():
        index = devices.offset + int(device.partition(":")[2] or 0)
        if index < torch.cuda.device_count():
            torch.cuda.set_device(index)
        elif device.startswith("cuda"):
            raise Unsupported(
                f"it needs cuda:{index}, and there are {torch.cuda.device_count()} GPUs"
            )
        backend = "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, timeout=lockstep.FOREVER)


def run(payload: bytes, seconds: float, device: str, sharing_threads: int) -> CaseFields:
    """Measure the case. That many ranks divide the threads that one process would have."""
    flags.apply({"threads": max(1, torch.get_num_threads() // sharing_threads)})
    _join(device)
    child.seed(lockstep.rank)  # Other data on each. DDP copies rank 0's weights.
    own, built = case.observe(payload, seconds)
    whole, things = gathering.case(own), gc.get_objects()
    cards = [
        each for each in lockstep.gather(gathering.place_of(own["device"])) if each[1] != "cpu"
    ]
    if len(set(cards)) < len(cards):
        raise Unsupported("two workers used one GPU; ask for no more workers than there are GPUs")
    independent, whole["probe"] = whole["parallel"] == "independent", None
    if independent and any(map(_trains, things)):
        raise InputError(
            "the workers trained on their own, and shared no gradients; in the workload, write "
            "model = sb.replicate(model)"
        )
    # A rank can run alone only if nothing but a replica communicates.
    replicated = "collectives" not in own and replicas.Replica in set(map(type, things))
    if lockstep.agreed(independent or replicated):
        rounds = seconds / 3 / median(own["samples"])
        whole["probe"] = probe = _probe(
            built.clock, built.step, 2 * max(2, min(100, int(rounds / 2)))
        )
        if independent:
            del probe["apart"]
    return whole
