"""`audit`: rules that any benchmark's results must obey. docs/results.md gives their reasons."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import combinations, permutations
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from stepbench import names, stats, text
from stepbench.errors import InputError
from stepbench.results import catalogue, frame

WRONG, UNUSUAL = "wrong", "unusual"
RUN = ["run", "workload", "device_name", "device", "timed_region", "mode"]
SETTING = [*RUN, "precision", "batch", "size", "workers"]
TWINS = [*RUN[:-1], "model", "batch", "size", "workers", "params"]
COLUMNS = ["rule", "severity", "message", *SETTING, "models", "cases", "rows"]

# Winograd's and FFT convolutions save up to 4x of some layers' arithmetic, but of no whole step's.
CARD_LIMITS = {WRONG: 3, UNUSUAL: 2}  # over a card's specification
PRODUCT_LIMITS = {WRONG: 5, UNUSUAL: 2}  # over measured products, which are short of that
MAX_FLOPS_PER_S = {"fp64": 1e15}  # FLOP/s; in the other precisions, twenty times as many
INVERSION_LIMITS = {WRONG: 4, UNUSUAL: 1.5}
HOST_S = 100e-6  # more than a slow host takes to issue one operation


Case = Any  # a named tuple from `_cases`, in which None stands for whatever is not known
Item = TypeVar("Item")


class Fault(NamedTuple):
    """A broken rule. `rows` holds the case at fault, followed by any cases that show the fault."""

    severity: str
    size: float
    words: str
    rows: tuple[Case, ...]


def _groups(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _graded(size: float, limits: Mapping[str, float], words: str, *rows: Case) -> list[Fault]:
    """Return a fault of the first severity whose limit `size` exceeds, if there is one."""
    return [Fault(name, size, words, rows) for name, limit in limits.items() if size > limit][:1]


def _name(case: Case) -> str:
    return " ".join(str(word) for word in (case.model, case.variant) if word) or "the step"


def _cards(case: Case) -> float:
    """Return the number of cards, or 1 if `workers` is a workload's own, non-numeric parameter."""
    return max(1, case.workers) if isinstance(case.workers, int | float) else 1


def not_positive(case: Case) -> Iterator[Fault]:
    times = np.append(case.samples, [t for t in (case.median_s, case.mean_s) if t is not None])
    if len(bad := times[~(np.isfinite(times) & (times > 0))]):
        yield Fault(WRONG, len(bad), f"{_name(case)} has a time of {bad[0]:g} s", (case,))
    for phase, seconds in case.phases.items():
        if seconds < 0:
            yield Fault(WRONG, 0, f"{_name(case)} spends {seconds:g} s in {phase}", (case,))


def rate(case: Case) -> list[Fault]:
    if case.flops is None:
        return []
    seconds = case.loop_s or case.seconds  # FLOPs are a loop's mean.
    achieved = case.flops / seconds
    words = f"{_name(case)} in {text.seconds(seconds)} is {text.flop_rate(achieved)}"
    if achieved > _cards(case) * MAX_FLOPS_PER_S.get(case.precision, 2e16):
        return [Fault(WRONG, math.inf, f"{words}, which no device reaches", (case,))]
    if case.matmul_flops_per_s:  # Convolutions can have far better kernels than products.
        peak, what = case.matmul_flops_per_s, "the device's measured matrix-product rate"
        limits = PRODUCT_LIMITS if case.dtype in ("float32", "float64") else {UNUSUAL: 5}
    elif one := catalogue.peak(str(case.device_name), str(case.precision)):
        peak, what, limits = _cards(case) * one, "the peak of the card's fastest units", CARD_LIMITS
    else:
        return []
    return _graded(achieved / peak, limits, f"{words}, {text.ratio(achieved / peak)} {what}", case)


def phases(case: Case) -> Iterator[Fault]:
    if not case.phases:
        return
    total = sum(case.phases.values())
    gap = total / case.seconds - 1
    words = f"the phases of {_name(case)} add up to {total / case.seconds:.0%} of its time"
    if gap > 0.02:
        extra = [p for p, s in case.phases.items() if abs(total - s - case.seconds) < 1e-3 * total]
        hint = f"; they fit without {extra[0]}, so another includes it" if extra else ""
        yield Fault(WRONG, gap, words + hint, (case,))
    elif gap < (-0.02 if "other" in case.phases else -0.1):
        yield Fault(WRONG if "other" in case.phases else UNUSUAL, -gap, words, (case,))


def warm_up(case: Case) -> Iterator[Fault]:
    if len(case.samples) >= 8:
        first, later = case.samples[0], np.sort(case.samples[len(case.samples) // 4 :])
        if (size := first / later[len(later) // 2]) > 1.5 and first > 1.2 * later[-1]:
            words = f"the first step of {_name(case)} took {text.ratio(size)} the later ones"
            yield Fault(UNUSUAL, size, words, (case,))


def drift(case: Case) -> Iterator[Fault]:
    if abs(change := stats.drift(case.samples.tolist())) > 0.1:
        way = f"{'rose' if change > 0 else 'fell'} {abs(change):.0%}"
        words = f"the time of {_name(case)} {way} from the first third of its steps to the last"
        yield Fault(UNUSUAL, abs(change), words, (case,))


def family(cases: list[Case]) -> Iterator[Fault]:
    """Find models that are faster than a smaller model of the same family.

    The limit is stricter the more certain it is that the larger model does more work.
    """
    models = catalogue.models()
    known = [case for case in cases if case.workload == "cnn" and case.model in models]
    known.sort(key=lambda case: models[case.model].infer_flops)
    for group in _groups(known, lambda case: names.family(case.model)):
        for small, large in combinations(group, 2):
            if small.model in models[large.model].contains:
                limits, why = INVERSION_LIMITS, "though it has all of that model's layers and more"
            elif models[large.model].infer_flops > 1.2 * models[small.model].infer_flops:
                limits, why = {UNUSUAL: 2}, "though it does more arithmetic"
                if models[large.model].infer_ops > models[small.model].infer_ops:
                    limits, why = {WRONG: 5, **limits}, f"{why} in more operations"
            else:
                continue
            size = small.seconds / large.seconds
            words = (
                f"{large.model} ({text.seconds(large.seconds)}) is {text.gain(size)} than "
                f"{small.model} ({text.seconds(small.seconds)}), {why}"
            )
            yield from _graded(size, limits, words, large, small)


def _device_bound(case: Case) -> bool:
    """Whether the step takes longer than even a slow host needs to issue its operations."""
    ops = (catalogue.operations(case.model, case.mode) or 1000) if case.ops is None else case.ops
    return bool(case.seconds > HOST_S * ops * _cards(case))


def _alike(pairs: list[tuple[Case, Case]]) -> bool:
    gaps = np.abs([math.log(a.seconds / b.seconds) for a, b in pairs])
    return bool(pairs and np.median(gaps) < math.log(1.06) and np.mean(gaps < math.log(1.1)) >= 0.9)


def order(cases: list[Case]) -> Iterator[Fault]:
    """Find training that is faster than inference, and fp64 that is faster than fp32.

    Either case of such a pair may be at fault, so the finding is only unusual.
    """
    for less, more in permutations(cases, 2):
        if less.precision == more.precision and less.mode == "infer" != more.mode:
            what, than, limit = more.mode, "inference", 1.3
        elif less.mode == more.mode and (less.precision, more.precision) == ("fp32", "fp64"):
            what, than, limit = "fp64", "fp32", 1.5
        else:
            continue
        if (size := less.seconds / more.seconds) > limit:
            words = f"{_name(more)} is {text.gain(size)} in {what} than in {than}"
            yield Fault(UNUSUAL, size, words, (more, less))


def precision(cases: list[Case]) -> Iterator[Fault]:
    """Find precisions that take the same time as the first one, also where the device is busy."""
    times: dict[str, dict[Hashable, Case]] = {}
    for case in cases:
        times.setdefault(case.precision, {})[attrgetter(*TWINS)(case)] = case
    present = [name for name in names.PRECISIONS if name in times]
    same: dict[str, list[tuple[Case, Case]]] = {}
    for other in present[1:]:
        first = times[present[0]]
        pairs = [(first[key], case) for key, case in times[other].items() if key in first]
        if _alike(pairs) and _alike([pair for pair in pairs if _device_bound(pair[0])]):
            same[other] = pairs
    if not (pairs := [pair for each in same.values() for pair in each]):
        return
    unchanged = [present[0], *same]
    gap = max(max(a.seconds / b.seconds, b.seconds / a.seconds) for a, b in pairs) - 1
    words = (
        f"{text.listed(unchanged)} agree within {text.percent(gap)} in every one of "
        f"{text.count(max(map(len, same.values())), 'setting')}, also where the device is the limit"
    )
    # fp64 moves twice the bytes on any device. A measurement of our own has checked its dtype.
    certain = len(same.get("fp64", ())) >= 3 or (len(unchanged) > 2 and "fp64" in unchanged)
    if certain and not all(b.dtype for _, b in pairs):
        severity, words = WRONG, f"{words}, so the precision was not applied"
    else:
        severity, words = UNUSUAL, f"{words}, so it was not applied or this device gains nothing"
    rows = {case.Index: case for pair in pairs for case in pair}
    yield Fault(severity, gap, words, tuple(rows.values()))


def _cases(table: pd.DataFrame) -> list[Case]:
    table = table.reset_index(drop=True)
    table = table.reindex(columns=table.columns.union([*frame.table([]), "size", "variant"], False))
    table = table[table.status.isna() | (table.status == "ok")]
    split, own = frame.phases_of(table), table[frame.parameters(table)].drop(columns="size")
    cells = table[[*SETTING, "model", "variant", "dtype", "ops", *frame.FLOATS]].astype(object)
    cases = cells.where(cells.notna(), None).assign(
        seconds=frame.seconds_of(table),
        samples=table.samples.map(lambda each: np.asarray(each if np.ndim(each) else (), float)),
        phases=[
            {name: s for name, s in zip(split, row, strict=True) if pd.notna(s)}
            for row in split.to_numpy().tolist()
        ],
        params=list(map(repr, own.to_numpy().tolist())),
    )
    return list(cases.itertuples())


def describe(case: Case) -> str:
    """Describe a case or a finding in a few words."""
    forms = {"run": "{}", "device_name": "{}", "mode": "{}", "precision": "{}"}
    forms |= {"batch": "batch {:.4g}", "workers": "{:.0f} workers"}
    values = {name: getattr(case, name) for name in forms}
    return ", ".join(
        str(value) if isinstance(value, str | tuple) else forms[name].format(value)
        for name, value in values.items()
        if pd.notna(value) and (name, value) != ("workers", 1)
    )


def _finding(rule: str, faults: list[Fault], labels: pd.Index) -> dict[str, Any]:
    worst = max(faults, key=lambda fault: fault.size)
    cases = list({case.Index: case for fault in faults for case in fault.rows}.values())
    more = f" (and {len(faults) - 1} more like it)" if len(faults) > 1 else ""
    shared = {name: {getattr(case, name) for case in cases} for name in SETTING}
    return {name: values.pop() for name, values in shared.items() if len(values) == 1} | {
        "rule": rule,
        "severity": worst.severity,
        "message": worst.words + more,
        "models": tuple(dict.fromkeys(case.model for case in cases if case.model is not None)),
        "cases": tuple(f"{describe(case)}: {_name(case)}" for case in cases),
        "rows": tuple(labels[case.Index] for case in cases),
    }


def audit(table: pd.DataFrame) -> pd.DataFrame:
    """Check a table of results for figures that are impossible or unusual.

        sb.audit(sb.load("reports/local-quick"))

    Args:
        table: A DataFrame from `load` or `sweep`.

    Returns:
        A DataFrame with one row for each finding, the impossible ones first. `severity` is `wrong`
        or `unusual`, `cases` names the cases concerned, and `rows` holds their index labels.
    """
    if not isinstance(table, pd.DataFrame) or not {"median_s", "mean_s"} & set(table.columns):
        raise InputError("audit takes a table of results: call sb.audit(sb.load(path))")
    cases = _cases(table)
    timed = [case for case in cases if 0 < case.seconds < math.inf]
    valid = [case for case in timed if (case.samples > 0).all()]
    rules: dict[str, tuple[Callable[..., Iterable[Fault]], Sequence[object]]] = {
        "not-positive": (not_positive, cases),
        "rate": (rate, timed),
        "family": (family, _groups(timed, attrgetter(*SETTING, "params"))),
        "precision": (precision, _groups(timed, attrgetter(*RUN))),
        "order": (order, _groups(timed, attrgetter(*TWINS))),
        "phases": (phases, timed),
        "warm-up": (warm_up, valid),
        "drift": (drift, valid),
    }
    rows = []
    for name, (rule, subjects) in rules.items():
        faults = (fault for subject in subjects for fault in rule(subject))
        alike = _groups(faults, lambda fault: (fault.severity, attrgetter(*SETTING)(fault.rows[0])))
        rows += [_finding(name, each, table.index) for each in alike]
    return pd.DataFrame(sorted(rows, key=lambda row: row["severity"] != WRONG), columns=COLUMNS)


def wrong(table: pd.DataFrame) -> pd.DataFrame:
    """Return the audit's findings of impossible figures."""
    return audit(table).query("severity == @WRONG")


def tally(table: pd.DataFrame, found: pd.DataFrame) -> str:
    count = int((found.severity == WRONG).sum())
    return (
        f"The audit of {text.count(int((table.status == 'ok').sum()), 'case')} has "
        f"{text.count(len(found), 'finding')}: {count} wrong and {len(found) - count} only unusual."
    )
