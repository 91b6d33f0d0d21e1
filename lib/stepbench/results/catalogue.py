"""Reference data on models and cards. Reading it needs neither torch nor the hardware."""

import csv
import re
from functools import cache
from typing import Any, NamedTuple

from stepbench import places

# What a row's clock covered.
STEP, COPY_AND_STEP = "the step", "the copy to the device and the step"

# Oldest first. A name takes the first that matches.
GENERATIONS = {
    "Pascal": r"gtx ?10\d0|titan xp|\bp(4|40|100)\b",
    "Volta": r"\bg?v100|titan v",
    "Turing": r"rtx ?20[6-8]0|gtx ?16\d0|titan rtx|\bt4\b|quadro rtx",
    "Ampere": r"rtx ?30\d0|\ba(2|10g?|16|30|40|100|800)\b|rtx a\d",
    "Ada": r"rtx ?40[5-9]0|\bl(4|40s?|20)\b|\bada\b",
    "Hopper": r"\bg?h(20|100|200|800)\b",
    "Blackwell": r"rtx ?50[5-9]0|\bg?b[123]00\b|blackwell",
    "RDNA 1": r"\brx ?5\d00",
    "RDNA 2": r"\brx ?6\d\d0|radeon 6\d0m",
    "RDNA 3": r"\brx ?7\d00|radeon 7\d0m",
    "RDNA 4": r"\brx ?90\d0",
    "CDNA": r"\bmi[1-4]\d\d",
}
WITH_TF32 = ("Ampere", "Ada", "Hopper", "Blackwell")
WITH_BF16 = (*WITH_TF32, "RDNA 3", "RDNA 4", "CDNA")


class Model(NamedTuple):
    """A model's work on one image of `size` pixels. It has every layer of those in `contains`."""

    size: int
    infer_flops: float
    train_flops: float
    infer_ops: int
    contains: tuple[str, ...]


def _table(*path: str) -> list[dict[str, str]]:
    with places.shipped("data").joinpath(*path).open(newline="") as file:
        return list(csv.DictReader(file))


@cache
def models() -> dict[str, Model]:
    return {
        row["model"]: Model(
            int(row["size"]),
            float(row["infer_flops"]),
            float(row["train_flops"]),
            int(row["infer_ops"]),
            tuple(row["contains"].split()),
        )
        for row in _table("models", "models.csv")
    }


def flops_an_image(model: Any, mode: Any, size: Any) -> float | None:
    if (known := models().get(model)) is None or size != known.size:
        return None
    return known.infer_flops if mode == "infer" else known.train_flops


def operations(model: Any, mode: Any) -> int | None:
    """Estimate the number of operations in one step of a known model."""
    known = models().get(model)
    return known.infer_ops * (1 if mode == "infer" else 3) if known else None


@cache
def generation(device_name: str) -> str | None:
    name = device_name.lower().replace("_", " ")
    return next((g for g, pattern in GENERATIONS.items() if re.search(pattern, name)), None)


def has_tf32(device_name: str) -> bool | None:
    known = generation(device_name)
    return None if known is None else known in WITH_TF32


# Words that make another model of the same number, and details that a name may leave out.
SUFFIXES = "ti|super|xtx|xt|gre|maxq|laptop|ada|blackwell|nvl|pro|max|ultra"
DETAILS = (r"nvidia|amd", r"pcie|sxm", r"\d+gb")


def _words(device_name: str) -> str:
    name = re.sub(r"[\W_]+", " ", re.sub(r"\(\d+\)", "", device_name.lower()))
    for pattern, replacement in (
        (r"geforce|tesla|quadro|[gr]tx", " nvidia "),
        (r"radeon|instinct|\brx", " amd "),
        (r"max ?q\b", " maxq "),
        (r"\bmobile\b", "laptop"),
        (r"(?<=\d) (?=gb\b|d\b)", ""),
        (r"\bsxm\d\b", "sxm"),
        (rf"(?<=\d)({SUFFIXES})?({SUFFIXES})\b", r" \1 \2"),
        (r"titan +(nvidia|v|xp|x)\b", r"titan\1"),
    ):
        name = re.sub(pattern, replacement, name)
    return name


@cache
def card_key(device_name: str) -> str:
    """Return a card's model, so that `1080ti` and `NVIDIA GeForce GTX 1080 Ti` are equal.

    It is empty for a name without a model, such as `AMD Radeon Graphics`.
    """
    words = [word for word in _words(device_name).split() if not re.fullmatch(DETAILS[-1], word)]
    model = next((word for word in words if re.search(r"\d|^titan", word)), "")
    suffixes = {word for word in words if re.fullmatch(SUFFIXES, word)}
    return model and " ".join([model, *sorted(suffixes)])


def is_generic(device_name: str) -> bool:
    """Whether a name gives only the maker, as ROCm's does for some cards."""
    return set(_words(device_name).split()) <= {"amd", "nvidia", "graphics", "tm"}


def same_card(one: str, other: str) -> bool:
    """Whether two device names mean the same model of card.

    One name may add the vendor, the board or the memory size. If both give one, it must agree.
    """
    if not card_key(one) or card_key(one) != card_key(other):
        return _words(one).split() == _words(other).split()
    stated = ([set(re.findall(rf"\b(?:{d})\b", _words(n))) for n in (one, other)] for d in DETAILS)
    return all(ours == theirs for ours, theirs in stated if ours and theirs)


@cache
def specifications() -> dict[str, dict[str, str]]:
    return {card_key(row["gpu"]): row for row in _table("published", "gpu_specs.csv")}


def full_name(device_name: str) -> str:
    return specifications().get(card_key(device_name), {}).get("gpu", device_name)


@cache
def peak(device_name: str, precision: str) -> float | None:
    """The FLOP/s of the fastest units that could do this precision's work on one such card."""
    if (card := specifications().get(card_key(device_name))) is None:
        return None
    fp16, fp32, fp64 = (1e9 * float(card[f"fp{bits}_gflops"]) for bits in (16, 32, 64))
    if precision in ("fp64", "fp32", "tf32"):
        return fp64 if precision == "fp64" else fp32
    # In a cycle, a CUDA core does one multiply-add and one of these tensor cores 64.
    return max(fp16, fp32, fp32 * 64 * int(card["tensor_cores"]) / int(card["cuda_cores"]))
