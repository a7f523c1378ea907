import itertools

import numpy as np
import pytest
from hypothesis import given, strategies as st
from sklearn.decomposition import PCA

from actstore import ActstoreError, analyze


@st.composite
def awkward_rows(draw):
    """Fewer rows than columns or more; some repeated; perhaps one huge."""
    random = np.random.default_rng(draw(st.integers(0, 999)))
    rows = random.normal(1, 1, (draw(st.integers(4, 40)), draw(st.integers(3, 12))))
    if draw(st.booleans()):
        rows = np.vstack([rows, rows[:2], rows[:2]])
    if draw(st.booleans()):
        rows[1] *= 3000
    return rows.astype(np.float32).astype(np.float64)


@pytest.mark.parametrize("shard_rows", [1, 2, 3])
def test_cosine_bias_of_three_rows_however_they_are_split(holding, shard_rows):
    (line,) = analyze.cosine(holding([[1, 0], [0, 1], [1, 1]], shard_rows=shard_rows)).records()
    assert (line["cosine"], line["rows"]) == (pytest.approx(0.4714, abs=1e-4), 3)


@given(awkward_rows(), st.integers(2, 20))
def test_cosine_bias_is_the_mean_over_pairs(holding, rows, shard_rows):
    pairs = [a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in itertools.combinations(rows, 2)]
    assert analyze.cosine(holding(rows, shard_rows=shard_rows)).table["cosine"][0] == pytest.approx(np.mean(pairs))


def test_half_precision_rows_are_summed_in_a_wider_type(holding):
    rows = holding([[300, 400]] * 400, "float16")
    assert analyze.cosine(rows).table["cosine"][0] == pytest.approx(1)
    assert analyze.spectrum(rows).table["singular_value"][0] == pytest.approx(500 * 20)


def test_rows_of_zeros_are_left_out_of_a_cosine_and_counted(holding):
    result = analyze.cosine(holding([[1, 0], [0, 0], [2, 0]]))
    assert (result.table["cosine"][0], result.table["rows"][0]) == (pytest.approx(1), 2)
    assert "zeros left out" in result.notes[0]
    with pytest.raises(ActstoreError, match="needs two rows"):
        analyze.cosine(holding([[1, 0], [0, 0]]))


@given(awkward_rows(), st.integers(2, 20), st.booleans())
def test_a_spectrum_is_numpys(holding, rows, shard_rows, subtract_mean):
    expected = np.linalg.svd(rows - subtract_mean * rows.mean(axis=0), compute_uv=False)
    table = analyze.spectrum(holding(rows, shard_rows=shard_rows), subtract_mean=subtract_mean).table
    assert table["index"].tolist() == list(range(min(rows.shape)))
    np.testing.assert_allclose(table["singular_value"], expected, rtol=1e-7, atol=1e-7 * expected[0])


def test_unequal_row_counts_are_pointed_out(holding):
    notes = analyze.spectrum([holding(np.eye(3)), holding(np.eye(3)[:2])]).notes
    assert "not comparable" in notes[-1]
    assert "sample=2" in notes[-1]


def test_centred_pca_of_four_points(holding):
    rows = holding([[11, 10], [9, 10], [10, 12], [10, 8]])
    table = analyze.reconstruction(rows, fit=rows, k=[1, 2], subtract_mean=True).table
    assert table["explained_variance"].tolist() == pytest.approx([0.8, 1])


@given(awkward_rows(), st.integers(2, 20))
def test_centred_reconstruction_is_scikit_learns(holding, rows, shard_rows):
    pca, selection = PCA(2, svd_solver="full").fit(rows), holding(rows, shard_rows=shard_rows)
    result = analyze.reconstruction(selection, fit=selection, k=[1, 2], subtract_mean=True)
    assert result.table["explained_variance"].tolist() == pytest.approx(np.cumsum(pca.explained_variance_ratio_))
    (components,) = result.details["components"].values()
    np.testing.assert_allclose(components, pca.components_, atol=1e-5)


@given(awkward_rows(), st.integers(2, 20))
def test_accuracy_on_another_dataset_is_by_lengths(holding, rows, shard_rows):
    others = np.random.default_rng(0).normal(size=(7, rows.shape[1])).astype(np.float32)
    axes = np.linalg.svd(rows)[2][:2]
    expected = 1 - np.linalg.norm(others - others @ axes.T @ axes, axis=1).sum() / np.linalg.norm(others, axis=1).sum()
    table = analyze.reconstruction(holding(others, shard_rows=3), fit=holding(rows, shard_rows=shard_rows), k=2).table
    assert table["accuracy"][0] == pytest.approx(expected, abs=1e-6)


def test_a_k_above_the_rank_is_refused(holding):
    rows = holding([[1, 2, 3], [2, 4, 6], [0, 1, 0]])
    with pytest.raises(ActstoreError, match=r"`k=3` is above the rank .* which is 2"):
        analyze.reconstruction(rows, fit=rows, k=3)


def test_a_fit_that_lacks_a_hook_is_refused(store):
    with pytest.raises(ActstoreError, match=r"lacks .*resid_post 1"):
        analyze.reconstruction(store["stories"], fit=store["stories"].select(layers=0))
