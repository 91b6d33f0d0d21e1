"""The guard's process: it starts a script's fork server confined, and cleans up after it.

It runs none of the script's code. It ends when the server does, when its client dies, or on a
signal, and then kills every process that is left and removes the scratch folders.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import psutil

from stepbench.processes import server, temporary
from stepbench.scripts.guard import files, landlock, policy, seccomp
from stepbench.scripts.guard.caches import SHARED_MEMORY, Additions
from stepbench.scripts.guard.network import Network
from stepbench.scripts.guard.policy import Policy

ENDING = signal.SIGTERM, signal.SIGHUP, signal.SIGINT


class Runs:
    """The runs of a script, each of which is a worker with all that it starts."""

    def __init__(self, rules: Policy, folder: str) -> None:
        self.rules, self.folder = rules, folder
        self._runs: dict[int, Network] = {}

    def _of(self, thread: int) -> Network:
        """A run's scratch folder is named after its worker, which leads a process group."""
        if run := self._runs.get(group := os.getpgid(thread)):
            return run
        line = (group, *(parent.pid for parent in psutil.Process(thread).parents()))
        pid = next((each for each in line if os.path.isdir(f"{self.folder}/{each}")), os.getpid())
        if pid not in self._runs:
            self.forget_ended()
            added = Additions(self.rules.caches)
            self._runs[pid] = Network(pid, f"{self.folder}/{pid}", added, self.rules)
        if pid != os.getpid():  # The server's own calls belong to no run.
            self._runs[group] = self._runs[pid]
        return self._runs[pid]

    def decide(self, call: seccomp.Call) -> int:
        run = self._of(call.thread)
        if call.name in seccomp.NETWORK_CALLS:
            return run.decide(call)
        if files.is_for_a_tensor(call, run.added):
            return 0
        return files.decide(files.effects(call), run.scratch, run.added)

    def forget_ended(self) -> None:
        """Free the shared memory of the runs that are over, since a killed process cannot."""
        for pid, run in list(self._runs.items()):
            if pid != os.getpid() and not os.path.isdir(run.scratch):
                for path in self._runs.pop(pid).added.paths:
                    if os.path.dirname(path) == SHARED_MEMORY:
                        with suppress(OSError):
                            (temporary.remove if os.path.isdir(path) else os.unlink)(path)


def _confine(rules: Policy, folder: str) -> int | None:
    """Confine this thread as far as the kernel can. Return the descriptor for its questions."""
    if landlock.version():
        landlock.allow_only([folder, *files.SYSTEM, *(cache.folder for cache in rules.caches)])
    return seccomp.install()


def _in_background(function: Callable[..., None], *args: object) -> None:
    threading.Thread(target=function, args=args, daemon=True).start()


def _supervise(pid: int, client: int) -> None:
    """Return when the server has ended. A signal ends it, and so does the client's death."""

    def end(*_: object) -> None:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    def watch_client() -> None:
        while os.getppid() == client:
            time.sleep(0.2)
        end()

    for number in ENDING:
        signal.signal(number, end)
    _in_background(watch_client)
    while os.wait()[0] != pid:
        pass


def main(descriptor: int) -> None:
    client, (rules, folder, variables, command) = os.getppid(), policy.orders()
    runs, confined = Runs(rules, folder), ThreadPoolExecutor(1)
    variables |= {"TMPDIR": policy.make_temporary(folder, rules.headers)}
    server.adopt_orphans()
    try:
        listener = confined.submit(_confine, rules, folder).result()
        if listener is not None:
            _in_background(seccomp.answer, listener, runs.decide)
        elif rules.enforced:
            sys.exit("the kernel has refused the guard's filter")
        start = partial(
            subprocess.Popen, command, pass_fds=[descriptor], env=os.environ | variables
        )
        started = confined.submit(start).result()
        _supervise(started.pid, client)
    finally:
        server.kill_orphans()
        temporary.remove(folder)
        runs.forget_ended()
        temporary.remove_abandoned()  # A client that was killed has left its revisions.
        os._exit(0)
