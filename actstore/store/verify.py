"""Checks of everything that a store's records promise."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from actstore.errors import DamagedError
from actstore.store.arrays import HookArray
from actstore.store.dataset import Dataset
from actstore.store.layout import DATASET_FOLDERS, REPAIR, VOCABULARY_KEY, vector_key
from actstore.store.store import Store
from actstore.store.summaries import read_summaries
from actstore.store.tables import read_table
from actstore.store.writing import zarr_documents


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
        problems.append(Problem(dataset.name if dataset else None, part, str(error).removesuffix(REPAIR).strip(), key))


def check_store(store: Store, datasets: Sequence[Dataset]) -> list[Problem]:
    """What belongs to no dataset: the vocabulary, the vectors, and files whose dataset has no record."""
    problems: list[Problem] = []
    storage = store._storage
    if any(not dataset.record.is_imported for dataset in datasets):
        with _noting(problems, None, None, VOCABULARY_KEY):
            read_table(storage, VOCABULARY_KEY)
    for name in store.vectors:
        with _noting(problems, None, None, ""):
            read_table(storage, vector_key(name), advice="Make the vector again with --overwrite.")
    folders = {key.partition("/")[0] for top in DATASET_FOLDERS if top != "cache" for key in storage.keys(f"{top}/")}
    for name in sorted(folders - set(store)):
        step = f"Run the command that made them again, or `actstore remove STORE {name}`."
        problems.append(Problem(name, None, f"It has files, but no record. {step}"))
    return problems


def check_records(dataset: Dataset) -> list[Problem]:
    """What belongs to no one part: the marks, the Zarr metadata and the merged summaries."""
    problems: list[Problem] = []
    storage = dataset.storage
    again = "Run the command that made it again"
    for lost in sorted(dataset.marked - {extraction.fingerprint for extraction in dataset.extractions}):
        url = storage.url(f"catalog/{dataset.record.folder}/{lost}.json")
        problems.append(Problem(dataset.name, None, f"{url} is missing. {again}: finished parts are kept."))
    if not dataset.extractions and not problems:
        problems.append(Problem(dataset.name, None, f"It has no hooks. {again}, or remove it."))
    for extraction in dataset.extractions:
        if not dataset.is_complete(extraction):
            progress = f"{len(dataset.finished_parts(extraction))} of {dataset.record.parts} parts are done"
            step = " Import it again." if dataset.record.is_imported else ""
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
        return [fields.get(name) for name in (*layout, "data_type", "codecs", "fill_value")]
    except (ValueError, AttributeError):
        return None


def check_part(dataset: Dataset, part: int) -> list[Problem]:
    """Read all of a part: its tables and, unless it is still to be extracted, its receipts and every chunk."""
    problems: list[Problem] = []
    storage, record = dataset.storage, dataset.record
    with _noting(problems, dataset, part, record.table_key("sequences", part)):
        dataset.sequences(part)
    done = [e for e in dataset.extractions if dataset.is_complete(e) or storage.read(e.receipt_key(part)) is not None]
    if done and record.has_rows:
        with _noting(problems, dataset, part, record.table_key("rows", part)):
            read_table(storage, record.table_key("rows", part))
    for extraction in done:
        if not record.has_rows and dataset.is_complete(extraction):
            continue  # its parts are merged, and their receipts vouch for nothing any more
        key, known = extraction.receipt_key(part), len(problems)
        with _noting(problems, dataset, part, key):
            dataset.receipt(extraction, part)
        for hook in extraction.hooks if len(problems) == known else ():
            with _noting(problems, dataset, part, key):
                if record.has_rows:
                    rows = record.rows_of(part)
                    HookArray(storage, record, extraction, hook, dataset.receipt).read(np.arange(rows.start, rows.stop))
                else:
                    read_summaries(storage, extraction.summary_key(hook, part))
    return problems
