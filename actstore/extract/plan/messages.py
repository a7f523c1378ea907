"""Where each message's content, reasoning and tool calls lie in a rendered conversation.

Searching the text for a message's words would go wrong when they stand in two places, or when the template changes
them. So the conversation is rendered again with markers in their place, which shows the template's own words.
"""

import bisect
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from actstore.errors import UsageError, flag
from actstore.inputs import REASONING_FIELDS
from actstore.models import Message

Part = Literal["content", "reasoning", "tool_call"]
Render = Callable[[Sequence[Message]], str]

# Markers are digits, which no trimming, escaping or change of case alters.
_TEXT_MARK, _ARGUMENTS_MARK = "7305918264", "7305918265"
_TEXT_MARKER = re.compile(rf"{_TEXT_MARK}(\d{{8}}){_TEXT_MARK}")
_ARGUMENTS_MARKER = re.compile(rf"{_ARGUMENTS_MARK}(\d{{8}}){_ARGUMENTS_MARK}")

_THINK_TAG = re.compile("</?think>")
_TAGGED_CALL = re.compile("<tool_call>(.*?)(?:</tool_call>|\\Z)", re.DOTALL)
_CALL_OPENS = re.compile(r'\{\s*"(?:name|arguments|parameters)"\s*:\s*["{\\]*\Z')
_CALL_CLOSES = re.compile(r"""(?:["'\\]|\s*[})\]])*""")


class Stretch(NamedTuple):
    """Characters that come from one message. Think tags within a content belong to no part."""

    start: int
    end: int
    turn: int
    part: Part | None


class _Field(NamedTuple):
    """A value in a message that a marker can replace."""

    turn: int
    kind: Literal["content", "reasoning", "name", "arguments"]
    text: str = ""
    call: int = 0  # among the message's tool calls


_Places = list[tuple[int, int, int]]  # each a start, an end and the index of a field


def stretches_of(text: str, messages: Sequence[Message], render: Render) -> list[Stretch]:
    """Return the stretches of `text`, which `render` gives for the messages, in order.

    A template may leave a message out, or repeat it. Time grows with the square of the number of messages only if
    the template rewrites them.
    """
    fields = list(_fields(messages))

    def marked(chosen: Sequence[int]) -> str:
        return render(_with_markers(messages, fields, chosen))

    places = _copied_places(text, fields, marked)
    if places is None:
        places = [place for index in range(len(fields)) for place in _rewritten_place(text, fields, index, marked)]
    stretches = sorted(_stretches(text, messages, fields, places), key=lambda stretch: stretch.start)
    if any(earlier.end > later.start for earlier, later in itertools.pairwise(stretches)):
        raise UsageError(
            "The chat template mixes the messages so that a token's role cannot be told. Render the "
            f"conversations yourself and give them as texts, or use another {flag('chat_template')}."
        )
    return stretches


def reply_stretches(text: str, turn: int, is_thinking: bool) -> Iterator[Stretch]:
    """Return the parts of a reply that the model wrote. `is_thinking` says that its prompt opened the think tags."""
    opening = "<think>" if is_thinking else ""
    for start, end, _, part in _split_at_think_tags(opening + text, 0, len(opening + text), turn):
        start, end = start - len(opening), end - len(opening)
        if part != "content":
            yield from [Stretch(start, end, turn, part)] if start >= 0 else ()
            continue
        calls = list(_TAGGED_CALL.finditer(text, start, end))
        for call in calls:
            yield from _trimmed(text, start, call.start(), turn, "content")
            yield from _trimmed(text, *call.span(1), turn, "tool_call")
            start = call.end()
        yield from _trimmed(text, start, end, turn, "content") if calls else [Stretch(start, end, turn, "content")]


def says_something(message: Message) -> bool:
    return bool(list(_fields([message])))


def _fields(messages: Sequence[Message]) -> Iterator[_Field]:
    for turn, message in enumerate(messages):
        if _is_filled(message.get("content")):
            yield _Field(turn, "content", message["content"])
        if reasonings := [message[name] for name in REASONING_FIELDS if _is_filled(message.get(name))]:
            yield _Field(turn, "reasoning", reasonings[0])
        calls = message.get("tool_calls")
        for number, call in enumerate(calls if isinstance(calls, list) else ()):
            function = _function(call)
            if _is_filled(function.get("name")):
                yield _Field(turn, "name", function["name"], number)
            if _arguments_key(function):
                yield _Field(turn, "arguments", call=number)


def _is_filled(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _function(call: Any) -> Mapping[str, Any]:
    """A call has its name and arguments under `function`, or else itself."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    return function if isinstance(function, Mapping) else {}


def _arguments_key(function: Mapping[str, Any]) -> str | None:
    return next((key for key in ("arguments", "parameters") if function.get(key) is not None), None)


def _marker(fields: Sequence[_Field], index: int) -> str:
    mark = _ARGUMENTS_MARK if fields[index].kind == "arguments" else _TEXT_MARK
    return f"{mark}{index:08}{mark}"


def _with_markers(messages: Sequence[Message], fields: Sequence[_Field], chosen: Sequence[int]) -> list[Message]:
    copies = [dict(message) for message in messages]
    for index in chosen:
        field, marker = fields[index], _marker(fields, index)
        message = copies[field.turn]
        if field.kind == "content":
            message["content"] = marker
        elif field.kind == "reasoning":
            message.update({name: marker for name in REASONING_FIELDS if _is_filled(message.get(name))})
        else:
            calls = message["tool_calls"] = list(message["tool_calls"])
            calls[field.call] = _marked_call(calls[field.call], field, marker)
    return list(copies)


def _marked_call(call: Mapping[str, Any], field: _Field, marker: str) -> dict[str, Any]:
    function = dict(_function(call))
    if field.kind == "name":
        function["name"] = marker
    elif key := _arguments_key(function):
        function[key] = json.dumps({marker: marker}) if isinstance(function[key], str) else {marker: marker}
    return {**call, "function": function} if "function" in call else function


def _copied_places(text: str, fields: Sequence[_Field], marked: Callable[[Sequence[int]], str]) -> _Places | None:
    """The usual case, in which the template does no more to a text than trim it. None in any other."""
    of_texts = [index for index, field in enumerate(fields) if field.kind != "arguments"]
    opening, *rest = _TEXT_MARKER.split(marked(of_texts))
    if not text.startswith(opening):
        return None
    places, gaps = [], [(0, opening)]  # a gap is the template's own words, and any arguments
    start = len(opening)
    for index, following in zip(map(int, rest[::2]), rest[1::2], strict=True):
        whole = fields[index].text if index < len(fields) else ""
        versions = (whole, whole.strip(), whole.lstrip(), whole.rstrip())
        copied = next((version for version in versions if version and text.startswith(version + following, start)), "")
        if not copied:
            return None
        places.append((start, start + len(copied), index))
        gaps.append((start + len(copied), following))
        start += len(copied) + len(following)
    if start != len(text):
        return None
    if len(of_texts) == len(fields):
        return places
    marked_gaps = _TEXT_MARKER.split(marked(range(len(fields))))[::2]
    if len(marked_gaps) != len(gaps):
        return None
    for (start, gap), marked_gap in zip(gaps, marked_gaps, strict=True):
        indices = {int(index) for index in _ARGUMENTS_MARKER.findall(marked_gap)}
        if len(indices) > 1 or max(indices, default=0) >= len(fields):
            return None
        for index in indices:
            first, end = _changed(gap, marked_gap, _marker(fields, index))
            places.append((start + first, start + end, index))
    return places


def _rewritten_place(
    text: str, fields: Sequence[_Field], index: int, marked: Callable[[Sequence[int]], str]
) -> _Places:
    """What changes in the text when one field is replaced by its marker. Nothing if the template leaves it out."""
    changed, marker = marked([index]), _marker(fields, index)
    start, end = _changed(text, changed, marker)
    if start == end and (fields[index].kind != "arguments" or marker not in changed):  # arguments may be empty
        return []
    if fields[index].kind == "name":  # the tool's answer may repeat it
        end = min(end, start + len(fields[index].text))
    return [(start, end, index)]


def _changed(text: str, marked: str, marker: str) -> tuple[int, int]:
    start = _shared_length(text, marked.partition(marker)[0])
    end = len(text) - _shared_length(text[start:][::-1], marked.rpartition(marker)[2][::-1])
    return start, end


def _shared_length(first: str, second: str) -> int:
    """Of the longest beginning that both have."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first.startswith(second[low:middle], low) else (low, middle - 1)
    return low


def _stretches(text: str, messages: Sequence[Message], fields: Sequence[_Field], places: _Places) -> Iterator[Stretch]:
    calls: dict[tuple[int, int], dict[str, tuple[int, int]]] = {}  # where each one's name and arguments first stand
    for start, end, index in places:
        field = fields[index]
        if field.kind in ("name", "arguments"):
            calls.setdefault((field.turn, field.call), {}).setdefault(field.kind, (start, end))
        elif field.kind == "reasoning":
            yield Stretch(start, end, field.turn, "reasoning")
        elif messages[field.turn]["role"] == "assistant":
            yield from _split_at_think_tags(text, start, end, field.turn)
        else:
            yield Stretch(start, end, field.turn, "content")
    starts = sorted([len(text), *(start for start, end, _ in places if start < end)])
    for (turn, _), ranges in calls.items():
        start = min(start for start, _ in ranges.values())
        end = max(end for _, end in ranges.values())
        limit = starts[bisect.bisect_left(starts, end)]
        opens = _CALL_OPENS.search(text, max(start - 64, 0), start)
        closes = _CALL_CLOSES.match(text, end, limit)
        yield Stretch(opens.start() if opens else start, closes.end() if closes else end, turn, "tool_call")


def _split_at_think_tags(text: str, start: int, end: int, turn: int) -> Iterator[Stretch]:
    """Reasoning ends at a closing tag, since the prompt may hold the opening one. A reply may be cut off within it."""
    tags = list(_THINK_TAG.finditer(text, start, end))
    is_cut_off = bool(tags) and tags[-1][0] == "<think>" and not text[start : tags[-1].start()].strip()
    while tags and tags[-1][0] == "<think>" and not is_cut_off:  # it is only mentioned
        tags.pop()
    for tag in tags:
        part: Part = "reasoning" if tag[0] == "</think>" else "content"
        yield from _trimmed(text, start, tag.start(), turn, part)
        yield Stretch(tag.start(), tag.end(), turn, None)
        start = tag.end()
    if tags:
        yield from _trimmed(text, start, end, turn, "reasoning" if is_cut_off else "content")
    else:
        yield Stretch(start, end, turn, "content")


def _trimmed(text: str, start: int, end: int, turn: int, part: Part) -> Iterator[Stretch]:
    """The white space around a tag goes with the tag."""
    first = end - len(text[start:end].lstrip())
    last = first + len(text[start:end].strip())
    stretches = Stretch(start, first, turn, None), Stretch(first, last, turn, part), Stretch(last, end, turn, None)
    return (stretch for stretch in stretches if stretch.start < stretch.end)
