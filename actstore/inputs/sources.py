"""Which reader an input goes to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args

from actstore.errors import UsageError, flag, listing
from actstore.inputs.arrow import parquet_source
from actstore.inputs.delimited import csv_records, headerless_records
from actstore.inputs.json_files import json_records
from actstore.inputs.objects import object_source, split_paths
from actstore.inputs.paths import EXTENSIONS, File, Format, extension, file_format, find_files
from actstore.inputs.records import BATCH_ROWS, Source, fold
from actstore.inputs.text_column import USUAL_NAMES
from actstore.inputs.text_files import check_encoding, labelled_records, line_records, pieces, whole_record

_TABLE_ROWS = 16_384  # in a batch of a table of labels, since each column of a batch has a fixed cost


@dataclass(frozen=True)
class Reading:
    """How files are read."""

    encoding: str
    format: Format | None = None
    text_column: str | None = None
    header: Sequence[str] | None = None
    needs_text: bool = True
    needs_table: bool = False  # because options name other columns
    batch_rows: int = BATCH_ROWS


def open_sources(inputs: Any, how: Reading) -> list[Source]:
    check_encoding(how.encoding)
    if how.format is not None and how.format not in get_args(Format):
        raise UsageError(f"{flag('format', how.format)} is unknown. Choose from {listing(get_args(Format))}.")
    paths, other = split_paths(inputs)
    if how.format is not None and not paths:
        raise UsageError(
            f"{flag('format', how.format)} is for files, but the input is not a path to one. Leave it out."
        )
    files = find_files(paths) if paths else []
    formats = [file_format(file, how.format) for file in files]
    if how.encoding != "utf-8" and set(formats) <= {"parquet"}:
        raise UsageError(f"{flag('encoding', how.encoding)} is for text files, and no input is one. Leave it out.")
    if how.header is not None and "csv" not in formats:
        raise UsageError(
            f"{flag('header')} names the columns of a CSV file, and no input is one. Add {flag('format', 'csv')}, or "
            "drop it."
        )
    if how.format is None and formats == ["lines"]:
        _refuse_a_table(files[0], how)
    if not files:
        return [object_source(other, how.text_column, as_table=how.needs_table)]
    return [_file_source(file, format, how) for file, format in zip(files, formats, strict=True)]


def _refuse_a_table(file: File, how: Reading) -> None:
    """Spreadsheets save tab-separated tables as .txt."""
    names = next(pieces(file.path, how.encoding), "").split("\t")
    if len(names) > 1 and set(map(fold, names)) & {*USUAL_NAMES, fold(how.text_column or "text")}:
        raise UsageError(
            f"{file.path}, line 1: this looks like the header of a table. Add {flag('format', 'csv')} to read it as "
            f"one, or {flag('format', 'lines')} to take each line as a text."
        )


def open_table(source: Any, encoding: str) -> Source:
    check_encoding(encoding)
    paths, other = split_paths(source)
    if not paths:
        return object_source(other, text_column=None, as_table=True, batch_rows=_TABLE_ROWS)
    file, *more = find_files(paths)
    if more or EXTENSIONS.get(extension(file.path)) in (None, "text"):
        raise UsageError(f"{listing(paths)} is not a table. Give one CSV, TSV, JSON, JSON Lines or Parquet file.")
    return _file_source(file, file_format(file, None), Reading(encoding, needs_text=False, batch_rows=_TABLE_ROWS))


def _file_source(file: File, format: Format, how: Reading) -> Source:
    match format:
        case "text":
            records = whole_record(file.path, how.encoding)
        case "lines":
            records = line_records(file.path, how.encoding)
        case "labelled":
            records = labelled_records(file.path, how.encoding)
        case "csv" if how.header is not None:
            records = headerless_records(file.path, how.encoding, how.header)
        case "csv":
            records = csv_records(file.path, how.encoding, how.text_column, needs_text=how.needs_text)
        case "json":
            records = json_records(file.path, how.encoding)
        case "parquet":
            return parquet_source(file.path, file.name, how.batch_rows)
    return Source(str(file.path), records, format=format, has_header=format != "json", file_name=file.name)
