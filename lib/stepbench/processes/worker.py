"""A fresh process that runs calls for the caller, so that a crash loses only those calls."""

import atexit
import linecache
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from pkgutil import resolve_name
from typing import Any, Self, TypeVar, TypeVarTuple, overload

from stepbench import progress, text
from stepbench.errors import Interrupted, MeasurementError, StepbenchError
from stepbench.processes import remote, server
from stepbench.timing import host

START_TIMEOUT_S = 300.0  # importing torch from a cold network file system
LOG_BYTES = 8000

Args = TypeVarTuple("Args")
Result = TypeVar("Result")


class _Server:
    def __init__(self, variables: dict[str, str]) -> None:
        self.variables, self.owner = variables, os.getpid()
        self.control, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                server.command(server.__name__, theirs.fileno()),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the client, which then ends its worker.
            )

    def stop(self) -> None:
        if self.owner == os.getpid():
            self.control.close()
            try:
                self.process.wait(1)
            except subprocess.TimeoutExpired:  # still importing
                self.process.kill()
                self.process.wait()


_server: _Server | None = None


def start_server() -> _Server:
    """Return the fork server. Start it anew if a variable that libraries read once has changed."""
    global _server
    variables = host.tuning_variables()
    if _server and (
        _server.variables != variables
        or _server.owner != os.getpid()
        or _server.process.poll() is not None
    ):
        _stop_server()
    if _server is None:
        if os.name != "posix":
            raise StepbenchError("measuring needs Linux or macOS; on Windows, use WSL")
        _server = _Server(variables)
    return _server


@atexit.register
def _stop_server() -> None:
    global _server
    if _server:
        _server.stop()
    _server = None


def current_flags() -> dict[str, Any]:
    """Return this process's torch settings, for a worker to copy."""
    if "torch" not in sys.modules:
        return {}
    from stepbench.timing import flags

    return flags.read()


def _dispatch(function: Any, *args: Any) -> Any:
    """Make a call inside the worker. A short name such as "case:totals" is the released form."""
    if isinstance(function, str):
        prefix = "" if function.startswith("stepbench.") else "stepbench.timing."
        function = resolve_name(prefix + function)
    return function(*args)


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


class Worker:
    """A worker process. When its `with` block ends, it is killed with all its child processes."""

    def __init__(self) -> None:
        forker = start_server()
        ours, theirs = zip(*(socket.socketpair() for _ in range(3)), strict=True)
        self._calls = Connection(ours[0].detach())
        self._life, self._log = ours[1:]
        self._output = b""
        self._oom_kills = host.oom_kills()
        self.pid: int | None = None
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
            state = os.getcwd(), sys.path, sys.argv, dict(os.environ), current_flags()
            self.call(remote.child.adopt, *state, timeout=START_TIMEOUT_S)
        except BaseException:
            self.close()
            raise

    @overload
    def call(self, function: Callable[[*Args], Result], *args: *Args, timeout: float) -> Result: ...
    @overload
    def call(self, function: str, *args: Any, timeout: float) -> Any: ...
    def call(self, function: Any, *args: Any, timeout: float) -> Any:  # type: ignore[misc]
        """Return `function(*args)`, computed in the worker. A failure raises MeasurementError.

        Take the function from `remote`, so that this process need not import torch.
        """
        deadline = time.monotonic() + timeout
        try:
            self._calls.send_bytes(pickle.dumps((_dispatch, (function, *args))))
            sources: list[Any] = [self._calls, self._life, self._log]
            while True:
                ready = wait(sources, min(3600, max(0, deadline - time.monotonic())))
                if self._log in ready and not self._read_log():
                    sources.remove(self._log)
                if self._calls in ready:
                    break
                if self._life in ready:
                    raise EOFError
                if time.monotonic() >= deadline:
                    raise MeasurementError(
                        "timeout",
                        f"not finished after {timeout:g} s; raise the timeout if it is only slow",
                    )
            status, answer, frames = self._calls.recv()
        except (EOFError, ConnectionError):
            death = self._death()
            death.died = True
            raise death from None
        except KeyboardInterrupt:
            raise Interrupted from None
        if status == "ok":
            return answer
        error = MeasurementError(status, answer)
        if frames:
            error.add_note(_with_source(frames))
        raise error

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Run the process only inside this block, since its idle OpenMP threads would spin."""
        server.signal_group(self.pid, signal.SIGCONT)
        yield
        server.signal_group(self.pid, signal.SIGSTOP)

    def _read_log(self) -> bool:
        chunk = self._log.recv(65536)
        self._output = (self._output + chunk)[-LOG_BYTES:]
        return bool(chunk)

    def _read_number(self, timeout: float) -> int | None:
        self._life.settimeout(timeout)
        line = b""
        with suppress(OSError):
            while not line.endswith(b"\n") and (byte := self._life.recv(1)):
                line += byte
        return int(line) if line.endswith(b"\n") else None

    def _death(self) -> MeasurementError:
        code = self._read_number(30)
        if code == -signal.SIGKILL and host.oom_kills() > self._oom_kills:
            killed = MeasurementError("oom", "the system ran out of memory and killed the process")
            killed.transient = True
            return killed
        how = "lost its fork server" if code is None else host.ending(code)
        last = self._output.decode(errors="replace").strip().rpartition("\n")[2]
        said = f"; its last output: {text.anonymous(last)[:200]}" if last else ""
        return MeasurementError("error", f"the process {how}{said}")

    def close(self) -> None:
        """End the process, and wait until its memory is free for the next one."""
        with suppress(OSError):
            self._life.shutdown(socket.SHUT_WR)
        if self.pid is not None:
            server.signal_group(self.pid, signal.SIGKILL)
            self._read_number(30)
            self.pid = None
        for end in (self._calls, self._life, self._log):
            end.close()
        if self._output:
            progress.note(self._output.decode(errors="replace").rstrip())
            self._output = b""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
