"""A dataset's index: what each part holds, so that a question need not read every part's table.

It follows from the tables of sequences and of annotations, which never change, so it cannot go out of date and needs no
lock: whoever writes it writes the same bytes. One that is missing, damaged or another dataset's is made again.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from actstore.errors import DamagedError, StorageError
from actstore.notes import note
from actstore.stats import Integers
from actstore.storage import Request, Storage
from actstore.store.format.dataset import Dataset
from actstore.store.format.layout import AnnotationRecord, DatasetRecord
from actstore.store.format.tables import read_table, write_table

_MOST_COLUMNS = 64  # of the user's; a filter on a later one reads the tables
_MOST_CHARACTERS = 64  # of a bound
_LAST_CHARACTER = "\U0010ffff"
_SLICE_ROWS = 1 << 23
_SLOW_PARTS = 5000
_KINDS = ("low", "high", "nulls")


def indexed_columns(record: DatasetRecord) -> list[str]:
    return ["sequence", "document", *record.columns[:_MOST_COLUMNS]]


class Bounds:
    """Takes a table for each part, in order, and keeps each column's lowest and highest value and its NULLs."""

    def __init__(self, columns: Sequence[str]) -> None:
        self._names = columns
        self._types: dict[str, pa.DataType] = {}
        self._columns: dict[str, list[Any]] = {}

    def add(self, table: pa.Table) -> None:
        for name in self._names:
            column = table[name]
            for kind, value in zip(_KINDS, (*_bounds(column), column.null_count), strict=True):
                self._types[f"{kind}.{name}"] = pa.int64() if kind == "nulls" else column.type
                self._columns.setdefault(f"{kind}.{name}", []).append(value)

    def columns(self) -> dict[str, pa.Array]:
        return {name: pa.array(values, self._types[name]) for name, values in self._columns.items()}


class IndexBuilder:
    """Takes every part's table of sequences, in order. Memory grows by a few numbers for each part."""

    def __init__(self, record: DatasetRecord) -> None:
        self._record = record
        self._bounds = Bounds(indexed_columns(record))
        self._columns: dict[str, list[int]] = {"sequences": [], "single_tokens": [], "rows": []}
        self._slices: list[bytes] = []
        self._marks = np.zeros(min(record.rows, _SLICE_ROWS), bool)  # of the slice of rows that is being filled

    def add(self, sequences: pa.Table) -> None:
        first_rows, counts = np.asarray(sequences["first_row"]), np.asarray(sequences["token_count"])
        self._columns["sequences"].append(len(sequences))
        self._columns["single_tokens"].append(int((counts == 1).sum()))
        self._columns["rows"].append(int(counts.sum()) if self._record.per_token else len(sequences))
        self._bounds.add(sequences)
        if self._record.per_token or self._record.pooling == "last":
            slices, inside = np.divmod(first_rows if self._record.per_token else first_rows[counts == 1], _SLICE_ROWS)
            for number in np.unique(slices).tolist():
                self._close_slices(number)
                self._marks[inside[slices == number]] = True

    def _close_slices(self, count: int) -> None:
        while len(self._slices) < count:
            self._slices.append(pa.compress(np.packbits(self._marks).tobytes(), "zstd", asbytes=True))
            self._marks[:] = False

    def tables(self) -> dict[str, pa.Table]:
        self._close_slices(-(-self._record.rows // _SLICE_ROWS))
        parts = pa.table({**self._columns, **self._bounds.columns()})
        return {"parts": parts, "firsts": pa.table({"bits": pa.array(self._slices, pa.large_binary())})}

    def save(self, storage: Storage) -> None:
        _save(storage, self._record, self.tables())


class AnnotationIndexBuilder:
    """The same for the tables of one annotation."""

    def __init__(self, record: DatasetRecord, annotation: AnnotationRecord) -> None:
        self._record, self._name = record, annotation.fingerprint
        self.columns = annotation.columns[:_MOST_COLUMNS]
        self._bounds = Bounds(self.columns)

    def add(self, table: pa.Table) -> None:
        self._bounds.add(table)

    def tables(self) -> dict[str, pa.Table]:
        return {self._name: pa.table(self._bounds.columns())} if self.columns else {}

    def save(self, storage: Storage) -> None:
        _save(storage, self._record, self.tables())


def _save(storage: Storage, record: DatasetRecord, tables: dict[str, pa.Table]) -> None:
    if _is_worth_keeping(record):
        for name, table in tables.items():
            write_table(storage, record.index_key(name), table)


def _is_worth_keeping(record: DatasetRecord) -> bool:
    return record.has_rows and record.parts > 1


def _bounds(column: pa.ChunkedArray) -> tuple[Any, Any]:
    """Two values that all others lie between, in DuckDB's order. None if they are not known."""
    low, high = (scalar.as_py() for scalar in pc.min_max(column).values())
    if pa.types.is_floating(column.type) and pc.any(pc.is_nan(column)).as_py():
        return low, math.nan
    if isinstance(low, str):
        above = high[:_MOST_CHARACTERS] + _LAST_CHARACTER
        return low[:_MOST_CHARACTERS], high if len(high) <= _MOST_CHARACTERS else above if above > high else None
    return low, high


def load(dataset: Dataset, name: str) -> bool:
    """Put a table into `dataset.index`, and return whether there was one."""
    if name not in dataset.index and _is_worth_keeping(dataset.record):
        with contextlib.suppress(DamagedError):  # only a seal can vouch for it
            dataset.index[name] = read_table(dataset.storage, dataset.record.index_key(name), check=lambda _: False)
    return name in dataset.index


def keep(dataset: Dataset, tables: dict[str, pa.Table]) -> None:
    dataset.index.update(tables)
    with contextlib.suppress(StorageError):  # then they serve this process alone
        _save(dataset.storage, dataset.record, tables)


def _table(dataset: Dataset, name: str, build: Callable[[Dataset], dict[str, pa.Table]]) -> pa.Table:
    record = dataset.record
    if not load(dataset, name):
        if record.parts > _SLOW_PARTS:
            note(
                f"Indexing the {record.parts:,} parts of {record.name!r}. Unless the store is read-only, this "
                "happens once.",
                at_once=True,
            )
        keep(dataset, build(dataset))
    return dataset.index[name]


def _of_sequences(dataset: Dataset) -> dict[str, pa.Table]:
    record, builder = dataset.record, IndexBuilder(dataset.record)
    for table in dataset.as_of(0).tables(range(record.parts), indexed_columns(record)):
        builder.add(table)
    return builder.tables()


def _of_annotation(annotation: AnnotationRecord, dataset: Dataset) -> dict[str, pa.Table]:
    builder, parts = AnnotationIndexBuilder(dataset.record, annotation), range(dataset.record.parts)
    for part, content in enumerate(dataset.storage.read_many(Request(annotation.table_key(part)) for part in parts)):
        builder.add(dataset.decode_annotation(annotation, part, content, builder.columns))
    return builder.tables()


def bounds(dataset: Dataset, columns: Sequence[str]) -> pa.Table:
    """A row for each part: its number of `sequences` and, for those of the columns that are indexed, their bounds."""
    parts = _table(dataset, "parts", _of_sequences)
    facts = {"sequences": parts["sequences"]}
    for name in columns:
        table, annotation = parts, dataset.annotated.get(name)
        if name == "dataset":
            names = pa.repeat(dataset.name, len(parts))
            table = pa.table([names, names, np.zeros(len(parts), np.int64)], [f"{kind}.{name}" for kind in _KINDS])
        elif annotation is not None:
            table = _table(dataset, annotation.fingerprint, functools.partial(_of_annotation, annotation))
        if f"low.{name}" in table.column_names:
            facts |= {f"{kind}.{name}": table[f"{kind}.{name}"] for kind in _KINDS}
    return pa.table(facts)


def row_counts(dataset: Dataset, without_first: bool, pooled: bool) -> Integers:
    """How many rows each part's piece has without a filter."""
    facts, record = _table(dataset, "parts", _of_sequences), dataset.record
    sequences, single_tokens, rows = (np.array(facts[name]) for name in ("sequences", "single_tokens", "rows"))
    counts: Integers = sequences if pooled else rows
    if not (without_first and record.has_position_zero):
        return counts
    firsts: Integers = sequences if record.per_token and not pooled else single_tokens
    return counts - firsts


def row_starts(dataset: Dataset) -> Integers:
    """The first stored row of each part's piece, and then the number of rows."""
    return np.append(0, np.cumsum(row_counts(dataset, without_first=False, pooled=False)))


def first_positions(dataset: Dataset) -> Iterator[NDArray[np.uint8]]:
    """A bit for each stored row, set if the row is at position 0, packed as by `numpy.packbits`, a slice at a time."""
    size = -(-min(dataset.record.rows, _SLICE_ROWS) // 8)
    for bits in _table(dataset, "firsts", _of_sequences)["bits"]:
        yield np.frombuffer(pa.decompress(bits.as_buffer(), size, "zstd"), np.uint8)
