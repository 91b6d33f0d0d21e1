"""What is known of a step after following it. Reading this needs no torch."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stepbench.prediction import batches


class Operation(NamedTuple):
    kind: str
    backward: bool
    flops: int
    bytes: int


@dataclass
class Work:
    operations: dict[Operation, float]  # how often each runs in a step
    transferred: int  # the bytes that its `transfer` phase sends to the device
    dtype: str | None  # of most of its FLOPs
    tf32: bool  # for convolutions, or for products if it has no convolution
    trains: bool
    convolves: bool
    channels_last: bool
    tokens: int | None
    items: float | None
    held: Any  # an array of the fixed bytes, and those that grow with the batch, at each moment
    unknown: list[str]  # operations of a sort that no calibration has
    compiled: bool
    notes: list[str]
    words: str = ""  # what the step is, and what was assumed about it
    parts: int = 1  # in which a script takes the `items` of a step; its batch is one of them
    mixed: bool = False  # whether many of its FLOPs are not in `dtype`
    tf32_products: bool = False
    peaks: dict[float, int] = field(default_factory=dict)  # by samples, at each batch followed
    real: bool = False  # whether it needed its values, and so ran at full size
    steady: bool = False  # whether later steps do the second one's work, in no more memory

    @property
    def peak_memory(self) -> int:
        return int(self.held.sum(1).max())

    def largest_batch(self, room: float) -> int | None:
        """Return the largest batch whose tensors fit in so many bytes, if the batch is known."""
        if len(self.peaks) > 1:
            return int(found) if (found := batches.largest(self.peaks, room)) < math.inf else None
        fixed, growing = self.held.T
        if not (self.items and (grows := growing > 0).any()):
            return None
        if fixed.max() > room:
            return 0
        return int(((room - fixed[grows]) / growing[grows]).min() * self.items / self.parts)
