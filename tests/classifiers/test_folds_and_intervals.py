import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold

from actstore.classifiers.folds import assign_folds
from actstore.classifiers.intervals import accuracy_interval, auc_with_interval


@pytest.mark.parametrize("seed", range(12))
def test_the_folds_are_scikit_learns(seed, monkeypatch):
    monkeypatch.setattr("actstore.classifiers.folds._MOST_VALUES", 400)
    random = np.random.default_rng(seed)
    count, folds = [2, 3, 11][seed % 3], [2, 5, 9, 17][seed % 4]
    groups = np.unique(random.integers(120, size=400), return_inverse=True)[1] if seed % 2 else np.arange(400)
    classes = random.permutation(np.arange(400) % count)
    splits = StratifiedGroupKFold(folds, shuffle=True, random_state=seed).split(classes, classes, groups)
    assigned = assign_folds(classes, groups, folds, seed)
    assert [np.flatnonzero(assigned == fold).tolist() for fold in range(folds)] == [b.tolist() for _, b in splits]


@pytest.mark.parametrize("right", [0, 13, 40])
def test_independent_rows_get_wilsons_interval_and_copies_do_not_narrow_it(right):
    is_right, expected = np.arange(40) < right, tuple(binomtest(right, 40).proportion_ci(method="wilson"))
    assert accuracy_interval(is_right, np.arange(40)) == pytest.approx(expected, abs=1e-6)
    assert accuracy_interval(is_right.repeat(9), np.arange(40).repeat(9)) == pytest.approx(expected, abs=1e-6)


def test_the_interval_of_an_auc_is_near_a_bootstraps():
    random = np.random.default_rng(0)
    classes = random.integers(2, size=600)
    scores = (classes + random.normal(size=600)).round(1)
    auc, *interval = auc_with_interval(classes, np.stack([-scores, scores], axis=1), np.arange(600))
    drawn = [roc_auc_score(classes[some], scores[some]) for some in random.integers(600, size=(300, 600))]
    assert auc == pytest.approx(roc_auc_score(classes, scores))
    assert interval == pytest.approx(np.quantile(drawn, [0.025, 0.975]), abs=0.008)
