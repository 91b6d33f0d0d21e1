"""How often the check of results catches a planted mistake, and confirms a harmless change."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from common import Result, Row, Verdict, pick, setting
from stepbench import MeasurementError
from stepbench.checking.checker import Checker
from stepbench.processes.packing import pack
from stepbench.processes.worker import Worker

Changes = dict[tuple[str, str], list[str]]  # for each model and precision of planted.py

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
AUTOCAST = ["amp-bf16", "amp-fp16"]

CPU_MISTAKES = {
    (model, precision): names for model, names in MISTAKES.items() for precision in PRECISIONS
}
# With AdamW these change nothing in pure bf16, which rounds their effect away.
ROUNDED_AWAY = "no weight decay", "wrong group", "amsgrad"
for group in (("mlp", "bf16"), ("transformer", "bf16")):
    CPU_MISTAKES[group] = [name for name in CPU_MISTAKES[group] if name not in ROUNDED_AWAY]
CPU_HARMLESS = {
    (model, precision): names + AUTOCAST if precision == "fp32" else names
    for model, names in HARMLESS.items()
    for precision in PRECISIONS
}
CPU_COMPILED = {("gpt", "fp32"): ["inductor"]}

# A process costs seconds on a GPU, so there are fewer changes there, on larger models.
IN_A_RESNET = [*EVERYWHERE, "momentum", "nesterov", "batch-norm momentum"]
IN_A_RESNET += ["eval() left on", "no label smoothing"]
IN_A_GPT = ["no weight decay", "no clipping", "no zero_grad", "betas", "Adam for AdamW", "lr +15%"]
IN_A_GPT += ["no causal mask", "unscaled attention", "eval() left on", "no label smoothing"]
GPU_MISTAKES = {
    ("resnet", "fp32"): IN_A_RESNET,
    ("resnet", "amp-bf16"): IN_A_RESNET,
    ("gpt", "fp32"): IN_A_GPT,
    ("fused-gpt", "amp-bf16"): IN_A_GPT,
}
GPU_HARMLESS = {
    ("resnet", "fp32"): ["identical", "channels_last", "cudnn.benchmark", "tf32", *AUTOCAST],
    ("resnet", "amp-bf16"): ["identical", "channels_last", "cudnn.benchmark", "fused"],
    ("gpt", "fp32"): ["identical", "fused attention", "tf32", *AUTOCAST, "graphed callable"],
    ("gpt", "amp-bf16"): ["fused attention"],
    ("fused-gpt", "amp-bf16"): ["identical", "fused"],
}
GPU_COMPILED = {("gpt", "fp32"): ["inductor"], ("fused-gpt", "amp-bf16"): ["reduce-overhead"]}

TOY_MISTAKES = {("resnet", "fp32"): ["momentum"], ("fused-gpt", "amp-bf16"): ["no causal mask"]}
TOY_HARMLESS = {("gpt", "fp32"): ["identical", "fused attention", "tf32", "amp-bf16"]}
TOY_COMPILED = {("gpt", "fp32"): ["compiled", "reduce-overhead"]}

ANSWERED = "same", "different", "unchecked"  # Any other kind of answer is a failure.
_starting = threading.Lock()  # Only one thread at a time may ask the fork server for a worker.


class Answer(NamedTuple):
    case: str
    kind: str  # same, different, unchecked, or the status of a failure
    words: str


def _call(_side: str, *request: Any) -> Any:
    with _starting:
        worker = Worker()
    with worker:
        return worker.call(*request, timeout=3600)


def _build(model: str, precision: str, change: str = "") -> Any:
    import planted  # Only workers need torch.

    return planted.build(model, precision, change)


def _examine(model: str, precision: str, names: list[str]) -> list[Answer]:
    """Check each change against one baseline. One that crashes loses only its own answer."""
    build, checker, answers = partial(_build, model, precision), None, []
    for name in names:
        try:
            checker = checker or Checker(_call, "baseline", pack(build, {}))
            check = checker.examine(name, pack(build, {"change": name}))["check"]
            kind = {True: "same", False: "different", None: "unchecked"}[check["same"]]
            words = check["words"]
        except MeasurementError as error:
            kind, words = error.status, error.reason
            print(*getattr(error, "__notes__", ()), sep="\n")
        answers.append(Answer(f"{model}, {precision}, {name}", kind, words))
        print(": ".join(answers[-1]))
    return answers


def _answers(changes: Changes) -> list[Answer]:
    with ThreadPoolExecutor(setting().cores) as pool:
        groups = [pool.submit(_examine, *group, names) for group, names in changes.items()]
        return [answer for group in groups for answer in group.result()]


def share_of(answers: list[Answer], kind: str, what: str, least: int, most: int = 100) -> Result:
    """Judge the percentage of one kind among the answers that this device could give.

    A crash counts against a least share, and does not help to stay under a greatest one.
    """
    kinds = [answer.kind for answer in answers if answer.kind != "unsupported"]
    if not least:
        kinds = [each for each in kinds if each in ANSWERED]
    target = "all" if least == 100 else f"at least {least}%" if least else f"at most {most}%"
    if not kinds:
        return Result(what, target, "none of them ran on this device", Verdict.NOT_MEASURED)
    met = least * len(kinds) <= 100 * kinds.count(kind) <= most * len(kinds)
    if met and setting().toy:  # A few cases do not show a rate.
        met = Verdict.NOT_JUDGED
    return Result(what, target, f"{kinds.count(kind)} of {len(kinds)}", met)


def exceptions(answers: list[Answer], right: str) -> Iterator[Result]:
    """Yield a line for each answer that is not the `right` one."""
    verdicts = dict.fromkeys(ANSWERED, Verdict.REPORTED)
    verdicts["unsupported"] = Verdict.NOT_MEASURED
    for case, kind, words in answers:
        if kind != right:
            yield Result(case, right, f"{kind}: {words}", verdicts.get(kind, Verdict.FAILED))


def mistakes() -> Iterator[Result]:
    answers = _answers(pick(GPU_MISTAKES, CPU_MISTAKES, TOY_MISTAKES))
    yield share_of(answers, "different", "planted mistakes caught", 90)
    yield share_of(answers, "same", "planted mistakes called the same", 0, 5)
    yield from exceptions(answers, "different")


def harmless(what: str, *changes: Changes) -> Iterator[Result]:
    answers = _answers(pick(*changes))
    yield share_of(answers, "same", what, pick(100, 95, 100))
    yield from exceptions(answers, "same")


def _confirming(what: str, changes: list[Changes], cores: int) -> Row:
    return Row(partial(harmless, what, *changes), what, "all on a GPU; 95% on a CPU", 110, cores)


BENCHMARKS = {
    "mistakes": Row(mistakes, "planted mistakes caught", "at least 90%", 110, cores=4),
    "harmless": _confirming(
        "harmless changes confirmed", [GPU_HARMLESS, CPU_HARMLESS, TOY_HARMLESS], cores=2
    ),
    "harmless-compiled": _confirming(
        "`torch.compile` confirmed", [GPU_COMPILED, CPU_COMPILED, TOY_COMPILED], cores=2
    ),
}
