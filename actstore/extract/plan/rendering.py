"""Documents as the texts that are tokenised, with the stretches of each that have a role or a label."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from actstore.errors import UsageError, flag, listing, message_of
from actstore.extract.plan.messages import Stretch, says_something, stretches_of
from actstore.inputs import USUAL_ROLES, WHITE_SPACE, Documents, Structured, check_unicode
from actstore.models import ChatTemplate, Message, Model, as_messages
from actstore.stats import Integers

ROLE, TURN, PART, LABEL, GENERATED = "role", "turn", "message_part", "label", "generated"
NEXT_TURN = "actstore.next_turn"  # a field of the prompts of chats that the model is to continue
# Labels are spelled until their type is known.
TYPES = {ROLE: pa.string(), TURN: pa.int32(), PART: pa.string(), LABEL: pa.string()}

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
    chat_option: dict[str, Any] | None = None
    is_prompt: bool = False  # whether the model is to continue it

    @property
    def implies_chat(self) -> bool:
        return self.chat or any(option is not None for option in (self.system, self.chat_template, self.chat_option))


class Rendered(NamedTuple):
    text: str
    marks: Mapping[str, list[Mark]] = {}  # by column; in order, and without overlaps
    next_turn: int = 0  # of a reply to this chat


class Renderer:
    """Several threads may use one."""

    def __init__(self, model: Model, form: Form, with_parts: bool) -> None:
        check_unicode(form.system or "", flag("system"))
        self._system = form.system
        self._is_prompt = form.is_prompt
        self._chat = ChatTemplate(model, form.chat_template, form.chat_option) if form.chat else None
        self.chat_options = self._chat.options if self._chat else {}
        self.writes_bos = self._chat is not None and self._chat.uses("bos_token")
        self.token_columns = [ROLE, TURN] if form.chat else []
        if form.chat and with_parts:
            self.token_columns.append(PART)
        if form.token_labels:
            self.token_columns.append(LABEL)

    def __call__(self, documents: Documents, counts: Counter[str]) -> Iterator[Rendered]:
        held = documents.texts.to_pylist()
        if self._chat is None and not documents.is_structured:
            yield from map(Rendered, held)
            return
        items = map(Structured.decode if documents.is_structured else Structured, held)
        for number, item in enumerate(items, documents.first):
            if self._chat is None:
                yield Rendered(item.text or "", {LABEL: item.spans})
                continue
            try:
                yield self._as_chat(self._chat, item, counts)
            except UsageError as error:
                raise UsageError(f"Document {number:,} (counted from 0): {message_of(error)}") from None

    def _as_chat(self, chat: ChatTemplate, item: Structured, counts: Counter[str]) -> Rendered:
        messages = [*([] if item.text is None else as_messages(item.text)), *item.messages]
        system = self._system if item.system is None else item.system
        if system is not None and messages[0]["role"] in ("system", "developer"):
            counts["own_system"] += 1
        elif system is not None:
            messages.insert(0, {"role": "system", "content": system})
        is_open = item.text is not None and not item.messages
        goes_on = bool({**item.arguments, **chat.options}.get("continue_final_message"))
        prompts = (is_open or self._is_prompt) and not goes_on
        render = functools.partial(chat.render, generation_prompt=prompts, arguments=item.arguments)
        text = render(messages)
        stretches = stretches_of(text, messages, render)
        counts["open_chats"] += prompts and not self._is_prompt
        counts["unshown_messages"] += _count_unshown(messages, stretches)
        counts["unshown_tools"] += "tools" in item.arguments and not chat.uses("tools")
        own = [stretch for stretch in stretches if stretch.turn == len(messages) - len(item.messages) - 1]
        marks: dict[str, list[Mark]] = {
            ROLE: [(start, end, messages[turn]["role"]) for start, end, turn, _ in stretches],
            TURN: [(start, end, turn) for start, end, turn, _ in stretches],
            PART: [(start, end, part) for start, end, _, part in stretches],
            LABEL: [mark for stretch in own for mark in _moved_labels(item, text, stretch)],
        }
        return Rendered(text, marks, len(messages) - goes_on)


def _count_unshown(messages: Sequence[Message], stretches: Sequence[Stretch]) -> int:
    """Count the messages that the template leaves out. If it has no place for an unusual role, that is an error."""
    shown = {stretch.turn for stretch in stretches}
    unshown = [message for turn, message in enumerate(messages) if turn not in shown and says_something(message)]
    known = {*USUAL_ROLES, *(messages[turn]["role"] for turn in shown)}
    for message in unshown:
        if message["role"] not in known:
            raise UsageError(
                f"The chat template has no place for the role {message['role']!r:.80}. Change it to one of "
                f"{listing(USUAL_ROLES)}, or use another {flag('chat_template')}."
            )
    return len(unshown)


def _moved_labels(item: Structured, rendered: str, stretch: Stretch) -> list[Mark]:
    """A text's labels, at the place where the chat template has put it."""
    if not item.spans or item.text is None:
        return []
    copied = rendered[stretch.start : stretch.end]
    if copied not in item.text or copied.strip() != item.text.strip():
        raise UsageError(f"The chat template rewrites the text, so its {flag('token_labels')} cannot be placed.")
    shift = stretch.start - item.text.index(copied)
    moved = ((max(a + shift, stretch.start), min(b + shift, stretch.end), label) for a, b, label in item.spans)
    return [mark for mark in moved if mark[0] < mark[1]]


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
