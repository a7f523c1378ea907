"""Conversations, in the form of Hugging Face's chat templates or of ShareGPT."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

from actstore.errors import UsageError, listing
from actstore.inputs.records import fold, shown
from actstore.inputs.values import plain

ROLES = ("system", "user", "assistant", "tool")
# How a list of messages begins when a table holds it as a string. Python's `re` and Arrow both read this pattern.
SPELLED_MESSAGES = r"""^\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:"""

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "observation": "tool"}
_MOST_PYTHON_CHARACTERS = 1_000_000  # Python's parser needs some hundred bytes for each


def is_conversation(value: Any, *, spelled: bool = True) -> bool:
    """Whether it is a list of messages or, with `spelled`, a string that holds one."""
    if isinstance(value, str):
        return spelled and re.match(SPELLED_MESSAGES, value) is not None
    first = next(iter(value), None) if isinstance(value := plain(value), list | tuple) else None
    return isinstance(first, Mapping) and ("role" in first or {"from", "value"} <= first.keys())


def as_list(value: Any, name: str, place: str) -> list[Any]:
    """A list, which a CSV file holds as JSON or as Python prints it."""
    if isinstance(value, str):
        value = _parsed(value, name, place)
    if not isinstance(value := plain(value), list | tuple):
        raise UsageError(f"{place}: {name!r} is {shown(value)}, and not a list. Correct it, or name another column.")
    return [plain(item) for item in value]


def _parsed(written: str, name: str, place: str) -> Any:
    try:
        return json.loads(written)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # of an unknown escape
            value = ast.literal_eval(written.strip()) if len(written) <= _MOST_PYTHON_CHARACTERS else None
        # NumPy prints no commas, and Python would read ['a' 'b'] as one string.
        if value is not None and (len(value) != 1 or not isinstance(value[0], str) or repr(value) == written.strip()):
            return value
    except (ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
        pass
    raise UsageError(
        f"{place}: {name!r} is {shown(written)}, which is not a list in JSON. Save the table as JSON Lines or "
        "Parquet, which keep lists as they are."
    )


def messages_of(value: Any, name: str, place: str, strip: bool) -> list[dict[str, Any]]:
    """Each with a `role`, and with a `content` unless it only calls tools. Other fields are kept for the template."""
    messages = enumerate(as_list(value, name, place))
    return [_message(item, f"{place}, message {turn}", strip) for turn, item in messages]


def _message(item: Any, place: str, strip: bool) -> dict[str, Any]:
    message = {key: plain(value) for key, value in item.items()} if isinstance(item, Mapping) else {}
    message = {key: value for key, value in message.items() if value is not None}  # Parquet fills in absent fields
    aliases = {}
    if "role" not in message and "from" in message:
        message["role"], message["content"], aliases = message.pop("from"), message.pop("value", None), _SHAREGPT_ROLES
    if "role" not in message:
        raise UsageError(f'{place}: {shown(item)} has no role. Write it as {{"role": "user", "content": "Hello."}}.')
    role = aliases.get(fold(str(message["role"])), fold(str(message["role"])))
    if role not in ROLES:
        raise UsageError(
            f"{place}: the role {shown(message['role'])} is unknown. Change it to one of {listing([*aliases, *ROLES])}."
        )
    content = message.pop("content", None)
    if content is None and message.get("tool_calls"):
        return {**message, "role": role}
    if isinstance(content, list) and len(content) == 1 and isinstance(content[0], Mapping):
        content = content[0].get("text") if content[0].get("type") == "text" else content
    if not isinstance(content, str):
        raise UsageError(
            f"{place}: the content is {shown(content)}, which is not text. Give each message one string as its "
            "content; images, audio and several parts cannot be read."
        )
    return {**message, "role": role, "content": content.strip() if strip else content}
