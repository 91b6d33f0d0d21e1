"""Sending a user's workload to a worker.

Functions from a notebook or a script are pickled with their code. Importable modules are imported
again in the worker.
"""

import io
import marshal
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from importlib.machinery import PathFinder
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from stepbench import text
from stepbench.errors import InputError
from stepbench.timing import host, inputs


def settings_of(module: ModuleType) -> dict[str, Any]:
    """A module's plain global values."""
    plain = (bool, int, float, str)
    return {n: v for n, v in vars(module).items() if type(v) in plain and not n.startswith("__")}


def _module_settings() -> dict[str, dict[str, Any]]:
    return {
        name: settings_of(module)
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType
        and name != "__main__"
        and inputs.is_users(vars(module).get("__file__"))
    }


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # torch.backends.cudnn and its like are of subclasses of module, which cloudpickle refuses.
        if isinstance(value, ModuleType) and type(value) is not ModuleType:
            return import_module, (value.__name__,)
        if type(value) is CodeType:  # cloudpickle drops the file name, which tracebacks need.
            with suppress(ValueError):
                return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def pack(function: Callable[..., Any], params: Any) -> bytes:
    """Pickle a user's function and its parameters for a worker."""
    module = sys.modules.get(getattr(function, "__module__", None) or "__main__")
    # A file loaded by its path cannot be imported by name, so its code has to travel.
    by_value = (
        module is not None
        and module.__name__.partition(".")[0] not in ("__main__", "stepbench")
        and PathFinder.find_spec(module.__name__.partition(".")[0]) is None
    )
    if by_value:
        cloudpickle.register_pickle_by_value(module)
    try:
        _Pickler(packed := io.BytesIO()).dump((function, params, _module_settings()))
        return packed.getvalue()
    except (pickle.PicklingError, TypeError, RuntimeError, AttributeError, ValueError) as error:
        raise InputError(
            f"the workload cannot be sent to a fresh process ({error}); "
            "create that object inside the function that builds the step"
        ) from None
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(module)


def unpack(payload: bytes) -> tuple[Callable[..., Any], dict[str, Any], list[str]]:
    """Return the function, its parameters, and a note for each global that the caller changed."""
    function, params, senders = pickle.loads(payload)
    host.release_freed_memory()  # Unpickling copies each tensor, which would count as its memory.
    notes = [
        text.anonymous(
            f"{module}.{name} was {value!r:.40}, as imported, and not the caller's {theirs!r:.40}"
        )
        for module, settings in _module_settings().items()
        for name, value in settings.items()
        if repr(theirs := senders.get(module, {}).get(name, value)) != repr(value)
    ]
    return function, params, notes
