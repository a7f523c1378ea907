"""How the rest of the package reads a selection. Get a reader with `actstore.store.selection.reader_of`.

It speaks of parts, pieces and columns, and hands out no dataset and no file. So how the parts that hold rows are
found, and how many datasets they come from, is this package's own business.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from actstore.errors import UsageError, listing, suggestion
from actstore.hooks import describe_hooks
from actstore.stats import Floats, Statistic, Summary
from actstore.store import cache
from actstore.store.arrays import HookArray, Values
from actstore.store.layout import DatasetRecord, ModelRecord
from actstore.store.pieces import Piece
from actstore.store.rowset import RowSet, View, free_memory
from actstore.store.summaries import stored_summary

if TYPE_CHECKING:
    import pandas as pd

S = TypeVar("S", bound=Statistic)


@dataclass(frozen=True)
class Reader:
    name: str
    hooks: tuple[str, ...]
    _rowset: RowSet

    # What the rows are

    @property
    def model(self) -> ModelRecord:
        return self._rowset.dataset.model

    @property
    def record(self) -> DatasetRecord:
        """How the stored rows were made, and how many there are before any filter."""
        return self._rowset.dataset.record

    @property
    def view(self) -> View:
        return self._rowset.view

    @property
    def per_token(self) -> bool:
        """Whether a row is one token's, and not a whole sequence's."""
        return self._rowset.per_token

    @property
    def pooling(self) -> str | None:
        """How a sequence became one row, in the view or in the store: 'last', 'mean' or, if unknown, 'pooled'."""
        return self.view.pool or self.record.pooling

    @property
    def includes_first(self) -> bool:
        """Whether an analysis of tokens, or a mean of them, takes position 0 in."""
        return self.view.keep_first or self.record.mean_has_first

    @property
    def is_averaged(self) -> bool:
        """Whether a row is a mean of stored rows."""
        return self._rowset.is_averaged

    @property
    def has_tokens(self) -> bool:
        """Whether each row stands for one position, which a mean does not."""
        return not self.is_averaged and self.record.pooling in (None, "last")

    @property
    def has_all_hooks(self) -> bool:
        return list(self.hooks) == self._rowset.dataset.hooks

    @property
    def is_complete(self) -> bool:
        return self._rowset.dataset.complete

    def width(self, hook: str) -> int:
        extraction, name = self._rowset.dataset.source(hook)
        return extraction.hooks[name]

    def describe(self, hook: str) -> dict[str, Any]:
        """The columns of a result that say where in which model it was taken."""
        return self._rowset.dataset.describe(hook)

    # Refusals

    def require_complete(self) -> None:
        self._rowset.dataset.require(self.hooks)

    def require_rows(self) -> None:
        """Refuse a dataset that holds statistics alone."""
        self._rowset.require_rows()

    def require_visible(self) -> None:
        """On a worker: see that it finds the rows where the driver did."""
        self._rowset.dataset.require_visible()

    def empty_error(self) -> UsageError:
        steps = []
        if self.view.filters:
            steps.append("loosen the filter")
        if self.view.drops_first:
            steps.append("keep position 0 with --keep-first")
        return UsageError(f"No row of {self.name} is selected. To get some, {' or '.join(steps)}.")

    # Columns

    def parts(self) -> list[int]:
        """The numbers of the pieces that may hold rows, in the order of the rows."""
        return self._rowset.parts()

    def piece(self, part: int, columns: Sequence[str] = ()) -> Piece:
        return self._rowset.piece(part, columns)

    def pieces(self, columns: Sequence[str] = ()) -> Iterator[Piece]:
        """The pieces that hold rows, in order."""
        return self._rowset.pieces(columns)

    def frame(self, columns: Sequence[str]) -> pd.DataFrame:
        """The named columns of every row."""
        self.require_complete()
        known = self._rowset.columns
        for name in columns:
            if name not in (*known, "dataset"):
                step = suggestion(name, known) or " Choose one of those."
                raise UsageError(f"{self.name} has no column {name!r}: it has {listing(known, 30)}.{step}")
        frame: pd.DataFrame = self._rowset.table(columns).to_pandas(integer_object_nulls=True)
        return frame

    def texts(self) -> Iterator[pd.DataFrame]:
        """`sequence` and `text` of each sequence with a selected row, a part at a time. Statistics keep them too."""
        for part in range(self.record.parts):
            piece = self.piece(part, ["text"])
            yield piece.sequences.select(["sequence", "text"]).take(np.unique(piece.owners)).to_pandas()

    # Values

    def only_array(self) -> HookArray:
        """The stored values of the one selected hook."""
        self.require_rows()
        self.require_complete()
        if len(self.hooks) > 1:
            raise UsageError(
                f"This reads one hook, and {len(self.hooks)} are selected ({describe_hooks(self.hooks)}). "
                f"Pick one with --layers and --hooks, as in --hooks {self.hooks[-1]}."
            )
        return self._rowset.dataset.array(self.hooks[0])

    def blocks(self, piece: Piece, hook: str) -> Iterator[tuple[slice, Floats]]:
        """A piece's values in float64, some thousands of rows at a time: which rows, and their values."""
        return self._rowset.blocks(piece, hook)

    def values(self, piece: Piece, hook: str, dtype: Any) -> Values:
        return self._rowset.read_piece(piece, hook, np.empty((len(piece), self.width(hook)), dtype))

    def shape(self) -> tuple[int, int]:
        """The rows and the width of the one selected hook."""
        width = self.only_array().width
        if not len(self._rowset):
            raise self.empty_error()
        return len(self._rowset), width

    def all_values(self, dtype: Any = "float32") -> Values:
        """Every row of the one selected hook. Refused if they would not fit in memory."""
        shape = self.shape()
        if (size := shape[0] * shape[1] * np.dtype(dtype).itemsize) > (free := free_memory()):
            raise UsageError(
                f"{shape[0]:,} rows of {self.name} take {size / 1e9:.1f} GB, and {free / 1e9:.1f} GB of memory is "
                "free. Stream them with .batches() or .to_dask(), or narrow them with where= or sample=."
            )
        return self._rowset.read(self.hooks[0], np.empty(shape, dtype))

    # Statistics

    def summary(self, hook: str) -> Summary:
        """What a dataset without rows holds instead."""
        return stored_summary(self._rowset.dataset, hook, self.view.keep_first)

    def cached(self, hook: str, facts: Sequence[object], kind: type[S]) -> S | None:
        """A statistic of these rows from an earlier scan. `facts` name it, and give all else that it depends on."""
        return cache.load(self._rowset, hook, facts, kind)

    def remember(self, hook: str, facts: Sequence[object], statistic: Statistic) -> None:
        cache.save(self._rowset, hook, facts, statistic)

    def origin(self) -> Mapping[str, Any]:
        """What a vector records of the rows that it was made from."""
        view = {**vars(self.view), "filters": list(self.view.filters)}
        return {
            "selection": self.name,
            "dataset": self.record.name,
            "fingerprint": self.record.fingerprint,
            "view": view,
        }
