"""An ordinary training script that knows nothing of stepbench, with five kinds of loop."""

import argparse
import itertools
import time
from collections.abc import Callable, Iterator

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

CLASSES = 16


class SlowBatches(Dataset):
    """Whole batches, each of which takes a while to arrive, as from network storage."""

    def __init__(self, batch: int, width: int, seconds: float) -> None:
        self.inputs, self.labels = torch.randn(batch, width), torch.randint(CLASSES, (batch,))
        self.seconds = seconds

    def __len__(self) -> int:
        return 10**7

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        time.sleep(self.seconds)
        return self.inputs.roll(index, 0), self.labels.roll(index)


def _batches(
    device: str, batch: int, width: int, wait: float, queue: int
) -> Iterator[list[torch.Tensor]]:
    if wait:
        loader = DataLoader(
            SlowBatches(batch, width, wait), None, num_workers=2, prefetch_factor=queue // 2
        )
        return ([tensor.to(device) for tensor in pair] for pair in loader)
    inputs = torch.randn(4, batch, width, device=device)
    labels = torch.randint(CLASSES, (4, batch), device=device)
    return itertools.cycle(zip(inputs, labels, strict=True))


def build(
    device: str,
    width: int,
    batch: int,
    layers: int,
    wait: float = 0,
    evaluate: int = 0,
    queue: int = 4,
    pause: float = 0,
) -> Callable[[], torch.Tensor]:
    """Return the step of an MLP.

    With `wait`, each batch takes a loader's worker so many seconds. With `evaluate`, each step of
    that number ends with ten forward passes whose results are read. With `pause`, each step also
    sleeps for so long, and the first until the workers have filled their `queue`.
    """
    torch.manual_seed(0)
    hidden = [nn.Linear(width, width, device=device) for _ in range(layers)]
    blocks = (part for layer in hidden for part in (layer, nn.Tanh()))
    model = nn.Sequential(*blocks, nn.Linear(width, CLASSES, device=device))
    optimizer = torch.optim.Adam(model.parameters(), 1e-5)
    batches, numbers = _batches(device, batch, width, wait, queue), itertools.count(1)
    pauses = itertools.chain([wait * queue / 2], itertools.repeat(pause))

    def step() -> torch.Tensor:
        inputs, labels = next(batches)
        if pause:
            time.sleep(next(pauses))
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        if evaluate and next(numbers) % evaluate == 0:
            with torch.no_grad():
                for _ in range(10):
                    model(inputs).mean().item()
        return loss.detach()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", required=True)
    for name in ("width", "batch", "layers"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--wait", type=float, default=0)
    parser.add_argument("--evaluate", type=int, default=0)
    parser.add_argument("--queue", type=int, default=4)
    parser.add_argument("--pause", type=float, default=0)
    step = build(**vars(parser.parse_args()))
    for _ in range(10**6):
        step()


if __name__ == "__main__":
    main()
