"""What every reader gives: numbered records of named values."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import pyarrow as pa

from actstore.errors import UsageError, flag
from actstore.inputs.values import as_written, plain

MAX_CHARACTERS = 32_000_000
MAX_COLUMNS = 2_000
BATCH_ROWS = 1_000
BATCH_CHARACTERS = 4_000_000
SAMPLE_RECORDS = 100  # that are looked at to find the text column

Fields = dict[str, Any]
Records = Iterator[tuple[str, Fields]]  # each with its place, as in "stories.csv, line 7", for messages
Column: TypeAlias = pa.Array | list[Any]  # a list holds Python's objects, which may be of several types
Batch = dict[str, Column]


@dataclass(frozen=True)
class Source:
    """One file or Python object. A file is not opened until its records or its batches are read."""

    name: str
    records: Records
    batches: Iterator[Batch] | None = None  # of a table that is held in columns, whose `records` serve only as a sample
    format: str | None = None  # of a file
    has_header: bool = False  # every record has the same columns
    fills_fields: bool = False  # Arrow gives an object a null for each field that only other rows have
    file_name: str | None = None  # for the column `source`, where there are several files


@dataclass(frozen=True)
class Row:
    """One record of a source, with its place for messages."""

    fields: Fields
    place: str
    source: Source

    def get(self, name: str) -> Any:
        return next((plain(value) for key, value in self.fields.items() if fold(key) == fold(name)), None)

    def written(self, value: Any, name: str) -> str | None:
        """Return one of its values as the input shows it, or None for a null."""
        try:
            return as_written(value, in_json=self.source.format == "json")
        except (TypeError, ValueError, RecursionError) as error:
            raise UsageError(f"{self.place}: {name!r} cannot be read ({error!s:.200}). Convert it to text.") from None

    def unfilled(self, value: Any) -> Any:
        """Return a nested value without the fields that its source has filled in."""
        if self.source.fills_fields and isinstance(value, Mapping):
            return {key: self.unfilled(item) for key, item in value.items() if item is not None}
        if self.source.fills_fields and isinstance(value, list):
            return list(map(self.unfilled, value))
        return value


def rows_in(batch: Batch) -> int:
    return len(next(iter(batch.values()), ()))


def too_long(place: str) -> UsageError:
    return UsageError(
        f"{place}: more than {MAX_CHARACTERS:,} characters, the limit for a document, a line or a record. "
        f"Split it; a text file with one document per line is read with {flag('format', 'lines')}."
    )


def shown(value: object) -> str:
    """A value for a message, cut short when it is long."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def check_unicode(text: str, place: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(
            f"{place}: {text[error.start]!r} is a lone surrogate, which is not a character. "
            "Remove it, or export the text again."
        ) from None


def fold(name: str) -> str:
    """A column's name as it is compared. Filters ignore case, so names must differ by more."""
    return name.strip().casefold()


def column_names(names: Iterable[object], place: str) -> list[str]:
    """The names without stray spaces. A blank one, as pandas gives its index, becomes `unnamed`."""
    seen: dict[str, str] = {}
    for raw in names:
        name = str(raw).strip() or "unnamed"
        check_unicode(name, place)
        if fold(name) in seen:
            raise UsageError(
                f"{place}: the columns {shown(seen[fold(name)])} and {shown(name)} have the same name "
                "(case is ignored). Give a column one spelling, and each column its own name."
            )
        seen[fold(name)] = name
        if len(seen) > MAX_COLUMNS:
            raise UsageError(f"{place}: more than {MAX_COLUMNS:,} columns, the limit. Remove some.")
    return list(seen.values())


def as_fields(item: object, place: str) -> Fields:
    """An item of a list as a record: a mapping gives the columns, and anything else is the text."""
    if type(item) is dict and _are_clean(tuple(item)):
        return item.copy()
    if isinstance(item, Mapping):
        return dict(zip(column_names(item, place), item.values(), strict=True))
    return {} if item is None else {"text": item}


@functools.lru_cache(maxsize=64)
def _are_clean(names: tuple[object, ...]) -> bool:
    try:
        return column_names(names, "") == list(names)
    except UsageError:
        return False


def make_room(names: Iterable[str], ours: str, place: str) -> list[str]:
    """The user's names beside a column of ours. A column of theirs by that name becomes `input_NAME`."""
    renamed = [f"input_{name}" if fold(name) == ours else name for name in names]
    return column_names(renamed, place) if f"input_{ours}" in renamed else renamed


def with_column(records: Records, name: str, value: str) -> Records:
    for place, fields in records:
        yield place, {**dict(zip(make_room(fields, name, place), fields.values(), strict=True)), name: value}
