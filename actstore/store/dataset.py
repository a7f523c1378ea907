"""A dataset as its records describe it: which hooks are whole, and where their values and tables are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from actstore.errors import ClusterError, DamagedError, IncompleteError
from actstore.hooks import HookMenu, canonical, depth_of, in_order, layer_of, site_of
from actstore.store.arrays import HookArray
from actstore.store.layout import REPAIR, DatasetRecord, ExtractionRecord, ModelRecord, Receipt, dataset_key
from actstore.store.storage import Storage
from actstore.store.tables import read_table

_KEPT_RECEIPT_BYTES = 32 << 20


@dataclass(frozen=True)
class Dataset:
    storage: Storage
    model: ModelRecord
    record: DatasetRecord
    extractions: tuple[ExtractionRecord, ...]
    marked: frozenset[str]  # the fingerprints of the extractions that are complete
    _receipts: dict[str, Receipt] = field(default_factory=dict, compare=False, repr=False)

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
        extractions = tuple(_read_extraction(storage, folder + key) for key in keys if key.endswith(".json"))
        marked = frozenset(key.removesuffix(".complete") for key in keys if key.endswith(".complete"))
        return cls(storage, model, record, extractions, marked)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_receipts": {}}

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def complete(self) -> bool:
        return bool(self.extractions) and all(self.is_complete(self.source(hook)[0]) for hook in self.hooks)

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
                    f"parts of {hook} are done. Run the command that made it again to resume."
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
        return HookArray(self.storage, self.record, *self.source(hook), self.receipt)

    def receipt(self, extraction: ExtractionRecord, part: int) -> Receipt:
        key = extraction.receipt_key(part)
        if (receipt := self._receipts.get(key)) is None:
            content = self.storage.read(key)
            if content is None:
                raise DamagedError(f"{self.storage.url(key)} is missing. {REPAIR}")
            receipt = Receipt.decode(self.storage, key, content)
            if receipt.part != part:
                raise DamagedError(f"{self.storage.url(key)} is a copy of another file. {REPAIR}")
            if len(self._receipts) * len(content) > _KEPT_RECEIPT_BYTES:
                self._receipts.clear()
            self._receipts[key] = receipt
        return receipt

    def sequences(self, part: int, columns: Sequence[str] | None = None) -> pa.Table:
        """The sequences whose first row is in a part."""
        advice = "Run the command that made the dataset again: it rewrites the tables from the inputs."
        return read_table(self.storage, self.record.table_key("sequences", part), columns, advice=advice)

    def sequences_touching(self, part: int) -> pa.Table:
        """The sequences with a row in a part: those that start in it, and one that may reach into it."""
        columns = ["sequence", "first_row", "token_count", "token_ids"]
        table = self.sequences(part, columns)
        if len(table) and table["first_row"][0].as_py() == self.record.rows_of(part).start:
            return table
        earlier = (self.sequences(before, columns) for before in reversed(range(part)))
        return pa.concat_tables([next(found[-1:] for found in earlier if len(found)), table])


def _read_extraction(storage: Storage, key: str) -> ExtractionRecord:
    extraction = ExtractionRecord.decode(storage, key, storage.read(key) or b"")
    if extraction.key != key:
        raise DamagedError(f"{storage.url(key)} is a copy of another file. {extraction.advice}")
    return extraction
