"""A vector, where it came from, and its files."""
