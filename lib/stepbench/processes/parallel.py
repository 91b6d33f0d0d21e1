"""The caller's side of a job with ranks: on this machine, or as one of them under torchrun."""

import itertools
import json
import math
import os
import re
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from stepbench import host, text
from stepbench.errors import InputError, StepbenchError, whole_number
from stepbench.timing import lockstep

MAX_LOCAL, MAX_WORKERS = 64, 4096
FAILED, CANCELLED = "failed", 75  # a key in the store, and the exit code of a rank that saw it
# What the other ranks report when one has gone.
ECHO = re.compile(
    rf"by peer|Broken pipe|Read error|Dist\w+Error|gloo/transport|{lockstep.ALONE}|"
    rf"(?P<ended>exited with code {CANCELLED}|signal 15\b)"
)
OWN_RANKS = "STEPBENCH_OWN_RANKS"  # how many a script would have started itself, in one session
PULSE_S, STILL_S = 0.5, 2.0  # A rank writes its state so often, and hangs if that stays so long.
STUCK_S = 5.0
MEETING_S, ANSWERING_S = 900.0, 30.0  # for the other machines to start a job, and to end a call

Failure = dict[str, Any]  # as `child.failure_of` describes it

_exchanges = itertools.count()


class State(NamedTuple):
    """Where a rank's main thread is."""

    place: str | None  # the user's innermost line
    between_steps: bool  # It waits for the other ranks there.
    collectives: int  # that it has begun
    in_library: bool  # It is inside torch.distributed.
    since: float
    written: float


def torchrun() -> tuple[int, int] | None:
    """This process's rank and the number of ranks, if torchrun started several."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) < 2:
        return None
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def check(workers: Any) -> int:
    launched = torchrun()
    count = whole_number("workers", workers, MAX_WORKERS if launched else MAX_LOCAL)
    if launched and count != launched[1]:
        raise InputError(f"torchrun started {launched[1]} ranks, so workers cannot be {count}")
    return count


def death(code: int | None, oom_kills: int) -> Failure:
    """Describe a process's end with this exit code. `oom_kills` was counted before its start."""
    if host.ran_out_of_memory(code, oom_kills):
        reason = "the system ran out of memory and killed the process"
        return {"status": "oom", "reason": reason, "died": True, "transient": True}
    how = "lost its fork server" if code is None else host.ending(code)
    return {"status": "error", "reason": f"the process {how}", "died": True}


@cache
def _store() -> Any:
    import torch.distributed as dist

    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    return dist.PrefixStore(f"stepbench/{attempt}", next(dist.rendezvous("env://"))[0])


def exchange(value: Any, seconds: float = MEETING_S) -> list[Any]:
    """Under torchrun, return the plain value that each rank's process gives."""
    rank, size = torchrun() or (0, 1)
    number, missing = next(_exchanges), "the first machine"
    keys = [f"{number}/{each}" for each in range(size)]
    with suppress(RuntimeError):
        _store().set(keys[rank], json.dumps(value))
        with suppress(RuntimeError):
            _store().wait(keys, timedelta(seconds=seconds))
        if not (absent := [n for n, key in enumerate(keys) if not _store().check([key])]):
            return [json.loads(_store().get(key)) for key in keys]
        missing = f"rank {absent[0]}"
    raise StepbenchError(f"lost contact with {missing}; finished cases are stored")


def require_same(name: str) -> None:
    if torchrun() and len(set(exchange(name))) > 1:
        raise InputError("the ranks ask for different cases; run one command on every machine")


def _hanging(states: Sequence[dict[str, Any] | None]) -> str | None:
    """Name the ranks for which the others wait: those that are silent, or have got least far."""
    known = {rank: state for rank, state in enumerate(states) if state}
    least = min((state["progress"] for state in known.values()), default=None)
    behind = [rank for rank, state in known.items() if state["progress"] == least]
    waiting = [state for rank, state in known.items() if rank not in behind]
    if not known or min(state["still_s"] for state in waiting or known.values()) < STILL_S:
        return None
    first = known[behind[0]]
    if not waiting:
        return first["place"] and f"all ranks have stopped, and rank 0 is at {first['place']}"
    what = f"hangs at {first['place']}" if first["place"] else "hangs"
    more = f" and {text.count(len(behind) - 1, 'more rank')}" if behind[1:] else ""
    what = what if first["progress"][0] else "does not respond"
    return f"rank {behind[0]} {what}, and the others wait for it{more}"


def cause(
    failures: Sequence[Failure | None], states: Sequence[dict[str, Any] | None]
) -> Failure | None:
    """If any rank has failed, return the failure that most likely caused the others."""

    def innocence(rank: int) -> tuple[float, ...]:
        failure = failed[rank]
        echo = ECHO.search(failure["reason"])
        late = failure["status"] == "timeout"
        steps = failure.get("ended_after") or math.inf  # Loops may end a few steps apart.
        return failure["status"] != "oom", bool(echo and echo["ended"]), bool(echo), late, steps

    if not (failed := {rank: each for rank, each in enumerate(failures) if each}):
        return None
    first = failed[rank := min(failed, key=innocence)]
    late = first["status"] == "timeout"
    reason = first["reason"] if late else f"rank {rank}: {first['reason']}"
    if (late or "Timed out" in reason) and (hanging := _hanging(states)):
        reason = f"{hanging}; {reason}"
    return first | {"reason": reason, "transient": True}


class Ranks:
    """The ranks that one worker becomes. `start` is the call that makes them."""

    def __init__(self, size: int, scratch: str) -> None:
        self.size, self.folder, self.launched = size, f"{scratch}/ranks", torchrun()
        os.mkdir(self.folder)
        self.start: tuple[Any, ...] = "stepbench.jobs.launcher:local", size, self.folder
        if self.launched:
            self.key = f"job {next(_exchanges)}"
            exchange(None)
            prefix = f"stepbench/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{self.key}"
            self.start = "stepbench.jobs.launcher:joined", prefix, self.folder

    def _read(self, rank: int, kind: str) -> Any:
        with suppress(OSError, ValueError):
            return json.loads(Path(self.folder, f"{rank}.{kind}").read_text())

    def _state(self, rank: int) -> dict[str, Any] | None:
        """Return a rank's state in terms that hold on any machine's clock."""
        if not (written := self._read(rank, "state")):
            return None
        state, now = State(*written), time.time()
        progress = [now - state.written < STILL_S, *state[1:4]]
        return {"place": state.place, "progress": progress, "still_s": now - state.since}

    def deadlock(self) -> Failure | None:
        """Notice a rank that waits in a collective for one that has ended its step or its loop."""
        found = ((rank, self._read(rank, "state")) for rank in range(self.size))
        states = {rank: State(*written) for rank, written in found if written}
        if not states or max(state.since for state in states.values()) > time.time() - STUCK_S:
            return None
        for (done, ours), (rank, theirs) in itertools.permutations(states.items(), 2):
            if ours.between_steps > theirs.between_steps and ours.collectives < theirs.collectives:
                reason = (
                    f"rank {done} has ended its step or its loop, and rank {rank} waits for it at "
                    f"{theirs.place}; every rank must take the same steps, without DDP's join()"
                )
                return {"status": "error", "reason": reason}
        return None

    def outcome(self, own: Failure | None) -> Failure | None:
        """Return how a call has failed on any rank, given how it did in this worker."""
        if self.launched:
            state = own and self._state(self.launched[0])
            with suppress(RuntimeError):
                _ = own and _store().set(f"{self.key}/{FAILED}", "1")
            return cause(*zip(*exchange((own, state), ANSWERING_S), strict=True))
        if not own:
            return None
        failures = [self._read(rank, "failure") for rank in range(self.size)]
        if not any(failures) and own["status"] != "timeout":
            return own
        return cause(failures if any(failures) else [own], list(map(self._state, range(self.size))))


class Peers(NamedTuple):
    """What a script's rank under torchrun may reach."""

    launchers: tuple[int, ...] = ()  # The job's processes on this machine descend from these.
    addresses: tuple[str, ...] = ()  # of its machines
    master: str = ""  # as numbers, since a script cannot look up a name
    port: int = 0  # of its store


@cache
def peers() -> Peers:
    import psutil

    interfaces = (each for some in psutil.net_if_addrs().values() for each in some)
    own = [i.address for i in interfaces if i.family in (socket.AF_INET, socket.AF_INET6)]
    every = exchange((machine := socket.gethostname(), os.getppid(), own))
    name, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    master = str(min(socket.getaddrinfo(name, port))[4][0])
    launchers = {pid for host_name, pid, _ in every if host_name == machine}
    addresses = {master, *(address for *_, some in every for address in some)}
    return Peers(tuple(launchers), tuple(addresses), master, port)
