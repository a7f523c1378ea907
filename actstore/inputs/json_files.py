"""JSON and JSON Lines, an item at a time.

`json` parses every item; this module only steps over the brackets around them. Unlike a streaming parser
in C, that gives line numbers, reads the NaN that Python writes, and never turns a bad escape into "?".
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from actstore.errors import UsageError
from actstore.inputs.conversations import is_conversation
from actstore.inputs.named_lists import named_list_records
from actstore.inputs.paths import InputPath, extension
from actstore.inputs.records import MAX_CHARACTERS, Records, as_fields, fold, shown, too_long
from actstore.inputs.text_column import COMPLETION, CONVERSATION_NAMES
from actstore.inputs.text_files import pieces
from actstore.inputs.token_ids import TOKEN_ID_NAMES
from actstore.inputs.values import WrittenFloat

PREVIEW_CHARACTERS = 1 << 20
_SPACE = re.compile(r"[ \t\n]*")
_OPENS_WITH_LIST = re.compile(r'\{\s*"((?:[^"\\]|\\.)*+)"\s*:\s*\[')
_LONGEST_TOKEN = len(r"\ud83d\ude00")  # what the end of the buffer may have cut in two


def json_records(path: InputPath, encoding: str) -> Records:
    reader = _Reader(path, encoding)
    if reader.peek() == "[" and not _has_a_list_per_line(reader):
        yield from _list(reader)
    elif reader.peek() == "{" and extension(path) not in (".jsonl", ".ndjson") and _holds_lists(reader):
        yield from named_list_records(_lists(reader), str(path))
    else:
        while reader.peek():
            yield _record(reader)
            yield from reader.whole_lines()
    if reader.peek():
        raise reader.broken("more follows the end of the data")


class _Reader:
    """A window on the file that holds at least the next value."""

    def __init__(self, path: InputPath, encoding: str) -> None:
        self._path = str(path)
        self._pieces = pieces(path, encoding)
        self._decoder = json.JSONDecoder(object_pairs_hook=_object, parse_float=WrittenFloat)
        self._buffer = ""
        self._start = 0
        self._line = 1

    @property
    def place(self) -> str:
        return f"{self._path}, line {self._line}"

    def broken(self, cause: str) -> UsageError:
        return UsageError(
            f"{self.place}: broken JSON: {cause}. Correct it; the file must hold a list, an object of lists, "
            "or one object per line."
        )

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            space = _SPACE.match(self._buffer, self._start)
            self._advance(space.end() if space else self._start)
            if self._start < len(self._buffer) or not self._extend(1):
                return self._buffer[self._start : self._start + 1]

    def preview(self) -> str:
        self._extend(PREVIEW_CHARACTERS)
        return self._buffer[self._start :]

    def take(self, *expected: str) -> str:
        if (character := self.peek()) not in expected:
            instead = repr(character) if character else "the end of the file"
            raise self.broken(f"expected {' or '.join(map(repr, expected))}, found {instead}")
        self._advance(self._start + 1)
        return character

    def members(self, opening: str, closing: str) -> Iterator[None]:
        """Stop before each member of a list or an object, for the caller to read it."""
        self.take(opening)
        if self.peek() == closing:
            self.take(closing)
            return
        yield
        while self.take(",", closing) == ",":
            yield

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._start)
            except json.JSONDecodeError as error:
                if (error.msg.startswith("Unterminated") or self._near_end(error.pos)) and self._double():
                    continue
                self._advance(error.pos)
                raise self.broken(error.msg.removesuffix(" at").removesuffix(" starting")) from None
            except (ValueError, RecursionError) as error:
                raise self.broken(str(error)) from None
            if isinstance(value, int | float) and self._near_end(end) and self._double():
                continue
            if end - self._start > MAX_CHARACTERS:
                raise too_long(self.place)
            self._advance(end)
            return value

    def whole_lines(self) -> Records:
        """The objects ahead that each fill a short line, as most of JSON Lines do. They need no window."""
        if self._buffer[self._start : self._start + 2] != "\n":
            return
        self._advance(self._start + 1)
        for piece in self._pieces:
            try:
                value, end = self._decoder.raw_decode(piece)
            except (ValueError, RecursionError):
                value, end = None, 0
            if type(value) is not dict or piece[end:] != "\n":
                self._buffer, self._start = piece, 0
                return
            place = self.place
            yield place, as_fields(value, place)
            self._line += 1

    def _near_end(self, position: int) -> bool:
        return len(self._buffer) - position <= _LONGEST_TOKEN

    def _advance(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._start, position)
        self._start = position

    def _double(self) -> bool:
        held = len(self._buffer) - self._start
        if held > MAX_CHARACTERS:
            raise too_long(self.place)
        return self._extend(min(held, MAX_CHARACTERS - held))

    def _extend(self, characters: int) -> bool:
        """Read about that many more characters. False at the end of the file."""
        more = []
        for piece in self._pieces:
            more.append(piece)
            if (characters := characters - len(piece)) <= 0:
                break
        if more:
            self._buffer, self._start = "".join([self._buffer[self._start :], *more]), 0
        return bool(more)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {shown(name)} twice")
    return members


def _holds_lists(reader: _Reader) -> bool:
    """Whether the object ahead is the whole file and holds lists, rather than one record of JSON Lines."""
    ahead = reader.preview()
    try:
        first, end = json.JSONDecoder().raw_decode(ahead)
    except (ValueError, RecursionError):  # longer than the preview, or broken, which reading will report
        opening = _OPENS_WITH_LIST.match(ahead)
        return opening is not None and not (
            fold(opening[1]) in CONVERSATION_NAMES and is_conversation(ahead[opening.end() - 1 :])
        )
    for name, value in first.items():
        if fold(name) in (*CONVERSATION_NAMES, COMPLETION) and is_conversation(value):
            return False
        if fold(name) in TOKEN_ID_NAMES and _is_ids(value):
            return False
    return not ahead[end:].strip() and any(isinstance(value, list) for value in first.values())


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


def _has_a_list_per_line(reader: _Reader) -> bool:
    ahead = reader.preview()
    try:
        first, end = json.JSONDecoder().raw_decode(ahead)
    except (ValueError, RecursionError):
        return False
    return (is_conversation(first) or _is_ids(first)) and bool(ahead[end:].strip())


def _record(reader: _Reader) -> tuple[str, dict[str, Any]]:
    reader.peek()
    place, item = reader.place, reader.value()
    if not isinstance(item, str | dict | None) and not is_conversation(item) and not _is_ids(item):
        raise UsageError(
            f"{place}: {shown(item)} is neither a string nor an object. "
            'Give each document as "a text" or as {"text": "a text", "label": 1}.'
        )
    return place, as_fields(item, place)


def _list(reader: _Reader) -> Records:
    for index, _ in enumerate(reader.members("[", "]"), 1):
        place, fields = _record(reader)
        yield f"{place}, item {index}", fields  # a list is often all on one line


def _lists(reader: _Reader) -> Iterator[tuple[str, Records]]:
    for _ in reader.members("{", "}"):
        if reader.peek() != '"':
            raise reader.broken("expected a name in double quotes")
        name = reader.value()
        reader.take(":")
        if reader.peek() != "[":
            raise UsageError(
                f"{reader.place}: {shown(name)} is not a list, but stands beside lists of documents. "
                "Keep only the lists; if the object is one document, put it in [ ]."
            )
        yield name, _list(reader)
