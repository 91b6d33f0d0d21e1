"""torch's process-wide settings: read them, and carry them into a worker."""

import sys
from collections.abc import Callable, Mapping
from copy import copy
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import multiprocessing
from torch.backends import cuda, cudnn, mha, opt_einsum
from torch.distributions import Distribution
from torch.utils._config_module import ConfigModule

Setting = tuple[Callable[[], Any], Callable[[Any], object]]  # a getter and a setter
C: Any = torch._C
COMPILER = "compiler"  # the entry for all that differs from the default in torch's config modules
CONTAINERS = dict, list, set
# These hold whatever cuDNN, cuBLAS or oneDNN is told, for a back end and for a kind of operator.
# Each falls back to the one before it with `all`.
PRECISIONS = {
    "fp32_precision": ("generic", "all"),
    "cuda_precision": ("cuda", "all"),
    "cudnn_rnn": ("cuda", "rnn"),
    "mkldnn_precision": ("mkldnn", "all"),
    "mkldnn_matmul": ("mkldnn", "matmul"),
    "mkldnn_conv": ("mkldnn", "conv"),
    "mkldnn_rnn": ("mkldnn", "rnn"),
}
# The functions of torch._C, with `{}` for get and set. A version of torch may lack some.
IN_C = {
    "cudnn_enabled": "_{}_cudnn_enabled",
    "cudnn_benchmark": "_{}_cudnn_benchmark",
    "cudnn_deterministic": "_{}_cudnn_deterministic",
    "cudnn_benchmark_limit": "_cuda_{}_cudnn_benchmark_limit",
    "cudnn_depthwise": "_{}_cudnn_depthwise_kernel",
    "miopen_immediate": "_{}_miopen_immediate",
    "fp16_accumulation": "_{}_cublas_allow_fp16_accumulation",
    "grouped_gemm": "_{}_cublaslt_prefer_grouped_gemm",
    "sm_carveout": "_{}_sm_carveout_experimental",
    "mkldnn_enabled": "_{}_mkldnn_enabled",
    "mkldnn_deterministic": "_{}_mkldnn_deterministic",
    "onednn_tf32": "_{}_onednn_allow_tf32",
    "nnpack_enabled": "_{}_nnpack_enabled",
    "cpu_fp16_reduction": "_{}_cpu_allow_fp16_reduced_precision_reduction",
    "quantized_engine": "_{}_qengine",
    "math_sdp_reduction": "_{}_math_sdp_allow_fp16_bf16_reduction",
    "fill_uninitialized": "_{}_deterministic_fill_uninitialized_memory",
    "jit_optimize": "_{}_graph_executor_optimize",
    "jit_profiled_runs": "_jit_{}_num_profiled_runs",
    "allocator": "_accelerator_{}AllocatorSettings",
    "interop_threads": "{}_num_interop_threads",
}
# The same, where the getter has a name of its own.
IN_C_APART = {
    "flash_sdp": ("_get_flash_sdp_enabled", "_set_sdp_use_flash"),
    "fa3_sdp": ("_get_fa3_sdp_enabled", "_set_sdp_use_fa3"),
    "mem_efficient_sdp": ("_get_mem_efficient_sdp_enabled", "_set_sdp_use_mem_efficient"),
    "math_sdp": ("_get_math_sdp_enabled", "_set_sdp_use_math"),
    "cudnn_sdp": ("_get_cudnn_sdp_enabled", "_set_sdp_use_cudnn"),
    "overrideable_sdp": ("_get_overrideable_sdp_enabled", "_set_sdp_use_overrideable"),
    "cudnn_empty_cache": (
        "_cuda_get_conv_benchmark_empty_cache",
        "_cudnn_set_conv_benchmark_empty_cache",
    ),
    "tunable_op": ("_cuda_tunableop_is_enabled", "_cuda_tunableop_enable"),
    "tunable_op_tuning": ("_cuda_tunableop_tuning_is_enabled", "_cuda_tunableop_tuning_enable"),
    "grad_enabled": ("is_grad_enabled", "_set_grad_enabled"),
    "autocast_cache": ("is_autocast_cache_enabled", "set_autocast_cache_enabled"),
    "autograd_threads": ("_is_multithreading_enabled", "_set_multithreading_enabled"),
    "view_replay": ("_is_view_replay_enabled", "_set_view_replay_enabled"),
    "sparse_checks": ("_check_sparse_tensor_invariants", "_set_check_sparse_tensor_invariants"),
    "jit_fuser": ("_jit_texpr_fuser_enabled", "_jit_set_texpr_fuser_enabled"),
    "jit_onednn": ("_jit_llga_enabled", "_jit_set_llga_enabled"),
}


def _attribute(owner: object, name: str) -> Setting:
    return partial(getattr, owner, name), partial(setattr, owner, name)


def _dtype(getter: Callable[[], torch.dtype], setter: Callable[[Any], object]) -> Setting:
    return lambda: str(getter()).removeprefix("torch."), lambda name: setter(getattr(torch, name))


def _autocast(device: str) -> dict[str, Setting]:
    enabled = (
        partial(torch.is_autocast_enabled, device),
        partial(torch.set_autocast_enabled, device),
    )
    dtype = partial(torch.get_autocast_dtype, device), partial(torch.set_autocast_dtype, device)
    return {f"{device}_autocast": enabled, f"{device}_autocast_dtype": _dtype(*dtype)}


def _older(getter: Callable[[], Any], setter: Callable[[Any], object], default: Any) -> Setting:
    """Such a getter raises once the newer `fp32_precision` contradicts it. That reads as None."""

    def get() -> Any:
        try:
            return getter()
        except RuntimeError:
            return None

    return get, lambda value: setter(default if value is None else value)


def _precision(*key: str) -> Setting:
    return partial(C._get_fp32_precision_getter, *key), partial(C._set_fp32_precision_setter, *key)


def _tf32(operator: str) -> Setting:
    get, put = _precision("cuda", operator)
    return lambda: get() == "tf32", lambda on: put("tf32" if on else "ieee")


def _reduction(dtype: str) -> Setting:
    """It is true or false, or "no split" if the sums may not be split either."""
    name = f"cublas_allow_{dtype}_reduced_precision_reduction"
    get, put = getattr(C, f"_get_{name}"), getattr(C, f"_set_{name}")
    words = {(True, True): True, (False, True): False, (False, False): "no split"}

    def choose(how: bool | str) -> object:
        return put(False, False) if how == "no split" else put(how)

    return lambda: words.get(get(), get()), choose


def _library(name: str) -> Setting:
    get, put = (getattr(C, f"_{verb}_{name}_preferred_backend") for verb in ("get", "set"))

    def chosen() -> str | None:
        """On ROCm, asking would open the GPU, and a process that has done so cannot fork."""
        return None if torch.version.hip and not torch.cuda.is_initialized() else get().name

    return chosen, lambda name: name and put(getattr(type(get()), name))


def _levels(on: Callable[[], bool], more: Callable[[], bool], word: str) -> Callable[[], Any]:
    return lambda: on() and (word if more() else True)


def _stance() -> str:
    """Importing the compiler takes seconds, and until then it has its defaults."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return frames._stance.stance if frames else "default"


def _backend() -> Any:
    is_known = "torch._dynamo" in sys.modules and hasattr(torch.compiler, "get_default_backend")
    return torch.compiler.get_default_backend() if is_known else "inductor"


def _configs() -> dict[str, Any]:
    """Return the settings of the compiler and its like that are not at their defaults."""
    found = {}
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ConfigModule) and name == module.__name__:
            for key, entry in module._config.items():
                is_set = not (entry.alias or entry.hide or module._is_default(key))
                if is_set and (value := getattr(module, key)) != entry.default:
                    found[f"{name}:{key}"] = copy(value) if type(value) in CONTAINERS else value
    return found


def _set_configs(wanted: Mapping[str, Any]) -> None:
    for name in {*_configs(), *wanted}:
        config, key = import_module(name.partition(":")[0]), name.partition(":")[2]
        setattr(config, key, wanted.get(name, config._config[key].default))


# They are set in this order, and a later one may correct what an earlier one has set too.
SETTINGS: dict[str, Setting] = {
    "threads": (torch.get_num_threads, torch.set_num_threads),
    "default_dtype": _dtype(torch.get_default_dtype, torch.set_default_dtype),
    "default_device": (lambda: str(torch.get_default_device()), torch.set_default_device),
    "deterministic": (
        _levels(C._get_deterministic_algorithms, C._get_deterministic_algorithms_warn_only, "warn"),
        lambda how: torch.use_deterministic_algorithms(bool(how), warn_only=how == "warn"),
    ),
    "detect_anomaly": (
        _levels(torch.is_anomaly_enabled, lambda: not C.is_anomaly_check_nan_enabled(), "no NaN"),
        lambda how: torch.set_anomaly_enabled(bool(how), how != "no NaN"),
    ),
    "flush_denormal": (lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
    "matmul_precision": _older(
        torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"
    ),
    "cudnn_tf32": _older(*_attribute(cudnn, "allow_tf32"), True),
    **{name: _precision(*key) for name, key in PRECISIONS.items()},
    "tf32_matmul": _tf32("matmul"),
    "tf32_conv": _tf32("conv"),
    **{f"{dtype}_reduction": _reduction(dtype) for dtype in ("fp16", "bf16")},
    **_autocast("cpu"),
    **_autocast("cuda"),
    **{f"{name}_library": _library(name) for name in ("blas", "linalg", "rocm_fa")},
    **{
        name: (getattr(C, get), getattr(C, put))
        for name, (get, put) in (
            {name: (both.format("get"), both.format("set")) for name, both in IN_C.items()}
            | IN_C_APART
        ).items()
        if hasattr(C, get)
    },
    "sdp_priority": (lambda: [*map(int, C._get_sdp_priority_order())], C._set_sdp_priority_order),
    "mha_fastpath": (mha.get_fastpath_enabled, mha.set_fastpath_enabled),
    "opt_einsum": _attribute(opt_einsum, "enabled"),
    "opt_einsum_strategy": _attribute(opt_einsum, "strategy"),
    "validate_args": (lambda: Distribution._validate_args, Distribution.set_default_validate_args),
    "sharing": (multiprocessing.get_sharing_strategy, multiprocessing.set_sharing_strategy),
    **{
        name: tuple(
            getattr(torch.__future__, f"{verb}_{name}_on_conversion") for verb in ("get", "set")
        )
        for name in ("swap_module_params", "overwrite_module_params")
    },
    "stance": (_stance, torch.compiler.set_stance),
    "default_backend": (_backend, lambda it: torch.compiler.set_default_backend(it)),
    COMPILER: (_configs, _set_configs),
}


def read() -> dict[str, Any]:
    return {name: getter() for name, (getter, _) in SETTINGS.items()}


def stored() -> dict[str, Any]:
    """Return the settings as plain values, for a record. The compiler's may be any objects."""

    def plain(value: Any) -> Any:
        if isinstance(value, set | frozenset | list | tuple):
            items = [str(plain(each)) for each in value]
            return ", ".join(items if isinstance(value, list | tuple) else sorted(items))
        if isinstance(value, dict):
            return plain([f"{key}={plain(each)}" for key, each in value.items()])
        simple = isinstance(value, bool | int | float | str | None)
        return value if simple else getattr(value, "__qualname__", type(value).__qualname__)

    found = read() | {"default_backend": plain(_backend())}
    return found | {name.replace(":", "."): plain(v) for name, v in found.pop(COMPILER).items()}


def apply(wanted: Mapping[str, Any]) -> None:
    for name, (getter, setter) in SETTINGS.items():
        if name in wanted and wanted[name] != getter():
            setter(wanted[name])


def set_tf32(on: bool) -> None:
    """Make float32 exact, or give it TF32 on a GPU, whichever of torch's switches were used."""
    apply(dict.fromkeys(PRECISIONS, "none"))
    cuda.matmul.allow_tf32 = cudnn.allow_tf32 = on
