"""The rows that a view picks from a dataset, and their values for any hook, a bounded block at a time."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import psutil
import pyarrow as pa

from actstore.errors import UsageError
from actstore.stats import Floats, Integers
from actstore.store.arrays import Values
from actstore.store.dataset import Dataset
from actstore.store.pieces import OWN_COLUMNS, Piece

Pool = Literal["last", "mean"]

BLOCK_VALUES = 3 << 20  # 4,096 rows of width 768: enough for a fast Gram product, and 24 MB in float64
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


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
        record, view, name = self.dataset.record, self.view, repr(self.dataset.name)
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
                self._locate(0, ())  # a mistake in a filter shows now, and not in the middle of a scan
            except UsageError as error:
                raise UsageError(f"{record.name}: {error}") from None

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

    def _locate(self, part: int, columns: Sequence[str]) -> Piece:
        """A piece, before sampling."""
        filtered = [name for names in self._filter_columns.values() for name in names]
        piece = Piece.load(self.dataset, part, [*columns, *filtered])
        for predicate, names in self._filter_columns.items():
            piece = piece.where(predicate, names)
        if self.view.drops_first:
            piece = piece.keep(piece.positions != 0)
        return piece.pooled(self.view.pool) if self.view.pool and self.dataset.record.per_token else piece

    @functools.cached_property
    def _starts(self) -> Integers:
        """Where each piece starts among the rows before sampling, and then their number. Reads every table."""
        return np.cumsum([0, *(len(self._locate(part, ())) for part in range(self.dataset.record.parts))])

    @property
    def _is_everything(self) -> bool:
        """Whether, before sampling, these are just the stored rows, so that no table need be read."""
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

    def __len__(self) -> int:
        return self._unsampled if self._sampled is None else len(self._sampled)

    def counts(self) -> Integers:
        """The rows in each piece."""
        return np.diff(self._starts if self._sampled is None else np.searchsorted(self._sampled, self._starts))

    def parts(self) -> list[int]:
        """The parts whose pieces may hold rows. It reads no table unless it must, or already has."""
        self.require_rows()
        if self._sampled is None and "_starts" not in self.__dict__:
            return list(range(self.dataset.record.parts))
        return [int(part) for part in np.flatnonzero(self.counts())]

    def piece(self, part: int, columns: Sequence[str] = ()) -> Piece:
        piece = self._locate(part, columns)
        if self._sampled is None:
            return piece
        first, last = np.searchsorted(self._sampled, self._starts[part : part + 2])
        chosen = np.zeros(len(piece), bool)
        chosen[self._sampled[first:last] - self._starts[part]] = True
        return piece.keep(chosen)

    def pieces(self, columns: Sequence[str] = ()) -> Iterator[Piece]:
        return (piece for part in self.parts() if len(piece := self.piece(part, columns)))

    def table(self, columns: Sequence[str]) -> pa.Table:
        """Columns for every row."""
        tables, size, free = [], 0, free_memory()
        for piece in self.pieces(columns):
            tables.append(piece.table(columns, share_texts=self.per_token))
            size += tables[-1].nbytes
            if 2 * size > free:
                raise UsageError(
                    f"The table of these rows of {self.dataset.name!r} would not fit in memory. Narrow it with "
                    "--where or --sample, or read the store's Parquet files with DuckDB."
                )
        return pa.concat_tables(tables or [self.piece(0, columns).table(columns)])

    def blocks(self, piece: Piece, hook: str) -> Iterator[tuple[slice, Floats]]:
        """A piece's values in float64, pooled and centred: which of its rows each block holds, and the block."""
        array = self.dataset.array(hook)
        step = max(BLOCK_VALUES // array.width, 1)
        ends = np.arange(1, len(piece) + 1) if piece.sizes is None else np.cumsum(piece.sizes)
        start = 0
        while start < len(piece):
            offset = ends[start - 1] if start else 0
            stop = max(int(np.searchsorted(ends, offset + step, side="right")), start + 1)
            stored = piece.stored[offset : ends[stop - 1]]
            values = np.empty((len(stored), array.width))
            array.read(stored, values)
            if piece.sizes is not None:
                groups = np.split(values, ends[start : stop - 1] - offset)
                values = np.stack([group.mean(axis=0) for group in groups])
            if self.view.center_rows:
                values -= values.mean(axis=1, keepdims=True)
            yield slice(start, stop), values
            start = stop

    def read_piece(self, piece: Piece, hook: str, out: Values) -> Values:
        if piece.sizes is None and not self.view.center_rows:
            return self.dataset.array(hook).read(piece.stored, out)
        for where, values in self.blocks(piece, hook):
            out[where] = values
        return out

    def read(self, hook: str, out: Values) -> Values:
        """Every row, into an array of the right shape."""
        if self._is_everything and self._sampled is not None and not self.view.center_rows:
            return self.dataset.array(hook).read(self._sampled, out)
        done = 0
        for piece in self.pieces():
            self.read_piece(piece, hook, out[done : done + len(piece)])
            done += len(piece)
        return out


def free_memory() -> int:
    """The machine's or, in a container, what its limit leaves this process, if that is less."""
    free = int(psutil.virtual_memory().available)
    with contextlib.suppress(OSError, ValueError):  # there is no such file, or it says "max"
        free = min(free, int(_CONTAINER_LIMIT.read_text()) - psutil.Process().memory_info().rss)
    return max(free, 0)
