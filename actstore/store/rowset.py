"""The rows that a view picks from a dataset, a piece at a time. The index says which parts to look at."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from actstore.errors import UsageError, message_of
from actstore.stats import Integers
from actstore.store import index
from actstore.store.dataset import Dataset
from actstore.store.pieces import OWN_COLUMNS, Piece, stored_columns

Pool = Literal["last", "mean"]
Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class View:
    """Which rows a selection has. Its steps apply in the order of the fields."""

    filters: tuple[str, ...] = ()
    drop_first: bool = False  # set by analyses, scores and batches; pooling always drops position 0
    keep_first: bool = False  # overrides both
    pool: Pool | None = None
    sample: int | None = None
    seed: int = 0
    center_rows: bool = False

    @property
    def drops_first(self) -> bool:
        return (self.drop_first or self.pool is not None) and not self.keep_first


@dataclass(frozen=True)
class RowSet:
    dataset: Dataset
    view: View = dataclasses.field(default_factory=View)

    def __post_init__(self) -> None:
        dataset, record, view, name = self.dataset, self.dataset.record, self.view, repr(self.dataset.name)
        if not record.has_rows and (view.filters or view.pool or view.sample):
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
                self._filtered(self._whole(0, dataset.sequences(0, self._needed(()))))  # so that a mistake shows now
            except UsageError as error:
                raise UsageError(f"{record.name}: {message_of(error)}") from None

    def require_rows(self) -> None:
        if not self.dataset.record.has_rows:
            raise UsageError(
                f"{self.dataset.name!r} was extracted with --keep stats, and this needs rows. It can give the "
                "cosine bias, spectra and mean vectors of all its tokens; for more, extract with --keep all."
            )

    @property
    def columns(self) -> list[str]:
        return [*OWN_COLUMNS, *self.dataset.record.columns]

    @property
    def per_token(self) -> bool:
        return self.dataset.record.per_token and self.view.pool is None

    @property
    def is_averaged(self) -> bool:
        """Whether a row is a mean of stored rows."""
        return self.dataset.record.per_token and self.view.pool == "mean"

    @functools.cached_property
    def _filter_columns(self) -> dict[str, list[str]]:
        if not self.view.filters:
            return {}
        from actstore.store.filters import columns_of  # DuckDB is slow to import

        return {predicate: columns_of(predicate, [*self.columns, "dataset"]) for predicate in self.view.filters}

    def _needed(self, columns: Sequence[str]) -> list[str]:
        return stored_columns([*columns, *(name for names in self._filter_columns.values() for name in names)])

    @functools.cached_property
    def _outlook(self) -> tuple[Flags, Flags]:
        """For each part, whether some of its rows may pass the filters, and whether all of them do."""
        some, every = np.ones((2, self.dataset.record.parts), bool)
        if self.dataset.record.parts == 1:
            return some, every & (not self.view.filters)
        for predicate in self.view.filters:
            from actstore.store.pruning import outcomes

            judged = outcomes(predicate, index.part_facts(self.dataset))
            some, every = some & judged.true, every & judged.true & judged.certain
        return some, every

    def passes_whole(self) -> Flags:
        """The parts whose pieces no filter takes a row from."""
        return self._outlook[1]

    def in_doubt(self) -> list[int]:
        """The parts whose tables must be read to know which of their rows pass."""
        return [int(part) for part in np.flatnonzero(self._outlook[0] & ~self._outlook[1])]

    def _whole(self, part: int, table: pa.Table, picks: Integers | None = None) -> Piece:
        skip = self.view.drops_first and self.dataset.record.has_position_zero
        return Piece.of(self.dataset, part, table, int(skip), picks)

    def _filtered(self, piece: Piece) -> Piece:
        for predicate, names in self._filter_columns.items():
            piece = piece.where(predicate, names)
        return piece

    def _unsampled_piece(self, part: int, table: pa.Table) -> Piece:
        piece = self._whole(part, table)
        piece = piece if self._outlook[1][part] else self._filtered(piece)
        return piece.pooled(self.view.pool) if self.view.pool and self.dataset.record.per_token else piece

    @functools.cached_property
    def _starts(self) -> Integers:
        """Where each piece starts among the rows before sampling, and then their number."""
        counts, doubtful = np.zeros(self.dataset.record.parts, np.int64), self.in_doubt()
        if self.passes_whole().any():
            counts += self.passes_whole() * index.row_counts(self.dataset, self.view.drops_first, bool(self.view.pool))
        for part, table in zip(doubtful, self.dataset.tables(doubtful, self._needed(())), strict=True):
            counts[part] = len(self._unsampled_piece(part, table))
        return np.append(0, np.cumsum(counts))

    @property
    def _is_everything(self) -> bool:
        """Whether, before sampling, these are just the stored rows, so that not even the index need be read."""
        return not (self.view.filters or self.view.drops_first or self.view.pool)

    @property
    def _unsampled(self) -> int:
        return self.dataset.record.rows if self._is_everything else int(self._starts[-1])

    @functools.cached_property
    def _sampled(self) -> Integers | None:
        if self.view.sample is None or self.view.sample >= self._unsampled:
            return None
        random = np.random.default_rng(self.view.seed)
        return np.sort(random.choice(self._unsampled, self.view.sample, replace=False, shuffle=False))

    @property
    def is_sampled(self) -> bool:
        return self._sampled is not None

    def __len__(self) -> int:
        return self._unsampled if self._sampled is None else len(self._sampled)

    def counts(self) -> Integers:
        """The rows in each piece."""
        return np.diff(self._starts if self._sampled is None else np.searchsorted(self._sampled, self._starts))

    def parts(self) -> list[int]:
        """The parts whose pieces may hold rows. It reads no table unless it must, or already has."""
        is_counted = self._sampled is not None or "_starts" in self.__dict__
        parts: list[int] = np.flatnonzero(self.counts() if is_counted else self._outlook[0]).tolist()
        return parts

    def located(self, columns: Sequence[str], parts: Sequence[int]) -> Iterator[Piece]:
        """The piece of each of these parts, empty or not, able to give the named columns."""
        for part, table in zip(parts, self.dataset.tables(parts, self._needed(columns)), strict=True):
            if self._sampled is None:
                yield self._unsampled_piece(part, table)
                continue
            first, last = np.searchsorted(self._sampled, self._starts[part : part + 2])
            picks = self._sampled[first:last] - self._starts[part]
            if self._outlook[1][part] and not self.view.pool:  # the other rows need not even be listed
                yield self._whole(part, table, picks)
            else:
                yield self._unsampled_piece(part, table).take(picks)

    def pieces(self, columns: Sequence[str] = (), parts: Sequence[int] | None = None) -> Iterator[Piece]:
        """The pieces that hold rows, in order."""
        self.require_rows()
        return filter(len, self.located(columns, self.parts() if parts is None else parts))

    def stored_sample(self) -> Integers | None:
        """The stored rows themselves, if they are known without a table: those of a sample of everything."""
        return self._sampled if self._is_everything and not self.view.center_rows else None
