"""The index changes how much is read, and never an answer."""

import datetime
import shutil
from pathlib import Path
from unittest import mock

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, reject, settings, strategies as st

import actstore as ax
from actstore.errors import StorageError
from actstore.store.format.index import bounds
from actstore.store.read.pruning import outcomes
from tests.store.made_up import before_each_write, counting_reads, files, flipped, put

COUNT = 60
LENGTHS = np.random.default_rng(0).integers(1, 30, COUNT) * (np.arange(COUNT) % 17 == 5) * 2 + np.arange(COUNT) % 5 + 1
NUMBERS = np.arange(COUNT)
COLUMNS = pa.table(
    {
        "id": pa.array(NUMBERS * 10 - 100, mask=NUMBERS % 11 == 3),
        "score": pa.array(np.where(NUMBERS == 40, np.inf, NUMBERS / 10 - 1), mask=(NUMBERS > 20) & (NUMBERS < 30)),
        "name": ["x" * 70 * (n > 45) + "aBé😀"[n // 15] + str(n) for n in range(COUNT)],
        "flag": pa.array(NUMBERS > 30, mask=NUMBERS == 50),
        "day": [datetime.date(2024, 1, 1) + datetime.timedelta(int(n)) for n in NUMBERS],
    }
)
CONSTANTS = {
    "id": ["-100", "0", "205", "200", "200.5", "'200'", "1e2", "NULL"],
    "score": ["0.1", "0.3", "2", "-1", "'inf'", "'nan'", "1e0"],
    "name": ["'B16'", "'a'", "'é'", "'a3'", f"'{'x' * 70}😀50'", f"'{'x' * 64}'", "'B20' COLLATE NOCASE"],
    "flag": ["true", "false", "1"],
    "day": ["DATE '2024-01-20'", "'2024-02-01'", "TIMESTAMP '2024-01-20 12:00'"],
    "document": ["0", "17", "59", "60"],
    "position": ["0", "2"],
    "dataset": ["'made'", "'other'"],
}


def comparisons(column):
    constant = st.sampled_from(CONSTANTS[column])
    forms = ["{c} = {a}", "{c} != {a}", "{c} < {a}", "{a} <= {c}", "{c} >= {a}", "{c} IS NULL", "{c} IS NOT NULL"]
    forms += ["{c} BETWEEN ({a}) AND ({b})", "{c} IN ({a}, {b})", "{c} NOT IN ({a}, {b})"]
    return st.builds(lambda form, a, b: form.format(c=column, a=a, b=b), st.sampled_from(forms), constant, constant)


conditions = st.recursive(
    st.sampled_from(list(CONSTANTS)).flatmap(comparisons),
    lambda inner: (
        inner.map("NOT ({})".format) | st.builds("({}) {} ({})".format, inner, st.sampled_from(["AND", "OR"]), inner)
    ),
    max_leaves=3,
)


def make(folder, name="made", metadata=COLUMNS):
    values = np.arange(LENGTHS.sum(), dtype=np.float32)[:, None] * np.float32([1, 2])
    return put(folder, values, name=name, lengths=LENGTHS, metadata=metadata, shard_rows=32)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    make(folder := tmp_path_factory.mktemp("index") / "acts")
    return folder


@pytest.fixture
def copy(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "acts"))


def answers(selection):
    if not len(selection):
        return []
    pooled, sampled = selection.select(pool="last"), selection.select(sample=7, seed=3)
    shuffled = selection.select(keep_first=True).batches(9, shuffle=True, buffer_rows=40)
    values = [one.to_numpy()[:, 0].tolist() if len(one) else [] for one in (selection, pooled, sampled)]
    return [*values, [batch[:, 0].tolist() for batch in shuffled]]


OWNERS = np.repeat(NUMBERS, LENGTHS)
ROWS = pa.table(
    {
        **COLUMNS.take(OWNERS).to_pydict(),
        "row": np.arange(len(OWNERS)),
        "document": OWNERS,
        "position": np.concatenate([np.arange(length) for length in LENGTHS]),
        "dataset": ["made"] * len(OWNERS),
    }
)


def passing(where):
    """The rows that pass, by DuckDB on one table of them all."""
    try:
        return [row for (row,) in duckdb.from_arrow(ROWS).filter(where).select("row").order("row").fetchall()]
    except duckdb.Error:
        reject()


@settings(max_examples=150)
@given(where=conditions)
def test_a_part_is_skipped_only_if_no_row_passes_and_taken_whole_only_if_all_do(original, where):
    passes, parts = np.isin(ROWS["row"], passing(where)), (np.cumsum(LENGTHS) - LENGTHS)[OWNERS] // 32
    judged = outcomes(where, bounds(ax.open_store(original)._dataset("made"), list(CONSTANTS)))
    assert judged.true[parts[passes]].all()
    assert not (judged.true & judged.certain)[parts[~passes]].any()


@settings(max_examples=10)
@given(where=conditions)
def test_every_answer_is_the_same_with_and_without_the_index(original, where):
    expected, indexed = passing(where), answers(ax.open_store(original)["made"].select(where=where))
    assert indexed[:1] == [expected] * bool(expected)
    # No bound says anything about this form of the same filter.
    assert indexed == answers(ax.open_store(original)["made"].select(where=f"coalesce({where}, false)"))


@pytest.mark.parametrize("how", ["missing", "flipped", "cut short", "another dataset's", "an earlier dataset's"])
def test_a_bad_index_changes_no_answer_and_is_made_again(original, copy, tmp_path, how):
    expected = answers(ax.open_store(original)["made[id >= 300]"])
    make(tmp_path / "other", "made" if how == "an earlier dataset's" else "other", COLUMNS[::-1])
    for path in copy.glob("data/made/*/index/*.parquet"):
        other, own = next((tmp_path / "other").glob(f"data/*/*/index/{path.name}")).read_bytes(), path.read_bytes()
        path.unlink()
        if how != "missing":
            path.write_bytes({"flipped": flipped(own, len(own) - 400), "cut short": own[:-5]}.get(how, other))
    assert answers(ax.open_store(copy)["made[id >= 300]"]) == expected
    assert files(copy) == files(original)


def test_a_read_only_store_works_without_an_index(original, copy):
    shutil.rmtree(next(copy.glob("data/made/*/index")))
    with before_each_write(mock.Mock(side_effect=StorageError("read-only"))):
        assert answers(ax.open_store(copy)["made[id < 0]"]) == answers(ax.open_store(original)["made[id < 0]"])


@pytest.mark.parametrize(
    "ask",
    [
        lambda made: made.select(where="document = 31").to_numpy(),
        lambda made: made.select(where="id BETWEEN 100 AND 120").rows,
        lambda made: made.select(where="added = 33").to_numpy(),
        lambda made: made.select(pool="last", sample=3).to_numpy(),
        lambda made: next(iter(made.batches(4, shuffle=True, buffer_rows=8))),
    ],
)
def test_a_small_question_reads_few_files_however_many_parts_there_are(tmp_path, ask):
    table = pa.table({"id": np.arange(400) * 10})
    put(tmp_path, np.ones((400, 4, 2), np.float32), metadata=table, shard_rows=32)
    ax.annotate(tmp_path, "made", table.append_column("added", [np.arange(400)]), on="id")
    with counting_reads() as reads:
        ask(ax.open_store(tmp_path)["made"])
    assert len({key for key, _ in reads}) <= 15
