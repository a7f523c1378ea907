"""Neighbouring records that have the same flat fields are turned into columns, which Arrow checks far faster."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import NoneType
from typing import Any

import pyarrow as pa

from actstore.inputs.records import BATCH_CHARACTERS, BATCH_ROWS, Batch, Column, Fields, Records
from actstore.inputs.values import Cell, CommaCell, SemicolonCell, WrittenFloat

Run = list[tuple[str, Fields]]

FEWEST_RECORDS = 64  # that repay the fixed cost of a batch

_ARROW_TYPES = {
    str: pa.large_string(),
    int: pa.int64(),
    bool: pa.bool_(),
    float: pa.float64(),
    WrittenFloat: pa.float64(),
}
_FLAT = {*_ARROW_TYPES, NoneType, Cell, CommaCell, SemicolonCell}


def runs_of(records: Records, most: Callable[[], int | None]) -> Iterator[Run]:
    """Bounded runs of like records. One that holds a list or an object stands alone.

    `most` says how many more records may be read, so that none past a limit is.
    """
    run: Run = []
    names: tuple[str, ...] = ()
    size = room = 0
    for record in records:
        fields = record[1]
        is_flat = _FLAT.issuperset(map(type, fields.values()))
        if run and not (is_flat and tuple(fields) == names):
            yield run
            run = []
        if not run:
            names = tuple(fields)
            room = min(most() or BATCH_ROWS, BATCH_ROWS) if is_flat else 1
            size = 0
        run.append(record)
        size += sum(map(sys.getsizeof, fields.values()))
        if len(run) == room or size >= BATCH_CHARACTERS:
            yield run
            run = []
    if run:
        yield run


def as_batch(run: Run, text_column: str) -> Batch:
    columns = zip(*(fields.values() for _, fields in run), strict=True)
    return {name: _column(list(values), name == text_column) for name, values in zip(run[0][1], columns, strict=True)}


def _column(values: list[Any], holds_texts: bool) -> Column:
    """It stays a list unless one of Arrow's types holds all its values as they are."""
    kinds = set(map(type, values)) - {NoneType}
    types = {_ARROW_TYPES.get(str if holds_texts and issubclass(kind, Cell) else kind) for kind in kinds}
    if len(types) == 1 and None not in types:
        with contextlib.suppress(OverflowError, UnicodeEncodeError):
            return pa.array(values, types.pop())
    return values
