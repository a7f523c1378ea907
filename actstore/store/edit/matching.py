"""Matching the rows of a user's table to a dataset's sequences or tokens. DuckDB joins them, on disk if need be.

No name or value of the user's goes into a statement: keys are called k0, k1 and so on, and values v0, v1.
"""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import duckdb
import pyarrow as pa

from actstore.errors import StorageError, UsageError, flag
from actstore.store.format.dataset import Dataset
from actstore.store.read.unions import common_type

_MEMORY = "600MB"
_ROWS_AT_ONCE = 1 << 16
_EXAMPLES = 5


@dataclass(frozen=True)
class Matches:
    matched: int  # distinct keys of the table
    unmatched: int
    examples: list[str]  # of the unmatched keys
    reached: int  # sequences or tokens that get a value
    types: list[pa.DataType]  # of the values
    rows: Iterator[pa.RecordBatch]  # `sequence`, `position` and the values, in the order of the dataset


@contextmanager
def matches(
    dataset: Dataset, given: Iterable[pa.Table], keys: Sequence[str], values: Sequence[str], schema: pa.Schema
) -> Iterator[Matches]:
    """`given` has this schema. If its keys name tokens, the last of them is `position`."""
    own = [name for name in keys if name != "position"]
    stored = dataset.sequences(0, own).schema
    types = [common_type([schema.field(name).type, stored.field(name).type]) for name in own]
    with tempfile.TemporaryDirectory(prefix="actstore-") as folder:
        settings = {"memory_limit": _MEMORY, "threads": 2, "preserve_insertion_order": False}
        with duckdb.connect(f"{folder}/matches.db", config=settings) as sql:  # type: ignore[arg-type]
            sql.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
            try:
                _load(sql, "given", (_renamed(table, own, types, keys, values) for table in given))
                tables = dataset.tables(range(dataset.record.parts), own)
                _load(sql, "stored", (_keys_of(table, own, types) for table in tables))
                yield _join(sql, dataset, keys, [schema.field(name).type for name in values])
            except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
                raise StorageError(
                    f"Cannot match the table in {folder}: {error!s:.200}. Set TMPDIR to a folder with more room."
                ) from None


def _renamed(
    table: pa.Table, own: Sequence[str], types: Sequence[pa.DataType], keys: Sequence[str], values: Sequence[str]
) -> pa.Table:
    columns = {
        f"k{n}": table[name].cast(kind, safe=False) for n, (name, kind) in enumerate(zip(own, types, strict=True))
    }
    try:
        columns["position"] = table["position"].cast(pa.int64()) if "position" in keys else pa.repeat(0, len(table))
    except pa.ArrowException as error:
        raise UsageError(f"The table's positions must be whole numbers ({error!s:.100}). Correct them.") from None
    return pa.table(columns | {f"v{number}": table[name] for number, name in enumerate(values)})


def _keys_of(table: pa.Table, own: Sequence[str], types: Sequence[pa.DataType]) -> pa.Table:
    columns = {
        f"k{n}": table[name].cast(kind, safe=False) for n, (name, kind) in enumerate(zip(own, types, strict=True))
    }
    return pa.table(columns | {name: table[name] for name in ("sequence", "token_count")})


def _load(sql: duckdb.DuckDBPyConnection, name: str, tables: Iterator[pa.Table]) -> None:
    """Many tables go into one statement, since a statement takes longer than a small table does."""
    held, count = [next(tables)], 0
    sql.from_arrow(held[0][:0]).create(name)
    for table in tables:
        held.append(table)
        if (count := count + len(table) + table.nbytes // 256) >= 4 * _ROWS_AT_ONCE:
            sql.from_arrow(pa.concat_tables(held).combine_chunks()).insert_into(name)
            held, count = [], 0
    if held:
        sql.from_arrow(pa.concat_tables(held).combine_chunks()).insert_into(name)


def _join(sql: duckdb.DuckDBPyConnection, dataset: Dataset, keys: Sequence[str], types: list[pa.DataType]) -> Matches:
    of_tokens, first = "position" in keys, dataset.record.first_position if "position" in keys else 0
    own = [f"k{number}" for number in range(len(keys) - of_tokens)]
    key, values = ", ".join([*own, "position"]), ", ".join(f"v{number}" for number in range(len(types)))
    fits = " AND ".join([*(f"g.{k} = s.{k}" for k in own), f"position >= {first}", f"position < token_count + {first}"])

    def shown(statement: str) -> list[str]:
        rows = sql.sql(f"{statement} ORDER BY ALL LIMIT {_EXAMPLES}").to_arrow_table().to_pylist()
        return [_spelled(keys, list(row.values())) for row in rows]

    def count(rows: str) -> int:
        return int(sql.sql(f"SELECT count(*) FROM {rows}").fetchall()[0][0])

    sql.execute("CREATE TABLE distinct_rows AS SELECT DISTINCT * FROM given; DROP TABLE given")
    has_key = " AND ".join(f"{name} IS NOT NULL" for name in (*own, "position"))
    if repeated := shown(f"SELECT {key} FROM distinct_rows WHERE {has_key} GROUP BY ALL HAVING count(*) > 1"):
        raise UsageError(
            f"The keys are ambiguous: the table has several rows with different values for {'; '.join(repeated)}. "
            f"Keep one row for each key, or add another column to {flag('on')}."
        )
    if of_tokens and (shared := shown(f"SELECT {', '.join(own)} FROM stored GROUP BY ALL HAVING count(*) > 1")):
        raise UsageError(
            f"The keys are ambiguous: {dataset.name!r} has several sequences with {shared[0]}, and a position counts "
            f"within one. Use {flag('on', 'sequence,position')}."
        )
    unmatched = f"distinct_rows g ANTI JOIN stored s ON {fits}"
    missing, examples = count(unmatched), shown(f"SELECT {key} FROM {unmatched}")
    if not (matched := count("distinct_rows") - missing):
        theirs = shown(f"SELECT DISTINCT {', '.join(own)} FROM stored")
        raise UsageError(
            f"No key of the table is in {dataset.name!r}. The table has {'; '.join(examples)}. The dataset has "
            f"{'; '.join(theirs)}. Check {flag('on')} and the table."
        )
    joined = f"distinct_rows g JOIN stored s ON {fits}"
    reached = count(joined)
    ordered = sql.sql(f"SELECT sequence, position - {first} AS position, {values} FROM {joined} ORDER BY 1, 2")
    return Matches(matched, missing, examples, reached, types, iter(ordered.to_arrow_reader(_ROWS_AT_ONCE)))


def _spelled(keys: Sequence[str], values: Sequence[Any]) -> str:
    texts = (f"{value!r:.60}" if isinstance(value, str) else "empty" if value is None else value for value in values)
    return " and ".join(f"{name} {text}" for name, text in zip(keys, texts, strict=False))
