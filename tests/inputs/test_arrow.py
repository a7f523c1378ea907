"""Arrow inputs stay in Arrow, and must give what the same values give as Python objects."""

from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from actstore.errors import UsageError
from actstore.inputs import Corpus, read_table

TEXTS = ["a", "\u2003\x1c", " b ", None, "c"]  # the second and the fourth row are skipped
NOON = datetime(2024, 1, 2, 12, 0, 0)
COLUMNS = {
    "bool": pa.array([True, True, None, True, False]),
    "int8": pa.array([1, 2, -3, 4, None], pa.int8()),
    "long": pa.array([2**62, 0, -(2**63), 0, 1]),
    "uint64": pa.array([1, 2**64 - 1, 2, 0, 3], pa.uint64()),
    "huge": pa.array([2**63, 0, 2, 0, 3], pa.uint64()),
    "float16": pa.array(np.array([0.1, 1, np.nan, 1, -0.0], "float16")),
    "float32": pa.array([0.1, 1, float("inf"), 1, 1e-30], pa.float32()),
    "nan": pa.array([float("nan"), 1, None, 1, float("nan")]),
    "skipped": pa.array([None, 1, None, 1, None]),
    "null": pa.nulls(5),
    "string": pa.array(["007", "x", "", "x", " 1"]),
    "large": pa.array(["é", "x", None, "x", "y"], pa.large_string()),
    "view": pa.array(["é", "x", None, "x", "y" * 20], pa.string_view()),
    "category": pa.array(["x", "y", None, "y", "x"]).dictionary_encode(),
    "codes": pa.array([1, 2, None, 2, 1]).dictionary_encode(),
    "date32": pa.array([date(2024, 1, 2), None, date(1, 1, 1), None, date(9999, 12, 31)]),
    "date64": pa.array([date(2024, 1, 2)] * 5, pa.date64()),
    "seconds": pa.array([NOON] * 5, pa.timestamp("s")),
    "round": pa.array([NOON, None, None, None, NOON], pa.timestamp("ns")),
    "nanoseconds": pa.array([1, 2, 1000, 4, -5], pa.timestamp("ns")),
    "zoned": pa.array([NOON.replace(tzinfo=UTC)] * 5, pa.timestamp("ms", "Asia/Kolkata")),
    "time": pa.array([time(1, 2)] * 5),
    "duration": pa.array([timedelta(days=1)] * 5),
    "decimal": pa.array([Decimal("1.50")] * 5),
    "list": pa.array([[1], [], None, [2], [3, None]]),
    "struct": pa.array([{"a": "é", "on": NOON}] * 5),
    "uuid": pa.array([UUID(int=1).bytes] * 5, pa.uuid()),
}


def seen(inputs, **options):
    """Everything that reaches the plan. `repr` tells 0.0 from -0.0, and 1 from 1.0."""
    corpus = Corpus(inputs, **options)
    table = pa.concat_tables(pa.table({"texts": batch.texts, **batch.columns}) for batch in corpus)
    return table.schema, repr(table.to_pylist()), corpus.skipped


@pytest.mark.parametrize("options", [{}, {"strip": True, "limit": 2}, {"columns": ["LONG", "list"]}])
def test_a_table_gives_the_types_and_values_of_its_python_objects(tmp_path, options):
    table = pa.table({"text": TEXTS, **COLUMNS})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=2)
    assert seen(table, **options) == seen(tmp_path / "a.parquet", **options) == seen(table.to_pylist(), **options)


def test_a_table_of_metadata_does_too():
    table = pa.table(COLUMNS)
    assert pa.concat_tables(read_table(table)) == pa.concat_tables(read_table(table.to_pylist()))


@pytest.mark.parametrize("other", [0.5, 7, "n/a", NOON, None])
def test_columns_whose_types_differ_between_files_are_typed_over_all_of_them(tmp_path, other):
    tables = [pa.table({"text": TEXTS, **COLUMNS}), pa.table({"text": ["d"], **{name: [other] for name in COLUMNS}})]
    records = []
    for name, table in zip("ab", tables, strict=True):
        pq.write_table(table, tmp_path / f"{name}.parquet")
        records += [{**record, "source": f"{name}.parquet"} for record in table.to_pylist()]
    assert seen(tmp_path) == seen(records)


@pytest.mark.parametrize("type_", [pa.list_(pa.uint16()), pa.large_list(pa.int64()), pa.list_view(pa.int32())])
def test_token_ids_in_arrow_are_read(read, type_):
    assert read(pa.array([[1, 2], None, [], [0]], type_)) == {"texts": [[1, 2], [0]]}


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"text": [None, 2]}, "row 1: 'text' is 2, but a text must be"),
        ({"text": [[1], [-1]]}, "row 1: .* a list of token ids"),
        ({"text": ["", "a"], "x": [b"a", b"b"]}, "row 1: the column 'x' cannot be stored"),
        ({"text": ["a"], "x": pa.array([2**31 - 1], pa.date32())}, "the column 'x' cannot be stored"),
        ({"text": pa.array([b"\xff"]).view(pa.string())}, "damaged column"),
    ],
)
def test_what_cannot_be_stored_is_refused_with_its_row(read, columns, message):
    with pytest.raises(UsageError, match=message):
        read(pa.table(columns))


@pytest.mark.parametrize("how", [{}, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}])
def test_a_long_value_that_parquet_stores_once_is_not_expanded_for_every_row(tmp_path, monkeypatch, how):
    monkeypatch.setattr("actstore.inputs.arrow._READ_BYTES", 4 << 20)
    texts = pa.chunked_array([pa.array(["short"]), *[pa.array(["a" * 1_000_000])] * 200])
    table = pa.table({"prompt": texts, "note": texts})
    pq.write_table(table, tmp_path / "a.parquet", dictionary_pagesize_limit=1 << 30, **how)
    read_bytes, iter_batches = [], pq.ParquetFile.iter_batches

    def watched(*arguments):
        for batch in iter_batches(*arguments):
            read_bytes.append(batch.nbytes)
            yield batch

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", watched)
    (batch,) = Corpus(tmp_path / "a.parquet", limit=1)
    assert batch.texts.to_pylist() == ["short"]
    assert max(read_bytes) <= 4 << 20
