"""Which column holds the texts."""

from collections.abc import Collection
from itertools import chain, islice

from actstore.errors import UsageError, listing, suggestion
from actstore.extract.inputs.records import SAMPLE_RECORDS, Fields, Records, Source, fold, shown
from actstore.extract.inputs.values import is_text

USUAL_NAMES = frozenset(
    {"text", "texts", "statement", "sentence", "prompt", "content", "story", "passage", "review", "body"}
)
TOKEN_ID_NAMES = ("input_ids", "token_ids")
UNLIKELY_NAMES = ("id", "key", "label", "source")


def find_text_column(source: Source, wanted: str | None) -> tuple[str, Records]:
    """The text column's name, and the source's records from the first on. Looks at as few as it can."""
    sample: list[tuple[str, Fields]] = []
    found = None
    for record in islice(source.records, SAMPLE_RECORDS):
        sample.append(record)
        if found := next((name for name in record[1] if fold(name) == fold(wanted or "text")), None):
            break
    name = found or _choose([fields for _, fields in sample], wanted, source.name)
    return name, chain(sample, source.records)


def unknown_column(flag: str, name: str, known: Collection[str], where: str) -> UsageError:
    return UsageError(
        f"{flag}: {where} has no column {name!r}. Its columns are {listing(map(shown, known))}."
        + suggestion(name, known)
    )


def _choose(sample: list[Fields], wanted: str | None, where: str) -> str:
    names = list(dict.fromkeys(name for fields in sample for name in fields))
    if not names:
        return wanted or "text"
    if wanted:
        raise unknown_column("--text-column", wanted, names, where)
    strings = [name for name in names if any(is_text(fields.get(name)) for fields in sample)]
    # A column that starts empty may hold texts further on, so it must not lose to a column of labels.
    blank = [name for name in names if all(_is_blank(fields.get(name)) for fields in sample)]
    usual = [name for name in strings + blank if fold(name) in USUAL_NAMES]
    ids = [name for name in names if fold(name) in TOKEN_ID_NAMES]
    for candidates in (names, usual, ids, strings):
        if len(candidates) == 1 and fold(candidates[0]) not in UNLIKELY_NAMES:
            return candidates[0]
    raise UsageError(
        f"{where}: it is unclear which column holds the texts: {listing(map(shown, names))}. "
        "Name it with --text-column or, if these are no column names, add a header line."
    )


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())
