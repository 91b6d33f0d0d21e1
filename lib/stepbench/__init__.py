"""Where does a PyTorch training step spend its time?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stepbench.errors import InputError, MeasurementError, StepbenchError, Unsupported
from stepbench.timing.phases import phase

if TYPE_CHECKING:
    from stepbench.comparing import compare
    from stepbench.profiles import Profile, profile
    from stepbench.results.auditing import audit
    from stepbench.results.comparison import Comparison, Comparisons
    from stepbench.results.loading import load
    from stepbench.sweeping import sweep
    from stepbench.timing.measurement import Measurement, measure
    from stepbench.timing.replicas import replicate
    from stepbench.tuning import Tuning, tune
    from stepbench.workloads.own import workload

__version__ = "0.1.0"
__all__ = [
    "Comparison",
    "Comparisons",
    "InputError",
    "Measurement",
    "MeasurementError",
    "Profile",
    "StepbenchError",
    "Tuning",
    "Unsupported",
    "audit",
    "compare",
    "load",
    "measure",
    "phase",
    "profile",
    "replicate",
    "sweep",
    "tune",
    "workload",
]

# Imported on first use, so that marking phases or asking for --help loads neither torch nor pandas.
_HOMES = {
    "Comparison": "results.comparison",
    "Comparisons": "results.comparison",
    "audit": "results.auditing",
    "compare": "comparing",
    "Measurement": "timing.measurement",
    "load": "results.loading",
    "measure": "timing.measurement",
    "Profile": "profiles",
    "profile": "profiles",
    "replicate": "timing.replicas",
    "sweep": "sweeping",
    "Tuning": "tuning",
    "tune": "tuning",
    "workload": "workloads.own",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'stepbench' has no attribute {name!r}")
    return getattr(import_module(f"stepbench.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
