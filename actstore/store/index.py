"""A dataset's index: what each part holds, so that a question need not read every part's table.

It follows from the tables of sequences, which never change, so it cannot go out of date and needs no lock: whoever
writes it writes the same bytes. An index that is missing, damaged or another dataset's is made again from the tables.
"""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from actstore.errors import DamagedError, StorageError
from actstore.stats import Integers
from actstore.store.dataset import Dataset
from actstore.store.layout import DatasetRecord
from actstore.store.objects import ForkedError, Storage
from actstore.store.tables import read_table, write_table

_MOST_COLUMNS = 64  # of the user's; a filter on a later one reads the tables
_MOST_CHARACTERS = 64  # of a bound
_LAST_CHARACTER = "\U0010ffff"
_SLICE_ROWS = 1 << 23
_SLOW_PARTS = 5000


def indexed_columns(record: DatasetRecord) -> list[str]:
    return ["sequence", "document", *record.columns[:_MOST_COLUMNS]]


class IndexBuilder:
    """Takes every part's table of sequences, in order. Memory grows by a few numbers for each part."""

    def __init__(self, record: DatasetRecord) -> None:
        self._record = record
        self._types: dict[str, pa.DataType] = dict.fromkeys(("sequences", "single_tokens", "rows"), pa.int64())
        self._columns: dict[str, list[Any]] = {name: [] for name in self._types}
        self._slices: list[bytes] = []
        self._marks = np.zeros(min(record.rows, _SLICE_ROWS), bool)  # of the slice of rows that is being filled

    def add(self, sequences: pa.Table) -> None:
        first_rows, counts = np.asarray(sequences["first_row"]), np.asarray(sequences["token_count"])
        self._columns["sequences"].append(len(sequences))
        self._columns["single_tokens"].append(int((counts == 1).sum()))
        self._columns["rows"].append(int(counts.sum()) if self._record.per_token else len(sequences))
        for name in indexed_columns(self._record):
            column = sequences[name]
            for kind, value in zip(("low", "high", "nulls"), (*_bounds(column), column.null_count), strict=True):
                self._types[f"{kind}.{name}"] = pa.int64() if kind == "nulls" else column.type
                self._columns.setdefault(f"{kind}.{name}", []).append(value)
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
        parts = pa.table({name: pa.array(values, self._types[name]) for name, values in self._columns.items()})
        return {"parts": parts, "firsts": pa.table({"bits": pa.array(self._slices, pa.large_binary())})}

    def save(self, storage: Storage) -> None:
        if _is_worth_keeping(self._record):
            for name, table in self.tables().items():
                write_table(storage, self._record.index_key(name), table)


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


def _table(dataset: Dataset, name: str) -> pa.Table:
    if name not in dataset.index and _is_worth_keeping(dataset.record):
        with contextlib.suppress(DamagedError):  # only a seal can vouch for it
            dataset.index[name] = read_table(dataset.storage, dataset.record.index_key(name), check=lambda _: False)
    if name not in dataset.index:
        dataset.index.update(_built(dataset).tables())
    return dataset.index[name]


def _built(dataset: Dataset) -> IndexBuilder:
    record, builder = dataset.record, IndexBuilder(dataset.record)
    if record.parts > _SLOW_PARTS:
        logging.getLogger("actstore").warning(
            f"Indexing the {record.parts:,} parts of {record.name!r}. Unless the store is read-only, this happens once."
        )
    for table in dataset.tables(range(record.parts), ["first_row", "token_count", *indexed_columns(record)]):
        builder.add(table)
    with contextlib.suppress(StorageError, ForkedError):  # then it serves this process alone
        builder.save(dataset.storage)
    return builder


def part_facts(dataset: Dataset) -> pa.Table:
    """A row for each part, about the sequences that start in it. docs/format.md lists the columns."""
    return _table(dataset, "parts")


def row_counts(dataset: Dataset, without_first: bool, pooled: bool) -> Integers:
    """How many rows each part's piece has without a filter."""
    facts, record = part_facts(dataset), dataset.record
    sequences, single_tokens, rows = (np.array(facts[name]) for name in ("sequences", "single_tokens", "rows"))
    counts: Integers = sequences if pooled else rows
    if not (without_first and record.has_position_zero):
        return counts
    firsts: Integers = sequences if record.per_token and not pooled else single_tokens
    return counts - firsts


def first_positions(dataset: Dataset) -> Iterator[NDArray[np.uint8]]:
    """A bit for each stored row, set if the row is at position 0, packed as by `numpy.packbits`, a slice at a time."""
    size = -(-min(dataset.record.rows, _SLICE_ROWS) // 8)
    for bits in _table(dataset, "firsts")["bits"]:
        yield np.frombuffer(pa.decompress(bits.as_buffer(), size, "zstd"), np.uint8)
