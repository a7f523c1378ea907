"""Analyses of stored activations. Each takes selections, and scans them once on Dask.

A scan runs on threads; on Ray if `workers` or `address` is given; or on a `dask.distributed` client if one is open.
"""

import lazy_loader

__getattr__, __dir__, _ = lazy_loader.attach_stub(__name__, __file__)  # __init__.pyi lists the names

__all__ = [
    "Decomposition",
    "attention",
    "contexts",
    "cosine",
    "decompose",
    "feature_vector",
    "features",
    "geometry",
    "heads",
    "nearest_tokens",
    "norms",
    "pca",
    "query",
    "reconstruction",
    "similarity",
    "spectrum",
    "tsne",
]
