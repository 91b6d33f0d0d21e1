"""Making a DataLoader give the same batches on both sides, whatever its number of workers."""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.utils.data import RandomSampler, Subset
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from stepbench.processes import child


def _seed(index: Any) -> None:
    value = zlib.crc32(repr(index).encode())
    child.seed_host(value)
    torch.default_generator.manual_seed(value)


def _sample(dataset: Any, index: Any) -> Any:
    """Read a sample whose random augmentations depend on its index alone."""
    _seed(index)
    return dataset[index]


def _reads_whole_batches(dataset: Any) -> bool:
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return hasattr(dataset, "__getitems__")


@contextmanager
def alike() -> Iterator[None]:
    """Seed each sample by its index, and each shuffle alike, inside this block."""
    plain_fetch: Any = _MapDatasetFetcher.fetch
    plain_shuffle = RandomSampler.__iter__

    def fetch(self: Any, indices: Any) -> Any:
        states = random.getstate(), np.random.get_state(), vars(np.random.bit_generator)["randbits"]
        with torch.random.fork_rng(devices=[]):
            try:
                if self.auto_collation and not _reads_whole_batches(self.dataset):
                    return self.collate_fn([_sample(self.dataset, index) for index in indices])
                _seed(indices)
                return plain_fetch(self, indices)
            finally:
                random.setstate(states[0])
                np.random.set_state(states[1])
                vars(np.random.bit_generator)["randbits"] = states[2]

    def shuffle(self: Any) -> Iterator[int]:
        if self.generator is None:
            self.generator = torch.Generator().manual_seed(0)
        return plain_shuffle(self)

    with (
        patch.object(_MapDatasetFetcher, "fetch", fetch),
        patch.object(RandomSampler, "__iter__", shuffle),
    ):
        yield
