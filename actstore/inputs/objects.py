"""Inputs from Python: lists, iterators, dicts, DataFrames, Arrow tables and Hugging Face datasets."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Set, Sized
from itertools import chain, islice
from pathlib import PurePath
from typing import Any

import pyarrow as pa

from actstore.errors import UsageError
from actstore.inputs.arrow import stream_source
from actstore.inputs.buckets import BucketPath
from actstore.inputs.conversations import is_conversation
from actstore.inputs.frames import dict_source, frame_source
from actstore.inputs.named_lists import named_list_records
from actstore.inputs.paths import EXTENSIONS, SPREADSHEETS, exists, extension
from actstore.inputs.records import BATCH_ROWS, Records, Source, as_fields, fold, shown
from actstore.inputs.text_column import COMPLETION, CONVERSATION_NAMES
from actstore.inputs.token_ids import TOKEN_ID_NAMES
from actstore.inputs.values import plain


def split_paths(inputs: Any) -> tuple[list[str], Any]:
    """The paths that the input names, or else no paths and the input, which may have been peeked at."""
    if isinstance(inputs, str | os.PathLike):
        return [os.fsdecode(inputs)], None
    if isinstance(inputs, Iterator):
        head = list(islice(inputs, 1))
        inputs = chain(head, inputs)
        if head and isinstance(head[0], os.PathLike):
            inputs = list(inputs)
    if not isinstance(inputs, list | tuple) or not all(isinstance(item, str | os.PathLike) for item in inputs):
        return [], inputs
    if any(isinstance(item, os.PathLike) for item in inputs) or all(map(_is_path, inputs)):
        return [os.fsdecode(item) for item in inputs], inputs
    return [], inputs


def object_source(
    data: Any, text_column: str | None, *, as_table: bool = False, batch_rows: int = BATCH_ROWS
) -> Source:
    """With `as_table`, a dict of lists is a table whatever its names."""
    where = f"The {type(data).__name__}" if isinstance(data, Sized) else "The input"
    # An object cannot be a DataFrame unless its maker has imported pandas.
    if (pandas := sys.modules.get("pandas")) and isinstance(data, pandas.DataFrame | pandas.Series):
        frame = data.to_frame("text") if isinstance(data, pandas.Series) else data
        return frame_source(frame, where, batch_rows)
    if isinstance(data, pa.Array | pa.ChunkedArray):
        data = pa.table({"text": data})
    if hasattr(data, "__arrow_c_stream__") and hasattr(data, "schema"):
        return stream_source(pa.RecordBatchReader.from_stream(data), where, batch_rows)
    if isinstance(data, Mapping):
        for name, items in data.items():
            _check_list(items, f"{where}'s {name!r}")
        has_datasets = any(map(_is_dataset, data.values()))
        if not has_datasets and (as_table or _is_table(data, text_column)):
            return dict_source(data, where, batch_rows)
        lists = ((str(name), _item_records(items, f"{where}'s {name!r}")) for name, items in data.items())
        return Source(where, named_list_records(lists, where), fills_fields=has_datasets)
    _check_list(data, "The input")
    return Source(where, _item_records(data, where), fills_fields=_is_dataset(data))


def _is_path(item: str) -> bool:
    known = "\n" not in item and extension(PurePath(item)) in (*EXTENSIONS, *SPREADSHEETS)
    known = known or (" " not in item and BucketPath.parse(item) is not None)
    return known or (bool(item.strip("./")) and exists(item))  # "." and "/" are tokens more often than inputs


def _check_list(items: object, what: str) -> None:
    if not isinstance(items, Iterable) or isinstance(items, str | bytes | Set | Mapping):
        raise UsageError(
            f"{what} is {shown(items)}, of type {type(items).__name__}. Give a list of texts, of token id "
            "lists or of dicts, in a fixed order."
        )


def _item_records(items: Iterable[Any], where: str) -> Records:
    for index, item in enumerate(items):
        place = f"{where}, item {index}"
        yield place, as_fields(item, place)


def _is_table(data: Mapping[Any, Any], text_column: str | None) -> bool:
    """A dict is a table if it names a text column or holds numbers or conversations; otherwise its lists are sets."""
    for name, items in data.items():
        if fold(str(name)) in (fold(text_column or "text"), *TOKEN_ID_NAMES) or isinstance(_first(items), int | float):
            return True
        if fold(str(name)) in (*CONVERSATION_NAMES, COMPLETION) and is_conversation(_first(items)):
            return True
    return False


def _is_dataset(data: object) -> bool:
    """Whether it is one of Hugging Face's, which are held in Arrow."""
    return hasattr(data, "features")


def _first(items: Iterable[Any]) -> Any:
    return plain(next(iter(items), None)) if isinstance(items, Sized) else None
