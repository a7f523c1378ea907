"""`--token-labels`: tags of words, or labelled spans, as ranges of a text's characters."""

import itertools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from actstore.errors import UsageError, flag
from actstore.inputs.conversations import as_list
from actstore.inputs.records import shown
from actstore.inputs.values import Cell, plain

MAX_LABEL_CHARACTERS = 1_000  # since a label is copied for each token

_LIST = re.compile(r"""\s*\[\s*(["'{\[\]\d-]|true|false|null|True|False|None)""")


class LabelSpan(NamedTuple):
    start: int
    end: int
    label: Any


def labelled_text(text: Any, labels: Any, names: tuple[str, str], place: str) -> tuple[str, list[LabelSpan]]:
    """A text and its spans, which are in order and do not overlap. `names` are those of the two columns."""
    if isinstance(labels, str) and not _LIST.match(labels):
        labels = list(map(Cell, labels.split()))
    labels = [] if labels is None else as_list(labels, names[1], place)
    are_spans = any(isinstance(label, Mapping | list | tuple) for label in labels)
    if not isinstance(text, str) or (not are_spans and re.match(r"""\s*\[\s*["']""", text)):
        words = as_list(text, names[0], place)
        if not all(isinstance(word, str) for word in words):
            raise UsageError(
                f"{place}: {names[0]!r} is {shown(words)}. With {flag('token_labels')}, give a text or its words."
            )
        if are_spans:
            raise UsageError(
                f"{place}: {names[1]!r} holds spans of characters, but {names[0]!r} is a list of words. Name the "
                f"column of whole texts with {flag('text_column')}, or give one tag for each word."
            )
        ends = itertools.accumulate(len(word) + 1 for word in words)
        text, ranges = " ".join(words), [(end - 1 - len(w), end - 1) for w, end in zip(words, ends, strict=True)]
    elif are_spans:
        return text, _checked(sorted((_span(item, text, place) for item in labels), key=lambda s: s[:2]), place)
    else:
        ranges = [match.span() for match in re.finditer(r"\S+", text)] if labels else []
    if labels and len(labels) != len(ranges):
        raise UsageError(
            f"{place}: {names[1]!r} has {len(labels):,} tags, but {names[0]!r} has {len(ranges):,} words. Give one "
            f"tag for each word, and name the list of words with {flag('text_column')}."
        )
    return text, _checked([LabelSpan(*where, label) for where, label in zip(ranges, labels, strict=False)], place)


def _span(item: Any, text: str, place: str) -> LabelSpan:
    fields = (
        dict(zip(LabelSpan._fields, item, strict=False)) if isinstance(item, list | tuple) and len(item) == 3 else item
    )
    is_whole = isinstance(fields, Mapping) and fields.keys() >= set(LabelSpan._fields)
    span = LabelSpan(*(plain(fields[name]) for name in LabelSpan._fields)) if is_whole else None
    if span and all(isinstance(end, float) and end.is_integer() for end in list[Any](span[:2])):  # from pandas
        span = LabelSpan(int(span.start), int(span.end), span.label)
    if span is None or type(span.start) is not int or type(span.end) is not int:
        raise UsageError(
            f'{place}: {shown(item)} is not a span. Write it as {{"start": 0, "end": 4, "label": "city"}}, with '
            "whole numbers."
        )
    counting = "Count characters from 0, as Python's text[start:end] does."
    if not 0 <= span.start < span.end <= len(text):
        raise UsageError(
            f"{place}: the span from {span.start} to {span.end} is empty, or does not lie in the text, which has "
            f"{len(text):,} characters. {counting}"
        )
    if isinstance(quoted := fields.get("text"), str) and quoted.strip() != text[span.start : span.end].strip():
        raise UsageError(
            f"{place}: the span from {span.start} to {span.end} is {shown(text[span.start : span.end])}, but its "
            f"own text is {shown(quoted)}. {counting}"
        )
    return span


def _checked(spans: list[LabelSpan], place: str) -> list[LabelSpan]:
    """Without those that have no label, and with overlapping ones of one label joined."""
    kept: list[LabelSpan] = []
    for span in spans:
        if span.label is None or span.start == span.end:
            continue
        if not isinstance(span.label, str | int | float) or len(str(span.label)) > MAX_LABEL_CHARACTERS:
            raise UsageError(
                f"{place}: the label {shown(span.label)} cannot be stored. Give a number, true or false, or a "
                f"string of at most {MAX_LABEL_CHARACTERS:,} characters."
            )
        if not kept or kept[-1].end <= span.start:
            kept.append(span)
        elif kept[-1].label == span.label:
            kept[-1] = kept[-1]._replace(end=max(kept[-1].end, span.end))
        else:
            raise UsageError(
                f"{place}: the spans {shown(kept[-1].label)} and {shown(span.label)} overlap at character "
                f"{span.start}, and a token has one label. Remove one of them."
            )
    return kept
