"""Reading and validating stored records. docs/results.md describes each field."""

import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, cast

from stepbench import text
from stepbench.errors import InputError
from stepbench.results.case_stats import derived, rerun_factor
from stepbench.results.upgrading import upgrade
from stepbench.schema import CaseRecord

FORMAT = 1
KEPT_FORMAT = 2  # of comparisons and series
KINDS = ("results", "comparisons", "series")
FAILED = ".failed"  # in place of .json, for a failure that is stored beside a good record
STATUSES = ("ok", "oom", "timeout", "unsupported", "error")
POSTPONED = "postponed"  # A report's time limit left it unmeasured. No file has this status.
MAX_BYTES = 64 * 2**20

Record = dict[str, Any]  # a record of any kind; `stepbench.schema` has the type of each

Test = Callable[[Any], bool]
NUMBER, MAX_NUMBER = (int, float), 1e30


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


def told_apart(texts: Iterable[str]) -> dict[str, str]:
    """Return each text as `plain` does, but keep the folders in which namesakes differ."""
    namesakes: dict[str, list[str]] = {}
    for each in set(texts):
        namesakes.setdefault(plain(each), []).append(each)
    return {
        each: f".../{os.path.relpath(each, os.path.commonpath(group))}" if group[1:] else short
        for short, group in namesakes.items()
        for each in group
    }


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
    except (ValueError, RecursionError):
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
    if name := _unsound(record):
        raise Damaged(f"{path} is damaged: {name!r} is missing or of the wrong type")
    return upgrade(record)


def read_any(path: Path) -> Record:
    """Read a case, a comparison or a series, according to the folder that holds it."""
    return dict(read(path)) if path.parent.name == "results" else read_kept(path)


def checksum(record: Mapping[str, Any]) -> str:
    """Return a checksum of the record. It omits `environment`, so that this can be corrected."""
    if record.get("format", 1) == 1:  # It covered the measured numbers alone.
        return digest([record.get(name) for name in ("status", "rounds", "steps")])[:16]
    covered = {k: v for k, v in record.items() if k not in ("format", "checksum", "environment")}
    sides = record.get("sides")  # The first is the baseline.
    return digest([covered, list(sides) if isinstance(sides, dict) else []])[:16]


def _numbers(values: Any) -> bool:
    try:
        return set(map(type, values)) <= set(NUMBER) and abs(sum(values)) < MAX_NUMBER
    except OverflowError:
        return False


def _is_text(value: Any) -> bool:
    return type(value) is str


def _is_amount(value: Any) -> bool:
    return type(value) in NUMBER and 0 <= value < MAX_NUMBER


def _is_plain(value: Any) -> bool:
    """Whether `plain` could have returned it."""
    if type(value) is list:
        return all(map(_is_plain, value))
    return type(value) is not dict and (type(value) not in NUMBER or abs(value) < 1e300)


def _all(kind: type, test: Test) -> Test:
    def holds(value: Any) -> bool:
        items = value.values() if isinstance(value, dict) else value
        return type(value) is kind and all(map(test, items))

    return holds


def _is_environment(value: Any) -> bool:
    return (
        type(value) is dict
        and _all(dict, _is_plain)(value.get("versions", {}))
        and _all(dict, _all(dict, _is_plain))(value.get("devices", {}))
        and all(isinstance(value.get(name), str | None) for name in ("cpu", "system"))
    )


REQUIRED: dict[str, Test] = {
    **dict.fromkeys(("workload", "status"), _is_text),
    "params": _all(dict, _is_plain),
    "environment": _is_environment,
}
OPTIONAL: dict[str, Test] = {
    **dict.fromkeys(("reason", "device", "device_name", "dtype", "measured_at"), _is_text),
    **dict.fromkeys(("memory_kind", "assumed"), _is_text),
    **dict.fromkeys(("phases", "mean_phases", "loop_phases"), _all(dict, _is_amount)),
    **dict.fromkeys(("flags", "counters"), _all(dict, _is_plain)),
    **dict.fromkeys(("notes", "free_samples", "signatures"), lambda value: type(value) is list),
    **dict.fromkeys(("period", "ops"), lambda value: type(value) is int and 0 <= value < 2**62),
    **dict.fromkeys(("flops", "peak_memory", "items", "first_step_s", "seconds"), _is_amount),
    **dict.fromkeys(("load", "disturbance", "took_s"), _is_amount),
    **dict.fromkeys(("tf32", "disturbed"), lambda value: type(value) is bool),
    **dict.fromkeys(("model_flops", "tokens"), _is_amount),
    "matmul_flops_per_s": lambda value: _is_amount(value) and value > 0,
}


def _wrong(
    record: Mapping[str, Any], required: Mapping[str, Test], optional: Mapping[str, Test]
) -> str | None:
    """Return the name of the first field that fails its test. An optional one may be null."""
    given = {name: test for name, test in optional.items() if record.get(name) is not None}
    return next((n for n, test in {**required, **given}.items() if not test(record.get(n))), None)


def _unsound(record: Mapping[str, Any]) -> str | None:
    """Return a damaged field of a comparison or series, among those outside its checksum."""
    tests: dict[str, Test] = {"environment": _is_environment}
    if record["format"] > 1 or not (rounds := record.get("rounds")):
        return _wrong(record, tests, OPTIONAL if record["format"] == 1 else {})
    texts = _all(list, _is_text)

    def is_check(check: Any) -> bool:
        fields = {"same": lambda same: isinstance(same, bool | None), "words": _is_text}
        return type(check) is dict and "same" in check and not _wrong(check, fields, {})

    def are_sides(sides: Any) -> bool:
        if not (_all(dict, lambda s: type(s) is dict)(sides) and set(sides) == set(rounds[0])):
            return False
        baseline, *candidates = sides.values()
        fields = dict.fromkeys(("device", "device_name"), _is_text) | {"notes": texts}
        fields |= {"params": REQUIRED["params"], "flags": OPTIONAL["flags"]}
        counts = dict.fromkeys(("ops", "allocations", "bytes", "transfers"), _is_amount)
        return (
            not any(
                _wrong(s, fields, counts | {"inherited": fields["flags"]}) for s in sides.values()
            )
            and all(is_check(side.get("check")) for side in candidates)
            and all(side["flags"].keys() == baseline["flags"].keys() for side in candidates)
            and type(baseline["flags"].get("threads")) is int
        )

    tests |= {"sides": are_sides, "together": OPTIONAL["tf32"], "unchecked": texts}
    return _wrong(
        record, tests | {"seconds": _is_amount}, {"threshold": _is_amount, "notes": texts}
    )


def _fault(record: Mapping[str, Any]) -> str | None:
    if name := _wrong(record, REQUIRED, OPTIONAL):
        return f"{name!r} is missing or of the wrong type"
    if record["status"] not in STATUSES:
        return f"its status is {record['status']!r}"
    if record["status"] == "ok":
        for times in (record.get("samples"), record.get("free_samples") or [1]):
            if not (isinstance(times, list) and times and _numbers(times) and min(times) > 0):
                return "its samples are not all positive numbers"
        try:
            derived(cast(CaseRecord, record))
            for figure in ("median", "loop"):
                rerun_factor(cast(CaseRecord, record), figure)
        except (KeyError, TypeError, AttributeError, ArithmeticError, ValueError):
            return "its ranks, probe, sensors, turns or reruns are incomplete"
    return None
