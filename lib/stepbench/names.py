"""The vocabulary of cases: modes, precisions, profiles and devices."""

import re
from collections.abc import Sequence

from stepbench.errors import InputError, choose

MODES = ("infer", "fwd-bwd", "train")
PROFILES = ("smoke", "quick", "full")

# Precision -> the dtype that its matrix products and convolutions must run in.
PRECISIONS = {
    "fp32": "float32",
    "tf32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "amp-fp16": "float16",
    "amp-bf16": "bfloat16",
    "fp64": "float64",
}
ALIASES = {"double": "fp64", "single": "fp32", "float": "fp32", "half": "fp16"}


def precision(name: object) -> str:
    known = choose("precision", name, [*PRECISIONS, *ALIASES])
    return ALIASES.get(known, known)


def family(model: str) -> str:
    return re.split(r"\d|_", model.replace("wide_", "wide "))[0]


def device(name: object, available: Sequence[str]) -> str:
    """Return a device's full name. `auto` gives the first of `available`, which is the best."""
    text = str(name)
    if text == "auto":
        return available[0]
    for candidate in (text, f"{text}:0", text.removesuffix(":0")):
        if candidate in available:
            return candidate
    if text.partition(":")[0] in ("cuda", "mps", "xpu"):
        raise InputError(f"torch sees no device {text!r} here; choose from: {', '.join(available)}")
    return choose("device", text, available)
