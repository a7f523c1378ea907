"""Checks of everything that a store's records promise."""

import collections
import functools
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from actstore.errors import DamagedError, listing, message_of
from actstore.notes import note
from actstore.store.edit.removal import is_being_removed
from actstore.store.format.arrays import HookArray, Read, read_all
from actstore.store.format.dataset import Dataset
from actstore.store.format.layout import (
    ABANDONED,
    REPAIR,
    VOCABULARY_KEY,
    ExtractionRecord,
    outcome_key,
    pending_key,
    token_column,
)
from actstore.store.format.summaries import read_summaries
from actstore.store.format.tables import read_table
from actstore.store.format.vocabulary import read_vocabulary
from actstore.store.read.stream import BLOCK_VALUES
from actstore.store.store import Store
from actstore.store.writing import rows_table, zarr_documents

# The folder of an extraction's values or receipts, or of an annotation's tables. Zarr metadata precedes the record.
_DATA = re.compile(
    r"(data|receipts)/(?P<dataset>[^/]+/[^/]+)/(annotations/)?(?P<own>[0-9a-f]{16})(\.zarr|\.stats)?/(?!.*zarr\.json$)"
)


@dataclass(frozen=True)
class Problem:
    dataset: str | None
    part: int | None
    problem: str
    key: str = ""  # of the object at fault; for a part's values, of its receipt; none if a repair cannot help


@contextmanager
def _noting(problems: list[Problem], dataset: Dataset | None, part: int | None, key: str) -> Iterator[None]:
    try:
        yield
    except DamagedError as error:
        cause = message_of(error).removesuffix(REPAIR).strip()
        problems.append(Problem(dataset.name if dataset else None, part, cause, key))


def check_store(store: Store, datasets: Sequence[Dataset]) -> list[Problem]:
    """What belongs to no dataset: the vocabulary, the vectors, and files that no record names."""
    problems: list[Problem] = []
    storage = store._storage
    if any(not dataset.record.is_imported for dataset in datasets):
        with _noting(problems, None, None, VOCABULARY_KEY):
            read_vocabulary(storage)
    for name in store.vectors:
        with _noting(problems, None, None, ""):
            store.vectors[name]
    files: dict[str, list[str]] = collections.defaultdict(list)
    for top in ("catalog", "data", "receipts"):
        for key in storage.keys(f"{top}/"):
            files[key.partition("/")[0]].append(f"{top}/{key}")
    for dataset in datasets:
        problems += _unnamed_data(dataset, files[dataset.name])
    for name in sorted({*files, *storage.keys("removals/")} - set(store)):
        remove = f"`actstore remove STORE {name}`"
        problem = f"It has files, but no record. Run the command that made them again, or {remove}."
        if is_being_removed(storage, name):
            problem = f"Its removal was stopped. Finish it with {remove}."
        problems.append(Problem(name, None, problem))
    return problems


def _unnamed_data(dataset: Dataset, keys: Sequence[str]) -> list[Problem]:
    """Values and labels that no record names, except those of an annotate that has not ended."""
    extractions = {*dataset.marked, *(extraction.fingerprint for extraction in dataset.extractions)}
    named = extractions | {annotation.fingerprint for annotation in (*dataset.annotations, *dataset.uncommitted)}
    folders: dict[tuple[str, str], str] = {}
    for key in keys:
        match = _DATA.match(key)
        if match and not (match["dataset"] == dataset.record.folder and match["own"] in named):
            folders.setdefault((match["dataset"], match["own"]), match[0].removesuffix("/"))
    problems = []
    for folder in folders.values():
        if pending_key(folder) in keys:
            _note_stopped(dataset)
            continue
        what, command = ("labels", "annotate") if "/annotations/" in folder else ("values", "command")
        problem = (
            f"{dataset.storage.url(folder)} holds {what} that no record names: the record is lost, or the {command} "
            f"was stopped. Run that {command} again, restore catalog/{dataset.name} from a copy, or delete the folder."
        )
        problems.append(Problem(dataset.name, None, problem))
    return problems


def _note_stopped(dataset: Dataset) -> None:
    note(f"An annotate of {dataset.name} was stopped, or is still running. It has changed no label.")


def check_records(dataset: Dataset) -> list[Problem]:
    """What belongs to no one part: the completion markers, the Zarr metadata and the merged summaries."""
    problems: list[Problem] = []
    storage = dataset.storage
    again = "Run the command that made it again"
    for lost in sorted(dataset.marked - {extraction.fingerprint for extraction in dataset.extractions}):
        url = storage.url(f"catalog/{dataset.record.folder}/{lost}.json")
        problems.append(Problem(dataset.name, None, f"{url} is missing. {again}: finished parts are kept."))
    for annotation in dataset.uncommitted:
        key = outcome_key(annotation.joint or "")
        if storage.read(key) == ABANDONED:
            continue
        if storage.read(pending_key(key)) is not None:
            _note_stopped(dataset)
        else:
            columns = listing(map(token_column, (*annotation.fields, *annotation.dropped)))
            problem = f"{storage.url(key)} is missing, so the annotation of {columns} is lost. Run annotate again."
            problems.append(Problem(dataset.name, None, problem))
    if not dataset.extractions and not problems:
        problems.append(Problem(dataset.name, None, f"It has no hooks. {again}, or remove it."))
    for extraction in dataset.extractions:
        if not dataset.is_complete(extraction):
            progress = f"{len(dataset.finished_parts(extraction))} of {dataset.record.parts} parts are done"
            step = " Import or copy it again." if dataset.record.is_imported else ""
            problems.append(Problem(dataset.name, None, f"It is incomplete: {progress}.{step}", extraction.mark_key))
        elif not dataset.record.has_rows:
            for hook in extraction.hooks:
                with _noting(problems, dataset, None, extraction.summary_key(hook)):
                    read_summaries(storage, extraction.summary_key(hook))
        for key, document in zarr_documents(dataset.record, extraction).items():
            if _geometry(storage.read(key) or b"") != _geometry(document):
                problems.append(Problem(dataset.name, None, f"{storage.url(key)} is missing or changed.", key))
    return problems


def _geometry(document: bytes) -> object:
    """What a reader needs of Zarr metadata. The rest may differ between versions of zarr-python."""
    try:
        fields = json.loads(document)
        layout = ("node_type", "shape", "chunk_grid", "chunk_key_encoding", "dimension_names")
        standard = [fields.get("attributes", {}).get(name) for name in ("mean", "deviation")]
        return [fields.get(name) for name in (*layout, "data_type", "codecs", "fill_value")] + standard
    except (ValueError, AttributeError, RecursionError):
        return None


def check_parts(dataset: Dataset, parts: Sequence[int]) -> list[Problem]:
    """Read all of some parts."""
    checked = dataset.storage.map(functools.partial(_check_part, dataset), parts)
    return [problem for problems in checked for problem in problems]


def damaged_parts(dataset: Dataset, extraction: ExtractionRecord) -> list[int]:
    """The parts of a complete extraction whose values cannot be read."""
    parts = range(dataset.record.parts)
    problems = dataset.storage.map(functools.partial(_check_values, dataset, extraction), parts)
    return [part for part, some in zip(parts, problems, strict=True) if some]


def _check_part(dataset: Dataset, part: int) -> list[Problem]:
    """Its tables and, unless it is still to be extracted, its receipts and every chunk."""
    problems: list[Problem] = []
    storage = dataset.storage
    record = dataset.record
    with _noting(problems, dataset, part, record.table_key("sequences", part)):
        dataset.as_of(0).sequences(part)
    for annotation in {annotation.number: annotation for annotation in dataset.annotated.values()}.values():
        with _noting(problems, dataset, part, ""):
            dataset.decode_annotation(annotation, part, storage.read(annotation.table_key(part)), annotation.fields)
    done = [e for e in dataset.extractions if dataset.is_complete(e) or storage.read(e.receipt_key(part)) is not None]
    if done and record.has_rows:
        with _noting(problems, dataset, part, record.table_key("rows", part)):
            read_table(storage, record.table_key("rows", part), check=functools.partial(_is_rows_table, dataset, part))
    for extraction in done:
        if record.has_rows or not dataset.is_complete(extraction):  # merged statistics have no use for receipts
            problems += _check_values(dataset, extraction, part)
    return problems


def _is_rows_table(dataset: Dataset, part: int, table: pa.Table) -> bool:
    try:
        expected = rows_table(dataset, part)
    except DamagedError:  # a table of sequences, which is listed by itself
        return True
    return bool(table.select(expected.column_names).equals(expected))


def _check_values(dataset: Dataset, extraction: ExtractionRecord, part: int) -> list[Problem]:
    problems: list[Problem] = []
    key, rows = extraction.receipt_key(part), dataset.record.rows_of(part)
    with _noting(problems, dataset, part, key):
        dataset.receipt(extraction, part)
    for hook in () if problems else extraction.hooks:
        with _noting(problems, dataset, part, key):
            if dataset.record.has_rows:
                array = HookArray(dataset.storage, dataset.record, extraction, hook)
                step = max(BLOCK_VALUES // array.width, 1)
                blocks = (np.arange(start, min(start + step, rows.stop)) for start in rows[::step])
                collections.deque(
                    read_all(array.storage, (Read(array, b, array.stored_dtype, None) for b in blocks)), maxlen=0
                )
            else:
                read_summaries(dataset.storage, extraction.summary_key(hook, part))
    return problems
