"""Bytes to lines, and the formats that need no more than that."""

import gzip
import io
import zlib
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from actstore.errors import UsageError, flag
from actstore.inputs.paths import COMPRESSIONS, InputPath, compression, unreadable
from actstore.inputs.records import MAX_CHARACTERS, Records, too_long
from actstore.inputs.values import Cell

PIECE_CHARACTERS = 1 << 16


def check_encoding(encoding: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except (LookupError, ValueError):
        raise UsageError(
            f"{flag('encoding', encoding)} is unknown. Give one of Python's, such as utf-8, utf-16 or cp1252."
        ) from None


def pieces(path: InputPath, encoding: str, size: int = PIECE_CHARACTERS) -> Iterator[str]:
    """A file's lines, in pieces of at most `size` characters, with no BOM and with LF for every line end."""
    line = 1
    try:
        with path.open("rb") as raw, io.TextIOWrapper(_decompressed(raw, compression(path)), encoding) as file:
            piece = file.readline(size).removeprefix("\ufeff")
            while piece:
                if "\0" in piece:
                    raise UsageError(
                        f"{path}, line {line}: a NUL byte, so this is not {encoding} text. "
                        f"If it is UTF-16, give {flag('encoding', 'utf-16-le')}; otherwise remove the NUL bytes."
                    )
                yield piece
                line += piece.endswith("\n")
                piece = file.readline(size)
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):  # the decoder reads ahead of the lines given so far
            line += error.object.count(b"\n", 0, error.start)
        raise UsageError(
            f"{path}, line {line}: this is not {encoding} text. "
            f"Give the file's encoding with {flag('encoding')} (such as cp1252 or utf-16), or save it as UTF-8."
        ) from None
    except (OSError, zlib.error, EOFError) as error:
        if isinstance(error, OSError) and (error.errno or not compression(path)):
            raise unreadable(path, error) from None
        raise UsageError(
            f"{path} is not a whole {COMPRESSIONS[compression(path)]} file ({error}). Copy it again, or drop "
            f"{compression(path)} from its name if it is not compressed."
        ) from None


def _decompressed(file: Any, suffix: str) -> Any:
    if suffix == ".gz":
        return gzip.GzipFile(fileobj=file)
    return pa.CompressedInputStream(file, "zstd") if suffix == ".zst" else file


def lines(path: InputPath, encoding: str) -> Iterator[str]:
    """A file's lines, with their ends."""
    for number, line in enumerate(pieces(path, encoding, MAX_CHARACTERS + 2), 1):  # room for a BOM and an LF
        if len(line) - line.endswith("\n") > MAX_CHARACTERS:
            raise too_long(f"{path}, line {number}")
        yield line


def whole_record(path: InputPath, encoding: str) -> Records:
    text = io.StringIO()
    for piece in pieces(path, encoding):
        text.write(piece)
        if text.tell() > MAX_CHARACTERS:
            raise too_long(str(path))
    yield str(path), {"text": text.getvalue()}


def line_records(path: InputPath, encoding: str) -> Records:
    for number, line in enumerate(lines(path, encoding), 1):
        yield f"{path}, line {number}", {"text": line.removesuffix("\n")}


def labelled_records(path: InputPath, encoding: str) -> Records:
    for place, fields in line_records(path, encoding):
        label, text = [*str.split(fields["text"], maxsplit=1), "", ""][:2]
        yield place, {"text": text, "label": Cell(label)}
