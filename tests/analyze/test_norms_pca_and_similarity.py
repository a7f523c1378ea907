import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.decomposition import PCA

import actstore as ax
from actstore import analyze
from actstore.errors import UsageError
from actstore.store.store import store_of
from tests import oracles

HOOKS = ["blocks.0.hook_resid_post", "blocks.1.hook_resid_post"]


@pytest.mark.parametrize(("count", "tolerance"), [(1, 1e-12), (1000, 1e-12), (60_000, 1e-4)])
def test_norms_are_numpys(holding, count, tolerance):
    random = np.random.default_rng(0)
    rows = (random.normal(size=(count, 4)) * random.lognormal(size=(count, 1))).astype("float32")
    lengths = np.linalg.norm(rows.astype(float), axis=1)
    selection = holding(rows, shard_rows=7000)
    for _ in ("scanned", "cached"):
        (line,) = analyze.norms(selection).records()
        assert [line["median"], line["p99"]] == pytest.approx(np.quantile(lengths, [0.5, 0.99]), rel=10 * tolerance)
        assert (line["mean"], line["largest"]) == pytest.approx((lengths.mean(), lengths.max()), rel=1e-12)
        assert line["sequence"] == lengths.argmax()
        assert line["massive"] == pytest.approx(np.sum(lengths > 5 * np.median(lengths)), rel=10 * tolerance)


def test_norms_name_the_token_with_the_longest_row(store, stories, tiny):
    lengths = [np.linalg.norm(rows[1:], axis=1) for rows in oracles.rows(tiny, stories["text"], HOOKS[1])]
    sequence = int(np.argmax([some.max() for some in lengths]))
    index = lengths[sequence].argmax()
    (line,) = analyze.norms(store["stories"].select(layers=1)).records()
    assert (line["sequence"], line["position"], line["token"]) == (
        sequence,
        index + 1,
        stories["text"][sequence][index],
    )
    assert line["tokens"].startswith(repr(line["token"]))


def test_norms_of_a_union_name_the_dataset(holding):
    rows = np.ones((300, 2))
    first = holding(rows)
    rows[7] = 100
    second = holding(rows)
    union = store_of(first)[f"{first.name}+{second.name}"]
    assert analyze.norms(union).table[["member", "sequence"]].to_numpy().tolist() == [[second.name, 7]]


@pytest.mark.parametrize(
    ("count", "width", "most"), [(40, 900, 5000), (600, 500, 5000), (600, 500, 9), (5000, 500, 9), (450, 700, 9)]
)
@pytest.mark.parametrize("held", [0, 1 << 25], ids=["by a Gram matrix", "in memory"])
def test_pca_of_wide_rows_is_the_exact_one(holding, monkeypatch, count, width, most, held):
    monkeypatch.setattr("actstore.analyze.components._HELD_VALUES", held)
    random = np.random.default_rng(0)
    rows = (random.normal(size=(count, width)) / np.arange(1, width + 1) + 3).astype("float32")
    result = analyze.pca(holding(rows, shard_rows=128), max_points=most)
    theirs = PCA(2, svd_solver="full").fit(rows.astype(float))
    np.testing.assert_allclose(result.details["components"][HOOKS[0]], theirs.components_, atol=1e-5)
    np.testing.assert_allclose(
        result.table[["explained_x", "explained_y"]].iloc[0], theirs.explained_variance_ratio_, 1e-5
    )


@pytest.mark.parametrize("analysis", [analyze.pca, analyze.spectrum, analyze.similarity])
def test_few_wide_rows_take_no_square_matrix_and_no_more_cache_than_their_own_size(holding, analysis):
    selection = holding(np.random.default_rng(0).normal(size=(20, 6000)), "float16")
    analysis(holding(np.eye(5)))  # so that imports are not counted
    tracemalloc.start()
    analysis(selection)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6000**2
    cached = Path(store_of(selection).location).glob(f"cache/{selection.name}/*/*")
    assert sum(path.stat().st_size for path in cached) < 20 * 6000 * 2


def test_similarity_refuses_tokens_that_follow_different_ones(tmp_path, tiny):
    ax.extract_activations(tmp_path, ["a cat sat", "a dog ran"], name="a", model=tiny, layers=0)
    ax.extract_activations(tmp_path, ["#a cat sat", "#a dog ran"], name="opened", layers=0, no_bos=True)
    ax.extract_activations(tmp_path, ["a cat sat", "a fog ran"], name="changed", layers=0)
    store = ax.open_store(tmp_path)
    with pytest.raises(UsageError, match=r"at position 0, where the other has '#'. Extract both with the same `bos"):
        analyze.similarity(store["a"], other=store["opened"])
    with pytest.raises(UsageError, match="one has 'd' at position 3, where the other has 'f'"):
        analyze.similarity(store["a[position > 5]"], other=store["changed[position > 5]"])


@pytest.mark.parametrize("most", [5000, 20])
def test_pca_is_scikit_learns_on_all_rows_even_if_it_maps_a_sample(holding, most):
    rows = (np.random.default_rng(0).normal(size=(90, 6)) * [5, 3, 1, 1, 1, 1] + 40).astype("float32")
    first, second = holding(rows[:50], shard_rows=16), holding(rows[50:])
    table, theirs = analyze.pca([first, second], max_points=most).table, PCA(2).fit(rows.astype(float))
    mapped = rows[table["sequence"] + 50 * (table["dataset"] == second.name)]
    assert len(table) == min(most, 90)
    np.testing.assert_allclose(table[["x", "y"]], theirs.transform(mapped.astype(float)), atol=1e-8)
    np.testing.assert_allclose(table[["explained_x", "explained_y"]].iloc[0], theirs.explained_variance_ratio_)


def test_pca_of_rows_on_a_line_or_a_point(holding):
    table = analyze.pca(holding([[0, 1], [2, 1], [4, 1]])).table
    assert table[["x", "y"]].to_numpy().tolist() == [[-2, 0], [0, 0], [2, 0]]
    assert "one point" in analyze.pca(holding(np.full((6, 3), 0.1))).notes[0]


def cka(x, y):
    """From the rows' kernel matrices, which the product never forms."""
    centring = np.eye(len(x)) - 1 / len(x)
    k, m = centring @ x @ x.T @ centring, centring @ y @ y.T @ centring
    return np.sum(k * m) / np.sqrt(np.sum(k * k) * np.sum(m * m))


@pytest.mark.parametrize("task_bytes", [1 << 29, 20_000], ids=["split by rows", "split by pairs"])
@pytest.mark.parametrize("pool", [None, "mean"])
def test_similarity_is_the_cka_of_the_same_tokens(
    store, stories, tiny, other_tiny, tmp_path, monkeypatch, pool, task_bytes
):
    monkeypatch.setattr("actstore.analyze.cka._CHUNK_ROWS", 50)
    monkeypatch.setattr("actstore.analyze.cka._TASK_BYTES", task_bytes)
    ax.extract_activations(tmp_path / "b", stories, name="same", model=other_tiny, dtype="float32", shard_rows=100)
    ours, theirs = (s.select(hooks=HOOKS, pool=pool) for s in (store["stories"], ax.open_store(tmp_path / "b")["same"]))

    def rows(model, hook):
        texts = [text[1:] for text in oracles.rows(model, stories["text"], hook)]
        return np.stack([text.mean(axis=0) for text in texts]) if pool else np.concatenate(texts)

    values = {(model, hook): rows(model, hook) for model in (tiny, other_tiny) for hook in HOOKS}
    for other, model in ((None, tiny), (theirs, other_tiny)):
        table = analyze.similarity(ours, other=other).table
        assert table[["hook", "other_hook"]].to_numpy().tolist() == [[x, y] for x in HOOKS for y in HOOKS]
        expected = [cka(values[tiny, x], values[model, y]) for x in HOOKS for y in HOOKS]
        np.testing.assert_allclose(table["cka"], expected, rtol=1e-4)


def test_similarity_of_many_rows_keeps_its_digits_beside_a_large_mean(holding, monkeypatch):
    monkeypatch.setattr("actstore.analyze.cka.MANY_PRODUCTS", 0)
    random = np.random.default_rng(0)
    x = (random.standard_normal((1500, 8)) + 1000).astype(np.float32)
    y = (x + random.standard_normal(x.shape) / 3).astype(np.float32)
    (line,) = analyze.similarity(holding(x), other=holding(y)).records()
    x, y = x.astype(float), y.astype(float)
    assert line["cka"] == pytest.approx(cka(x, y), rel=1e-6)
    distances = np.linalg.norm(x - y, axis=1) / np.linalg.norm(x, axis=1)
    assert line["distance"] == pytest.approx(np.median(distances), rel=1e-6)


def test_similarity_refuses_rows_that_are_not_the_same(store, stories):
    ax.extract_activations(store, stories[::-1], name="reversed")
    with pytest.raises(ax.ActstoreError, match=r"same tokens .* one has '0' at position 1, where the other has '2'"):
        analyze.similarity(store["stories"], other=store["reversed"])
    with pytest.raises(ax.ActstoreError, match=r"same texts .* they have 24 and 8 rows"):
        analyze.similarity(store["stories"], other=store["stories[split = 'test']"].select(pool="mean"))


def test_the_similarity_of_rows_that_never_change_is_undefined(holding):
    result = analyze.similarity(holding(np.full((9, 3), 0.1)))
    assert pd.isna(result.table["cka"][0])
    assert "not defined" in result.notes[0]
