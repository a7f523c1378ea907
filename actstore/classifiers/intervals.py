"""95% confidence intervals for a classifier's scores, when the rows of one group are not independent."""

import numpy as np
from numpy.typing import NDArray

from actstore.stats import Floats, Integers

_Z = 1.959964


def accuracy_interval(is_right: NDArray[np.bool_], groups: Integers) -> tuple[float, float]:
    accuracy = float(is_right.mean())
    return _wilson(accuracy, (is_right - accuracy) / len(is_right), groups)


def auc_with_interval(classes: Integers, chances: Floats, groups: Integers) -> tuple[float, float, float]:
    """The mean ROC AUC of each class against the rest, and its interval by DeLong's method."""
    present, aucs, influence = np.unique(classes), [], np.zeros(len(classes))
    for code in present:
        is_member = classes == code
        members, others = chances[is_member, code], chances[~is_member, code]
        wins, losses = _share_below(members, others), 1 - _share_below(others, members)
        aucs.append(wins.mean())
        influence[is_member] += (wins - aucs[-1]) / len(members)
        influence[~is_member] += (losses - aucs[-1]) / len(others)
    auc = float(np.mean(aucs))
    return auc, *_wilson(auc, influence / len(present), groups)


def _share_below(values: Floats, others: Floats) -> Floats:
    """For each value, the share of the others that are lower. A tie counts as half."""
    ordered = np.sort(others)
    return (np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")) / (2 * len(others))


def _wilson(share: float, influence: Floats, groups: Integers) -> tuple[float, float]:
    """Wilson's interval, for as many independent rows as would give the variance that is seen between the groups.

    `influence` is what each row adds to the estimate's error. A perfect score shows no variance, so then each group
    counts as one row.
    """
    variance = float(np.square(np.bincount(groups, influence)).sum())
    count = min(share * (1 - share) / variance, len(groups)) if variance > 1e-20 else len(np.unique(groups))
    centre = share + _Z**2 / (2 * count)
    margin = _Z * np.sqrt(share * (1 - share) / count + (_Z / (2 * count)) ** 2)
    low, high = (np.array([centre - margin, centre + margin]) / (1 + _Z**2 / count)).tolist()
    return min(max(low, 0.0), share), max(min(high, 1.0), share)
