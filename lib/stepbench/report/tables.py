"""Results as tables of text, for a terminal or a notebook."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import pandas as pd

from stepbench import text
from stepbench.errors import OUT_OF_TIME
from stepbench.report import quantities, words
from stepbench.results import auditing, record
from stepbench.results.difference import WEAKER, Difference
from stepbench.results.frame import with_loop

NAMING = ("model", "mode", "precision", "batch", "size", "input", "device", "workers")
FIGURES = {
    "step_s": "step",
    "interval": "95% interval",
    "n": "n",
    "throughput": "samples/s",
    "first_step_s": "first step",
    "peak_memory": "memory",
    "flops_per_s": "rate",
    "matmul_flops_per_s": "matmul rate",
}
# Columns that are shown only where some case has them.
EXTRA = {
    "median_s": "median step",
    "tokens_per_s": "tokens/s",
    "mfu": "MFU",
    "efficiency": "efficiency",
    "communication_s": "communication",
    "sample_joules": "J/sample",
    "sm_mhz": "MHz",
    "temperature_c": "°C",
}


def _exact(value: object) -> str:
    if pd.isna(value):
        return ""
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def _names(frame: pd.DataFrame, columns: Sequence[str]) -> pd.DataFrame:
    """Return the columns that say which case a row is. Rounding them could merge two cases."""
    present = [name for name in columns if name in frame and frame[name].notna().any()]
    present = [name for name in present if name != "workers" or (frame.workers != 1).any()]
    return pd.DataFrame({name: list(map(_exact, frame[name])) for name in present})


def _note(case: Any) -> str:
    notes = [f"{case.status}: {case.reason}" if case.status != "ok" else _exact(case.cautions)]
    if getattr(case, "reused", False):
        notes.append(f"reused from {text.moment(case.measured_at)}")
    return "; ".join(filter(None, notes))


def _interval(case: Any) -> str:
    """The step's interval. A wide one reaches further up than down, so it shows both ends."""
    if pd.isna(case.loop_high_s):
        return ""
    below, above = 1 - case.loop_low_s / case.loop_s, case.loop_high_s / case.loop_s - 1
    shown = f"-{below:.0%} to +{above:.0%}" if above - below > 0.02 else f"±{text.percent(above)}"
    return shown + (" in one process" if getattr(case, "reruns", None) == 0 else "")


def cases(frame: pd.DataFrame, naming: Sequence[str] = NAMING) -> pd.DataFrame:
    """A line for a terminal for each case, with its figures or the reason that it has none."""
    extra = {c: EXTRA[c] for c in EXTRA if frame[c].dtype == float and frame[c].notna().any()}
    frame = with_loop(frame)
    rows = list(frame.itertuples())
    noted = frame.assign(
        step_s=frame.loop_s, interval=list(map(_interval, rows)), notes=list(map(_note, rows))
    )
    figures = quantities.written(noted, FIGURES | extra | {"notes": "notes"})
    return pd.concat([_names(frame, naming), figures], axis=1)


def brief(frame: pd.DataFrame, by: Sequence[str] | None = None) -> pd.DataFrame:
    """A line for a page for each case, with its step and its notes. The CSV has all figures."""
    frame = with_loop(frame).reset_index(drop=True)
    noted = frame.assign(
        case=words.case_names(frame, by), notes=list(map(_note, frame.itertuples()))
    )
    shown = quantities.written(noted, ["case", "loop_s", "throughput", "peak_memory", "notes"])
    return shown.loc[:, (shown != "").any()]


def _named(frame: pd.DataFrame, naming: Sequence[str], *columns: str) -> pd.DataFrame:
    names = words.case_names(frame, naming) if "file" in frame else quantities.labels(frame, naming)
    return frame[list(columns)].set_axis(pd.Index(names, name="what")).reset_index()


def failures(frame: pd.DataFrame, naming: Sequence[str] = NAMING) -> pd.DataFrame:
    """A line for each case, or each row of a run's overview, that has no result."""
    return _named(frame, naming, "status", "reason").query("status != 'ok'")


def cautions(frame: pd.DataFrame, naming: Sequence[str] = NAMING) -> pd.DataFrame:
    return _named(frame, naming, "cautions").dropna(subset="cautions")


def difference(found: Difference) -> str:
    """Return what `stepbench compare` prints."""
    parts, pairs = [], found.pairs
    if len(pairs):
        naming = [key for key in found.keys if key == "model" or pairs[key].nunique(False) > 1]
        times = quantities.written(pairs, {"a_s": "A", "b_s": "B", "ratio": "B's time / A's"})
        cells = pd.concat([_names(pairs, naming), times], axis=1)
        parts.append(text.plain_table(cells.to_numpy(), list(cells)))
    if found.context:
        parts.append(text.plain_table(found.context, ("what differs", "A", "B")))
    if found.left_out:
        lines = (f"  {text.count(n, 'case')}: {why}" for why, n in found.left_out.most_common())
        parts.append("\n".join(["Not compared, counting both sides:", *lines]))
    if len(pairs):
        extremes = pairs.ratio.min(), pairs.ratio.max()
        mean = (
            f"B takes {text.ratio(found.ratio)} A's time: the geometric mean of "
            f"{text.count(len(pairs), 'case')}, from {text.span(extremes)}."
        )
        parts.append("\n".join([mean, found.cause, *found.notes, WEAKER]))
    return "\n\n".join(parts)


def audit(findings: pd.DataFrame) -> pd.DataFrame:
    """A line for each finding of `sb.audit`."""
    evidence = (f"{auditing.describe(row)}: {row.message}" for row in findings.itertuples())
    return findings[["severity", "rule"]].assign(evidence=list(map(text.anonymous, evidence)))


def headline(environment: Mapping[str, Any], used: Collection[str]) -> str:
    """A sentence that names a machine, and those of its devices that were `used`."""
    cards = [
        card["name"] for name, card in environment["devices"].items() if name in {*used} - {"cpu"}
    ]
    host = f"{text.count(environment['cores'], 'core')} of {environment['cpu']}"
    where = f"{text.listed(cards)}, beside {host}" if cards else host
    return f"Measured on {where}, with PyTorch {environment['versions'].get('torch')}."


def machine(environment: Mapping[str, Any]) -> pd.DataFrame:
    rows = [
        (name, f"{device['name']}, {text.memory(device['memory'])}")
        for name, device in environment["devices"].items()
        if name != "cpu"
    ]
    cores = text.count(environment["cores"], "usable core")
    variables = " ".join(f"{name}={value}" for name, value in environment["variables"].items())
    if others := environment.get("other_variables"):
        variables += f"{' and others' if variables else 'some'} that are not stored ({others})"
    release = " at ".join(filter(None, (environment["stepbench"], environment["revision"])))
    rows += [
        ("processor", f"{environment['cpu']} ({environment['cpu_capability']}), {cores}"),
        ("torch threads", environment["flags"]["threads"]),
        ("host memory", f"{environment['memory_gib']} GiB"),
        ("system", environment["system"]),
        ("software", ", ".join(f"{name} {v}" for name, v in environment["versions"].items())),
        ("stepbench", release),
        ("tuning variables", variables or "none set"),
    ]
    return pd.DataFrame(rows)


def postponed(overview: pd.DataFrame, failures: Mapping[str, str]) -> str:
    """Say what a time limit left for later, by study; or nothing."""
    left = overview[(overview.status == record.POSTPONED) & (overview.reason == OUT_OF_TIME)]
    studies = left.part.astype(str).str.partition(" ").get(0, left.part).value_counts(sort=False)
    parts = [f"{count} of {study}" for study, count in studies.items()]
    said = [f"{text.count(len(left), 'measurement')} ({', '.join(parts)})"] if parts else []
    pages = [page for page, why in failures.items() if why == OUT_OF_TIME]
    if pages:
        said.append(f"the {'page' if len(pages) == 1 else 'pages'} {'; '.join(pages)}")
    return f"The time limit left {text.listed(said)} for later." if said else ""


def tally(cases: pd.DataFrame, overview: pd.DataFrame | None = None) -> str:
    """How many cases, or results in `overview`, ran, failed, were reused or carry a caution."""
    frame, noun = (cases, "case") if overview is None else (overview, "measurement")
    if frame.empty:
        return "Nothing was measured in this run."
    said = f"{(frame.status == 'ok').sum()} of {text.count(len(frame), noun)} ran"
    failed = frame.status[frame.status != "ok"].value_counts().sort_index()
    if len(failed):
        said += f" (the rest: {', '.join(f'{n} {status}' for status, n in failed.items())})"
    if len(reused := frame.measured_at[frame.reused].dropna()):
        said += (
            f"; {len(reused)} reused from earlier runs, the oldest from {text.moment(reused.min())}"
        )
    if cautioned := cases.cautions.notna().sum():
        said += f"; {text.count(cautioned, 'case')} with a caution"
    return said + "."
