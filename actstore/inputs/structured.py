"""Documents that are made of more than a text: conversations, filled templates, and texts with labelled spans.

Each is held as one string of JSON, so that it passes through a batch as a text does.
"""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from actstore.errors import UsageError, flag
from actstore.inputs.columns import ColumnTypes
from actstore.inputs.conversations import ARGUMENT_COLUMNS, is_conversation, messages_of, template_arguments
from actstore.inputs.labels import labelled_text
from actstore.inputs.records import Row, check_unicode, fold, shown
from actstore.inputs.templates import Template
from actstore.inputs.text_column import USUAL_NAMES
from actstore.inputs.values import plain

_LABEL = "label"


@dataclass(frozen=True)
class Structured:
    text: str | None = None
    messages: list[dict[str, Any]] = field(default_factory=list)  # a conversation's; or those that follow the text
    spans: list[tuple[int, int, str]] = field(default_factory=list)  # of the text, each with its label's spelling
    system: str | None = None  # from the column of system messages
    arguments: dict[str, Any] = field(default_factory=dict)  # for the chat template

    @classmethod
    def decode(cls, held: str) -> Structured:
        return cls(*json.loads(held))

    def encode(self, place: str) -> str:
        fields = [self.text, self.messages, self.spans, self.system, self.arguments]
        try:
            held = json.dumps(fields, ensure_ascii=False, default=_listed)
        except (TypeError, ValueError, RecursionError) as error:
            raise UsageError(f"{place}: a message cannot be read ({error!s:.200}). Give it JSON's types.") from None
        check_unicode(held, place)
        return held


@dataclass(frozen=True)
class Structuring:
    """The options that make a document of more than one column."""

    reply_column: str | None = None
    system_column: str | None = None
    token_labels: str | None = None
    template: Template | None = None
    chat: bool = False  # whether texts go to a chat template even without a reply or a system message
    strip: bool = False
    _labels: ColumnTypes = field(default_factory=ColumnTypes)

    @property
    def columns(self) -> dict[str, str]:
        """By option."""
        named = {option: getattr(self, option) for option in ("reply_column", "system_column", "token_labels")}
        return {flag(option): name for option, name in named.items() if name is not None}

    @property
    def applies_to_all(self) -> bool:
        """Whether plain texts are structured too, as conversations always are."""
        return bool(self.columns or self.template or self.chat)

    @property
    def needs_plain_texts(self) -> bool:
        return bool(self.reply_column or self.token_labels or self.template)

    @property
    def needs_text_column(self) -> bool:
        """A template may make the texts from other columns alone."""
        return self.template is None or self.template.places_text() or self.token_labels is not None

    def uses(self, column: str, is_chat: bool = True) -> bool:
        """Whether a column reaches the model through an option, or as an argument of a chat template."""
        named = [*map(fold, self.columns.values()), *(ARGUMENT_COLUMNS if is_chat else ())]
        return fold(column) in named or (self.template is not None and self.template.uses(column))

    def is_chat(self, has_messages: bool) -> bool:
        return has_messages or self.chat or self.reply_column is not None or self.system_column is not None

    def typed_labels(self, spellings: pa.Array) -> pa.Array:
        """Labels in the type that holds all of the input's. It is final when the whole input has been read."""
        return self._labels.typed(pa.table({_LABEL: spellings})).get(_LABEL, spellings)

    def document(self, value: Any, name: str, row: Row) -> Structured | None:
        """Of a row whose text column `name` has this value. None if it is empty."""
        if self.template and not self.template.places_text(name):
            if self.token_labels or (value is not None and not self.template.uses(name)):
                raise self.template.without_text()
            document = Structured(self.template.fill(None, name, row)[0])
        elif value is None or (isinstance(value, str) and not value.strip()) or value == []:
            return None
        elif holds_messages(value, name):
            document = self._conversation(value, name, row)
        else:
            document = self._text(value, name, row)
        if document.text is not None and not document.text.strip():
            return None
        if not self.is_chat(has_messages=document.text is None):
            return document
        return dataclasses.replace(
            document,
            messages=[*document.messages, *self._reply(row)],
            system=self._message_text(self.system_column, "system_column", row),
            arguments=template_arguments(row),
        )

    def _conversation(self, value: Any, name: str, row: Row) -> Structured:
        if self.token_labels or self.template:
            option = flag("template" if self.template else "token_labels")
            raise UsageError(f"{row.place}: {option} needs plain texts, and {name!r} is a conversation. Leave it out.")
        return Structured(messages=messages_of(value, name, row, self.strip))

    def _text(self, value: Any, name: str, row: Row) -> Structured:
        if self.token_labels:
            document = self._labelled(value, row.get(self.token_labels), (name, self.token_labels), row.place)
        elif isinstance(value, str):
            document = Structured(value.strip() if self.strip else value)
        else:
            raise UsageError(
                f"{row.place}: {name!r} is {shown(value)}, and a template needs texts. Name a column of texts with "
                f"{flag('text_column')}. Token ids take neither {flag('template')} nor a chat template."
            )
        if self.template is None or not (document.text or "").strip():
            return document
        text, places = self.template.fill(document.text, name, row)
        spans = [(at + start, at + end, label) for at in places for start, end, label in document.spans]
        return Structured(text, spans=spans)

    def _labelled(self, value: Any, labels: Any, names: tuple[str, str], place: str) -> Structured:
        text, spans = labelled_text(value, labels, names, place)
        cut = len(text) - len(text.lstrip()) if self.strip else 0
        text = text.strip() if self.strip else text
        moved = [(max(start - cut, 0), min(end - cut, len(text)), label) for start, end, label in spans]
        spelled = [(start, end, self._labels.add_value(_LABEL, label, place)) for start, end, label in moved]
        return Structured(text, spans=[(a, b, label) for a, b, label in spelled if a < b and label is not None])

    def _reply(self, row: Row) -> list[dict[str, Any]]:
        if self.reply_column is not None and is_conversation(reply := row.get(self.reply_column)):
            return messages_of(reply, self.reply_column, row, self.strip)
        content = self._message_text(self.reply_column, "reply_column", row)
        return [] if content is None else [{"role": "assistant", "content": content}]

    def _message_text(self, column: str | None, option: str, row: Row) -> str | None:
        """Return a cell as it was written, or None if it is empty."""
        if column is None:
            return None
        value = row.get(column)
        if isinstance(value, list | tuple | dict):
            raise UsageError(
                f"{row.place}: {column!r} is {shown(value)}, which is not text. Correct it, or name another column "
                f"with {flag(option)}."
            )
        text = row.written(value, column) or ""
        if not text.strip():
            return None
        return text.strip() if self.strip else text


def may_spell_messages(name: str) -> bool:
    """In a column that is named as one of texts, a string is a text whatever it looks like. A prompt may be either."""
    return fold(name) not in USUAL_NAMES - {"prompt"}


def holds_messages(value: Any, name: str) -> bool:
    return is_conversation(value, spelled=may_spell_messages(name))


def _listed(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"a value of type {type(value).__name__}")
    return plain(value)
