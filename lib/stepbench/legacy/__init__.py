"""Code that only the first release's notebooks use. It is frozen, and nothing current imports it.

`stepbench.aliases` leads their import paths here.
"""
