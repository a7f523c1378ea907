"""`query`: a selection's rows as a table, in their order or ranked along a vector."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from actstore.analyze import scores
from actstore.analyze.subjects import only
from actstore.errors import UsageError
from actstore.options import Address, Count, Workers, checked
from actstore.results import Result, with_columns
from actstore.runtime.executor import Executor
from actstore.stats import Integers
from actstore.store.pieces import Piece
from actstore.store.selection import Selection, as_list, reader_of
from actstore.store.vectors import Vector


@checked
def query(
    dataset: Selection,
    *,
    along: Vector | None = None,
    top: Count | None = None,
    lowest: bool = False,
    workers: Workers = None,
    address: Address = None,
) -> Result:
    """List the selected rows, or those that lie furthest along a vector.

    Saved as .npy, it gives the float32 values of the listed rows at one hook.

    Args:
        dataset: The rows to list.
        along: Score each row by its dot product with this vector. Scores leave position 0 out.
        top: Only this many rows for each hook: those of the highest scores, each in its context, or without a
            vector the first.
        lowest: Rank the lowest scores first.
    """
    if lowest and (along is None or top is None):
        raise UsageError("--lowest ranks rows along a vector. Add --along VECTOR and --top K.")
    if along is None:
        return _listed(as_list(dataset)[0], top)
    selection, notes = scores.along(only(dataset), along)
    if top is None:
        rows = reader_of(selection).frame(_columns(selection))
        (found,) = scores.score_rows([selection], along, Executor(workers, address))
        table = pd.concat([with_columns(rows, hook=hook, score=values) for hook, values in found.items()])
        return Result(table.reset_index(drop=True), notes=notes, hidden=_hidden(selection), save_values=selection.save)

    sign = -1 if lowest else 1
    best = scores.highest_rows(selection, sign * along, top, Executor(workers, address))
    tables = [
        with_columns(_table_at(selection, highest.places), hook=hook, score=sign * highest.scores)
        for hook, highest in best.items()
    ]
    return Result(
        pd.concat(tables, ignore_index=True),
        notes=notes,
        hidden=_hidden(selection),
        save_values=lambda path: _save_at(selection, best[selection.hooks[0]].places, path),
    )


def _columns(selection: Selection) -> list[str]:
    """A token's row leaves its sequence's text out: JSON would repeat it for every token."""
    return [name for name in selection.columns if name != "text" or not reader_of(selection).per_token]


def _hidden(selection: Selection) -> list[str]:
    hidden = ["token_id", "document"]
    if not reader_of(selection).has_tokens:
        hidden += ["position", "token"]
    if len(selection.hooks) == 1:
        hidden.append("hook")
    return hidden


def _listed(selection: Selection, top: int | None) -> Result:
    reader_of(selection).require_complete()
    if top is None:
        table = reader_of(selection).frame(_columns(selection))
        if table.empty:
            raise reader_of(selection).empty_error()
        return Result(table, hidden=_hidden(selection), save_values=selection.save)
    first: list[tuple[int, int]] = []
    for part in reader_of(selection).parts():
        first += [(part, index) for index in range(min(len(reader_of(selection).piece(part)), top - len(first)))]
        if len(first) == top:
            break
    if not first:
        raise reader_of(selection).empty_error()
    places = np.array(first)
    table = _table_at(selection, places)
    return Result(table, hidden=_hidden(selection), save_values=lambda path: _save_at(selection, places, path))


def _pieces_at(selection: Selection, places: Integers, columns: Sequence[str] = ()) -> Iterator[Piece]:
    """The rows at these (part, index) places, in the order of the dataset."""
    for part in np.unique(places[:, 0]).tolist():
        piece = reader_of(selection).piece(part, columns)
        yield piece.keep(np.isin(np.arange(len(piece)), places[places[:, 0] == part, 1]))


def _ranks(places: Integers) -> Integers:
    """Where each place comes in the order of the dataset."""
    return np.argsort(np.lexsort(places.T[::-1]))


def _table_at(selection: Selection, places: Integers) -> pd.DataFrame:
    columns, tables = _columns(selection), []
    for piece in _pieces_at(selection, places, columns):
        table = piece.table(columns).to_pandas(integer_object_nulls=True)
        tables.append(with_columns(table, context=piece.in_context()) if reader_of(selection).per_token else table)
    return pd.concat(tables).iloc[_ranks(places)].reset_index(drop=True)


def _save_at(selection: Selection, places: Integers, path: Path) -> None:
    reader = reader_of(selection)
    reader.only_array()
    values = [reader.values(piece, selection.hooks[0], np.float32) for piece in _pieces_at(selection, places)]
    with path.open("wb") as file:
        np.save(file, np.concatenate(values)[_ranks(places)])
