"""Turning experiment trackers off, since every round would otherwise log a run of its own.

A variable is all that reaches a child process. In the script's own process an argument or a later
variable would win over it, so the functions that all routes to a server pass are replaced too.
"""

import inspect
import os
import pkgutil
import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from types import ModuleType
from typing import Any, NoReturn

from stepbench.errors import StepbenchError
from stepbench.processes import importing

Function = Callable[..., Any]
Change = Callable[[Any], Any]

OFF = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "SWANLAB_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "COMET_AUTO_LOG_DISABLE": "1",
    "COMET_ERROR_TRACKING_ENABLE": "false",
    "CLEARML_OFFLINE_MODE": "1",
    "NEPTUNE_MODE": "debug",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}
_turned_off: set[str] = set()


def _returning(value: object) -> Change:
    return lambda plain: wraps(plain)(lambda *_, **__: value)


def _given(**forced: object) -> Change:
    """Make a function take these arguments, whatever its caller gives by name or by position."""

    def change(plain: Function) -> Function:
        signature = inspect.signature(plain)
        signature.bind_partial(**forced)  # This raises if a version lacks one of them.

        @wraps(plain)
        def call(*args: Any, **options: Any) -> Any:
            os.environ.update(OFF)
            bound = signature.bind_partial(*args, **options)
            bound.arguments.update(forced)
            return plain(*bound.args, **bound.kwargs)

        return call

    return change


def _with_folder(init: Function) -> Function:
    """Disable a run of wandb's, and make its folder, in which scripts save checkpoints."""
    disabled = _given(mode="disabled")(init)

    @wraps(init)
    def call(*args: Any, **options: Any) -> Any:
        run = disabled(*args, **options)
        if folder := getattr(run, "dir", None):
            os.makedirs(folder, exist_ok=True)
        return run

    return call


def _adopting(find_run: Function) -> Function:
    """Let a script resume an MLflow run that only its server has. A new run takes its place."""
    new_run = cache(lambda store, run_id: store.create_run("0", "", 0, [], run_id).info)

    def find(store: Any, run_id: str) -> Any:
        is_here = store._find_run_root(run_id)[1]
        return find_run(store, run_id if is_here else new_run(store, run_id).run_id)

    return find


def _no_sweep(*args: Any, **options: Any) -> NoReturn:
    raise StepbenchError("the script joins a sweep on wandb's server; give it one trial's settings")


def _changes(runs: str) -> dict[str, dict[str, Change]]:
    """Return what to replace in each tracker. MLflow keeps its `runs` in one experiment, "0"."""
    disabled = {"init": _given(mode="disabled"), "login": _returning(True)}
    store = "store.tracking.file_store.FileStore"
    extras = "continue_last_task", "auto_connect_frameworks", "auto_resource_monitoring"
    return {
        "wandb": {
            **disabled,
            "init": _with_folder,
            **dict.fromkeys(("sweep", "agent"), lambda _: _no_sweep),
        },
        "swanlab": disabled,
        "comet_ml": {
            "start": _given(online=False),
            "Experiment.__init__": _given(disabled=True),
            **dict.fromkeys(("login", "init"), _returning(None)),
        },
        "clearml": {
            "backend_api.Session._offline_mode": lambda _: True,
            "backend_interface.base.InterfaceBase._offline_mode": lambda _: True,
            "Task.set_offline": _returning(None),
            "Task.init": _given(**dict.fromkeys(extras, False)),
            "Task.output_uri": lambda uri: uri.setter(lambda task, value: None),
            "OutputModel.update_weights": _returning(""),  # Offline, these two can raise.
            "OutputModel.update_weights_package": _returning(""),
            "Task._update_repository": _returning(None),  # Offline, it still asks for updates.
            "backend_interface.metrics.Reporter._report": _returning(None),
        },
        "neptune": {"Run.__init__": _given(mode="debug", with_id=None)},
        "mlflow": {
            "set_tracking_uri": _given(uri=runs),  # It sets the variable for child processes.
            "set_registry_uri": _given(uri=runs),
            "tracking._tracking_service.utils._resolve_tracking_uri": _returning(runs),
            "tracking._model_registry.utils._resolve_registry_uri": _returning(runs),
            f"{store}.create_experiment": _returning("0"),
            f"{store}.get_experiment": _given(experiment_id="0"),
            f"{store}.get_experiment_by_name": _given(experiment_name="Default"),
            f"{store}.create_run": _given(experiment_id="0"),
            f"{store}._get_run_info": _adopting,
            f"{store}.log_metric": _returning(None),  # Writing it would slow the step.
            f"{store}.log_batch": _given(metrics=[]),
        },
    }


def _apply(changes: dict[str, Change], package: ModuleType) -> None:
    _turned_off.add(package.__name__)
    for path, change in changes.items():
        place, _, name = f"{package.__name__}.{path}".rpartition(".")
        try:
            owner = pkgutil.resolve_name(place)
            changed = change(plain := getattr(owner, name))
        except (ImportError, AttributeError, TypeError):  # This version is built otherwise.
            _turned_off.discard(package.__name__)
            continue
        setattr(owner, name, changed)
        for module in list(sys.modules.values()):  # Some have imported it by name already.
            if callable(plain) and getattr(module, "__dict__", {}).get(name) is plain:
                setattr(module, name, changed)


def turn_off(folder: str) -> None:
    """Disable the trackers that can be disabled, and make the others write under `folder`."""
    runs = f"file://{folder}/mlruns-{os.getpid()}"  # Ranks would race to create a shared one.
    os.environ.update(OFF, MLFLOW_TRACKING_URI=runs, MLFLOW_REGISTRY_URI=runs)
    os.environ["CLEARML_CACHE_DIR"] = f"{folder}/clearml"
    for name, changes in _changes(runs).items():
        importing.after(name, partial(_apply, changes))


def in_use() -> list[str]:
    """Return the trackers that were imported, and in which every replacement could be made."""
    return sorted(_turned_off)
