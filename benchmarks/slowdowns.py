"""`Profile.against`: whether a planted slowdown comes first, and identical code lists nothing."""

import time
from collections.abc import Callable, Iterator

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stepbench as sb
from common import Result

TRIALS, SAME_TRIALS, SHARE = 5, 20, 0.25
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# What must be in the first row's name, phase or kernel.
PLANTED = {"layer": "Slow", "line": "a slow line", "sync": "a read", "loader": "data"}


class Slow(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + 0 * x.detach().flatten(1).sort().values.view_as(x)


def build(planted: str = "", delay: float = 0.0) -> Callable[[], object]:
    def collate(samples: list[object]) -> object:
        if planted == "loader":
            time.sleep(delay)
        return torch.utils.data.default_collate(samples)

    layers = [
        nn.Conv2d(3, 32, 3),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3, 2),
        nn.BatchNorm2d(64),
        nn.ReLU(),
    ]
    layers += [Slow()] * (planted == "layer") + [nn.Conv2d(64, 64, 3), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.to(DEVICE).parameters())
    data = TensorDataset(torch.randn(1024, 3, 32, 32), torch.randint(10, (1024,)))
    loader = DataLoader(data, 32, collate_fn=collate)
    batches = (batch for _ in range(10**6) for batch in loader)

    def step() -> object:
        with sb.phase("data"):
            x, y = next(batches)
        optimizer.zero_grad()
        output = model(x.to(DEVICE))
        if planted == "line":
            time.sleep(delay)  # a slow line
        if planted == "sync":
            _ = [v.item() for _ in range(8) for v in output.flatten()]  # a read
        nn.functional.cross_entropy(output, y.to(DEVICE)).backward()
        return optimizer.step()

    return step


def causes() -> Iterator[Result]:
    """A sleep takes a quarter of the step. Each trial profiles both sides anew."""
    delay = SHARE * sb.measure(build).loop
    for planted, word in PLANTED.items():
        first = 0
        for _ in range(TRIALS):
            new = sb.profile(build, params={"planted": planted, "delay": delay})
            rows = new.against(sb.profile(build))[:1]
            first += word in " ".join([*rows.name, *rows.phase])
        yield Result(
            f"a slow {planted} comes first", "always", f"{first} of {TRIALS}", first == TRIALS
        )
    listing = 0
    for _ in range(SAME_TRIALS):
        rows = sb.profile(build).against(sb.profile(build))
        if len(rows):
            listing += 1
            print(rows.to_string())  # The log then shows which row it was.
    yield Result("identical code lists a row", "never", f"{listing} of {SAME_TRIALS}", not listing)


BENCHMARKS = {"slowdowns": causes}
