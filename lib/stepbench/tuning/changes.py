"""The changes that `tune` tries. The code that it runs for each is the code that it prints."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

# What `surveying.survey` has found. Its `mode` is None for a workload whose loop is not ours.
Facts = dict[str, Any]


class Change(NamedTuple):
    name: str
    code: str = ""
    autocast: str | None = None  # a mixed precision
    lowers_precision: bool = False
    compiles: bool = False
    slot: str | None = None  # A recipe holds one change of each slot.
    loader: tuple[str, int] | None = None  # an argument of DataLoader, and its value

    @property
    def subject(self) -> str:
        """The variable that the code is about: `model`, `optimizer` or none."""
        return next((n for n in ("model", "optimizer") if re.search(rf"\b{n}\b", self.code)), "")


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
CUDA_GRAPHS = 'model.compile(mode="reduce-overhead")'
TF32 = "torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True"


def _for_attention(found: Facts) -> list[Change]:
    """Put each other back end first. torch falls back to the next where one cannot run."""
    changes = [Change("attention=sdpa", USE_SDPA)] if found["eager_attention"] else []
    present = {"cpu": ["flash"], "cuda": ["flash", "efficient"]}.get(found["kind"], [])
    if found["nvidia"]:
        present.append("cudnn")
    for name in (*present, "math"):
        if found["attention"] not in (None, name):
            order = (
                [name] if name == "math" else dict.fromkeys([name, "flash", "efficient", "math"])
            )
            code = PREFER_BACK_END.format(", ".join(f"SDPBackend.{BACK_ENDS[n]}" for n in order))
            changes.append(Change(f"attention={name}", code, slot="attention"))
    return changes


def _for_loader(loader: Mapping[str, int] | None, cores: int, cuda: bool) -> list[Change]:
    """More workers than cores can still gain, where they wait for a disk or a network."""
    if not loader:
        return []
    counts = [n for n in (2, 4, 8, 16) if loader["workers"] < n <= 4 * cores][-3:]
    if loader["workers"]:
        counts.append(0)
    found = [Change(f"num_workers={n}", slot="workers", loader=("num_workers", n)) for n in counts]
    if loader["prefetch"] < 4:
        found.append(Change("prefetch_factor=4", loader=("prefetch_factor", 4)))
    if cuda and not loader["pinned"]:
        found.append(Change("pin_memory", loader=("pin_memory", True)))
    return found


def applicable(found: Facts, compile: bool, exact: bool) -> list[Change]:
    """Return the changes to try, in order.

    The loader's come first, since waiting for data hides any other gain. Those that keep the
    precision follow, since a lower precision loosens the check. Only in a loop of ours can the
    model be replaced, or a GradScaler be added.
    """
    cpu, cuda = found["kind"] == "cpu", found["kind"] == "cuda"
    native = not found["other_allocator"]  # Others ignore its settings and refuse these graphs.
    lower = found["float32"] and not exact
    threads = sorted({max(1, found["threads"] // 2), found["cores"]} - {found["threads"]})
    mixed = partial(Change, lowers_precision=True, slot="autocast")
    compiled = partial(Change, compiles=True, slot="compile")
    compile = compile and found["compilable"]
    layout = Change("channels_last", "model.to(memory_format=torch.channels_last)")
    offers = [
        (found["images"], layout),
        (cpu and found["glibc"], Change("allocator", KEEP_FREED_MEMORY)),
        (
            found["nvidia"] and found["convolves"] and not found["benchmark"],
            Change("cudnn.benchmark", "torch.backends.cudnn.benchmark = True"),
        ),
        (
            found["mode"] == "infer" and found["norms"] and found["convolves"],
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
        (lower and not cpu and found["mode"], mixed("amp-fp16", autocast="amp-fp16")),
        (lower and cuda and found["images"], layout),  # again, for tensor cores
        *((True, change) for change in _for_attention(found)),  # Some need 16 bits.
        (compile, compiled("compile", "model.compile()")),
        (compile and cuda and native, compiled("cuda-graphs", CUDA_GRAPHS)),
    ]
    loading = _for_loader(found["loader"], found["cores"], cuda)
    return loading + [change for applies, change in offers if applies]


def added(recipe: Sequence[Change], change: Change) -> list[Change]:
    return [*(kept for kept in recipe if not kept.slot or kept.slot != change.slot), change]


def in_order(recipe: Sequence[Change]) -> list[Change]:
    """Put folding first, since it makes new weights, which must then get the layout."""
    return sorted(recipe, key=lambda change: change.code != FOLD_BATCH_NORM)


def autocast_of(recipe: Sequence[Change]) -> str | None:
    return next((change.autocast for change in recipe if change.autocast), None)


def loader_options(recipe: Sequence[Change]) -> dict[str, int | None]:
    """Return the arguments for a DataLoader. Without workers, it refuses those that need some."""
    options: dict[str, int | None] = dict(change.loader for change in recipe if change.loader)
    if options.get("num_workers") == 0:
        options |= {"persistent_workers": False, "prefetch_factor": None}
    return options


def workers(recipe: Sequence[Change], found: Facts) -> int | None:
    return loader_options(recipe).get("num_workers", found["loader"]["workers"])
