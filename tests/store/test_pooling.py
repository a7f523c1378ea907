import numpy as np
import pandas as pd
import pytest

import actstore as ax
from actstore import analyze
from actstore.errors import UsageError
from actstore.store.read import stream

HOOK = "blocks.1.hook_resid_post"
TEXTS = ["short one", "a text that is far too long for the context of the tiny model, " * 3, "x", "the last, " * 9]


@pytest.fixture(scope="module", params=[16, 4096])
def pooled_store(request, tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("pooled")
    spans = [[{"start": n, "end": n + 2, "label": "ab"[n % 2]} for n in range(0, len(t) - 1, 3)] for t in TEXTS]
    table = pd.DataFrame({"text": TEXTS, "kind": spans})
    for keep in ("all", "mean", "last"):
        options = {"keep": keep, "shard_rows": request.param if keep == "all" else 2, "dtype": "float32"}
        ax.extract_activations(folder, table, name=keep, model=tiny, hooks=HOOK, token_labels="kind", **options)
    return ax.open_store(folder)


def by_hand(dataset, keys, pool, where="position > 0"):
    rows = dataset.rows.assign(order=range(len(dataset))).query(where).dropna(subset=keys)
    values = pd.DataFrame(dataset.to_numpy("float64")[rows["order"]], rows.index)
    groups = [rows[key] for key in keys]
    order = rows["order"].groupby(groups).agg("last" if pool == "last" else "first")
    return values.groupby(groups).agg(pool).loc[order.sort_values().index]


@pytest.mark.parametrize("pool", ["mean", "max", "last"])
@pytest.mark.parametrize("block_values", [48, 1 << 20])
def test_a_row_for_each_value_of_a_token_column(pooled_store, pool, block_values, monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_VALUES", block_values)
    expected = by_hand(pooled_store["all"], ["sequence", "kind"], pool)
    selection = pooled_store["all"].select(pool=pool, per="kind")
    np.testing.assert_allclose(selection.to_numpy(), expected, rtol=1e-5, atol=1e-7)
    assert list(selection.rows[["sequence", "kind"]].itertuples(index=False, name=None)) == list(expected.index)


@pytest.mark.parametrize("pool", ["mean", "max", "last"])
@pytest.mark.parametrize("where", ["position > 0", "position > 0 and sequence != 1"])
def test_a_row_for_each_document_even_across_parts(pooled_store, pool, where):
    expected = by_hand(pooled_store["all"], ["document"], pool, where)
    selection = pooled_store["all"].select(where=where, pool=pool, per="document")
    assert list(selection.rows["document"]) == [0, 1, 2, 3]
    np.testing.assert_allclose(selection.to_numpy(), expected, rtol=1e-5, atol=1e-7)
    np.testing.assert_allclose(selection.to_dask(), expected, rtol=1e-5, atol=1e-7)
    np.testing.assert_allclose(next(iter(selection.batches(4))), expected, rtol=1e-5, atol=1e-7)
    best = analyze.query(selection, neuron=3, top=4).table
    assert list(best["document"]) == list(np.argsort(-expected[3].to_numpy()))


@pytest.mark.parametrize("keep", ["mean", "last"])
def test_stored_rows_of_a_split_text_are_joined_as_its_tokens_would_be(pooled_store, keep):
    expected = by_hand(pooled_store["all"], ["document"], keep)
    selection = pooled_store[keep].select(per="document")
    np.testing.assert_allclose(selection.to_numpy(), expected, rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(next(iter(selection.batches(4))), expected, rtol=1e-4, atol=1e-6)


def test_the_score_of_a_maximum_is_the_largest_of_the_tokens_scores(pooled_store):
    dataset = pooled_store["all"]
    vector = analyze.feature_vector(dataset.select(where="document = 0"), baseline=dataset)
    tokens = analyze.query(dataset, along=vector).table
    scores = analyze.query(dataset.select(pool="max"), along=vector).table["score"]
    np.testing.assert_allclose(scores, tokens.groupby("sequence")["score"].max())
    lowest = analyze.query(dataset.select(pool="max"), along=vector, top=2, lowest=True).table["score"]
    np.testing.assert_allclose(lowest, np.sort(scores)[:2])


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("all", {"per": "kind"}, "Add `pool`"),
        ("all", {"pool": "mean", "per": "turn"}, "Only conversations have"),
        ("all", {"pool": "mean", "per": "sort"}, "Choose document, kind"),
        ("mean", {"pool": "max"}, "cannot give `pool='max'"),
        ("last", {"per": "kind"}, "cannot give `per='kind'"),
    ],
)
def test_what_cannot_be_pooled_is_refused(pooled_store, name, options, message):
    with pytest.raises(UsageError, match=message):
        pooled_store[name].select(**options)
