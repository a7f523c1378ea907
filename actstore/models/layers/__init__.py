"""Layers that stand in for a model's own, and compute the same values faster."""
