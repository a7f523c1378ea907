"""A dataset as its records describe it: which hooks are whole, and where their values and tables are."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from actstore.errors import ClusterError, DamagedError, IncompleteError, flag
from actstore.hooks import LOSS, canonical, depth_of, in_order, layer_of, site_of, stored_hook
from actstore.records import ModelRecord
from actstore.storage import Content, Request, Storage
from actstore.store.format.arrays import HookArray
from actstore.store.format.columns import Columns
from actstore.store.format.layout import (
    COMMITTED,
    INPUT_ROW,
    POOLED,
    AnnotationRecord,
    DatasetRecord,
    ExtractionRecord,
    Receipt,
    dataset_key,
    outcome_key,
    token_field,
)
from actstore.store.format.tables import decode_table, decode_values, has_fields

SEQUENCE_FIELDS = pa.schema(
    {
        "sequence": pa.int64(),
        "document": pa.int64(),
        "token_offset": pa.int64(),
        "first_row": pa.int64(),
        "token_count": pa.int32(),
        "text": pa.large_string(),
        "token_ids": pa.large_list(pa.int32()),
    }
)

_REWRITE_TABLES = "Run the command that made the dataset again: it rewrites the tables from the inputs."
_ANNOTATE_AGAIN = f"Run annotate again with {flag('overwrite', True)}, and a table that has a value for every row."


@dataclass(frozen=True)
class Dataset:
    storage: Storage
    model: ModelRecord
    record: DatasetRecord
    extractions: tuple[ExtractionRecord, ...]
    marked: frozenset[str]  # the fingerprints of the extractions that are complete
    annotations: tuple[AnnotationRecord, ...] = ()  # those that count, in the order of writing
    uncommitted: tuple[AnnotationRecord, ...] = ()  # joint ones that were abandoned, or have no outcome yet
    index: dict[str, pa.Table] = field(default_factory=dict, compare=False, repr=False)  # as much as has been read

    @classmethod
    def load(cls, storage: Storage, model: ModelRecord, name: str) -> Dataset | None:
        content = storage.read(dataset_key(name))
        if content is None:
            return None
        record = DatasetRecord.decode(storage.url(dataset_key(name)), content)
        if record.name != name:
            raise DamagedError(f"{storage.url(dataset_key(name))} describes {record.name!r}. Use that name.")
        folder = f"catalog/{record.folder}/"
        keys = storage.keys(folder)
        names = [folder + key for key in keys if key.endswith(".json")]
        extractions = tuple(storage.map(functools.partial(_read_extraction, storage, record), names))
        marked = frozenset(key.removesuffix(".complete") for key in keys if key.endswith(".complete"))
        numbered = list(enumerate((folder + key for key in keys if key.endswith(".annotation")), 1))
        written = list(storage.map(lambda pair: _read_annotation(storage, *pair), numbered))
        annotations = tuple(annotation for annotation, counts in written if counts)
        uncommitted = tuple(annotation for annotation, counts in written if not counts)
        return cls(storage, model, record, extractions, marked, annotations, uncommitted)

    def reloaded(self) -> Dataset:
        dataset = Dataset.load(self.storage, self.model, self.name)
        if dataset is None:
            raise IncompleteError(f"{self.name!r} was removed while it was being written. Run the command again.")
        return dataset

    def as_of(self, annotations: int) -> Dataset:
        """The dataset as it was after its first few annotations."""
        return dataclasses.replace(self, annotations=self.annotations[:annotations])

    def with_labels(self, labels: Mapping[str, str]) -> Dataset:
        """The dataset as it was when it had these `labels`, without the annotations that no longer exist."""
        kept = []
        for name, digest in labels.items():
            holders = [a for a in self.annotations if name in a.fields and a.digest(name) == digest]
            kept += [holder.only(name) for holder in holders[-1:]]
        return dataclasses.replace(self, annotations=tuple(kept))

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "index": {}}

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def complete(self) -> bool:
        return bool(self.extractions) and all(self.is_complete(self.source(name)[0]) for name in self.arrays)

    @property
    def resume_advice(self) -> str:
        if self.record.is_imported:
            return "Run the import that made it again, or the copy, to resume."
        return f"Resume it with `actstore extract STORE --name {self.name}`."

    def is_complete(self, extraction: ExtractionRecord) -> bool:
        return extraction.fingerprint in self.marked

    @property
    def arrays(self) -> list[str]:
        """Every array that was asked for, complete or not, under the name that it was extracted by."""
        names = {canonical(hook): hook for extraction in self.extractions for hook in extraction.hooks}
        return in_order(names.values())

    @property
    def hooks(self) -> list[str]:
        """The arrays of activations."""
        return [name for name in self.arrays if not self.record.is_column(name)]

    @functools.cached_property
    def columns(self) -> Columns:
        has_loss = self.record.is_column(LOSS) and any(
            LOSS in e.hooks and self.is_complete(e) for e in self.extractions
        )
        return Columns.of(self.record, self.annotated, has_loss)

    @functools.cached_property
    def annotated(self) -> dict[str, AnnotationRecord]:
        """The latest annotation of each field that has one."""
        latest: dict[str, AnnotationRecord] = {}
        for annotation in self.annotations:
            latest |= dict.fromkeys(annotation.fields, annotation)
            latest = {name: holder for name, holder in latest.items() if name not in annotation.dropped}
        return latest

    @property
    def labels(self) -> dict[str, str]:
        """A digest of the values of each annotated field."""
        return {name: annotation.digest(name) for name, annotation in self.annotated.items()}

    def width(self, hook: str) -> int:
        extraction, name = self.source(hook)
        return extraction.hooks[name]

    @property
    def layers(self) -> int:
        """The model's blocks or, if the model is unknown, as many as the stored hooks show."""
        return self.model.layers or 1 + max((layer_of(hook) or 0 for hook in self.hooks), default=0)

    def describe(self, hook: str) -> dict[str, Any]:
        """The columns that say where in which model a result was taken."""
        place = {"hook": hook, "site": site_of(hook), "layer": layer_of(hook)}
        return {"model": self.model.name, **place, "depth": depth_of(hook, self.layers)}

    def source(self, hook: str) -> tuple[ExtractionRecord, str]:
        """The extraction that holds a hook, a complete one if there is one, and the hook's name in it."""
        found = [(e, name) for e in self.extractions for name in e.hooks if canonical(name) == canonical(hook)]
        # A run may have died while it replaced a float16 extraction. Running that one again ends the replacement.
        return max(found, key=lambda pair: (self.is_complete(pair[0]), pair[0].dtype != "float32"))

    def imported_values(self, hooks: Sequence[str]) -> dict[str, str]:
        """A digest of each of these hooks that it has imported. Its fingerprint does not cover them."""
        held = set(map(canonical, self.hooks))
        stored = map(stored_hook, hooks)
        sources = {canonical(hook): self.source(hook)[0].source for hook in stored if canonical(hook) in held}
        return {hook: source for hook, source in sources.items() if source}

    def finished_parts(self, extraction: ExtractionRecord) -> set[int]:
        keys = self.storage.keys(extraction.receipts_prefix)
        return {int(stem) for key in keys if (stem := key.removesuffix(".json")).isdigit()}

    def require(self, hooks: Sequence[str]) -> None:
        """Refuse hooks that are not whole."""
        if not hooks:
            raise IncompleteError(f"{self.name!r} has no hooks. Run the command that made it again, or remove it.")
        for hook in hooks:
            extraction, _ = self.source(hook)
            if not self.is_complete(extraction):
                raise IncompleteError(
                    f"{self.name!r} is incomplete: {len(self.finished_parts(extraction))} of {self.record.parts} "
                    f"parts of {hook} are done. {self.resume_advice}"
                )

    def require_visible(self) -> None:
        """On a worker: see that it finds the dataset where the driver did."""
        if self.storage.read(dataset_key(self.name)) is None:
            raise ClusterError(
                f"A worker does not see {self.name!r} in {self.storage.location}. Keep the store in a bucket or on "
                "a file system that all nodes share."
            )

    def array(self, hook: str) -> HookArray:
        self.require([hook])
        return HookArray(self.storage, self.record, *self.source(hook))

    def receipt(self, extraction: ExtractionRecord, part: int) -> Receipt:
        key = extraction.receipt_key(part)
        return Receipt.of_part(self.storage, key, self.storage.read(key), part, self.record.repair_advice)

    def sequences(self, part: int, columns: Sequence[str] | None = None) -> pa.Table:
        """The sequences whose first row is in a part."""
        return next(self.tables([part], columns))

    def tables(self, parts: Sequence[int], columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """`sequences` of each part, with their reads overlapped. An annotated field has its latest values."""
        record, storage = self.record, self.storage
        stored = [*SEQUENCE_FIELDS.names, *record.columns, *map(token_field, record.token_columns)]
        stored += [INPUT_ROW] if record.input_rows else []
        always = ["sequence", "first_row", "token_count", *([POOLED] if record.pools_some else [])]
        wanted = dict.fromkeys([*([*stored, *self.annotated] if columns is None else columns), *always])
        own = [name for name in wanted if name not in self.annotated]
        added = [(a, some) for a in self.annotations if (some := [n for n in wanted if self.annotated.get(n) is a])]
        contents = storage.read_many(
            Request(key)
            for part in parts
            for key in (record.table_key("sequences", part), *(annotation.table_key(part) for annotation, _ in added))
        )
        for part in parts:
            key, check = record.table_key("sequences", part), functools.partial(self._fits_part, part)
            table = decode_table(storage, key, next(contents), own, advice=_REWRITE_TABLES, check=check)
            for annotation, names in added:
                more = self.decode_annotation(annotation, part, next(contents), names)
                table = pa.table([*table.columns, *more.columns], [*table.column_names, *more.column_names])
            yield table

    def texts(self, part: int) -> Iterator[str | None]:
        """The text of each of a part's `sequences`, in memory that does not hold them all."""
        key = self.record.table_key("sequences", part)
        check = functools.partial(self._fits_part, part)
        return decode_values(self.storage, key, "text", advice=_REWRITE_TABLES, check=check)

    def decode_annotation(
        self, annotation: AnnotationRecord, part: int, content: Content | None, fields: list[str]
    ) -> pa.Table:
        """Every annotation was written with a seal, so a table without one is damaged."""
        key = annotation.table_key(part)
        stored = list(map(annotation.stored_as, fields))
        table = decode_table(self.storage, key, content, stored, advice=_ANNOTATE_AGAIN, check=lambda _: False)
        return table if stored == fields else table.select(stored).rename_columns(fields)

    def _fits_part(self, part: int, table: pa.Table) -> bool:
        """Whether these sequences follow each other, and fill the part from their first to its end."""
        numbers = [table[name] for name in ("sequence", "first_row", "token_count")]
        if not has_fields(table, SEQUENCE_FIELDS) or any(column.null_count for column in numbers):
            return False
        (sequences, first_rows, counts), rows = map(np.asarray, numbers), self.record.rows_of(part)
        if not len(table):
            return self.record.per_token
        ends = first_rows + (counts if self.record.per_token else 1)
        if "token_ids" in table.column_names and not self.record.is_imported:
            lists = table["token_ids"].combine_chunks()
            if lists.values.null_count or not np.array_equal(lists.value_lengths(), counts):
                return False
        in_order = (np.diff(sequences) == 1).all() and (first_rows[1:] == ends[:-1]).all() and counts.min() > 0
        return bool(
            in_order and rows.start <= first_rows[0] and first_rows[-1] < rows.stop <= ends[-1] <= self.record.rows
        )

    def sequences_touching(self, part: int, stop: int | None = None) -> pa.Table:
        """The sequences with a row in a part, or in those up to `stop`. The first may have started earlier."""
        columns = ["sequence", "first_row", "token_count", "token_ids"]
        table = pa.concat_tables(self.tables(range(part, stop or part + 1), columns))
        if len(table) and table["first_row"][0].as_py() == self.record.rows_of(part).start:
            return table
        earlier = (self.sequences(before, columns) for before in reversed(range(part)))
        if (reaching := next((before[-1:] for before in earlier if len(before)), None)) is None:
            url = self.storage.url(self.record.table_key("sequences", 0))
            raise DamagedError(f"{url} is damaged. {_REWRITE_TABLES}")
        return pa.concat_tables([reaching, table])


def _read_extraction(storage: Storage, record: DatasetRecord, key: str) -> ExtractionRecord:
    extraction = ExtractionRecord.decode(storage.url(key), storage.read(key) or b"")
    if extraction.key != key:
        raise DamagedError(f"{storage.url(key)} is a copy of another file. {extraction.advice}")
    if record.shard_rows % extraction.chunk_rows:
        raise DamagedError(f"{storage.url(key)} is damaged: its chunks do not fit the shards. {extraction.advice}")
    return extraction


def _read_annotation(storage: Storage, number: int, key: str) -> tuple[AnnotationRecord, bool]:
    """The record, and whether it counts."""
    annotation = AnnotationRecord.decode(storage.url(key), storage.read(key) or b"")
    if annotation.key != key or annotation.number != number:
        raise DamagedError(f"{storage.url(key)} is a copy, or the one before it is missing. {annotation.advice}")
    return annotation, annotation.joint is None or storage.read(outcome_key(annotation.joint)) == COMMITTED
