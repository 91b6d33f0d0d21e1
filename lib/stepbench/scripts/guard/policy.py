"""What one script may do, and how its fork server is started under that rule."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from stepbench.errors import InputError, MeasurementError
from stepbench.processes import server
from stepbench.processes.packing import Start
from stepbench.processes.parallel import Peers
from stepbench.scripts.guard import landlock, refusals, seccomp
from stepbench.scripts.guard.caches import Cache

ORDERS = "STEPBENCH_GUARD"  # the variable in which the guard's process gets them


@cache
def can_confine() -> bool:
    """Whether this kernel can hold a script to its policy."""
    yama = Path("/proc/sys/kernel/yama/ptrace_scope")  # From 2 on, no call's path can be read.
    if not landlock.version() or (yama.exists() and int(yama.read_text()) > 1):
        return False
    with ThreadPoolExecutor(1) as thread:  # The filter ends with it.
        listener = thread.submit(seccomp.install).result()
    if listener is not None:
        os.close(listener)
    return listener is not None


def require_confinement() -> None:
    if not can_confine():
        raise InputError(
            "this system cannot confine a script, which takes Linux 5.19 with Landlock and "
            "seccomp; give --unguarded (in Python, unguarded=True) to run it all the same.\n"
            "Writes and connections by the script's own Python code would still be caught.\n"
            "Its subprocesses and C libraries could change your files and reach the network."
        )


def make_temporary(folder: str, headers: str) -> str:
    """Make and return the TMPDIR of a process that owns `folder`, with Inductor's headers in it."""
    os.makedirs(temporary := f"{folder}/t", exist_ok=True)
    with suppress(FileExistsError):  # Another rank has made it.
        os.symlink(headers, f"{temporary}/{os.path.basename(headers)}")
    return temporary


class Policy(NamedTuple):
    caches: tuple[Cache, ...]
    headers: str  # Inductor's folder in the real TMPDIR
    network: bool
    enforced: bool
    peers: Peers = Peers()

    def launch(
        self, descriptor: int, folder: str, start: Start
    ) -> tuple[list[str], dict[str, str]]:
        """The script's variables can name code to run, so the guard's process starts without."""
        confined = server.command(server.__name__, descriptor, start.python)
        orders = self, folder, dict(start.variables), confined
        command = server.command(f"{__package__}.process", descriptor)
        return command, os.environ | {ORDERS: json.dumps(orders)}

    def explain(self, scratch: str, error: MeasurementError) -> None:
        refusals.explain(scratch, error)


def orders() -> tuple[Policy, str, dict[str, str], list[str]]:
    """In the guard's process, return the policy and the server's folder, variables and command."""
    (caches, headers, network, enforced, peers), *rest = json.loads(os.environ.pop(ORDERS))
    rules = Policy(tuple(Cache(*c) for c in caches), headers, network, enforced, Peers(*peers))
    return rules, *rest  # type: ignore[return-value]
