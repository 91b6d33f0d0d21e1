"""One step of a torchvision classification model on random images."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from stepbench import names, phase
from stepbench.errors import InputError, choose, whole_number
from stepbench.timing import machine
from stepbench.timing.clock import Step
from stepbench.timing.replicas import replicate
from stepbench.workloads.precision import Precision, select

CLASSES = 1000
MOST_BATCH = 2**20
MOST_SIZE = 2**14

# The 32 models of pytorch-gpu-benchmark.
CLASSIC = (
    *(f"mnasnet{width}" for width in ("0_5", "0_75", "1_0", "1_3")),
    *(f"resnet{depth}" for depth in (18, 34, 50, 101, 152)),
    *("resnext50_32x4d", "resnext101_32x8d", "wide_resnet50_2", "wide_resnet101_2"),
    *(f"densenet{depth}" for depth in (121, 161, 169, 201)),
    *("squeezenet1_0", "squeezenet1_1"),
    *(f"vgg{depth}{norm}" for depth in (11, 13, 16, 19) for norm in ("", "_bn")),
    "mobilenet_v2",
    *(f"shufflenet_v2_x{width}" for width in ("0_5", "1_0", "1_5", "2_0")),
)


@cache
def models() -> list[str]:
    import torchvision  # It takes seconds, which a replay need not spend.

    return list(torchvision.models.list_models(module=torchvision.models))


def default_size(model: str) -> int:
    return 299 if model == "inception_v3" else 224


def options(model: str, size: int) -> dict[str, Any]:
    if model.startswith("vit_"):
        return {"image_size": size}
    if model == "maxvit_t":
        return {"input_size": (size, size)}
    if model in ("googlenet", "inception_v3"):
        return {"init_weights": True}  # their default, which warns unless it is spelt out
    return {}


def build(
    model: str = "resnet50",
    mode: str = "train",
    precision: str = "fp32",
    batch: int = 12,
    size: int | None = None,
    device: str = "auto",
    cudnn_benchmark: bool = True,
) -> Step:
    """The step copies a batch from unpinned host memory, then does what `mode` asks.

    `infer` is a forward pass without autograd; `fwd-bwd` adds the loss and its gradients; `train`
    adds momentum SGD. The defaults are the published protocol's.
    """
    torch.backends.cudnn.benchmark = cudnn_benchmark
    numbers = Precision(precision, select(device))
    wrap = None if mode == "infer" else replicate
    return assemble(model, mode, numbers, batch, size or default_size(model), wrap)


def classic(
    model: str, mode: str, precision: str, batch: int, classes: int, gpus: int, device: str
) -> Step:
    """As pytorch-gpu-benchmark runs it: torch's default for TF32, and `DataParallel`."""
    numbers = Precision(precision, select(device))
    torch.backends.cudnn.benchmark = torch.backends.cudnn.allow_tf32 = True
    wrap = partial(torch.nn.DataParallel, device_ids=range(gpus)) if gpus > 1 else None
    return assemble(model, mode, numbers, batch * gpus, 224, wrap, classes)


def assemble(
    model: str,
    mode: str,
    numbers: Precision,
    batch: int,
    size: int,
    wrap: Callable[[torch.nn.Module], torch.nn.Module] | None = None,
    classes: int = CLASSES,
) -> Step:
    import torchvision

    choose("mode", mode, names.MODES)
    target = numbers.device
    network = torchvision.models.get_model(model, **options(model, size))
    network.to(target, numbers.storage).train(mode != "infer")
    network = wrap(network) if wrap else network
    images = torch.randn(batch, 3, size, size, device="cpu").to(numbers.storage)
    labels = torch.randint(classes, (batch,), device=target)

    def infer() -> Any:
        with phase("transfer"):
            x = images.to(target)
        with phase("forward"), torch.no_grad(), numbers.autocast():
            return network(x)

    # The rate is low so that one random batch, repeated, does not drive the loss to NaN.
    optimizer = torch.optim.SGD(network.parameters(), lr=1e-4, momentum=0.9)
    scaler = numbers.scaler()
    counters = {"skipped_updates": 0}

    def note_update(*_: Any) -> None:
        counters["skipped_updates"] -= 1

    optimizer.register_step_post_hook(note_update)

    def train() -> Any:
        optimizer.zero_grad()
        with phase("transfer"):
            x = images.to(target)
        with numbers.autocast():
            with phase("forward"):
                outputs = network(x)
            with phase("loss"):  # googlenet and inception_v3 have auxiliary heads.
                first, *others = outputs if isinstance(outputs, tuple) else (outputs,)
                loss = cross_entropy(first, labels)
                for head in others:
                    loss = loss + 0.3 * cross_entropy(head, labels)
        with phase("backward"):
            scaler.scale(loss).backward()
        if mode == "train":
            with phase("optimizer"):
                counters["skipped_updates"] += 1  # until the optimizer does run
                scaler.step(optimizer)
                scaler.update()
        return loss.detach()

    train.counters = counters  # type: ignore[attr-defined]
    infer.items = train.items = batch  # type: ignore[attr-defined]
    return infer if mode == "infer" else train


def check(
    model: str,
    mode: str,
    precision: str,
    batch: int,
    device: str,
    cudnn_benchmark: bool,
    size: int | None = None,
) -> dict[str, Any]:
    """Refuse bad parameters before anything is measured, and give each its one spelling."""
    model = choose("model", model, models())
    size = default_size(model) if size is None else whole_number("size", size, MOST_SIZE)
    if model.startswith("vit_") and size % (patch := int(model.rpartition("_")[2])):
        raise InputError(f"{model} needs a size that is a multiple of {patch}, not {size}")
    if not isinstance(cudnn_benchmark, bool):
        raise InputError(f"cudnn_benchmark must be True or False, not {cudnn_benchmark!r}")
    return {
        "model": model,
        "mode": choose("mode", mode, names.MODES),
        "precision": names.precision(precision),
        "batch": whole_number("batch", batch, MOST_BATCH),
        "size": size,
        "device": machine.device(device),
        "cudnn_benchmark": cudnn_benchmark,
    }


build.check = check  # type: ignore[attr-defined]
