"""What gets timed. A workload builds a step and never reads a clock."""
