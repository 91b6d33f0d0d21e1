"""Following the memory that a step's tensors would take, and how much grows with the batch."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

ALIGNMENT = 512  # CUDA's allocator rounds up to this.
CARD, HOST = "card", "host"


@dataclass
class Block:
    size: int
    fixed: bool  # Its size is the same at any batch.
    place: str | None  # where the workload has put it, if it has said so
    views: set[tuple[int, int]] | None  # the parts in use, if it is older than the steps

    def on_the_card(self) -> tuple[int, bool]:
        """Return its bytes there, and whether they are fixed.

        A tensor of which a step reads only a part is a data set. It is on the host, and only the
        batch counts, unless the workload has put it on the card.
        """
        used = self.size if self.views is None else sum(size for _, size in self.views)
        if self.place == HOST:
            return 0, True
        if self.fixed or (self.place == CARD and used < self.size / 2):
            return self.size, True
        return self.size if self.place == CARD else min(self.size, used), False


def place_of(tensor: Tensor) -> str | None:
    return vars(tensor.untyped_storage()).get("place") if tensor.layout == torch.strided else None


def put(tensor: Tensor, place: str) -> Tensor:
    if tensor.layout == torch.strided:
        (facts := vars(tensor.untyped_storage()))["place"] = place
        if "block" in facts:
            facts["block"].place = place
    return tensor


def note_loaded(tensor: Tensor) -> None:
    """Note a batch that was made unseen. It takes memory from its first use until it is freed."""
    if tensor.layout == torch.strided and tensor._base is None:
        vars(tensor.untyped_storage())["loaded"] = True


@dataclass
class Footprint:
    """A tensor is fixed if it is a weight, a weight's gradient, or computed from those alone."""

    shapes: set[tuple[int, ...]] = field(default_factory=set)
    resident: list[Block] = field(default_factory=list)
    changes: list[tuple[Block, int]] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)  # the number of changes before each step

    def hold(self, weights: Iterable[Tensor], others: Iterable[Tensor]) -> None:
        """Take note of the weights, and of the other tensors that the set-up put on the card."""
        for weight in weights:
            self.shapes.add(tuple(sorted(weight.shape)))
            self._block(weight).fixed = True
        for tensor in others:
            self._block(tensor)

    def start_step(self) -> None:
        self.starts.append(len(self.changes))
        for block in self.resident:
            block.views = set()

    def _block(self, tensor: Tensor, new: bool = False) -> Block:
        storage = tensor.untyped_storage()
        if (block := vars(storage).get("block")) is None:
            new |= "loaded" in vars(storage)
            block = Block(storage.nbytes(), False, place_of(tensor), None if new else set())
            vars(storage)["block"] = block
            if new:
                self.changes.append((block, 1))
            else:
                self.resident.append(block)
            weakref.finalize(storage, self.changes.append, (block, -1)).atexit = False
        return block

    def note(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        dense = [t for t in inputs if t.layout == torch.strided]
        used = [self._block(t).fixed or t.numel() == 1 for t in dense]
        for tensor in dense[name in ("index", "index_select") :]:  # These read only some rows.
            if (views := self._block(tensor).views) is not None:
                views.add((int(tensor.storage_offset()), tensor.nbytes))
        backward = torch._C._current_autograd_node() is not None
        for tensor in outputs:
            if tensor.layout == torch.strided and "block" not in vars(tensor.untyped_storage()):
                from_weights = any(t.numel() > 1 for t in inputs) and all(used)
                gradient = backward and tuple(sorted(tensor.shape)) in self.shapes
                self._block(tensor, new=True).fixed = from_weights or gradient

    def timeline(self) -> NDArray[np.int64]:
        """Return the fixed and the growing bytes after each allocation and release."""
        events = [(block, 1) for block in self.resident] + self.changes
        steps = np.zeros((len(events) + 1, 2), np.int64)
        for row, (block, sign) in zip(steps, events, strict=False):
            size, fixed = block.on_the_card()
            row[int(not fixed)] = sign * -(-size // ALIGNMENT) * ALIGNMENT
        return steps.cumsum(0)

    def peaks_early(self) -> bool:
        """Whether no step needs more memory than the second."""
        held = self.timeline().sum(1)[len(self.resident) :]
        peaks = [part.max(initial=0) for part in np.split(held, self.starts[1:])]
        return all(peak <= peaks[1] for peak in peaks[2:])
