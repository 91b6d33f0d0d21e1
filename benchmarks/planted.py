"""A training step with one named mistake or harmless rewrite in it.

`cnn`, `mlp` and `transformer` are tiny. `resnet` and the two GPTs are large enough for a GPU to use
tensor cores and kernels that add in no fixed order.
"""

import copy
import math

import torch
import torchvision
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler, swa_utils
from torch.utils.checkpoint import checkpoint

from common import pick, setting
from stepbench import Unsupported
from stepbench.timing.clock import Step
from stepbench.timing.devices import why_no_triton, why_unsupported

HEAD = 64  # the width of an attention head in the GPTs


class Block(nn.Module):
    def __init__(self, change: str) -> None:
        super().__init__()
        self.change, self.first, self.second = change, nn.LayerNorm(32), nn.LayerNorm(32)
        self.qkv, self.out = nn.Linear(32, 96), nn.Linear(32, 32)
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, x: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.first(x)).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        mask = torch.ones(12, 12, dtype=torch.bool, device=x.device)
        if self.change != "no causal mask":
            mask = mask.tril()
        if self.change != "no padding mask":
            mask = mask & real[:, None, None]
        rate = 0.1 if self.training else 0.0
        if self.change == "fused attention":
            mixed = F.scaled_dot_product_attention(q, k, v, mask, rate)
        else:
            scores = q @ k.mT / (1 if self.change == "unscaled attention" else math.sqrt(8))
            mixed = F.dropout(scores.masked_fill(~mask, -1e4).softmax(-1), rate) @ v
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.second(x))


class Transformer(nn.Module):
    def __init__(self, change: str) -> None:
        super().__init__()
        self.change, self.embed, self.head = change, nn.Embedding(50, 32), nn.Linear(32, 10)
        self.blocks = nn.ModuleList(Block(change) for _ in range(2))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x, real = self.embed(tokens), (tokens >= 8) | (torch.arange(12, device=tokens.device) == 0)
        for block in self.blocks:
            if self.change == "checkpointing":
                x = checkpoint(block, x, real, use_reentrant=False)
            else:
                x = block(x, real)
        return self.head(x.mean(1))


class GPTBlock(nn.Module):
    """Its attention has no dropout and no mask tensor, which would rule out the flash kernel."""

    def __init__(self, width: int, fused: bool, change: str) -> None:
        super().__init__()
        self.fused, self.causal = fused, change != "no causal mask"
        self.scale = 1.0 if change == "unscaled attention" else HEAD**-0.5
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.Dropout(0.1)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.first(x)).unflatten(-1, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        if self.fused:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=self.causal, scale=self.scale)
        else:
            scores = q @ k.mT * self.scale
            if self.causal:
                later = torch.ones_like(scores[0, 0], dtype=torch.bool).triu(1)
                scores = scores.masked_fill(later, -math.inf)
            mixed = scores.softmax(-1) @ v
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.second(x))


class GPT(nn.Module):
    def __init__(self, width: int, fused: bool, change: str) -> None:
        super().__init__()
        self.embedding = nn.Parameter(torch.randn(1000, width))
        self.blocks = nn.Sequential(*(GPTBlock(width, fused, change) for _ in range(2)))
        self.head = nn.Linear(width, 10)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        # Unlike nn.Embedding's, this backward pass adds with atomics on a GPU.
        x = self.embedding.index_select(0, tokens.flatten()).unflatten(0, tokens.shape)
        return self.head(self.blocks(x).mean(1))


def _large_model(name: str, change: str) -> tuple[nn.Module, torch.Tensor]:
    if name != "resnet":
        width, context = pick((256, 256), (128, 32), (64, 8))
        fused = name == "fused-gpt" or change == "fused attention"
        return GPT(width, fused, change), torch.randint(1000, (16, context))
    model, side = torchvision.models.get_model("resnet18", num_classes=10), pick(112, 64, 16)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d) and change == "batch-norm momentum":
            layer.momentum = 0.05
    return model, torch.randn(16, 3, side, side)


def _model(name: str, change: str) -> tuple[nn.Module, torch.Tensor]:
    def relu() -> nn.Module:
        return nn.ReLU(inplace=change == "in place")

    if name in ("resnet", "gpt", "fused-gpt"):
        return _large_model(name, change)
    if name == "transformer":
        return Transformer(change), torch.randint(50, (16, 12))
    if name == "mlp":
        layers = [nn.Linear(32, 64), nn.LayerNorm(64), relu(), nn.Dropout(0.1), nn.Linear(64, 64)]
        return nn.Sequential(*layers, relu(), nn.Linear(64, 10)), torch.randn(16, 32)
    momentum = 0.05 if change == "batch-norm momentum" else 0.1
    layers = []
    for before, after in ((3, 8), (8, 8)):
        layers += [nn.Conv2d(before, after, 3), nn.BatchNorm2d(after, momentum=momentum), relu()]
    layers[4].track_running_stats = change != "frozen statistics"
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128, 10)), torch.randn(16, 3, 8, 8)


def _optimizer(name: str, change: str, parameters: list[torch.Tensor]) -> torch.optim.Optimizer:
    if name in ("cnn", "resnet"):
        kind, settings = torch.optim.SGD, {"lr": 0.01, "momentum": 0.9, "weight_decay": 1e-4}
    else:
        kind, settings = torch.optim.AdamW, {"lr": 1e-4, "weight_decay": 0.01}
    settings |= {
        "no weight decay": {"weight_decay": 0.0},
        "lr +15%": {"lr": 1.15 * settings["lr"]},
        "betas": {"betas": (0.9, 0.99)},
        "eps": {"eps": 1e-6},
        "momentum": {"momentum": 0.8},
        **{flag: {flag: True} for flag in ("nesterov", "maximize", "amsgrad", "fused", "foreach")},
    }.get(change, {})
    groups = [{"params": parameters[:-2]}, {"params": parameters[-2:]}]
    if change == "parameter left out":
        groups[1]["params"] = parameters[-1:]
    if change == "wrong group":
        groups[1]["weight_decay"] = 0.0
    return (torch.optim.Adam if change == "Adam for AdamW" else kind)(groups, **settings)


def _prepare(device: torch.device, precision: str, change: str) -> None:
    """Set torch's flags, and refuse what the device cannot do."""
    obstacles = [why_unsupported(name, device) for name in (precision, change)]
    if device.type == "cuda" and change in ("inductor", "reduce-overhead"):
        obstacles.append(why_no_triton(device))
    if device.type == "cpu" and change in ("reduce-overhead", "graphed callable"):
        obstacles.append("a CUDA graph needs a GPU")
    for obstacle in filter(None, obstacles):
        raise Unsupported(obstacle)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = change == "tf32"
    torch.backends.cudnn.benchmark = change == "cudnn.benchmark"


def _forward(model: nn.Module, x: torch.Tensor, change: str) -> nn.Module:
    if change == "graphed callable":
        return torch.cuda.make_graphed_callables(model, (x.clone(),))
    options = {
        "compiled": {"backend": "aot_eager"},
        "inductor": {"backend": "inductor"},
        "reduce-overhead": {"mode": "reduce-overhead"},
    }
    return torch.compile(model, **options[change]) if change in options else model


def _schedule(name: str, change: str, optimizer: torch.optim.Optimizer) -> lr_scheduler.LRScheduler:
    if name == "cnn":
        return lr_scheduler.StepLR(optimizer, 60 if change == "other schedule" else 30)
    if name == "transformer":
        return lr_scheduler.LinearLR(optimizer, 0.1, total_iters=100)
    return lr_scheduler.CosineAnnealingLR(optimizer, 500 if name == "mlp" else 50)


def build(name: str, precision: str, change: str = "") -> Step:
    """`precision` is fp32, amp-bf16 or bf16. The MLP accumulates over two micro-batches."""
    device = setting().device
    _prepare(torch.device(device), precision, change)
    model, x = (each.to(device) for each in _model(name, change))
    y = torch.randint(10, (16,), device=device)
    temperature = nn.Parameter(torch.zeros((), device=device))
    if precision == "bf16":
        model, x = model.bfloat16(), x.bfloat16() if x.is_floating_point() else x
    if change == "channels_last":
        model.to(memory_format=torch.channels_last)
    if change == "small gradient negated":
        temperature.register_hook(torch.neg)
    model.train(change != "eval() left on")
    weights = list(model.parameters())
    optimizer = _optimizer(name, change, [*weights, temperature])
    rate = optimizer.defaults["lr"]
    schedule = None if change == "schedule by hand" else _schedule(name, change, optimizer)
    decay = 0.999 if change == "EMA decay" else 0.99
    if name == "transformer":
        ema = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(decay))
    elif name == "cnn":
        ema = list(copy.deepcopy(model).parameters())
    else:
        ema = [weight.detach().clone() for weight in weights]
    half = torch.float16 if change == "amp-fp16" else torch.bfloat16
    mixed = precision == "amp-bf16" or change.startswith("amp-")
    scaler = torch.amp.GradScaler(device, enabled=change == "amp-fp16")
    forward = _forward(model, x, change)
    parts = 2 if (name == "mlp") != (change == "micro-batches") else 1
    smoothing = 0.0 if change == "no label smoothing" else 0.1
    # The MLP's norm is near 0.8. If it were always clipped, that would undo "loss not divided".
    largest_norm = 0.8 if name == "mlp" else 1.0
    total, count = torch.zeros((), device=device), 0

    def step() -> torch.Tensor:
        nonlocal count
        if change not in ("no zero_grad", "zero_grad last"):
            optimizer.zero_grad(set_to_none=change != "zeros for None")
        losses = []
        for inputs, labels in zip(x.chunk(parts), y.chunk(parts), strict=True):
            with torch.autocast(device, half, enabled=mixed):
                scores = forward(inputs).float() * temperature.exp()
            loss = F.cross_entropy(scores, labels, label_smoothing=smoothing)
            scaler.scale(loss if change == "loss not divided" else loss / parts).backward()
            losses.append(loss.detach())
        scaler.unscale_(optimizer)
        if change != "no clipping":
            nn.utils.clip_grad_norm_([*weights, temperature], largest_norm)
        if schedule is None:
            factor = (
                0.1 ** (count // 30) if name == "cnn" else (1 + math.cos(math.pi * count / 500)) / 2
            )
            for group in optimizer.param_groups:
                group["lr"] = rate * factor
        scaler.step(optimizer)
        scaler.update()
        count += 1
        if schedule and change != "no scheduler":
            schedule.step()
        if change == "zero_grad last":
            optimizer.zero_grad()
        if change != "no EMA":
            average()
        if change == "metrics":
            total.add_(losses[0])
        return torch.stack(losses).mean()

    @torch.no_grad()
    def average() -> None:
        if name == "transformer":
            ema.update_parameters(model)
        elif change == "foreach EMA":
            torch._foreach_lerp_(ema, weights, 1 - decay)
        else:
            for kept, weight in zip(ema, weights, strict=True):
                kept.mul_(decay).add_(weight, alpha=1 - decay)

    return step
