"""`query`: a selection's rows as a table, in their order or ranked by a score."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field

from actstore.analyze import scores
from actstore.analyze.distances import distance_from
from actstore.analyze.listed_values import all_rows, chosen_rows, ranks, scored_rows
from actstore.analyze.listings import Listing
from actstore.analyze.strongest import strongest_of, with_strongest
from actstore.analyze.subjects import only_one
from actstore.errors import UsageError, flag
from actstore.hooks import head_of
from actstore.options import Address, Count, Workers, checked
from actstore.results import Result, with_columns
from actstore.runtime import Executor
from actstore.stats import Integers
from actstore.store import Piece, Selection, listed_columns
from actstore.vectors import Vector

_Index = Annotated[int, Field(ge=0)]


@checked
def query(
    dataset: Selection,
    *,
    along: Vector | None = None,
    neuron: _Index | None = None,
    like: _Index | None = None,
    unlike: Selection | None = None,
    cosine: bool = False,
    strongest: Annotated[int, Field(ge=1, le=10_000)] | None = None,
    top: Count | None = None,
    lowest: bool = False,
    values: bool = False,
    workers: Workers = None,
    address: Address = None,
) -> Result:
    """List the selected rows, or rank them by a vector, by one neuron, by likeness to a row, or by distance.

    Scored rows leave out position 0 and massive rows. Only the printed rows of a long list are read, until you ask for
    its whole table. If you save the result as .safetensors, the file holds the float32 values of the listed rows, under
    each hook's name. As .npy, it holds those of one hook.

    Args:
        dataset: The dataset whose rows to list.
        along: Score each row by its dot product with this vector.
        neuron: Score each row by this one of its coordinates, counted from 0.
        like: Score each row by its dot product with this row. Rows count from 0 over the whole dataset, without any
            filter and with position 0. With pooled rows, give the number of a sequence.
        unlike: Score each row by its Mahalanobis distance from this dataset's rows, which are pooled in the same way.
        strongest: List the N largest coordinates of each row, a line for each. With --through logits, `label` is the
            token.
        cosine: Score by cosine similarity instead of the dot product.
        top: Return only the N rows with the highest scores at each hook, each token with its context. Without a
            score, return the first N rows.
        lowest: Return the rows with the lowest scores instead.
        values: In a saved .parquet file, give each row its values too, in a column for each hook.

    Examples:
        actstore query acts "stories[genre = 'fantasy']" --sample 5
        actstore query acts stories --layers 7 --along fantasy --top 5
        actstore query acts stories --layers 7 --like 12 --cosine --top 5
        actstore query acts stories --layers 7 --pool mean --unlike web --top 5
        actstore query acts "stories[sequence = 0]" --layers 7 --through logits --strongest 3
        actstore query acts stories --layers 6-7 --pool mean -o stories.parquet --values
    """
    ways = sum(way is not None for way in (along, neuron, like, unlike))
    each_way = f"{flag('along')}, {flag('neuron')}, {flag('like')} and {flag('unlike')}"
    if ways > 1:
        raise UsageError(f"Rows can be scored in only one way at a time. Give one of {each_way}.")
    if lowest and (not ways or top is None):
        raise UsageError(
            f"{flag('lowest', True)} ranks rows by a score. Add {flag('top', 'N')}, and one of {each_way}."
        )
    if cosine and (not ways or unlike is not None):
        raise UsageError(
            f"{flag('cosine', True)} changes how rows are scored. Add {flag('along')}, {flag('neuron')} or "
            f"{flag('like')}."
        )
    if values and strongest:
        raise UsageError(
            f"{flag('values', True)} saves whole rows, and {flag('strongest')} lists single coordinates. Give only one."
        )
    selection = only_one(dataset)
    selection.require_complete()
    if not ways:
        if strongest:
            return _by_piece(selection if top is None else selection.only(_first_rows(selection, top)), None, strongest)
        return _all(selection, values) if top is None else _first(selection, top, values)

    executor = Executor(workers, address)
    with executor.session():
        selection, scored, notes = _scoring(selection.as_analysed(), along, neuron, like, unlike, cosine, executor)
        if top is None:
            return _by_piece(selection, scored, strongest, executor, notes, values)
        sign = -1 if lowest else 1
        best = scores.highest_rows(scored, top, executor, sign)
    tables = []
    for hook, highest in best.items():
        rows = selection.alone(hook)
        table = _table_at(rows, highest.rows, numbered=True)
        table = with_columns(table, **_named(hook), score=sign * highest.scores)
        if strongest:
            lines = pd.concat(strongest_of(rows, hook, rows.only(highest.rows).pieces(), strongest))
            each = len(lines) // len(table)
            table = with_strongest(table, lines.iloc[(each * ranks(highest.rows)[:, None] + np.arange(each)).ravel()])
        tables.append(table)
    table = pd.concat(tables, ignore_index=True)
    export = chosen_rows(selection, table, [(selection.alone(hook), highest.rows) for hook, highest in best.items()])
    return Listing.of(export, table, notes=notes, with_values=values)


def _scoring(
    selection: Selection,
    along: Vector | None,
    neuron: int | None,
    like: int | None,
    unlike: Selection | None,
    cosine: bool,
    executor: Executor,
) -> tuple[Selection, Selection, list[str]]:
    """The rows that are scored, the same with their scores as their values, and notes."""
    if along is not None:
        selection, notes = scores.along(selection, along)
        selection = selection.alone(*selection.hooks)
        return selection, selection.scored(scores.dot_products(along, cosine)), notes
    if like is not None:
        return selection, selection.scored(scores.dot_products(scores.like_row(selection, like), cosine)), []
    if unlike is not None:
        return selection, selection.scored(distance_from(unlike, selection, executor)), []
    return selection, scores.at_neuron(selection, neuron or 0, cosine), []


def _named(hook: str) -> dict[str, Any]:
    return {"hook": hook} if head_of(hook) is None else {"hook": hook, "head": head_of(hook)}


def _all(selection: Selection, values: bool) -> Result:
    columns = listed_columns(selection)

    def slices() -> Iterator[pd.DataFrame]:
        return (selection.frame(columns, [piece]) for piece in selection.pieces(columns))

    return Listing(all_rows(selection), len(selection), lambda: selection.frame(columns), slices, with_values=values)


def _by_piece(
    selection: Selection,
    scored: Selection | None,
    strongest: int | None,
    executor: Executor | None = None,
    notes: Sequence[str] = (),
    values: bool = False,
) -> Result:
    """Every row at each hook, with its score or its strongest coordinates, or with both."""
    columns = listed_columns(selection)

    def added(hook: str, piece: Piece) -> dict[str, Any]:
        if scored is None:
            return _named(hook)
        return _named(hook) | {"score": scored.values(hook, [piece], np.float64)[:, 0]}

    def slices() -> Iterator[pd.DataFrame]:
        for hook in selection.hooks:
            for piece in selection.pieces(columns):
                table = with_columns(selection.frame(columns, [piece]), **added(hook, piece))
                if strongest:
                    table = with_strongest(table, pd.concat(strongest_of(selection, hook, [piece], strongest)))
                yield table

    def whole() -> pd.DataFrame:
        if strongest or scored is None or executor is None:
            return pd.concat(slices(), ignore_index=True)
        rows = selection.frame(columns)
        (by_hook,) = scores.all_scores([scored], executor)
        tables = [with_columns(rows, **_named(hook), score=some) for hook, some in by_hook.items()]
        return pd.concat(tables, ignore_index=True)

    lines = sum(min(strongest or 1, selection.width(hook)) for hook in selection.hooks)
    export = scored_rows(selection, added)
    return Listing(export, len(selection) * lines, whole, slices, notes=notes, with_values=values)


def _first_rows(selection: Selection, top: int) -> Integers:
    numbers = itertools.chain.from_iterable(piece.row_numbers for piece in selection.pieces())
    first = np.fromiter(itertools.islice(numbers, top), np.int64)
    if not len(first):
        raise selection.empty_error()
    return first


def _first(selection: Selection, top: int, values: bool) -> Result:
    first = _first_rows(selection, top)
    table = _table_at(selection, first)
    return Listing.of(chosen_rows(selection, table, [(selection, first)]), table, with_values=values)


def _table_at(selection: Selection, rows: Integers, numbered: bool = False) -> pd.DataFrame:
    """If `numbered`, a token's row has its number in the dataset, as `like` takes it."""
    columns = listed_columns(selection)
    contexts: list[str | None] = []

    def pieces() -> Iterator[Piece]:
        for piece in selection.only(rows).pieces(selection.columns):
            contexts.extend(piece.columns.in_context() if selection.per_token else ())
            yield piece

    table = selection.frame(columns, pieces())
    if selection.per_token:
        table = with_columns(table, context=contexts)
        if numbered and "row" not in columns:
            table.insert(0, "row", np.sort(rows))
    return table.iloc[ranks(rows)].reset_index(drop=True)
