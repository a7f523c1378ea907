"""How the rest of the package reads a selection. Get a reader with `actstore.store.selection.reader_of`.

It speaks of parts, pieces and columns, and hands out no dataset and no file. So how the parts that hold rows are
found, and how many datasets they come from, is this package's own business.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from actstore.errors import UsageError, listing, suggestion
from actstore.hooks import describe_hooks
from actstore.stats import Integers, Statistic, Summary
from actstore.storage.objects import Storage
from actstore.store.format import index
from actstore.store.format.arrays import HookArray, Read, Values, read_all
from actstore.store.format.columns import DOCUMENT_KEY, SEQUENCE_KEY, how_to_get
from actstore.store.format.layout import DatasetRecord, ModelRecord
from actstore.store.format.summaries import stored_summary
from actstore.store.read import cache
from actstore.store.read.bits import selected_bits
from actstore.store.read.blocks import Block, read_blocks, stretches
from actstore.store.read.frames import free_memory, to_frame
from actstore.store.read.pieces import Piece
from actstore.store.read.unions import Union
from actstore.store.rowset import RowSet, View
from actstore.vectors.origins import TermView

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Reader:
    name: str
    hooks: tuple[str, ...]
    _rowset: RowSet

    @property
    def _union(self) -> Union:
        return self._rowset.union

    @property
    def _storage(self) -> Storage:
        return self._union.first.storage

    def apart(self) -> list[Reader]:
        """The same rows, with a reader for each dataset of a union. A sample cannot be taken apart."""
        if len(self._union.datasets) == 1 or self.view.sample is not None:
            return [self]
        return [Reader(self.name, self.hooks, RowSet(one, self.view)) for one in self._union.apart()]

    def at(self, hook: str) -> Reader:
        return dataclasses.replace(self, hooks=(hook,))

    # What the rows are

    @property
    def model(self) -> ModelRecord:
        return self._union.first.model

    @property
    def record(self) -> DatasetRecord:
        """How the stored rows were made, and how many there are before any filter. A union has its first's settings."""
        return self._union.record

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
        return list(self.hooks) == self._union.hooks

    @property
    def is_complete(self) -> bool:
        return all(dataset.complete for dataset in self._union.datasets)

    def width(self, hook: str) -> int:
        return self._union.first.width(hook)

    def describe(self, hook: str) -> dict[str, Any]:
        """The columns of a result that say where in which model it was taken."""
        return self._union.first.describe(hook)

    # Refusals

    def require_complete(self) -> None:
        for dataset in self._union.datasets:
            dataset.require(self.hooks)

    def require_rows(self) -> None:
        """Refuse a dataset that holds statistics alone."""
        self._rowset.require_rows()

    def require_visible(self) -> None:
        """On a worker: see that it finds the rows where the driver did."""
        for dataset in self._union.datasets:
            dataset.require_visible()

    def empty_error(self) -> UsageError:
        steps = []
        if self.view.filters:
            steps.append("loosen the filter")
        if self.view.drops_first:
            steps.append("keep position 0 with --keep-first")
        return UsageError(f"No row of {self.name} is selected. To get some, {' or '.join(steps)}.")

    # Columns

    @property
    def own_columns(self) -> list[str]:
        """The user's columns of sequences, whether they came with the texts or were annotated."""
        return list(dict.fromkeys(name for dataset in self._union.datasets for name in dataset.columns.of_sequences))

    @property
    def token_columns(self) -> list[str]:
        """The stored columns of tokens: their labels, and a conversation's `role` and `turn`."""
        return list(dict.fromkeys(name for dataset in self._union.datasets for name in dataset.columns.of_tokens))

    def is_token_column(self, name: str) -> bool:
        return any(dataset.columns.is_of_tokens(name) for dataset in self._union.datasets)

    def filter_columns(self) -> list[str]:
        return self._rowset.members[0].filter_columns

    def sequence_key(self, dataset: str | None, sequence: int) -> int:
        """From the columns of a row. Outside a union, its dataset need not be given."""
        pairs = zip(self._union.datasets, self._union.memberships, strict=True)
        return sequence + next((membership.sequences for one, membership in pairs if one.name == dataset), 0)

    def only_sequences(self, keys: Iterable[int]) -> str:
        """A filter for these sequences, which are numbered as `Block.sequences` and `SEQUENCE_KEY` number them."""
        numbers, tests = np.unique(np.fromiter(keys, np.int64)), []
        for dataset, membership in zip(self._union.datasets, self._union.memberships, strict=True):
            own = numbers - membership.sequences
            if listed := ", ".join(map(str, own[(own >= 0) & (own < dataset.record.sequences)])):
                tests.append(f"dataset = '{dataset.name}' AND sequence IN ({listed})")
        return " OR ".join(tests) or "false"

    def __len__(self) -> int:
        return len(self._rowset)

    def parts(self) -> list[int]:
        """The numbers of the pieces that may hold rows, in the order of the rows."""
        self.require_rows()
        return self._rowset.parts()

    def counts(self) -> Integers:
        """The rows in each piece, by its number."""
        return self._rowset.counts()

    def piece(self, part: int, columns: Sequence[str] = ()) -> Piece:
        return next(self._rowset.located(columns, [part]))

    def pieces(self, columns: Sequence[str] = (), parts: Sequence[int] | None = None) -> Iterator[Piece]:
        """The pieces that hold rows, in order, able to give the named columns. Their reads overlap."""
        return self._rowset.pieces(columns, parts)

    def frame(self, columns: Sequence[str], pieces: Iterable[Piece] | None = None) -> pd.DataFrame:
        """The named columns of every row, or of the rows of some pieces."""
        self.require_complete()
        known = self._union.columns
        for name in columns:
            if name not in (*known, "dataset", SEQUENCE_KEY, DOCUMENT_KEY):
                step = how_to_get(name) or suggestion(name, known) or " Choose one of those."
                raise UsageError(f"{self.name} has no column {name!r}: it has {listing(known, 30)}.{step}")
        pieces, count = (self.pieces(columns), self.__len__) if pieces is None else (iter(pieces), lambda: 0)
        if (first := next(pieces, None)) is None:
            first = self.piece(0, columns).take(slice(0))
        return to_frame(itertools.chain([first], pieces), columns, self.per_token, count)

    def may_be_null(self, column: str) -> bool:
        """Whether a column of whole numbers or of booleans may have a NULL."""
        if column in ("sequence", "document"):
            return False
        if column in ("position", "token_id", "from_end") and column not in self.own_columns:
            return not self.has_tokens or (
                column == "token_id" and any(d.record.is_imported for d in self._union.datasets)
            )
        facts = (index.bounds(dataset, [column]) for dataset in self._union.datasets)
        return any(f"nulls.{column}" not in some.column_names or np.any(some[f"nulls.{column}"]) for some in facts)

    def texts(self) -> Iterator[pd.DataFrame]:
        """`sequence`, its key and `text` of each sequence with a selected row, a part at a time, even of statistics."""
        for piece in self._rowset.located(["text"], self._rowset.parts() or [0]):
            once = piece.keep(np.diff(piece.owners, prepend=-1) != 0)
            yield once.table(["sequence", SEQUENCE_KEY, "text"]).to_pandas()

    def token_bytes(self, tokens: Sequence[tuple[int, int]]) -> list[bytes]:
        """The bytes of a few tokens, each given by its sequence's key and its position."""
        if not tokens:
            return []
        positions = ", ".join(str(int(position)) for _, position in tokens)
        where = self.only_sequences(key for key, _ in tokens), f"position IN ({positions})"
        spelled: dict[tuple[int, int], bytes] = {}
        for piece in RowSet(self._union, View(filters=where)).pieces(["token", "text"]):
            places = zip(piece.sequence_numbers.tolist(), piece.positions.tolist(), strict=True)
            spelled |= zip(places, piece.token_bytes(), strict=True)
        return [spelled[token] for token in tokens]

    def stored_bits(self) -> list[NDArray[np.uint8]]:
        """For each dataset, a bit for each stored row, set if it is selected, packed as by `numpy.packbits`."""
        return selected_bits(self._rowset)

    # Values

    def arrays(self, hook: str) -> dict[str, HookArray]:
        """The stored values of a hook, by dataset."""
        self.require_rows()
        return {dataset.name: dataset.array(hook) for dataset in self._union.datasets}

    def only_hook(self) -> str:
        self.require_rows()
        self.require_complete()
        if len(self.hooks) > 1:
            raise UsageError(
                f"This reads one hook, and {len(self.hooks)} are selected ({describe_hooks(self.hooks)}). "
                f"Pick one with --layers and --hooks, as in --hooks {self.hooks[-1]}."
            )
        return self.hooks[0]

    def blocks(self, hooks: Sequence[str], pieces: Iterable[Piece]) -> Iterator[Block]:
        """The values of these pieces at each hook, some thousands of rows at a time. Their reads overlap."""
        arrays = {dataset.name: {hook: dataset.array(hook) for hook in hooks} for dataset in self._union.datasets}
        return read_blocks(self._storage, pieces, arrays, self.view.center_rows)

    def stream(self, pieces: Iterable[Piece], dtype: Any, out: Values | None = None) -> Iterator[Values]:
        """The values of these pieces at the one selected hook, in order. With `out`, they fill it."""
        arrays, width, done = self.arrays(self.only_hook()), self.width(self.hooks[0]), 0

        def next_rows(count: int) -> Values:
            nonlocal done
            done += count
            return np.empty((count, width), dtype) if out is None else out[done - count : done]

        if self.is_averaged or self.view.center_rows:
            for block in self.blocks(self.hooks, pieces):
                (values := next_rows(len(block.rows)))[...] = block.rows
                yield values
        else:
            rows = ((arrays[stretch.dataset.name], stretch.stored) for stretch in stretches(pieces))
            reads = (Read(array, some, dtype if out is None else next_rows(len(some)), None) for array, some in rows)
            yield from (values for _, values in read_all(self._storage, reads))

    def values(self, pieces: Iterable[Piece], dtype: Any) -> Values:
        chunks = list(self.stream(pieces, dtype))
        return chunks[0] if len(chunks) == 1 else np.concatenate(chunks)

    def shape(self) -> tuple[int, int]:
        """The rows and the width of the one selected hook."""
        width = self.width(self.only_hook())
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
        out = np.empty(shape, dtype)
        if (rows := self._rowset.stored_sample()) is not None:
            return self._union.first.array(self.hooks[0]).read(rows, out)
        collections.deque(self.stream(self.pieces(), dtype, out), maxlen=0)
        return out

    # Statistics

    def summary(self, hook: str) -> Summary:
        """What a dataset without rows holds instead. Take a union `apart` first."""
        return stored_summary(self._union.first, hook, self.view.keep_first)

    def cached(self, wanted: Sequence[tuple[str, Sequence[object], type[Statistic]]]) -> list[Statistic | None]:
        """Statistics from earlier scans, each by its hook, its kind, and facts that name it and all it depends on."""
        return list(self._storage.map(lambda asked: cache.load(self._rowset, *asked), wanted))

    def remember(self, statistics: Sequence[tuple[str, Sequence[object], Statistic]]) -> None:
        list(self._storage.map(lambda taken: cache.save(self._rowset, *taken), statistics))

    def origin(self) -> Mapping[str, Any]:
        """What a vector records of the rows that it was made from."""
        view = {name: getattr(self.view, name) for name in TermView.model_fields}
        return {
            "selection": self.name,
            "dataset": self.record.name,
            "fingerprint": self.record.fingerprint,
            "view": view,
            "annotations": [len(dataset.annotations) for dataset in self._union.datasets],
        }
