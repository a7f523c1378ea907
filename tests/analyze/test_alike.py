"""Two selections are compared only if their rows are made in the same way."""

import numpy as np
import pytest

import actstore as ax
from actstore import analyze
from tests.store.made_up import put

HOOK = "blocks.0.hook_resid_post"
ROWS = np.random.default_rng(0).normal(size=(3, 40, 3)).astype(np.float32)


@pytest.fixture
def datasets(tmp_path):
    """Three datasets, each of ten sequences of four tokens."""
    return [put(tmp_path, rows, f"d{n}", HOOK, lengths=[4] * 10, dtype="float32") for n, rows in enumerate(ROWS)]


def test_the_other_dataset_keeps_position_0_if_the_first_does(datasets):
    table = analyze.features(datasets[0].select(keep_first=True), against=datasets[1], top=0).table
    np.testing.assert_allclose(table["against_frequency"], (ROWS[1] > 0).mean(axis=0))


@pytest.mark.parametrize(
    "compare",
    [
        lambda one, other: analyze.feature_vector(one, baseline=other),
        lambda one, other: analyze.features(one, against=other),
        lambda one, other: analyze.query(one, unlike=other),
    ],
)
def test_rows_that_cannot_be_made_alike_are_refused(datasets, compare):
    one, other, base = datasets
    with pytest.raises(ax.ActstoreError, match="minus another dataset, and those of d1 are all tokens"):
        compare(one.select(minus=base), other)
    with pytest.raises(ax.ActstoreError, match="those of d1 are all tokens, with position 0"):
        compare(one, other.select(keep_first=True))
    with pytest.raises(ax.ActstoreError, match="through <lambda>"):
        compare(one, other.select(through=lambda rows: 2 * rows))


def test_a_map_notes_that_only_one_dataset_is_a_difference(datasets):
    one, other, base = datasets
    assert any("different ways" in note for note in analyze.pca([one.select(minus=base), other]).notes)
    assert not any("different ways" in note for note in analyze.pca([one, other]).notes)
