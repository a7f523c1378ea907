"""Choosing the score from which a text is called positive, and judging that choice on texts that did not make it."""

import math

import numpy as np

from actstore.classifiers.folds import assign_folds, groups_per_class
from actstore.stats import Flags, Floats, Integers

_FOLDS = 5


def best_threshold(scores: Floats, labels: Flags) -> float:
    """The one with the highest balanced accuracy, halfway between the scores on its two sides."""
    distinct, groups = np.unique(scores, return_inverse=True)
    shares = np.where(labels, -1 / labels.sum(), 1 / (~labels).sum())
    below = int(np.argmax(np.cumsum(np.bincount(groups, shares))[:-1])) if len(distinct) > 1 else 0
    return float(distinct[below : below + 2].mean())


def threshold_at(scores: Floats, labels: Flags, fpr: float) -> float:
    """The lowest one that at most this share of the negatives reach, with a margin against rounding."""
    negatives = np.sort(scores[~labels])
    passing = min(math.floor(fpr * len(negatives) + 1e-9), len(negatives) - 1)
    highest_failing = negatives[-1 - passing]
    gap = scores[scores > highest_failing].min(initial=math.inf) - highest_failing
    margin = min(1e-6 * (np.abs(scores).max() or 1), gap / 2)
    return float(max(highest_failing + margin, np.nextafter(highest_failing, math.inf)))


def chosen_threshold(scores: Floats, labels: Flags, fpr: float | None) -> float:
    return best_threshold(scores, labels) if fpr is None else threshold_at(scores, labels, fpr)


def threshold_folds(labels: Flags, groups: Integers) -> Integers | None:
    """The fold of each text. None unless both classes are left when any one fold is taken out."""
    codes = labels.astype(np.int64)
    spread = groups_per_class(codes, groups)
    if len(spread) < 2 or spread.min() < 2:
        return None
    folds = assign_folds(codes, groups, min(_FOLDS, int(spread.min())), seed=0)
    return folds if groups_per_class(codes, folds).min() > 1 else None


def held_out_decisions(scores: Floats, labels: Flags, folds: Integers, fpr: float | None) -> Flags:
    """Each text's decision by the threshold that the other folds give."""
    decisions = np.empty(len(scores), bool)
    for fold in np.unique(folds):
        own = folds == fold
        decisions[own] = scores[own] >= chosen_threshold(scores[~own], labels[~own], fpr)
    return decisions
