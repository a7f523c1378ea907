"""Choosing the score from which a text is called positive, and judging that choice on texts that did not make it."""

import math

import numpy as np

from actstore.classifiers.folds import assign_folds, groups_per_class
from actstore.stats import Flags, Floats, Integers, distinct

_FOLDS = 5


def best_threshold(scores: Floats, labels: Flags) -> float:
    """The one with the highest balanced accuracy, halfway between the scores on its two sides."""
    levels, (negatives, positives) = _counts_up_to(scores, labels)
    gains = (negatives * positives[-1] - positives * negatives[-1])[:-1]
    below = int(np.argmax(gains)) if len(gains) else 0
    return float(levels[below : below + 2].mean())


def roc_curve(scores: Floats, labels: Flags) -> Floats:
    """The false and the true positive rates as (2, points), without the points between equal steps."""
    _, counts = _counts_up_to(-scores, labels)
    is_corner = np.ones(counts.shape[1], bool)
    is_corner[1:-1] = np.diff(counts, 2).any(axis=0)
    return np.pad(counts[:, is_corner], ((0, 0), (1, 0))) / counts[:, -1:]


def _counts_up_to(scores: Floats, labels: Flags) -> tuple[Floats, Integers]:
    """Each distinct score, ascending, and how many negatives and positives score at most that, as (2, scores)."""
    order = np.argsort(scores) if (np.diff(scores) < 0).any() else slice(None)
    ascending = scores[order]
    lasts = np.flatnonzero(np.append(ascending[1:] != ascending[:-1], True))
    positives = np.cumsum(labels[order])[lasts]
    return ascending[lasts], np.stack([lasts + 1 - positives, positives])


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
    order = np.argsort(scores)
    thresholds = np.empty(folds.max() + 1)
    for fold in distinct(folds):
        others = order[folds[order] != fold]
        thresholds[fold] = chosen_threshold(scores[others], labels[others], fpr)
    return scores >= thresholds[folds]
