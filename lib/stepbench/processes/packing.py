"""Sending a user's workload to a worker.

Functions from a notebook or a script are pickled with their code. Importable modules are imported
again in the worker, where `module_values` gives them what the caller has changed.
"""

import copyreg
import io
import marshal
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.machinery import PathFinder
from types import CodeType, FunctionType, ModuleType
from typing import IO, Any, NamedTuple, Protocol, TypedDict

import cloudpickle

from stepbench import host, masking
from stepbench.errors import InputError, MeasurementError
from stepbench.processes import module_values, patches, temporary

LARGE_BYTES = 2**16
SCRATCH = "STEPBENCH_SCRATCH"  # names a confined worker's own folder, which ends with it


class Guard(Protocol):
    """Confines a script's fork server, and so its workers."""

    def launch(
        self, descriptor: int, folder: str, start: "Start"
    ) -> tuple[list[str], dict[str, str]]:
        """Return the command and the environment that start a server which writes in `folder`."""

    def explain(self, scratch: str, error: MeasurementError) -> None:
        """Add to a worker's error what was refused to it."""


class Start(NamedTuple):
    """What a script's workers start with. Each such start has a fork server of its own."""

    variables: tuple[tuple[str, str], ...]
    modules: tuple[str, ...]  # to import once; "module:function" calls the function too
    guard: Guard
    python: str | None = None  # if it is another interpreter than the caller's
    ranks: int = 0  # that a launcher starts


class FirstRun(TypedDict):
    """What a script's first run took: seconds to start, and bytes on each device, with its room."""

    build_s: float
    needs: dict[str, float]
    room: dict[str, float]


class Payload(bytes):
    """A pickled workload. A `Worker` that is given it starts as the workload asks."""

    start: Start | None = None
    first_run: FirstRun | None = None
    tensors: Sequence[IO[bytes]] = ()  # These files are deleted with the payload.

    def __reduce__(self) -> Any:
        return bytes, (bytes(self),)


def ranks_of(payload: bytes) -> int:
    """Return how many processes run a script's payload."""
    start: Start | None = getattr(payload, "start", None)
    return max(1, start.ranks if start else 1)


def _read_storage(path: str, offset: int, size: int, device: str) -> Any:
    import torch

    values = torch.empty(size, dtype=torch.uint8, device="cpu")
    with open(path, "rb") as file:
        file.seek(offset)
        file.readinto(values.numpy().data)
    return values.to(device).untyped_storage()


def _typed(storage: Any, dtype: Any) -> Any:
    return sys.modules["torch"].TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _load_scripted(saved: bytes) -> Any:
    return import_module("torch").jit.load(io.BytesIO(saved))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Large tensors go into a file, since each copy of the pickle would otherwise hold them too."""

    tensors: IO[bytes] | None = None

    def _reduce_torch(self, torch: Any, value: Any) -> Any:
        if type(value) is torch.TypedStorage and value._untyped_storage.nbytes() >= LARGE_BYTES:
            return _typed, (value._untyped_storage, value.dtype)
        large = type(value) is torch.UntypedStorage and value.nbytes() >= LARGE_BYTES
        if large and value.device.type != "meta":
            file = self.tensors = self.tensors or tempfile.NamedTemporaryFile(dir=temporary.own())  # noqa: SIM115
            where = file.name, file.tell(), value.nbytes(), str(value.device)
            file.write(torch.empty(0, dtype=torch.uint8, device="cpu").set_(value.cpu()).numpy())
            file.flush()
            return _read_storage, where
        if isinstance(value, torch.jit.ScriptModule):
            torch.jit.save(value, saved := io.BytesIO())
            return _load_scripted, (saved.getvalue(),)
        if isinstance(value, torch.nn.Module) and "parametrizations" in value._modules:
            return copyreg.__newobj__, (type(value),), vars(value)  # type: ignore[attr-defined]
        return None

    def reducer_override(self, value: Any) -> Any:
        if (torch := sys.modules.get("torch")) and (recipe := self._reduce_torch(torch, value)):
            return recipe
        # torch.backends.cudnn and its like are of subclasses of module, which cloudpickle refuses.
        if isinstance(value, ModuleType) and type(value) is not ModuleType:
            return import_module, (value.__name__,)
        if type(value) is FunctionType and patches.bears_another_name(value):
            return self._dynamic_function_reduce(value)
        if type(value) is CodeType:  # cloudpickle drops the file name, which tracebacks need.
            with suppress(ValueError):
                return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def prepared(
    function: Callable[..., Any], params: Any, timeout: float = 600, workers: int = 1
) -> Callable[..., Any]:
    """Let a workload such as a script get ready for workers, which may mean running it once."""
    masking.remember(params, getattr(function, "keywords", None))  # An error may print them.
    inner, given = function, params
    if isinstance(function, partial) and not function.args and isinstance(params, dict):
        inner, given = function.func, function.keywords | params
    prepare = getattr(type(inner), "prepare_for_workers", None)
    return prepare(inner, given, timeout, workers) if prepare and type(given) is dict else function


def pack(
    function: Callable[..., Any], params: Any, timeout: float = 600, workers: int = 1
) -> Payload:
    """Pickle a user's function and its parameters for a worker, which may have several ranks."""
    function = prepared(function, params, timeout, workers)
    module = sys.modules.get(getattr(function, "__module__", None) or "__main__")
    # A file loaded by its path cannot be imported by name, so its code has to travel.
    by_value = (
        module is not None
        and module.__name__.partition(".")[0]
        not in ("__main__", "stepbench", *sys.stdlib_module_names)
        and PathFinder.find_spec(module.__name__.partition(".")[0]) is None
    )
    files: list[IO[bytes]] = []

    def dumps(value: Any) -> bytes:
        (pickler := _Pickler(packed := io.BytesIO())).dump(value)
        files.extend(filter(None, [pickler.tensors]))
        return packed.getvalue()

    if by_value:
        cloudpickle.register_pickle_by_value(module)
    try:
        work, start = dumps((function, params)), getattr(function, "worker_start", None)
        values = module_values.Values() if start else module_values.gather(work, dumps)
        payload = Payload(pickle.dumps((work, values)))
        payload.start = start
        payload.first_run = getattr(function, "first_run", None)
        payload.tensors = files
        return payload
    except (pickle.PicklingError, TypeError, RuntimeError, AttributeError, ValueError) as error:
        raise InputError(
            f"the workload cannot be sent to a fresh process ({error}); "
            "create that object inside the function that builds the step, or give sb.workload "
            "a function that makes the model"
        ) from None
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(module)


def unpack(payload: bytes) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Return the function and its parameters. Its modules get the values that the caller's have."""
    work, values = pickle.loads(payload)
    if SCRATCH not in os.environ:  # A script starts afresh.
        module_values.adopt(values)
    before = set(sys.modules)
    function, params = pickle.loads(work)
    module_values.refuse_undone(values, sys.modules.keys() - before)
    del work
    host.release_freed_memory()  # Unpickling copies each tensor, which would count as its memory.
    masking.remember(params, getattr(function, "keywords", None))
    return function, params
