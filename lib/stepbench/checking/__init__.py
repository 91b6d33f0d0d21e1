"""Checking that the two sides of a comparison compute the same thing; see docs/check.md."""
