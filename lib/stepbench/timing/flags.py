"""torch's process-wide settings: read them, and carry them into a worker."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import torch

# Name -> attribute under torch.backends.
SWITCHES = {
    "cudnn_enabled": "cudnn.enabled",
    "cudnn_benchmark": "cudnn.benchmark",
    "cudnn_deterministic": "cudnn.deterministic",
    "fp16_reduction": "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "bf16_reduction": "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "fp16_accumulation": "cuda.matmul.allow_fp16_accumulation",
    "mkldnn_enabled": "mkldnn.enabled",
    "mkldnn_matmul": "mkldnn.matmul.fp32_precision",
}
# The attention back ends, each with a getter and a setter in torch.backends.cuda.
ATTENTION = {
    **{
        f"{name}_sdp": (f"{name}_sdp_enabled", f"enable_{name}_sdp")
        for name in ("flash", "mem_efficient", "math", "cudnn")
    },
    "math_sdp_reduction": (
        "fp16_bf16_reduction_math_sdp_allowed",
        "allow_fp16_bf16_reduction_math_sdp",
    ),
}


def _owner(name: str) -> tuple[Any, str]:
    *path, attribute = SWITCHES[name].split(".")
    return reduce(getattr, path, torch.backends), attribute


def read() -> dict[str, Any]:
    backends: Any = torch.backends
    return {
        "threads": torch.get_num_threads(),
        "default_dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "default_device": str(torch.get_default_device()),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "detect_anomaly": torch.is_anomaly_enabled(),
        # The new getters always answer; the old ones raise once the new setters have been used.
        "tf32_matmul": backends.cuda.matmul.fp32_precision == "tf32",
        "tf32_conv": backends.cudnn.conv.fp32_precision == "tf32",
        **{name: getattr(*_owner(name)) for name in SWITCHES},
        **{name: getattr(backends.cuda, getter)() for name, (getter, _) in ATTENTION.items()},
        "sdp_priority": [int(backend) for backend in torch._C._get_sdp_priority_order()],
        "mha_fastpath": backends.mha.get_fastpath_enabled(),
    }


def apply(wanted: Mapping[str, Any]) -> None:
    current = read()
    for name, value in wanted.items():
        if value == current[name]:
            continue
        match name:
            case "threads":
                torch.set_num_threads(value)
            case "default_dtype":
                torch.set_default_dtype(getattr(torch, value))
            case "default_device":
                torch.set_default_device(value)
            case "deterministic":
                torch.use_deterministic_algorithms(value)
            case "detect_anomaly":
                torch.set_anomaly_enabled(value)
            # The old setters, since torch.compile still reads the old flags.
            case "tf32_matmul":
                torch.backends.cuda.matmul.allow_tf32 = value
            case "tf32_conv":
                torch.backends.cudnn.allow_tf32 = value
            case "sdp_priority":
                torch._C._set_sdp_priority_order(value)
            case "mha_fastpath":
                torch.backends.mha.set_fastpath_enabled(value)
            case _ if name in ATTENTION:
                getattr(torch.backends.cuda, ATTENTION[name][1])(value)
            case _:
                setattr(*_owner(name), value)
