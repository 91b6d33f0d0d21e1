"""Replaying a step as a CUDA graph, which launches all its kernels with one call from the host."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from stepbench.errors import StepbenchError, Unsupported
from stepbench.timing.clock import Step

WARM_UP_STEPS = 3


def adam(
    parameters: Iterable[Tensor], lr: float, device: torch.device, graph: bool = False
) -> torch.optim.Adam:
    """Return Adam, which on CUDA is the same fused kernel with and without a graph.

    The unfused Adam that a graph can capture corrects its bias in float32, even for float64.
    """
    return torch.optim.Adam(parameters, lr, fused=device.type == "cuda" or None, capturable=graph)


def replayed(step: Step, device: torch.device, optimizer: torch.optim.Adam | None = None) -> Step:
    """Capture `step`, and return a step that replays it.

    The step must read no value from the device, and take its inputs from the same tensors each
    time. If it trains, `optimizer` is its `adam`, which has not been stepped yet. The first replay
    is then the first update, so that the check of results can hold it against the eager step.
    """
    if device.type != "cuda":
        raise Unsupported(f"a CUDA graph needs a CUDA device, not {device}; leave graph at False")
    groups = optimizer.param_groups if optimizer else []
    weights = [(each, each.detach().clone()) for group in groups for each in group["params"]]
    graph, result = _capture(step)
    for weight, start in weights:  # In place, since the graph holds their addresses.
        weight.detach().copy_(start)
    for state in optimizer.state.values() if optimizer else ():
        for value in state.values():
            value.zero_()
    # A result that a replay does not write must not pass for one that it computed.
    with torch.inference_mode():
        tree_map_only(Tensor, lambda t: t.fill_(torch.nan if t.is_floating_point() else -1), result)

    def replay() -> Any:
        graph.replay()
        return tree_map_only(Tensor, Tensor.clone, result)  # The next replay overwrites it.

    # This keeps the step's tensors alive, and is what a census counts: a replay dispatches nothing.
    vars(replay).update(uncaptured=step)
    return replay


def _capture(step: Step) -> tuple[torch.cuda.CUDAGraph, Any]:
    """Warm the step up, which compiles kernels and makes the optimizer's state, and capture it."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    # The outer block restores the stream, which torch does not do after a capture that failed.
    with torch.cuda.stream(stream), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
        for _ in range(WARM_UP_STEPS):
            step()
        try:
            with torch.cuda.graph(graph, stream=stream):
                result = step()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            # Ending a broken capture raises an error of its own, which hides the first one.
            cause = str(error.__context__ or error).partition("\n")[0]
            raise StepbenchError(
                f"the step could not be captured as a CUDA graph ({cause}); it must not read a "
                "value from the device or copy one from the host, or else leave graph at False"
            ) from error
    return graph, result
