"""Our GPT against transformers' GPT-2, and against this device's ceilings."""

from collections.abc import Iterator
from functools import partial
from statistics import median

import torch

import stepbench as sb
from common import Result, Row, Verdict, install, pick, setting, study_time
from figures import Figure, as_share, by_device, measure
from stepbench import Unsupported, text
from stepbench.experiments.ceilings import Ceilings
from stepbench.processes import machine
from stepbench.workloads import transformer
from stepbench.workloads.precision import Precision, select

SIZE = transformer.SIZES["gpt2"]
DECODING = "the share of the bandwidth in decoding at batch 1"


def theirs(mode: str, batch: int, context: int):
    """GPT-2 with our settings: no dropout, the exact GELU, fused attention and a fused AdamW."""
    from transformers import GPT2Config, GPT2LMHeadModel

    device = Precision("fp32", select("auto")).device
    same = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "activation_function": "gelu"}
    model = GPT2LMHeadModel(GPT2Config(n_positions=context, **same)).to(device)
    ids = torch.randint(SIZE.vocabulary, (batch, context), device=device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def train():
        optimizer.zero_grad()
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()

    @torch.inference_mode()
    def decode():
        model(ids[:, -1:], past_key_values=cache).logits[:, -1].max(-1)
        cache.crop(-1)

    if mode == "decode":
        with torch.inference_mode():
            cache = model.eval()(ids[:, :-1], use_cache=True).past_key_values
    return train if mode == "train" else decode


def peer() -> Iterator[Result]:
    install("transformers", "transformers")
    for mode, batch, context in (("train", 1, 256), ("decode", 1, 256)):
        ours = partial(transformer.build, "gpt2", mode, "fp32", batch, context)
        # The two lay out their weights differently, so the check could not pair them.
        found = sb.compare(
            partial(theirs, mode, batch, context), ours, 10, check=False, progress=False
        )
        words = f"{text.ratio(found.speedup)} ({text.span(found.interval)}); "
        words += f"{text.seconds(found.step.baseline)} against {text.seconds(found.step.candidate)}"
        yield Result(f"{mode}, against transformers", "at least as fast", words, found.speedup >= 1)


def _training_batch(model: str, context: int) -> int:
    """Return the largest batch that the transformer study would trust to fit."""
    memory = machine.describe()["devices"][machine.device(setting().device)]["memory"]
    for batch in (16, 8, 4, 2, 1):
        if transformer.SIZES[model].training_memory(batch, context) < 0.7 * memory:
            return batch
    raise Unsupported(f"training {model} needs a GPU with more than {text.memory(memory)}")


def filling(compiled: bool = False) -> Iterator[Result]:
    """Each process measures the matrix-product rate anew, so the interval covers that too."""
    model, context = pick(("1b", 1024), ("gpt2", 512), ("tiny", 8))
    params = {"model": model, "context": context, "batch": 4, "precision": "fp32"}
    least = 0.85
    if setting().device != "cpu":
        params |= {"precision": "amp-bf16", "padded": True}
        params["batch"], least = _training_batch(model, context), 0.55
    params |= {"device": setting().device, "compile": compiled}
    runs = [sb.measure(transformer.build, pick(1, 5, 0.02), params=params) for _ in range(3)]
    what = f"MFU of {model} in {params['precision']} at batch {params['batch']}"
    what += ", compiled" if compiled else ""
    target = f"at least {least:.0%}"
    if None in (shares := [run.mfu for run in runs]):
        cautions = "; ".join(dict.fromkeys(caution for run in runs for caution in run.cautions))
        words = f"the FLOPs or the peak rate are unknown; run it on a quiet machine ({cautions})"
        yield Result(what, target, words, Verdict.NOT_MEASURED)
        return
    share = Figure.of(shares)
    peak = text.flop_rate(median(run.details["matmul_flops_per_s"] for run in runs))
    words = f"{share.words(as_share)} of the {peak} that matrix products reach here"
    yield Result(what, target, words, by_device(share.within(least)))


def _decoding(graph: bool, rates: list[float]) -> tuple[str, Figure]:
    """Measure once for each of the bandwidth's `rates`. Return words and the share."""
    model, context = pick(("1b", 512), ("gpt2", 128), ("tiny", 8))
    precision, number_bytes = ("fp32", 4) if setting().device == "cpu" else ("bf16", 2)
    params = {"model": model, "mode": "decode", "batch": 1, "context": context}
    params |= {"precision": precision, "device": setting().device}
    params |= {"graph": True} if graph else {}
    size = transformer.SIZES[model]
    read = number_bytes * (size.weights + size.cached(context))
    steps = [measure(transformer.build, pick(0.5, 3, 0.02), **params).loop for _ in rates]
    share = Figure.of([read / step / rate for step, rate in zip(steps, rates, strict=True)])
    words = f"{share.words(as_share)} of {median(rates) / 1e9:,.1f} GB/s; "
    return words + f"{text.seconds(median(steps))} a token of {model} in {precision}", share


def decoding() -> Iterator[Result]:
    """On a GPU the host bounds the eager step, so the target is for the replayed one."""
    device, threads = machine.device(setting().device), machine.describe()["flags"]["threads"]
    rates = [Ceilings().bandwidth(device, threads) for _ in range(pick(3, 5, 2))]
    if None in rates:
        raise Unsupported("two tries at the bandwidth did not agree; run it on a quiet machine")
    words, share = _decoding(False, rates)
    if device == "cpu":
        yield Result(DECODING, "at least 70%", words, by_device(share.within(0.7)))
        return
    yield Result(f"{DECODING}, eager", "reported", words, Verdict.REPORTED)
    words, share = _decoding(True, rates)
    what = f"{DECODING}, as a CUDA graph"
    yield Result(what, "at least 60%", words, by_device(share.within(0.6)))


def _lacks_a_gpu() -> str:
    return "it is for a GPU; add DEVICES=cuda" if setting().device == "cpu" else ""


MFU_TARGET = "at least 55% on an H100; 85% on a CPU"
BENCHMARKS = {
    "gpt-peer": peer,
    "gpt-mfu": Row(filling, "MFU in training a GPT", MFU_TARGET, 40),
    "gpt-mfu-compiled": Row(
        partial(filling, compiled=True), "MFU, compiled", "at least 55%", 200, lacks=_lacks_a_gpu
    ),
    "gpt-decoding": Row(decoding, DECODING, "at least 60% on an H100; 70% on a CPU", 40),
    "transformer-study": lambda: [study_time("transformer", 2)],
}
