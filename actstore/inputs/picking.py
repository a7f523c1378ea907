"""From sources to batches: pick the text and the columns, pass over empty texts, and stop at the limit."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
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
    Batch,
    Column,
    Fields,
    Records,
    Row,
    Source,
    check_unicode,
    fold,
    make_room,
    rows_in,
    shown,
    too_long,
    with_column,
)
from actstore.inputs.runs import FEWEST_RECORDS, as_batch, runs_of
from actstore.inputs.structured import Structuring, holds_messages, may_spell_messages
from actstore.inputs.text_column import USUAL_NAMES, TextSearch, find_text_column, unknown_column
from actstore.inputs.token_ids import MASK, TOKEN_ID_NAMES, TOKEN_IDS, shown_id_arrays, shown_ids, spelled_numbers
from actstore.inputs.values import WHITE_SPACE, plain

# Names in a batch, which no column of the user's can have
TEXTS = ""
INPUT_ROWS = " "  # each text's number among the records, with the skipped ones counted

InputKind = Literal["texts", "token ids", "conversations"]


@dataclass
class PickedRows:
    """Rows from Python objects or text files, gathered into a batch."""

    texts: list[Any] = field(default_factory=list)
    spellings: list[dict[str, str]] = field(default_factory=list)
    input_rows: list[int] = field(default_factory=list)
    characters: int = 0

    def add(self, text: str | list[int], spellings: dict[str, str], input_row: int = 0) -> Iterator[pa.Table]:
        """Add a row, and give the batch if it is then full."""
        self.texts.append(text)
        self.spellings.append(spellings)
        self.input_rows.append(input_row)
        self.characters += len(text) + sum(map(len, spellings.values()))
        if len(self.texts) == BATCH_ROWS or self.characters >= BATCH_CHARACTERS:
            yield from self.flush()

    def flush(self) -> Iterator[pa.Table]:
        if not self.texts:
            return
        batch = {TEXTS: pa.array(self.texts, pa.large_string() if isinstance(self.texts[0], str) else TOKEN_IDS)}
        batch[INPUT_ROWS] = pa.array(self.input_rows, pa.int64())
        for name in set().union(*self.spellings):
            batch[name] = pa.array([row.get(name) for row in self.spellings], pa.string())
        for held in (self.texts, self.spellings, self.input_rows):
            held.clear()
        self.characters = 0
        yield pa.table(batch)


def numbered_batches(source: Source) -> Iterator[tuple[Batch, Places]]:
    first = 0
    for batch in source.batches or ():
        yield batch, _places(source, range(first, first + rows_in(batch)))
        first += rows_in(batch)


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
    prefers_chats: Callable[[], bool]
    types: ColumnTypes = field(default_factory=ColumnTypes)
    kept: int = 0
    skipped: int = 0  # empty, null or blank texts
    guesses: Guesses = field(default_factory=Guesses)
    kind: InputKind | None = None
    _names: dict[str, None] = field(default_factory=dict)  # an ordered set
    _rows: PickedRows = field(default_factory=PickedRows)

    def batches(self, sources: list[Source]) -> Iterator[pa.Table]:
        """The texts under the name TEXTS, beside their columns as `types` holds them."""
        given = self.structuring
        search = TextSearch(self.text_column, given.columns, given.needs_text_column, self.prefers_chats)
        for source in sources:
            column = find_text_column(source, search)
            self.guesses.add(source, column)
            self.structuring = dataclasses.replace(given, reply_column=column.reply or given.reply_column)
            name = column.name
            if source.file_name and fold(name) == "source":
                name = f"input_{name}"
            has_all_names = source.has_header and len(sources) == 1
            if source.batches is None:
                yield from self._from_records(source, column.records, name, has_all_names)
            else:
                yield from self._rows.flush()
                yield from self._from_columns(source, name, has_all_names)
            if self.kept == self.limit:
                break
        yield from self._rows.flush()
        where = listing((source.name for source in sources), most=3)
        if self._names:
            self._check_columns(where)
        if given.template and (self.kept or (self._names and not given.needs_text_column)):
            given.template.check_fields(where)
        if not self.kept:
            raise UsageError(f"{where}: there is no text, or every text is empty. Check that it is the right input.")

    def _from_records(self, source: Source, records: Records, name: str, has_all_names: bool) -> Iterator[pa.Table]:
        for run in runs_of(records, self._left):
            if len(run) >= FEWEST_RECORDS and self._is_plain(batch := as_batch(run, name), name):
                yield from self._rows.flush()
                yield from self._from_batch(source, batch, [place for place, _ in run].__getitem__, name, has_all_names)
            else:
                yield from self._one_by_one(source, iter(run), name, has_all_names)
            if self.kept == self.limit:
                return

    def _one_by_one(self, source: Source, records: Records, name: str, has_all_names: bool) -> Iterator[pa.Table]:
        if source.file_name:
            records = with_column(records, "source", source.file_name)
        for index, (place, fields) in enumerate(records):
            self._names.update(dict.fromkeys(fields))
            if index == 0 and has_all_names:
                self._check_columns(source.name)
            key = _text_key(fields, name, place) if self.structuring.needs_text_column else name
            if not (text := self._text(plain(fields.get(key)), name, Row(fields, place, source))):
                self.skipped += 1
                continue
            self.kept += 1
            fields.pop(key, None)
            is_all = self.columns is None and self.structuring.token_labels is None
            wanted = fields if is_all else {key: fields[key] for key in self._wanted(fields)}
            yield from self._rows.add(text, self.types.add_row(wanted, place), self.kept + self.skipped - 1)

    def _from_columns(self, source: Source, name: str, has_all_names: bool) -> Iterator[pa.Table]:
        for batch, places in numbered_batches(source):
            yield from self._from_batch(source, batch, places, name, has_all_names)
            if self.kept == self.limit:
                return

    def _from_batch(
        self, source: Source, batch: Batch, places: Places, name: str, has_all_names: bool
    ) -> Iterator[pa.Table]:
        rows = rows_in(batch)
        if source.file_name:
            batch = dict(zip(make_room(batch, "source", places(0)), batch.values(), strict=True))
            batch["source"] = pa.repeat(source.file_name, rows)
        self._names.update(dict.fromkeys(batch))
        if has_all_names:
            self._check_columns(source.name)
        texts, lengths = self._whole_column(batch, name, places) or self._row_by_row(batch, name, places, source)
        batch.pop(name, None)
        indices = np.flatnonzero(lengths)[: self._left()]
        input_rows = self.kept + self.skipped + indices
        self.kept += len(indices)
        self.skipped += (int(indices[-1]) + 1 if self.kept == self.limit else rows) - len(indices)
        if len(indices):
            yield self._taken(texts, batch, indices, places).append_column(INPUT_ROWS, [input_rows])

    def _is_plain(self, batch: Batch, name: str) -> bool:
        """Whether its documents are just the strings of a column that Arrow holds."""
        array = batch.get(name, [])
        if self.structuring.applies_to_all or isinstance(array, list) or not is_string(array.type):
            return False
        return fold(name) not in TOKEN_ID_NAMES and not _spells_messages(array, name)

    def _taken(self, texts: pa.Array, batch: Batch, indices: Any, places: Places) -> pa.Table:
        def kept_places(index: int) -> str:
            return places(indices[index])

        texts = texts.take(indices)
        if is_string(texts.type):
            check_lengths(texts, kept_places)
        wanted = {name: _take(batch[name], indices) for name in self._wanted(batch)}
        return pa.table({TEXTS: texts, **self.types.add_batch(wanted, kept_places)})

    def _whole_column(self, batch: Batch, name: str, places: Places) -> tuple[pa.Array, Any] | None:
        """Plain texts or token ids, and for each a length that is 0 if it is to be skipped. None for all else."""
        array: Any = batch.get(name, [])
        if self.structuring.applies_to_all or isinstance(array, list):
            return None
        if self._is_plain(batch, name):
            stripped = pc.utf8_trim(array, WHITE_SPACE)
            lengths = self._all_alike("texts", pc.binary_length(stripped), places)
            return (stripped if self.strip else array).cast(pa.large_string()), lengths
        ids = shown_id_arrays(array, next((batch[key] for key in batch if fold(key) == MASK), None))
        return None if ids is None else (ids, self._all_alike("token ids", pc.list_value_length(ids), places))

    def _row_by_row(self, batch: Batch, name: str, places: Places, source: Source) -> tuple[pa.Array, Any]:
        needed = [key for key in batch if key == name or fold(key) == MASK or self.structuring.uses(key)]
        columns = {key: python_values(key, _shortest_floats(batch[key]), places(0)) for key in needed}
        texts: list[Any] = [None] * rows_in(batch)
        left = self._left() or len(texts)
        for index in range(len(texts)):
            fields = {key: values[index] for key, values in columns.items()}
            texts[index] = self._text(plain(fields.get(name)), name, Row(fields, places(index), source)) or None
            left -= texts[index] is not None
            if not left:
                break
        type_ = TOKEN_IDS if any(isinstance(text, list) for text in texts) else pa.large_string()
        return pa.array(texts, type_), [text is not None for text in texts]

    def _all_alike(self, kind: InputKind, lengths: pa.Array, places: Places) -> pa.Array:
        if len(filled := np.flatnonzero(lengths := lengths.fill_null(0))):
            self._check_alike(kind, places(int(filled[0])))
        return lengths

    def _text(self, value: Any, name: str, row: Row) -> str | list[int] | None:
        """A document as a batch holds it. It is empty or None if it is to be skipped."""
        text: str | list[int] | None
        kind: InputKind
        if isinstance(value, str) and fold(name) in TOKEN_ID_NAMES:
            value = spelled_numbers(value, name, row.place)
        if self.structuring.applies_to_all or holds_messages(value, name):
            if (document := self.structuring.document(value, name, row)) is None:
                return None
            text = document.encode(row.place)
            kind = "conversations" if document.text is None else "texts"
        elif value is None:
            return None
        elif isinstance(value, str):
            check_unicode(value, row.place)
            text = value.strip() if self.strip or value.isspace() else value
            kind = "texts"
        elif (text := shown_ids(value, row)) is not None:
            kind = "token ids"
        else:
            raise UsageError(
                f"{row.place}: {name!r} is {shown(value)}, but a text must be a string or a list of token ids, a list "
                f"of messages or, with {flag('token_labels')}, a list of words. Correct it, or name another column "
                f"with {flag('text_column')}."
            )
        if len(text) > MAX_CHARACTERS:
            raise too_long(row.place)
        if text:
            self._check_alike(kind, row.place)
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
        if self.structuring.template:
            self.structuring.template.check_columns(self._names, where)


def _spells_messages(strings: pa.Array, name: str) -> bool:
    return may_spell_messages(name) and bool(pc.any(pc.match_substring_regex(strings, SPELLED_MESSAGES)).as_py())


def _shortest_floats(column: Column) -> Column:
    """A float32 as the number that it is printed as: 0.1, where Python would show 0.10000000149011612."""
    is_narrow = not isinstance(column, list) and pa.types.is_float32(column.type)
    return pc.cast(pc.cast(column, pa.string()), pa.float64()) if is_narrow else column


def _take(array: Column, indices: Any) -> Column:
    if len(indices) == len(array):
        return array
    if isinstance(array, list):
        return [array[index] for index in indices]
    try:
        return array.take(indices)
    except pa.ArrowNotImplementedError:  # as for string views inside a list
        return pa.concat_arrays([array[index : index + 1] for index in indices])


def _text_key(fields: Fields, name: str, place: str) -> str:
    """A record without the text column has a null text, unless its text seems to be under another name."""
    if name in fields:
        return name
    for other in fields:
        if fold(other) == fold(name):
            return other
        if fold(other) in USUAL_NAMES:
            raise UsageError(
                f"{place}: the record has {other!r} but no {name!r}, which holds the other texts. "
                f"Give every record a {name!r}; a null one is skipped."
            )
    return name
