"""The rows that a view picks from one dataset, before sampling. The index says which parts to look at."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from actstore.errors import UsageError, message_of
from actstore.stats import Integers
from actstore.store.format import index
from actstore.store.format.dataset import Dataset
from actstore.store.read.pieces import Membership, Piece
from actstore.store.read.steps import View

Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Member:
    """Parts are numbered within the dataset."""

    dataset: Dataset
    membership: Membership
    view: View
    filters: Mapping[str, Sequence[str]]  # the columns that each reads

    def check(self) -> None:
        """Refuse a view that the dataset cannot give, so that a mistake shows at once."""
        record, view, name = self.dataset.record, self.view, repr(self.dataset.name)
        if view.filters or view.pool or view.sample:
            self.require_rows()
        if view.pool and record.pooling not in (None, "pooled", view.pool):
            raise UsageError(
                f"{name} was extracted with --keep {record.keep}, so it cannot give --pool {view.pool}. "
                "Extract it under another name with --keep all."
            )
        if view.keep_first and record.pooling == "mean" and not record.mean_has_first:
            raise UsageError(
                f"The means of {name} were taken without position 0. Drop --keep-first, or extract it under "
                "another name with --keep-first."
            )
        if view.filters:
            try:
                self._filtered(self._whole(0, next(self.tables([0]))))
            except UsageError as error:
                raise UsageError(f"{record.name}: {message_of(error)}") from None

    def require_rows(self) -> None:
        if not self.dataset.record.has_rows:
            raise UsageError(
                f"{self.dataset.name!r} was extracted with --keep stats, and this needs rows. It can give the "
                "cosine bias, spectra and mean vectors of all its tokens; for more, extract with --keep all."
            )

    @property
    def filter_columns(self) -> list[str]:
        return list(dict.fromkeys(name for names in self.filters.values() for name in names))

    @functools.cached_property
    def _outlook(self) -> tuple[Flags, Flags]:
        some, every = np.ones((2, self.dataset.record.parts), bool)
        if self.dataset.record.parts == 1:
            return some, every & (not self.filters)
        for predicate, names in self.filters.items():
            from actstore.store.read.pruning import outcomes  # DuckDB is slow to import

            as_stored = [name for name in names if name not in self.membership.types]
            judged = outcomes(predicate, index.bounds(self.dataset, as_stored))
            some, every = some & judged.true, every & judged.true & judged.certain
        return some, every

    @property
    def may_pass(self) -> Flags:
        """The parts in which some row may pass the filters."""
        return self._outlook[0]

    @property
    def passes_whole(self) -> Flags:
        """The parts whose pieces no filter takes a row from."""
        return self._outlook[1]

    def in_doubt(self) -> list[int]:
        """The parts whose tables must be read to know which of their rows pass."""
        return [int(part) for part in np.flatnonzero(self.may_pass & ~self.passes_whole)]

    def tables(self, parts: Sequence[int], columns: Sequence[str] = ()) -> Iterator[pa.Table]:
        dataset = self.dataset
        return dataset.tables(parts, dataset.columns.fields([*columns, *self.filter_columns]))

    def piece(self, part: int, table: pa.Table, picks: Integers | None = None) -> Piece:
        """A part's rows, or only those at the indices `picks`."""
        pool = self.view.pool if self.dataset.record.per_token else None
        if self.passes_whole[part] and not pool:  # the other rows need not even be listed
            return self._whole(part, table, picks)
        piece = self._whole(part, table)
        piece = piece if self.passes_whole[part] else self._filtered(piece)
        piece = piece.pooled(pool) if pool else piece
        return piece if picks is None else piece.take(picks)

    def counts(self) -> Integers:
        """The rows in each part's piece."""
        counts, doubtful = np.zeros(self.dataset.record.parts, np.int64), self.in_doubt()
        if self.passes_whole.any():
            counts += self.passes_whole * index.row_counts(self.dataset, self.view.drops_first, bool(self.view.pool))
        for part, table in zip(doubtful, self.tables(doubtful), strict=True):
            counts[part] = len(self.piece(part, table))
        return counts

    def _whole(self, part: int, table: pa.Table, picks: Integers | None = None) -> Piece:
        skip = self.view.drops_first and self.dataset.record.has_position_zero
        return Piece.of(self.dataset, part, table, int(skip), picks, self.membership)

    def _filtered(self, piece: Piece) -> Piece:
        for predicate, names in self.filters.items():
            piece = piece.where(predicate, names)
        return piece
