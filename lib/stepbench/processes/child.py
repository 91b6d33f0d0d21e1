"""The loop inside a worker: receive a call, run it, and send back its result or its error."""

import os
import pickle
import random
import sys
import traceback
from contextlib import suppress
from importlib import invalidate_caches
from multiprocessing.connection import Connection
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch

from stepbench import host, inputs, text
from stepbench.errors import Ended, StepbenchError, Unsupported
from stepbench.timing import flags, lockstep

OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",
    "bad_alloc",
    "alloc_failed",
    "allocation_failed",
    "invalid buffer size",
    "find was unable to find an engine",  # cuDNN's search swallows the real error.
)
MEASURING, WORKLOADS = (inputs.PACKAGE, "<frozen runpy>"), f"{inputs.PACKAGE}workloads"

calls: Connection  # to the client
inherited: dict[str, Any] = {}  # the client's settings that are not torch's defaults


def adopt(
    cwd: str,
    path: list[str] | None,
    argv: list[str],
    environ: dict[str, str],
    wanted: bytes | None,
) -> None:
    """Copy the calling process's current state, which may have changed since the server started.

    `wanted` holds its pickled torch settings. With None, torch's defaults stay, even the thread
    count. A worker of another interpreter gets no `path`.
    """
    os.chdir(cwd)
    sys.path[:], sys.argv[:] = path or sys.path, argv
    invalidate_caches()
    for name in os.environ.keys() - environ.keys() - host.SET_BY_TORCH:
        del os.environ[name]
    os.environ.update(environ)
    seed(0)
    if wanted is None:
        return
    defaults = flags.stored()
    flags.apply(pickle.loads(wanted))
    inherited.update({n: value for n, value in flags.stored().items() if value != defaults.get(n)})
    if not ("threads" in inherited or {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & environ.keys()):
        flags.apply({"threads": min(defaults["threads"], host.usable_cores())})


def seed_host(value: int, for_numpy: int | None = None) -> None:
    """Seed Python's and NumPy's numbers, with the generators that are later made without a seed."""
    random.seed(value)
    np.random.seed(value := value if for_numpy is None else for_numpy)
    vars(np.random.bit_generator)["randbits"] = random.Random(value).getrandbits


def seed(value: int, offsets: tuple[int, ...] = (0, 0, 0)) -> None:
    """Seed the numbers of Python, NumPy and torch, each with its offset."""
    seed_host(value + offsets[0], value + offsets[1])
    torch.manual_seed(value + offsets[2])


def classify(error: BaseException) -> tuple[str, str]:
    """The status and the one-line reason for a case that raised `error`."""
    message = " ".join(str(error).split())
    reason = message if isinstance(error, StepbenchError) else f"{type(error).__name__}: {message}"
    reason = text.anonymous(reason.removesuffix(": "))[:400]
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(s in message.lower() for s in OUT_OF_MEMORY)
    ):
        return "oom", reason
    no_kernel = isinstance(error, RuntimeError) and (
        "not implemented for '" in message or "not currently implemented for the MPS" in message
    )
    return ("unsupported" if no_kernel or isinstance(error, Unsupported) else "error"), reason


def _frames(error: BaseException) -> list[dict[str, Any]]:
    """The positions in the traceback of `error`, without the frames of the measuring code."""
    if isinstance(error, StepbenchError):
        return []
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.filename.startswith(WORKLOADS) or not frame.filename.startswith(MEASURING)
    ]
    fields = "filename", "name", "lineno", "end_lineno", "colno", "end_colno"
    return [{field: getattr(frame, field) for field in fields} for frame in frames[-12:]]


def failure_of(error: BaseException) -> dict[str, Any]:
    """Describe an error in plain values, from which `worker.error_from` makes the caller's."""
    error = error.error if isinstance(error, lockstep.Broken) else error
    status, reason = classify(error)
    steps = error.steps if isinstance(error, Ended) else None
    failure = {"status": status, "reason": reason, "ended_after": steps, "frames": _frames(error)}
    return failure | {"skipped": getattr(error, "stepbench_skipped", None)}


def answer(request: bytes) -> bytes:
    """Run a call, and return its pickled result. Among ranks, that is the result of rank 0."""
    function, args = pickle.loads(request)
    del request
    function = resolve_name(function) if isinstance(function, str) else function
    result = function(*args)
    flush()
    return pickle.dumps((lockstep.agreed(result), None))


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()


def main(descriptor: int) -> None:
    global calls
    calls = Connection(descriptor)
    while True:
        try:
            requests = [calls.recv_bytes()]
        except EOFError:
            os._exit(0)
        try:
            reply = answer(requests.pop())  # No other reference keeps it in memory.
        except BaseException as error:  # sys.exit() in a workload is a failure like any other.
            reply = pickle.dumps((None, failure_of(error)))
            flush()
        calls.send_bytes(reply)
