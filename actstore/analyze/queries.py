"""`query`: a selection's rows as a table, in their order or ranked by a score."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field

from actstore.analyze import scores
from actstore.analyze.listings import Listing
from actstore.analyze.subjects import only
from actstore.errors import UsageError
from actstore.options import Address, Count, Workers, checked
from actstore.results import Result, with_columns
from actstore.runtime.executor import Executor
from actstore.stats import Integers
from actstore.store.read.pieces import Piece
from actstore.store.read.stream import Reader
from actstore.store.rowset import View
from actstore.store.selection import Selection, as_list, reader_of, with_view
from actstore.vectors.vector import Vector

_Index = Annotated[int, Field(ge=0)]


@checked
def query(
    dataset: Selection,
    *,
    along: Vector | None = None,
    neuron: _Index | None = None,
    like: _Index | None = None,
    cosine: bool = False,
    top: Count | None = None,
    lowest: bool = False,
    workers: Workers = None,
    address: Address = None,
) -> Result:
    """List the selected rows, or rank them by a vector, by one neuron, or by their likeness to a row.

    Scored rows leave position 0 out. If you save the result as .npy, the file holds the float32 values of the listed
    rows at one hook. Only the printed rows of a long list are read, until you ask for its whole table.

    Args:
        dataset: The dataset whose rows to list.
        along: Score each row by its dot product with this vector.
        neuron: Score each row by this one of its coordinates, counted from 0.
        like: Score each row by its dot product with this row. Rows count from 0 over the whole dataset, without any
            filter and with position 0. With pooled rows, give the number of a sequence.
        cosine: Score by cosine similarity instead of the dot product.
        top: Return only the N rows with the highest scores at each hook, each token with its context. Without a
            score, return the first N rows.
        lowest: Return the rows with the lowest scores instead.

    Examples:
        actstore query acts "stories[genre = 'fantasy']" --sample 5
        actstore query acts stories --layers 7 --along fantasy --top 5
        actstore query acts stories --layers 7 --like 12 --cosine --top 5
    """
    ways = sum(way is not None for way in (along, neuron, like))
    if ways > 1:
        raise UsageError("Rows can be scored in only one way at a time. Give one of --along, --neuron and --like.")
    if lowest and (not ways or top is None):
        raise UsageError("--lowest ranks rows by a score. Add --top K, and one of --along, --neuron and --like.")
    if cosine and not ways:
        raise UsageError("--cosine changes how rows are scored. Add --along, --neuron or --like.")
    if not ways:
        selection = as_list(dataset)[0]
        reader_of(selection).require_complete()
        return _all(selection) if top is None else _first(selection, top)

    selection, notes, executor = only(dataset), list[str](), Executor(workers, address)
    directions: scores.Directions
    if along is not None:
        (selection, notes), directions = scores.along(selection, along), along
    else:
        directions = scores.like_row(selection, like) if like is not None else scores.at_neuron(selection, neuron or 0)
    if top is None:
        return _all_scored(selection, directions, cosine, executor, notes)

    sign, reader, tables = -1 if lowest else 1, reader_of(selection), []
    best = scores.highest_rows(selection, {h: sign * directions[h] for h in selection.hooks}, top, executor, cosine)
    for hook, highest in best.items():
        table = _table_at(selection, highest.places, numbered=along is None or cosine)
        tables.append(with_columns(table, hook=hook, score=sign * highest.scores))
    return Listing.of(
        selection,
        pd.concat(tables, ignore_index=True),
        notes=notes,
        save_values=lambda path: _save_at(reader, best[selection.hooks[0]].places, path),
    )


def _columns(selection: Selection) -> list[str]:
    """A token's row leaves its sequence's text out: JSON would repeat it for every token."""
    return [name for name in selection.columns if name != "text" or not reader_of(selection).per_token]


def _count(reader: Reader) -> int:
    reader.require_rows()
    if not len(reader):
        raise reader.empty_error()
    return len(reader)


def _all(selection: Selection) -> Result:
    reader, columns = reader_of(selection), _columns(selection)

    def slices() -> Iterator[pd.DataFrame]:
        return (reader.frame(columns, [piece]) for piece in reader.pieces(columns))

    return Listing(selection, _count(reader), lambda: reader.frame(columns), slices, save_values=selection.save)


def _all_scored(
    selection: Selection, directions: scores.Directions, cosine: bool, executor: Executor, notes: list[str]
) -> Result:
    reader, columns = reader_of(selection), _columns(selection)

    def whole() -> pd.DataFrame:
        rows, (by_hook,) = reader.frame(columns), scores.score_rows([selection], directions, executor, cosine)
        return pd.concat([with_columns(rows, hook=h, score=values) for h, values in by_hook.items()], ignore_index=True)

    def slices() -> Iterator[pd.DataFrame]:
        for hook in selection.hooks:
            for piece in reader.pieces(columns):
                values = np.concatenate(
                    [scores.scores_of(b.rows, directions[hook], cosine) for b in reader.blocks([hook], [piece])]
                )
                yield with_columns(reader.frame(columns, [piece]), hook=hook, score=values)

    count = _count(reader) * len(selection.hooks)
    return Listing(selection, count, whole, slices, notes=notes, save_values=selection.save)


def _first(selection: Selection, top: int) -> Result:
    reader, places, left = reader_of(selection), [], top
    for piece in reader.pieces():
        within = np.arange(min(len(piece), left))
        places.append(np.stack([np.full_like(within, piece.part), within], axis=1))
        if not (left := left - len(within)):
            break
    if not places:
        raise reader.empty_error()
    first = np.concatenate(places)
    return Listing.of(selection, _table_at(selection, first), save_values=lambda path: _save_at(reader, first, path))


def _pieces_at(reader: Reader, places: Integers, columns: Sequence[str] = ()) -> Iterator[Piece]:
    """The rows at these (part, index) places, in the order of the dataset."""
    ordered = places[np.lexsort(places.T[::-1])]
    parts, starts = np.unique(ordered[:, 0], return_index=True)
    for piece, indices in zip(reader.pieces(columns, parts.tolist()), np.split(ordered[:, 1], starts[1:]), strict=True):
        yield piece.take(indices)


def _ranks(places: Integers) -> Integers:
    """Where each place comes in the order of the dataset."""
    return np.argsort(np.lexsort(places.T[::-1]))


def _table_at(selection: Selection, places: Integers, numbered: bool = False) -> pd.DataFrame:
    """If `numbered`, a token's row has its number in the dataset, as `like` takes it."""
    reader, columns, contexts, numbers = reader_of(selection), _columns(selection), list[Any](), list[int]()
    numbered = numbered and reader.per_token and "row" not in columns
    counts = reader_of(with_view(selection, View())).counts() if numbered else np.zeros(0, np.int64)
    starts = np.cumsum(counts) - counts

    def pieces() -> Iterator[Piece]:
        for piece in _pieces_at(reader, places, selection.columns):
            contexts.extend(piece.in_context() if reader.per_token else ())
            if numbered:
                numbers.extend(starts[piece.part] + piece.stored - piece.sequences["first_row"][0].as_py())
            yield piece

    table = reader.frame(columns, pieces())
    if numbered:
        table.insert(0, "row", numbers)
    table = with_columns(table, context=contexts) if reader.per_token else table
    return table.iloc[_ranks(places)].reset_index(drop=True)


def _save_at(reader: Reader, places: Integers, path: Path) -> None:
    values = reader.values(_pieces_at(reader, places), np.float32)
    with path.open("wb") as file:
        np.save(file, values[_ranks(places)])
