import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.covariance import oas
from sklearn.decomposition import PCA

import actstore as ax
from actstore import analyze
from actstore.analyze.feature_vectors import mean_row_lengths
from tests.analyze.conftest import HOOK


@pytest.fixture(scope="module")
def sets():
    random = np.random.default_rng(0)
    mixing = random.normal(size=(12, 12))
    return [
        (random.normal(size=(count, 12)) @ mixing + mean).astype("f4") for count, mean in ((40, 1), (9, -1), (25, 0))
    ]


def test_a_whitened_vector_uses_the_shrunk_covariance_within_the_two_sets(holding, sets):
    ours, theirs = sets[0].astype(float), np.vstack(sets[1:]).astype(float)
    covariance, shrinkage = oas(np.vstack([ours - ours.mean(axis=0), theirs - theirs.mean(axis=0)]))
    difference = ours.mean(axis=0) - theirs.mean(axis=0)
    expected = np.linalg.inv(covariance) @ difference
    feature, *baselines = (holding(rows, shard_rows=16) for rows in sets)
    vector = analyze.feature_vector(feature, baseline=baselines, method="whitened")
    assert 0.01 < shrinkage < 0.5
    np.testing.assert_allclose(vector[HOOK], expected * np.linalg.norm(difference) / np.linalg.norm(expected))
    assert vector.origin.startswith(f"whitened({feature.name} - ")


@pytest.mark.parametrize("component", [0, 3])
def test_a_component_is_scikit_learns_and_points_from_the_baseline_to_the_dataset(holding, sets, component):
    expected, feature = PCA().fit(sets[0].astype(float)).components_[component], holding(sets[0], shard_rows=16)
    np.testing.assert_allclose(analyze.feature_vector(feature, method="pca", component=component)[HOOK], expected)
    for sign in (1, -1):
        baseline = holding(sets[0] - sign * expected)
        vector = analyze.feature_vector(feature, baseline=baseline, method="pca", component=component)
        np.testing.assert_allclose(vector[HOOK], sign * expected)


@pytest.mark.parametrize("method", ["mean", "whitened", "pca"])
def test_every_method_needs_only_the_cached_statistics_or_those_that_were_kept(store, stories, method):
    def made(feature, baseline):
        return analyze.feature_vector(store[feature], baseline=store[baseline], method=method)[HOOK]

    ax.extract_activations(store, stories[::2], name="a", keep="stats")
    ax.extract_activations(store, stories, name="b", keep="stats")
    analyze.spectrum([store["stories[genre = 'fantasy']"], store["stories"]])
    shards = list(Path(store.location).glob("data/stories/**/c"))
    assert shards
    for folder in shards:
        shutil.rmtree(folder)
    np.testing.assert_allclose(made("stories[genre = 'fantasy']", "stories"), made("a", "b"), atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "whitened"}, "Add `baseline`"),
        ({"component": 1}, "Add `method='pca'`"),
        ({"method": "pca", "component": 2}, "no component 2: its centred rows have rank 2"),
    ],
)
def test_mistakes_are_explained(holding, options, message):
    with pytest.raises(ax.ActstoreError, match=message):
        analyze.feature_vector(holding(np.eye(3)), **options)


def test_a_vector_knows_the_mean_length_of_its_rows_or_measures_it_in_its_store(store):
    selections = [store[f"stories[position > 0 AND {where}]"].select(hooks=HOOK) for where in ("sequence < 3", "true")]
    expected = np.linalg.norm(np.vstack([selection.to_numpy("float64") for selection in selections]), axis=1).mean()
    vector = analyze.feature_vector(selections[0], baseline=selections[1])
    older = ax.Vector(vector, store.model, tuple({**term, "lengths": {}} for term in vector.terms))
    store.vectors["older"] = older
    for one in (ax.Vector(vector, store.model, vector.terms), -2 * store.vectors["older"].select(layers=0)):
        assert mean_row_lengths(one, [HOOK]) == {HOOK: pytest.approx(expected)}
    with pytest.raises(ax.ActstoreError, match="Make the vector again"):
        mean_row_lengths(older, [HOOK])
