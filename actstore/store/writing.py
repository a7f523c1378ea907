"""The steps of writing a dataset, in their order: tables, records, shards, receipts, the completion marker."""

import base64
import contextlib
import functools
import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
from rich.filesize import decimal

from actstore.errors import DamagedError, IncompleteError, StorageError, UsageError, flag
from actstore.hooks import canonical
from actstore.records import ModelRecord, fingerprint
from actstore.storage import Storage
from actstore.store.format.arrays import Stored, chunk_sums, encode_shard
from actstore.store.format.dataset import SEQUENCE_FIELDS as SEQUENCE_FIELDS, Dataset
from actstore.store.format.layout import (
    FORMAT,
    STORE_KEY,
    DatasetRecord,
    Dtype,
    ExtractionRecord,
    Receipt,
    Standard,
    StoreRecord,
    dataset_key,
)
from actstore.store.format.lengths import Lengths, index_long_rows, stored_lengths, write_lengths
from actstore.store.format.massive_tokens import Means
from actstore.store.format.summaries import Summaries, merge_summaries, read_summaries, write_summaries
from actstore.store.format.tables import read_table, write_table
from actstore.store.format.vocabulary import read_vocabulary, write_vocabulary
from actstore.store.read.members import Member
from actstore.store.read.pieces import Piece

CHUNK_ROWS = 32
_WRITERS = 8  # shards in flight, so that neither a disk's sync nor a bucket's latency is waited out in turn


def check_model(storage: Storage, stored: ModelRecord, model: ModelRecord) -> None:
    if (difference := stored.difference(model)) is None:
        return
    holds = f"{storage.location} holds activations of {stored.name}"
    if stored.name == model.name:
        raise UsageError(f"{holds}, which has changed since: {difference}. Restore the model, or use another store.")
    raise UsageError(f"{holds}, not of {model.name}. Use another store, since {difference}.")


def write_store(storage: Storage, model: ModelRecord, tokens: Sequence[str | bytes]) -> ModelRecord:
    """Make a store, or join one of the same model. Returns the store's record of its model."""
    record = StoreRecord(format=FORMAT, model=model)
    stored = StoreRecord.decode(storage.url(STORE_KEY), storage.create(STORE_KEY, record.encode())).model
    check_model(storage, stored, model)
    known = stored.model_dump(exclude_none=True, exclude={"weights"}) if stored.weights else {}
    completed = ModelRecord(**model.model_dump() | known) if model.weights else stored
    try:
        lacks_bytes = bool(tokens) and read_vocabulary(storage).partial is None
    except DamagedError:
        write_vocabulary(storage, tokens)
        lacks_bytes = False
    with contextlib.suppress(StorageError):  # an older store gains what it lacks, unless it is read-only
        if completed != stored:
            storage.write(STORE_KEY, StoreRecord(format=FORMAT, model=completed).encode())
        if lacks_bytes:
            write_vocabulary(storage, tokens)
    return completed


def require_room(storage: Storage, record: DatasetRecord, needed: int) -> None:
    if needed > (free := storage.free_bytes()):
        raise StorageError(
            f"{record.name!r} needs {decimal(needed)}, and {storage.location} has {decimal(int(free))} "
            f"free. Free some space, or store less with {flag('layers')}, {flag('limit')} or {flag('keep')}."
        )


def is_intact(storage: Storage, key: str) -> bool:
    try:
        read_table(storage, key)
    except DamagedError:
        return False
    return True


def has_sequences(dataset: Dataset, part: int) -> bool:
    """Whether a part's table of sequences is there, and undamaged."""
    try:
        dataset.as_of(0).sequences(part)
    except DamagedError:
        return False
    return True


def write_sequences(dataset: Dataset, part: int, sequences: pa.Table) -> None:
    key = dataset.record.table_key("sequences", part)
    write_table(dataset.storage, key, sequences, ["sequence", "document", "first_row"])


def rows_table(dataset: Dataset, part: int) -> pa.Table:
    """A part's table of rows. It follows from the sequences, and is there for other tools."""
    rows = dataset.record.rows_of(part)
    piece = Piece(Member(dataset), part, np.arange(rows.start, rows.stop), dataset.sequences_touching(part))
    return piece.columns.table(["sequence", "position", "token_id"]).add_column(0, "row", pa.array(piece.stored))


def write_rows(dataset: Dataset, part: int) -> None:
    key = dataset.record.table_key("rows", part)
    write_table(dataset.storage, key, rows_table(dataset, part), ["row", "sequence", "position"])


def new_extraction(
    record: DatasetRecord,
    hooks: Mapping[str, int],
    source: str | None = None,
    dtype: Dtype | None = None,
    standards: Mapping[str, Standard] | None = None,
    cutoffs: Mapping[str, float] | None = None,
) -> ExtractionRecord:
    """An int8 extraction can be written only once it has its standards."""
    chunk_rows = int(np.gcd(CHUNK_ROWS, record.shard_rows))
    dtype, standards = dtype or record.first_dtype, dict(standards or {})
    digests = [*(standard.digest for standard in standards.values()), *([dict(cutoffs)] if cutoffs else [])]
    return ExtractionRecord.model_construct(
        dataset=record.folder,
        fingerprint=fingerprint(dict(hooks), dtype, record.precision, chunk_rows, source, *digests),
        hooks=dict(hooks),
        chunk_rows=chunk_rows,
        source=source,
        dtype=dtype,
        standards=standards,
        cutoffs=dict(cutoffs or {}),
    )


def widen(dataset: Dataset, narrow: ExtractionRecord) -> tuple[Dataset, ExtractionRecord]:
    """Replace an unfinished float16 extraction by an empty one of float32, and return the dataset with it."""
    storage, record = dataset.storage, dataset.record
    wide = new_extraction(record, narrow.hooks, dtype="float32", cutoffs=narrow.cutoffs)
    storage.delete(narrow.receipts_prefix)
    storage.delete(f"{narrow.group_key}/")
    require_room(storage, record, record.bytes_of(wide))
    storage.write(dataset_key(record.name), record.model_copy(update={"dtype": "mixed"}).encode())
    write_extraction(storage, record, wide)
    storage.delete(narrow.key)
    widened = dataset.reloaded()
    if all(extraction.dtype == "float32" for extraction in widened.extractions):
        storage.write(dataset_key(record.name), record.model_copy(update={"dtype": "float32"}).encode())
    return dataset.reloaded(), wide


def zarr_documents(record: DatasetRecord, extraction: ExtractionRecord) -> dict[str, bytes]:
    """The `zarr.json` of an extraction's group and of each of its arrays, by key."""
    if not record.has_rows:
        return {}
    documents = {extraction.group_key: {"attributes": {}, "zarr_format": 3, "node_type": "group"}}
    documents |= {extraction.array_key(hook): _zarr_array(record, extraction, hook) for hook in extraction.hooks}
    return {f"{key}/zarr.json": json.dumps(document, indent=2).encode() for key, document in documents.items()}


def _zarr_array(record: DatasetRecord, extraction: ExtractionRecord, hook: str) -> dict[str, Any]:
    width, standard = extraction.stored_width(hook), extraction.standards.get(hook)
    attributes = {}
    if standard:
        attributes = {
            name: array.tolist() for name, array in zip(("mean", "deviation"), standard.arrays(), strict=True)
        }
    codecs = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
    sharding = {
        "chunk_shape": [extraction.chunk_rows, width],
        "codecs": codecs,
        "index_codecs": codecs,
        "index_location": "end",
    }
    return {
        "shape": [record.rows, width],
        "data_type": record.dtype_of(extraction, hook),
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [record.shard_rows, width]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": 0 if standard else "NaN",
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        "attributes": attributes,
        "dimension_names": ["row", f"feature_{width}"],  # xarray wants one length for a name in a group
        "zarr_format": 3,
        "node_type": "array",
        "storage_transformers": [],
    }


def claim_hooks(storage: Storage, extraction: ExtractionRecord) -> bool:
    """Of two imports of one hook at once, only one may go on. Two extractions need no claim: their values agree."""
    if extraction.source is None:
        return True
    claim = f"{extraction.source}\n".encode()
    return all(storage.create(extraction.claim_key(canonical(hook)), claim) == claim for hook in extraction.hooks)


def write_extraction(storage: Storage, record: DatasetRecord, extraction: ExtractionRecord) -> None:
    for key, document in zarr_documents(record, extraction).items():
        storage.write(key, document)
    storage.write(extraction.key, extraction.encode())


def write_part(
    dataset: Dataset, extraction: ExtractionRecord, part: int, values: Mapping[str, Stored | Means | Summaries]
) -> None:
    """Write a part's table of rows and its shard, or its summaries, for every hook, and then its receipt."""
    storage, record = dataset.storage, dataset.record

    lengths: dict[str, Lengths | None] = {}
    massive = {hook: means.by_row() for hook, means in values.items() if isinstance(means, Means)}

    def write(hook: str) -> tuple[str, str] | None:
        content = values[hook]
        if isinstance(content, Means):
            content = content.rows
        if not isinstance(content, np.ndarray):
            try:
                write_summaries(storage, extraction.summary_key(hook, part), content)
            except StorageError:
                if storage.read(extraction.mark_key) is None:  # else another run has finished, and cleared the folder
                    raise
            return None
        shape = len(record.rows_of(part)), extraction.stored_width(hook)
        if content.shape != shape or content.dtype != record.dtype_of(extraction, hook):
            raise ValueError(f"Part {part} of {hook} was computed as {content.dtype} of the shape {content.shape}.")
        lengths[hook] = stored_lengths(dataset, extraction, hook, content)
        crcs = bytearray()
        shard = encode_shard(content, record.shard_rows, extraction.chunk_rows, crcs)
        storage.write(extraction.shard_key(hook, part), shard)
        return base64.b64encode(crcs).decode(), chunk_sums(content[:, : extraction.hooks[hook]], extraction.chunk_rows)

    with ThreadPoolExecutor(_WRITERS) as pool:
        written = pool.map(write, extraction.hooks)
        if record.has_rows:
            write_rows(dataset, part)
        checks = {hook: pair for hook, pair in zip(extraction.hooks, written, strict=True) if pair}
    write_lengths(dataset, extraction, part, {hook: some for hook in checks if (some := lengths[hook]) is not None})
    crcs, sums = ({hook: pair[kind] for hook, pair in checks.items()} for kind in (0, 1))
    storage.write(extraction.receipt_key(part), Receipt(part=part, crcs=crcs, sums=sums, massive=massive).encode())


def write_mark(dataset: Dataset, extraction: ExtractionRecord) -> None:
    """Mark an extraction complete, if every part has its receipt."""
    storage, parts = dataset.storage, range(dataset.record.parts)
    if storage.read(extraction.key) is None or dataset.finished_parts(extraction) != set(parts):
        raise IncompleteError(
            f"Parts of {dataset.name!r} are not in {storage.location}: it was removed while it was being written, "
            "or the workers wrote somewhere else. Check that they see the same store, and run the command again."
        )
    if not dataset.record.has_rows:
        _merge_parts(dataset, extraction)
    elif dataset.record.per_token:
        index_long_rows(dataset, extraction)
    storage.write(extraction.mark_key, b"complete\n")
    storage.clear_drafts(f"data/{extraction.dataset}/")
    if not dataset.record.has_rows:
        storage.delete(extraction.partial_summaries_prefix)


def _merge_parts(dataset: Dataset, extraction: ExtractionRecord) -> None:
    storage = dataset.storage
    for hook in extraction.hooks:
        keys = (extraction.summary_key(hook, part) for part in range(dataset.record.parts))
        try:
            merged = functools.reduce(merge_summaries, storage.map(functools.partial(read_summaries, storage), keys))
            write_summaries(storage, extraction.summary_key(hook), merged)
        except DamagedError:
            if not is_intact(storage, extraction.summary_key(hook)):  # else another run has merged and cleared them
                raise
