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
}
WITH_TF32 = ("Ampere", "Ada", "Hopper", "Blackwell")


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


@cache
def card_key(device_name: str) -> str:
    """Normalise a card's name, so that `1080ti` and `NVIDIA GeForce GTX 1080 Ti` are equal."""
    noise = r"nvidia|geforce|tesla|amd|radeon|graphics|[gr]tx(?= ?\d)|\(\d+\)|[\W_]"
    return re.sub(noise, "", device_name.lower())


def same_card(one: str, other: str) -> bool:
    """Whether two device names mean the same card. One may add the vendor or the memory size."""
    return card_key(one) in card_key(other) or card_key(other) in card_key(one)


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
