"""Token filters: the part of a selection's filters that picks tokens within a text, and not whole texts."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from actstore.store import SPANS, Filter, Selection

MIXED = "mixed"  # stands for the filter of several selections that picked different tokens

_OF_ANY_TOKEN = ("position", "token", "token_id", "from_end", "loss", *SPANS)
_OF_CHAT_TOKENS = ("role", "turn", "message_part", "generated")


def columns_in(predicate: str) -> set[str]:
    """The columns that a filter reads, in lower case."""
    from actstore.store import names_in  # DuckDB is slow to import

    return {name.lower() for name in names_in(predicate)}


def all_of(predicates: Iterable[str | None]) -> str:
    """One filter that is empty if there are none."""
    given = list(dict.fromkeys(filter(None, predicates)))
    return given[0] if len(given) == 1 else " AND ".join(f"({predicate}\n)" for predicate in given)


def token_filter(selections: Sequence[Selection]) -> str:
    """The one that they all have, whether it was given to `select` or to `extract`. It is empty for all tokens."""
    own = {_token_filter(one, dataset.record.settings) for one in selections for dataset in one.union.datasets}
    return own.pop() if len(own) == 1 else MIXED


def token_filter_of_terms(terms: Sequence[Mapping[str, Any]]) -> str:
    """What all of a vector's terms ask of their tokens. Their datasets may be gone, so it goes by columns' names."""
    each = [set(_token_conditions(term)) for term in terms]
    return " AND ".join(sorted(set.intersection(*each))) if each else ""


def _token_conditions(term: Mapping[str, Any]) -> list[str]:
    settings = term["settings"]
    of_tokens = {*_OF_ANY_TOKEN, *(_OF_CHAT_TOKENS if settings.get("chat") else ())}
    of_tokens.update(["generated"] if settings.get("generate") else [])
    of_tokens.add(str(settings.get("token_labels")).lower())
    later = (options.get("where") for options in term["view"]["later"])
    filters = [*term["view"]["filters"], *later, settings.get("where")]
    return _conditions(filters, lambda names: not names.isdisjoint(of_tokens))


def text_filters(selection: Selection) -> list[str]:
    """The conditions of its filters that pick whole texts."""
    return _conditions(_filters(selection), _of_sequences(selection).issuperset)


def picks_texts(selection: Selection, predicate: str) -> bool:
    """Whether a filter reads no column of tokens."""
    return columns_in(predicate) <= _of_sequences(selection)


def has_tokens_of(selection: Selection, wanted: str) -> bool:
    """Whether each of its texts has just the tokens that a token filter picks, however its own filter is worded."""
    own = token_filter([selection])
    if MIXED in (own, wanted):
        return False
    if own == wanted:
        return True
    known = {name.lower() for name in (*selection.columns, "dataset")}
    if not selection.record.per_token or (wanted and not columns_in(wanted) <= known):
        return False
    texts = selection.whole(*text_filters(selection)).select(keep_first=selection.view.keep_first)
    texts = texts.as_analysed().with_massive()
    return len({len(texts.select(where=where or None)) for where in (own, wanted, all_of([own, wanted]))}) == 1


def _token_filter(selection: Selection, settings: Mapping[str, Any]) -> str:
    """Equal filters are spelled alike."""
    of_sequences = _of_sequences(selection)
    filters = [*_filters(selection), settings.get("where")]
    return " AND ".join(sorted(set(_conditions(filters, lambda names: not names <= of_sequences))))


def _filters(selection: Selection) -> list[str]:
    return [step.where for step in selection.steps if isinstance(step, Filter)]


def _of_sequences(selection: Selection) -> set[str]:
    return {name.lower() for name in ("dataset", "sequence", "document", "text", *selection.union.own_columns)}


def _conditions(filters: Iterable[str | None], is_wanted: Callable[[set[str]], bool]) -> list[str]:
    """The conditions that the filters join by AND, or those of them whose columns are wanted."""
    given = [predicate for predicate in filters if predicate]
    if not given:
        return []
    from actstore.store import as_sql, syntax_tree

    conditions = (as_sql([node]) for predicate in given for node in _joined_by_and(syntax_tree(predicate)))
    return [condition for condition in conditions if is_wanted(columns_in(condition))]


def _joined_by_and(node: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if node["type"] != "CONJUNCTION_AND":
        yield node
        return
    for child in node["children"]:
        yield from _joined_by_and(child)
