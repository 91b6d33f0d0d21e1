"""Clocks, phases, sampling and worker processes. Nothing here knows a workload."""
