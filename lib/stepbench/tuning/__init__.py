"""`tune`: the fastest settings under which a model still computes the same thing."""

from stepbench.tuning.outcome import Tuning
from stepbench.tuning.search import tune

__all__ = ["Tuning", "tune"]
