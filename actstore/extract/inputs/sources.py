"""Which reader an input goes to."""

from typing import Any, get_args

from actstore.errors import UsageError, listing
from actstore.extract.inputs.arrow import parquet_source
from actstore.extract.inputs.delimited import csv_records
from actstore.extract.inputs.json_files import json_records
from actstore.extract.inputs.objects import object_source, split_paths
from actstore.extract.inputs.paths import EXTENSIONS, File, Format, extension, file_format, find_files
from actstore.extract.inputs.records import Source, fold
from actstore.extract.inputs.text_column import USUAL_NAMES
from actstore.extract.inputs.text_files import check_encoding, labelled_records, line_records, pieces, whole_record


def open_sources(inputs: Any, format: Format | None, text_column: str | None, encoding: str) -> list[Source]:
    check_encoding(encoding)
    if format is not None and format not in get_args(Format):
        raise UsageError(f"--format {format!r} is unknown. Choose from {listing(get_args(Format))}.")
    paths, other = split_paths(inputs)
    if paths:
        files = find_files(paths)
        if format is None and file_format(files[0], None) == "lines":
            _refuse_a_table(files[0], text_column, encoding)
        return [_file_source(file, file_format(file, format), text_column, encoding) for file in files]
    if format is not None:
        raise UsageError(f"--format {format} is for files, but the input is not a path to one. Leave it out.")
    return [object_source(other, text_column)]


def _refuse_a_table(file: File, text_column: str | None, encoding: str) -> None:
    """Spreadsheets save tab-separated tables as .txt."""
    names = next(pieces(file.path, encoding), "").split("\t")
    if len(names) > 1 and {fold(name.strip()) for name in names} & {*USUAL_NAMES, fold(text_column or "text")}:
        raise UsageError(
            f"{file.path}, line 1: this looks like the header of a table. Add --format csv to read it as one, "
            "or --format lines to take each line as a text."
        )


def open_table(source: Any, encoding: str) -> Source:
    check_encoding(encoding)
    paths, other = split_paths(source)
    if not paths:
        return object_source(other, text_column=None, as_table=True)
    file, *more = find_files(paths)
    if more or EXTENSIONS.get(extension(file.path)) in (None, "text"):
        raise UsageError(f"{listing(paths)} is not a table. Give one CSV, TSV, JSON, JSON Lines or Parquet file.")
    return _file_source(file, file_format(file, None), None, encoding, needs_text=False)


def _file_source(
    file: File, format: Format, text_column: str | None, encoding: str, *, needs_text: bool = True
) -> Source:
    match format:
        case "text":
            records = whole_record(file.path, encoding)
        case "lines":
            records = line_records(file.path, encoding)
        case "labelled":
            records = labelled_records(file.path, encoding)
        case "csv":
            records = csv_records(file.path, encoding, text_column, needs_text=needs_text)
        case "json":
            records = json_records(file.path, encoding)
        case "parquet":
            return parquet_source(file.path, file.name)
    return Source(str(file.path), records, has_header=format != "json", file_name=file.name)
