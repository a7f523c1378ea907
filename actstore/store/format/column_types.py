"""The type that holds several columns' values, none of them changed: for a union, a correction, or a key."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc

from actstore.store.format import index
from actstore.store.format.dataset import Dataset
from actstore.store.format.layout import token_field

EXACT_IN_FLOATS = 2**53  # from here on, one float64 stands for several whole numbers

_KINDS = {
    "whole numbers": pa.types.is_integer,
    "fractions": pa.types.is_floating,
    "true and false": pa.types.is_boolean,
    "dates": pa.types.is_date,
    "times with a zone": lambda kind: pa.types.is_timestamp(kind) and kind.tz is not None,
    "times": pa.types.is_timestamp,
}
_JOINED = {
    frozenset({"text"}): pa.string(),
    frozenset({"whole numbers"}): pa.int64(),
    frozenset({"fractions"}): pa.float64(),
    frozenset({"whole numbers", "fractions"}): pa.float64(),
    frozenset({"dates", "times"}): pa.timestamp("us"),
}


@dataclass(frozen=True)
class TypedColumn:
    """A column's type, and facts about its values, which are read only if they are asked for."""

    type: pa.DataType
    _samples: Callable[[], Iterable[Any]]  # arrays that include its lowest and its highest value

    @classmethod
    def of(cls, values: Any) -> Self:
        return cls(values.type, lambda: [values])

    @classmethod
    def stored(cls, dataset: Dataset, name: str, kind: pa.DataType | None = None) -> Self:
        if kind is None:
            kind = next(_values(dataset, name, [0])).type
        return cls(kind, functools.partial(_extremes, dataset, name))

    @property
    def kind(self) -> str:
        """What it holds, for a message."""
        return next((words for words, fits in _KINDS.items() if fits(self.type)), "text")

    @functools.cached_property
    def is_empty(self) -> bool:
        """An empty column is stored as text, but has no type."""
        return all(values.null_count == len(values) for values in self._samples())

    @functools.cached_property
    def long_number(self) -> float | None:
        """One of its numbers that has more digits than a float64 keeps."""
        ends = (end for values in self._samples() for end in pc.min_max(values).as_py().values())
        return next((end for end in ends if end is not None and abs(end) >= EXACT_IN_FLOATS), None)


def common_type(columns: Sequence[TypedColumn]) -> pa.DataType | None:
    """None if no type holds all their values as they are."""
    if all(column.type == columns[0].type for column in columns):
        return columns[0].type
    filled = [column for column in columns if not column.is_empty] or columns[:1]
    if all(column.type == filled[0].type for column in filled):
        return filled[0].type
    joined = _JOINED.get(frozenset(column.kind for column in filled))
    if joined == pa.float64() and any(pa.types.is_integer(one.type) and one.long_number for one in filled):
        return None
    return joined


def described(column: TypedColumn) -> str:
    """What a column holds, and for whole numbers why fractions may not join them."""
    if pa.types.is_integer(column.type) and column.long_number:
        return f"whole numbers such as {column.long_number}, which would lose digits beside fractions"
    return column.kind


def converted(values: Any, kind: pa.DataType) -> Any:
    """The values in the type that `common_type` gave."""
    if values.type == kind:
        return values
    if values.null_count < len(values):
        return values.cast(kind)
    nulls = pa.nulls(len(values), kind)
    return pa.chunked_array([nulls]) if isinstance(values, pa.ChunkedArray) else nulls


def _extremes(dataset: Dataset, name: str) -> Iterable[Any]:
    bounds = index.bounds(dataset, [name])
    if name not in dataset.columns.of_tokens and f"low.{name}" in bounds.column_names:
        return [bounds[f"low.{name}"], bounds[f"high.{name}"]]
    return _values(dataset, name, range(dataset.record.parts))


def _values(dataset: Dataset, name: str, parts: Sequence[int]) -> Iterator[Any]:
    if name not in dataset.columns.of_tokens:
        return (table[name] for table in dataset.tables(parts, [name]))
    field = token_field(name)
    return (pc.list_flatten(table[field]) for table in dataset.tables(parts, [field]))
