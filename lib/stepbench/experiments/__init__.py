"""measure, sweep, compare, profile and tune, and the one path by which they store results."""
