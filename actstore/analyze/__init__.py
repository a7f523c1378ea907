"""Analyses of stored activations. Each takes selections, and scans them once on Dask.

A scan runs on threads; on Ray if `workers` or `address` is given; or on a `dask.distributed` client if one is open.
"""

from actstore.analyze.attention_maps import attention
from actstore.analyze.cka import similarity
from actstore.analyze.components import pca
from actstore.analyze.context_clusters import contexts
from actstore.analyze.cosine_bias import cosine
from actstore.analyze.decomposition import Decomposition, decompose
from actstore.analyze.feature_vectors import feature_vector
from actstore.analyze.head_scores import heads
from actstore.analyze.nearest import nearest_tokens
from actstore.analyze.position_geometry import geometry
from actstore.analyze.queries import query
from actstore.analyze.reconstructions import reconstruction
from actstore.analyze.row_norms import norms
from actstore.analyze.spectra import spectrum
from actstore.analyze.tsne_maps import tsne

__all__ = [
    "Decomposition",
    "attention",
    "contexts",
    "cosine",
    "decompose",
    "feature_vector",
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
