"""What runs the benchmarks. It knows of a row only what its `Entry` says."""
