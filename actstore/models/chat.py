"""Conversations as text, by a tokenizer's own chat template, and where each message's content lies in that text.

Searching the text for a message's words would go wrong when they stand in two places, or when the template changes
them. So the conversation is rendered again with markers for its contents, which shows the template's own words.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from actstore.errors import UsageError, flag
from actstore.models.model import Model

MAX_TEMPLATE_CHARACTERS = 1_000_000

Message = Mapping[str, Any]

_MARK = "7305918264"  # digits, which no trimming, escaping or change of case alters
_MARKER = re.compile(rf"{_MARK}(\d{{8}}){_MARK}")


class Content(NamedTuple):
    """The characters of a rendered conversation that come from one message."""

    start: int
    end: int
    turn: int


def as_messages(text: str, system: str | None = None) -> list[Message]:
    """A text as a user's turn."""
    contents = {"system": system, "user": text}
    return [{"role": role, "content": content} for role, content in contents.items() if content is not None]


def read_template(path: str | Path) -> str:
    """A Jinja file, or the `chat_template` of a JSON file such as tokenizer_config.json."""
    try:
        with Path(path).expanduser().open(encoding="utf-8-sig") as file:
            written = file.read(MAX_TEMPLATE_CHARACTERS * 10)
        if Path(path).suffix.lower() == ".json":
            written = json.loads(written)["chat_template"]
    except (OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or "it is neither Jinja in UTF-8, nor JSON with a chat_template"
        raise UsageError(
            f"Cannot read the chat template {str(path)!r:.200}: {cause}. Give the path of a Jinja file."
        ) from None
    if not isinstance(written, str) or "messages" not in written or len(written) > MAX_TEMPLATE_CHARACTERS:
        raise UsageError(
            f"{path} is not a chat template. Give one Jinja template that uses `messages`, of at most "
            f"{MAX_TEMPLATE_CHARACTERS:,} characters."
        )
    return written


class ChatTemplate:
    """The template that is `written`, or else the model's own. Several threads may use one."""

    def __init__(self, model: Model, written: str | None = None) -> None:
        from transformers import AutoTokenizer

        model.require_tokenizer()
        self._tokenizer = AutoTokenizer.from_pretrained(model.folder, trust_remote_code=False)
        self._written = written
        if written is None and not self._tokenizer.chat_template:
            raise UsageError(
                f"{model.name} has no chat template, so it cannot be given conversations. Use a chat model, or give "
                f"extract a Jinja template with {flag('chat_template', 'FILE')}, or plain texts with "
                f"{flag('text_column')}."
            )

    def render(self, messages: Sequence[Message], generation_prompt: bool) -> str:
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    list(messages), chat_template=self._written, add_generation_prompt=generation_prompt, tokenize=False
                )
            )
        except Exception as error:  # a template is a program, and can raise anything
            roles = ", ".join(message["role"] for message in messages[:8])
            raise UsageError(
                f"The chat template fails on messages with the roles {roles}: {str(error).rstrip('.')!r:.300}. "
                "Change the messages, or the template."
            ) from None

    def locate(self, messages: Sequence[Message], generation_prompt: bool) -> tuple[str, list[Content]]:
        """The text, and the contents in it in order. A template may leave a message out, or repeat it."""
        text = self.render(messages, generation_prompt)
        turns = [turn for turn, message in enumerate(messages) if message.get("content", "").strip()]

        def marked(chosen: Sequence[int]) -> str:
            copies = list(messages)
            for turn in chosen:
                copies[turn] = {**messages[turn], "content": f"{_MARK}{turn:08}{_MARK}"}
            return self.render(copies, generation_prompt)

        if (contents := _copied_contents(text, marked(turns), messages)) is None:
            contents = sorted(filter(None, (_rewritten_content(text, marked([turn]), turn) for turn in turns)))
        if any(earlier.end > later.start for earlier, later in itertools.pairwise(contents)):
            raise UsageError(
                "The chat template mixes the messages so that a token's role cannot be told. Render the "
                f"conversations yourself and give them as texts, or use another {flag('chat_template')}."
            )
        return text, contents


def _copied_contents(text: str, marked: str, messages: Sequence[Message]) -> list[Content] | None:
    """The usual case, in which the template does no more to a content than trim it. None in any other."""
    opening, *rest = _MARKER.split(marked)
    if not text.startswith(opening):
        return None
    contents, start = [], len(opening)
    for turn, following in zip(map(int, rest[::2]), rest[1::2], strict=True):
        content = messages[turn].get("content", "") if turn < len(messages) else ""
        versions = (content, content.strip(), content.lstrip(), content.rstrip())
        if (copied := next((v for v in versions if v and text.startswith(v + following, start)), None)) is None:
            return None
        contents.append(Content(start, start + len(copied), turn))
        start += len(copied) + len(following)
    return contents if start == len(text) else None


def _rewritten_content(text: str, marked: str, turn: int) -> Content | None:
    """What changes in the text when one message is replaced by its marker. None if the template leaves it out."""
    marker = f"{_MARK}{turn:08}{_MARK}"
    start = _shared_length(text, marked.partition(marker)[0])
    end = len(text) - _shared_length(text[start:][::-1], marked.rpartition(marker)[2][::-1])
    return Content(start, end, turn) if start < end else None


def _shared_length(first: str, second: str) -> int:
    """Of the longest beginning that both have."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first.startswith(second[low:middle], low) else (low, middle - 1)
    return low
