"""What a copy takes from its source: whole sequences, their columns, and their stored values bit for bit."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from actstore.errors import DamagedError, UsageError, listing
from actstore.hooks import LOSS
from actstore.stats import Integers
from actstore.storage.objects import Storage
from actstore.store.format.arrays import HookArray, Stored
from actstore.store.format.columns import DOCUMENT_KEY
from actstore.store.format.dataset import Dataset
from actstore.store.format.layout import (
    POOLED,
    VOCABULARY_KEY,
    DatasetRecord,
    Dtype,
    ExtractionRecord,
    Standard,
    fingerprint,
    token_field,
)
from actstore.store.format.tables import read_table, write_table
from actstore.store.format.vocabulary import read_vocabulary
from actstore.store.read.pieces import Piece
from actstore.store.rowset import RowSet, View
from actstore.store.selection import Selection

Rows = list[tuple[Dataset, Integers]]  # stored rows, which may be of several datasets

# Settings that say which texts were read, and not how a text became rows
_ABOUT_INPUTS = {"limit", "text_column", "reply_column", "header", "format", "encoding", "columns"}


@dataclass(frozen=True)
class Source:
    _rowset: RowSet
    hooks: tuple[str, ...]

    @classmethod
    def of(cls, selection: Selection) -> "Source":
        rowset = selection._rowset
        view, union = rowset.view, rowset.union
        rowset.require_rows()
        steps = {"--pool": view.pool, "--sample": view.sample, "--center-rows": view.center_rows}
        if given := [flag for flag, value in steps.items() if value]:
            raise UsageError(
                f"A copy holds whole sequences as they are stored. Leave out {listing(given)}, and choose sequences "
                'with a filter, such as "hash(document) % 10 = 0".'
            )
        for member in rowset.members:
            member.dataset.require(selection.hooks)
            of_tokens = [name for name in member.filter_columns if member.dataset.columns.is_of_tokens(name)]
            if of_tokens and member.dataset.record.per_token:
                raise UsageError(
                    f"A copy holds whole sequences, and {listing(of_tokens)} differs between their tokens. "
                    "Filter by sequence, document, text or your own columns."
                )
            if differing := _differences(union.first.record, member.dataset.record):
                raise UsageError(
                    f"{union.first.name!r} and {member.dataset.name!r} were made with different settings "
                    f"({listing(differing)}), so they cannot become one dataset. Copy each by itself."
                )
        return cls(RowSet(union, View(filters=view.filters)), selection.hooks)

    @property
    def record(self) -> DatasetRecord:
        return self._rowset.union.record

    @property
    def is_whole(self) -> bool:
        return not self._rowset.view.filters and len(self._datasets) == 1

    @property
    def _datasets(self) -> tuple[Dataset, ...]:
        return self._rowset.union.datasets

    @functools.cached_property
    def _is_stored_alike(self) -> bool:
        """Whether the datasets' rows can be copied as they are. Otherwise they become float32, which holds them all."""

        def forms(dataset: Dataset) -> list[object]:
            sources = (dataset.source(name) for name in self.widths)
            own = [(dataset.record.dtype_of(e, name), e.standards.get(name)) for e, name in sources]
            return [dataset.record.dtype, *own]

        return all(forms(dataset) == forms(self._datasets[0]) for dataset in self._datasets[1:])

    @property
    def dtype(self) -> str:
        return self.record.dtype if self._is_stored_alike else "float32"

    def groups(self) -> list[tuple[Dtype, dict[str, int]]]:
        """The arrays of each extraction of the copy. An imported hook has its own, so that its import can mend it."""
        first = self._datasets[0]
        groups: dict[tuple[Dtype, str], dict[str, int]] = {}
        for name, width in self.widths.items():
            dtype = first.record.dtype_of(first.source(name)[0]) if self._is_stored_alike else "float32"
            groups.setdefault((dtype, name if first.record.is_imported else ""), {})[name] = width
        return [(dtype, widths) for (dtype, _), widths in groups.items()]

    def standards(self, extraction: ExtractionRecord) -> dict[str, Standard]:
        sources = {hook: self._datasets[0].source(hook) for hook in extraction.hooks}
        return {hook: held.standards[name] for hook, (held, name) in sources.items() if name in held.standards}

    @functools.cached_property
    def widths(self) -> dict[str, int]:
        """Of the arrays to copy: the hooks, and the loss if every dataset has it."""
        has_loss = all(LOSS in dataset.columns.derived for dataset in self._datasets)
        return {name: self._datasets[0].width(name) for name in (*self.hooks, *([LOSS] if has_loss else []))}

    def digest(self, hook: str) -> str | None:
        """Of an imported hook's values, or of all that decides them."""
        sources = [dataset.source(hook)[0].source for dataset in self._datasets]
        if self.is_whole or sources[0] is None:
            return sources[0]
        return fingerprint(
            sources, self._rowset.view.filters, [[a.fingerprint for a in d.annotations] for d in self._datasets]
        )

    def sequences(self, dataset_column: str | None) -> Iterator[tuple[pa.Table, dict[str, Any]]]:
        """Batches for a plan. Unless all of one dataset is copied, its documents are numbered anew."""
        own = list(dict.fromkeys(name for dataset in self._datasets for name in dataset.columns.of_sequences))
        tokens = list(dict.fromkeys(name for dataset in self._datasets for name in dataset.columns.of_tokens))
        if both := set(own) & set(tokens):
            raise UsageError(f"{listing(both)} describes sequences in one dataset and tokens in another. Copy each.")
        count, last = 0, -1
        for piece in self._rowset.pieces(["text", "token_id", "token_offset", DOCUMENT_KEY, *own, *tokens]):
            once = piece.keep(np.diff(piece.owners, prepend=-1) != 0)
            table, documents = piece.sequences.take(once.owners), np.asarray(once.table([DOCUMENT_KEY])[0])
            numbers = count - 1 + np.cumsum(np.diff(documents, prepend=last) != 0)
            count, last = numbers[-1] + 1, documents[-1]
            ours = {name: table[name] for name in ("token_offset", "token_count", "text", "token_ids")}
            ours |= {"document": documents if self.is_whole else numbers}
            ours |= {token_field(name): _lists(piece, table, name) for name in tokens}
            ours |= {POOLED: table[POOLED]} if self.record.pools_some else {}
            theirs = {name: once.table([name])[0] for name in own}
            if dataset_column:
                theirs[dataset_column] = once.table(["dataset"])[0]
            yield pa.table(ours), theirs

    def parts(self, shard_rows: int) -> Iterator[Rows]:
        """For each part of the copy, where its rows are."""
        held: Rows = []
        room = shard_rows
        for piece in self._rowset.pieces():
            rows = piece.stored
            while len(rows):
                held.append((piece.dataset, rows[:room]))
                rows, room = rows[room:], room - len(held[-1][1])
                if not room:
                    yield held
                    held, room = [], shard_rows
        if held:
            yield held

    def copy_vocabulary(self, destination: Storage) -> None:
        if self.record.is_imported:
            return
        try:
            read_vocabulary(destination)
        except DamagedError:
            read_vocabulary(source := self._datasets[0].storage)
            write_table(destination, VOCABULARY_KEY, read_table(source, VOCABULARY_KEY), ["token_id"])


def read_rows(rows: Rows, array: str, dtype: str) -> Stored:
    by_dataset: dict[str, tuple[HookArray, list[Integers]]] = {}
    for dataset, some in rows:
        by_dataset.setdefault(dataset.name, (dataset.array(array), []))[1].append(some)
    wanted = [(source, np.concatenate(some)) for source, some in by_dataset.values()]
    return np.concatenate([source.read(some, source.empty(len(some), dtype)) for source, some in wanted])


def _lists(piece: Piece, table: pa.Table, name: str) -> Any:
    kind, field = piece.membership.types.get(name), token_field(name)
    if field not in table.column_names:
        return pa.nulls(len(table), pa.large_list(kind))
    return table[field].cast(pa.large_list(kind or table[field].type.value_type), safe=False)


def _differences(one: DatasetRecord, other: DatasetRecord) -> Sequence[str]:
    ours, theirs = ({**record.settings, "precision": record.precision} for record in (one, other))
    return [name for name in {**ours, **theirs} if name not in _ABOUT_INPUTS and ours.get(name) != theirs.get(name)]
