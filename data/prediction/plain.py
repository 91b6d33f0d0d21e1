"""Plain steps of well-known models, and a stopwatch for them. Nothing here uses stepbench.

    python data/prediction/plain.py times.csv [seconds in all]

It times `CASES` on a GPU, in one process. `make.py` counts the same steps to fit that card's rates.
"""

import csv
import gc
import math
import sys
import time

import timm
import torch
import torchvision
import transformers as hf

CAUSAL, MASKED = hf.AutoModelForCausalLM, hf.AutoModelForMaskedLM
LLAMA = {"hidden_size": 2048, "intermediate_size": 5632, "num_key_value_heads": 4}
QWEN = {"hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14}
LANGUAGE = {
    "gpt2": (CAUSAL, hf.GPT2Config),
    "opt-125m": (CAUSAL, hf.OPTConfig),
    "llama-1.1b": (CAUSAL, lambda: hf.LlamaConfig(num_hidden_layers=22, **LLAMA)),
    "qwen2-0.6b": (
        CAUSAL,
        lambda: hf.Qwen2Config(num_hidden_layers=24, num_key_value_heads=2, **QWEN),
    ),
    "bert-base": (MASKED, hf.BertConfig),
    "t5-small": (
        hf.AutoModelForSeq2SeqLM,
        lambda: hf.T5Config(decoder_start_token_id=0, attn_implementation="eager"),
    ),
}
VISION = "resnet18 resnet50 resnext50_32x4d vgg16 densenet121 mobilenet_v2 efficientnet_b0"
VISION += " convnext_tiny regnet_y_3_2gf vit_b_16 swin_t"
OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, 1e-4),
    "momentum": lambda weights: torch.optim.SGD(weights, 1e-4, 0.9),
    "adam": lambda weights: torch.optim.Adam(weights, 1e-5),
    "adamw": lambda weights: torch.optim.AdamW(weights, 1e-5),
}
AUTOCAST = {"amp-bf16": torch.bfloat16, "amp-fp16": torch.float16}

FIELDS = "model", "mode", "precision", "batch", "size", "layout", "optimizer"
# "default" is float32 as torch sets it: TF32 in convolutions, and not in matrix products.
OF_IMAGES = [
    ("train", "amp-bf16", 192, 224, "nchw"),
    ("train", "default", 48, 224, "nchw"),
    ("infer", "amp-bf16", 256, 224, "nchw"),
    ("train", "amp-bf16", 192, 224, "nhwc"),
    ("train", "amp-bf16", 16, 224, "nchw"),
    ("infer", "default", 64, 224, "nchw"),
    ("infer", "amp-bf16", 4, 224, "nchw"),
]
OF_TOKENS = [
    ("train", "amp-bf16", 16, 512, "nchw"),
    ("train", "default", 4, 512, "nchw"),
    ("infer", "amp-bf16", 32, 512, "nchw"),
    ("train", "tf32", 8, 512, "nchw"),
    ("train", "amp-bf16", 2, 256, "nchw"),
    ("infer", "default", 8, 256, "nchw"),
    ("infer", "amp-bf16", 1, 128, "nchw"),
]
CASES = [
    (model, *setting, optimizer)
    for turn in zip(OF_TOKENS, OF_IMAGES, strict=True)
    for setting, models, optimizer in zip(
        turn, (LANGUAGE, VISION.split()), ("adamw", "momentum"), strict=True
    )
    for model in models
]


def _parts(model, batch, size, layout):
    """Return a network with random weights, and a function that gives its loss or its output."""
    if model in LANGUAGE:
        kind, config = LANGUAGE[model]
        network = kind.from_config(config := config())
        network.config.use_cache = False
        ids = torch.randint(config.vocab_size, (batch, size))
        inferring = {"decoder_input_ids": ids} if config.is_encoder_decoder else {}
        return network, lambda: network(ids, **{"labels": ids} if network.training else inferring)[
            0
        ]
    order = torch.channels_last if layout == "nhwc" else torch.contiguous_format
    known = model in torchvision.models.list_models()
    network = (torchvision.models.get_model if known else timm.create_model)(model)
    network.to(memory_format=order)
    images = torch.randn(batch, 3, size, size).to(memory_format=order)
    labels, loss = torch.randint(1000, (batch,)), torch.nn.functional.cross_entropy
    return network, lambda: loss(network(images), labels) if network.training else network(images)


def build(model, mode, precision, batch, size, layout, optimizer, device="cuda"):
    """Return a step on one batch that is on the device already."""
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    torch.backends.cudnn.allow_tf32 = precision != "fp32"
    with torch.device(device):
        network, run = _parts(model, batch, size, layout)
    network.train(mode == "train")
    update = OPTIMIZERS[optimizer](network.parameters())
    scaler = torch.amp.GradScaler(device, enabled=precision == "amp-fp16")
    autocast = torch.autocast(device, AUTOCAST.get(precision), precision in AUTOCAST)

    def step():
        update.zero_grad()
        with autocast, torch.set_grad_enabled(network.training):
            found = run()
        if network.training:
            scaler.scale(found).backward()
            scaler.step(update)
            scaler.update()

    return step


def _mean_time(step, count):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def stopwatch(step):
    """Return a step's mean time over 0.25 s or 3 steps at least, after 3 steps to warm up."""
    _mean_time(step, 2)
    return _mean_time(step, max(3, math.ceil(0.25 / _mean_time(step, 1))))


def main(path, seconds=math.inf):
    end, card = time.monotonic() + float(seconds), torch.cuda.get_device_name()
    with open(path, "w", newline="", buffering=1) as file:
        rows = csv.writer(file, lineterminator="\n")
        rows.writerow([*FIELDS, "measured_s", "tensor_bytes", "used_bytes", "card", "torch"])
        for case in CASES:
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            took = stopwatch(build(*case))
            free, total = torch.cuda.mem_get_info()
            memory = torch.cuda.max_memory_allocated(), total - free
            rows.writerow([*case, f"{took:.4g}", *memory, card, torch.__version__])
            if time.monotonic() > end:
                break


if __name__ == "__main__":
    main(*sys.argv[1:])
