"""Job files: reading them, running them here, and submitting them to a cluster."""
