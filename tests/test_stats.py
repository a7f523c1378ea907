import functools

import numpy as np
import pytest
from hypothesis import given, strategies as st

from actstore.stats import GroupSums, Moments, Sum, UnitSum


def merged(statistics):
    return functools.reduce(lambda one, other: one.merge(other), statistics)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.integers(0, 99))
def test_merged_statistics_are_those_of_all_rows(sizes, seed):
    random = np.random.default_rng(seed)
    rows, keys = random.normal(3, 2, (sum(sizes), 4)), random.integers(0, 3, sum(sizes))
    blocks, block_keys = (np.split(array, np.cumsum(sizes)[:-1]) for array in (rows, keys))

    assert merged(map(Sum.of, blocks)).mean == pytest.approx(rows.mean(axis=0))
    assert merged(map(UnitSum.of, blocks)).total == pytest.approx(sum(row / np.linalg.norm(row) for row in rows))
    moments = merged(map(Moments.of, blocks))
    assert moments.gram == pytest.approx(rows.T @ rows)
    centred = rows - rows.mean(axis=1, keepdims=True)
    assert moments.with_centred_rows().gram == pytest.approx(centred.T @ centred)
    groups = merged(map(GroupSums.of, blocks, block_keys))
    assert groups.means == pytest.approx(np.array([rows[keys == key].mean(axis=0) for key in np.unique(keys)]))


def test_a_large_mean_does_not_drown_a_small_variance():
    rows = 1e8 + np.array([[1.0], [-1.0], [1.0], [-1.0]])
    assert Moments.of(rows[:1]).merge(Moments.of(rows[1:])).scatter[0, 0] == pytest.approx(4, rel=1e-6)
