"""`--template`: words around each text, which may name any other column, or a field inside one."""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from actstore.errors import UsageError, flag, listing, suggestion
from actstore.inputs.records import MAX_CHARACTERS, Row, check_unicode, fold, shown, too_long
from actstore.inputs.values import plain

_BRACES = re.compile(r"(\{\{|\}\}|\{[^{}]+\}|[{}])")
_DOUBLED = {"{{": "{", "}}": "}"}
_ABSENT = object()
_LITERAL = "For a brace itself, write it twice."


class Template:
    """It is filled with the values as they were written, and so before any column has a type."""

    def __init__(self, written: str) -> None:
        check_unicode(written, flag("template"))
        self._written = written
        self._pieces = _BRACES.split(written)  # words and braces in turn
        braces = [piece for piece in self._pieces[1::2] if piece not in _DOUBLED]
        if lone := [piece for piece in braces if len(piece) == 1]:
            raise UsageError(f"The template {written!r:.200} has a {lone[0]} that names no column. {_LITERAL}")
        self._names = list(dict.fromkeys(piece[1:-1] for piece in braces))
        if not self._names:
            raise self.without_text()
        self._unseen = [name for name in self._names if fold(name) != "text"]
        self.names_columns = bool(self._unseen)

    def without_text(self) -> UsageError:
        return UsageError(f"The template {self._written!r:.200} has no place for the text. Put {{text}} in it.")

    def places_text(self, text_column: str = "text") -> bool:
        return any(fold(name) in ("text", fold(text_column)) for name in self._names)

    def uses(self, column: str) -> bool:
        return any(_path_within(column, name) is not None for name in self._names)

    def fill(self, text: str | None, text_column: str, row: Row) -> tuple[str, list[int]]:
        """Return the template filled for one row, and the places at which the text stands in it.

        It is empty if all that it names is empty.
        """
        of_text = {name for name in self._names if fold(name) in ("text", fold(text_column))}
        self._unseen = [name for name in self._unseen if name not in of_text]
        values = {name: (text or "") if name in of_text else self._value(name, row) for name in self._names}
        if not any(value.strip() for value in values.values()):
            return "", []
        pieces, places, length = [], [], 0
        for index, piece in enumerate(self._pieces):
            if index % 2 and piece in _DOUBLED:
                piece = _DOUBLED[piece]
            elif index % 2:
                name = piece[1:-1]
                piece = values[name]
                if name in of_text:
                    places.append(length)
            pieces.append(piece)
            length += len(piece)
        if length > MAX_CHARACTERS:
            raise too_long(row.place)
        return "".join(pieces), places

    def check_columns(self, columns: Collection[str], where: str) -> None:
        """Refuse braces that name none of these columns."""
        for name in self._unseen:
            if all(_path_within(column, name) is None for column in columns):
                step = suggestion(name, columns) or f" {_LITERAL}"
                raise UsageError(
                    f"{where} has no column {shown(name)}, which {flag('template')} names. Its columns are "
                    f"{listing(map(shown, columns))}.{step}"
                )

    def check_fields(self, where: str) -> None:
        """Refuse braces that name a field which no row has had."""
        if self._unseen:
            raise UsageError(
                f"{where}: no row has the field {shown(self._unseen[0])}, which {flag('template')} names. Write a "
                "field as {column.field}, and an item of a list as {column.0}."
            )

    def _value(self, name: str, row: Row) -> str:
        paths = {column: path for column in row.fields if (path := _path_within(column, name)) is not None}
        if not paths:
            return ""
        column = max(paths, key=len)  # a column may have a dot in its own name
        value = row.fields[column]
        for step in paths[column]:
            value = _inside(plain(value), step)
        if value is _ABSENT:
            return ""
        if name in self._unseen:
            self._unseen.remove(name)
        return row.written(value, name) or ""


def _path_within(column: str, name: str) -> list[str] | None:
    """The steps from a column to what `name` names, as in `choices.text.0` or `choices[0]`. None if it is not there."""
    if not fold(name).startswith(fold(column)):
        return None
    rest = fold(name).removeprefix(fold(column))
    first, *steps = re.sub(r"\[(\d+)\]", r".\1", rest).split(".")
    return None if first else steps


def _inside(value: Any, step: str) -> Any:
    if isinstance(value, str):  # a CSV file holds a nested value as JSON
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, Mapping):
        return next((item for key, item in value.items() if fold(str(key)) == step), _ABSENT)
    if isinstance(value, list | tuple) and re.fullmatch("[0-9]{1,9}", step) and int(step) < len(value):
        return value[int(step)]
    return _ABSENT
