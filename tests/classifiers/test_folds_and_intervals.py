import tracemalloc

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.metrics import balanced_accuracy_score, r2_score, roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold

from actstore.classifiers.folds import assign_folds
from actstore.classifiers.intervals import (
    accuracy_interval,
    auc_with_interval,
    balanced_accuracy_with_interval,
    r2_with_interval,
)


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


@pytest.mark.parametrize("count", [2, 1000])
def test_many_groups_are_dealt_evenly_in_little_memory(count):
    random = np.random.default_rng(0)
    groups = np.append(np.arange(60_000), random.integers(500, size=3000))
    classes = random.integers(count, size=60_000)[groups]
    tracemalloc.start()
    folds = assign_folds(classes, groups, 5, seed=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6  # a table of groups by classes would take 480 MB
    assert np.array_equal(folds, folds[groups])
    held = np.bincount(classes * 5 + folds).reshape(count, 5)
    assert np.median(np.ptp(held, axis=1)) <= 3
    assert np.ptp(held.sum(axis=0)) < 63


def test_the_intervals_of_balanced_accuracy_and_of_r2_are_near_a_bootstraps():
    random = np.random.default_rng(0)
    classes, groups = (random.random(600) < 0.2).astype(int), np.arange(600)
    predicted = np.where(random.random(600) < 0.7, classes, 0)
    targets = random.normal(size=600)
    guesses = 0.7 * targets + 0.5 * random.normal(size=600)
    draws = random.integers(600, size=(200, 600))
    for ours, theirs, truth, given in (
        (
            balanced_accuracy_with_interval(classes, predicted == classes, groups),
            balanced_accuracy_score,
            classes,
            predicted,
        ),
        (r2_with_interval(targets, guesses, groups), r2_score, targets, guesses),
    ):
        assert ours[0] == pytest.approx(theirs(truth, given))
        drawn = [theirs(truth[some], given[some]) for some in draws]
        assert ours[1:] == pytest.approx(np.quantile(drawn, [0.025, 0.975]), abs=0.015)
