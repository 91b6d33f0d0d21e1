"""Following a workload's steps in a worker, to list their operations and their memory."""

import gc
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from stepbench import host
from stepbench.jobs.built import build_step
from stepbench.prediction import as_cuda
from stepbench.prediction.footprint import CARD, Footprint, place_of
from stepbench.prediction.hollow import Hollow
from stepbench.prediction.kinds import kind_of
from stepbench.prediction.subject import Subject
from stepbench.prediction.work import Operation, Work
from stepbench.processes import child
from stepbench.processes.packing import unpack
from stepbench.timing import census, phases
from stepbench.timing.clock import Loop

STEPS = 8  # after the first, which makes the optimizer's state
MANY_OPERATIONS = 10_000  # A step with more is followed twice only.
BACKWARD_SHARE = 0.2  # A step with less, such as one with a frozen backbone, is like inference.
ONE_TYPE = 0.9  # A step with less of its FLOPs in one number type mixes them.
FREE = "empty", "_unsafe_view", "_local_scalar_dense", "lift_fresh"  # These start no kernel.


class Listing(census.Census):
    """A census that also keeps each operation's kind, FLOPs and bytes."""

    reads_masks = False  # They may be hollow.

    def __init__(self, footprint: Footprint | None, room: float) -> None:
        super().__init__()
        self.footprint, self.room, self.counted = footprint, room, 0
        self.operations: Counter[Operation] = Counter()
        self.channels_last = False

    def _count_traffic(self, func: Any, args: Any, kwargs: Any, out: Any) -> None:
        name, before = func.overloadpacket.__name__, self.bytes
        super()._count_traffic(func, args, kwargs, out)
        inputs, outputs = census.tensors_in((args, *kwargs.values())), census.tensors_in(out)
        if self.footprint:
            self.footprint.note(name, inputs, outputs)
        if self.room < math.inf and host.available_memory() < self.room:
            raise MemoryError
        flops, self.counted = self.flops.total() - self.counted, self.flops.total()
        if any(word in name for word in FREE) or all(t.ndim == 0 for t in (*inputs, *outputs)):
            return
        kind = kind_of(name, args, kwargs, out) if func.namespace == "aten" else "unknown"
        if kind == "unknown":
            self.uncounted.add(name)
        if "attention" in name and any(each is True for each in args):
            flops //= 2  # A causal kernel skips the masked half.
        if name == "convolution" and args[1].ndim == 4:
            self.channels_last |= not args[1].is_contiguous()
        elif name == "convolution":
            self.uncounted.add(f"{args[1].ndim - 2}-D convolutions")
        backward = torch._C._current_autograd_node() is not None
        self.operations[Operation(kind, backward, flops, self.bytes - before)] += 1


def _weights() -> list[torch.Tensor]:
    modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]
    as_cuda.compiled.extend(each for each in modules if type(each).__name__ == "OptimizedModule")
    held = [t for each in modules for t in (*each._parameters.values(), *each._buffers.values())]
    return [
        each
        for each in held
        if each is not None and each.layout == torch.strided and not nn.parameter.is_lazy(each)
    ]


def listed(
    build: Callable[..., Any],
    params: Mapping[str, Any],
    hollow: Hollow | None,
    brief: bool = False,
    steady: bool = False,
) -> Work:
    """List a step. Without `hollow` it is really computed. `brief` leaves out its memory.

    `steady` says that its second step is known to be like all later ones.
    """
    as_cuda.install()
    child.seed(0)
    footprint, counts, moved = None if brief else Footprint(), list[Listing](), 0
    room = math.inf if hollow else host.available_memory() / 10
    with as_cuda.OnTheCpu() as placing, hollow or nullcontext():
        step = build_step(build, params)
        if hollow:
            hollow.start_steps()
        if footprint:
            tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor)
            footprint.hold(_weights(), [each for each in tensors if place_of(each) == CARD])
        placing.stepping, subject = True, Subject()
        steps = 1 if brief else 2 if steady or getattr(step, "uniform", False) else 1 + STEPS
        while len(counts) < steps:
            if footprint:
                footprint.start_step()
            counts.append(listing := Listing(footprint, room))
            with phases.recording(lambda: placing.moved) as marks, subject.watching():
                totals = census.take(step, lambda: listing)
            moved = round(phases.split(marks, lambda a, b: b - a, 0).get("transfer", 0))
            if listing.ops > MANY_OPERATIONS or not hollow:
                steps = min(steps, 3)
    followed = counts[-max(1, steps - 1) :]
    total = sum((each.operations for each in followed), Counter[Operation]())
    assumed = getattr(step, "assumed", {}).items()
    notes = [f"made up for its {it}: {how}" for it, how in assumed if it != "optimizer"]
    notes += getattr(step, "notes", [])
    if differ := any(each.operations != listing.operations for each in followed):
        notes.append(f"its steps differ, so this is the mean of steps 2 to {steps}")
    unknown = {name for each in followed for name in each.uncounted}
    if placing.recurrent:
        unknown.add("recurrent layers")
    rows, items = subject.shape.partition("x")[0], getattr(step, "items", params.get("batch"))
    accumulates = isinstance(step, Loop) and rows != str(items)
    cost = Counter[bool]()
    for operation, times in total.items():
        cost[operation.backward] += times * (operation.flops or 1)
    flags = torch.backends.cudnn.conv if totals["convolves"] else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    return Work(
        operations={operation: n / len(followed) for operation, n in total.items()},
        transferred=moved,
        dtype=totals["dtype"],
        tf32=flags.fp32_precision == "tf32",
        trains=cost[True] > BACKWARD_SHARE * cost.total(),
        convolves=totals["convolves"],
        channels_last=listing.channels_last,
        tokens=totals["tokens"],
        items=items,
        held=footprint.timeline() if footprint else None,
        unknown=sorted(unknown),
        steady=bool(footprint and not differ and footprint.peaks_early()),
        compiled=bool(as_cuda.compiled),
        notes=notes,
        words=subject.words(step, len(counts), cost[True] > 0, totals["dtype"]),
        parts=subject.passes(len(counts)) if accumulates else 1,
        mixed=max(listing.flops.values(), default=0) < ONE_TYPE * listing.flops.total(),
        tf32_products=torch.backends.cuda.matmul.fp32_precision == "tf32",
    )


def follow(payload: bytes, answer: float | None, steady: bool = False) -> tuple[Work, int]:
    """Return a workload's work, and how often it read a value, for which it got `answer`.

    Without an answer, its steps are really computed.
    """
    as_cuda.install()
    with as_cuda.OnTheCpu():
        build, params = unpack(payload)
    hollow = None if answer is None else Hollow(answer)
    return listed(build, params, hollow, steady=steady), hollow.reads if hollow else 0


@contextmanager
def as_on_a_card(hollow: bool) -> Iterator[None]:
    """Run a script's first steps, which show what a step is, the way that it is then followed."""
    as_cuda.install()
    with as_cuda.OnTheCpu(), Hollow() if hollow else nullcontext():
        yield


def families(models: list[str]) -> dict[str, str]:
    """Return the module that defines each model, for those of torchvision and timm and our GPT.

    The names come from result files, so one such as `file.py:build` must never be built.
    """
    from stepbench.workloads import transformer, zoo

    timm, found = find_spec("timm") and import_module("timm"), {}
    for name in models:
        bare = name.removeprefix(zoo.TIMM)
        if name in transformer.SIZES:
            found[name] = "gpt"
        elif name in zoo.torchvision_models():
            found[name] = import_module("torchvision").models.get_model_builder(name).__module__
        elif timm and re.fullmatch(r"\w+", bare) and timm.is_model(bare):
            found[name] = timm.model_entrypoint(bare).__module__
    return {name: module.rpartition(".")[2] for name, module in found.items()}


def built_in(params: dict[str, Any], before_torch_2: bool) -> Work:
    """Return the work of a measured case, whose model `families` has accepted."""
    from stepbench.workloads import cnn, transformer, zoo

    if params["model"].startswith(zoo.TIMM):
        import_module("timm.layers").set_fused_attn(not before_torch_2)
    build = transformer.build if params["model"] in transformer.SIZES else cnn.build
    return listed(build, params | {"device": "cpu"}, Hollow(), brief=True)
