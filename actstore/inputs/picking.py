"""From sources to batches: pick the text and the columns, pass over empty texts, and stop at the limit."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actstore.errors import UsageError, flag, listing
from actstore.inputs.columns import ColumnTypes, Places, check_lengths, is_string, python_values
from actstore.inputs.conversations import SPELLED_MESSAGES
from actstore.inputs.guesses import Guesses
from actstore.inputs.records import (
    BATCH_CHARACTERS,
    BATCH_ROWS,
    MAX_CHARACTERS,
    Fields,
    Records,
    Source,
    check_unicode,
    fold,
    make_room,
    shown,
    too_long,
    with_column,
)
from actstore.inputs.structured import Structuring
from actstore.inputs.text_column import USUAL_NAMES, find_text_column, unknown_column
from actstore.inputs.values import WHITE_SPACE, plain

TEXTS = ""  # the name of the texts in a batch, which no column of the user's can have
TOKEN_IDS = pa.large_list(pa.int64())

InputKind = Literal["texts", "token ids", "conversations"]


@dataclass
class PickedRows:
    """Rows from Python objects or text files, gathered into a batch."""

    texts: list[Any] = field(default_factory=list)
    spellings: list[dict[str, str]] = field(default_factory=list)
    characters: int = 0

    def add(self, text: str | list[int], spellings: dict[str, str]) -> Iterator[pa.Table]:
        """Add a row, and give the batch if it is then full."""
        self.texts.append(text)
        self.spellings.append(spellings)
        self.characters += len(text) + sum(map(len, spellings.values()))
        if len(self.texts) == BATCH_ROWS or self.characters >= BATCH_CHARACTERS:
            yield from self.flush()

    def flush(self) -> Iterator[pa.Table]:
        if not self.texts:
            return
        batch = {TEXTS: pa.array(self.texts, pa.large_string() if isinstance(self.texts[0], str) else TOKEN_IDS)}
        for name in set().union(*self.spellings):
            batch[name] = pa.array([row.get(name) for row in self.spellings], pa.string())
        self.texts, self.spellings, self.characters = [], [], 0
        yield pa.table(batch)


def numbered_batches(source: Source) -> Iterator[tuple[pa.RecordBatch, Places]]:
    first = 0
    for batch in source.batches or ():
        yield batch, _places(source, range(first, first + len(batch)))
        first += len(batch)


def _places(source: Source, numbers: Sequence[int]) -> Places:
    return lambda index: f"{source.name}, row {numbers[index]}"


@dataclass
class Picker:
    """Splits records into a text and the wanted columns, and keeps count of what it saw."""

    text_column: str | None
    columns: Sequence[str] | None
    strip: bool
    limit: int | None
    structuring: Structuring
    types: ColumnTypes = field(default_factory=ColumnTypes)
    kept: int = 0
    skipped: int = 0  # empty, null or blank texts
    guesses: Guesses = field(default_factory=Guesses)
    kind: InputKind | None = None
    _names: dict[str, None] = field(default_factory=dict)  # an ordered set
    _rows: PickedRows = field(default_factory=PickedRows)

    def batches(self, sources: list[Source]) -> Iterator[pa.Table]:
        """The texts under the name TEXTS, beside their columns as `types` holds them."""
        for source in sources:
            column = find_text_column(source, self.text_column, self.structuring.columns)
            self.guesses.add(source, column)
            name = column.name
            if source.file_name and fold(name) == "source":
                name = f"input_{name}"
            has_all_names = source.has_header and len(sources) == 1
            if source.batches is None:
                yield from self._from_records(source, column.records, name, has_all_names)
            else:
                yield from self._rows.flush()
                yield from self._from_arrow(source, name, has_all_names)
            if self.kept == self.limit:
                break
        yield from self._rows.flush()
        where = listing((source.name for source in sources), most=3)
        if not self.kept:
            raise UsageError(f"{where}: there is no text, or every text is empty. Check that it is the right input.")
        self._check_columns(where)

    def _from_records(self, source: Source, records: Records, name: str, has_all_names: bool) -> Iterator[pa.Table]:
        if source.file_name:
            records = with_column(records, "source", source.file_name)
        for index, (place, fields) in enumerate(records):
            self._names.update(dict.fromkeys(fields))
            if index == 0 and has_all_names:
                self._check_columns(source.name)
            if not (text := self._text(_pop_text(fields, name, place), name, fields, place, source)):
                self.skipped += 1
                continue
            self.kept += 1
            is_all = self.columns is None and self.structuring.token_labels is None
            wanted = fields if is_all else {key: fields[key] for key in self._wanted(fields)}
            yield from self._rows.add(text, self.types.add_row(wanted, place))
            if self.kept == self.limit:
                return

    def _from_arrow(self, source: Source, name: str, has_all_names: bool) -> Iterator[pa.Table]:
        for batch, places in numbered_batches(source):
            arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
            if source.file_name:
                arrays = dict(zip(make_room(arrays, "source", places(0)), arrays.values(), strict=True))
                arrays["source"] = pa.repeat(source.file_name, len(batch))
            self._names.update(dict.fromkeys(arrays))
            if has_all_names:
                self._check_columns(source.name)
            texts, lengths = self._texts(arrays.pop(name), name, arrays, places, source)
            indices = np.flatnonzero(lengths)[: self._left()]
            self.kept += len(indices)
            self.skipped += (int(indices[-1]) + 1 if self.kept == self.limit else len(batch)) - len(indices)
            if len(indices):
                yield self._taken(texts, arrays, indices, places)
            if self.kept == self.limit:
                return

    def _taken(self, texts: pa.Array, arrays: dict[str, pa.Array], indices: Any, places: Places) -> pa.Table:
        def kept_places(index: int) -> str:
            return places(indices[index])

        batch = {TEXTS: texts.take(indices)}
        if is_string(texts.type):
            check_lengths(batch[TEXTS], kept_places)
        for name in self._wanted(arrays):
            batch[name] = self.types.add_array(name, _take(arrays[name], indices), kept_places)
        return pa.table(batch)

    def _texts(
        self, array: pa.Array, name: str, others: dict[str, pa.Array], places: Places, source: Source
    ) -> tuple[pa.Array, Any]:
        """The texts or the token ids, and for each a length that is 0 if it is to be skipped."""
        named = set(map(fold, self.structuring.columns.values()))
        if not named and is_string(array.type) and not _spells_messages(array, name):
            stripped = pc.utf8_trim(array, WHITE_SPACE)
            lengths = self._all_alike("texts", pc.binary_length(stripped), places)
            return (stripped if self.strip else array).cast(pa.large_string()), lengths
        if not named and source.may_hold_ids and _are_token_ids(array):
            return array.cast(TOKEN_IDS), self._all_alike("token ids", pc.list_value_length(array), places)
        needed = {key: python_values(key, other, places(0)) for key, other in others.items() if fold(key) in named}
        texts, left = [], self._left() or len(array)
        for index, value in enumerate(python_values(name, array, places(0))):
            fields = {key: values[index] for key, values in needed.items()}
            texts.append((left and self._text(plain(value), name, fields, places(index), source)) or None)
            left -= texts[-1] is not None
        type_ = TOKEN_IDS if any(isinstance(text, list) for text in texts) else pa.large_string()
        return pa.array(texts, type_), [text is not None for text in texts]

    def _all_alike(self, kind: InputKind, lengths: pa.Array, places: Places) -> pa.Array:
        if len(filled := np.flatnonzero(lengths := lengths.fill_null(0))):
            self._check_alike(kind, places(int(filled[0])))
        return lengths

    def _text(self, value: Any, name: str, fields: Fields, place: str, source: Source) -> str | list[int] | None:
        """A document as a batch holds it. It is empty or None if it is to be skipped."""
        text: str | list[int] | None
        kind: InputKind = "texts" if isinstance(value, str) else "token ids"
        if value is None or (isinstance(value, list) and not value):
            return None
        if self.structuring.applies(value, name):
            if (document := self.structuring.document(value, name, fields, place)) is None:
                return None
            text, kind = document.encode(place), "conversations" if document.text is None else "texts"
        elif isinstance(value, str):
            check_unicode(value, place)
            text = "" if value.isspace() else value.strip() if self.strip else value
        elif not source.may_hold_ids or (text := _token_ids(value)) is None:
            allowed = "a string or a list of token ids" if source.may_hold_ids else "a string"
            allowed += f", a list of messages or, with {flag('token_labels')}, a list of words"
            raise UsageError(
                f"{place}: {name!r} is {shown(value)}, but a text must be {allowed}. "
                f"Correct it, or name another column with {flag('text_column')}."
            )
        if len(text) > MAX_CHARACTERS:
            raise too_long(place)
        if text:
            self._check_alike(kind, place)
        return text

    def _left(self) -> int | None:
        return None if self.limit is None else self.limit - self.kept

    def _wanted(self, names: Iterable[str]) -> list[str]:
        asked = None if self.columns is None else set(map(fold, self.columns))
        labels = self.structuring.token_labels and fold(self.structuring.token_labels)  # they become a token column
        return [name for name in names if (asked is None or fold(name) in asked) and fold(name) != labels]

    def _check_alike(self, kind: InputKind, place: str) -> None:
        if self.kind not in (None, kind):
            mixed = " and ".join(sorted([str(self.kind), kind]))
            raise UsageError(f"{place}: {mixed} are mixed. Give one or the other.")
        self.kind = kind

    def _check_columns(self, where: str) -> None:
        known = set(map(fold, self._names))
        for option, name in [
            *self.structuring.columns.items(),
            *((flag("columns"), name) for name in self.columns or ()),
        ]:
            if fold(name) not in known:
                raise unknown_column(option, name, self._names, where)


def _spells_messages(strings: pa.Array, name: str) -> bool:
    return fold(name) not in USUAL_NAMES and bool(pc.any(pc.match_substring_regex(strings, SPELLED_MESSAGES)).as_py())


def _take(array: pa.Array, indices: Any) -> pa.Array:
    if len(indices) == len(array):
        return array
    try:
        return array.take(indices)
    except pa.ArrowNotImplementedError:  # as for string views inside a list
        return pa.concat_arrays([array[index : index + 1] for index in indices])


def _pop_text(fields: Fields, name: str, place: str) -> Any:
    """A record without the text column has a null text, unless its text seems to be under another name."""
    if name not in fields:
        for other in fields:
            if fold(other) == fold(name):
                return plain(fields.pop(other))
            if fold(other) in USUAL_NAMES:
                raise UsageError(
                    f"{place}: the record has {other!r} but no {name!r}, which holds the other texts. "
                    f"Give every record a {name!r}; a null one is skipped."
                )
    return plain(fields.pop(name, None))


def _are_token_ids(array: pa.Array) -> bool:
    is_list = pa.types.is_list(array.type) or pa.types.is_large_list(array.type)
    if not (is_list or pa.types.is_fixed_size_list(array.type)) or not pa.types.is_integer(array.type.value_type):
        return False
    ids = array.flatten()
    ends = pc.min_max(ids).as_py().values()
    fits = (pc.max(pc.list_value_length(array)).as_py() or 0) <= MAX_CHARACTERS
    return fits and not ids.null_count and all(end is None or 0 <= end < 2**63 for end in ends)


def _token_ids(value: object) -> list[int] | None:
    if not isinstance(value, list | tuple):
        return None
    ids = [token if type(token) is int else plain(token) for token in value]
    return ids if all(type(token) is int and 0 <= token < 2**63 for token in ids) else None
