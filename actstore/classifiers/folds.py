"""Folds for cross-validation that keep each group whole and each class evenly spread.

They are the folds of scikit-learn's shuffled `StratifiedGroupKFold`, which took most of a large probe's time because
it tries one fold at a time. Rounding decides its ties, so the arithmetic here is done in the same order as NumPy's
`std` and `mean`.
"""

import numpy as np

from actstore.options import small_seed
from actstore.stats import Floats, Integers

_MOST_VALUES = 1 << 20  # in the array of candidates


def assign_folds(classes: Integers, groups: Integers, folds: int, seed: int) -> Integers:
    """The fold of each row. Classes and groups are numbered from 0, without gaps."""
    shape = int(groups.max()) + 1, int(classes.max()) + 1
    counts = np.bincount(groups * shape[1] + classes, minlength=shape[0] * shape[1]).reshape(shape).astype(float)
    shuffled = np.random.RandomState(small_seed(seed)).permutation(len(counts))
    most_uneven_first = shuffled[np.argsort(-counts[shuffled].std(axis=1), kind="stable")]

    totals, group_sizes = counts.sum(axis=0), counts.sum(axis=1).tolist()
    held, fold_sizes, fold_of = np.zeros((folds, shape[1])), [0.0] * folds, np.empty(len(counts), np.int64)
    step = max(_MOST_VALUES // held.size, 1)
    candidates = np.split(np.eye(folds, dtype=bool)[:, :, None], range(step, folds, step))
    for group in most_uneven_first.tolist():
        shares, raised = held / totals, (held + counts[group]) / totals
        costs = [cost for some in candidates for cost in _unevenness(np.where(some, raised, shares))]
        fold = fold_of[group] = _best(costs, fold_sizes)
        held[fold] += counts[group]
        fold_sizes[fold] += group_sizes[group]
    return fold_of[groups]


def _unevenness(shares: Floats) -> list[float]:
    """For each candidate of (candidates, folds, classes): the mean over classes of their deviation across folds."""
    _, folds, classes = shares.shape
    shares -= np.add.reduce(shares, 1, keepdims=True) / folds
    shares *= shares
    costs: list[float] = (np.add.reduce(np.sqrt(np.add.reduce(shares, 1) / folds), 1) / classes).tolist()
    return costs


def _best(costs: list[float], sizes: list[float]) -> int:
    """The fold with the lowest cost. Between nearly equal costs, the smaller fold wins."""
    best = 0
    for fold in range(1, len(costs)):
        is_close = abs(costs[fold] - costs[best]) <= 1e-8 + 1e-5 * costs[best]
        if costs[fold] < costs[best] or (is_close and sizes[fold] < sizes[best]):
            best = fold
    return best
