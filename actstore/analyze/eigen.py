"""Singular values and principal axes, at a cost that follows the smaller side of the rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from actstore.stats import Floats, Moments

_FEW_COLUMNS = 384  # up to which finding every eigenvector is as quick as iterating for a few
_COLUMNS_AN_AXIS = 32  # iterating pays while there are this many for each axis that is wanted


def singular_values(moments: Moments, subtract_mean: bool) -> Floats:
    """As many as there are rows or columns, whichever are fewer, the largest first."""
    squares = np.linalg.eigvalsh(_smaller_gram(moments if subtract_mean else moments.uncentred()))[::-1]
    return np.asarray(np.sqrt(squares[: moments.count].clip(0)))


def principal_axes(moments: Moments, subtract_mean: bool, most: int) -> Floats:
    """The first right singular vectors as rows, up to the rank, each with its largest coordinate positive."""
    return leading(moments, subtract_mean, most)[1]


def leading(moments: Moments, subtract_mean: bool, most: int) -> tuple[Floats, Floats]:
    """The squared singular values that go with `principal_axes`, and those axes."""
    about = moments if subtract_mean else moments.uncentred()
    gram = _smaller_gram(about)
    if is_worth_iterating(len(gram), most) and gram.any():
        squares, vectors = _iterated(gram, most)
    else:
        squares, vectors = np.linalg.eigh(gram)
    rounding = len(moments.mean) * np.finfo(float).eps
    # Subtracting the mean leaves its rounding error behind, even where all rows are the same.
    floor = max(squares[-1] * rounding, moments.count * (moments.mean @ moments.mean) * rounding**2)
    kept = np.flatnonzero(squares > floor)[::-1][:most]
    axes = vectors.T[kept]
    if about.is_factored:
        axes = axes @ about.spread / np.sqrt(squares[kept, None])
    return squares[kept], _signed(axes)


def leading_of_rows(centred: NDArray[np.float32], most: int) -> tuple[Floats, Floats]:
    """The same of centred rows that are in memory. It takes some dozens of passes, and makes no Gram matrix."""
    from scipy.sparse.linalg import LinearOperator

    width = centred.shape[1]
    gram = LinearOperator((width, width), lambda vector: (centred @ vector) @ centred, dtype=np.float32)
    squares, vectors = _iterated(gram, most, tolerance=1e-6)
    kept = np.flatnonzero(squares > squares[-1] * np.finfo(np.float32).eps)[::-1]
    return squares[kept].astype(np.float64), _signed(vectors.T[kept].astype(np.float64))


def is_worth_iterating(size: int, most: int) -> bool:
    return size > max(_FEW_COLUMNS, _COLUMNS_AN_AXIS * most)


def _smaller_gram(moments: Moments) -> Floats:
    """A matrix that has the eigenvalues of the scatter, apart from zeros."""
    return moments.spread @ moments.spread.T if moments.is_factored else moments.spread


def _iterated(gram: Any, most: int, tolerance: float = 1e-12) -> tuple[NDArray[Any], NDArray[Any]]:
    """The largest eigenvalues in ascending order, and their vectors as columns, by the Lanczos method."""
    from scipy.sparse.linalg import eigsh

    start = np.random.default_rng(0).standard_normal(gram.shape[0]).astype(gram.dtype)
    squares, vectors = eigsh(gram, most, which="LA", v0=start, tol=tolerance)
    return squares, vectors


def _signed(axes: Floats) -> Floats:
    largest = np.take_along_axis(axes, np.abs(axes).argmax(axis=1, keepdims=True), axis=1)
    return np.asarray(axes * np.sign(largest))
