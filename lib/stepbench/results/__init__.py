"""Stored records, and the table that is read from them."""
