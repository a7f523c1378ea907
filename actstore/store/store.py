"""An open store: its model, its datasets and its vectors."""

from __future__ import annotations

import html
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from actstore.errors import DamagedError, NotFoundError, UsageError, listing, message_of, suggestion
from actstore.hooks import describe_hooks
from actstore.records import ModelRecord
from actstore.results import Result
from actstore.storage import Storage, open_storage
from actstore.store.format.dataset import Dataset
from actstore.store.format.layout import FORMAT, STORE_KEY, StoreRecord, is_name
from actstore.store.read.unions import Union
from actstore.store.recall import selected_again
from actstore.store.saved_vectors import Vectors
from actstore.store.selection import Selection
from actstore.vectors import Origin

_INFO_COLUMNS = ("dataset", "documents", "sequences", "rows", "keep", "hooks", "bytes", "parts", "parts_done")
_NAME_AND_FILTER = re.compile(r"\s*([^\[\]]*?)\s*\[(.*)\]\s*", re.DOTALL)
_FILTER_THEN_NAME = re.compile(r"^[^'\[\]]*\[(?:[^'\[\]]|'[^']*')*\]\s*\+")


def open_store(store: str | Path | Store) -> Store:
    """Open the store in a folder, or under s3://BUCKET/PREFIX or gs://BUCKET/PREFIX. Reads metadata only."""
    if isinstance(store, Store):
        return store
    storage = open_storage(store)
    model = stored_model(storage)
    if model is None:
        raise UsageError(f"There is no store at {store}. Check the path, or make one with `actstore extract`.")
    return Store(storage, model)


def store_of(selection: Selection) -> Store:
    """The store that a selection is from."""
    dataset = selection.union.first
    return Store(dataset.storage, dataset.model)


def stored_model(storage: Storage) -> ModelRecord | None:
    """The model of the store there, or None if there is nothing at all. Anything else is refused."""
    content = storage.read(STORE_KEY)
    if content is None:
        if storage.is_empty():
            return None
        content = storage.read(STORE_KEY)  # another run may have made the store since
    if content is None:
        raise UsageError(
            f"{storage.location} is not a store: it has no {STORE_KEY}. Name a store, or for a new one "
            "an empty or missing folder."
        )
    try:
        version = json.loads(content)["format"]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise DamagedError(f"{storage.url(STORE_KEY)} is damaged. Restore it from a copy.") from None
    if version != FORMAT:
        raise UsageError(
            f"{storage.location} has format {version}, and this actstore reads {FORMAT}. Upgrade actstore."
        )
    return StoreRecord.decode(storage.url(STORE_KEY), content).model


class Store(Mapping[str, Selection]):
    """Datasets by name: `store["stories"]`, or with a filter `store["stories[genre = 'fantasy']"]`.

    `store["week1+week2"]` is the union of two datasets: the rows of the first, and then those of the second.

    Attributes:
        location: The folder or the URL.
        model: The name, the digest of the weights and the size of the model.
        vectors: The saved vectors, by name.
    """

    def __init__(self, storage: Storage, model: ModelRecord) -> None:
        self._storage = storage
        self.location = storage.location
        self.model = model
        self.vectors = Vectors(storage, model)

    def __iter__(self) -> Iterator[str]:
        folders = (key.partition("/") for key in self._storage.keys("catalog/"))
        return iter(sorted(name for name, _, rest in folders if rest == "dataset.json"))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Selection:
        match = _NAME_AND_FILTER.fullmatch(str(name))
        if _FILTER_THEN_NAME.search(str(name)):
            raise UsageError(
                f"In {name!r:.200}, a filter stands before a +. Put one filter at the end, where it can "
                "name the dataset: \"a+b[dataset = 'b' OR genre = 'fantasy']\"."
            )
        names = [part.strip() for part in (match[1] if match else str(name)).split("+")]
        union = Union.of(list(self._storage.map(self._dataset, names)) if len(names) > 1 else [self._dataset(names[0])])
        whole = Selection(union, (), union.name, tuple(union.hooks))
        return whole.select(where=match[2]) if match else whole

    def rows_of(self, origin: Origin) -> Selection | None:
        """The rows of an origin, if the store still holds those very datasets, and the labels that chose the rows."""
        try:
            whole = self[origin.dataset]
            return selected_again(origin, whole) if whole.record.fingerprint == origin.fingerprint else None
        except (UsageError, DamagedError):  # a dataset or a column is gone, or has been replaced by another kind
            return None

    def _dataset(self, name: str) -> Dataset:
        dataset = Dataset.load(self._storage, self.model, name) if is_name(name) else None
        if dataset is None:
            step = suggestion(name, self) or " Choose one of those, or make it with `actstore extract`."
            if "+" in name:
                step = " This takes one dataset, and not a union. Name each in turn."
            elif "[" in name:
                step = " A filter goes in brackets, all within quotes: \"stories[genre = 'fantasy']\"."
            raise NotFoundError(f"{self.location} has no dataset {name!r:.100}: it has {listing(self)}.{step}")
        return dataset

    def info(self, name: str | None = None) -> Result:
        """A table with a row for each dataset or, given a name, for each hook of that dataset."""
        if name is not None:
            datasets = [self._dataset(part.strip()) for part in name.split("+")]
            of_hooks = [
                {**({"dataset": dataset.name} if len(datasets) > 1 else {}), **_hook_line(dataset, hook)}
                for dataset in datasets
                for hook in dataset.hooks
            ]
            steered = {dataset.name: dataset.record.intervention for dataset in datasets}
            notes = [f"{part} was made under: {how.describe()}." for part, how in steered.items() if how]
            return Result(of_hooks, notes=[*notes, *_about_columns(datasets)])
        names = list(self)
        lines: list[dict[str, Any]] = []
        notes = [f"Model: {self.model.pinned}. Vectors: {listing(self.vectors)}."]
        for name, loaded in zip(names, self._storage.map(self._dataset_or_damage, names), strict=True):
            if isinstance(loaded, DamagedError):
                lines.append({**dict.fromkeys(_INFO_COLUMNS), "dataset": name, "hooks": "damaged", "complete": False})
                notes.append(f"{name} cannot be read: {message_of(loaded)}")
                continue
            lines.append(dataset_line(loaded))
            if not loaded.complete:
                notes.append(f"{name} is incomplete. {loaded.resume_advice}")
        if any("intervention" in line for line in lines):
            lines = [{**line, "intervention": line.get("intervention")} for line in lines]
        return Result(lines, notes=notes)

    def _dataset_or_damage(self, name: str) -> Dataset | DamagedError:
        try:
            return self._dataset(name)
        except DamagedError as error:
            return error

    def __repr__(self) -> str:
        lines = []
        for line in self.info().records():
            about = "damaged"
            if line["rows"] is not None:
                about = f"{line['sequences']:,} sequences, {line['rows']:,} rows; {line['hooks']}"
                about += "" if line["complete"] else f"; incomplete, {line['parts_done']} of {line['parts']} parts"
            lines.append(f"  {line['dataset']}: {about}")
        return "\n".join(
            [f"Store of {self.model.name} at {self.location}", *lines, f"  vectors: {listing(self.vectors)}"]
        )

    def _repr_html_(self) -> str:
        return f"<p>Store at <code>{html.escape(self.location)}</code></p>{self.info()._repr_html_()}"


def dataset_line(dataset: Dataset) -> dict[str, Any]:
    record = dataset.record
    unfinished = [len(dataset.finished_parts(e)) for e in dataset.extractions if not dataset.is_complete(e)]
    return {
        "dataset": record.name,
        "documents": record.documents,
        "sequences": record.sequences,
        "rows": record.rows,
        "keep": record.keep,
        "hooks": describe_hooks(dataset.hooks),
        "bytes": sum(_hook_line(dataset, hook)["bytes"] for hook in dataset.hooks),
        "parts": record.parts,
        "parts_done": record.parts if dataset.complete else min(unfinished, default=0),
        "complete": dataset.complete,
        **({"intervention": record.intervention.describe()} if record.intervention else {}),
    }


def _about_columns(datasets: list[Dataset]) -> list[str]:
    own = dict.fromkeys(name for dataset in datasets for name in dataset.columns.of_sequences)
    tokens = dict.fromkeys(name for d in datasets for name in (*d.columns.of_tokens, *d.columns.derived))
    return [
        f"Its own columns: {listing(own, 30)}.",
        *([f"Columns of tokens: {listing(tokens, 30)}."] if tokens else []),
    ]


def _hook_line(dataset: Dataset, hook: str) -> dict[str, Any]:
    (extraction, name), record = dataset.source(hook), dataset.record
    only_stats = not record.has_rows
    return {
        "hook": hook,
        "width": extraction.hooks[name],
        "dtype": "float64" if only_stats else record.dtype_of(extraction, name),
        "bytes": record.bytes_of(extraction, name),
        "complete": dataset.is_complete(extraction),
        "path": dataset.storage.url(extraction.summary_key(name) if only_stats else extraction.array_key(name)),
    }
