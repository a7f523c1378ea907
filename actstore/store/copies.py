"""What a copy takes from its source: whole sequences, their columns, and their stored values bit for bit."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from actstore.errors import DamagedError, UsageError, flag, listing
from actstore.hooks import LOSS, canonical, head_of, stored_hook
from actstore.records import fingerprint
from actstore.stats import Integers
from actstore.storage import Storage
from actstore.store.format.arrays import HookArray, Stored
from actstore.store.format.column_types import converted
from actstore.store.format.columns import DOCUMENT_KEY
from actstore.store.format.dataset import Dataset
from actstore.store.format.layout import (
    INPUT_ROW,
    POOLED,
    VOCABULARY_KEY,
    DatasetRecord,
    Dtype,
    ExtractionRecord,
    Standard,
    token_field,
)
from actstore.store.format.tables import read_table, write_table
from actstore.store.format.vocabulary import read_vocabulary
from actstore.store.read.left_out import DropFirst, KeepFirst, KeepMassive
from actstore.store.read.pieces import Piece
from actstore.store.read.steps import Filter
from actstore.store.selection import Selection

StoredRows = list[tuple[Dataset, Integers]]  # stored rows, which may be of several datasets

# Settings that say which texts were read, and not how a text became rows
_ABOUT_INPUTS = {"limit", "text_column", "reply_column", "header", "format", "encoding", "columns"}


@dataclass(frozen=True)
class Original:
    _selection: Selection

    @classmethod
    def of(cls, selection: Selection) -> "Original":
        union = selection.union
        union.require_rows()
        selection.require_complete()
        if heads := [hook for hook in selection.hooks if head_of(hook) is not None]:
            raise UsageError(
                f"A copy holds whole hooks, with all their heads. Use {flag('hooks', stored_hook(heads[0]))}."
            )
        filters = [step for step in selection.steps if isinstance(step, Filter)]
        others = [
            step for step in selection.steps if not isinstance(step, Filter | DropFirst | KeepFirst | KeepMassive)
        ]
        if given := [flag(name) for step in others for name, value in step.options().items() if value]:
            raise UsageError(
                f"A copy holds whole sequences as they are stored. Leave out {listing(given)}, and choose sequences "
                'with a filter, such as "hash(document) % 10 = 0".'
            )
        for dataset in union.datasets:
            of_tokens = [name for step in filters for name in step.names if dataset.columns.is_of_tokens(name)]
            if of_tokens and dataset.record.per_token:
                raise UsageError(
                    f"A copy holds whole sequences, and {listing(of_tokens)} differs between their tokens. "
                    "Filter by sequence, document, text or your own columns."
                )
            if differing := _differences(union.first.record, dataset.record):
                raise UsageError(
                    f"{union.first.name!r} and {dataset.name!r} were made with different settings "
                    f"({listing(differing)}), so they cannot become one dataset. Copy each by itself."
                )
        return cls(selection.with_steps(filters))

    @property
    def record(self) -> DatasetRecord:
        return self._selection.record

    @property
    def is_whole(self) -> bool:
        return not self._selection.steps and len(self._datasets) == 1

    @property
    def _datasets(self) -> list[Dataset]:
        return self._selection.union.datasets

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

    def cutoffs(self, extraction: ExtractionRecord) -> dict[str, float]:
        sources = {hook: self._datasets[0].source(hook) for hook in extraction.hooks}
        return {hook: held.cutoffs[name] for hook, (held, name) in sources.items() if name in held.cutoffs}

    @functools.cached_property
    def widths(self) -> dict[str, int]:
        """Of the arrays to copy: the hooks, and the loss if every dataset has it."""
        has_loss = all(LOSS in dataset.columns.derived for dataset in self._datasets)
        return {name: self._datasets[0].width(name) for name in (*self._selection.hooks, *([LOSS] if has_loss else []))}

    def digest(self, hook: str) -> str | None:
        """Return a digest that identifies an imported hook's values."""
        sources = [dataset.source(hook)[0].source for dataset in self._datasets]
        if self.is_whole or sources[0] is None:
            return sources[0]
        labels = [list(dict.fromkeys(dataset.labels.values())) for dataset in self._datasets]
        return fingerprint(sources, self._selection.view.filters, labels)

    @property
    def input_rows(self) -> int | None:
        """A copy of one dataset still knows each text's row in the input."""
        return self.record.input_rows if len(self._datasets) == 1 else None

    def can_fill(self, target: Dataset, extraction: ExtractionRecord) -> bool:
        """Whether it has all the arrays of an extraction, which a command other than this one may have begun."""
        stored = [{canonical(name) for name in d.arrays if d.is_complete(d.source(name)[0])} for d in self._datasets]
        if not set(map(canonical, extraction.hooks)) <= set.intersection(*stored):
            return False
        for dataset, hook in itertools.product(self._datasets, extraction.hooks):
            source, name = dataset.source(hook)
            ours = dataset.record.dtype_of(source, name), source.standards.get(name)
            theirs = target.record.dtype_of(extraction, hook), extraction.standards.get(hook)
            if theirs not in (ours, ("float32", None)):
                return False
        return True

    def sequences(self, dataset_column: str | None) -> Iterator[tuple[pa.Table, dict[str, Any]]]:
        """Batches for a plan. Unless all of one dataset is copied, its documents are numbered anew."""
        own = self._selection.union.own_columns
        tokens = self._selection.union.token_columns
        if both := set(own) & set(tokens):
            raise UsageError(f"{listing(both)} describes sequences in one dataset and tokens in another. Copy each.")
        count, last = 0, -1
        as_stored = ["token_offset", "text", *([INPUT_ROW] if self.input_rows else [])]
        for piece in self._selection.pieces([*as_stored, "token_id", DOCUMENT_KEY, *own, *tokens]):
            once = piece.once_each()
            table, documents = piece.sequences.take(once.owners), np.asarray(once.columns.column(DOCUMENT_KEY))
            numbers = count - 1 + np.cumsum(np.diff(documents, prepend=last) != 0)
            count, last = numbers[-1] + 1, documents[-1]
            ours = {name: table[name] for name in (*as_stored, "token_count", "token_ids")}
            ours |= {"document": documents if self.is_whole else numbers}
            ours |= {token_field(name): _lists(piece, table, name) for name in tokens}
            ours |= {POOLED: table[POOLED]} if self.record.pools_some else {}
            theirs = {name: once.columns.column(name) for name in own}
            if dataset_column:
                theirs[dataset_column] = once.columns.column("dataset")
            yield pa.table(ours), theirs

    def parts(self, shard_rows: int) -> Iterator[StoredRows]:
        """For each part of the copy, where its rows are."""
        held: StoredRows = []
        room = shard_rows
        for piece in self._selection.pieces():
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


def read_rows(rows: StoredRows, array: str, dtype: str) -> Stored:
    by_dataset: dict[str, tuple[HookArray, list[Integers]]] = {}
    for dataset, some in rows:
        by_dataset.setdefault(dataset.name, (dataset.array(array), []))[1].append(some)
    wanted = [(source, np.concatenate(some)) for source, some in by_dataset.values()]
    return np.concatenate([source.read(some, source.empty(len(some), dtype)) for source, some in wanted])


def _lists(piece: Piece, table: pa.Table, name: str) -> Any:
    kind, field = piece.member.types.get(name), token_field(name)
    if field not in table.column_names:
        return pa.nulls(len(table), pa.large_list(kind))
    lists = table[field].combine_chunks()
    values = converted(lists.values, kind or lists.values.type)
    return pa.LargeListArray.from_arrays(lists.offsets.cast(pa.int64()), values, mask=lists.is_null())


def _differences(one: DatasetRecord, other: DatasetRecord) -> Sequence[str]:
    def made_with(record: DatasetRecord) -> dict[str, Any]:
        steer = record.intervention.fingerprint if record.intervention else None
        return {**record.settings, "precision": record.precision, "steer": steer}

    ours, theirs = made_with(one), made_with(other)
    return [name for name in {**ours, **theirs} if name not in _ABOUT_INPUTS and ours.get(name) != theirs.get(name)]
