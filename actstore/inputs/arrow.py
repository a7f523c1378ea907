"""Parquet files and Arrow tables, in batches of bounded size. Their values stay in Arrow."""

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actstore.errors import UsageError, flag
from actstore.inputs.columns import is_string, python_values
from actstore.inputs.paths import InputPath, unreadable
from actstore.inputs.records import (
    BATCH_CHARACTERS,
    SAMPLE_RECORDS,
    Batch,
    Column,
    Records,
    Source,
    column_names,
    rows_in,
)
from actstore.inputs.values import plain

_READ_BYTES = 64 << 20  # the most that one read from a Parquet file may expand to, unless it is a single row


def stream_source(stream: pa.RecordBatchReader, where: str, batch_rows: int) -> Source:
    head: list[pa.RecordBatch] = []
    while sum(map(len, head)) < SAMPLE_RECORDS and (batch := next(stream, None)) is not None:
        head.append(batch)
    sample = sample_records(map(_by_name, _cut(head, where, SAMPLE_RECORDS)), where)
    batches = map(_by_name, _gathered(_cut(chain(head, stream), where, batch_rows), batch_rows))
    return Source(where, sample, batches, has_header=True, fills_fields=True)


def parquet_source(path: InputPath, file_name: str | None, batch_rows: int) -> Source:
    sample = sample_records(map(_by_name, _parquet_batches(path, SAMPLE_RECORDS)), str(path))
    batches = map(_by_name, _gathered(_parquet_batches(path, batch_rows), batch_rows))
    return Source(str(path), sample, batches, "parquet", has_header=True, fills_fields=True, file_name=file_name)


def sample_records(batches: Iterable[Batch], where: str) -> Records:
    """The rows as Python objects, in just enough detail to tell which columns hold texts."""
    for batch in batches:
        columns = [_sampled(name, column[:SAMPLE_RECORDS], where) for name, column in batch.items()]
        for values in zip(*columns, strict=True):
            yield where, dict(zip(batch, values, strict=True))


def _sampled(name: str, column: Column, where: str) -> list[Any]:
    if isinstance(column, list):
        return list(map(plain, column))
    if is_string(column.type):
        return [text and text.strip()[:200] for text in column.to_pylist()]
    if pa.types.is_temporal(column.type):  # Python cannot hold every date
        return [valid or None for valid in column.is_valid().to_pylist()]
    return python_values(name, column, where)


def bounded(batch: Batch, where: str) -> Iterator[Batch]:
    """The rows without dictionaries, in batches that are each ended once their strings pass the size of one."""
    sizes = sum(map(_string_bytes, batch.values()), np.zeros(rows_in(batch), np.int64))
    ends = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // BATCH_CHARACTERS, append=-1)) + 1
    for first, stop in pairwise([0, *ends.tolist()]):
        yield {name: _decoded(column[first:stop], where) for name, column in batch.items()}


def _by_name(batch: pa.RecordBatch) -> Batch:
    return dict(zip(batch.schema.names, batch.columns, strict=True))


def _cut(batches: Iterable[pa.RecordBatch], where: str, most_rows: int) -> Iterator[pa.RecordBatch]:
    """Bounded batches with clean names."""
    for whole in batches:
        renamed = whole.rename_columns(column_names(whole.schema.names, where))
        for start in range(0, len(whole), most_rows):
            yield from map(pa.record_batch, bounded(_by_name(renamed[start : start + most_rows]), where))


def _gathered(batches: Iterable[pa.RecordBatch], most_rows: int) -> Iterator[pa.RecordBatch]:
    """Small batches joined, since each batch has a fixed cost further on."""
    held: list[pa.RecordBatch] = []
    rows = size = 0
    for batch in batches:
        if rows + len(batch) > most_rows:
            yield pa.concat_batches(held)
            held, rows, size = [], 0, 0
        held.append(batch)
        rows, size = rows + len(batch), size + batch.nbytes
        if rows == most_rows or size >= BATCH_CHARACTERS:
            yield pa.concat_batches(held)
            held, rows, size = [], 0, 0
    if held:
        yield pa.concat_batches(held)


def _string_bytes(array: Column) -> Any:
    if isinstance(array, list):
        return np.array([len(item) if isinstance(item, str) else 0 for item in array], np.int64)
    if pa.types.is_dictionary(array.type) and is_string(array.type.value_type):
        return np.asarray(pc.binary_length(array.dictionary).take(array.indices).fill_null(0))
    if pa.types.is_string_view(array.type):
        array = array.cast(pa.large_string())
    return np.asarray(pc.binary_length(array).fill_null(0)) if is_string(array.type) else 0


def _decoded(array: Column, where: str) -> Column:
    if isinstance(array, list):
        return array
    try:
        if pa.types.is_dictionary(array.type) and not pa.types.is_string_view(array.type.value_type):
            array = array.dictionary_decode()
        if pa.types.is_string_view(array.type):
            array = array.cast(pa.large_string())
        if is_string(array.type):
            array.validate(full=True)
    except pa.ArrowException as error:
        raise UsageError(f"{where} holds a damaged column ({error!s:.200}). Export it again.") from None
    return array


def _parquet_batches(path: InputPath, most_rows: int) -> Iterator[pa.RecordBatch]:
    import pyarrow.parquet as pq  # slow to import

    try:
        # Without a buffer size, a whole row group of a column is read at once.
        with path.open("rb", 0) as file, pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as parquet:
            for group in range(parquet.num_row_groups):
                rows = min(max(_READ_BYTES // _row_bytes(file, parquet.metadata, group, most_rows), 1), most_rows)
                yield from _cut(parquet.iter_batches(rows, [group]), str(path), most_rows)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, OSError) and error.errno:
            raise unreadable(path, error) from None
        raise UsageError(
            f"{path} is not a whole Parquet file. Copy it again, or give its real format with {flag('format')}."
        ) from error


def _row_bytes(file: Any, metadata: Any, group: int, most_rows: int) -> int:
    """How large a row of a row group may be once it is decoded. Parquet stores a repeated string only once."""
    import pyarrow.parquet as pq

    row_group, total, in_dictionaries = metadata.row_group(group), 1, []
    for index in range(row_group.num_columns):
        chunk = row_group.column(index)
        total += chunk.total_uncompressed_size // max(row_group.num_rows, 1)
        if chunk.physical_type != "BYTE_ARRAY" or chunk.total_uncompressed_size * most_rows <= _READ_BYTES:
            continue
        if "DELTA_BYTE_ARRAY" in chunk.encodings:  # it shares prefixes, and nothing says how long they are
            total += chunk.total_uncompressed_size
        elif chunk.has_dictionary_page:
            in_dictionaries.append(chunk.path_in_schema)
    if in_dictionaries:
        how = {"metadata": metadata, "read_dictionary": in_dictionaries, "buffer_size": 1 << 20, "pre_buffer": False}
        first_row = next(pq.ParquetFile(file, **how).iter_batches(1, [group], in_dictionaries), None)
        total += sum(map(_longest_entry, first_row.columns)) if first_row is not None else 0
    return int(total)


def _longest_entry(array: pa.Array) -> int:
    """The bytes of the longest value in the array's dictionaries, which come whole with a row group's first row."""
    if pa.types.is_dictionary(array.type):
        return pc.max(pc.binary_length(array.dictionary)).as_py() or 0
    if pa.types.is_struct(array.type):
        return sum(map(_longest_entry, array.flatten()))
    return _longest_entry(array.values) if hasattr(array, "values") else 0
