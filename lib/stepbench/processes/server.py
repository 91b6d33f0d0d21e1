"""The fork server: a process that has imported torch, and starts and reaps the workers.

It is the only parent of workers. It kills a worker with all that it has started when the worker
ends, when the client hangs up and when the client dies, so not even `kill -9` leaves one behind.

For each worker the client sends three descriptors: `calls` (requests and answers), `life` (the
server writes the pid and later the exit code) and `log` (the worker's stdout and stderr).
Further modules to import come on stdin.
"""

import ctypes
import gc
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Collection
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from typing import NoReturn

from stepbench import inputs

PRELOAD = (
    "torch",
    "torchvision",
    "torch._dynamo",
    "stepbench.checking.following",
    "stepbench.checking.tracing",
    "stepbench.jobs.pairs",
    "stepbench.jobs.round_runner",
)
DRIVER_FILES = ("/dev/nvidia", "/dev/kfd", "/dev/dxg", "/dev/dri/")
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36


def command(module: str, descriptor: int, python: str | None = None) -> list[str]:
    """A command line that calls `module.main(descriptor)`.

    It has this process's interpreter and import path, or another `python` with its own.
    """
    call = f"import {module} as m; m.main({descriptor})"
    if python:
        return [python, "-P", "-c", call]
    path = [entry for entry in sys.path if isinstance(entry, str) and entry]
    return [sys.executable, "-c", f"import sys; sys.path[:] = sys.argv[1:]; {call}", *path]


def _import_for_script(names: list[str]) -> bool:
    """Import what a script will. Return false if workers must not share the outcome."""
    before = set(sys.modules)
    for name in names:
        with suppress(Exception, SystemExit):  # The script will meet the error itself.
            resolve_name(name)() if ":" in name else import_module(name)
    new = (getattr(sys.modules[name], "__dict__", {}) for name in sys.modules.keys() - before)
    users = any(isinstance(f := m.get("__file__"), str) and inputs.is_users(f) for m in new)
    return not users and threading.active_count() == 1


def _preload() -> bool:
    """Import what workers need. Returns whether a plain fork of this process is safe."""
    more = sys.stdin.read().split()
    if sys.platform != "linux":  # Metal and Objective-C do not survive a fork.
        return False
    gc.disable()  # Collecting would add a third to the time of these imports.
    for module in PRELOAD:
        import_module(module)
    gc.enable()
    if more and not _import_for_script(more):
        return False
    gc.collect()
    gc.freeze()  # Otherwise looking for a workload's objects would visit all of torch's.
    return can_fork()


def can_fork() -> bool:
    """An open GPU driver does not survive a fork, and an import may have opened one."""
    opened = (os.path.realpath(entry) for entry in Path("/proc/self/fd").glob("*"))
    return sys.platform == "linux" and not any(name.startswith(DRIVER_FILES) for name in opened)


def adopt_orphans() -> None:
    """Become the parent of any descendant that detaches itself, or whose parent ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def kill_orphans(spared: Collection[int] = ()) -> None:
    """Kill all children that are not `spared`, and theirs as they come to this process."""
    spared = set(spared)
    while True:
        lists = (each.read_text().split() for each in Path("/proc/self/task").glob("*/children"))
        if not (orphans := {int(pid) for some in lists for pid in some} - spared):
            return
        for pid in orphans:
            try:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
            except OSError:  # It is another user's, as after sudo.
                spared.add(pid)


def _become_worker(calls: int, log: int, preloaded: bool) -> NoReturn:
    try:
        os.setpgid(0, 0)
        adopt_orphans()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.dup2(log, 1)
        os.dup2(log, 2)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
            with suppress(OSError):  # When memory runs out, kill the case and not its client.
                Path("/proc/self/oom_score_adj").write_text("1000")
        if not preloaded:
            os.set_inheritable(calls, True)
            os.execv(sys.executable, command("stepbench.processes.child", calls))
        import_module("stepbench.processes.child").main(calls)
    finally:
        os._exit(1)


def signal_group(pid: int | None, number: int) -> None:
    if pid is not None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, number)


def _tell(life: int, number: int) -> None:
    with suppress(OSError):
        os.write(life, b"%d\n" % number)


def main(descriptor: int) -> None:
    client = os.getppid()
    control = socket.socket(fileno=descriptor)
    preloaded = _preload()
    adopt_orphans()
    wakeup, waker = os.pipe()
    os.set_blocking(waker, False)
    signal.set_wakeup_fd(waker)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    workers: dict[int, int] = {}  # life -> pid
    try:
        # A fork of the client can hold `control` open after the client's death.
        while os.getppid() == client:
            ready = select.select([descriptor, wakeup, *workers], [], [], 1)[0]
            if wakeup in ready:
                os.read(wakeup, 4096)
            for life, pid in list(workers.items()):
                if life in ready:
                    os.kill(pid, signal.SIGKILL)
                ended, status = os.waitpid(pid, 0 if life in ready else os.WNOHANG)
                if ended:
                    del workers[life]
                    signal_group(pid, signal.SIGKILL)
                    kill_orphans(workers.values())
                    _tell(life, os.waitstatus_to_exitcode(status))
                    os.close(life)
            if descriptor in ready:
                message, descriptors, _, _ = socket.recv_fds(control, 1, 3)
                if not message:
                    break
                calls, life, log = descriptors
                if (pid := os.fork()) == 0:
                    for inherited in (control.detach(), life, *workers):
                        os.close(inherited)
                    _become_worker(calls, log, preloaded)
                os.close(calls)
                os.close(log)
                workers[life] = pid
                _tell(life, pid)
    finally:
        for pid in workers.values():
            signal_group(pid, signal.SIGKILL)
        kill_orphans()
    os._exit(0)
