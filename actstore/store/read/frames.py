"""The columns of pieces as a DataFrame, in memory that does not grow with the length of what the rows repeat."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import psutil
import pyarrow as pa

from actstore.errors import UsageError, flag
from actstore.store.read.pieces import Piece, joined

if TYPE_CHECKING:
    import pandas as pd

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_ROWS_TO_JUDGE_BY = 1 << 20
_OBJECT_BYTES = 40  # of a whole number in a column with NULLs, which pandas holds as a Python object


def to_frame(
    pieces: Iterable[Piece], columns: Sequence[str], per_token: bool, count: Callable[[], int]
) -> pd.DataFrame:
    """There must be a piece, if only an empty one. `count` gives the rows of all, and is called if they are many."""
    import pandas as pd

    tables, size, rows, free = [], 0, 0, free_memory()
    shared: list[str] | None = None  # the first piece decides, since the datasets of a union may differ
    for piece in joined(pieces):
        shared = (piece.columns.texts_among(columns) if per_token else []) if shared is None else shared
        tables.append(piece.columns.table(columns, shared))
        as_objects = sum(1 for column in tables[-1].columns if column.null_count and pa.types.is_integer(column.type))
        size += tables[-1].get_total_buffer_size() + _OBJECT_BYTES * as_objects * len(piece) // 2
        rows += len(piece)
        if 2 * size * (count() / rows if rows > _ROWS_TO_JUDGE_BY else 1) > free:
            raise UsageError(
                f"The table of these rows of {piece.dataset.name!r} would not fit in memory. Narrow it with "
                f"{flag('where')} or {flag('sample')}, or read the store's Parquet files with DuckDB."
            )
    table = pa.concat_tables(tables)
    frame: pd.DataFrame = table.to_pandas(integer_object_nulls=True)
    for field in table.schema:
        if pa.types.is_dictionary(field.type) and field.name != "text":
            # A column of text like any other, whose rows refer to one Python string for each distinct value
            texts = pd.array(frame[field.name].cat.categories, pd.StringDtype("python", na_value=np.nan))
            frame[field.name] = texts.take(frame[field.name].cat.codes, allow_fill=True)
    return frame


def free_memory() -> int:
    """The machine's or, in a container, what its limit leaves this process, if that is less."""
    free = int(psutil.virtual_memory().available)
    with contextlib.suppress(OSError, ValueError):  # there is no such file, or it says "max"
        free = min(free, int(_CONTAINER_LIMIT.read_text()) - psutil.Process().memory_info().rss)
    return max(free, 0)
