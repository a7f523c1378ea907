"""Conversations, in the form of Hugging Face's chat templates or of ShareGPT."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

from actstore.errors import UsageError, listing
from actstore.inputs.records import Row, fold, shown
from actstore.inputs.values import plain

USUAL_ROLES = ("system", "user", "assistant", "tool")
ARGUMENT_COLUMNS = ("tools", "chat_template_kwargs")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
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


def template_arguments(row: Row) -> dict[str, Any]:
    """Return what a row's `tools` and `chat_template_kwargs` give to the chat template."""
    arguments = _nested(row, "chat_template_kwargs") or {}
    if not isinstance(arguments, Mapping):
        raise UsageError(
            f"{row.place}: 'chat_template_kwargs' is {shown(arguments)}. Give an object, such as "
            '{"enable_thinking": false}.'
        )
    arguments = {str(name): value for name, value in arguments.items() if value is not None}
    tools = _nested(row, "tools")
    if isinstance(tools, Mapping):
        tools = [tools]
    if isinstance(tools, list | tuple):
        tools = [_unspelled(tool, "tools", row.place) for tool in tools]
        if any(isinstance(tool, Mapping) for tool in tools):  # otherwise the column is a label of the user's
            arguments["tools"] = tools
    return arguments


def _nested(row: Row, name: str) -> Any:
    return _unspelled(row.unfilled(row.get(name)), name, row.place)


def _unspelled(value: Any, name: str, place: str) -> Any:
    """A string that holds a list or an object, as that value."""
    if not isinstance(value, str):
        return value
    return _parsed(value, name, place) if value.lstrip().startswith(("[", "{")) else value.strip() or None


def messages_of(value: Any, name: str, row: Row, strip: bool) -> list[dict[str, Any]]:
    """Each with a `role`, and with a `content` unless it only reasons or calls tools. Other fields are kept."""
    messages = enumerate(as_list(row.unfilled(value), name, row.place))
    return [_message(item, f"{row.place}, message {turn}", strip) for turn, item in messages]


def _message(item: Any, place: str, strip: bool) -> dict[str, Any]:
    message = {key: plain(value) for key, value in item.items()} if isinstance(item, Mapping) else {}
    message = {key: value for key, value in message.items() if value is not None}
    aliases = {}
    if "role" not in message and "from" in message:
        message["role"], message["content"], aliases = message.pop("from"), message.pop("value", None), _SHAREGPT_ROLES
    if "role" not in message:
        raise UsageError(f'{place}: {shown(item)} has no role. Write it as {{"role": "user", "content": "Hello."}}.')
    role = message["role"]
    if not isinstance(role, str) or not role.strip():
        raise UsageError(f"{place}: the role is {shown(role)}. Give a name, such as {listing(USUAL_ROLES)}.")
    role = fold(role) if fold(role) in USUAL_ROLES else aliases.get(fold(role), role)
    if "tool_calls" in message:
        message["tool_calls"] = _unspelled(message["tool_calls"], "tool_calls", place)
    content = message.pop("content", None)
    if content is None and any(message.get(name) for name in ("tool_calls", *REASONING_FIELDS)):
        return {**message, "role": role}
    if isinstance(content, list) and len(content) == 1 and isinstance(content[0], Mapping):
        content = content[0].get("text") if content[0].get("type") == "text" else content
    if not isinstance(content, str):
        raise UsageError(
            f"{place}: the content is {shown(content)}, which is not text. Give each message one string as its "
            "content; images, audio and several parts cannot be read."
        )
    return {**message, "role": role, "content": content.strip() if strip else content}
