"""A fresh process that runs calls for the caller, so that a crash loses only those calls."""

import atexit
import linecache
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from io import FileIO
from multiprocessing.connection import Connection, wait
from typing import Any, Self, TypeVar, TypeVarTuple, overload

import cloudpickle

from stepbench import host, progress, text
from stepbench.errors import InputError, Interrupted, MeasurementError, Skipping, StepbenchError
from stepbench.processes import parallel, server, temporary
from stepbench.processes.packing import SCRATCH, Start

START_TIMEOUT_S = 300.0  # importing torch from a cold network file system
LOG_BYTES = 8000
SHOWN_LINES = 30  # of the output of a script that has failed
MAX_IDLE_SERVERS = 4  # for scripts; each holds torch and more in memory

Args = TypeVarTuple("Args")
Result = TypeVar("Result")


class _Server:
    def __init__(self, variables: dict[str, str], start: Start | None) -> None:
        self.variables, self.owner = variables, os.getpid()
        self.workers = 0  # those that are open
        self.control, theirs = socket.socketpair()
        with theirs, tempfile.TemporaryFile() as modules:
            command, environ = server.command(server.__name__, theirs.fileno()), None
            self.folder = temporary.Folder() if start else None  # for its workers' scratch folders
            if start and self.folder:
                command, environ = start.guard.launch(theirs.fileno(), self.folder.path, start)
                modules.write(" ".join(start.modules).encode())
                modules.seek(0)
            self.process = subprocess.Popen(
                command,
                pass_fds=[theirs.fileno()],
                stdin=modules,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL if start else None,
                env=environ,
                start_new_session=True,  # Ctrl-C is for the client, which then ends its worker.
            )

    def stop(self) -> None:
        if self.owner == os.getpid():
            self.control.close()
            try:
                self.process.wait(1)
            except subprocess.TimeoutExpired:  # still importing
                self.process.terminate()
                self.process.wait()
            if self.folder:
                self.folder.remove()


_servers: dict[Start | None, _Server] = {}  # the one that was used last comes last


def start_server(start: Start | None = None) -> _Server:
    """Return a fork server. Start it anew if a variable that libraries read once has changed."""
    variables, found = host.tuning_variables(), _servers.pop(start, None)
    if found and (
        found.variables != variables
        or found.owner != os.getpid()
        or found.process.poll() is not None
    ):
        found.stop()
        found = None
    _servers[start] = found or _Server(variables, start)
    idle = [key for key, each in _servers.items() if key and not each.workers]
    for key in idle[:-MAX_IDLE_SERVERS]:
        _servers.pop(key).stop()
    return _servers[start]


@atexit.register
def _stop_server() -> None:
    while _servers:
        _servers.popitem()[1].stop()


def current_flags() -> bytes:
    """Return this process's torch settings, pickled for a worker to copy."""
    wanted = import_module("stepbench.timing.flags").read() if "torch" in sys.modules else {}
    try:
        return bytes(cloudpickle.dumps(wanted))
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise InputError(
            f"one of {text.listed(wanted['compiler'])} cannot be sent to a fresh process "
            f"({error}); set it inside the function that builds the step"
        ) from None


def _with_source(frames: Sequence[dict[str, Any]]) -> str:
    """Format a worker's traceback here, since only this process has the text of notebook cells."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    name_cell = getattr(shell.compile, "format_code_name", None) if shell else None
    summaries = []
    for frame in frames:
        linecache.checkcache(frame["filename"])
        summaries.append(summary := traceback.FrameSummary(**frame))
        if name_cell and (cell := name_cell(summary.filename)):
            summary.filename = " ".join(cell)  # "Cell In[3]" in place of a temporary file's name
    return "".join(traceback.format_list(summaries)).rstrip()


def error_from(failure: Mapping[str, Any]) -> MeasurementError:
    """Return the error for what `child.failure_of` has described."""
    error = MeasurementError(failure["status"], failure["reason"])
    error.ended_after, skipped = failure.get("ended_after"), failure.get("skipped")
    error.skipped = Skipping(*skipped) if skipped else None
    error.died, error.transient = "died" in failure, "transient" in failure
    if failure.get("frames"):
        error.add_note(_with_source(failure["frames"]))
    return error


class Worker:
    """A worker process. When its `with` block ends, it is killed with all its child processes.

    If the `payload` that it will run is a script, it starts as that asks, and as a script does:
    with torch's default settings. Its output is then shown only with an error.

    With `ranks`, or a script's own, every call runs on that many processes. A failure ends them.
    """

    def __init__(self, payload: bytes = b"", ranks: int = 0) -> None:
        self._ranks: parallel.Ranks | None = None
        self._groups: list[int] = []  # those of its ranks
        self._start: Start | None = getattr(payload, "start", None)
        self._forker = forker = start_server(self._start)
        forker.workers += 1
        self._scratch: str | None = None
        (calls, their_calls), (self._life, their_life) = socket.socketpair(), socket.socketpair()
        log, their_log = os.pipe()  # A script could not open a socket as /dev/stdout.
        self._calls, self._log = Connection(calls.detach()), FileIO(log)
        theirs = their_calls, their_life, FileIO(their_log, "w")
        self._output = b""
        self._oom_kills = host.oom_kills()
        self.pid: int | None = None
        self.jobs = 0  # those that it has finished; see `sharing`
        try:
            with suppress(OSError):  # A dead server shows as a missing pid.
                socket.send_fds(forker.control, [b"w"], [end.fileno() for end in theirs])
            deadline = time.monotonic() + START_TIMEOUT_S
            while forker.process.poll() is None and time.monotonic() < deadline:
                if wait([self._life], 0.2):  # macOS breaks a socket that is closed on its way.
                    break
            for end in theirs:
                end.close()
            self.pid = self._read_number(5)
            if self.pid is None:
                raise StepbenchError(
                    "could not start a worker process; check that "
                    '`python -c "import torch, torchvision"` works in this environment'
                )
            environ = dict(os.environ)
            if self._start:
                environ |= dict(self._start.variables)
                environ |= dict.fromkeys((SCRATCH, "TMPDIR"), self.scratch)
            flags = None if self._start else current_flags()
            path = None if self._start and self._start.python else sys.path
            state = os.getcwd(), path, sys.argv, environ, flags
            self.call("stepbench.processes.child:adopt", *state, timeout=START_TIMEOUT_S)
            if ranks := self._start.ranks if self._start else ranks:
                self._ranks = parallel.Ranks(ranks, self.scratch)
                self._groups = self.call(*self._ranks.start, timeout=START_TIMEOUT_S) or []
        except BaseException:
            self.close()
            raise

    @property
    def scratch(self) -> str:
        """A folder that ends with this worker. A guard finds it by the worker's pid."""
        if self._scratch is None:
            within = self._forker.folder.path if self._forker.folder else temporary.own()
            self._scratch = f"{within}/{self.pid}"
            os.makedirs(self._scratch, exist_ok=True)
        return self._scratch

    @overload
    def call(self, function: Callable[[*Args], Result], *args: *Args, timeout: float) -> Result: ...
    @overload
    def call(self, function: str, *args: Any, timeout: float) -> Any: ...
    def call(self, function: Any, *args: Any, timeout: float) -> Any:  # type: ignore[misc]
        """Return `function(*args)`, computed in the worker. A failure raises MeasurementError.

        To spare this process the import of torch, give the function as "module:function".
        """
        self.send(function, *args)
        return self.receive(timeout)

    def send(self, function: Any, *args: Any) -> None:
        """Begin a call, while other workers begin theirs. `receive` gives its answer."""
        with suppress(ConnectionError):  # `receive` tells how the process has ended.
            self._calls.send_bytes(pickle.dumps((function, args)))

    def receive(self, timeout: float) -> Any:
        try:
            answer, failure = self._answer(timeout)
        except TimeoutError:
            reason = f"not finished after {timeout:g} s; raise the timeout if it is only slow"
            failure = {"status": "timeout", "reason": reason}
        except (EOFError, ConnectionError):
            failure = self._death()
        except KeyboardInterrupt:
            raise Interrupted from None
        if failure := self._ranks.outcome(failure) if self._ranks else failure:
            raise self._with_output(error_from(failure))
        return answer

    def _answer(self, timeout: float) -> tuple[Any, parallel.Failure | None]:
        """Collect the output until an answer comes. Raise EOFError if the process ends first."""
        deadline = time.monotonic() + timeout
        sources: list[Any] = [self._calls, self._life, self._log.fileno()]
        while True:
            ready = wait(
                sources, min(1 if self._ranks else 3600, max(0, deadline - time.monotonic()))
            )
            if self._log.fileno() in ready and not self._read_log():
                sources.pop()
            if self._calls in ready:
                return self._calls.recv()  # type: ignore[no-any-return]
            if self._life in ready:
                raise EOFError
            if not ready and self._ranks and (stuck := self._ranks.deadlock()):
                return None, stuck
            if time.monotonic() >= deadline:
                raise TimeoutError

    def _with_output(self, error: MeasurementError) -> MeasurementError:
        """Return the error, with what was refused and the last output if this runs a script."""
        if not self._start:
            return error
        error.of_script, end = True, time.monotonic() + 1
        while time.monotonic() < end and wait([self._log.fileno()], 0) and self._read_log():
            pass
        lines = self._output.decode(errors="replace").strip().split("\n")[-SHOWN_LINES:]
        # A progress bar redraws its line after a carriage return.
        if shown := "\n  ".join(line.rstrip().rpartition("\r")[2] for line in lines).strip():
            error.add_note(f"The script's last output:\n  {shown}")
        self._start.guard.explain(self.scratch, error)
        return error

    @property
    def groups(self) -> list[int]:
        """The process groups of the worker and of its ranks."""
        return [self.pid, *self._groups] if self.pid else []

    def _signal(self, number: int) -> None:
        for group in self.groups:
            server.signal_group(group, number)

    def resume(self) -> None:
        self._signal(signal.SIGCONT)

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Run the process only inside this block, since its idle OpenMP threads would spin."""
        self.resume()
        yield
        self._signal(signal.SIGSTOP)

    def _read_log(self) -> bool:
        chunk = self._log.read(65536)
        self._output = (self._output + chunk)[-LOG_BYTES:]
        return bool(chunk)

    def _read_number(self, timeout: float) -> int | None:
        self._life.settimeout(timeout)
        line = b""
        with suppress(OSError):
            while not line.endswith(b"\n") and (byte := self._life.recv(1)):
                line += byte
        return int(line) if line.endswith(b"\n") else None

    def _death(self) -> parallel.Failure:
        failure = parallel.death(self._read_number(30), self._oom_kills)
        last = self._output.decode(errors="replace").strip().rpartition("\n")[2]
        if last and failure["status"] != "oom":
            failure["reason"] += f"; its last output: {text.anonymous(last)[:200]}"
        return failure

    def close(self) -> None:
        """End the process, and wait until its memory is free for the next one."""
        with suppress(OSError):
            self._life.shutdown(socket.SHUT_WR)
        if self.pid is not None:
            server.signal_group(self.pid, signal.SIGKILL)
            self._read_number(30)
            self.pid, self._groups = None, []
        self._forker.workers -= not self._calls.closed
        for end in (self._calls, self._life, self._log):
            end.close()
        if self._scratch:
            temporary.remove(self._scratch)
        if self._output and not self._start:
            progress.note(self._output.decode(errors="replace").rstrip())
            self._output = b""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
