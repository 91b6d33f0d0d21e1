"""A plain GPT with random weights, and its steps: training, prefill and decoding."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint as recomputed

from stepbench import host, names, phase
from stepbench.errors import InputError, choose, whole_number
from stepbench.processes import machine
from stepbench.timing import devices
from stepbench.timing.clock import Step
from stepbench.timing.replicas import replicate
from stepbench.workloads import graphs
from stepbench.workloads.precision import Precision, select

MODES = ("train", "prefill", "decode")
HEAD = 64  # the width of one attention head
# The rows of a product for which oneDNN is quicker than MKL, whose best kernels are for Intel only.
ONEDNN_ROWS = range(4 if "Intel" in host.cpu_name() else 1, 9)
MAX_CONTEXT, MAX_BATCH = 2**17, 2**16

# Each layer's keys and values. Were they one tensor, torch.compile would copy it in every layer.
Cache = list[Tensor]


class Size(NamedTuple):
    layers: int
    width: int
    vocabulary: int

    @property
    def weights(self) -> int:
        """The numbers in its matrices. The embedding is also the output layer, and counts once."""
        return 12 * self.layers * self.width**2 + self.vocabulary * self.width

    def cached(self, tokens: int) -> int:
        """The numbers that the key-value cache holds for so many tokens."""
        return 2 * self.layers * self.width * tokens

    def training_memory(self, batch: int, context: int, fused_attention: bool = True) -> int:
        """Estimate the bytes that training needs in fp32. Mixed precision needs no more."""
        scores = 0 if fused_attention else 4 * (self.layers + 3) * self.width // HEAD * context
        token = 72 * self.layers * self.width + 16 * self.vocabulary + scores
        return 20 * self.weights + batch * context * token


# The first three have a small vocabulary, so that the output layer is not most of their work.
SIZES = {
    "tiny": Size(2, 128, 1_001),
    "mini": Size(4, 256, 4_001),
    "small": Size(4, 512, 8_001),
    "gpt2": Size(12, 768, 50_257),
    "gpt2-medium": Size(24, 1024, 50_257),
    "gpt2-large": Size(36, 1280, 50_257),
    "1b": Size(20, 2048, 50_257),
}


def attention_by_hand(q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> Tensor:
    """Attention as the formula reads, which keeps a score for every pair of tokens."""
    scores = q / math.sqrt(HEAD) @ k.transpose(-2, -1)
    if is_causal:
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        scores = scores.masked_fill(later, -math.inf)
    return scores.softmax(-1) @ v


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear`, through oneDNN where that is quicker."""
    if (
        x.is_cpu
        and x.dtype == torch.float32
        and not torch.compiler.is_compiling()  # A traced size may be symbolic.
        and x.shape[:-1].numel() in ONEDNN_ROWS
        and torch.backends.mkl.is_available()
        and torch.backends.mkldnn.enabled
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    ):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")  # type: ignore[no-any-return]
    return functional.linear(x, weight, bias)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class Block(nn.Module):
    def __init__(self, width: int, attend: Callable[..., Tensor]) -> None:
        super().__init__()
        self.attend = attend
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = Linear(width, 3 * width), Linear(width, width)
        self.up, self.down = Linear(width, 4 * width), Linear(4 * width, width)

    def forward(self, x: Tensor, cache: Tensor | None = None, start: int = 0) -> Tensor:
        batch, length, width = x.shape
        heads = self.qkv(self.attention_norm(x)).view(batch, length, -1, HEAD)
        q, k, v = (each.transpose(1, 2) for each in heads.chunk(3, dim=2))
        if cache is not None:
            new = heads.unflatten(2, (3, -1))[:, :, 1:]  # keys and values, for one copy
            cache[:, :, :, start : start + length] = new.permute(2, 0, 3, 1, 4)
            k, v = cache[:, :, :, : start + length]
        mixed = self.attend(q, k, v, is_causal=length > 1)
        x = x + self.mix(mixed.transpose(1, 2).reshape(batch, length, width))
        out: Tensor = x + self.down(functional.gelu(self.up(self.mlp_norm(x))))
        return out


class GPT(nn.Module):
    """GPT-2's architecture, without dropout and with the exact GELU.

    Args:
        size: Its layers, width and vocabulary.
        context: The most tokens in a sequence.
        fused_attention: Whether to use torch's `scaled_dot_product_attention`.
        padded: Whether the output layer computes a multiple of 128 scores. The extra ones are -inf.
        checkpoint: Whether the backward pass computes each block's activations again.
    """

    def __init__(
        self,
        size: Size,
        context: int,
        fused_attention: bool = True,
        padded: bool = False,
        checkpoint: bool = False,
    ) -> None:
        super().__init__()
        self.padding = -size.vocabulary % 128 if padded else 0
        self.checkpoint = checkpoint
        attend: Any = functional.scaled_dot_product_attention
        attend = attend if fused_attention else attention_by_hand
        self.tokens = nn.Embedding(size.vocabulary, size.width)
        self.positions = nn.Embedding(context, size.width)
        self.blocks = nn.ModuleList(Block(size.width, attend) for _ in range(size.layers))
        self.norm = nn.LayerNorm(size.width)

    def hidden(self, ids: Tensor, cache: Cache | None = None, start: int = 0) -> Tensor:
        x = self.tokens(ids) + self.positions.weight[start : start + ids.shape[1]]
        for layer, block in enumerate(self.blocks):
            if self.checkpoint and cache is None:
                x = recomputed(block, x, use_reentrant=False)
            else:
                x = block(x, None if cache is None else cache[layer], start)
        out: Tensor = self.norm(x)
        return out

    def scores(self, x: Tensor) -> Tensor:
        weight = self.tokens.weight
        if not self.padding:
            return linear(x, weight)
        never = functional.pad(weight.new_zeros(len(weight)), (0, self.padding), value=-math.inf)
        return linear(x, functional.pad(weight, (0, 0, 0, self.padding)), never)

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        """Return the mean loss of predicting each of `targets` from the `ids` up to its place."""
        scores = self.scores(self.hidden(ids))
        return functional.cross_entropy(scores.flatten(0, 1), targets.flatten())

    def new_cache(self, batch: int) -> Cache:
        context, width = self.positions.weight.shape
        shape = 2, batch, width // HEAD, context, HEAD
        return [self.positions.weight.new_full(shape, 0.01) for _ in self.blocks]

    @torch.no_grad()
    def next_scores(self, ids: Tensor, cache: Cache, start: int = 0) -> Tensor:
        """Add a prompt, or one token at `start`, to the cache. Return the next token's scores."""
        if start and ids.shape[1] > 1:
            raise InputError("after the prompt, give one token at a time")
        return self.scores(self.hidden(ids, cache, start)[:, -1])


def create(size: Size, context: int, device: torch.device, dtype: Any, **options: bool) -> GPT:
    """Make a GPT on a device. torch's own initialisation would take seconds on a CPU."""
    with torch.device("meta"):
        model = GPT(size, context, **options).to(dtype)
    for name, weight in model.to_empty(device=device).named_parameters():
        if weight.ndim == 2:
            nn.init.uniform_(weight, -0.035, 0.035)  # GPT-2's standard deviation of 0.02
        else:
            nn.init.constant_(weight, name.endswith("norm.weight"))
    return model


def _training(
    model: Any, ids: Tensor, numbers: Precision, fused: bool, accumulate: int, compile: bool
) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=fused or None)
    scaler, model = numbers.scaler(), replicate(model)
    model = torch.compile(model) if compile else model
    parts = [
        (part[:, :-1].contiguous(), part[:, 1:].contiguous()) for part in ids.chunk(accumulate)
    ]

    def step() -> Tensor:
        optimizer.zero_grad()
        losses = []
        for inputs, targets in parts:
            with phase("forward"), numbers.autocast():
                loss = model(inputs, targets) / accumulate
            with phase("backward"):
                scaler.scale(loss).backward()
            losses.append(loss.detach())
        with phase("optimizer"):
            scaler.step(optimizer)
            scaler.update()
        return torch.stack(losses).sum()

    return step


def _inference(model: GPT, ids: Tensor, numbers: Precision, start: int, compile: bool) -> Step:
    cache, scores_for = model.new_cache(len(ids)), model.next_scores
    scores_for = torch.compile(scores_for) if compile else scores_for

    def step() -> tuple[Tensor, Tensor]:
        with phase("forward"), torch.inference_mode(), numbers.autocast():
            scores = scores_for(ids, cache, start)
            return scores.max(-1)

    return step


def build(
    model: str = "gpt2",
    mode: str = "train",
    precision: str = "fp32",
    batch: int = 4,
    context: int = 512,
    device: str = "auto",
    fused_attention: bool = True,
    fused_adamw: bool = True,
    padded: bool = False,
    compile: bool = False,
    checkpoint: bool = False,
    accumulate: int = 1,
    graph: bool = False,
) -> Step:
    """Build one step of a GPT on `batch` random sequences, which are on the device already.

    `train` is a step of AdamW on `context` tokens of each, in `accumulate` parts. `prefill` reads a
    prompt of `context` tokens into the cache and chooses the first new token. `decode` chooses one
    more token for each sequence, whose cache then holds `context` tokens. `graph` replays
    either of these two as a CUDA graph.
    """
    if graph and mode == "train":
        raise InputError("graph is for prefill and decode, and not for training")
    numbers, size = Precision(precision, select(device)), SIZES[model]
    options = {"fused_attention": fused_attention, "padded": padded, "checkpoint": checkpoint}
    network = create(size, context, numbers.device, numbers.storage, **options)
    length = {"train": context + 1, "prefill": context, "decode": 1}[mode]
    ids = torch.randint(size.vocabulary, (batch, length), device=numbers.device)
    if mode == "train":
        step = _training(network, ids, numbers, fused_adamw, accumulate, compile)
    else:
        step = _inference(network, ids, numbers, context - length, compile)
    if graph:
        step = graphs.replayed(step, numbers.device)
    vars(step).update(items=batch, uniform=True)
    return step


def check(**given: Any) -> dict[str, Any]:
    """Refuse bad parameters before anything is measured, and normalise the others' spelling."""
    for name in ("fused_attention", "fused_adamw", "padded", "compile", "checkpoint", "graph"):
        if not isinstance(given[name], bool):
            raise InputError(f"{name} must be True or False, not {given[name]!r}")
    mode, precision = choose("mode", given["mode"], MODES), names.precision(given["precision"])
    batch = whole_number("batch", given["batch"], MAX_BATCH)
    if batch % (accumulate := whole_number("accumulate", given["accumulate"], MAX_BATCH)):
        raise InputError(f"accumulate must divide the batch of {batch}, and {accumulate} does not")
    if mode != "train" and (accumulate > 1 or given["checkpoint"]):
        raise InputError(f"checkpoint and accumulate are for training, and not for {mode}")
    if mode == "train" and precision == "fp16":
        raise InputError("AdamW's steps underflow in fp16; train in amp-fp16")
    return given | {
        "model": choose("size of GPT", given["model"], SIZES),
        "precision": precision,
        "batch": batch,
        "context": whole_number("context", given["context"], MAX_CONTEXT),
        "accumulate": accumulate,
        "device": machine.device(given["device"]),
    }


build.check = check  # type: ignore[attr-defined]


def check_options(options: dict[str, Any]) -> None:
    """Check a report's options for the study."""
    for model in options.get("models", ()):
        choose("size of GPT", model, SIZES)


def room(device: str) -> dict[str, Any]:
    """Return a device's bytes of memory, and the 16-bit type that it has hardware for, or ""."""
    place, half = select(device), "fp16"
    if place.type == "cpu":
        memory = host.available_memory()
        half = "bf16" if torch.cpu._is_avx512_bf16_supported() else ""
    elif place.type == "mps":
        memory = torch.mps.recommended_max_memory()
    else:
        memory = getattr(torch, place.type).get_device_properties(place).total_memory
        if not devices.why_unsupported("bf16", place):
            half = "bf16"
        elif torch.cuda.get_device_capability(place) < (7, 0):
            half = ""
    return {"memory": memory, "half": half}
