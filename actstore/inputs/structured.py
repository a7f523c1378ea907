"""Documents that are more than a text: conversations, texts with replies, and texts with labelled spans.

Each is held as one string of JSON, so that it passes through a batch as a text does.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from actstore.errors import UsageError, flag
from actstore.inputs.columns import ColumnTypes
from actstore.inputs.conversations import is_conversation, messages_of
from actstore.inputs.labels import labelled_text
from actstore.inputs.records import check_unicode, fold, shown
from actstore.inputs.text_column import USUAL_NAMES
from actstore.inputs.values import plain

_LABEL = "label"


@dataclass(frozen=True)
class Structured:
    text: str | None = None
    messages: list[dict[str, Any]] = field(default_factory=list)  # a conversation's; or those that follow the text
    spans: list[tuple[int, int, str]] = field(default_factory=list)  # of the text, each with its label's spelling

    @classmethod
    def decode(cls, held: str) -> Structured:
        return cls(*json.loads(held))

    def encode(self, place: str) -> str:
        try:
            held = json.dumps([self.text, self.messages, self.spans], ensure_ascii=False, default=_listed)
        except (TypeError, ValueError, RecursionError) as error:
            raise UsageError(f"{place}: a message cannot be read ({error!s:.200}). Give it JSON's types.") from None
        check_unicode(held, place)
        return held


@dataclass(frozen=True)
class Structuring:
    """The options that make documents of more than one column."""

    reply_column: str | None = None
    token_labels: str | None = None
    strip: bool = False
    _labels: ColumnTypes = field(default_factory=ColumnTypes)

    @property
    def columns(self) -> dict[str, str]:
        """By option."""
        named = {flag("reply_column"): self.reply_column, flag("token_labels"): self.token_labels}
        return {option: name for option, name in named.items() if name is not None}

    def typed_labels(self, spellings: pa.Array) -> pa.Array:
        """Labels in the type that holds all of the input's. It is final when the whole input has been read."""
        return self._labels.typed(pa.table({_LABEL: spellings})).get(_LABEL, spellings)

    def applies(self, value: Any, name: str) -> bool:
        return bool(self.columns) or holds_messages(value, name)

    def document(self, value: Any, name: str, fields: Mapping[str, Any], place: str) -> Structured | None:
        """Of a record whose text column `name` has this value. None if it is empty."""
        if value is None or (isinstance(value, str) and not value.strip()):
            return None
        if holds_messages(value, name):
            if self.token_labels:
                raise UsageError(
                    f"{place}: {flag('token_labels')} needs texts, and {name!r} is a conversation. Leave it out."
                )
            document = Structured(messages=messages_of(value, name, place, self.strip))
        elif self.token_labels:
            document = self._labelled(value, _field(fields, self.token_labels), (name, self.token_labels), place)
        elif isinstance(value, str):
            document = Structured(value.strip() if self.strip else value)
        else:
            raise UsageError(f"{place}: {name!r} is {shown(value)}, but with {flag('reply_column')} it must be a text.")
        if document.text is not None and not document.text.strip():
            return None
        return dataclasses.replace(document, messages=[*document.messages, *self._reply(fields, place)])

    def _labelled(self, value: Any, labels: Any, names: tuple[str, str], place: str) -> Structured:
        text, spans = labelled_text(value, labels, names, place)
        cut = len(text) - len(text.lstrip()) if self.strip else 0
        text = text.strip() if self.strip else text
        moved = [(max(start - cut, 0), min(end - cut, len(text)), label) for start, end, label in spans]
        spelled = [(start, end, self._labels.add_value(_LABEL, label, place)) for start, end, label in moved]
        return Structured(text, spans=[(a, b, label) for a, b, label in spelled if a < b and label is not None])

    def _reply(self, fields: Mapping[str, Any], place: str) -> list[dict[str, Any]]:
        if self.reply_column is None or (reply := _field(fields, self.reply_column)) is None:
            return []
        if is_conversation(reply):
            return messages_of(reply, self.reply_column, place, self.strip)
        if isinstance(reply, int | float) and not isinstance(reply, bool):  # as the answer to a sum is in JSON
            reply = str(reply)
        if not isinstance(reply, str):
            raise UsageError(
                f"{place}: the reply {self.reply_column!r} is {shown(reply)}, which is not text. Correct it, or name "
                f"another column with {flag('reply_column')}."
            )
        return [{"role": "assistant", "content": reply.strip() if self.strip else reply}] if reply.strip() else []


def holds_messages(value: Any, name: str) -> bool:
    """In a column that is named as one of texts, a string is a text whatever it looks like."""
    return is_conversation(value, spelled=fold(name) not in USUAL_NAMES)


def _field(fields: Mapping[str, Any], name: str) -> Any:
    return next((plain(value) for key, value in fields.items() if fold(key) == fold(name)), None)


def _listed(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"a value of type {type(value).__name__}")
    return value.tolist()
