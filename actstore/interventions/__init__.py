"""Changing a running model with a vector, and measuring the effect."""
