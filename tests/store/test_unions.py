import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings, strategies as st

import actstore as ax
from actstore import analyze
from actstore.analyze.queries import query
from actstore.errors import UsageError
from tests.store.made_up import HOOK, counting_reads, put, random_rows

LENGTHS = {"a": [5, 1, 40, 7], "b": [2, 30, 9], "c": [4, 4]}
LABELS = {"a": [1, 2, 1, 2], "b": [2.5, 1.0, 1.0], "c": None}
VALUES = {name: random_rows(sum(lengths), 4, "float16", seed) for seed, (name, lengths) in enumerate(LENGTHS.items())}


@pytest.fixture(scope="module")
def acts(tmp_path_factory):
    """Three datasets that differ in their shards, types and columns, and `all`, which holds the rows of the three."""
    folder = tmp_path_factory.mktemp("unions")
    for name, shard_rows, dtype in (("a", 16, "float16"), ("b", 24, "float32"), ("c", 64, "float16")):
        metadata = LABELS[name] and pd.DataFrame({"label": LABELS[name]})
        put(folder, VALUES[name], name, lengths=LENGTHS[name], metadata=metadata, shard_rows=shard_rows, dtype=dtype)
    labels = [*LABELS["a"], *LABELS["b"], None, None]
    metadata = pd.DataFrame({"label": labels, "origin": [name for name in LENGTHS for _ in LENGTHS[name]]})
    put(
        folder,
        np.concatenate([*VALUES.values()]),
        "all",
        lengths=np.concatenate([*LENGTHS.values()]),
        metadata=metadata,
    )
    return ax.open_store(folder)


@settings(max_examples=15)
@given(
    where=st.sampled_from(
        [None, "label = 1", "label IS NULL OR position > 3", "{} != 'a'", "{} = 'b' AND from_end < 2"]
    ),
    view=st.fixed_dictionaries(
        {
            "pool": st.sampled_from([None, "last", "mean"]),
            "keep_first": st.booleans(),
            "center_rows": st.booleans(),
            "sample": st.none() | st.integers(2, 40),
        }
    ),
)
def test_a_union_equals_one_dataset_of_the_same_rows(acts, where, view):
    union = acts["a+b + c"].select(where=where and where.format("dataset"), **view)
    whole = acts["all"].select(where=where and where.format("origin"), **view)
    np.testing.assert_array_equal(union.to_numpy(), whole.to_numpy())
    np.testing.assert_array_equal(union.to_dask().compute(scheduler="sync"), whole.to_numpy())
    pd.testing.assert_frame_equal(union.rows[["position", "label"]], whole.rows[["position", "label"]])
    assert list(union.rows.dataset) == list(whole.rows.origin)
    np.testing.assert_allclose(analyze.feature_vector(union)[HOOK], analyze.feature_vector(whole)[HOOK], atol=1e-12)
    assert torch.equal(torch.cat(list(union.batches(7))), torch.cat(list(whole.batches(7))))
    shuffled = list(union.batches(7, shuffle=True, buffer_rows=20, columns="position"))
    order = np.argsort(np.concatenate([rows.index for _, rows in shuffled]))
    assert torch.equal(torch.cat([values for values, _ in shuffled])[order], torch.cat(list(whole.batches(7))))


def test_rows_keep_their_own_numbers_and_are_ranked_together(acts):
    vector = ax.Vector({HOOK: np.ones(4)}, acts.model)
    ours, theirs = (query(acts[name], along=vector, top=60).table for name in ("a+b+c", "all"))
    offsets = ours.dataset.map({"a": 0, "b": 4, "c": 7})
    assert list(zip(ours.sequence + offsets, ours.score, strict=True)) == list(
        zip(theirs.sequence, theirs.score, strict=True)
    )


def test_only_the_new_dataset_is_read_when_a_corpus_grows(tmp_path):
    for name in "ab":
        put(tmp_path, VALUES[name], name, lengths=LENGTHS[name])
    analyze.spectrum(ax.open_store(tmp_path)["a"])
    with counting_reads() as reads:
        grown = analyze.spectrum(ax.open_store(tmp_path)["a+b"]).table
    assert {key.split("/")[1] for key, _ in reads if ".zarr" in key} == {"b"}
    firsts = np.cumsum([0, *LENGTHS["a"], *LENGTHS["b"]])[:-1]
    rows = np.delete(np.concatenate([VALUES["a"], VALUES["b"]]), firsts, axis=0).astype(np.float64)
    np.testing.assert_allclose(grown["singular_value"], np.linalg.svd(rows, compute_uv=False))


def test_statistics_merge_with_rows(store, stories):
    ax.extract_activations(store.location, stories[:9], name="summed", keep="stats")
    ax.extract_activations(store.location, stories[:9], name="kept", dtype="float32")
    mixed, rows = (analyze.cosine(store[f"{name}+stories"]).table for name in ("summed", "kept"))
    np.testing.assert_allclose(mixed["cosine"], rows["cosine"], atol=1e-6)
    with pytest.raises(UsageError, match="'summed' was extracted with `keep='stats'`"):
        store["stories+summed"].select(layers=1).to_numpy()


def test_a_result_for_a_column_that_one_dataset_lacked_is_not_served_once_it_has_it(tmp_path):
    put(tmp_path, random_rows(4), "a", metadata=pd.DataFrame({"label": [None, 1, 1, 1]}))
    put(tmp_path, random_rows(4, seed=1), "b")
    assert analyze.cosine(ax.open_store(tmp_path)["a+b[label IS NULL]"]).table["rows"][0] == 5
    ax.annotate(tmp_path, "b", pd.DataFrame({"sequence": [0], "label": [1]}), on="sequence")
    assert analyze.cosine(ax.open_store(tmp_path)["a+b[label IS NULL]"]).table["rows"][0] == 4


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a+wide", "4 wide in the first and 5 in the second"),
        ("a+pooled", "the first are tokens.*one row for each sequence"),
        ("a+elsewhere", "share no hook"),
        ("a+a", "twice"),
        ("a+upper", "'label' and 'LABEL'"),
        ("a+nowhere", "no dataset 'nowhere'"),
        ("a[label = 1]+wide", "Put one filter at the end"),
    ],
)
def test_datasets_that_cannot_be_joined_are_refused_with_the_reason(tmp_path, name, message):
    shapes = {"a": (1, 2, 4), "wide": (1, 2, 5), "pooled": (1, 4), "elsewhere": (1, 2, 4), "upper": (1, 2, 4)}
    for each in shapes.keys() & set(name.replace("[", "+").split("+")):
        metadata = pd.DataFrame({"LABEL" if each == "upper" else "label": [1]})
        put(tmp_path, np.ones(shapes[each]), each, "hook_embed" if each == "elsewhere" else HOOK, metadata=metadata)
    with pytest.raises(UsageError, match=message):
        ax.open_store(tmp_path)[name]


def test_a_name_that_is_built_in_for_one_dataset_and_the_users_in_another_is_refused(tmp_path):
    put(tmp_path, VALUES["a"][:2], "plain", lengths=[2])
    put(tmp_path, VALUES["a"][:2], "own", lengths=[2], metadata={"from_end": [9]})
    with pytest.raises(ax.ActstoreError, match="'from_end' is a built-in column in 'plain', and your own in 'own'"):
        ax.open_store(tmp_path)["own+plain"]
