"""The sentences that say why a step is slow, and what to try. docs/profiling.md has the rules."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from stepbench import text
from stepbench.profiling.causes import Cause
from stepbench.results import epochs
from stepbench.schema import CaseFields, CourseFields

MAX_FINDINGS = 5
# The share of the step from which each cause is worth a sentence.
MIN_SHARES = {"data": 0.05, "sync": 0.05, "copies": 0.05, "compiling": 0.05, "communication": 0.05}
MIN_SHARES |= {"optimizer": 0.15, "tiny here": 0.1, "tiny": 0.3, "slow": 0.15, "phase": 0.1}
MIN_SHARES |= {"evaluation": 0.1, "saving": 0.05}
MIN_GAIN = 0.02  # of a script's epoch, for any advice
MIN_TINY = {"tiny": 50, "tiny here": 100}  # operations a step
URGENT = ("growth", "graphs", "recompiled")  # These come first, since they end or stall a run.
WAITS = ("communication", "straggler")
FAR_BELOW, NEAR = 0.1, 0.3  # shares of the ceiling
FAR_ABOVE, MIN_LAYERS = 2.5, 5  # times the next row, in a model of that many layers
WORDS = {
    "data": "{who} waits {spent} for data{at}. {remedy}",
    "sync": "The host synchronises with the device {times}{aside}{at}, and cannot queue work "
    "meanwhile. {remedy}",
    "reads": "The step reads a tensor's value into Python {times}{at}. On a GPU, each read such as "
    ".item() synchronises the host with it. Keep the values in tensors.",
    "copies": "The step copies from unpinned memory {times}{at}, and the host waits for each copy. "
    "{remedy}",
    "tiny": "The host takes {spent} to start many tiny {work} ({count} under 20 µs). "
    "Try a larger batch{graphs}{compile}.",
    "tiny here": "The host takes {spent} to start {count} tiny {work}{at}. "
    "Try whole tensors in place of a loop{compile}.",
    "optimizer": "The optimizer{aside} is not fused, and takes {spent} in {count} operations{at}. "
    "{remedy}",
    "communication": "Communication is not hidden behind computing for {spent}, which includes "
    "waiting for slower ranks. Try a larger batch, or accumulate gradients under no_sync().",
    "straggler": "Rank {count} holds up the others by {spent}{detail}{here}.",
    "compiling": "torch.compile compiles or recompiles during the steps, for {spent}{at}. "
    "If they are not the first steps, TORCH_LOGS=recompiles says why.",
    "recompiled": "torch.compile recompiled {place} {count} times after the first step{aside}. "
    "Pass what changes as a tensor, or pad it to one shape. That would have saved {seconds}.",
    "growth": "Memory grows by {size} a step, which may be a leak: the loop keeps tensors{made}. "
    "If that goes on, keeping numbers in their place saves {thousand} in 1,000 steps.",
    "graphs": "Memory grows with every step, which leaks {count} nodes of its autograd graph. "
    "A loss or an output is summed or stored as it is, so .detach() it first.",
    "slow": "{detail}",
    "evaluation": "Evaluation takes {detail}. {remedy}",
    "saving": "Saving takes {detail}. {remedy}",
    "phase": "The loop spends {spent} ({share}) in {place}. {detail}",
}
REMEDIES = {
    "one process": "The DataLoader runs in the loop's own process, so give it workers.",
    "workers": "Give the DataLoader more workers, or make each sample cheaper to load.",
    "data": "Load in other processes, as a DataLoader with workers does.",
    "copies": "Pin the memory (pin_memory=True), and copy with non_blocking=True.",
    "sync": "Keep values on the device, and read them less often.",
    "optimizer": "Try fused=True.",
    "evaluation": "Evaluate less often, on fewer batches, or with a larger batch.",
    "saving": "Save less often, or to a faster disk.",
    "compile": "torch.compile",
    "autocast": "autocast",
}
# What takes their place where a framework runs the loop, and has arguments for it.
ARGUMENTS = {
    "Trainer": {
        "one process": "Give TrainingArguments dataloader_num_workers=4 or more.",
        "workers": "Raise dataloader_num_workers in TrainingArguments, or load less for a sample.",
        "copies": "Give TrainingArguments dataloader_pin_memory=True and "
        'accelerator_config={"non_blocking": True}.',
        "sync": "Give TrainingArguments logging_nan_inf_filter=False, and raise logging_steps.",
        "optimizer": 'For AdamW, give TrainingArguments optim="adamw_torch_fused".',
        "evaluation": "Raise eval_steps or per_device_eval_batch_size in TrainingArguments.",
        "saving": "Raise save_steps in TrainingArguments, or give it save_only_model=True.",
        "compile": "torch_compile=True in TrainingArguments",
        "autocast": "bf16=True in TrainingArguments",
    },
    "Lightning": {
        "evaluation": "Give the Trainer check_val_every_n_epoch or limit_val_batches.",
        "saving": "Give ModelCheckpoint every_n_epochs, or save_weights_only=True.",
        "autocast": 'precision="bf16-mixed" in the Trainer',
    },
}


class Span(NamedTuple):
    """The time that the findings are about."""

    seconds: float
    is_step: bool  # Otherwise it is a whole trace.
    on_cpu: bool
    case: CaseFields | None = None  # a script's measurement

    def remedy(self, name: str) -> str | None:
        script: Any = self.case.get("script", {}) if self.case else {}
        if name == "compile" and script.get("compiled"):
            return None
        return ARGUMENTS.get(script.get("framework"), {}).get(name) or REMEDIES.get(name)

    @property
    def whole(self) -> tuple[float, str]:
        """The seconds that a share refers to, as they fall on one step, and their name."""
        if self.case and (course := self.case.get("course")):
            name = "epoch" if course["epoch_steps"] else "step"
            return self.seconds + epochs.beside_s(course), name
        return self.seconds, "step" if self.is_step else "trace"


class Finding(str):
    """A finding's words. It also has its `kind`, its `place` and `gain_s`.

    `gain_s` is the most that a fix could take off a step, or None if it is about something else.
    """

    kind: str
    place: str
    gain_s: float | None


def _number(count: float) -> str:
    return f"{count:,.0f}" if count >= 10 or count % 1 == 0 else f"{count:.2g}"


def _words(cause: Cause, span: Span) -> str:
    count, place, detail = cause.get("count", 0), cause["place"], cause.get("detail", "")
    each, on_cpu = "a step" if span.is_step else "in the trace", span.on_cpu
    whole_s, whole = span.whole
    return WORDS[cause["kind"]].format(
        seconds=text.seconds(cause["seconds"]),
        spent=f"{text.seconds(cause['seconds'])} {each}",
        share=text.percent(cause["seconds"] / whole_s)
        + (" of the epoch" if whole == "epoch" else ""),
        count=_number(count),
        times=f"{'once' if count == 1 else f'{_number(count)} times'} {each}",
        place=place,
        here=f" at {place}" if place else "",
        at=f", {'most of all ' * (count > 1)}at {place}" if place else "",
        made=f" that were made at {place}" if place else "",
        detail=detail,
        aside=f" ({detail})" if detail else "",
        who="The loop" if on_cpu else "The device",
        work="operations" if on_cpu else "kernels",
        graphs="" if on_cpu else ", CUDA graphs",
        compile=f" or {span.remedy('compile')}" if span.remedy("compile") else "",
        remedy=span.remedy(detail) or span.remedy(cause["kind"]),
        size=text.memory(count),
        thousand=text.memory(1000 * count),
    )


def _finding(cause: Cause, span: Span) -> Finding:
    gain = None if cause["kind"] in URGENT else cause["seconds"]
    words = _words(cause, span)
    if gain is not None:
        whole_s, whole = span.whole
        saved = text.seconds(gain) + (" a step" if whole == "epoch" else "")
        words += f" At most, a fix saves {saved} ({text.percent(gain / whole_s)} of the {whole})."
    found = Finding(words)
    found.kind = cause["kind"].removesuffix(" here")
    found.place, found.gain_s = cause["place"], gain
    return found


def _slow(row: Any, span: Span) -> Cause:
    line = f"{row.line} ({row.code})" if row.code else row.line
    place = f"layer {row.layer}" if row.type else line
    about = row.type + (f", {row.count} of them" if row.count > 1 else "")
    subject = f"Layer {row.layer} ({about})" if row.type else f"The line {line}"
    seconds = row.forward_s + row.backward_s
    words = f"{subject} takes {text.seconds(seconds)}{' a step' if span.is_step else ''}"
    words += f", most of all at {line}." if row.type and line else "."
    if row.bound == "host":
        words += " Most of that is the host's own time, outside torch's large operations."
    elif not math.isnan(row.ceiling_share):
        words += f" It reaches {text.percent(row.ceiling_share)} of the ceiling for {row.bound}."
    return Cause(kind="slow", seconds=seconds, place=place, row=row.layer, detail=words)


def _slow_rows(tables: Sequence[pd.DataFrame], span: Span) -> Iterator[Cause]:
    """Yield the layers and lines that are far slower than they need be, or than all the others."""
    seen: set[str] = set()
    for folded, rows in enumerate(tables):
        rows = rows[~rows.layer.astype(str).str.startswith("(")]
        seconds = (rows.forward_s + rows.backward_s).sort_values(ascending=False)
        enough = seconds[seconds >= MIN_SHARES["slow"] * span.whole[0]]
        several = not folded and (rows.type != "").sum() >= MIN_LAYERS
        for row in rows.loc[enough.index].itertuples():
            users = row.custom or not row.type
            wasteful = users and (row.bound == "host" or row.ceiling_share < FAR_BELOW)
            alone = several and seconds[row.Index] > FAR_ABOVE * seconds.iloc[1]
            alone = alone and row.share > 0.25 and (users or not row.ceiling_share > NEAR)
            if (wasteful or alone) and not (folded and (row.type or row.layer) in seen):
                seen.add(row.type or row.layer)
                yield _slow(row, span)


def _matters(cause: Cause, span: Span) -> bool:
    least = MIN_SHARES.get(cause["kind"], MIN_GAIN if span.case else 0)
    enough = cause.get("count", 0) >= MIN_TINY.get(cause["kind"], 0)
    return cause["kind"] in URGENT or (enough and cause["seconds"] >= least * span.whole[0])


def _between_steps(course: CourseFields) -> Iterator[Cause]:
    for kind in ("evaluation", "saving"):
        seconds, steps = course["beside"][kind], course["epoch_steps"]
        if steps:
            spent = f"{text.durations(seconds * steps)[0]} an epoch"
        else:
            spent = f"{text.seconds(seconds)} a step, on average"
        yield Cause(kind=kind, seconds=seconds, place="", detail=spent)


def _can_be_changed(cause: Cause, outer_lines: Sequence[str], span: Span) -> bool:
    """A line that runs a library's whole loop cannot be, unless that has an argument for it."""
    is_outer = any(f"{line} " in f"{cause['place']} " for line in outer_lines)
    if cause["kind"] == "straggler" or not is_outer:
        return True
    if cause["kind"] == "sync":
        return span.remedy("sync") != REMEDIES["sync"]
    return cause["kind"] not in ("reads", "tiny here")


def _as_measured(cause: Cause, phases: Mapping[str, float]) -> Cause:
    """A finding about a phase stands under the table of phases, and so takes its time from it."""
    if cause["kind"] in ("data", "optimizer") and cause["kind"] in phases:
        return cause | {"seconds": phases[cause["kind"]]}
    return cause


def ranked(
    causes: list[Cause], tables: Sequence[pd.DataFrame], span: Span, outer_lines: Sequence[str]
) -> list[Finding]:
    """Return the findings. `tables` holds the layers as they are, and folded by block."""
    if span.case:
        causes = [_as_measured(cause, span.case["loop_phases"]) for cause in causes]
    if span.case and "course" in span.case:
        causes = [*causes, *_between_steps(span.case["course"])]
    causes = [c for c in causes if _matters(c, span) and _can_be_changed(c, outer_lines, span)]
    tables = [rows[~rows.line.isin(outer_lines)] for rows in tables]
    kinds = {cause["kind"]: cause for cause in causes}
    if "tiny here" in kinds:  # One place may be nearly all of it, or the whole step may be alike.
        here, whole = kinds["tiny here"], kinds.get("tiny")
        spread = whole and (not here["place"] or here["seconds"] < 0.4 * whole["seconds"])
        dropped = here if spread or not here["place"] else whole
        causes = [cause for cause in causes if cause is not dropped]
    explained = pd.Series({c.get("row"): c["seconds"] for c in causes}, dtype=float)
    causes += [c for c in _slow_rows(tables, span) if explained.get(c["row"], 0) < c["seconds"] / 3]
    causes.sort(key=lambda cause: (cause["kind"] not in (*URGENT, "straggler"), -cause["seconds"]))
    return [_finding(cause, span) for cause in causes[:MAX_FINDINGS]]


def advice(case: CaseFields, findings: Sequence[Finding]) -> list[str]:
    """Return the findings, and then a sentence for each large phase that none of them is about."""
    spent, lines = case["loop_phases"], case.get("lines", [])
    span = Span(sum(spent.values()), True, case["device"] == "cpu", case)
    slowest = [line["place"] for line in lines if not line.get("of_library")][:1]
    remedies = {
        "data": span.remedy("workers"),
        "transfer": span.remedy("copies"),
        "optimizer": "If it is Adam, AdamW, Adagrad or SGD and is not fused, try fused=True.",
        "other": f"Start at {slowest[0]}." if slowest else "Mark its parts with sb.phase.",
    }
    if span.remedy("optimizer") != REMEDIES["optimizer"]:
        remedies["optimizer"] = span.remedy("optimizer")
    if not slowest and (lines or case.get("script", {}).get("framework")):
        del remedies["other"]
    for finding in findings:
        remedies.pop("transfer" if finding.kind == "copies" else finding.kind, None)
        if slowest and f"{slowest[0]} " in finding.place:
            remedies.pop("other", None)
    causes = [
        Cause(kind="phase", seconds=spent.get(name, 0), place=f"the phase {name}", detail=remedy)
        for name, remedy in remedies.items()
        if remedy
    ]
    usual = ["channels_last" if case["convolves"] else None, span.remedy("compile")]
    tries = [text.listed(filter(None, usual))] if any(usual) else []
    if not span.on_cpu and case["dtype"] == "float32":
        kind = "TF32" if case["tf32"] else "fp32"
        tries.insert(0, f"{span.remedy('autocast')}, since it computes in {kind}")
    if tries:
        passes, detail = spent.get("forward", 0) + spent.get("backward", 0), "; then ".join(tries)
        if case.get("parallel") != "collectives":  # A wrapper communicates within these phases.
            passes -= sum(each.gain_s or 0 for each in findings if each.kind in WAITS)
        causes.append(
            Cause(kind="phase", seconds=passes, place="the model", detail=f"Try {detail}.")
        )
    causes.sort(key=lambda cause: -cause["seconds"])
    return [*findings, *(_words(cause, span) for cause in causes if _matters(cause, span))]
