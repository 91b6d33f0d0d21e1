"""`tune`: the fastest settings under which a model still computes the same thing."""

from stepbench.experiments.tuning.outcome import Tuning
from stepbench.experiments.tuning.search import tune

__all__ = ["Tuning", "tune"]
