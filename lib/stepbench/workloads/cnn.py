"""One step of a named model on random inputs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from stepbench import names, phase
from stepbench.errors import InputError, choose, whole_number
from stepbench.processes import machine
from stepbench.timing.clock import Step
from stepbench.timing.replicas import replicate
from stepbench.workloads import objectives, steps, zoo
from stepbench.workloads.precision import Precision, search_kernels, select

CLASSES = 1000
MAX_BATCH = 2**20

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


def build(
    model: str = "resnet50",
    mode: str = "train",
    precision: str = "fp32",
    batch: int = 12,
    size: int | None = None,
    device: str = "auto",
    cudnn_benchmark: bool | None = None,
    input: str | Sequence[int] | None = None,
) -> Step:
    """Build a step that copies a batch from unpinned host memory and runs `model` on it.

    `mode` is `infer` for a forward pass without autograd, `fwd-bwd` to add the loss and its
    gradients, or `train` to add momentum SGD as well. The defaults are those of the published
    benchmark, except that `cudnn_benchmark` is off on ROCm.
    """
    search_kernels(cudnn_benchmark)
    numbers = Precision(precision, select(device))
    wrap = None if mode == "infer" else replicate
    return assemble(model, mode, numbers, (batch, *zoo.shape_of(model, size, input)), wrap)


def classic(
    model: str, mode: str, precision: str, batch: int, classes: int, gpus: int, device: str
) -> Step:
    """Build the step as pytorch-gpu-benchmark does, with torch's default TF32 and DataParallel."""
    numbers = Precision(precision, select(device))
    torch.backends.cudnn.benchmark = torch.backends.cudnn.allow_tf32 = True
    wrap = partial(torch.nn.DataParallel, device_ids=range(gpus)) if gpus > 1 else None
    return assemble(model, mode, numbers, (batch * gpus, 3, 224, 224), wrap, classes)


def _classifier_loss(outputs: Any, labels: torch.Tensor) -> torch.Tensor:
    """Return the cross-entropy, including the auxiliary heads of googlenet and inception_v3."""
    first, *others = outputs if isinstance(outputs, tuple) else (outputs,)
    loss = cross_entropy(first, labels)
    for head in others:
        loss = loss + 0.3 * cross_entropy(head, labels)
    return loss


def assemble(
    model: str,
    mode: str,
    numbers: Precision,
    shape: tuple[int, ...],
    wrap: Callable[[torch.nn.Module], torch.nn.Module] | None = None,
    classes: int = CLASSES,
) -> Step:
    target, network = numbers.device, zoo.create(model, shape[-1])
    steps.in_mode(network.to(target, numbers.storage), mode)
    inputs = zoo.random_input(network, shape)
    inputs = inputs.to(numbers.storage) if inputs.is_floating_point() else inputs
    known = model in zoo.torchvision_models()  # Others may have any number of classes, or none.
    labels = torch.randint(classes, shape[:1], device=target) if known else None
    assumed, notes = dict[str, str](), list[str]()
    way = objectives.Training(lambda same: same, lambda _, batch: batch, _classifier_loss)
    if known and mode != "infer":
        assumed["loss"] = "cross-entropy on made-up labels"
    elif mode != "infer":
        first = steps.Batch((inputs.to(target),), {}, None)
        way = objectives.choose_training(network, first.args[0], first, assumed, notes)

    def feed() -> steps.Batch:
        with phase("transfer"):
            placed = inputs.to(target)
        return way.arrange(placed, steps.Batch((placed,), {}, labels))

    optimizer = None if mode == "infer" else objectives.optimizer_for(network, assumed)
    if mode != "train":
        assumed.pop("optimizer", None)
    network = wrap(way.wrap(network)) if wrap else way.wrap(network)
    step = steps.make(network, feed, way.loss, optimizer, mode, numbers, shape[0])
    vars(step)["notes"] += notes
    vars(step).update(uniform=known, assumed=assumed)
    return step


def check(
    model: str,
    mode: str,
    precision: str,
    batch: int,
    device: str,
    cudnn_benchmark: bool | None = None,
    size: int | None = None,
    input: str | Sequence[int] | None = None,
) -> dict[str, Any]:
    """Refuse bad parameters before anything is measured, and normalise the others' spelling."""
    model = zoo.check_name(model)
    shape = zoo.shape_of(model, size, input)
    square = shape == (3, shape[-1], shape[-1])
    vit = model.startswith("vit_") and model in zoo.torchvision_models()
    if vit and shape[-1] % (patch := int(model.rpartition("_")[2])):
        raise InputError(f"{model} needs a size that is a multiple of {patch}, not {shape[-1]}")
    if cudnn_benchmark is None:
        cudnn_benchmark = device == "cpu" or "rocm" not in machine.describe()["versions"]
    if not isinstance(cudnn_benchmark, bool):
        raise InputError(f"cudnn_benchmark must be True or False, not {cudnn_benchmark!r}")
    return {
        "model": model,
        "mode": choose("mode", mode, names.MODES),
        "precision": names.precision(precision),
        "batch": whole_number("batch", batch, MAX_BATCH),
        **({"size": shape[-1]} if square else {"input": ",".join(map(str, shape))}),
        "device": machine.device(device),
        "cudnn_benchmark": cudnn_benchmark,
    }


build.check = check  # type: ignore[attr-defined]
