"""Reading and validating stored records. docs/results.md describes each field."""

import hashlib
import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from stepbench import text
from stepbench.errors import InputError
from stepbench.results.case_stats import derived
from stepbench.schema import CaseRecord

FORMAT = 1
KEPT_FORMAT = 2  # of comparisons and series, which the first release would misread
KINDS = ("results", "comparisons", "series")
FAILED = ".failed"  # in place of .json, for a failure that is stored beside a good record
STATUSES = ("ok", "oom", "timeout", "unsupported", "error")
MAX_BYTES = 64 * 2**20

Record = dict[str, Any]  # a record of any kind; `stepbench.schema` has the type of each

NUMBER = (int, float)
REQUIRED: dict[str, Any] = {"workload": str, "params": dict, "status": str, "environment": dict}
OPTIONAL: dict[str, Any] = {
    **dict.fromkeys(("reason", "device", "device_name", "dtype", "measured_at"), str),
    **dict.fromkeys(("phases", "mean_phases", "loop_phases", "flags", "counters"), dict),
    **dict.fromkeys(("notes", "free_samples", "signatures"), list),
    "period": int,
    **dict.fromkeys(("flops", "ops", "peak_memory", "matmul_flops_per_s"), NUMBER),
    **dict.fromkeys(("first_step_s", "seconds", "load"), NUMBER),
}


class Damaged(InputError):
    """A stored file cannot be used."""


class TooNew(Damaged):
    """A later stepbench wrote the file."""


def plain(value: Any) -> Any:
    """Return a parameter's value if JSON can hold it, and otherwise a short name for it."""
    if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, str | os.PathLike):
        return text.anonymous(str(value)) if os.path.isabs(value) else str(value)
    if (
        value is None
        or isinstance(value, int)
        or (isinstance(value, float) and math.isfinite(value))
    ):
        return value
    if isinstance(value, tuple | list) and len(value) <= 32:
        return [plain(item) for item in value]
    name = getattr(value, "__name__", None) or re.sub(r" at 0x[0-9a-f]+", "", repr(value))
    return text.anonymous(" ".join(str(name).split()))[:80]


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def slug(*words: object) -> str:
    """Join the words into a file name that is safe on every system."""
    return re.sub(r"[^a-z0-9_]+", "-", " ".join(map(str, words)).lower())[:80].strip("-") or "case"


def read_json(path: Path, newest: int = FORMAT) -> Record:
    """Read one of a run's JSON files, and check its format number."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise Damaged(f"{path} is over the limit of {MAX_BYTES // 2**20} MiB for a record")
        content = json.loads(path.read_bytes())  # From bytes, json accepts a BOM and UTF-16.
    except json.JSONDecodeError as error:
        raise Damaged(f"{path} is damaged at line {error.lineno}: {error.msg}") from None
    except (UnicodeDecodeError, RecursionError):
        raise Damaged(f"{path} is damaged: it is not JSON text") from None
    except OSError as error:
        raise Damaged(f"{path} cannot be read: {error.strerror}") from None
    if not isinstance(content, dict) or type(content.get("format")) is not int:
        raise Damaged(f"{path} is not a stepbench record: it has no format number")
    if content["format"] > newest:
        raise TooNew(f"{path} has format {content['format']}; upgrade stepbench to read it")
    return content


def read(path: Path) -> CaseRecord:
    """Read a case, and raise Damaged if a field is missing or of the wrong type."""
    record = read_json(path)
    if fault := _fault(record):
        raise Damaged(f"{path} is damaged: {fault}")
    return cast(CaseRecord, record)


def read_kept(path: Path) -> Record:
    """Read a comparison or a series, and raise Damaged if it does not match its checksum."""
    record = read_json(path, KEPT_FORMAT)
    if record.get("checksum") != checksum(record):
        raise Damaged(f"{path} is damaged: it does not match its checksum")
    return record


def read_any(path: Path) -> Record:
    """Read a case, a comparison or a series, according to the folder that holds it."""
    return dict(read(path)) if path.parent.name == "results" else read_kept(path)


def checksum(record: Mapping[str, Any]) -> str:
    """Return a checksum of the record. It omits `environment`, so that this can be corrected."""
    if record.get("format", 1) == 1:  # It covered the measured numbers alone.
        return digest([record.get(name) for name in ("status", "rounds", "steps")])[:16]
    covered = {k: v for k, v in record.items() if k not in ("format", "checksum", "environment")}
    return digest([covered, list(record.get("sides") or ())])[:16]  # The first is the baseline.


def _numbers(values: Any) -> bool:
    try:
        return set(map(type, values)) <= set(NUMBER) and math.isfinite(sum(values))
    except OverflowError:
        return False


def _fault(record: Mapping[str, Any]) -> str | None:
    for name, kind in (REQUIRED | OPTIONAL).items():
        value = record.get(name)
        if not isinstance(value, kind) and (name in REQUIRED or value is not None):
            return f"{name!r} is missing or of the wrong type"
    if record["status"] not in STATUSES:
        return f"its status is {record['status']!r}"
    if not isinstance(record["environment"].get("versions", {}), dict):
        return "its versions are not a table"
    if record["status"] == "ok":
        for times in (record.get("samples"), record.get("free_samples") or [1]):
            if not (isinstance(times, list) and times and _numbers(times) and min(times) > 0):
                return "its samples are not all positive numbers"
        if (record.get("period") or 1) < 1:
            return "its period is not a number of steps"
        if not _numbers((record.get("phases") or {}).values()):
            return "its phases are not all numbers"
        try:
            derived(cast(CaseRecord, record))
        except (KeyError, TypeError, AttributeError, ArithmeticError, ValueError):
            return "its ranks, probe or sensors are incomplete"
    return None
