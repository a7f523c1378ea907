"""Documents as the texts that are tokenised, with the stretches of each that have a role or a label."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from actstore.errors import UsageError, flag, message_of
from actstore.extract.plan.templates import Template
from actstore.inputs import WHITE_SPACE, Documents, InputKind, Structured, check_unicode
from actstore.models import ChatTemplate, Model, as_messages
from actstore.stats import Integers

ROLE, TURN, LABEL = "role", "turn", "label"
TYPES = {ROLE: pa.string(), TURN: pa.int32(), LABEL: pa.string()}  # labels are spelled until their type is known

_SPACES = np.array([ord(character) for character in WHITE_SPACE], np.uint32)

Mark = tuple[int, int, Any]  # a range of characters, and the value that its tokens get


@dataclass(frozen=True)
class Form:
    """What is put around each document."""

    template: str | None = None
    chat: bool = False
    system: str | None = None
    chat_template: str | None = None  # its text
    token_labels: str | None = None

    def for_input(self, kind: InputKind, has_replies: bool) -> Form:
        """With `chat` set if the input or another option implies it."""
        implied = kind == "conversations" or has_replies or self.system is not None or self.chat_template is not None
        return dataclasses.replace(self, chat=self.chat or implied)


class Rendered(NamedTuple):
    text: str
    marks: Mapping[str, list[Mark]] = {}  # by column; in order, and without overlaps


class Renderer:
    """Several threads may use one."""

    def __init__(self, model: Model, form: Form, kind: InputKind) -> None:
        if kind == "token ids" and (form.template is not None or form.chat):
            option = flag("chat") if form.template is None else flag("template")
            raise UsageError(f"A template needs texts, and these are token ids. Drop {option}, or pass texts.")
        if kind == "conversations" and form.template is not None:
            raise UsageError(f"{flag('template')} needs plain texts, and these are conversations. Leave it out.")
        check_unicode(form.system or "", flag("system"))
        self._form = form
        self._template = None if form.template is None else Template(form.template)
        self._chat = ChatTemplate(model, form.chat_template) if form.chat else None
        self.needed_columns = self._template.columns if self._template else []
        self.token_columns = [*((ROLE, TURN) if form.chat else ()), *((LABEL,) if form.token_labels else ())]

    def __call__(self, documents: Documents, counts: Counter[str]) -> Iterator[Rendered]:
        held = documents.texts.to_pylist()
        if not (self.token_columns or self._template):
            yield from map(Rendered, held)
            return
        items = list(map(Structured.decode if documents.is_structured else Structured, held))
        texts = [item.text or "" for item in items]
        filled = self._template.filled(texts, documents.columns) if self._template else ((t, [0]) for t in texts)
        for number, (item, (text, places)) in enumerate(zip(items, filled, strict=True), documents.first):
            labels = [(at + start, at + end, label) for at in places for start, end, label in item.spans]
            try:
                yield (
                    self._as_chat(self._chat, item, text, labels, counts)
                    if self._chat
                    else Rendered(text, {LABEL: labels})
                )
            except UsageError as error:
                raise UsageError(f"Document {number:,} (counted from 0): {message_of(error)}") from None

    def _as_chat(
        self, chat: ChatTemplate, item: Structured, text: str, labels: list[Mark], counts: Counter[str]
    ) -> Rendered:
        messages = [*([] if item.text is None else as_messages(text)), *item.messages]
        if self._form.system is not None and messages[0]["role"] == "system":
            counts["own_system"] += 1
        elif self._form.system is not None:
            messages.insert(0, {"role": "system", "content": self._form.system})
        is_open = item.text is not None and not item.messages
        rendered, contents = chat.locate(messages, generation_prompt=is_open)
        counts["open_chats"] += is_open
        said = sum(bool(message.get("content", "").strip()) for message in messages)
        counts["unshown_messages"] += said - len({content.turn for content in contents})
        marks: dict[str, list[Mark]] = {
            ROLE: [(start, end, messages[turn]["role"]) for start, end, turn in contents],
            TURN: list(contents),
            LABEL: [],
        }
        for start, end, turn in contents if labels else ():
            if turn == len(messages) - len(item.messages) - 1:  # the text's own
                if (trimmed := text.find(rendered[start:end])) < 0 or rendered[start:end].strip() != text.strip():
                    raise UsageError(
                        f"The chat template rewrites the text, so its {flag('token_labels')} cannot be placed."
                    )
                moved = ((max(a - trimmed + start, start), min(b - trimmed + start, end), v) for a, b, v in labels)
                marks[LABEL] += [mark for mark in moved if mark[0] < mark[1]]
        return Rendered(rendered, marks)


def token_values(texts: Sequence[Rendered], offsets: Sequence[Integers], columns: Sequence[str]) -> dict[str, pa.Array]:
    """For the tokens of all the texts in turn, the value of the mark that holds each one's first visible character.

    `offsets` has each text's tokens as (tokens, 2). A token that is only white space goes by its first character.
    """
    reached = [int(ranges.max(initial=0)) for ranges in offsets]  # a text that is cut is not looked at any further
    bases = np.cumsum([0, *(length + 1 for length in reached)])[:-1].tolist()
    starts, ends = np.concatenate([ranges + base for ranges, base in zip(offsets, bases, strict=True)]).T
    joined = "".join(f"{rendered.text[:length]} " for rendered, length in zip(texts, reached, strict=True))
    visible = np.flatnonzero(~np.isin(np.frombuffer(f"{joined}.".encode("utf-32-le"), np.uint32), _SPACES))
    anchors = visible[np.searchsorted(visible, starts)]
    anchors = np.where(anchors < ends, anchors, starts - (starts == ends))  # some tokenizers trim a space to nothing
    values = {}
    for name in columns:
        marks: list[Mark] = [(-1, -1, None)]
        for rendered, base, length in zip(texts, bases, reached, strict=True):
            marks += [(base + a, base + min(b, length), value) for a, b, value in rendered.marks[name] if a < length]
        mark_starts, mark_ends, mark_values = zip(*marks, strict=True)
        holders = np.searchsorted(mark_starts, anchors, side="right") - 1
        holders[anchors >= np.array(mark_ends)[holders]] = 0
        values[name] = pa.array(mark_values, TYPES[name]).take(holders)
    return values
