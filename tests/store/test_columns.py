"""The columns of rows: built-in ones, long ones, and those that are read only when they are used."""

import json
import shutil
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import actstore as ax
from actstore.analyze.queries import query
from actstore.errors import UsageError
from tests.formats.test_releases import KEPT
from tests.store.made_up import counting_reads, put, random_rows

COUNTING_POOL = pa.proxy_memory_pool(pa.default_memory_pool())  # it must outlive its buffers


@pytest.mark.parametrize("release", ["this", "1.0.0"])
def test_tokens_know_their_distance_from_the_end_and_their_characters(store, tmp_path, release):
    store = store if release == "this" else ax.open_store(shutil.copytree(KEPT / "acts", tmp_path / "old"))
    rows = store["stories"].rows
    assert list(rows.from_end) == list(rows.groupby("sequence").cumcount(ascending=False))
    assert list(rows.char_start.isna()) == list(rows.position == 0)
    plain = rows[(rows.position > 0) & (rows.token != "\ufffd")]
    assert [row.text[row.char_start : row.char_end] for row in plain.itertuples()] == list(plain.token)
    last = store["stories[from_end = 0 AND char_end = len(text)]"].select(layers=1)
    np.testing.assert_array_equal(last.to_numpy(), store["stories"].select(layers=1, pool="last").to_numpy())


@pytest.mark.parametrize(("where", "step"), [("loss > 1", "--loss"), ("role = 'user'", "Only conversations")])
def test_a_built_in_column_that_was_not_stored_says_how_to_get_it(store, where, step):
    with pytest.raises(UsageError, match=step):
        store["stories"].select(where=where)


def test_a_users_column_wins_over_a_later_built_in_one(tmp_path, tiny):
    table = pd.DataFrame({"text": ["ab", "c"], "From_End": [7, 8], "char_start": ["x", "y"], "role": ["r", "s"]})
    ax.extract_activations(tmp_path, table, name="own", model=tiny)
    rows = ax.open_store(tmp_path)["own[from_end = 8]"].rows
    assert rows[["char_start", "char_end", "role"]].to_numpy().tolist() == [["y", None, "s"], ["y", 1, "s"]]


def test_a_long_column_is_not_copied_for_each_token(tmp_path):
    notes = pd.DataFrame({"notes": [letter * 100_000 for letter in "abcd"]})
    made = put(tmp_path, np.ones((4, 1024, 2), np.float32), metadata=notes)
    query(made, top=1)
    default = pa.default_memory_pool()
    pa.set_memory_pool(COUNTING_POOL)
    tracemalloc.start()
    try:
        table = query(made.select(where="notes LIKE 'b%' OR position < 5")).table
        peak = COUNTING_POOL.max_memory() + tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        pa.set_memory_pool(default)
    assert (len(table), table.notes[5]) == (1024 + 15, "b" * 100_000)
    assert peak < 20e6  # a copy for each row is 100 MB


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    labels = pd.DataFrame({"label": pd.array([*range(199), None], "Int64")})
    return put(tmp_path_factory.mktemp("long"), random_rows(1000).reshape(200, 5, 6), metadata=labels, shard_rows=32)


def test_a_long_query_reads_only_what_it_prints_and_gives_the_same_table(long, monkeypatch):
    whole = query(long)
    monkeypatch.setattr("actstore.analyze.listings.FEW_ROWS", 10)
    with counting_reads() as reads:
        lazy = query(long)
        assert (len(lazy), lazy.records(20)) == (1000, whole.records(20))
    assert len(reads) < 4
    assert json.loads(lazy.to_json()) == json.loads(whole.to_json())
    pd.testing.assert_frame_equal(lazy.table, whole.table)


def test_a_long_xarray_reads_a_coordinate_only_when_it_is_used(long, monkeypatch):
    whole = long.to_xarray()
    monkeypatch.setattr("actstore.store.read.labelled._FEW_ROWS", 10)
    with counting_reads() as reads:
        lazy = long.to_xarray()
        assert lazy.isel(row=[3, 500]).label.to_numpy().tolist() == [0, 100]
    assert len(reads) < 6
    assert lazy.compute(scheduler="sync").identical(whole.compute(scheduler="sync"))


def test_a_token_that_is_part_of_a_character_is_shown_by_its_bytes_in_a_whole_context(tmp_path, tiny):
    ax.extract_activations(tmp_path, ["x"], name="a", model=tiny)
    ax.extract_activations(tmp_path, ["a猫b"], name="b")
    result = query(ax.open_store(tmp_path)["a+b[position = 3]"], top=1)
    assert (result.table.token[0], result._shown(1)[0]["token"]) == ("\ufffd", "猫".encode()[1:2])
    assert result.table.context[0].endswith("a[[猫]]b")
