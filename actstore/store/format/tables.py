"""Parquet objects that notice damage. Each knows its own key, and is sealed with a CRC of all its bytes.

Parquet's own checksums cover the pages but not the footer, where one flipped bit can rename a column or drop rows. A
file without a seal, from 1.0.0 or another tool, is checked by its pages' CRCs and against what it should hold.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from actstore.errors import DamagedError
from actstore.storage import Content, Storage

_KEY = b"actstore.key"
_SEAL = "actstore.seal"
_VALUES_AT_ONCE = 128
_SEAL_BYTES = 24  # the file's size and its CRC, in hexadecimal
_BEFORE_SEAL = _SEAL.encode() + bytes([0x18, _SEAL_BYTES])  # Thrift's header of the value that follows

Check = Callable[[pa.Table], bool]


def write_table(storage: Storage, key: str, table: pa.Table, counters: Sequence[str] = ()) -> None:
    storage.write(key, encode_table(key, table, counters))


def encode_table(key: str, table: pa.Table, counters: Sequence[str] = ()) -> bytes:
    """`counters` are columns that rise in small steps, which delta coding shrinks to almost nothing."""
    metadata = {name: value for name, value in (table.schema.metadata or {}).items() if name != _SEAL.encode()}
    labelled, sink = table.replace_schema_metadata({**metadata, _KEY: key}), pa.BufferOutputStream()
    with pq.ParquetWriter(
        sink,
        labelled.schema,
        compression="zstd",
        write_page_checksum=True,
        write_statistics=list(counters),
        use_dictionary=False,
        column_encoding=dict.fromkeys(counters, "DELTA_BINARY_PACKED"),
    ) as writer:
        writer.write_table(labelled)
        writer.add_key_value_metadata({_SEAL: "0" * _SEAL_BYTES})
    content = sink.getvalue().to_pybytes()
    at = content.rindex(_BEFORE_SEAL) + len(_BEFORE_SEAL)
    return bytes(content[:at] + _seal(content, at) + content[at + _SEAL_BYTES :])


def read_table(
    storage: Storage, key: str, columns: Sequence[str] | None = None, *, advice: str = "", check: Check | None = None
) -> pa.Table:
    return decode_table(storage, key, storage.read(key), columns, advice=advice, check=check)


def decode_table(
    storage: Storage,
    key: str,
    content: Content | None,
    columns: Sequence[str] | None = None,
    *,
    advice: str = "",
    check: Check | None = None,
) -> pa.Table:
    """`check` says whether a table without a seal holds what it should."""

    def damaged(how: str) -> DamagedError:
        return DamagedError(f"{storage.url(key)} is {how}. {advice}".strip())

    if content is None:
        raise damaged("missing")
    content = bytes(content)
    sealed = _is_sealed(content)
    if sealed is False:
        raise damaged("damaged")
    try:
        file = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=not sealed, pre_buffer=False)
        if (file.metadata.metadata or {}).get(_KEY) != key.encode():
            raise damaged("a copy of another file")
        table = file.read(columns, use_threads=False)
        is_whole = set(columns or ()) <= set(table.column_names)
        if is_whole and not sealed:
            table.validate(full=True)
            is_whole = len(table) == file.metadata.num_rows and (check is None or check(table))
    except (OSError, ValueError, LookupError, TypeError, pa.ArrowException):
        is_whole = False
    if not is_whole:
        raise damaged("damaged")
    return table


def decode_values(storage: Storage, key: str, column: str, *, advice: str, check: Check) -> Iterator[Any]:
    """The values of one column, decoded a few at a time, since a column of long texts can be very large."""
    content = storage.read(key)
    if content is None or not _is_sealed(content):
        batches = decode_table(storage, key, content, advice=advice, check=check).to_batches(_VALUES_AT_ONCE)
    else:
        decode_table(storage, key, content, [], advice=advice)  # it may be a copy of another file
        file = pq.ParquetFile(pa.BufferReader(content), pre_buffer=False)
        batches = file.iter_batches(_VALUES_AT_ONCE, columns=[column], use_threads=False)
    for batch in batches:
        yield from batch[column].to_pylist()


def has_fields(table: pa.Table, fields: pa.Schema) -> bool:
    """Whether those of the fields that the table has are of the right types."""
    return all(table.field(field.name).type == field.type for field in fields if field.name in table.column_names)


def _seal(content: bytes, at: int) -> bytes:
    whole = np.frombuffer(content, np.uint8)
    crc = google_crc32c.extend(google_crc32c.value(whole[:at]), whole[at + _SEAL_BYTES :])
    return b"%016x%08x" % (len(content), crc)


def _is_sealed(content: bytes) -> bool | None:
    """None if it has no seal of its own: a tool that rewrites a file copies the seal, but changes the size."""
    at = content.rfind(_BEFORE_SEAL) + len(_BEFORE_SEAL)
    if at < len(_BEFORE_SEAL) or not content.startswith(b"%016x" % len(content), at):
        return None
    return content.startswith(_seal(content, at), at)
