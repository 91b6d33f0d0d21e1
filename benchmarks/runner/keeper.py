"""The parent of one row's processes: `python -m runner.keeper ANSWERS MODULE:FUNCTION WORD...`.

It calls the function in a child, which appends each value that it yields to the file ANSWERS as a
line of JSON. When that child ends, or when standard input closes, the keeper kills every process
that the child has started. So none is left even if the runner is killed.
"""

import ctypes
import faulthandler
import json
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name

PR_SET_CHILD_SUBREAPER = 36
TRACEBACK_S = 0.2  # for a row that is stopped to print where it was


def _answer(file: str, function: str, words: list[str]) -> None:
    os.setpgid(0, 0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    for value in resolve_name(function)(*words):
        with open(file, "a") as answers:
            print(json.dumps(value), file=answers)


def _children() -> list[int]:
    """Return this process's children. Linux has made every orphan of the row one of them."""
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):  # The process has ended.
            if int(path.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(path.parent.name))
    return found


def _stop_when_told(row: int) -> None:
    os.read(0, 1)
    with suppress(ProcessLookupError):
        os.kill(row, signal.SIGUSR1)
        time.sleep(TRACEBACK_S)
        os.kill(row, signal.SIGKILL)


def _keep(row: int) -> int:
    """Wait for the row, end what it has left, and return its exit code."""
    threading.Thread(target=_stop_when_told, args=[row], daemon=True).start()
    ended = status = 0
    while ended != row:
        ended, status = os.wait()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(row, signal.SIGKILL)
    while children := _children():
        for child in children:
            os.kill(child, signal.SIGKILL)
        for child in children:
            os.waitpid(child, 0)
    return os.waitstatus_to_exitcode(status)


def main(file: str, function: str, *words: str) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    if row := os.fork():
        code = _keep(row)
        os._exit(code if code >= 0 else 128 - code)  # as a shell reports a signal
    code = 0
    try:
        _answer(file, function, list(words))
    except BaseException:
        traceback.print_exc()
        code = 1
    sys.stdout.flush()
    os._exit(code)  # A thread or a pool that the row has left must not keep it alive.


if __name__ == "__main__":
    main(*sys.argv[1:])
