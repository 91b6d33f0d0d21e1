"""The changes that `tune` tries. The code that it runs for each is the code that it prints."""

import platform
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from stepbench.timing import devices, host, recorder
from stepbench.timing.clock import Step
from stepbench.workloads import user_model
from stepbench.workloads.precision import select


class Change(NamedTuple):
    name: str
    code: str = ""
    autocast: str | None = None  # a mixed precision
    lowers_precision: bool = False
    compiles: bool = False
    slot: str | None = None  # A recipe holds one change of each slot.
    loader: tuple[str, int] | None = None  # an argument of DataLoader, and its value


FOLD_BATCH_NORM = """\
from torch.fx.experimental.optimization import fuse
model = fuse(model.eval())  # a copy for inference, without your methods; load the weights first"""
KEEP_FREED_MEMORY = """\
import ctypes  # glibc then keeps freed memory, so the process may hold more
ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX
ctypes.CDLL(None).mallopt(-1, -1)  # M_TRIM_THRESHOLD"""
FUSE_OPTIMIZER = """\
for group in optimizer.param_groups:  # before its first step; or create it with fused=True
    group.update(fused=True, foreach=False)
optimizer._step_supports_amp_scaling = True  # as fused=True does, so that a scaler need not wait"""
EXPANDABLE_SEGMENTS = """\
# or set PYTORCH_CUDA_ALLOC_CONF to the same
getattr(torch._C, "_accelerator_setAllocatorSettings", torch.cuda.memory._set_allocator_settings)(
    "expandable_segments:True"
)"""
BACK_ENDS = {name: f"{name.upper()}_ATTENTION" for name in ("flash", "efficient", "cudnn")}
BACK_ENDS["math"] = "MATH"
PREFER_BACK_END = """\
from torch.nn.attention import SDPBackend, sdpa_kernel
torch.attention_choice = sdpa_kernel([{}], set_priority=True)  # or put the loop in its with block
torch.attention_choice.__enter__()"""
USE_SDPA = """\
for part in model.modules():  # or load it with attn_implementation="sdpa"
    if hasattr(part, "set_attn_implementation"):
        part.set_attn_implementation("sdpa")"""
TF32 = "torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True"


def subject(change: Change) -> str | None:
    """Return the variable that a change's code is about, if it has one."""
    return next((n for n in ("model", "optimizer") if re.search(rf"\b{n}\b", change.code)), None)


def can_fuse(defaults: Mapping[str, Any]) -> bool:
    return "fused" in defaults and not defaults["fused"]


def facts(parts: user_model.Parts, mode: str, device: str) -> dict[str, Any]:
    """Return what `applicable` needs to know of the model and device. This runs in a worker."""
    place, model = select(device), user_model.make_model(parts)
    defaults = user_model.make_optimizer(parts, model).defaults if mode == "train" else {}
    found = facts_of([model], place) | {"mode": mode, "can_fuse": can_fuse(defaults)}
    del model
    return found | {"attention": attention_in(workload(parts, mode, device, [])())}


def attention_in(step: Step) -> str | None:
    """Run a step. Return the back end of its `scaled_dot_product_attention`, if it calls that."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with recorder.quiet(), torch.profiler.profile(activities=activities) as profiler:
        step()
    called = " ".join(e.key for e in profiler.key_averages() if "_scaled_dot_product" in e.key)
    return next((name for name in BACK_ENDS if f"_{name}" in called), None)


def _for_attention(found: Mapping[str, Any]) -> list[Change]:
    """Put each other back end first. torch falls back to the next where one cannot run."""
    present = {"cpu": ["flash"], "cuda": ["flash", "efficient", *["cudnn"] * found["nvidia"]]}
    others = [n for n in (*present.get(found["kind"], ()), "math") if n != found.get("attention")]
    changes = [Change("attention=sdpa", USE_SDPA)] if found.get("eager_attention") else []
    for name in others if found.get("attention") else ():
        order = [
            BACK_ENDS[name],
            *(
                each
                for each in ("FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH")
                if each != BACK_ENDS[name]
            ),
        ]
        listed = ", ".join(f"SDPBackend.{each}" for each in order[: 1 if name == "math" else None])
        changes.append(
            Change(f"attention={name}", PREFER_BACK_END.format(listed), slot="attention")
        )
    return changes


def facts_of(models: Sequence[nn.Module], place: torch.device) -> dict[str, Any]:
    nvidia = place.type == "cuda" and not torch.version.hip
    bf16 = {
        "cpu": torch.backends.mkldnn.is_available()
        and torch.ops.mkldnn._is_mkldnn_bf16_supported(),
        "cuda": not nvidia or devices.from_ampere(place),
    }

    def has(*kinds: type) -> bool:
        return any(isinstance(module, kinds) for model in models for module in model.modules())

    return {
        "kind": place.type,
        "images": has(nn.Conv2d),
        "convolves": has(nn.Conv1d, nn.Conv2d, nn.Conv3d),
        "norms": has(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d),
        "eager_attention": any(
            getattr(module, "_supports_sdpa", False)
            and module.config._attn_implementation == "eager"  # type: ignore[union-attr]
            for model in models
            for module in model.modules()
        ),
        "float32": all(p.dtype == torch.float32 for model in models for p in model.parameters()),
        "tf32": devices.has_tf32(place) and torch.backends.cuda.matmul.fp32_precision != "tf32",
        "bf16": bool(bf16.get(place.type, True)),
        "benchmark": torch.backends.cudnn.benchmark,
        "glibc": platform.libc_ver()[0] == "glibc",
        "nvidia": nvidia,
        "other_allocator": place.type == "cuda" and devices.cuda_allocator() != "native",
        "threads": torch.get_num_threads(),
        "cores": host.usable_cores(),
    }


def _for_loader(loader: Mapping[str, Any] | None, cores: int, cuda: bool) -> list[Change]:
    """More workers than cores can still gain, where they wait for a disk or a network."""
    if not loader:
        return []
    counts = [n for n in (2, 4, 8, 16) if loader["workers"] < n <= 4 * cores]
    counts = [*counts[-3:], *[0] * (loader["workers"] > 0)]
    found = [Change(f"num_workers={n}", slot="workers", loader=("num_workers", n)) for n in counts]
    if loader["prefetch"] < 4:
        found.append(Change("prefetch_factor=4", loader=("prefetch_factor", 4)))
    if cuda and not loader["pinned"]:
        found.append(Change("pin_memory", loader=("pin_memory", True)))
    return found


def applicable(found: dict[str, Any], compile: bool, exact: bool) -> list[Change]:
    """Return the changes to try, in order.

    The loader's come first, since waiting for data hides any other gain. Those that keep the
    precision follow, since a lower precision loosens the check. From outside a workload, its model
    cannot be replaced, and its loop cannot be given a GradScaler.
    """
    cpu, cuda = found["kind"] == "cpu", found["kind"] == "cuda"
    native = not found.get("other_allocator")  # Others ignore its settings and refuse these graphs.
    lower = found["float32"] and not exact
    threads = sorted({max(1, found["threads"] // 2), found["cores"]} - {found["threads"]})
    mixed = partial(Change, lowers_precision=True, slot="autocast")
    compiled = partial(Change, compiles=True, slot="compile")
    compiling = "model = torch.compile(model{})  # for checkpoints, keep the original".format
    if outside := found.get("outside"):
        compiling, compile = "model.compile({})".format, compile and not found["compiled"]
    graphs = ("" if outside else ", ") + 'mode="reduce-overhead"'
    layout = Change("channels_last", "model.to(memory_format=torch.channels_last)")
    offers = [
        (found["images"], layout),
        (cpu and found["glibc"], Change("allocator", KEEP_FREED_MEMORY)),
        (
            found["nvidia"] and found["convolves"] and not found["benchmark"],
            Change("cudnn.benchmark", "torch.backends.cudnn.benchmark = True"),
        ),
        (
            found["mode"] == "infer" and found["norms"] and found["convolves"] and not outside,
            Change("fold-batch-norm", FOLD_BATCH_NORM),
        ),
        (found["can_fuse"], Change("fused-optimizer", FUSE_OPTIMIZER)),
        (found["nvidia"] and native, Change("allocator", EXPANDABLE_SEGMENTS)),
        *(
            (cpu, Change(f"threads={n}", f"torch.set_num_threads({n})", slot="threads"))
            for n in threads
        ),
        (lower and found["tf32"], Change("tf32", TF32, lowers_precision=True)),
        (lower and found["bf16"], mixed("amp-bf16", autocast="amp-bf16")),
        (lower and not cpu and not outside, mixed("amp-fp16", autocast="amp-fp16")),
        (lower and cuda and found["images"], layout),  # again, for tensor cores
        *((True, change) for change in _for_attention(found)),  # Some need 16 bits.
        (compile, compiled("compile", compiling(""))),
        (compile and cuda and native, compiled("cuda-graphs", compiling(graphs))),
    ]
    loading = _for_loader(found.get("loader"), found["cores"], cuda)
    return loading + [change for applies, change in offers if applies]


def added(recipe: Sequence[Change], change: Change) -> list[Change]:
    return [*(kept for kept in recipe if not kept.slot or kept.slot != change.slot), change]


def _setup(recipe: Sequence[Change]) -> str:
    # Folding makes new weights, which must then get the layout.
    ordered = sorted(recipe, key=lambda change: change.code != FOLD_BATCH_NORM)
    return "\n".join(change.code for change in ordered if change.code)


def _autocast(recipe: Sequence[Change]) -> str | None:
    return next((change.autocast for change in recipe if change.autocast), None)


def workload(
    parts: user_model.Parts, mode: str, device: str, recipe: Sequence[Change]
) -> Callable[[], Any]:
    setup, mixed = _setup(recipe), _autocast(recipe)
    return partial(user_model.build, parts, mode, device, setup=setup, mixed=mixed, live=False)


def code(recipe: Sequence[Change], mode: str, device: str) -> str:
    """Return the lines that apply the recipe in a user's script."""
    have = "`model` is on its device" + ("" if mode == "infer" else " and `optimizer` exists")
    parts = [f"# Once, when {have}:\n{_setup(recipe)}"] if _setup(recipe) else []
    if mixed := _autocast(recipe):
        kind, scaled = device.partition(":")[0], mixed == "amp-fp16"
        dtype = "float16" if scaled else "bfloat16"
        lines = ["# In each step:", f'with torch.autocast("{kind}", torch.{dtype}):']
        if mode == "infer":
            lines += ["    output = model(x)"]
        elif scaled:
            parts += [f'scaler = torch.amp.GradScaler("{kind}")  # once']
            lines += ["    loss = loss_fn(model(x), y)", "scaler.scale(loss).backward()"]
            lines += ["scaler.step(optimizer)", "scaler.update()"] * (mode == "train")
        else:
            lines += ["    loss = loss_fn(model(x), y)", "loss.backward()"]
            lines += ["optimizer.step()"] * (mode == "train")
        parts.append("\n".join(lines))
    return "\n\n".join(parts)
