"""This machine's devices and rates. A worker finds them, so the caller never opens a GPU."""

import os
from typing import Any

from stepbench import names
from stepbench.errors import MeasurementError
from stepbench.processes import remote
from stepbench.processes.worker import START_TIMEOUT_S, Worker, current_flags
from stepbench.schema import CaseFields
from stepbench.timing import host

_descriptions: dict[str, dict[str, Any]] = {}


def describe() -> dict[str, Any]:
    """Return the devices, versions and settings that a case would run with now."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    state = repr((host.tuning_variables(), current_flags(), cores))
    if state not in _descriptions:
        with Worker() as worker:
            _descriptions[state] = worker.call(remote.probe.describe, timeout=START_TIMEOUT_S)
    return _descriptions[state]


def device(name: object = "auto") -> str:
    """The full name of a device that exists here; `auto` is the best."""
    return "cpu" if name == "cpu" else names.device(name, list(describe()["devices"]))


class Ceilings:
    """The matrix-product rate for each device, dtype and set of flags, measured on demand."""

    def __init__(self) -> None:
        self._rates: dict[str, float | None] = {}

    def beside(self, case: CaseFields) -> float | None:
        """Return the total matrix-product rate of the devices that a finished case used."""
        if not case["flops"] or not case["dtype"] or case["device"] == "meta":
            return None
        accelerators = [name for name in case["devices"] if name != "cpu"]
        total = 0.0
        for name in accelerators or ["cpu"]:
            question = name, case["dtype"], case["flags"] | {"tf32_matmul": case["tf32"]}
            if repr(question) not in self._rates:
                self._rates[repr(question)] = self._measure(question)
            if (rate := self._rates[repr(question)]) is None:
                return None
            total += rate
        return total

    @staticmethod
    def _measure(question: tuple[str, str, dict[str, Any]]) -> float | None:
        try:
            with Worker() as worker:
                return worker.call(remote.probe.matmul_rate, *question, timeout=120)
        except MeasurementError:  # The case itself stands; its ceiling is missing.
            return None
