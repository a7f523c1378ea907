"""Thresholds and ROC curves, against scikit-learn."""

import numpy as np
from hypothesis import given, strategies as st
from sklearn import metrics

from actstore.classifiers.cuts import best_threshold, roc_curve

SCORED = st.lists(st.tuples(st.integers(-4, 4), st.booleans()), max_size=30).map(
    lambda pairs: tuple(map(np.array, zip((0.0, True), (1.0, False), *pairs, strict=True)))
)


@given(SCORED)
def test_the_roc_curve_is_scikit_learns(scored):
    scores, labels = scored
    np.testing.assert_array_equal(roc_curve(scores, labels), metrics.roc_curve(labels, scores)[:2])


@given(SCORED)
def test_no_cut_between_scores_beats_the_best_threshold(scored):
    scores, labels = scored

    def accuracy(threshold):
        return ((scores >= threshold)[labels].mean() + (scores < threshold)[~labels].mean()) / 2

    assert accuracy(best_threshold(scores, labels)) >= max(map(accuracy, np.unique(scores)[1:])) - 1e-12
