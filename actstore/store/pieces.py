"""A piece: the chosen rows of the sequences that start in one part, and their columns.

Cutting at sequences, not at shards, means that no sequence is split between two pieces.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from actstore.stats import Integers
from actstore.store.dataset import Dataset
from actstore.store.vocabulary import vocabulary

TOKEN_COLUMNS = ("position", "token", "token_id")
OWN_COLUMNS = ("sequence", *TOKEN_COLUMNS, "document", "text")
NO_POSITION = -1  # of a row that stands for a whole sequence


def stored_columns(columns: Sequence[str]) -> list[str]:
    """The columns of a table of sequences that a piece needs, to give these columns of its rows."""
    needed = {"token_ids" if name in ("token", "token_id") else name for name in columns}
    return sorted(needed - {"position", "dataset"} | {"sequence", "first_row", "token_count"})


@dataclass(frozen=True)
class Piece:
    dataset: Dataset
    part: int
    sequences: pa.Table  # every sequence that starts in the part
    stored: Integers  # the stored rows to read, ascending
    owners: Integers  # for each row of the piece, its sequence's index in `sequences`
    positions: Integers  # for each row of the piece
    sizes: Integers | None = None  # if the rows are means: how many of `stored` go into each

    @classmethod
    def of(cls, dataset: Dataset, part: int, table: pa.Table, skip: int = 0, picks: Integers | None = None) -> Piece:
        """The rows of these sequences, without the first `skip` tokens of each. `picks` takes only some of those."""
        first_rows, counts, record = _numbers(table, "first_row"), _numbers(table, "token_count"), dataset.record
        if not record.per_token:
            positions = counts - 1 if record.pooling == "last" else np.full(len(table), NO_POSITION)
            owners = np.flatnonzero(positions != 0) if skip else np.arange(len(table))
            owners = owners if picks is None else owners[picks]
            return cls(dataset, part, table, first_rows[owners], owners, positions[owners])
        ends = np.cumsum(counts - skip)
        if picks is None:
            owners = np.repeat(np.arange(len(table)), counts - skip)
            picks = np.arange(len(owners))
        else:
            owners = np.searchsorted(ends, picks, side="right")
        places = picks - (ends - counts)[owners]
        return cls(dataset, part, table, first_rows[owners] + places, owners, places + record.first_position)

    def __len__(self) -> int:
        return len(self.owners)

    @property
    def sequence_numbers(self) -> Integers:
        return _numbers(self.sequences, "sequence")[self.owners]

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
        from actstore.store.filters import evaluate

        if not len(self):
            return self
        if set(columns) & set(TOKEN_COLUMNS):
            return self.keep(evaluate(predicate, self.table(columns, shared=self.texts_among(columns))))
        # Judging each sequence once spares judging it again for every token.
        owners = np.arange(len(self.sequences))
        whole = dataclasses.replace(self, owners=owners, positions=np.full(len(owners), NO_POSITION))
        return self.keep(evaluate(predicate, whole.table(columns or ["sequence"]))[self.owners])

    def texts_among(self, columns: Sequence[str]) -> list[str]:
        """Those of the columns that hold a text for each sequence."""
        fields = (field for field in self.sequences.schema if field.name in columns)
        return [field.name for field in fields if field.type in (pa.string(), pa.large_string())]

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
        is_new = np.diff(self.owners, prepend=-1) != 0
        values = self.sequences[name].take(self.owners[is_new]).combine_chunks()
        return values.dictionary_encode().take(np.cumsum(is_new) - 1)

    def _column(self, name: str) -> Any:
        if name == "position":
            return pa.array(self.positions, pa.int32(), mask=self.positions == NO_POSITION)
        if name == "token_id":
            lists = self.sequences["token_ids"].combine_chunks()
            unknown = (self.positions == NO_POSITION) | np.asarray(lists.is_null())[self.owners]
            return lists.values.take(pa.array(np.asarray(lists.offsets)[self.owners] + self.positions, mask=unknown))
        if name == "token":
            ids = self._column("token_id")
            if ids.null_count == len(ids):
                return pa.nulls(len(ids), pa.string())
            return vocabulary(self.dataset.storage, self.dataset.model).tokens.take(ids)
        if name == "dataset":
            return pa.repeat(self.dataset.name, len(self))
        return self.sequences[name].take(self.owners)


def _numbers(table: pa.Table, name: str) -> Integers:
    return np.asarray(table[name].to_numpy(), dtype=np.int64)
