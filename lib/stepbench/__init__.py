"""Where does a PyTorch training step spend its time?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stepbench.errors import InputError, MeasurementError, StepbenchError, Unsupported
from stepbench.timing.phases import phase

if TYPE_CHECKING:
    from stepbench.checking.comparing_results import compare
    from stepbench.experiments.measuring import measure
    from stepbench.experiments.sweeping import sweep
    from stepbench.prediction.predicting import predict
    from stepbench.profiling.running import Profile, profile
    from stepbench.results.auditing import audit
    from stepbench.results.comparison import Comparison
    from stepbench.results.comparisons import Comparisons
    from stepbench.results.loading import load
    from stepbench.results.measurement import Measurement
    from stepbench.scripts import script
    from stepbench.timing.replicas import replicate
    from stepbench.tuning.outcome import Tuning
    from stepbench.tuning.search import tune
    from stepbench.workloads.user_model import workload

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
    "predict",
    "profile",
    "replicate",
    "script",
    "sweep",
    "tune",
    "workload",
]

# Imported on first use, so that marking phases or asking for --help loads neither torch nor pandas.
_HOMES = {
    "Comparison": "results.comparison",
    "Comparisons": "results.comparisons",
    "audit": "results.auditing",
    "compare": "checking.comparing_results",
    "Measurement": "results.measurement",
    "load": "results.loading",
    "measure": "experiments.measuring",
    "predict": "prediction.predicting",
    "Profile": "profiling.running",
    "profile": "profiling.running",
    "replicate": "timing.replicas",
    "script": "scripts",
    "sweep": "experiments.sweeping",
    "Tuning": "tuning.outcome",
    "tune": "tuning.search",
    "workload": "workloads.user_model",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'stepbench' has no attribute {name!r}")
    return getattr(import_module(f"stepbench.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
