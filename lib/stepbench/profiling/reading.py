"""Reading one of torch.profiler's Chrome traces into tables. Times become seconds."""

import gzip
import json
import re
import sys
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from stepbench import text
from stepbench.errors import InputError

MAX_BYTES = 4 * 2**30  # of JSON, after unpacking
GZIP = b"\x1f\x8b"
# Each category of events, as torch has written it since 2021, and what we call it.
KINDS = {
    **dict.fromkeys(("cpu_op", "operator", "user_annotation"), "host"),
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "xpu_runtime", "runtime"), "call"),
    **dict.fromkeys(("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset"), "device"),
    "python_function": "python",
}
SPANS = ["kind", "name", "process", "thread", "start", "end", "link", "origin"]
BLOCKS = {
    "address": "Addr",
    "size": "Bytes",
    "total": "Total Allocated",
    "type": "Device Type",
    "index": "Device Id",
}
HOW = "save one with torch.profiler's export_chrome_trace or tensorboard_trace_handler"


class NoTrace(InputError):
    """The file is sound JSON, and holds no events of torch.profiler."""


@dataclass
class Trace:
    """The events of a trace, each table in the order of its starts.

    `link` ties a kernel to the call that launched it, and a node of the backward pass to the
    operator that made it. For such a node, `origin` numbers that operator's thread.
    """

    host: pd.DataFrame  # operators and annotations
    calls: pd.DataFrame  # into CUDA or HIP
    device: pd.DataFrame  # kernels, copies and memsets
    python: pd.DataFrame  # with `with_stack=True`
    blocks: pd.DataFrame  # allocations and frees, with `profile_memory=True`
    rank: int | None
    world_size: int | None
    cards: dict[str, str]  # the name of each device, by its index


def named(events: pd.DataFrame, pattern: str) -> pd.DataFrame:
    """Return the events in whose names a regular expression is found."""
    names = events.name.cat.categories
    return events[events.name.isin(names[names.astype(str).str.contains(pattern)])]


def refuse_large(path: Path, size: int | None = None) -> None:
    """Refuse a file with too much JSON. Without `size`, it has at least as much as it has bytes."""
    with suppress(OSError):  # Reading it gives the cause.
        if (size or path.stat().st_size) > MAX_BYTES:
            raise InputError(
                f"{path} holds over {text.memory(MAX_BYTES)} of JSON; record fewer steps, "
                "or leave out with_stack"
            )


def _text(path: Path) -> str:
    refuse_large(path)
    with path.open("rb") as file:
        packed = file.read(2) == GZIP
    with (gzip.open if packed else open)(path, "rt", encoding="utf-8-sig", errors="replace") as f:
        if not (start := f.read(2**16)):
            raise InputError(f"{path} is empty; {HOW}")
        if not start.lstrip().startswith(("{", "[")):
            raise InputError(f"{path} is not JSON, so it is no trace; {HOW}")
        if packed:  # gzip notes a size only below 4 GiB, so unpack it once and keep nothing.
            with gzip.open(path) as counted:
                refuse_large(path, counted.seek(MAX_BYTES + 1))
        f.seek(0)
        return str(f.read())


def _fault(error: json.JSONDecodeError) -> str:
    """Return what is wrong with the JSON and how to mend it, or nothing if it is only cut off."""
    before, after = error.doc[max(0, error.pos - 200) : error.pos], error.doc[error.pos :][:200]
    where = f"in line {error.lineno:,}, column {error.colno:,}"
    if "escape" in error.msg and len(after) > 6:
        return (
            f"has a bare backslash {where}, as older versions of torch wrote Windows paths; "
            "replace each backslash with a slash, or record it without with_stack"
        )
    if re.fullmatch(r"(?s).*,\s*\0\s*[\]}].*|.*\0,\s*[\]}].*", f"{before}\0{after}"):
        return f"has a comma before a closing bracket, {where}; delete that comma"
    if error.msg == "Extra data":
        return f"goes on after the end of its trace, {where}; delete what follows"
    if error.msg.startswith("Unterminated") or re.fullmatch(r"[^\]}]{0,199}", after):
        return ""
    return f"is not valid JSON ({error.msg} {where}); correct that place, or record it again"


def _events(path: Path) -> tuple[Any, list[Any], list[Any]]:
    """Return the header, the spans and the memory events. Only the fields that we use are kept."""
    spans: list[Any] = []
    blocks: list[Any] = []

    def keep(event: dict[str, Any]) -> Any:
        if "ph" not in event:
            return event
        get, name = event.get, sys.intern(str(event.get("name")))
        args = given if isinstance(given := get("args"), dict) else {}
        if name == "[memory]":
            blocks.append((get("ts"), *map(args.get, BLOCKS.values())))
        elif event["ph"] == "X" and (kind := KINDS.get(str(get("cat")).lower())):
            where = sys.intern(str(get("pid"))), sys.intern(str(get("tid")))
            link = args.get("Sequence number" if kind == "host" else "correlation")
            origin = args.get("Fwd thread id")
            spans.append((kind, name, *where, get("ts"), get("dur"), link, origin))
        return None

    again = "wait until the job has written it, and copy it again"
    try:
        return json.loads(_text(path), object_hook=keep, strict=False), spans, blocks
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is cut off or damaged ({error}); {again}") from None
    except json.JSONDecodeError as error:
        raise InputError(f"{path} {_fault(error) or f'is cut off; {again}'}") from None
    except MemoryError:
        raise InputError(f"{path} does not fit in memory; record fewer steps") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be a trace; {HOW}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from None


def _header(header: Any) -> tuple[int | None, int | None, dict[str, str]]:
    try:
        job = header.get("distributedInfo", {})
        rank, size = (
            n if isinstance(n := job.get(k), int) else None for k in ("rank", "world_size")
        )
        cards = {str(card["id"]): str(card["name"]) for card in header.get("deviceProperties", ())}
    except (AttributeError, KeyError, TypeError):
        return None, None, {}
    return rank, size, cards


def read(path: Path) -> Trace:
    header, rows, memory = _events(path)
    spans, blocks = pd.DataFrame(rows, columns=SPANS), pd.DataFrame(memory, columns=["at", *BLOCKS])
    del rows, memory
    for table, numbers in ((spans, SPANS[4:]), (blocks, list(blocks))):
        for column in numbers:
            table[column] = pd.to_numeric(table[column], errors="coerce").astype(float)
    # Where the device's tracer has lost a record, it writes zeros.
    lost = (spans.kind == "device") & (spans.end == 0)
    spans = spans[spans.end.between(0, 1e12) & spans.start.between(-1e19, 1e19) & ~lost]
    if not (spans.kind.isin(["host", "device"]) & (spans.end > 0)).any():
        raise NoTrace(f"{path} holds no operators or kernels of torch.profiler; {HOW}")
    zero = spans.start.min()
    start = spans.start - zero
    spans = spans.assign(start=start / 1e6, end=(start + spans.end) / 1e6)
    spans = spans.sort_values(["start", "end"], ascending=[True, False], kind="stable")
    tables = [
        spans[spans.kind == kind].astype({"name": "category"}).reset_index(drop=True)
        for kind in ("host", "call", "device", "python")
    ]
    blocks = blocks.dropna().assign(at=lambda rows: (rows["at"] - zero) / 1e6)
    blocks = blocks.sort_values("at", kind="stable").reset_index(drop=True)
    return Trace(tables[0], tables[1], tables[2], tables[3], blocks, *_header(header))
