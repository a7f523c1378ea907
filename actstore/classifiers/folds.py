"""Folds for cross-validation that keep each group whole and each class evenly spread.

Up to 2,000 groups, they are the folds of scikit-learn's shuffled `StratifiedGroupKFold`. Rounding decides its ties, so
the arithmetic here is done in the same order as NumPy's `std` and `mean`. Of more groups, the largest are placed in
that way and the others are dealt out like cards, so that time and memory follow the rows.
"""

import numpy as np

from actstore.options import small_seed
from actstore.stats import Floats, Integers, distinct

_MOST_PLACED = 2000  # groups
_MOST_VALUES = 1 << 20  # in the array of candidates


def groups_per_class(classes: Integers, groups: Integers) -> Integers:
    """In how many groups each class occurs."""
    count = int(classes.max()) + 1
    return np.bincount(distinct(groups * count + classes) % count, minlength=count)


def assign_folds(classes: Integers, groups: Integers, folds: int, seed: int) -> Integers:
    """The fold of each row. Classes and groups are numbered from 0, without gaps."""
    sizes = np.bincount(groups)
    totals = np.bincount(classes).astype(float)
    shuffled = np.random.RandomState(small_seed(seed)).permutation(len(sizes))
    placed, dealt = shuffled, shuffled[:0]
    if len(sizes) > _MOST_PLACED:
        placed, dealt = np.split(shuffled[np.argsort(-sizes[shuffled], kind="stable")], [_MOST_PLACED])
    places = np.full(len(sizes), len(placed))
    places[placed] = np.arange(len(placed))
    cells = np.bincount(places[groups] * len(totals) + classes, minlength=(len(placed) + 1) * len(totals))
    fold_of = np.empty(len(sizes), np.int64)
    fold_of[placed], held = _placed(cells.reshape(-1, len(totals))[:-1].astype(float), totals, folds)
    class_of = np.empty(len(sizes), np.int64)
    class_of[groups] = classes  # that of any one of its rows
    fold_of[dealt] = _dealt(class_of[dealt], held)
    return fold_of[groups]


def _placed(counts: Floats, totals: Floats, folds: int) -> tuple[Integers, Floats]:
    """The fold of each of the (groups, classes) counts, and the (folds, classes) counts. The most uneven go first."""
    held = np.zeros((folds, len(totals)))
    fold_sizes = [0.0] * folds
    group_sizes = counts.sum(axis=1).tolist()
    fold_of = np.empty(len(counts), np.int64)
    step = max(_MOST_VALUES // held.size, 1)
    candidates = np.split(np.eye(folds, dtype=bool)[:, :, None], range(step, folds, step))
    for group in np.argsort(-counts.std(axis=1), kind="stable").tolist():
        shares = held / totals
        raised = (held + counts[group]) / totals
        costs = [cost for some in candidates for cost in _unevenness(np.where(some, raised, shares))]
        fold = fold_of[group] = _best(costs, fold_sizes)
        held[fold] += counts[group]
        fold_sizes[fold] += group_sizes[group]
    return fold_of, held


def _dealt(classes: Integers, held: Floats) -> Integers:
    """The groups of each class go round the folds, from the one that holds least of it."""
    fold_of = np.empty(len(classes), np.int64)
    sizes = held.sum(axis=1)
    order = np.argsort(classes, kind="stable")
    for code, members in enumerate(np.split(order, np.cumsum(np.bincount(classes))[:-1])):
        fold_of[members] = np.resize(np.lexsort([sizes, held[:, code]]), len(members))
        sizes += np.bincount(fold_of[members], minlength=len(sizes))
    return fold_of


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
