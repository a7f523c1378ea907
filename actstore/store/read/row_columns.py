"""The columns of some rows, from the table of their sequences. Stored rows and new texts both get theirs here."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actstore.stats import Flags, Integers
from actstore.store.format.column_types import converted
from actstore.store.format.columns import SPANS, Columns
from actstore.store.format.layout import token_field
from actstore.store.format.vocabulary import Vocabulary
from actstore.store.read.characters import character_spans

NO_POSITION = -1  # of a row that stands for many tokens


@dataclass(frozen=True)
class RowColumns:
    sequences: pa.Table
    owners: Integers  # for each row, its sequence's index in `sequences`
    positions: Integers
    names: Columns
    vocabulary: Callable[[], Vocabulary] | None  # None for imported rows, which have no tokens
    first_position: int = 0
    computed: Mapping[str, Callable[[], pa.Array]] = field(default_factory=dict)  # columns that the table lacks
    types: Mapping[str, pa.DataType] = field(default_factory=dict)  # that columns are to have in a union

    def table(self, columns: Sequence[str], shared: Collection[str] = ()) -> pa.Table:
        """The named columns. The `shared` ones hold each sequence's value once, in a dictionary."""
        return pa.table({name: self._shared(name) if name in shared else self.column(name) for name in columns})

    def column(self, name: str) -> Any:
        if self.names.is_of_tokens(name):
            return self._typed(name, self._of_tokens(name))
        return self._of_sequences(name).take(self.owners)

    def passing(self, predicate: str, columns: Sequence[str]) -> Flags:
        """Which rows pass a filter that reads these columns."""
        from actstore.store.read.filters import evaluate  # DuckDB is slow to import

        if any(map(self.names.is_of_tokens, columns)):
            return evaluate(predicate, self.table(columns, shared=self.texts_among(columns)))
        return self.passing_sequences(predicate, columns)[self.owners]

    def passing_sequences(self, predicate: str, columns: Sequence[str]) -> Flags:
        """Which of `sequences` pass a filter that reads no column of tokens."""
        from actstore.store.read.filters import evaluate

        return evaluate(predicate, pa.table({name: self._of_sequences(name) for name in columns or ["token_count"]}))

    def texts_among(self, columns: Sequence[str]) -> list[str]:
        """Those of the columns that hold a text for each sequence."""
        types = {field.name: field.type for field in self.sequences.schema} | dict(self.types)
        texts = [name for name in columns if types.get(name) in (pa.string(), pa.large_string())]
        return [name for name in texts if not self.names.is_of_tokens(name)]

    def in_context(self) -> list[str | None]:
        """Each row's token among its neighbours: 'the old [[wizard]] smiled'. It needs `token` and `text`."""
        if self.vocabulary is None:
            return [None] * len(self.owners)
        words = self.vocabulary()
        return [
            context
            for ids, text, positions in self._by_sequence()
            for context in words.in_context(ids, text, positions)
        ]

    def token_bytes(self) -> list[bytes]:
        """Each row's token exactly, even if it is only part of a character. It needs `token` and `text`."""
        assert self.vocabulary is not None
        words = self.vocabulary()
        return [
            words.spell(ids, text, at, at + 1)[0] for ids, text, positions in self._by_sequence() for at in positions
        ]

    @functools.cached_property
    def spans(self) -> list[pa.Array]:
        """Each row's first character, and the one after its last. It needs `token` and `text`."""
        if self.vocabulary is None or (self.positions == NO_POSITION).all():
            return [pa.nulls(len(self.owners), pa.int32())] * 2
        used, owners = np.unique(self.owners, return_inverse=True)
        sequences = self.sequences.take(used)
        counts = numbers(sequences, "token_count")
        tokens = (np.cumsum(counts) - counts)[owners] + self.positions
        needed = np.zeros(len(used), np.int64)
        np.maximum.at(needed, owners, self.positions + 1)
        return [ends.take(tokens) for ends in character_spans(self.vocabulary(), sequences, needed)]

    def _by_sequence(self) -> Iterator[tuple[pa.Array, pa.Scalar | None, list[int]]]:
        """The ids and the text of each run of rows of one sequence, and their positions."""
        ids = self.sequences["token_ids"]
        texts = self.sequences["text"] if "text" in self.sequences.column_names else None
        starts = np.flatnonzero(np.diff(self.owners, prepend=-1))
        for owner, positions in zip(self.owners[starts].tolist(), np.split(self.positions, starts[1:]), strict=False):
            yield ids[owner].values, None if texts is None else texts[owner], positions.tolist()

    def _shared(self, name: str) -> pa.Array:
        if self.names.is_of_tokens(name):  # as it may be in another dataset of a union
            return self.column(name).dictionary_encode()
        is_new = np.diff(self.owners, prepend=-1) != 0
        values = pa.chunked_array(self._of_sequences(name).take(self.owners[is_new])).combine_chunks()
        return values.dictionary_encode().take(np.cumsum(is_new) - 1)

    def _typed(self, name: str, values: Any) -> Any:
        return converted(values, self.types[name]) if name in self.types else values

    def _of_sequences(self, name: str) -> Any:
        """A value for each of `sequences`."""
        if name in self.computed:
            return pa.chunked_array([self.computed[name]()])
        if name in self.types and name not in self.names.names:
            return pa.chunked_array([pa.nulls(len(self.sequences), self.types[name])])
        values = self.sequences[name]
        if pa.types.is_dictionary(values.type):  # DuckDB wants a dictionary without nulls or repeats
            whole = values.combine_chunks()
            return pa.chunked_array([pc.dictionary_encode(whole.dictionary).take(whole.indices)])
        return self._typed(name, values)

    def _of_tokens(self, name: str) -> pa.Array:
        """A value for each row, which is NULL for a mean."""
        if name in self.computed:
            return self.computed[name]()
        if name in self.names.of_tokens:
            return self._items(token_field(name))
        if name == "position":
            return pa.array(self.positions, pa.int32(), mask=self.positions == NO_POSITION)
        if name == "from_end":
            lasts = numbers(self.sequences, "token_count") - 1 + self.first_position
            return pa.array(lasts[self.owners] - self.positions, pa.int32(), mask=self.positions == NO_POSITION)
        if name in SPANS:
            return self.spans[SPANS.index(name)]
        ids = self._items("token_ids")
        if name == "token_id":
            return ids
        if self.vocabulary is None or ids.null_count == len(ids):
            return pa.nulls(len(ids), pa.string())
        return self.vocabulary().tokens.take(ids)

    def _items(self, name: str) -> pa.Array:
        """Each row's item of a field that holds a list for each sequence."""
        lists = self.sequences[name].combine_chunks()
        unknown = (self.positions == NO_POSITION) | np.asarray(lists.is_null())[self.owners]
        indices = np.asarray(lists.offsets)[self.owners] + self.positions - self.first_position
        return lists.values.take(pa.array(indices, mask=unknown))


def numbers(table: pa.Table, name: str) -> Integers:
    return np.asarray(table[name].to_numpy(), dtype=np.int64)
