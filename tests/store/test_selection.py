import pickle
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings, strategies as st

import actstore as ax
from actstore.errors import UsageError
from tests import oracles
from tests.store.made_up import HOOK, put, random_rows

FILTERS = {
    None: lambda sequence, position: True,
    "label = 'b'": lambda sequence, position: sequence % 3 == 1,
    "position % 3 != 1": lambda sequence, position: position % 3 != 1,
    "sequence >= 2 and position < 5": lambda sequence, position: sequence >= 2 and position < 5,
    "label != 'a' or position = 0": lambda sequence, position: sequence % 3 != 0 or position == 0,
}


def by_loops(values, lengths, where, pool, keep_first, center_rows):
    """The sequence and the position of each row of a selection, and its values."""
    labels, rows = [], []
    for sequence, own in enumerate(np.split(values.astype(np.float64), np.cumsum(lengths)[:-1])):
        kept = [p for p in range(len(own)) if FILTERS[where](sequence, p) and (p or keep_first or not pool)]
        if pool == "mean" and kept:
            labels.append((sequence, None))
            rows.append(own[kept].mean(axis=0))
        for position in {None: kept, "last": kept[-1:], "mean": []}[pool]:
            labels.append((sequence, position))
            rows.append(own[position])
    return labels, np.array([row - row.mean() * center_rows for row in rows])


views = st.fixed_dictionaries(
    {
        "where": st.sampled_from(list(FILTERS)),
        "pool": st.sampled_from([None, "last", "mean"]),
        "keep_first": st.booleans(),
        "center_rows": st.booleans(),
    }
)


@settings(max_examples=40)
@given(
    lengths=st.lists(st.integers(1, 70), min_size=1, max_size=8),
    shard_rows=st.sampled_from([9, 16, 24, 32, 64, 96, 1024]),
    dtype=st.sampled_from(["float16", "float32"]),
    asked=st.lists(st.tuples(views, st.none() | st.integers(1, 30)), min_size=3, max_size=3),
)
def test_a_selection_equals_the_same_steps_in_numpy(tmp_path_factory, lengths, shard_rows, dtype, asked):
    values = random_rows(sum(lengths), 5, dtype)
    metadata = pd.DataFrame({"label": ["abc"[n % 3] for n in range(len(lengths))]})
    made = put(tmp_path_factory.mktemp("s"), values, lengths=lengths, metadata=metadata, shard_rows=shard_rows)
    for view, sample in asked:
        labels, expected = by_loops(values, lengths, **view)
        selection = made.select(**view, sample=sample)
        assert len(selection) == len(selection.rows) == min(len(labels), sample or len(labels))
        if not labels:
            with pytest.raises(UsageError, match="No row"):
                selection.to_numpy()
            continue
        chosen = [labels.index(pair) for pair in zip(selection.rows.sequence, selection.rows.position, strict=True)]
        assert chosen == sorted(set(chosen))
        assert list(selection.rows.label) == ["abc"[labels[index][0] % 3] for index in chosen]
        np.testing.assert_allclose(selection.to_numpy("float64"), expected[chosen], atol=1e-12)
        np.testing.assert_array_equal(selection.to_dask().compute(scheduler="sync"), selection.to_numpy())


def test_a_sample_is_fixed_by_its_seed_and_not_by_the_shard_size(tmp_path):
    small, large = (put(tmp_path, random_rows(300), name=f"by{n}", shard_rows=n) for n in (32, 256))
    for where in (None, "sequence % 2 = 0"):
        first = small.select(where=where, sample=40, seed=1).to_numpy()
        np.testing.assert_array_equal(first, large.select(where=where, sample=40, seed=1).to_numpy())
        assert not np.array_equal(first, small.select(where=where, sample=40, seed=2).to_numpy())


def test_a_mean_of_large_float16_rows_is_taken_in_a_wider_type(tmp_path):
    made = put(tmp_path, np.full((1, 5, 2), 60_000, np.float16))
    assert made.select(pool="mean").to_numpy().tolist() == [[60_000, 60_000]]


def test_sequences_longer_than_a_block_are_pooled_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("actstore.store.read.stream.BLOCK_VALUES", 24)
    values, lengths = random_rows(30), [2, 2, 20, 3, 3]
    view = {"where": None, "pool": "mean", "keep_first": True, "center_rows": False}
    found = put(tmp_path, values, lengths=lengths).select(**view).to_numpy("float64")
    np.testing.assert_allclose(found, by_loops(values, lengths, **view)[1])


def test_rows_line_up_with_the_values(store, tiny, stories):
    selection = store["stories[split = 'test']"].select(layers=[1], where="token = 'e'")
    texts = stories.text[stories.split == "test"]
    places = [(n, p + 1) for n, text in texts.items() for p, letter in enumerate(text) if letter == "e"]
    rows = selection.rows
    assert list(zip(rows.sequence, rows.position, strict=True)) == places
    assert list(rows.text) == [stories.text[n] for n, _ in places]
    assert list(rows.genre) == [stories.genre[n] for n, _ in places]
    assert set(rows.token_id) == set(oracles.tokens(tiny, "e", bos=False))
    expected = oracles.rows(tiny, stories.text, "blocks.1.hook_resid_post")
    assert oracles.row_error(selection.to_numpy(), np.array([expected[n][p] for n, p in places])) < 1e-4


def test_every_way_out_gives_the_same_values(store, tmp_path):
    selection = store["stories[genre = 'sports']"].select(hooks=HOOK)
    values = selection.to_numpy()
    assert values.dtype == np.float32
    assert torch.equal(selection.to_torch(), torch.from_numpy(values))
    assert torch.equal(selection.to_torch(torch.bfloat16), torch.from_numpy(values).bfloat16())
    means = selection.select(pool="mean")
    np.testing.assert_array_equal(means.to_torch("float64").numpy(), means.to_numpy("float64"))
    labelled = selection.to_xarray()
    np.testing.assert_array_equal(labelled.values, values)
    assert (labelled.dims, labelled.attrs["layer"]) == (("row", "feature"), 0)
    assert list(labelled.token.values) == list(selection.rows.token)
    selection.save(tmp_path / "x.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "x.npy"), values)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(selection)).to_numpy(), values)
    assert "sports" in selection._repr_html_()


def test_imported_rows_without_texts_have_a_table_too(tmp_path):
    made = put(tmp_path, random_rows(10), lengths=[4, 6], metadata=pd.DataFrame({"feature": [1, 2]}), shard_rows=2)
    assert made.rows[["text", "token", "token_id"]].isna().all(axis=None)
    assert made.to_xarray().input_feature.values.tolist() == [1] * 4 + [2] * 6


def test_a_blocks_input_is_read_from_the_output_before_it(store):
    by_input = store["stories"].select(hooks="resid_pre", layers=[1])
    assert by_input.hooks == ("blocks.1.hook_resid_pre",)
    np.testing.assert_array_equal(by_input.to_numpy(), store["stories"].select(hooks=HOOK).to_numpy())


def test_a_containers_limit_counts_as_the_memory_there_is(tmp_path, monkeypatch):
    made = put(tmp_path / "acts", random_rows(10))
    monkeypatch.setattr("actstore.store.read.frames._CONTAINER_LIMIT", limit := tmp_path / "memory.max")
    limit.write_text("max\n")
    assert len(made.to_numpy()) == 10
    limit.write_text("1000000\n")
    with pytest.raises(UsageError, match=r" 0\.0 GB of memory is free"):
        made.to_numpy()


def test_a_read_that_would_not_fit_in_memory_is_refused(tmp_path, monkeypatch):
    made = put(tmp_path, random_rows(100))
    for module in ("reading", "read.frames"):
        monkeypatch.setattr(f"actstore.store.{module}.free_memory", lambda: 100 * 6 * 4 - 1)
    for read in (made.to_numpy, made.to_torch):
        with pytest.raises(UsageError, match=r"100 rows.*batches.*to_dask"):
            read()
    with pytest.raises(UsageError, match="would not fit in memory"):
        len(made.rows)
    assert made.to_torch("float16").shape == made.to_dask().compute().shape == (100, 6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": [9]}, r"'stories' has no layer 9: it has .*resid_post 0-1.*layers=9"),
        ({"hooks": "mlp_out"}, r"no hook 'mlp_out'.*extract again with `hooks='mlp_out'`"),
        ({"where": "gnre = 'x'"}, r"no column 'gnre'.*Did you mean 'genre'"),
        ({"where": "genre = 'x'", "layers": 1}, r"No row.*loosen the filter"),
        ({"pool": "median"}, "`pool`"),
        ({"sample": 0}, "`sample`"),
        ({}, "This reads one hook, and 3 are selected"),
    ],
)
def test_a_wrong_selection_says_what_to_do(store, options, message):
    with pytest.raises(UsageError, match=message):
        store["stories"].select(**options).to_numpy()


@pytest.mark.parametrize("dtype", ["int32", "bfloat16", "nonsense"])
def test_values_are_read_as_floats_only(tmp_path, dtype):
    with pytest.raises(ax.ActstoreError, match="Use float16"):
        put(tmp_path, random_rows(3)).to_numpy(dtype)


@pytest.mark.parametrize("pool", [None, "last", "mean"])
def test_a_selection_after_a_sample_only_narrows_and_its_origin_gives_it_again(store, pool):
    sample = store["stories"].select(layers=1, pool=pool, sample=12, seed=3)
    filtered = sample.select(where="genre = 'fantasy'")
    expected = (sample.rows["genre"] == "fantasy").to_numpy()
    np.testing.assert_array_equal(filtered.to_numpy(), sample.to_numpy()[expected])
    fewer = filtered.select(sample=2)
    assert len(fewer) == 2 < expected.sum()
    assert (fewer.to_numpy()[:, None] == filtered.to_numpy()).all(axis=2).any(axis=1).all()
    np.testing.assert_array_equal(store.rows_of(fewer.origin).select(layers=1).to_numpy(), fewer.to_numpy())


def test_a_piece_is_freed_without_the_garbage_collector(store):
    piece = next(store["stories"].pieces(["token"]))
    piece.columns.table(["token"])
    watched = weakref.ref(piece)
    del piece
    assert watched() is None
