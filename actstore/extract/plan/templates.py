"""`--template`: words around each text, which may name its other columns."""

import itertools
import re
from collections.abc import Iterator, Mapping

import pyarrow as pa

from actstore.errors import UsageError, flag, listing, suggestion
from actstore.inputs import MAX_CHARACTERS, check_unicode

MAX_FILLED_CHARACTERS = 4 * MAX_CHARACTERS

_FIELD = re.compile(r"(\{\{|\}\}|\{\w+\})")


class Template:
    def __init__(self, written: str) -> None:
        check_unicode(written, flag("template"))
        self._pieces = _FIELD.split(written)  # words and fields in turn
        self._names = {field[1:-1] for field in self._pieces[1::2]} - {""}
        if "text" not in self._names:
            raise UsageError(f"The template {written!r:.200} has no place for the text. Put {{text}} in it.")
        self._text_pieces = [index for index, piece in enumerate(self._pieces) if index % 2 and piece == "{text}"]
        self.columns = sorted(self._names - {"text"})

    def filled(self, texts: list[str], columns: Mapping[str, pa.Array]) -> Iterator[tuple[str, list[int]]]:
        """Each text in the template, with the places at which it stands there."""
        for name in self.columns:
            if name not in columns:
                step = suggestion(name, columns) or " For a brace itself, write it twice."
                raise UsageError(
                    f"The template names {{{name}}}, but the columns are {listing(['text', *columns])}.{step}"
                )
        values = {f"{{{name}}}": columns[name].to_pylist() for name in self.columns}
        for index, text in enumerate(texts):
            fields = {field: "" if column[index] is None else str(column[index]) for field, column in values.items()}
            fields |= {"{text}": text, "{{": "{", "}}": "}"}
            pieces = self._pieces.copy()
            pieces[1::2] = map(fields.__getitem__, pieces[1::2])
            if sum(map(len, pieces)) > MAX_FILLED_CHARACTERS:
                raise UsageError(
                    f"The template makes a text of more than {MAX_FILLED_CHARACTERS:,} characters, which is the "
                    "limit. Shorten the template or the text."
                )
            starts = list(itertools.accumulate(map(len, pieces), initial=0))
            yield "".join(pieces), [starts[piece] for piece in self._text_pieces]
