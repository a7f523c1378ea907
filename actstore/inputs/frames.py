"""Tables that Python holds as columns. A column of one type goes to Arrow, and its values never become objects."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from actstore.errors import UsageError, listing
from actstore.inputs.arrow import bounded, sample_records
from actstore.inputs.records import Batch, Column, Source, column_names


def frame_source(frame: Any, where: str, batch_rows: int) -> Source:
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame
    return _source(column_names(frame.columns, where), [column for _, column in frame.items()], where, batch_rows)


def dict_source(data: Mapping[Any, Any], where: str, batch_rows: int) -> Source:
    return _source(column_names(data, where), list(data.values()), where, batch_rows)


def _source(names: list[str], given: list[Any], where: str, batch_rows: int) -> Source:
    columns = dict(zip(names, map(_sliceable, given), strict=True))
    lengths = {name: len(values) for name, values in columns.items()}
    if len(set(lengths.values())) > 1:
        counts = listing(f"{name} has {length}" for name, length in lengths.items())
        raise UsageError(f"{where}'s columns differ in length: {counts}. Give each column one value per document.")

    def batches() -> Iterator[Batch]:
        for start in range(0, max(lengths.values(), default=0), batch_rows):
            rows = slice(start, start + batch_rows)
            yield from bounded({name: _column(values[rows]) for name, values in columns.items()}, where)

    return Source(where, sample_records(batches(), where), batches(), has_header=True)


def _sliceable(values: Any) -> Any:
    if hasattr(values, "iloc") and hasattr(values, "array"):  # a Series, which is slow to slice
        return values.to_numpy() if values.dtype.kind in "biuf" and isinstance(values.dtype, np.dtype) else values.array
    return values if isinstance(values, list) or (isinstance(values, np.ndarray) and values.ndim == 1) else list(values)


def _column(values: Any) -> Column:
    if isinstance(values, list):
        return values
    with suppress(pa.ArrowException, TypeError, ValueError):
        if values.dtype.kind in "biufM":
            return _whole(pa.array(values, from_pandas=True))
        if getattr(values.dtype, "storage", None) == "pyarrow":
            return _whole(pa.array(values))
    items = values.tolist()
    if hasattr(values, "isna"):
        items = [None if is_missing else item for item, is_missing in zip(items, values.isna(), strict=True)]
    with suppress(UnicodeError):  # which is reported with its row
        if all(item is None or type(item) is str for item in items):
            return pa.array(items, pa.large_string())
    return list(items)


def _whole(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
