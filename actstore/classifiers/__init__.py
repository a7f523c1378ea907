"""Predicting labels from activations: scores along a vector, thresholds and probes."""
