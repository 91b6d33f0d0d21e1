"""Timing one step in one process: the clock, phases, sampling, counts, memory and sensors."""
