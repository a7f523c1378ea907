"""Changing a stored dataset's columns."""
