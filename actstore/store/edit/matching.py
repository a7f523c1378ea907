"""Matching the rows of a user's table to the sequences or tokens of datasets.

The table is held in memory, and the datasets' keys pass by it a part at a time. Each distinct key of the table gets a
number, its code, and the table's rows are sorted by their codes.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from actstore.errors import UsageError, flag
from actstore.stats import Flags, Integers
from actstore.store.format.column_types import TypedColumn, converted
from actstore.store.format.dataset import Dataset
from actstore.store.format.layout import INPUT_ROW
from actstore.store.read.row_columns import numbers

INPUT_ROW_KEY = "input_row"

_EXAMPLES = 5
_NO_CODE = -1


@dataclass(frozen=True)
class MatchedPart:
    """The rows of the table that are about the sequences of one part."""

    sequences: pa.Table
    owners: Integers  # for each match, its sequence's index in `sequences`
    positions: Integers  # counted from the sequence's first stored row
    rows: Integers  # of the table


class Matcher:
    """`keys` are columns of the table. If they name tokens, one of them is `position`."""

    def __init__(self, table: pa.Table, keys: Sequence[str], datasets: Sequence[Dataset]) -> None:
        self.table = table
        self.keys = keys
        self.of_tokens = "position" in keys
        self._own = [name for name in keys if name != "position"]
        self._types = {name: _key_type(name, table[name], datasets) for name in self._own}
        self._levels: list[tuple[pd.Index, pd.Index | None]] = []
        codes = self._learn_codes()
        positions = _positions(table) if self.of_tokens else np.zeros(len(table), np.int64)
        codes[positions < 0] = _NO_CODE
        self._order = np.lexsort((positions, codes))
        self._codes = codes[self._order]
        self._positions = positions[self._order]

    def keep_distinct(self, values: Sequence[str]) -> None:
        """Keep one row for each key. Rows that have one key must have the same values."""
        is_repeat = (np.diff(self._codes) == 0) & (np.diff(self._positions) == 0) & (self._codes[1:] != _NO_CODE)
        repeats = np.flatnonzero(is_repeat) + 1
        if not len(repeats):
            return
        later, earlier = self._order[repeats], self._order[repeats - 1]
        for name in values:
            differs = _differs(self.table[name].take(later), self.table[name].take(earlier))
            if differs.any():
                raise UsageError(
                    "The keys are ambiguous: the table has several rows with different values for "
                    f"{self.examples(later[differs])}. Keep one row for each key, or add another column to "
                    f"{flag('on')}."
                )
        self._order, self._codes, self._positions = (
            np.delete(array, repeats) for array in (self._order, self._codes, self._positions)
        )

    @property
    def rows(self) -> Integers:
        """Those of the table that count."""
        return self._order

    def examples(self, rows: Integers) -> str:
        """The keys of the first few of these rows of the table."""
        return _spelled(self.table.select(self.keys).take(rows[: _EXAMPLES + 1]))

    def examples_in(self, dataset: Dataset) -> str:
        sequences = dataset.sequences(0, self._fields(dataset))
        return _spelled(pa.table(self._stored_keys(dataset, sequences[: _EXAMPLES + 1])))

    def parts(self, dataset: Dataset, fields: Sequence[str] = ()) -> Iterator[MatchedPart]:
        """The matches of each part, whose sequences also have these fields."""
        first = dataset.record.first_position if self.of_tokens else 0
        bounds = np.searchsorted(self._codes, np.arange(len(self.table) + 2))  # of the rows that have each code
        for sequences in dataset.tables(range(dataset.record.parts), [*fields, *self._fields(dataset)]):
            codes = self._codes_of(self._stored_keys(dataset, sequences))
            starts = bounds[codes]
            counts = np.where(codes == _NO_CODE, 0, bounds[codes + 1] - starts)
            owners = np.repeat(np.arange(len(sequences)), counts)
            places = np.arange(len(owners)) + (starts - (np.cumsum(counts) - counts))[owners]
            positions = self._positions[places] - first
            fits = (positions >= 0) & (positions < numbers(sequences, "token_count")[owners])
            yield MatchedPart(sequences, owners[fits], positions[fits], self._order[places[fits]])

    def require_one_sequence_a_key(self, datasets: Sequence[Dataset]) -> None:
        """A position counts within one sequence."""
        uses = np.zeros(self._codes[-1] + 1, np.int64)
        for dataset in datasets:
            for sequences in dataset.tables(range(dataset.record.parts), self._fields(dataset)):
                codes = self._codes_of(self._stored_keys(dataset, sequences))
                np.add.at(uses, codes[(codes != _NO_CODE) & (codes < len(uses))], 1)
        if len(shared := np.flatnonzero(uses > 1)):
            row = self._order[np.searchsorted(self._codes, shared[:1])]
            raise UsageError(
                f"The keys are ambiguous: there are several sequences with "
                f"{_spelled(self.table.select(self._own).take(row))}, and a position counts within one. Use "
                f"{flag('on', 'sequence,position')}."
            )

    def _fields(self, dataset: Dataset) -> list[str]:
        return [field for name in self._own if (field := key_field(dataset, name))]

    def _stored_keys(self, dataset: Dataset, sequences: pa.Table) -> dict[str, Any]:
        def values(name: str) -> Any:
            if name == "dataset":
                return pa.repeat(dataset.name, len(sequences))
            field = key_field(dataset, name)
            return sequences[field] if field else pa.nulls(len(sequences))

        return {name: values(name) for name in self._own}

    def _learn_codes(self) -> Integers:
        """Number the values of each key column, and after each column the combinations so far."""
        codes: Integers | None = None
        for name in self._own:
            values, is_null = self._comparable(name, self.table[name])
            own, level = pd.factorize(values)
            own[is_null] = _NO_CODE
            combinations = None
            if codes is not None:
                combined = _combined(codes, own, len(level))
                own, combinations = pd.factorize(combined)
                own[combined == _NO_CODE] = _NO_CODE
            self._levels.append((_index(level), None if combinations is None else _index(combinations)))
            codes = own
        assert codes is not None
        return codes

    def _codes_of(self, keys: Mapping[str, Any]) -> Integers:
        codes = np.zeros(0, np.int64)
        for name, (level, combinations) in zip(self._own, self._levels, strict=True):
            values, is_null = self._comparable(name, keys[name])
            own = np.where(is_null, _NO_CODE, level.get_indexer(_index(values)))
            if combinations is not None:
                combined = _combined(codes, own, len(level))
                own = np.where(combined == _NO_CODE, _NO_CODE, combinations.get_indexer(_index(combined)))
            codes = own
        return codes

    def _comparable(self, name: str, values: Any) -> tuple[np.ndarray[Any, Any], Flags]:
        """Keys as NumPy holds them without a change, and which are NULL."""
        kind = self._types[name]
        is_null = np.asarray(values.is_null())
        if kind == pa.large_string():
            return np.asarray(converted(values, kind).fill_null("")), is_null
        values = values.cast(kind, safe=False) if not is_null.all() else pa.nulls(len(values), kind)
        return np.asarray(values.fill_null(0)), is_null


def key_field(dataset: Dataset, name: str) -> str | None:
    """The field of the tables of sequences that holds a key, if the dataset has it."""
    if name in ("sequence", "document", "text", *dataset.columns.of_sequences):
        return name
    if name == INPUT_ROW_KEY and dataset.record.input_rows:
        return INPUT_ROW
    return "document" if name == INPUT_ROW_KEY and dataset.record.is_imported else None


def stored_keys(datasets: Sequence[Dataset], name: str) -> list[TypedColumn]:
    """A key's column in each dataset that has values in it."""
    fields = ((dataset, key_field(dataset, name)) for dataset in datasets)
    columns = (TypedColumn.stored(dataset, field) for dataset, field in fields if field)
    return [column for column in columns if column.kind != "text" or not column.is_empty]


def _key_type(name: str, given: pa.ChunkedArray, datasets: Sequence[Dataset]) -> pa.DataType:
    """Numbers are compared as numbers, and anything else by its spelling."""
    ours, theirs = stored_keys(datasets, name), TypedColumn.of(given)
    kinds = {column.kind for column in (*ours, theirs)}
    if kinds == {"whole numbers"}:
        return pa.int64()
    if kinds == {"whole numbers", "fractions"} and theirs.long_number:
        whose = "the table" if theirs.kind == "fractions" else "the dataset"
        raise UsageError(
            f"The key {name} {theirs.long_number} has more digits than a float keeps, and {whose} holds that column "
            "as floats, so it could name several texts. Keep such keys as whole numbers or as text. In pandas, a "
            "column with a missing value needs dtype='Int64'."
        )
    return pa.float64() if kinds <= {"whole numbers", "fractions"} else pa.large_string()


def _positions(table: pa.Table) -> Integers:
    try:
        return np.asarray(table["position"].cast(pa.int64()).fill_null(-1))
    except pa.ArrowException as error:
        raise UsageError(f"The table's positions must be whole numbers ({error!s:.100}). Correct them.") from None


def _index(values: np.ndarray[Any, Any]) -> pd.Index:
    """An index keeps its hash table between lookups."""
    return pd.Index(values, dtype=values.dtype)


def _combined(first: Integers, second: Integers, size: int) -> Integers:
    return np.where((first == _NO_CODE) | (second == _NO_CODE), _NO_CODE, first * size + second)


def _differs(one: pa.ChunkedArray, other: pa.ChunkedArray) -> Flags:
    unequal = np.asarray(pc.not_equal(one, other).fill_null(False), bool)
    return np.asarray(unequal | (np.asarray(one.is_null()) != np.asarray(other.is_null())))


def _spelled(keys: pa.Table) -> str:
    def shown(value: Any) -> object:
        return f"{value!r:.60}" if isinstance(value, str) else "empty" if value is None else value

    each = (" and ".join(f"{name} {shown(value)}" for name, value in row.items()) for row in keys.to_pylist())
    distinct = list(dict.fromkeys(each))
    return "; ".join(itertools.islice(distinct, _EXAMPLES)) + ("; and others" if len(distinct) > _EXAMPLES else "")
