"""`profile`: why a step is slow, from a workload or from a saved trace."""

import linecache
import os
import sys
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any, cast

import pandas as pd

from stepbench import places
from stepbench.errors import InputError, MeasurementError
from stepbench.experiments.ceilings import Ceilings
from stepbench.experiments.measuring import Build, as_measurement, limits, resolve, run_packed
from stepbench.experiments.whole_runs import Running, within_its_steps
from stepbench.processes import parallel
from stepbench.processes.packing import pack
from stepbench.profiling import saved
from stepbench.profiling.findings import MIN_SHARES
from stepbench.profiling.profile import Profile
from stepbench.results.estimates import Change
from stepbench.results.measurement import Measurement
from stepbench.schema import CaseFields, Survey

__all__ = ["Profile", "profile", "with_measurement"]

PROFILER = "stepbench.profiling.profiler:run"  # Only a worker imports it, as it needs torch.
NO_CEILING = "the device's ceilings could not be measured twice alike, so most bounds are missing"
_ceilings = Ceilings()

Recorded = tuple[dict[str, Any], Survey]  # the fields of a profile, and what its step ran on


def _cells() -> dict[str, tuple[str, list[str]]]:
    """Return the title and the lines of each notebook cell, which only this process has."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    name_cell = getattr(shell.compile, "format_code_name", None) if shell else None
    titles = {file: name_cell(file) for file in list(linecache.cache)} if name_cell else {}
    return {f: (" ".join(title), linecache.getlines(f)) for f, title in titles.items() if title}


def profile(
    build: Build | str | os.PathLike[str],
    *,
    params: Mapping[str, Any] | None = None,
    trace: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
) -> Profile:
    """Say why a step is slow: its layers and lines, its memory by kind, and what is worth fixing.

        sb.profile(build).findings
        sb.profile("trace.json.gz").busy_s

    Args:
        build: A workload, whose warm steps are profiled in a fresh process. It may also be the
            path of a trace that torch.profiler has saved, or of a folder with one for each rank.
        params: Keyword arguments for a workload.
        trace: A file to write a workload's Chrome trace to. Perfetto opens it.
        timeout: The seconds allowed in all. The default is about 600.
    """
    if isinstance(build, str | os.PathLike):
        if params or trace:
            raise InputError("params and trace are for a workload; give a saved trace alone")
        if str(build).endswith(".py"):
            raise InputError(f"{build} is no trace; to profile a script, pass sb.script(path)")
        return saved.profile(places.expanded(build))
    path = None if trace is None else places.expanded(trace).absolute()
    if path and (path.is_dir() or not os.access(path.parent, os.W_OK)):
        raise InputError(f"cannot write the trace to {path}; name a file in a folder that exists")
    allowed = limits(1, timeout)[1]
    with closing(Running(pack(build, resolve(build, params or {}), allowed), allowed)) as running:
        fields, ran = _record(running, bool(path))
    if path:
        path.write_text(fields.pop("trace"))
    return _with_ceilings(Profile(**fields), ran)


def _record(running: Running, trace: bool, measured: CaseFields | None = None) -> Recorded:
    """Profile a workload. If it has been `measured`, the times are scaled to that measurement."""
    fields, ran = within_its_steps(lambda n: running.call(PROFILER, trace, n, _cells(), measured))
    return fields, ran


def _with_ceilings(found: Profile, ran: Survey) -> Profile:
    if not found.places or ran["device"] == "meta" or found.rank is not None:
        return found
    _ceilings.forget_failures()
    arithmetic = _ceilings.beside(cast(CaseFields, ran | {"devices": [found.device]}))
    traffic = _ceilings.bandwidth(found.device, ran["flags"]["threads"])
    if not traffic or (ran["flops"] and not arithmetic):
        found.cautions.append(NO_CEILING)
    return replace(found, flops_per_s=arithmetic, bytes_per_s=traffic)


def why_slower(
    baseline: Build, candidate: Build, step: Change, timeout: float | None
) -> pd.DataFrame:
    """Return what accounts for a comparison's `step`, from a profile of each side scaled to it."""
    allowed, found = limits(1, timeout)[1], []
    for build, step_s in ((baseline, step.baseline), (candidate, step.candidate)):
        with closing(Running(pack(build, {}, allowed), allowed)) as running:
            found.append(Profile(**_record(running, False)[0]).scaled(step_s or 0))
    return found[1].against(found[0])


def with_measurement(
    script: Build, seconds: float, timeout: float | None, workers: int = 1
) -> tuple[Measurement, Profile | MeasurementError]:
    """Measure a script and profile it in one process. The measurement stands if that fails."""
    recorded: list[Recorded | MeasurementError] = []

    def record(running: Running, case: CaseFields) -> None:
        try:
            recorded.append(_record(running, False, case))
        except MeasurementError as error:
            recorded.append(error)

    seconds, allowed = limits(seconds, timeout)
    payload = pack(script, {}, allowed, parallel.check(workers))
    case = run_packed(payload, {}, workers, seconds, allowed, None, meanwhile=record)
    # The ceilings take seconds to measure. Only MFU and a large layer's or line's finding use them.
    if case.get("tokens") and not (case.get("disturbed") or "ranks" in case):
        case["matmul_flops_per_s"] = _ceilings.beside(case)
    if isinstance(outcome := recorded[0], MeasurementError):
        return as_measurement(case), outcome
    found = Profile(**outcome[0])
    rows = found.folded()
    if (rows.share[rows.bound != "host"] >= MIN_SHARES["slow"]).any():
        found = _with_ceilings(found, outcome[1])
    return as_measurement(case), found
