"""`profile`: is a step bound by the host or the device, and in which kernels?"""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepbench import text
from stepbench.errors import InputError
from stepbench.experiments.measuring import Build, limits, resolve
from stepbench.processes import remote
from stepbench.processes.packing import pack
from stepbench.processes.worker import Worker


@dataclass(frozen=True, repr=False)
class Profile:
    """The kernels or operators that take most of a step's time, as `profile` returns them.

        result = sb.profile(build)
        result.verdict, result.busy_share

    Attributes:
        step_s: The seconds that a step takes without the profiler.
        device: The device that the step ran on.
        busy_share: The share of the step in which the device was busy. It is None on a CPU and
            on MPS.
        kind: Whether `top` lists the device's kernels or the host's operators.
        top: For each of the most costly ones, its name, its share of the time and its calls a step.
    """

    step_s: float
    device: str
    busy_share: float | None
    kind: str
    top: list[Any]

    @property
    def verdict(self) -> str:
        step = f"a step of {text.seconds(self.step_s)}"
        if self.device == "cpu":
            return f"The CPU does all the work of {step}."
        if self.busy_share is None:
            return f"The profiler saw nothing of {self.device}, so its busy share is not known."
        bound = (
            "the device"
            if self.busy_share > 0.85
            else "the host"
            if self.busy_share < 0.6
            else "both"
        )
        share = text.percent(self.busy_share)
        return f"{self.device} is busy for {share} of {step}: it is bound by {bound}."

    def rows(self) -> list[tuple[str, ...]]:
        """Return `top` as rows of text, with a header row first."""
        rows = [(text.percent(share), f"{calls:,.10g}", name) for name, share, calls in self.top]
        return [("share", "calls a step", self.kind), *rows]

    def __repr__(self) -> str:
        return f"{self.verdict}\n{text.plain_table(self.rows())}"

    def _repr_html_(self) -> str:
        header, *rows = self.rows()
        return f"<p>{text.escape(self.verdict)}</p>{text.html_table(rows, header)}"


def profile(
    build: Build,
    *,
    params: Mapping[str, Any] | None = None,
    trace: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
) -> Profile:
    """Profile a few warm steps in a fresh process, to see whether the host or device limits them.

        sb.profile(build, trace="step.json")

    Args:
        build: The workload: a function that does the set-up and returns the step.
        params: Keyword arguments for `build`.
        trace: A file to write a Chrome trace to. Perfetto opens it.
        timeout: The seconds allowed in all. The default is about 600.
    """
    path = None if trace is None else Path(trace).expanduser().absolute()
    if path and (path.is_dir() or not os.access(path.parent, os.W_OK)):
        raise InputError(f"cannot write the trace to {path}; name a file in a folder that exists")
    payload, limit = pack(build, resolve(build, params or {})), limits(1, timeout)[1]
    with Worker() as worker:
        found = worker.call(
            remote.profiling.run, payload, str(path) if path else None, timeout=limit
        )
    return Profile(**found | {"busy_share": None} if math.isnan(found["busy_share"]) else found)
