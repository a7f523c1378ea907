"""Conversations as text, by a tokenizer's own chat template."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Any

from actstore.errors import UsageError, flag, suggestion
from actstore.models.model import Model

MAX_TEMPLATE_CHARACTERS = 1_000_000
TODAY = "today"  # the option that fixes the date, for a template that writes it

Message = Mapping[str, Any]

# The parameters of `apply_chat_template` that shape the text. The others concern tokenising, or replace the template.
_SHAPING = ("tools", "documents", "add_generation_prompt", "continue_final_message")
_DATE_CODES = [f"%{mark}{letter}" for mark in ("", "-") for letter in "aAbBcCdDeFgGhHIjmMpRSTuUVwWxXyY"]
# It hides the function of this name, which transformers gives to templates and which reads the clock.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% for piece in format.split('%%') %}{% set written = namespace(text=piece) %}"
    "{% for code, value in date_codes.items() %}{% set written.text = written.text.replace(code, value) %}{% endfor %}"
    "{{ written.text }}{{ '' if loop.last else '%' }}{% endfor %}{% endmacro %}\n"
)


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


def read_chat_options(given: str | Sequence[str] | Mapping[str, Any]) -> dict[str, Any]:
    """Return NAME=VALUE pairs as a dict. A value is read as JSON if it is that, and is otherwise a text."""
    if isinstance(given, Mapping):
        try:
            return dict(json.loads(json.dumps(dict(given), default=date.isoformat, allow_nan=False)))
        except (TypeError, ValueError):
            raise UsageError(f"{flag('chat_option')} is {given!r:.200}. Give it values of JSON's types.") from None
    options: dict[str, Any] = {}
    for pair in given if isinstance(given, list | tuple) else [given]:
        name, has_value, value = (piece.strip() for piece in str(pair).partition("="))
        if not name.isidentifier() or not has_value or name in options:
            raise UsageError(
                f"{flag('chat_option')} is {pair!r:.200}. Give each name once, with its value, as in "
                f"{flag('chat_option', 'enable_thinking=false')}."
            )
        try:
            options[name] = json.loads(value.lower() if value.lower() in ("true", "false") else value)
        except (ValueError, RecursionError):
            options[name] = value
    return options


def has_chat_template(model: Model) -> bool:
    return model.tokenizer is not None and bool(_chat_tokenizer(model).chat_template)


class ChatTemplate:
    """The template that is `written`, or else the model's own. Several threads may use one.

    Attributes:
        options: The arguments that every conversation gets. They include the date, if the template writes it.
    """

    def __init__(self, model: Model, written: str | None = None, options: Mapping[str, Any] | None = None) -> None:
        model.require_tokenizer()
        self._tokenizer = _chat_tokenizer(model)
        self._written = written
        own = self._tokenizer.chat_template
        if written is None and not own:
            raise UsageError(
                f"{model.name} has no chat template, so it cannot be given conversations. Use a chat model, or give "
                f"extract a Jinja template with {flag('chat_template', 'FILE')}, or plain texts with "
                f"{flag('text_column')}."
            )
        sources = own.values() if written is None and isinstance(own, dict) else [written or own]
        self._words = {word for source in sources for word in re.findall(r"\w+", source)}
        parameters = inspect.signature(self._tokenizer.apply_chat_template).parameters
        self._reserved = {*parameters, "messages", "conversations"}.difference(_SHAPING)
        self.options = dict(options or {})
        self._date_codes = None
        if "strftime_now" in self._words:
            self._date_codes = _date_codes(self.options.setdefault(TODAY, date.today().isoformat()))
            self._words.add(TODAY)
        for name in self.options:
            if not self.uses(name) and name != "continue_final_message":
                step = suggestion(name, self._words) or " Leave it out."
                raise UsageError(
                    f"The chat template does not use {name!r:.80}, which {flag('chat_option')} sets.{step}"
                )

    def uses(self, argument: str) -> bool:
        return argument in self._words

    def render(
        self, messages: Sequence[Message], generation_prompt: bool, arguments: Mapping[str, Any] | None = None
    ) -> str:
        """`arguments` are this conversation's own. The options win over them."""
        given = {"add_generation_prompt": generation_prompt, **(arguments or {}), **self.options}
        if reserved := self._reserved & given.keys():
            raise UsageError(f"{min(reserved)!r} cannot be an argument of the chat template. Leave it out.")
        try:
            source = self._tokenizer.get_chat_template(self._written, given.get("tools"))
            if self._date_codes:
                source = _FIXED_CLOCK + source
                given["date_codes"] = self._date_codes
            return str(
                self._tokenizer.apply_chat_template(list(messages), chat_template=source, tokenize=False, **given)
            )
        except Exception as error:  # a template is a program, and can raise anything
            roles = ", ".join(message["role"] for message in messages[:8])
            raise UsageError(
                f"The chat template fails on messages with the roles {roles:.200}: {str(error).rstrip('.')!r:.300}. "
                "Change the messages, or the template."
            ) from None


def _chat_tokenizer(model: Model) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model.folder, trust_remote_code=False)


def _date_codes(today: object) -> dict[str, str]:
    """What each of strftime's codes gives at the start of that day."""
    try:
        day = date.fromisoformat(str(today))
    except ValueError:
        raise UsageError(
            f"{today!r:.80} is not a date. Write it as in {flag('chat_option', f'{TODAY}=2026-12-31')}."
        ) from None
    return {code: day.strftime(code) for code in _DATE_CODES}
