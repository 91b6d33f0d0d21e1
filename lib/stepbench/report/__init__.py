"""Notebook runs, figures, tables and HTML."""
