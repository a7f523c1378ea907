"""A dataset as its records describe it: which hooks are whole, and where their values and tables are."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from actstore.errors import ClusterError, DamagedError, IncompleteError
from actstore.hooks import HookMenu, canonical, depth_of, in_order, layer_of, site_of
from actstore.store.arrays import HookArray
from actstore.store.layout import DatasetRecord, ExtractionRecord, ModelRecord, Receipt, dataset_key
from actstore.store.objects import Request
from actstore.store.storage import Storage
from actstore.store.tables import decode_table, has_fields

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


@dataclass(frozen=True)
class Dataset:
    storage: Storage
    model: ModelRecord
    record: DatasetRecord
    extractions: tuple[ExtractionRecord, ...]
    marked: frozenset[str]  # the fingerprints of the extractions that are complete
    index: dict[str, pa.Table] = field(default_factory=dict, compare=False, repr=False)  # as much as has been read

    @classmethod
    def load(cls, storage: Storage, model: ModelRecord, name: str) -> Dataset | None:
        content = storage.read(dataset_key(name))
        if content is None:
            return None
        record = DatasetRecord.decode(storage, dataset_key(name), content)
        if record.name != name:
            raise DamagedError(f"{storage.url(dataset_key(name))} describes {record.name!r}. Use that name.")
        folder = f"catalog/{record.folder}/"
        keys = storage.keys(folder)
        names = [folder + key for key in keys if key.endswith(".json")]
        extractions = tuple(storage.map(functools.partial(_read_extraction, storage, record), names))
        marked = frozenset(key.removesuffix(".complete") for key in keys if key.endswith(".complete"))
        return cls(storage, model, record, extractions, marked)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "index": {}}

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def complete(self) -> bool:
        return bool(self.extractions) and all(self.is_complete(self.source(hook)[0]) for hook in self.hooks)

    @property
    def resume_advice(self) -> str:
        return "Run the command that made it again to resume."

    def is_complete(self, extraction: ExtractionRecord) -> bool:
        return extraction.fingerprint in self.marked

    @property
    def hooks(self) -> list[str]:
        """Every hook that was asked for, complete or not, under the name that it was extracted by."""
        names = {canonical(hook): hook for extraction in self.extractions for hook in extraction.hooks}
        return in_order(names.values())

    def menu(self, hooks: Sequence[str] | None = None) -> HookMenu:
        """The hooks to pick from: all, or those that an earlier selection left."""
        if hooks is not None and list(hooks) != self.hooks:
            return HookMenu(f"This selection of {self.name!r}", hooks, self.layers)
        verb = "import" if self.record.is_imported else "extract"
        return HookMenu(repr(self.name), self.hooks, self.layers, f"Add it by running {verb} again with {{flag}}.")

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
        return max(found, key=lambda pair: self.is_complete(pair[0]))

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
        """`sequences` of each part, with their reads overlapped."""
        named = [*SEQUENCE_FIELDS.names, *self.record.columns] if columns is None else columns
        wanted = list(dict.fromkeys([*named, "sequence", "first_row", "token_count"]))
        contents = self.storage.read_many(Request(self.record.table_key("sequences", part)) for part in parts)
        for part, content in zip(parts, contents, strict=True):
            key, check = self.record.table_key("sequences", part), functools.partial(self._fits_part, part)
            yield decode_table(self.storage, key, content, wanted, advice=_REWRITE_TABLES, check=check)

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

    def sequences_touching(self, part: int) -> pa.Table:
        """The sequences with a row in a part: those that start in it, and one that may reach into it."""
        columns = ["sequence", "first_row", "token_count", "token_ids"]
        table = self.sequences(part, columns)
        if len(table) and table["first_row"][0].as_py() == self.record.rows_of(part).start:
            return table
        earlier = (self.sequences(before, columns) for before in reversed(range(part)))
        if (reaching := next((before[-1:] for before in earlier if len(before)), None)) is None:
            url = self.storage.url(self.record.table_key("sequences", 0))
            raise DamagedError(f"{url} is damaged. {_REWRITE_TABLES}")
        return pa.concat_tables([reaching, table])


def _read_extraction(storage: Storage, record: DatasetRecord, key: str) -> ExtractionRecord:
    extraction = ExtractionRecord.decode(storage, key, storage.read(key) or b"")
    if extraction.key != key:
        raise DamagedError(f"{storage.url(key)} is a copy of another file. {extraction.advice}")
    if record.shard_rows % extraction.chunk_rows:
        raise DamagedError(f"{storage.url(key)} is damaged: its chunks do not fit the shards. {extraction.advice}")
    return extraction
