"""Which rows there are, and running one. Both happen in a process of their own; see `keeper`."""

import json
import os
import traceback
from collections.abc import Iterator
from fnmatch import fnmatchcase
from importlib import import_module
from typing import Any, NamedTuple

from common import SETTING, Row, Verdict, setting
from stepbench import InputError, MeasurementError, StepbenchError, Unsupported

MODULES = (
    *("working", "mistakes", "agreeing", "against_cuaev", "language", "verdicts", "harness"),
    *("repeating", "uneven", "forces", "equations", "others", "workers", "tuning", "unmodified"),
    *("jobs", "slowdowns"),
    "whole_runs",
    *("diagnosis", "predicting"),
)
# The most important come first. Those that time nothing stand together, the longest at the front,
# so that they run side by side. The cheap timed rows come before most of those that need many
# processes, which lets a short run say something on every subject.
ORDER = (
    *("gpu-tests", "harmless-compiled", "mistakes", "harmless", "doctor", "commands", "smoke-*"),
    *("stopwatch-device", "stopwatch-host", "cuaev-*", "sgd-update", "gpt-decoding", "gpt-mfu"),
    *("ab-device", "stopwatch-*", "case-cost", "ab-*", "gpt-mfu-compiled"),
)
PLAIN_S = 60.0  # stands in for the estimate that a plain function does not give


class Entry(NamedTuple):
    """What the runner knows of a row. The fields from `what` to `again_alone` are its `Row`'s."""

    name: str
    module: str
    what: str = ""
    target: str = ""
    seconds: float = PLAIN_S
    cores: int = 0
    lacks: str = ""
    runs_anyway: bool = False
    again_alone: bool = False
    plain: bool = False  # It is a plain function, which chooses its own device and sizes.


def _place(entry: Entry) -> int:
    matching = (place for place, pattern in enumerate(ORDER) if fnmatchcase(entry.name, pattern))
    return next(matching, len(ORDER))


def _entries_of(module: str) -> Iterator[Entry]:
    try:
        rows = import_module(module).BENCHMARKS
    except Exception:  # Running this entry meets the error again, and reports it.
        yield Entry(f"{module}.py", module, f"the rows of {module}.py", seconds=0)
        return
    for name, row in rows.items():
        if isinstance(row, Row):
            fields = row._asdict() | {"lacks": row.lacks()}
            del fields["run"]
            yield Entry(name, module, **fields)
        else:
            yield Entry(name, module, plain=True)


def entries(modules: tuple[str, ...] = MODULES) -> list[Entry]:
    return sorted((entry for module in modules for entry in _entries_of(module)), key=_place)


def _machine(device: str) -> dict[str, Any]:
    from stepbench.processes import machine
    from stepbench.report import preflight

    if device != "cpu":
        preflight.require_gpu(named=device != "auto")
    if device == "auto":
        device = "cuda" if "cuda:0" in machine.describe()["devices"] else "cpu"
    device = machine.device(device)
    preflight.launch([device])
    return {"device": device, "environment": machine.describe()}


def survey(device: str) -> Iterator[dict[str, Any]]:
    """Yield the device's full name, the machine's description and the rows; or else a refusal."""
    try:
        from stepbench.processes.worker import start_server

        start_server()  # It imports torch while this process does.
        for needed in ("torch", "torchvision", "psutil", "stepbench.experiments.comparing"):
            import_module(needed)
        found = _machine(device)
    except ModuleNotFoundError as error:
        yield {"refusal": f"stepbench needs {error.name}; run `pip install {error.name}`"}
    except InputError as error:
        yield {"refusal": str(error)}
    else:
        kind = found["device"].partition(":")[0]
        os.environ[SETTING] = json.dumps(setting()._replace(device=kind)._asdict())
        yield found | {"entries": entries()}


def _explained(error: Exception) -> tuple[Verdict, str]:
    if isinstance(error, ModuleNotFoundError) and not (error.name or "").startswith("stepbench"):
        package = (error.name or "").partition(".")[0]
        return Verdict.NOT_MEASURED, f"it needs the module {error.name}; install {package}"
    if isinstance(error, Unsupported):
        return Verdict.NOT_MEASURED, str(error)
    if isinstance(error, MeasurementError) and error.status == "unsupported":
        return Verdict.NOT_MEASURED, error.reason
    kind = "" if isinstance(error, StepbenchError) else f"{type(error).__name__}: "
    return Verdict.FAILED, f"{kind}{error}"[:400]


def results(module: str, name: str) -> Iterator[list[str | None]]:
    """Run a row and yield its lines. The line for an error leaves `what` and `target` open."""
    try:
        row = import_module(module).BENCHMARKS[name]
        for result in row.run() if isinstance(row, Row) else row():
            yield [result.what, result.target, result.measured, result.verdict]
    except Exception as error:
        traceback.print_exc()
        verdict, words = _explained(error)
        yield [None, None, words, verdict]
