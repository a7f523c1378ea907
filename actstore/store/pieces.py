"""A piece: the chosen rows of the sequences that start in one part, and their columns.

Cutting at sequences, not at shards, means that no sequence is split between two pieces.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from actstore.stats import Integers
from actstore.store.dataset import Dataset
from actstore.store.layout import REPAIR, VOCABULARY_KEY, ModelRecord
from actstore.store.storage import Storage
from actstore.store.tables import read_table

TOKEN_COLUMNS = ("position", "token", "token_id")
OWN_COLUMNS = ("sequence", *TOKEN_COLUMNS, "document", "text")
NO_POSITION = -1  # of a row that stands for a whole sequence

_BEFORE, _AFTER = 8, 4  # tokens of context; a causal model has seen only those before


@dataclass(frozen=True)
class Piece:
    dataset: Dataset
    sequences: pa.Table  # every sequence that starts in the part
    stored: Integers  # the stored rows to read, ascending
    owners: Integers  # for each row of the piece, its sequence's index in `sequences`
    positions: Integers  # for each row of the piece
    sizes: Integers | None = None  # if the rows are means: how many of `stored` go into each

    @classmethod
    def load(cls, dataset: Dataset, part: int, columns: Sequence[str] = ()) -> Piece:
        """Every row of the sequences that start in `part`, able to give the named columns."""
        needed = {"token_ids" if name in ("token", "token_id") else name for name in columns}
        table = dataset.sequences(
            part, sorted(needed - {"position", "dataset"} | {"sequence", "first_row", "token_count"})
        )
        return cls.of(dataset, table)

    @classmethod
    def of(cls, dataset: Dataset, table: pa.Table) -> Piece:
        first_rows, counts = _numbers(table, "first_row"), _numbers(table, "token_count")
        owners = np.arange(len(table))
        if not dataset.record.per_token:
            positions = counts - 1 if dataset.record.pooling == "last" else np.full(len(table), NO_POSITION)
            return cls(dataset, table, first_rows, owners, positions)
        owners = np.repeat(owners, counts)
        positions = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
        return cls(dataset, table, first_rows[owners] + positions, owners, positions)

    def __len__(self) -> int:
        return len(self.owners)

    @property
    def sequence_numbers(self) -> Integers:
        return _numbers(self.sequences, "sequence")[self.owners]

    def in_context(self) -> list[str | None]:
        """Each row's token among its neighbours: 'the old [[wizard]] smiled'. The piece must have its tokens."""
        if self.sequences["token_ids"].null_count:
            return [None] * len(self)
        words = vocabulary(self.dataset.storage, self.dataset.model)

        def around(owner: int, position: int) -> str:
            start = max(position - _BEFORE, 0)
            tokens = words.take(self.sequences["token_ids"][owner].values[start : position + _AFTER + 1]).to_pylist()
            tokens[position - start] = f"[[{tokens[position - start]}]]"
            return "".join(tokens)

        return list(map(around, self.owners.tolist(), self.positions.tolist()))

    def keep(self, mask: NDArray[np.bool_]) -> Piece:
        stored = self.stored[mask if self.sizes is None else np.repeat(mask, self.sizes)]
        sizes = None if self.sizes is None else self.sizes[mask]
        return Piece(self.dataset, self.sequences, stored, self.owners[mask], self.positions[mask], sizes)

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
            return self.keep(evaluate(predicate, self.table(columns)))
        # Judging each sequence once spares a copy of its text for every token.
        owners = np.arange(len(self.sequences))
        whole = dataclasses.replace(self, owners=owners, positions=np.full(len(owners), NO_POSITION))
        return self.keep(evaluate(predicate, whole.table(columns or ["sequence"]))[self.owners])

    def table(self, columns: Sequence[str], share_texts: bool = False) -> pa.Table:
        """The named columns, a value for each row. `share_texts` holds each text once, in a dictionary."""
        return pa.table(
            {name: self._texts() if name == "text" and share_texts else self._column(name) for name in columns}
        )

    def _texts(self) -> pa.Array:
        present, owners = np.unique(self.owners, return_inverse=True)
        return self.sequences["text"].take(present).combine_chunks().dictionary_encode().take(owners)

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
            return vocabulary(self.dataset.storage, self.dataset.model).take(ids)
        if name == "dataset":
            return pa.repeat(self.dataset.name, len(self))
        return self.sequences[name].take(self.owners)


def _numbers(table: pa.Table, name: str) -> Integers:
    return np.asarray(table[name], dtype=np.int64)


@functools.lru_cache(maxsize=4)
def vocabulary(storage: Storage, model: ModelRecord) -> pa.Array:
    """Each token as text, by id. `model` is there for the cache: a folder may be reused for another."""
    return read_table(storage, VOCABULARY_KEY, ["token"], advice=REPAIR)["token"].combine_chunks()
