"""A piece: the chosen rows of the sequences that start in one part, and their columns.

Cutting at sequences, not at shards, means that no sequence is split between two pieces.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from actstore.hooks import LOSS
from actstore.stats import Integers
from actstore.store.format.columns import DOCUMENT_KEY, SEQUENCE_KEY, SPANS
from actstore.store.format.dataset import Dataset
from actstore.store.format.layout import POOLED, token_field
from actstore.store.format.vocabulary import vocabulary
from actstore.store.read.characters import character_spans

NO_POSITION = -1  # of a row that stands for a whole sequence
_SMALL, _JOINED = 32, 64  # rows of a small piece, and such pieces in a run


@dataclass(frozen=True)
class Membership:
    """How a dataset fits into a union: what comes before it, and the columns that it lacks or has in another type."""

    parts: int = 0
    sequences: int = 0
    documents: int = 0
    types: Mapping[str, pa.DataType] = field(default_factory=dict)


ALONE = Membership()


@dataclass(frozen=True)
class Piece:
    dataset: Dataset
    part: int  # in a union, numbered through all its datasets
    sequences: pa.Table  # every sequence that starts in the part
    stored: Integers  # the stored rows to read, ascending
    owners: Integers  # for each row of the piece, its sequence's index in `sequences`
    positions: Integers  # for each row of the piece
    membership: Membership
    sizes: Integers | None = None  # if the rows are means: how many of `stored` go into each

    @classmethod
    def of(
        cls,
        dataset: Dataset,
        part: int,
        table: pa.Table,
        skip: int = 0,
        picks: Integers | None = None,
        membership: Membership = ALONE,
    ) -> Piece:
        """The rows of these sequences, without the first `skip` tokens of each. `picks` takes only some of those."""
        first_rows, counts, record = _numbers(table, "first_row"), _numbers(table, "token_count"), dataset.record
        part += membership.parts
        if not record.per_token:
            positions = _last_positions(table) if record.pooling == "last" else np.full(len(table), NO_POSITION)
            owners = np.flatnonzero(positions != 0) if skip else np.arange(len(table))
            owners = owners if picks is None else owners[picks]
            return cls(dataset, part, table, first_rows[owners], owners, positions[owners], membership)
        ends = np.cumsum(counts - skip)
        if picks is None:
            owners = np.repeat(np.arange(len(table)), counts - skip)
            picks = np.arange(len(owners))
        else:
            owners = np.searchsorted(ends, picks, side="right")
        places = picks - (ends - counts)[owners]
        stored = first_rows[owners] + places
        return cls(dataset, part, table, stored, owners, places + record.first_position, membership)

    def __len__(self) -> int:
        return len(self.owners)

    @property
    def sequence_numbers(self) -> Integers:
        """For each row. In a union they are numbered through all its datasets, unlike the column `sequence`."""
        return (_numbers(self.sequences, "sequence") + self.membership.sequences)[self.owners]

    def keep(self, mask: NDArray[np.bool_]) -> Piece:
        stored = self.stored[mask if self.sizes is None else np.repeat(mask, self.sizes)]
        sizes = None if self.sizes is None else self.sizes[mask]
        return dataclasses.replace(
            self, stored=stored, owners=self.owners[mask], positions=self.positions[mask], sizes=sizes
        )

    def take(self, indices: Integers | slice) -> Piece:
        """Some of its rows, in the order that they have."""
        mask = np.zeros(len(self), bool)
        mask[indices] = True
        return self.keep(mask)

    def pooled(self, how: str) -> Piece:
        """One row a sequence: the last of its rows, or their mean."""
        is_last = np.diff(self.owners, append=-1) != 0
        if how == "last":
            return self.keep(is_last)
        owners, sizes = self.owners[is_last], np.diff(np.flatnonzero(is_last), prepend=-1)
        return dataclasses.replace(self, owners=owners, positions=np.full(len(owners), NO_POSITION), sizes=sizes)

    def where(self, predicate: str, columns: Sequence[str]) -> Piece:
        from actstore.store.read.filters import evaluate

        if not len(self):
            return self
        if any(map(self.dataset.columns.is_of_tokens, columns)):
            return self.keep(evaluate(predicate, self.table(columns, shared=self.texts_among(columns))))
        # Judging each sequence once spares judging it again for every token.
        values = {name: self._of_sequences(name) for name in columns or ["sequence"]}
        return self.keep(evaluate(predicate, pa.table(values))[self.owners])

    def texts_among(self, columns: Sequence[str]) -> list[str]:
        """Those of the columns that hold a text for each sequence."""
        types = {field.name: field.type for field in self.sequences.schema} | dict(self.membership.types)
        texts = [name for name in columns if types.get(name) in (pa.string(), pa.large_string())]
        return [name for name in texts if not self.dataset.columns.is_of_tokens(name)]

    def table(self, columns: Sequence[str], shared: Collection[str] = ()) -> pa.Table:
        """The named columns of each row. The `shared` ones hold each sequence's value once, in a dictionary."""
        return pa.table({name: self._shared(name) if name in shared else self._column(name) for name in columns})

    def in_context(self) -> list[str | None]:
        """Each row's token among its neighbours: 'the old [[wizard]] smiled'. The piece needs `token` and `text`."""
        if self.sequences["token_ids"].null_count:
            return [None] * len(self)
        words = vocabulary(self.dataset.storage, self.dataset.model)
        return [words.in_context(ids, text, position) for ids, text, position in self._tokens()]

    def token_bytes(self) -> list[bytes]:
        """Each row's token exactly, even if it is only part of a character. The piece needs `token` and `text`."""
        words = vocabulary(self.dataset.storage, self.dataset.model)
        return [words.spell(ids, text, position, position + 1)[0] for ids, text, position in self._tokens()]

    def _tokens(self) -> Iterator[tuple[pa.Array, pa.Scalar | None, int]]:
        for owner, position in zip(self.owners.tolist(), self.positions.tolist(), strict=True):
            text = self.sequences["text"][owner] if "text" in self.sequences.column_names else None
            yield self.sequences["token_ids"][owner].values, text, position

    def _shared(self, name: str) -> pa.Array:
        if self.dataset.columns.is_of_tokens(name):  # as it may be in another dataset of a union
            return self._column(name).dictionary_encode()
        is_new = np.diff(self.owners, prepend=-1) != 0
        values = pa.chunked_array(self._of_sequences(name).take(self.owners[is_new])).combine_chunks()
        return values.dictionary_encode().take(np.cumsum(is_new) - 1)

    def _column(self, name: str) -> Any:
        if self.dataset.columns.is_of_tokens(name):
            return self._as_in_union(name, self._of_tokens(name))
        return self._of_sequences(name).take(self.owners)

    def _as_in_union(self, name: str, values: Any) -> Any:
        kind = self.membership.types.get(name)
        return values if kind is None else values.cast(kind, safe=False)

    def _of_sequences(self, name: str) -> pa.ChunkedArray:
        """A value for each of `sequences`."""
        if name == "dataset":
            return pa.chunked_array([pa.repeat(self.dataset.name, len(self.sequences))])
        if name == SEQUENCE_KEY:
            return pa.chunked_array([_numbers(self.sequences, "sequence") + self.membership.sequences])
        if name == DOCUMENT_KEY:
            return pa.chunked_array([_numbers(self.sequences, "document") + self.membership.documents])
        if name not in self.dataset.columns.names:
            return pa.chunked_array([pa.nulls(len(self.sequences), self.membership.types[name])])
        return self._as_in_union(name, self.sequences[name])

    def _of_tokens(self, name: str) -> pa.Array:
        """A value for each row, which is NULL for a mean."""
        if name in self.dataset.columns.of_tokens:
            return self._items(token_field(name))
        if name == "position":
            return pa.array(self.positions, pa.int32(), mask=self.positions == NO_POSITION)
        if name == "from_end":
            lasts = _numbers(self.sequences, "token_count") - 1 + self.dataset.record.first_position
            return pa.array(lasts[self.owners] - self.positions, pa.int32(), mask=self.positions == NO_POSITION)
        if name in SPANS:
            return self.spans[SPANS.index(name)]
        if name == LOSS:
            return self._loss()
        ids = self._items("token_ids")
        if name == "token_id":
            return ids
        if ids.null_count == len(ids):
            return pa.nulls(len(ids), pa.string())
        return vocabulary(self.dataset.storage, self.dataset.model).tokens.take(ids)

    def _items(self, name: str) -> pa.Array:
        """Each row's item of a field that holds a list for each sequence."""
        lists = self.sequences[name].combine_chunks()
        unknown = (self.positions == NO_POSITION) | np.asarray(lists.is_null())[self.owners]
        indices = np.asarray(lists.offsets)[self.owners] + self.positions - self.dataset.record.first_position
        return lists.values.take(pa.array(indices, mask=unknown))

    @functools.cached_property
    def spans(self) -> list[pa.Array]:
        """Each row's first character, and the one after its last. The piece needs `token` and `text`."""
        if not len(self) or (self.positions == NO_POSITION).all() or self.dataset.record.is_imported:
            return [pa.nulls(len(self), pa.int32())] * 2
        owners, among = np.unique(self.owners, return_inverse=True)
        sequences, words = self.sequences.take(owners), vocabulary(self.dataset.storage, self.dataset.model)
        counts = _numbers(sequences, "token_count")
        tokens = (np.cumsum(counts) - counts)[among] + self.positions
        return [ends.take(tokens) for ends in character_spans(words, sequences)]

    def _loss(self) -> pa.Array:
        """For a mean of rows, the mean of their losses."""
        losses = self.dataset.array(LOSS).read(self.stored)[:, 0] if len(self) else np.empty(0, np.float32)
        if self.sizes is None or not len(self):
            return pa.array(losses, mask=self.positions == 0)
        starts = np.cumsum(self.sizes) - self.sizes
        counts = self.sizes - (self.stored[starts] == _numbers(self.sequences, "first_row")[self.owners])
        means = np.add.reduceat(losses, starts, dtype=np.float64) / np.maximum(counts, 1)
        return pa.array(means.astype(np.float32), mask=counts == 0)


def joined(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Runs of small pieces as one, for their columns alone. A sample has thousands, and each has a fixed cost."""
    for (_, is_small), alike in itertools.groupby(pieces, lambda piece: (piece.dataset.name, len(piece) < _SMALL)):
        if not is_small:
            yield from alike
            continue
        while some := [_without_others(piece) for piece in itertools.islice(alike, _JOINED)]:
            starts = np.cumsum([0, *(len(piece.sequences) for piece in some)])
            yield dataclasses.replace(
                some[0],
                sequences=pa.concat_tables(piece.sequences for piece in some).combine_chunks(),
                stored=np.concatenate([piece.stored for piece in some]),
                owners=np.concatenate([piece.owners + start for piece, start in zip(some, starts, strict=False)]),
                positions=np.concatenate([piece.positions for piece in some]),
                sizes=None if some[0].sizes is None else np.concatenate([np.asarray(piece.sizes) for piece in some]),
            )


def _without_others(piece: Piece) -> Piece:
    """With only the sequences that own its rows."""
    used, owners = np.unique(piece.owners, return_inverse=True)
    return dataclasses.replace(piece, sequences=piece.sequences.take(used), owners=owners)


def _numbers(table: pa.Table, name: str) -> Integers:
    return np.asarray(table[name].to_numpy(), dtype=np.int64)


def _last_positions(table: pa.Table) -> Integers:
    """Of each sequence's last token or, if only some tokens were pooled, of the last of those."""
    counts = _numbers(table, "token_count")
    if POOLED not in table.column_names:
        return counts - 1
    pooled, ends = np.flatnonzero(table[POOLED].combine_chunks().flatten()), np.cumsum(counts)
    return np.asarray(pooled[np.searchsorted(pooled, ends) - 1] - (ends - counts))
