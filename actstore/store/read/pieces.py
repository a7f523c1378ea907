"""What flows through a selection: a piece says which rows, and a block holds their values.

A piece has the selected rows of the sequences that start in one part. Cutting at sequences, and not at shards, means
that no sequence is split between two pieces.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from actstore.hooks import LOSS
from actstore.stats import Flags, Integers
from actstore.store.format import index
from actstore.store.format.columns import DOCUMENT_KEY, SEQUENCE_KEY
from actstore.store.format.dataset import Dataset
from actstore.store.format.layout import POOLED
from actstore.store.format.vocabulary import vocabulary
from actstore.store.read.members import Member
from actstore.store.read.row_columns import NO_POSITION, RowColumns, numbers

_FEWEST_ROWS = 2048  # smaller pieces, such as a sample's, are joined: most work costs much the same for one row


@dataclass(frozen=True)
class Block:
    """Some thousands of a selection's rows at one hook."""

    hook: str
    rows: NDArray[Any]  # (rows, width)
    piece: Piece  # which rows these are

    @property
    def positions(self) -> Integers:
        return self.piece.positions

    @property
    def sequences(self) -> Integers:
        return self.piece.sequence_numbers


@dataclass(frozen=True)
class Piece:
    member: Member
    part: int  # numbered through the union
    stored: Integers  # the dataset's rows that it is made of, ascending
    table: pa.Table | None = None  # of their sequences, if it has been read
    pool: str | None = None  # how several stored rows become one row
    groups: Integers | None = None  # if they do: for each stored row, a number that those of one row share
    per: str | None = None  # the column that they were grouped by, if not by sequence alone

    @classmethod
    def whole(cls, member: Member, part: int, table: pa.Table) -> Piece:
        """Every stored row of the sequences that start in a part."""
        start = table["first_row"][0].as_py() if len(table) else 0
        count = int(numbers(table, "token_count").sum()) if member.dataset.record.per_token else len(table)
        return cls(member, part, np.arange(start, start + count), table)

    @property
    def dataset(self) -> Dataset:
        return self.member.dataset

    def __len__(self) -> int:
        return len(self.leaders)

    # Its rows

    @functools.cached_property
    def _grouping(self) -> tuple[Integers, Integers]:
        """For each row, the stored row that stands for it, and for each stored row, the row that it goes into."""
        assert self.groups is not None
        step = -1 if self.pool == "last" else 1
        groups = self.groups[::step]
        starts = np.flatnonzero(np.diff(groups, prepend=-1))  # of each run of one group
        _, firsts, group_of_run = np.unique(groups[starts], return_index=True, return_inverse=True)
        leaders = self.stored[::step][starts[firsts]]
        order = np.argsort(leaders)
        row_of_run = np.argsort(order)[group_of_run]
        return leaders[order], np.repeat(row_of_run, np.diff(starts, append=len(groups)))[::step]

    @property
    def leaders(self) -> Integers:
        """A stored row for each row: itself, or the last or the first of those that are pooled."""
        return self.stored if self.groups is None else self._grouping[0]

    @property
    def targets(self) -> Integers:
        """For each stored row, the index of the row that it goes into."""
        return np.arange(len(self.stored)) if self.groups is None else self._grouping[1]

    @property
    def is_averaged(self) -> bool:
        """Whether a row's values come from several stored rows."""
        return self.pool not in (None, "last")

    @property
    def row_numbers(self) -> Integers:
        """A number for each row that no other row of the selection has. It ascends, also through a union."""
        return self.leaders + self.member.first_row

    @functools.cached_property
    def sequences(self) -> pa.Table:
        """A table that has the sequences of its rows, in order."""
        if self.table is not None:
            return self.table
        parts = np.unique(np.searchsorted(index.row_starts(self.dataset), self.stored, side="right") - 1)
        return pa.concat_tables(self.dataset.tables(parts.tolist() or [0]))

    @functools.cached_property
    def first_rows(self) -> Integers:
        """The first stored row of each of `sequences`."""
        return numbers(self.sequences, "first_row")

    @functools.cached_property
    def owners(self) -> Integers:
        """For each row, its sequence's index in `sequences`."""
        counts = np.diff(np.searchsorted(self.leaders, self.first_rows), append=len(self))
        return np.repeat(np.arange(len(counts)), counts)

    @functools.cached_property
    def positions(self) -> Integers:
        record = self.dataset.record
        if self.is_averaged or record.pooling not in (None, "last"):
            return np.full(len(self), NO_POSITION)
        if record.pooling == "last":
            return _last_positions(self.sequences)[self.owners]
        return self.leaders - self.first_rows[self.owners] + record.first_position

    @property
    def sequence_numbers(self) -> Integers:
        """For each row. In a union they are numbered through all its datasets, unlike the column `sequence`."""
        return self._sequence_keys()[self.owners]

    # Other pieces

    def keep(self, rows: Flags) -> Piece:
        """The rows that are marked."""
        return self.keep_stored(rows if self.groups is None else rows[self.targets])

    def keep_stored(self, stored: Flags | Integers | slice) -> Piece:
        """Made of only these of its stored rows. A pooled row that loses all of its own is gone."""
        groups = None if self.groups is None else self.groups[stored]
        return Piece(self.member, self.part, self.stored[stored], self.table, self.pool, groups, self.per)

    def take(self, indices: Integers | slice) -> Piece:
        """The rows at these ascending indices."""
        if self.groups is None:
            return self.keep_stored(indices)
        marks = np.zeros(len(self), bool)
        marks[indices] = True
        return self.keep(marks)

    def unpooled(self) -> Piece:
        """With a row for each stored row."""
        return self if self.groups is None else Piece(self.member, self.part, self.stored, self.table)

    def once_each(self) -> Piece:
        """With one row for each sequence."""
        return self.keep(np.diff(self.owners, prepend=-1) != 0)

    def needed(self) -> Piece:
        """Without the stored rows whose values do not count, which are all but the last under `pool="last"`."""
        return Piece(self.member, self.part, self.leaders, self.table) if self.pool == "last" else self

    def cut(self, most: int) -> Iterator[Piece]:
        """Pieces of up to `most` stored rows. Each has whole rows, or else some of the stored rows of one row."""
        if self.groups is None:
            yield from (self.take(slice(start, start + most)) for start in range(0, len(self), most))
            return
        ends = np.cumsum(np.bincount(self.targets))
        start = 0
        while start < len(self):
            done = ends[start - 1] if start else 0
            stop = max(int(np.searchsorted(ends, done + most, side="right")), start + 1)
            rows = self.take(slice(start, stop))
            yield from (rows.keep_stored(slice(first, first + most)) for first in range(0, len(rows.stored), most))
            start = stop

    # Its columns

    @property  # if the piece kept them, the two would refer to each other, and outlast their use
    def columns(self) -> RowColumns:
        """The columns that the piece was asked to have."""
        dataset = self.dataset
        computed: dict[str, Callable[[], pa.Array]] = {
            "dataset": lambda: pa.repeat(dataset.name, len(self.sequences)),
            SEQUENCE_KEY: lambda: pa.array(self._sequence_keys()),
            DOCUMENT_KEY: lambda: pa.array(numbers(self.sequences, "document") + self.member.first_document),
        }
        if LOSS in dataset.columns.derived:
            computed[LOSS] = self._losses
        if self.per and self.is_averaged:
            shared = {*dataset.columns.of_tokens, self.per} - {LOSS}
            computed |= {
                name: functools.partial(self._agreed, name) for name in filter(dataset.columns.is_of_tokens, shared)
            }
        return RowColumns(
            self.sequences,
            self.owners,
            self.positions,
            dataset.columns,
            None if dataset.record.is_imported else functools.partial(vocabulary, dataset.storage, dataset.model),
            dataset.record.first_position,
            computed,
            self.member.types,
        )

    def _sequence_keys(self) -> Integers:
        return numbers(self.sequences, "sequence") + self.member.first_sequence

    def _agreed(self, name: str) -> pa.Array:
        """For each pooled row, the value of a column that all its tokens have, or else NULL."""
        values = pa.chunked_array(self.unpooled().columns.column(name)).combine_chunks()
        codes = np.asarray(pc.dictionary_encode(values).indices.fill_null(-1))
        leaders = np.searchsorted(self.stored, self.leaders)
        differs = np.bincount(self.targets, codes != codes[leaders][self.targets], len(self)) > 0
        return values.take(pa.array(leaders, mask=differs))

    def _losses(self) -> pa.Array:
        """For a pooled row, the mean of its tokens' losses. Position 0 has none."""
        piece = self.needed()
        losses = self.dataset.array(LOSS).read(piece.stored)[:, 0]
        stored = piece.unpooled()
        is_mean = self.dataset.record.pooling == "mean"
        weights = pooled_counts(stored, without_first=True) if is_mean else stored.positions != 0
        counts = np.bincount(piece.targets, weights, len(piece))
        means = np.bincount(piece.targets, losses * weights, len(piece)) / np.maximum(counts, 1)
        return pa.array(means.astype(np.float32), mask=counts == 0)


def joined(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """The same rows, with each run of small pieces of one dataset as one piece."""
    for _, alike in itertools.groupby(pieces, lambda piece: piece.dataset.name):
        held: list[Piece] = []
        count = 0
        for piece in alike:
            count += len(piece.stored)
            is_alone = not held and count >= _FEWEST_ROWS
            held.append(piece if is_alone else _without_other_sequences(piece))
            if count >= _FEWEST_ROWS:
                yield one_piece(held)
                held = []
                count = 0
        if held:
            yield one_piece(held)


def _without_other_sequences(piece: Piece) -> Piece:
    if piece.table is None:
        return piece
    counts = np.diff(np.searchsorted(piece.stored, piece.first_rows), append=len(piece.stored))
    return dataclasses.replace(piece, table=piece.table.take(np.flatnonzero(counts)))


def one_piece(pieces: list[Piece]) -> Piece:
    first = pieces[0]
    if len(pieces) == 1:
        return first
    return dataclasses.replace(
        first,
        stored=np.concatenate([piece.stored for piece in pieces]),
        table=None if first.table is None else pa.concat_tables(piece.table for piece in pieces).combine_chunks(),
        groups=None if first.groups is None else np.concatenate([np.asarray(piece.groups) for piece in pieces]),
    )


def pooled_counts(piece: Piece, without_first: bool = False) -> Integers:
    """For each stored mean, how many tokens were pooled, massive ones too."""
    record = piece.dataset.record
    counts = numbers(piece.sequences, "token_count")
    if record.pools_some:
        passed = np.asarray(piece.sequences[POOLED].combine_chunks().flatten())
        starts = np.cumsum(counts) - counts
        counts = np.add.reduceat(passed, starts, dtype=np.int64) - (passed[starts] & without_first)
    elif without_first or not record.mean_has_first:
        counts = counts - 1
    return counts[piece.owners]


def _last_positions(table: pa.Table) -> Integers:
    """Of each sequence's last token or, if only some tokens were pooled, of the last of those."""
    counts = numbers(table, "token_count")
    if POOLED not in table.column_names:
        return counts - 1
    pooled = np.flatnonzero(table[POOLED].combine_chunks().flatten())
    ends = np.cumsum(counts)
    return np.asarray(pooled[np.searchsorted(pooled, ends) - 1] - (ends - counts))
