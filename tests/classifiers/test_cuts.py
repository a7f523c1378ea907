"""ROC curves, against scikit-learn."""

import numpy as np
from hypothesis import given, strategies as st
from sklearn import metrics

from actstore.classifiers.cuts import roc_curve

SCORED = st.lists(st.tuples(st.integers(-4, 4), st.booleans()), max_size=30).map(
    lambda pairs: tuple(map(np.array, zip((0.0, True), (1.0, False), *pairs, strict=True)))
)


@given(SCORED)
def test_the_roc_curve_is_scikit_learns(scored):
    scores, labels = scored
    np.testing.assert_array_equal(roc_curve(scores, labels), metrics.roc_curve(labels, scores)[:2])
