"""From a plan's parts to their values."""
