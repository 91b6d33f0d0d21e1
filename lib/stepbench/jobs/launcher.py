"""Turning a worker into the ranks of a job, each of which then runs every call that it is sent.

The ranks leave their failures and their state in a folder, where `parallel` finds the cause.
"""

import itertools
import json
import logging
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

import torch.distributed as dist

from stepbench import host, inputs
from stepbench.errors import StepbenchError
from stepbench.jobs import disturbance
from stepbench.processes import child, parallel, server
from stepbench.processes.parallel import Failure, State
from stepbench.timing import flags, lockstep

LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
THREAD = "stepbench pulse"


def _collectives() -> int:
    """Return how many collectives of all ranks the workload has begun on this one."""
    count = 0
    for group in list(dist.distributed_c10d._world.pg_map):
        with suppress(RuntimeError):  # Not every back end counts them.
            if group.size() == lockstep.size:
                count += 1 + group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return count


def _pulse(file: str, is_cancelled: Callable[[], bool]) -> None:
    """Keep writing where the rank's main thread is, and since when."""
    handle, last, since = os.open(file, os.O_WRONLY | os.O_CREAT), None, 0.0
    while not is_cancelled():
        top = sys._current_frames()[threading.main_thread().ident or 0]
        stack = [(frame.f_code.co_filename, line or 0) for frame, line in traceback.walk_stack(top)]
        del top
        place = next(
            (each for each in stack if each[0][0] != "<" and inputs.is_users(each[0])), None
        )
        waits = lockstep.waiting or "/torch/distributed/" in stack[0][0]
        if (now := (place, count := _collectives())) != last:
            last, since = now, time.time()
        name = place and inputs.name_of(place)
        state = State(name, lockstep.waiting, count, waits, since, time.time())
        os.pwrite(handle, json.dumps(state).ljust(1024).encode(), 0)
        time.sleep(parallel.PULSE_S)
    os._exit(parallel.CANCELLED)


def _meet(store: Any, folder: str, is_cancelled: Callable[[], bool] = lambda: False) -> None:
    """Join the other ranks. The workload's process group will meet through the same store.

    So it opens no port for that, and two sides that name the same one do not collide.
    """
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    pulse = f"{folder}/{rank}.state", is_cancelled
    threading.Thread(target=_pulse, args=pulse, name=THREAD, daemon=True).start()
    lockstep.join(dist.PrefixStore("lockstep", store), rank, size)
    every = lockstep.gather((machine := socket.gethostname(), os.getpgrp()))
    disturbance.other_ranks = {group for name, group in every if name == machine}
    plain, groups = vars(dist.distributed_c10d)["rendezvous"], itertools.count()

    def rendezvous(url: str, own: int = -1, count: int = -1, **options: Any) -> Iterator[Any]:
        if count not in (-1, size):
            yield from plain(url, own, count, **options)
        yield dist.PrefixStore(f"group {next(groups)}", store), rank if own < 0 else own, size

    vars(dist.distributed_c10d)["rendezvous"] = rendezvous
    child.seed(rank)


def _note_failure(folder: str, rank: int, failure: Failure) -> None:
    Path(folder, f"{rank}.part").write_text(json.dumps(failure))
    os.replace(f"{folder}/{rank}.part", f"{folder}/{rank}.failure")


def _rank(calls: Connection, folder: str, settings: dict[str, Any] | None) -> NoReturn:
    """Run the worker's calls until one fails. Rank 0 receives them, and gives the answers.

    The first answer, to the call that started the ranks, holds their process groups.
    """
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):  # The launcher handles these.
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    multiprocessing.set_start_method(None, force=True)  # A spawned rank's loaders would spawn too.
    logging.disable(logging.NOTSET)
    rank = int(os.environ["RANK"])
    if sys.platform == "linux" and parallel.OWN_RANKS not in os.environ:
        os.setsid()  # as under torchrun; Linux shares out the cores by session
    try:
        flags.apply(settings or {})
        _meet(dist.FileStore(f"{folder}/store", int(os.environ["WORLD_SIZE"])), folder)
        answer = pickle.dumps((lockstep.gather(os.getpgrp()), None))
        while True:
            if not rank:
                calls.send_bytes(answer)
            answer = child.answer(lockstep.agreed(b"" if rank else calls.recv_bytes()))
    except BaseException as error:
        _note_failure(folder, rank, failure := child.failure_of(error))
    child.flush()
    if parallel.ECHO.search(failure["reason"]):
        time.sleep(2)  # The launcher keeps only the first exit code, which must be the cause's.
    os._exit(1)  # Leaving a process group in order could wait for the others.


def local(size: int, folder: str) -> NoReturn:
    """Run the ranks on this machine, and raise once they have ended. They listen on loopback."""
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK, NCCL_SOCKET_IFNAME=LOOPBACK)
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # It would listen on every interface.
    logging.disable(logging.ERROR)  # The launcher logs tracebacks for what becomes one reason.
    kills, forks = host.oom_kills(), server.can_fork()
    # torch asks one of these, by its version. After a real answer, no fork could use a GPU.
    with patch("torch.accelerator.is_available", bool), patch("torch.cuda.is_available", bool):
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=size,
            run_id="stepbench",
            rdzv_backend="c10d",
            rdzv_endpoint=f"{folder}/launcher",
            rdzv_configs={"store_type": "file"},
            local_addr="127.0.0.1",
            max_restarts=0,
            start_method="fork" if forks else "spawn",
            logs_specs=DefaultLogsSpecs(folder),
        )
    try:
        elastic_launch(config, _rank)(child.calls, folder, None if forks else flags.read())
    except ChildFailedError as error:
        for rank, failure in error.failures.items():
            if not Path(folder, f"{rank}.failure").exists():
                _note_failure(folder, rank, parallel.death(failure.exitcode, kills))
    raise StepbenchError(lockstep.ALONE)


def joined(prefix: str, folder: str) -> None:
    """Make this worker its client's rank under torchrun. It exits as soon as any rank fails."""

    def connect() -> Any:
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        return dist.PrefixStore(prefix, dist.TCPStore(*address, timeout=timedelta(minutes=5)))

    watched = connect()
    _meet(connect(), folder, lambda: watched.check([parallel.FAILED]))
