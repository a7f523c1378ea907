"""What was decided for the user in reading an input, put into sentences."""

from collections.abc import Callable, Iterable

from actstore.errors import flag, listing
from actstore.inputs.conversations import is_conversation
from actstore.inputs.records import Source, fold, shown
from actstore.inputs.text_column import TextColumn, is_prose

_SPLITS = {
    "text": f"with one document per file. For one document per line, use {flag('format', 'lines')}.",
    "lines": f"with one document per line. For one document per file, use {flag('format', 'text')}.",
    "labelled": "with one label and one document per line.",
    "csv": "as CSV, with one document per row.",
    "json": "as JSON, with one document per item.",
    "parquet": "as Parquet, with one document per row.",
}
_OURS = ("source", "key")


class Guesses:
    def __init__(self) -> None:
        self._files: dict[str, list[str]] = {}  # by format
        self._read: dict[str, None] = {}  # these three are ordered sets of columns
        self._with_text: dict[str, None] = {}
        self._conversations: dict[str, None] = {}
        self._has_names = False  # a list of strings has a column only in our eyes

    def add(self, source: Source, column: TextColumn) -> None:
        if source.format:
            self._files.setdefault(source.format, []).append(source.name)
        if source.format in ("text", "lines", "labelled") or not column.sample:
            return
        names = {fold(name) for fields in column.sample for name in fields}
        self._read.update({name: None for name in (column.name, column.reply) if name and fold(name) in names})
        for fields in column.sample:
            self._has_names |= source.has_header or not fields.keys() <= {"text", *_OURS}
            self._with_text.update({name: None for name, value in fields.items() if is_prose(value)})
            self._conversations.update({name: None for name, value in fields.items() if is_conversation(value)})

    def notes(self, stored_texts: Iterable[str], is_used: Callable[[str], bool]) -> list[str]:
        """`stored_texts` are the stored columns that hold text, which the first few records may not have shown.

        `is_used` says whether a column reaches the model through a template or another option.
        """
        notes = []
        for format, files in self._files.items():
            subject = f"{files[0]} was" if len(files) == 1 else f"{len(files):,} files were"
            notes.append(f"{subject} read {_SPLITS[format]}")
        left_aside = {*map(fold, [*self._read, *self._conversations]), *_OURS}
        texts = dict.fromkeys([*self._with_text, *stored_texts])
        others = [name for name in texts if fold(name) not in left_aside and not is_used(name)]
        if self._read and (self._has_names or others):
            notes.append(f"The texts are the column{'s' if len(self._read) > 1 else ''} {_names(self._read)}.")
        if self._read and others:
            notes[-1] += (
                f" Other columns that hold text were not given to the model: {_names(others)}. "
                f"To run another column, use {flag('text_column')}; to join columns, use {flag('template')}."
            )
        read = set(map(fold, self._read))
        if unread := [name for name in self._conversations if fold(name) not in read and not is_used(name)]:
            name = unread[0] if unread[0].isidentifier() else shown(unread[0])
            notes.append(
                f"The conversations in {_names(unread)} were not given to the model. To run them, use "
                f"{flag('text_column', name)}."
            )
        return notes


def _names(columns: Iterable[str]) -> str:
    return listing(map(shown, columns))
