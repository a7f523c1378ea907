"""Which column holds the texts."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from actstore.errors import UsageError, listing, suggestion
from actstore.extract.inputs.records import SAMPLE_RECORDS, Fields, Records, Source, fold, shown
from actstore.extract.inputs.values import is_text, plain

USUAL_NAMES = frozenset(
    {"text", "texts", "statement", "sentence", "prompt", "content", "story", "passage", "review", "body"}
)
TOKEN_ID_NAMES = ("input_ids", "token_ids")
UNLIKELY_NAMES = ("id", "key", "label", "source")

_MESSAGE_KEYS = ({"role", "content"}, {"from", "value"})


@dataclass(frozen=True)
class TextColumn:
    name: str
    sample: list[Fields]  # the records that were looked at
    records: Records  # all of the source's, from the first on


def find_text_column(source: Source, wanted: str | None) -> TextColumn:
    """Looks at as few records as it can."""
    head: list[tuple[str, Fields]] = []
    named = None
    for record in islice(source.records, SAMPLE_RECORDS):
        head.append(record)
        if named := next((name for name in record[1] if fold(name) == fold(wanted or "text")), None):
            break
    sample = [fields for _, fields in head]
    name = named or _choose(sample, wanted, source)
    if any(is_conversation(fields.get(name)) for fields in sample):
        raise _conversations(name, source)
    return TextColumn(name, sample, chain(head, source.records))


def unknown_column(flag: str, name: str, known: Collection[str], where: str) -> UsageError:
    return UsageError(
        f"{where} has no column {shown(name)}, which {flag} names. Its columns are {listing(map(shown, known))}."
        + suggestion(name, known)
    )


def is_conversation(value: Any) -> bool:
    """Whether it is a list of messages, in the form of Hugging Face's chat templates or of ShareGPT."""
    first = next(iter(value), None) if isinstance(value := plain(value), list | tuple) else None
    return isinstance(first, Mapping) and any(keys <= first.keys() for keys in _MESSAGE_KEYS)


def is_prose(value: Any) -> bool:
    """Whether it is a string that is no number, or a list or an object that directly holds one."""
    if isinstance(value, Mapping | list | tuple):
        return any(map(is_text, value.values() if isinstance(value, Mapping) else value))
    return is_text(value) and not _is_blank(value)


def _choose(sample: list[Fields], wanted: str | None, source: Source) -> str:
    names = list(dict.fromkeys(name for fields in sample for name in fields))
    if not names:
        return wanted or "text"
    if wanted:
        raise unknown_column("--text-column", wanted, names, source.name)
    strings = [name for name in names if any(is_text(fields.get(name)) for fields in sample)]
    # A column that starts empty may hold texts further on, so it must not lose to a column of labels.
    blank = [name for name in names if all(_is_blank(fields.get(name)) for fields in sample)]
    usual = [name for name in strings + blank if fold(name) in USUAL_NAMES]
    ids = [name for name in names if fold(name) in TOKEN_ID_NAMES]
    for candidates in (names, usual, ids):
        if _is_clear(candidates):
            return candidates[0]
    for name in names:  # beside conversations, a lone column of strings is a label
        if not usual and any(is_conversation(fields.get(name)) for fields in sample):
            raise _conversations(name, source)
    if _is_clear(strings):
        return strings[0]
    no_header = " If the file has no header, name all its columns with --header." if source.format == "csv" else ""
    raise UsageError(
        f"{source.name}: it is unclear which column holds the texts: {listing(map(shown, names))}. "
        f"Name it with --text-column.{no_header}"
    )


def _conversations(name: str, source: Source) -> UsageError:
    return UsageError(
        f"{source.name}: the column {shown(name)} holds conversations, and actstore reads only plain texts. Render "
        "them with the tokenizer's apply_chat_template, or name another column with --text-column."
    )


def _is_clear(candidates: list[str]) -> bool:
    return len(candidates) == 1 and fold(candidates[0]) not in UNLIKELY_NAMES


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())
