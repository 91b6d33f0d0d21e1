"""What a worker records of one side for the check. It holds arrays only, and needs no torch."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

EPSILONS = {"float64": 2**-52, "float32": 2**-23, "float16": 2**-10, "bfloat16": 2**-7}


def epsilon(*dtypes: str) -> float:
    """The spacing of numbers near 1 in the coarsest of these dtypes."""
    return max(EPSILONS.get(dtype, EPSILONS["bfloat16"]) for dtype in dtypes)


class Plan(NamedTuple):
    """How to trace a side. The baseline's first trace decides `steps` and `large_from`."""

    steps: int | None = None
    large_from: int | None = None  # the step from which gradients are made large enough to clip
    driven: bool = True  # whether the update is fed test gradients in place of the real ones
    jitter: float = 0.0  # a relative disturbance of the parameters, as rounding would make
    calm: bool = False  # whether normalisation layers are shifted to where they amplify less
    masks: bool = True  # whether dropout draws masks, or only scales
    brief: bool = False  # a long trace, of a few elements' updates
    untouched: bool = False  # Nothing is changed, so a script may keep the network.


class Returned(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    values: np.ndarray


class Schedule(NamedTuple):
    """The schedulers of one parameter group."""

    name: str
    settings: dict[str, Any]
    advanced: int  # how often they were stepped in the trace and the counted step after it
    rates: np.ndarray  # from two steps after the trace on, if they are stepped every time
    complete: bool  # whether `rates` reach as far as the settings do


class Copy(NamedTuple):
    """Another tensor that follows a parameter, sampled after the last step."""

    dtype: str
    values: np.ndarray
    average: bool  # False if it is only the parameter as it was at one step


@dataclass(eq=False)
class Tracked:
    """The record of a parameter or buffer, by step. `values` starts with the initial value."""

    name: str  # empty outside a module
    shape: tuple[int, ...]
    dtype: str
    values: list[np.ndarray]  # sampled elements
    gradients: list[np.ndarray] = field(default_factory=list)  # folded, as backward() left them
    received: list[np.ndarray | None] = field(default_factory=list)  # as an optimizer saw them
    settings: list[dict[str, Any] | None] = field(default_factory=list)
    fed: set[str] = field(default_factory=set)  # the gradients it got: "test", "real" or both
    sets_rate: bool = False  # whether the step assigns its group's learning rate
    schedule: Schedule | None = None
    copies: list[Copy] = field(default_factory=list)
    rank: int | None = None  # if there are several

    @property
    def label(self) -> str:
        name = self.name or f"a parameter of shape {self.shape}"
        return name if self.rank is None else f"{name} on rank {self.rank}"

    @property
    def updates(self) -> np.ndarray:
        return np.diff(self.values, axis=0)

    @property
    def moved(self) -> bool:
        return any((values != self.values[0]).any() for values in self.values[1:])

    @property
    def has_gradient(self) -> bool:
        return any(gradient.any() for gradient in self.gradients)


class Trace(NamedTuple):
    results: list[dict[str, Returned]]
    parameters: list[Tracked]
    buffers: list[Tracked]
    precisions: list[str]  # all that its operations used
    plan: Plan = Plan()
    accumulating: bool = False  # It has an optimizer, and was still adding up gradients for it.
    dropouts: tuple[tuple[float, int], ...] = ()  # each mask's rate and size in the first step
    normalises: bool = False  # whether a calm plan would alter it
    clips: tuple[str, ...] = ()  # the limits that it gave torch's functions for clipping
    step_s: float = 0.0  # with the cost of recording

    @property
    def trains(self) -> bool:
        return any(parameter.moved for parameter in self.parameters)

    @property
    def driven(self) -> bool:
        return any("test" in parameter.fed for parameter in self.parameters)
