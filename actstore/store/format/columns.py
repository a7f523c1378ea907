"""The columns that a dataset's rows have, and the stored fields that they come from."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from actstore.errors import flag
from actstore.hooks import LOSS
from actstore.store.format.layout import INPUT_ROW, AnnotationRecord, DatasetRecord, token_column, token_field

BUILT_IN = ("sequence", "position", "token", "token_id", "document", "text")  # no column of the user's has these names
SPANS = ("char_start", "char_end")
OF_CHATS = ("role", "turn", "message_part")
# For grouping rows. They are `sequence` and `document`, but numbered through all the datasets of a union.
SEQUENCE_KEY, DOCUMENT_KEY = "actstore.sequence", "actstore.document"

_HOW_TO_GET = {
    **dict.fromkeys(
        OF_CHATS, f"Only conversations have roles and turns. Extract a file of `messages`, or use {flag('chat', True)}."
    ),
    LOSS: "Add it with `actstore extract STORE --name NAME --loss`.",
    **dict.fromkeys(
        (*SPANS, "from_end"), f"It needs rows that are tokens of a text. Extract with {flag('keep', 'all')}."
    ),
}


@dataclass(frozen=True)
class Columns:
    of_sequences: tuple[str, ...]  # the user's, with a value for each sequence
    of_tokens: tuple[str, ...]  # stored with a value for each token
    derived: tuple[str, ...]  # of tokens too, but worked out when they are read

    @classmethod
    def of(cls, record: DatasetRecord, annotated: Mapping[str, AnnotationRecord], has_loss: bool) -> Self:
        """A user's column hides a later built-in one of the same name."""
        added = [name for name, annotation in annotated.items() if name in annotation.columns]
        own = [*record.columns, *added]
        tokens = [*record.token_columns, *(token_column(name) for name in annotated if name not in added)]
        derived = ["from_end", *(() if record.is_imported else SPANS)]
        if record.pooling not in (None, "last"):
            tokens, derived = [], []
        return cls(
            _without(own, ()),
            _without(tokens, own),
            _without([*derived, *([LOSS] if has_loss else [])], [*own, *tokens]),
        )

    @classmethod
    def of_texts(cls, own: Sequence[str], tokens: Sequence[str]) -> Self:
        """Of texts that are not stored yet."""
        return cls(tuple(own), _without(tokens, own), _without(["from_end", *SPANS], [*own, *tokens]))

    @property
    def names(self) -> list[str]:
        return [*BUILT_IN, *self.of_sequences, *self.of_tokens, *self.derived]

    def is_of_tokens(self, name: str) -> bool:
        return name in ("position", "token", "token_id", *self.of_tokens, *self.derived)

    def fields(self, names: Iterable[str]) -> list[str]:
        """The fields of the tables of sequences that give these columns."""
        needed = {"sequence", "first_row", "token_count"}
        for name in names:
            if name in ("document", "text", "token_offset", INPUT_ROW, *self.of_sequences):
                needed.add(name)
            elif name in self.of_tokens:
                needed.add(token_field(name))
            elif name in SPANS and name in self.derived:
                needed |= {"text", "token_ids"}
            elif name in ("token", "token_id", DOCUMENT_KEY):
                needed.add("document" if name == DOCUMENT_KEY else "token_ids")
        return sorted(needed)


def _without(names: Iterable[str], taken: Iterable[str]) -> tuple[str, ...]:
    """Each name once. Case is ignored, as it is in filters."""
    lowered = {name.lower() for name in taken}
    return tuple(name for name in dict.fromkeys(names) if name.lower() not in lowered)


def for_grouping(name: str) -> str:
    """The column that groups rows by `name`. Each dataset of a union counts its sequences and documents from 0."""
    return {"sequence": SEQUENCE_KEY, "document": DOCUMENT_KEY}.get(name, name)


def how_to_get(name: str) -> str:
    """The next step, after a space, for a built-in column that a dataset lacks. Empty for any other name."""
    return f" {_HOW_TO_GET[name.lower()]}" if name.lower() in _HOW_TO_GET else ""
