import numpy as np
import pytest
from safetensors.numpy import load_file

import actstore as ax
from actstore import analyze
from tests import oracles

HOOK = "blocks.0.hook_resid_post"


@pytest.fixture
def fantasy(store):
    return analyze.feature_vector(store["stories[genre = 'fantasy']"], baseline=store["stories"])


def test_every_token_of_every_baseline_weighs_the_same(store, stories, tiny):
    rows = [text[1:] for text in oracles.rows(tiny, stories["text"], HOOK)]
    baselines = [store["stories[sequence = 2]"], store["stories[sequence > 5]"]]
    vector = analyze.feature_vector(store["stories[sequence < 2]"], baseline=baselines)
    expected = np.vstack(rows[:2]).mean(axis=0) - np.vstack([rows[2], *rows[6:]]).mean(axis=0)
    np.testing.assert_allclose(vector[HOOK], expected, atol=1e-5)
    assert [term["rows"] for term in vector.terms] == [sum(map(len, r)) for r in (rows[:2], rows[2:3], rows[6:])]


def test_pooling_weighs_texts_the_same(store, stories, tiny):
    expected = np.mean([text[1:].mean(axis=0) for text in oracles.rows(tiny, stories["text"], HOOK)], axis=0)
    np.testing.assert_allclose(analyze.feature_vector(store["stories"].select(pool="mean"))[HOOK], expected, atol=1e-5)


def test_a_zero_vector_is_an_error(store):
    with pytest.raises(ax.ActstoreError, match="is zero"):
        analyze.feature_vector(
            store["stories"], baseline=[store["stories[sequence < 3]"], store["stories[sequence > 2]"]]
        )


def test_arithmetic_keeps_the_origin(store, fantasy):
    plain, everything = (analyze.feature_vector(store[name]) for name in ("stories[genre = 'fantasy']", "stories"))
    doubled = np.float64(4) * (plain - everything) / 2
    np.testing.assert_allclose(doubled[HOOK], 2 * fantasy[HOOK], atol=1e-12)
    assert doubled.origin == "2 × stories[genre = 'fantasy'] - 2 × stories"


def test_replacing_a_vector_takes_a_flag(store, fantasy):
    store.vectors["v"] = fantasy
    store.vectors["v"] = fantasy
    with pytest.raises(ax.ActstoreError, match="overwrite=True"):
        store.vectors["v"] = 2 * fantasy
    assert np.array_equal(store.vectors["v"][HOOK], fantasy[HOOK])
    store.vectors.save("v", 2 * fantasy, overwrite=True)
    assert np.array_equal(store.vectors["v"][HOOK], 2 * fantasy[HOOK])


def test_exports_hold_the_values(fantasy, tmp_path):
    for suffix in ("parquet", "safetensors", "npy"):
        fantasy.save(tmp_path / f"v.{suffix}")
    loaded = ax.Vector.load(tmp_path / "v.parquet")
    assert loaded.model.is_same(fantasy.model)
    assert np.array_equal(loaded[HOOK], fantasy[HOOK])
    assert np.array_equal(load_file(tmp_path / "v.safetensors")[HOOK], fantasy[HOOK].astype("f4"))
    assert np.array_equal(np.load(tmp_path / "v.npy")[1], fantasy[HOOK].astype("f4"))
    with pytest.raises(ax.ActstoreError, match="does not say which model and hooks"):
        ax.Vector.load(tmp_path / "v.npy")


def test_a_vector_of_another_model_is_refused(fantasy, other_tiny, stories, tmp_path):
    ax.extract_activations(tmp_path / "other", stories, name="stories", model=other_tiny)
    other = ax.open_store(tmp_path / "other")
    for use in (
        lambda: other.vectors.save("v", fantasy),
        lambda: fantasy + analyze.feature_vector(other["stories"]),
        lambda: analyze.query(other["stories"], along=fantasy),
        lambda: ax.classify(fantasy, other["stories"]),
        lambda: ax.steer(fantasy, "a", layers=0, model=other_tiny),
    ):
        with pytest.raises(ax.ActstoreError, match="The vector was made with"):
            use()


@pytest.mark.parametrize(("lowest", "cosine"), [(False, False), (True, False), (False, True)])
def test_nearest_tokens_rank_centred_embeddings(fantasy, tiny, lowest, cosine):
    model, tokenizer = oracles.load(tiny)
    embeddings = model.get_input_embeddings().weight.detach().double().numpy()
    embeddings = embeddings - embeddings.mean(axis=1, keepdims=True)
    scores = embeddings @ fantasy[HOOK]
    scores /= np.linalg.norm(embeddings, axis=1) * np.linalg.norm(fantasy[HOOK]) if cosine else 1
    best = np.argsort(scores if lowest else -scores)[:4]
    table = analyze.nearest_tokens(fantasy, hooks=HOOK, top=4, lowest=lowest, cosine=cosine).table
    assert table["token"].tolist() == [tokenizer.decode(token) for token in best]
    assert table["score"].tolist() == pytest.approx(scores[best], rel=1e-4)


@pytest.mark.parametrize("lowest", [False, True])
def test_the_top_rows_along_a_vector_show_their_context(store, stories, fantasy, tmp_path, lowest):
    selection = store["stories[position > 0]"].select(hooks="blocks.1.hook_resid_post")
    values = selection.to_numpy()
    scores = values @ fantasy["blocks.1.hook_resid_post"]
    best = np.argsort(scores if lowest else -scores)[:5]
    result = analyze.query(selection, along=fantasy, top=5, lowest=lowest)
    assert result.table["score"].tolist() == pytest.approx(scores[best])
    for line, row in zip(result.records(), selection.rows.iloc[best].itertuples(), strict=True):
        assert (line["sequence"], line["position"], line["genre"]) == (row.sequence, row.position, row.genre)
        text = stories["text"][row.sequence]
        assert line["context"].endswith(f"[[{text[row.position - 1]}]]{text[row.position : row.position + 4]}")
    result.save(tmp_path / "top.npy")
    assert np.array_equal(np.load(tmp_path / "top.npy"), values[best])


@pytest.mark.parametrize("view", [{"pool": "last"}, {"keep_first": True}, {"center_rows": True}])
def test_a_baseline_is_read_like_its_dataset(store, view):
    stories = store["stories"].select(hooks=HOOK)
    rows = stories.to_numpy("float64")
    table = stories.rows
    if "center_rows" in view:
        rows -= rows.mean(axis=1, keepdims=True)
    taken = table["from_end"] == 0 if "pool" in view else table["position"] >= (0 if "keep_first" in view else 1)
    expected = rows[taken & (table["genre"] == "fantasy")].mean(axis=0) - rows[taken].mean(axis=0)
    vector = analyze.feature_vector(stories.select(where="genre = 'fantasy'", **view), baseline=stories)
    np.testing.assert_allclose(vector[HOOK], expected, atol=1e-6)

    with pytest.raises(ax.ActstoreError, match="Select both in the same way"):
        analyze.feature_vector(stories, baseline=stories.select(**view))


@pytest.mark.parametrize("keep", ["mean", "stats"])
def test_last_tokens_are_not_set_against_a_baseline_that_has_lost_them(store, stories, tiny, keep):
    ax.extract_activations(store.location, stories, name="kept", model=tiny, keep=keep)
    with pytest.raises(ax.ActstoreError, match="are last tokens, and those of kept are all tokens"):
        analyze.feature_vector(store["stories"].select(pool="last"), baseline=store["kept"])


def test_the_origin_shows_filters_and_pooling(store):
    named = store["stories"].select(where="position < 9", pool="last", name="early")
    assert analyze.feature_vector(named).origin == "early[position < 9] (last)"


def test_a_vector_is_a_mapping_whose_arrays_are_the_callers(store):
    vector = analyze.feature_vector(store["stories"])
    assert list(dict(vector)) == vector.hooks
    assert "blocks.1.hook_resid_pre" in vector
    assert 1 not in vector
    hook = vector.hooks[0]
    before = vector[hook].tolist()
    vector[hook][:] = 0
    assert vector[hook].tolist() == before
    np.testing.assert_array_equal(sum([vector, vector])[hook], 2 * vector[hook])


def test_a_direction_of_ones_own_is_checked(store):
    hook = "blocks.1.hook_resid_post"
    assert ax.Vector({hook: np.ones((1, 32), "float32")}, store.model)[hook].shape == (32,)
    for shape in (31, (2, 16)):
        with pytest.raises(ax.ActstoreError, match=r"Give one of \(32,\)"):
            ax.Vector({hook: np.ones(shape)}, store.model)
    with pytest.raises(ax.ActstoreError, match=r"Pass store\.model"):
        ax.Vector({hook: np.ones(32)}, "gpt2")
