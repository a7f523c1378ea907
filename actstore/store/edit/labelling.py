"""The values of an annotation: the table's for the rows that it names, and for the others those that they had."""

import functools
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actstore.errors import UsageError
from actstore.stats import Flags, Integers
from actstore.store.edit.matching import MatchedPart, Matcher
from actstore.store.format.column_types import TypedColumn, common_type, converted, described
from actstore.store.format.dataset import Dataset
from actstore.store.format.layout import token_field
from actstore.store.read.row_columns import numbers

_COPIED_BYTES = 4 << 20  # in a part, long strings that would fill more than this are shared and not copied
_LONG_STRING = 256


class _Survey(NamedTuple):
    reached: int
    used: Flags
    digests: dict[str, str]


@dataclass(frozen=True)
class Labelling:
    """Some columns of a table, as they apply to one dataset. Nothing is written."""

    dataset: Dataset
    matcher: Matcher
    names: Sequence[str]

    @property
    def fields(self) -> list[str]:
        return list(map(self._field, self.names))

    @property
    def total(self) -> int:
        """The tokens or the sequences that could get a value."""
        return self.dataset.record.tokens if self.matcher.of_tokens else self.dataset.record.sequences

    @property
    def reached(self) -> int:
        return self._matches.reached

    @property
    def used_rows(self) -> Flags:
        """Which rows of the table are about this dataset."""
        return self._matches.used

    @property
    def digests(self) -> dict[str, str]:
        """Of each field's type and values. Working them out meets every fault that writing would meet."""
        return self._with_digests.digests

    def tables(self) -> Iterator[pa.Table]:
        """The annotation's table for each part."""
        return map(self._table, self._parts())

    def _parts(self) -> Iterator[MatchedPart]:
        return self.matcher.parts(self.dataset, list(map(self._field, self._kept)))

    def _table(self, part: MatchedPart) -> pa.Table:
        columns = {self._field(name): self._column(name, part) for name in self.names}
        return pa.table({"sequence": part.sequences["sequence"], **columns})

    def _field(self, name: str) -> str:
        return token_field(name) if self.matcher.of_tokens else name

    @functools.cached_property
    def _matches(self) -> _Survey:
        """The values of a correction depend on what is matched. Otherwise one pass finds both."""
        return self._survey(self.matcher.parts(self.dataset), []) if self._existing else self._with_digests

    @functools.cached_property
    def _with_digests(self) -> _Survey:
        return self._survey(self._parts(), self.fields)

    def _survey(self, parts: Iterator[MatchedPart], digested: Sequence[str]) -> _Survey:
        reached = 0
        used = np.zeros(len(self.matcher.table), bool)
        hashes = {field: _ValuesHash() for field in digested}
        for part in parts:
            reached += len(part.rows)
            used[part.rows] = True
            if hashes:
                table = self._table(part)
                for field, digest in hashes.items():
                    digest.add(pc.list_flatten(table[field]) if self.matcher.of_tokens else table[field])
        return _Survey(reached, used, {field: digest.value() for field, digest in hashes.items()})

    @property
    def _existing(self) -> list[str]:
        columns = self.dataset.columns
        return [name for name in self.names if name in (*columns.of_tokens, *columns.of_sequences)]

    @functools.cached_property
    def _kept(self) -> list[str]:
        """The columns that keep some of their values. Of the others nothing is read, so they may be damaged."""
        return [name for name in self._existing if self.reached < self.total]

    @functools.cached_property
    def _types(self) -> dict[str, pa.DataType]:
        return {
            name: self._corrected_type(name) if name in self._kept else self.matcher.table[name].type
            for name in self.names
        }

    def _corrected_type(self, name: str) -> pa.DataType:
        values = self.matcher.table[name].filter(self.used_rows)
        old, new = TypedColumn.stored(self.dataset, name), TypedColumn.of(values)
        has = f"In {self.dataset.name!r}, the column {name!r} holds"
        if (old.kind, new.kind) == ("whole numbers", "fractions") and not (old.is_empty or new.is_empty):
            if new.long_number:
                raise UsageError(
                    f"{has} whole numbers, and the table gives {new.long_number} as a float, which has lost digits. "
                    "Write it as a whole number. In pandas, a column with a missing value needs dtype='Int64'."
                )
            if pc.all(pc.equal(pc.floor(values), values)).as_py():
                return pa.int64()
        if (old.kind, new.kind) == ("text", "whole numbers") and not old.is_empty:
            return old.type
        if (kind := common_type([old, new])) is None:
            raise UsageError(
                f"{has} {described(old)}, and the table replaces only some of its values, with {described(new)}. "
                "Give values of the same type, or a value for every row."
            )
        return kind

    def _column(self, name: str, part: MatchedPart) -> Any:
        sequences, kind = part.sequences, self._types[name]
        counts = numbers(sequences, "token_count") if self.matcher.of_tokens else np.ones(len(sequences), np.int64)
        offsets = np.append(0, np.cumsum(counts))
        old = pa.nulls(offsets[-1], kind)
        if name in self._kept:
            old = sequences[self._field(name)].combine_chunks()
            old = _flat(old, counts, offsets) if self.matcher.of_tokens else old
        rows, uses = np.unique(part.rows, return_inverse=True)
        new = self.matcher.table[name].take(rows).combine_chunks()
        picks = np.arange(len(old))
        picks[offsets[part.owners] + part.positions] = len(old) + uses
        both = pa.concat_arrays([converted(old, kind), converted(new, kind)])
        return (
            pa.LargeListArray.from_arrays(offsets, both.take(picks)) if self.matcher.of_tokens else _taken(both, picks)
        )


def _flat(lists: pa.Array, counts: Integers, offsets: Integers) -> pa.Array:
    """An item for each token, even where a sequence has no list."""
    indices = np.arange(offsets[-1]) + np.repeat(np.asarray(lists.offsets)[:-1] - offsets[:-1], counts)
    return lists.values.take(pa.array(indices, mask=np.repeat(np.asarray(lists.is_null()), counts)))


def _is_text(values: Any) -> bool:
    return values.type in (pa.string(), pa.large_string())


def _taken(values: pa.Array, picks: Integers) -> Any:
    """`values.take(picks)`. A long string that many rows have, as a book's notes are for its windows, is held once."""
    size = np.asarray(pc.binary_length(values).fill_null(0))[picks].sum() if _is_text(values) else 0
    if size <= max(_COPIED_BYTES, _LONG_STRING * len(picks)):
        return values.take(picks)
    return pa.chunked_array([values[pick : pick + 1] for pick in picks.tolist()])


class _ValuesHash:
    """A digest of a column's values, however they are cut into arrays and whatever lies under their NULLs."""

    def __init__(self) -> None:
        self._type = ""
        self._sizes = hashlib.sha256()  # of each value; -1 stands for NULL
        self._bytes = hashlib.sha256()

    def add(self, column: pa.ChunkedArray) -> None:
        self._type = str(column.type).removeprefix("large_")
        sizes = pc.binary_length(column) if _is_text(column) else pc.if_else(column.is_valid(), 0, None)
        self._sizes.update(np.ascontiguousarray(sizes.fill_null(-1), "<i8").data)
        for chunk in column.chunks:
            present = chunk.drop_null() if chunk.null_count else chunk
            if len(present):
                self._bytes.update(_string_bytes(present) if _is_text(present) else np.asarray(present).tobytes())

    def value(self) -> str:
        return hashlib.sha256(self._type.encode() + self._sizes.digest() + self._bytes.digest()).hexdigest()[:16]


def _string_bytes(strings: pa.Array) -> Any:
    _, offsets, content = strings.buffers()
    ends = np.frombuffer(offsets, np.int32 if strings.type == pa.string() else np.int64)
    return content[int(ends[strings.offset]) : int(ends[strings.offset + len(strings)])]
