"""Ridge regression on several subsets of the same rows, as scikit-learn's `StandardScaler` and `Ridge` give it."""

import functools

import numpy as np

from actstore.classifiers.linear import Linear, Rows
from actstore.stats import Flags, Floats, Integers, Moments

_BLOCK_ROWS = 4096


def fit_ridge(rows: Rows, targets: Floats, folds: Integers, subsets: Flags, penalty: float) -> list[Linear]:
    """A model for each of the (subsets, rows), which consist of whole folds. Its cost follows min(rows, width)."""
    if len(rows) < rows.shape[1]:
        return [_from_rows(rows[subset], targets[subset], penalty) for subset in subsets]
    members = [np.flatnonzero(folds == fold) for fold in np.unique(folds)]
    moments = [_moments(rows, targets, some) for some in members]
    held = ([one for one, some in zip(moments, members, strict=True) if subset[some[0]]] for subset in subsets)
    return [_from_moments(functools.reduce(Moments.merge, some), penalty) for some in held]


def _moments(rows: Rows, targets: Floats, members: Integers) -> Moments:
    """The target is the last coordinate, so these hold XᵀX and Xᵀy."""
    blocks = np.split(members, range(_BLOCK_ROWS, len(members), _BLOCK_ROWS))
    return functools.reduce(Moments.merge, (Moments.of(np.column_stack([rows[b], targets[b]])) for b in blocks))


def _from_moments(moments: Moments, penalty: float) -> Linear:
    scale = _usable(np.sqrt(np.diag(moments.scatter)[:-1] / moments.count))
    gram = moments.scatter[:-1, :-1] / np.outer(scale, scale)
    weights = _solved(gram, moments.scatter[:-1, -1] / scale, penalty)
    return Linear(moments.mean[:-1], scale, weights[:, None], moments.mean[-1:])


def _from_rows(rows: Rows, targets: Floats, penalty: float) -> Linear:
    mean = rows.mean(axis=0, dtype=np.float64)
    scale = _usable(rows.std(axis=0, dtype=np.float64))
    standard = (rows - mean) / scale
    weights = standard.T @ _solved(standard @ standard.T, targets - targets.mean(), penalty)
    return Linear(mean, scale, weights[:, None], targets.mean(keepdims=True))


def _usable(deviations: Floats) -> Floats:
    """A constant coordinate is divided by 1."""
    return np.where(deviations > 1e-12, deviations, 1)


def _solved(gram: Floats, right: Floats, penalty: float) -> Floats:
    """A penalty that rounding would hide is raised, so that a singular matrix still has a solution."""
    penalty = max(penalty, 1e-13 * float(np.trace(gram)))
    return np.asarray(np.linalg.solve(gram + penalty * np.eye(len(gram)), right))
