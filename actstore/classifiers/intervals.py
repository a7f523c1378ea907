"""95% confidence intervals for a classifier's scores, when the rows of one group are not independent."""

import numpy as np

from actstore.stats import Z_95, Flags, Floats, Integers, distinct, wilson


def accuracy_interval(is_right: Flags, groups: Integers) -> tuple[float, float]:
    accuracy = float(is_right.mean())
    return _wilson(accuracy, (is_right - accuracy) / len(is_right), groups)


def balanced_accuracy_with_interval(classes: Integers, is_right: Flags, groups: Integers) -> tuple[float, float, float]:
    """The mean of the accuracies within the classes that are present."""
    counts = np.bincount(classes)
    accuracies = np.bincount(classes, is_right) / np.maximum(counts, 1)
    present = np.count_nonzero(counts)
    balanced = float(accuracies.sum() / present)
    return balanced, *_wilson(balanced, (is_right - accuracies[classes]) / (counts[classes] * present), groups)


def auc_with_interval(classes: Integers, chances: Floats, groups: Integers) -> tuple[float, float, float]:
    """The mean ROC AUC of each class against the rest, and its interval by DeLong's method."""
    present = np.flatnonzero(np.bincount(classes))
    if chances.shape[1] == 2:  # the first class's AUC is the second's
        present = present[1:]
    aucs = []
    influence = np.zeros(len(classes))
    for code in present:
        order = np.argsort(chances[:, code])
        is_member = classes[order] == code
        members = order[is_member]
        others = order[~is_member]
        wins = _share_below(chances[members, code], chances[others, code])
        losses = 1 - _share_below(chances[others, code], chances[members, code])
        aucs.append(wins.mean())
        influence[members] += (wins - aucs[-1]) / len(members)
        influence[others] += (losses - aucs[-1]) / len(others)
    auc = float(np.mean(aucs))
    return auc, *_wilson(auc, influence / len(present), groups)


def r2_with_interval(targets: Floats, predicted: Floats, groups: Integers) -> tuple[float, float, float]:
    """The share of the variance that is explained. The interval is that of the logarithm of the share that is left."""
    errors = np.square(targets - predicted)
    squares = np.square(targets - targets.mean())
    left = float(errors.sum() / squares.sum())
    influence = errors / max(errors.sum(), 1e-300) - squares / squares.sum()
    factor = float(np.exp(Z_95 * np.sqrt(_variance(influence, groups))))
    return 1 - left, 1 - left * factor, 1 - left / factor


def _share_below(values: Floats, ascending: Floats) -> Floats:
    """For each value, the share of the others that are lower. A tie counts as half."""
    below = np.searchsorted(ascending, values, "left") + np.searchsorted(ascending, values, "right")
    return below / (2 * len(ascending))


def _variance(influence: Floats, groups: Integers) -> float:
    return float(np.square(np.bincount(groups, influence)).sum())


def _wilson(share: float, influence: Floats, groups: Integers) -> tuple[float, float]:
    """Wilson's interval, for as many independent rows as would give the variance that is seen between the groups.

    `influence` is what each row adds to the estimate's error. A perfect score shows no variance, so then each group
    counts as one row.
    """
    variance = _variance(influence, groups)
    count = min(share * (1 - share) / variance, len(groups)) if variance > 1e-20 else len(distinct(groups))
    return wilson(share, count)
