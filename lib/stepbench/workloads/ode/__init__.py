"""Solving an ODE with a network: NNODE on a grid, and `solve`, which aims at an error."""

from stepbench.workloads.ode.nnode import NNODE
from stepbench.workloads.ode.solving import Solution, solve

__all__ = ["NNODE", "Solution", "solve"]
