"""`sb.predict` against others' measurements. Every family of models is predicted from the others.

The method was chosen on half of the families. Only the other half is scored here.
"""

import os
import re
import sys
import zlib
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from unittest.mock import patch

import numpy as np
import pandas as pd

import stepbench as sb
from common import ROOT, Result, Verdict, elapsed, external, install
from stepbench.prediction import calibration, forecast, measured
from stepbench.prediction.predicting import work_of
from stepbench.results import community

ABSENT = Result("predictions", "", "they need STEPBENCH_EXTERNAL_DATA", Verdict.NOT_MEASURED)


def is_scored(family: str) -> bool:
    return zlib.crc32(family.encode()) % 2 == 1


@cache
def scored() -> pd.DataFrame:
    with patch.dict(os.environ, {community.VARIABLE: str(external("gpu-results"))}):
        rows = measured.usable(
            pd.concat([community.load(), sb.load(external("calibration", "timm"))])
        )
    classic = rows[rows.source != "timm"]  # every run, and not only those that are shipped
    cases = measured.counted(
        pd.concat([calibration.one_run_each(rows[rows.source == "timm"]), classic])
    )
    parts = []
    for part in map(calibration.held_out, measured.settings(cases.reset_index(drop=True))):
        factors = {f: calibration.factor_of(part.ratio[part.family != f]) for f in set(part.family)}
        parts.append(
            part.assign(inside=abs(np.log(part.ratio)) <= np.log(part.family.map(factors)))
        )
    cases = pd.concat(parts)
    return cases[cases.family.map(is_scored)].assign(error=lambda rows: abs(rows.ratio - 1))


def _size(cases: pd.DataFrame) -> str:
    return f"{len(cases):,} cases of {cases.family.nunique()} families"


def errors() -> Iterator[Result]:
    if not external("calibration").is_dir():
        yield ABSENT
        return
    timm, classic = scored().query("source == 'timm'"), scored().query("source != 'timm'")
    for (trains, card, last), part in timm.groupby(["trains", "device_name", "channels_last"]):
        median, mean = part.error.median(), part.error.mean()
        what = f"timm {'training' if trains else 'inference'}, {card}{', channels_last' * last}"
        words = f"median {median:.1%}, mean {mean:.1%}; {_size(part)}"
        if trains:
            yield Result(what, "median under 12%", words, median < 0.12)
        else:
            yield Result(what, "under 7%; under 10%", words, median < 0.07 and mean < 0.1)
    amd = classic.device_name.str.contains("Radeon")
    words = f"{classic.error[~amd].median():.1%}; {_size(classic[~amd])}"
    words += f" (AMD: {classic.error[amd].median():.1%})"
    yield Result(
        "the classic files, NVIDIA", "under 13%", words, classic.error[~amd].median() < 0.13
    )
    for name, part in (("timm's", timm), ("the classic", classic)):
        inside = part.inside.mean()
        yield Result(
            f"{name} times in the interval", "85% to 95%", f"{inside:.1%}", 0.85 <= inside <= 0.95
        )


def memory() -> Iterator[Result]:
    """milabench's figures are what the card reports as used."""
    small, large = (work_of(sb.workload("convnext_large", batch=b), {}) for b in (32, 128))
    ours = (large.peak_memory - small.peak_memory) / 96 / 2**20
    for card in ("H100", "H200", "L40S"):
        if not (path := external("calibration", "milabench", f"{card}.yaml")).exists():
            yield ABSENT
            return
        rows = re.split(r"\n(?=\S)", path.read_text().partition("convnext_large-fp32:")[2])[0]
        batches, used = np.array(re.findall(r"batch_size: (\d+).*memory: (\d+) MiB", rows), float).T
        theirs = np.polyfit(batches, used, 1)[0]
        words = f"{ours:.0f} MiB against {theirs:.0f} ({ours / theirs - 1:+.1%})"
        room = (used.max() * 2**20 - forecast.RESERVED_BYTES) / forecast.SPARE
        words += f"; largest batch {small.largest_batch(room)}, where {batches.max():.0f} ran"
        what = f"convnext_large's memory a sample, {card}"
        yield Result(what, "within 10%", words, abs(ours / theirs - 1) < 0.1)


def rented_cards() -> Iterator[Result]:
    """A case's interval comes from the errors of the other families, as its time does."""
    if not external("calibration", "milabench").is_dir():
        yield ABSENT
        return
    install("timm", "transformers")
    sys.path.insert(0, str(ROOT / "data" / "prediction"))
    rented = import_module("rented")
    cases = rented.held_out(
        rented.counted(rented.measurements(external("calibration", "milabench")))
    )
    for _, part in cases.groupby(["card", "mode"]):
        factors = {f: calibration.factor_of(part.ratio[part.family != f]) for f in set(part.family)}
        cases.loc[part.index, "inside"] = abs(np.log(part.ratio)) <= np.log(
            part.family.map(factors)
        )
    needed = cases.peak * forecast.SPARE + forecast.RESERVED_BYTES
    cases = cases.assign(error=abs(cases.ratio - 1), off=abs(needed / cases.used_bytes - 1))
    theirs = cases[cases.data == rented.MILABENCH]
    parts = {"all four cards": theirs, **dict(list(theirs.groupby("card")))}
    for name, part in (parts | {"our own H100 times": cases.drop(theirs.index)}).items():
        error, inside, off = part.error.median(), part.inside.mean(), part.off.median()
        yield Result(
            f"{name}: median error", "under 20%", f"{error:.1%}; {_size(part)}", error < 0.2
        )
        yield Result(f"{name}: in the interval", "at least 85%", f"{inside:.1%}", inside >= 0.85)
        words = f"{off:.1%}; {(part.off.dropna() < 0.15).mean():.0%} are within 15%"
        yield Result(f"{name}: median error of the memory", "under 15%", words, off < 0.15)


def speed() -> Iterator[Result]:
    build = sb.workload("convnext_large", batch=256)
    seconds = elapsed(lambda: sb.predict(build))
    yield Result(
        "predicting a step of 85 GiB", "in seconds: under 20", f"{seconds:.1f} s", seconds < 20
    )


BENCHMARKS = {
    "predict-time": speed,
    "predict-memory": memory,
    "predict-errors": errors,
    "predict-rented": rented_cards,
}
