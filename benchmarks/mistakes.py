"""How often the check of results catches a planted mistake, and confirms a harmless change."""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import planted
from common import Result
from stepbench.checking.checker import Checker
from stepbench.processes.packing import pack
from stepbench.processes.worker import Worker

EVERYWHERE = ["no weight decay", "no clipping", "no scheduler", "no zero_grad", "no EMA"]
MISTAKES = {
    "cnn": [
        *EVERYWHERE,
        *("other schedule", "momentum", "nesterov", "frozen statistics", "batch-norm momentum"),
        *("eval() left on", "EMA decay", "no label smoothing"),
    ],
    "mlp": [
        *EVERYWHERE,
        *("lr +15%", "eps", "maximize", "Adam for AdamW", "parameter left out", "EMA decay"),
        *("eval() left on", "loss not divided", "small gradient negated"),
    ],
    "transformer": [
        *EVERYWHERE,
        *("betas", "amsgrad", "wrong group", "no causal mask", "no padding mask", "EMA decay"),
        *("unscaled attention", "no label smoothing"),
    ],
}
HARMLESS = {
    "cnn": ["fused", "channels_last", "in place", "schedule by hand", "foreach EMA", "compiled"],
    "mlp": ["foreach", "zero_grad last", "zeros for None", "schedule by hand", "metrics"],
    "transformer": ["fused", "fused attention", "checkpointing", "micro-batches"],
}
PRECISIONS = ("fp32", "amp-bf16", "bf16")


def _call(_side: str, *request: Any) -> Any:
    with Worker() as worker:
        return worker.call(*request, timeout=300)


def _answers(changes: dict[str, list[str]], right: bool) -> list[bool | None]:
    """Each change in each precision. Those that get another answer than `right` are printed."""
    answers = []
    for model, names in changes.items():
        for precision in PRECISIONS:
            build = partial(planted.build, model, precision)
            checker = Checker(_call, "baseline", pack(build, {}))
            mixed = ["amp-bf16", "amp-fp16"] if right and precision == "fp32" else []
            for name in names + mixed:
                check = checker.examine(name, pack(build, {"change": name}))["check"]
                answers.append(check["same"])
                if check["same"] is not right:
                    print(f"{model}, {precision}, {name}: {check['words']}", file=sys.stderr)
    return answers


def mistakes() -> Iterator[Result]:
    answers = _answers(MISTAKES, right=False)
    caught, passed, n = answers.count(False), answers.count(True), len(answers)
    yield Result("planted mistakes caught", "at least 90%", f"{caught} of {n}", caught >= 0.9 * n)
    what = "planted mistakes called the same"
    yield Result(what, "at most 5%", f"{passed} of {n}", passed <= 0.05 * n)


def harmless() -> Iterator[Result]:
    answers = _answers(HARMLESS, right=True)
    confirmed, n = answers.count(True), len(answers)
    what = "harmless changes confirmed"
    yield Result(what, "at least 95%", f"{confirmed} of {n}", confirmed >= 0.95 * n)


BENCHMARKS = {"mistakes": mistakes, "harmless": harmless}
