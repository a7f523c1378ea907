"""Which column holds the texts."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from actstore.errors import UsageError, flag, listing, suggestion
from actstore.inputs.conversations import is_conversation
from actstore.inputs.records import SAMPLE_RECORDS, Fields, Records, Source, fold, shown
from actstore.inputs.token_ids import TOKEN_ID_NAMES
from actstore.inputs.values import is_text

USUAL_NAMES = frozenset(
    {"text", "texts", "statement", "sentence", "prompt", "content", "story", "passage", "review", "body"}
)
UNLIKELY_NAMES = ("id", "key", "label", "source")
CONVERSATION_NAMES = ("messages", "conversations", "conversation")
COMPLETION = "completion"  # the messages that follow those of `prompt`
WORD_NAMES = ("tokens", "words")


@dataclass(frozen=True)
class TextColumn:
    name: str
    sample: list[Fields]  # the records that were looked at
    records: Records  # all of the source's, from the first on
    reply: str | None = None  # a column whose messages go on from this one's


@dataclass(frozen=True)
class TextSearch:
    """What the options say about the column of texts."""

    wanted: str | None
    spoken_for: Mapping[str, str]  # the columns that other options name, by option
    is_needed: bool  # a template may do without one
    prefers_chats: Callable[[], bool]  # asked only if texts stand beside conversations, since it needs the model


def find_text_column(source: Source, search: TextSearch) -> TextColumn:
    """Looks at as few records as it can."""
    head: list[tuple[str, Fields]] = []
    named = None
    for record in islice(source.records, SAMPLE_RECORDS):
        head.append(record)
        if named := next((name for name in record[1] if fold(name) == fold(search.wanted or "text")), None):
            break
    sample = [fields for _, fields in head]
    records = chain(head, source.records)
    if search.wanted is None and not search.is_needed:
        return TextColumn(named or "text", sample, records)
    spoken_for = set(map(fold, search.spoken_for.values()))
    chats = {fold(name): name for name in _conversation_columns(sample) if fold(name) not in spoken_for}
    usual_chats = [name for folded, name in chats.items() if folded in CONVERSATION_NAMES]
    is_pair = {"prompt", COMPLETION} <= chats.keys() and flag("reply_column") not in search.spoken_for
    if search.wanted is None and is_pair and not usual_chats and (named is None or search.prefers_chats()):
        return TextColumn(chats["prompt"], sample, records, reply=chats[COMPLETION])
    name = named or _choose(sample, search.wanted, search.spoken_for, source)
    if search.wanted is None and len(usual_chats) == 1 and name not in usual_chats and search.prefers_chats():
        name = usual_chats[0]
    for option, other in search.spoken_for.items():
        if fold(other) == fold(name):
            raise UsageError(
                f"{option} names {shown(other)}, which holds the texts. Name another with {flag('text_column')}."
            )
    return TextColumn(name, sample, records)


def _conversation_columns(sample: list[Fields]) -> list[str]:
    return list(dict.fromkeys(name for fields in sample for name, value in fields.items() if is_conversation(value)))


def unknown_column(option: str, name: str, known: Collection[str], where: str) -> UsageError:
    return UsageError(
        f"{where} has no column {shown(name)}, which {option} names. Its columns are {listing(map(shown, known))}."
        + suggestion(name, known)
    )


def is_prose(value: Any) -> bool:
    """Whether it is a string that is no number, or a list or an object that directly holds one."""
    if isinstance(value, Mapping | list | tuple):
        return any(map(is_text, value.values() if isinstance(value, Mapping) else value))
    return is_text(value) and not _is_blank(value)


def _choose(sample: list[Fields], wanted: str | None, spoken_for: Mapping[str, str], source: Source) -> str:
    names = list(dict.fromkeys(name for fields in sample for name in fields))
    if not names:
        return wanted or "text"
    if wanted:
        raise unknown_column(flag("text_column"), wanted, names, source.name)
    for option, other in spoken_for.items():
        if source.has_header and fold(other) not in map(fold, names):
            raise unknown_column(option, other, names, source.name)
    names = [name for name in names if fold(name) not in map(fold, spoken_for.values())] or names
    strings = [name for name in names if any(is_text(fields.get(name)) for fields in sample)]
    # A column that starts empty may hold texts further on, so it must not lose to a column of labels.
    blank = [name for name in names if all(_is_blank(fields.get(name)) for fields in sample)]
    usual = [name for name in strings + blank if fold(name) in USUAL_NAMES]
    ids = [name for name in names if fold(name) in TOKEN_ID_NAMES]
    words = [name for name in names if fold(name) in WORD_NAMES and flag("token_labels") in spoken_for]
    chats = [name for name in _conversation_columns(sample) if not usual and name in names]
    usual_chats = [name for name in chats if fold(name) in CONVERSATION_NAMES]
    # Beside conversations, a lone column of strings is a label.
    for candidates in (names, usual, ids, words, usual_chats, chats or strings):
        if _is_clear(candidates):
            return candidates[0]
    no_header = (
        f" If the file has no header, name all its columns with {flag('header')}." if source.format == "csv" else ""
    )
    raise UsageError(
        f"{source.name}: it is unclear which column holds the texts: {listing(map(shown, names))}. "
        f"Name it with {flag('text_column')}.{no_header}"
    )


def _is_clear(candidates: list[str]) -> bool:
    return len(candidates) == 1 and fold(candidates[0]) not in UNLIKELY_NAMES


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())
