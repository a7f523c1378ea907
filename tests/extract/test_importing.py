import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch

import actstore as ax
from actstore.errors import UsageError
from tests.store.made_up import HOOK, files, find, put, random_rows


def test_each_row_of_a_plain_array_is_a_sequence_and_none_is_dropped_as_first(tmp_path):
    values = random_rows(3, dtype="float64")
    np.save(tmp_path / "x.npy", np.asfortranarray(values.astype(">f8")))
    (tmp_path / "m.csv").write_text("Text,label\nNA,1\n,0\n007,1\n")
    made = put(tmp_path / "acts", tmp_path / "x.npy", metadata=tmp_path / "m.csv")
    np.testing.assert_array_equal(made.to_numpy(), values.astype(np.float32))
    assert (list(made.rows.text.fillna("")), list(made.rows.label)) == (["NA", "", "007"], [1, 0, 1])
    assert len(next(iter(made.batches(10)))) == len(made.select(pool="mean")) == 3


@pytest.mark.parametrize("shard_rows", [2, 64])
def test_a_padded_array_and_a_ragged_one_give_the_same_rows(tmp_path, shard_rows):
    lengths, values = [2, 5, 1], random_rows(8)
    padded = np.full((3, 5, 6), np.nan, np.float32)
    padded[0, :2], padded[1], padded[2, :1] = values[:2], values[2:7], values[7:]
    np.save(tmp_path / "lengths.npy", lengths)
    for name, array in [("ragged", values), ("padded", padded)]:
        made = put(tmp_path / "acts", array, name, lengths=tmp_path / "lengths.npy", shard_rows=shard_rows)
        np.testing.assert_array_equal(made.to_numpy(), values)
        assert list(made.rows.position) == [0, 1, 0, 1, 2, 3, 4, 0]


@pytest.mark.parametrize(("dtype", "stored"), [(torch.bfloat16, "float32"), (torch.float16, "float16")])
def test_a_tensor_is_stored_without_loss(tmp_path, dtype, stored):
    tensor = torch.from_numpy(random_rows(6)).reshape(2, 3, 6).to(dtype).requires_grad_()
    assert torch.equal(put(tmp_path, tensor).to_torch(dtype), tensor.reshape(6, 6))
    assert ax.open_store(tmp_path).info("made").table.dtype[0] == stored


def test_another_hook_is_added_and_other_values_are_refused(tmp_path):
    put(tmp_path, random_rows(5))
    made = put(tmp_path, random_rows(5, 9), hook="blocks.3.hook_mlp_out")
    np.testing.assert_array_equal(made.select(layers=3).to_numpy(), random_rows(5, 9))
    before = files(tmp_path)
    put(tmp_path, random_rows(5))
    with pytest.raises(UsageError, match=f"other values at {HOOK}"):
        put(tmp_path, random_rows(5, seed=1))
    with pytest.raises(UsageError, match="it has 5 texts, and the input has 6"):
        put(tmp_path, random_rows(6), hook="blocks.4.hook_mlp_out")
    assert files(tmp_path) == before


def test_imported_and_extracted_datasets_share_a_store_of_one_model(store, tiny):
    ax.import_activations(store.location, random_rows(5, 32), name="made", hook=HOOK, model=tiny)
    assert list(store) == ["made", "stories"]
    with pytest.raises(UsageError, match="not of made-up"):
        put(store.location, random_rows(5), "other")
    with pytest.raises(UsageError, match="has layers 0-1"):
        ax.import_activations(store.location, random_rows(5), name="x", hook="blocks.2.hook_mlp_out", model=tiny)


def test_an_array_cannot_join_the_extracted_dataset_that_it_came_from(store, tiny):
    values = store["stories"].select(hooks=HOOK).to_numpy()
    with pytest.raises(UsageError, match="'stories' was made by extract, and import can add arrays only to"):
        ax.import_activations(store.location, values, name="stories", hook="blocks.0.hook_mlp_out", model=tiny)


def test_rows_saved_without_position_0_keep_their_first_real_token(tmp_path):
    values, how = random_rows(5), {"hook": HOOK, "model": "made-up", "lengths": [2, 3]}
    assert "first_position=1" in ax.import_activations(tmp_path, values, name="plain", **how).notes[0]
    assert not ax.import_activations(tmp_path, values, name="subset", first_position=1, **how).notes
    store = ax.open_store(tmp_path)
    assert list(store["subset"].rows.position) == [1, 2, 1, 2, 3]
    for name, means in [
        ("plain", [values[1], values[3:].mean(0)]),
        ("subset", [values[:2].mean(0), values[2:].mean(0)]),
    ]:
        np.testing.assert_allclose(store[name].select(pool="mean").to_numpy(), means, atol=1e-6)
    with pytest.raises(UsageError, match="`first_position` was 1 and is now not given"):
        ax.import_activations(tmp_path, values, name="subset", **how)


@pytest.mark.parametrize("key", ["c/1/0", "rows/00000001.parquet", "sequences/00000001.parquet", "00000001.json"])
def test_repeating_an_import_mends_what_is_damaged(tmp_path, key):
    put(tmp_path, random_rows(9), shard_rows=4)
    whole = files(tmp_path)
    (tmp_path / find(tmp_path, key)).write_bytes(b"{}")
    put(tmp_path, random_rows(9))
    assert files(tmp_path) == whole


def test_a_file_is_never_held_whole(tmp_path):
    put(tmp_path / "warm", random_rows(3))
    np.save(tmp_path / "x.npy", np.ones((256, 1024, 32), np.float32))
    tracemalloc.start()
    try:
        put(tmp_path / "acts", tmp_path / "x.npy")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / "x.npy").stat().st_size / 3


@pytest.mark.parametrize(
    ("array", "options", "message"),
    [
        ("absent.npy", {}, r"no file absent\.npy"),
        ("empty.npy", {}, r"Cannot read empty\.npy"),
        ("cut.npy", {}, r"Cannot read cut\.npy"),
        ("pickled.npy", {}, r"Cannot read pickled\.npy"),
        ([[1.0], [1.0, 2.0]], {}, "Cannot read that as an array"),
        (np.ones(4), {}, r"shape is \(4,\)"),
        (np.ones((0, 4)), {}, r"shape is \(0, 4\)"),
        (np.ones((2, 4), int), {}, "activations are floats"),
        (np.array([[0.0], [np.nan]]), {}, "Row 1 has a value"),
        (np.array([[0.0], [1.0], [7e4]]), {"dtype": "float16"}, "Row 2 has a value that float16 cannot hold"),
        (np.ones((5, 4)), {"lengths": [2, 2]}, "sum to 4"),
        (np.ones((2, 3, 4)), {"lengths": [2, 4]}, "the longest 4"),
        (np.ones((5, 4)), {"lengths": [5, 0]}, "1 or more"),
        (np.ones((5, 4)), {"metadata": pd.DataFrame({"a": range(4)})}, "4 rows, and the array has 5"),
        (np.ones((5, 4)), {"metadata": pd.DataFrame({"a": range(6)})}, "6 rows, and the array has 5"),
        (np.ones((5, 4)), {"first_position": 1}, "needs several rows per sequence"),
        (np.ones((5, 4)), {"lengths": [5], "first_position": 10**20}, "1,?000,?000"),
        (np.ones((5, 4)), {"lengths": np.array([2**64 - 1, 6], np.uint64)}, "do not fit"),
        (np.ones((5, 4)), {"shard_rows": 10**9}, "is too large. The limit is 268,435,456"),
        (np.ones((5, 4)), {"hook": "a/b"}, "cannot name a hook"),
    ],
)
def test_a_wrong_array_is_refused_and_leaves_nothing(tmp_path, monkeypatch, array, options, message):
    monkeypatch.chdir(tmp_path)
    np.save("pickled.npy", np.array([[{}]]))
    np.save("cut.npy", np.ones((9, 9)))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "cut.npy").read_bytes()[:-8])
    (tmp_path / "empty.npy").touch()
    with pytest.raises(UsageError, match=message):
        put("acts", array, **options)
    assert not (tmp_path / "acts").exists()
