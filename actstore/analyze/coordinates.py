"""`features`: how often each coordinate of the rows is active, and where it is largest."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import Field

from actstore.analyze.autoencoder_fit import autoencoder_fit
from actstore.analyze.scan import Block, Measure, scan
from actstore.analyze.subjects import PLACE, at_hooks_of, frame, place, single_selection, taken_like
from actstore.errors import UsageError, flag
from actstore.options import Address, Workers, checked
from actstore.results import Result
from actstore.runtime import Executor
from actstore.stats import Floats, Integers
from actstore.store import Piece, Selection

_CACHED_VALUES = 1 << 17  # of the rows that are compared at once
_MOST_EXAMPLES = 20_000_000
_OPENING_CHARACTERS = 100
_SHOWN = 15  # features of each hook


@dataclass(frozen=True)
class Coordinates:
    """For each coordinate: how often it is above 0, its sum, and its largest values with their rows."""

    count: int
    active: Integers
    totals: Floats
    largest: NDArray[np.float32]  # (most, width), descending; a tie goes to the earlier row
    rows: Integers

    @classmethod
    def empty(cls, width: int, most: int) -> Self:
        largest = np.full((most, width), -np.inf, np.float32)
        return cls(0, np.zeros(width, np.int64), np.zeros(width), largest, np.full((most, width), -1))

    def with_block(self, block: Block) -> Self:
        """It changes this one's arrays. Once they hold large values, few others need a second look."""
        values = block.rows.astype(np.float32, copy=False)
        numbers = block.piece.row_numbers
        step = int(np.clip(_CACHED_VALUES // values.shape[1], 1, 255))
        waiting: list[Integers] = []
        first_waiting = 0
        for start in range(0, len(values), step):
            some = values[start : start + step]
            self.active[...] += (some > 0).sum(axis=0, dtype=np.uint8)
            self.totals[...] += some.sum(axis=0)
            waiting.append(np.flatnonzero(some > self.largest[-1]) + start * values.shape[1])
            stop = start + len(some)
            # About `most` values of each coordinate pass whenever the rows so far have doubled.
            if stop == len(values) or stop - first_waiting >= self.count + first_waiting:
                rows, columns = np.divmod(np.concatenate(waiting), values.shape[1])
                self._insert(columns, values[rows, columns], numbers[rows])
                waiting = []
                first_waiting = stop
        return type(self)(self.count + len(values), self.active, self.totals, self.largest, self.rows)

    def _insert(self, columns: Integers, values: NDArray[np.float32], rows: Integers) -> None:
        most = len(self.largest)
        changed = np.unique(columns)
        columns = np.append(np.tile(changed, most), columns)
        values = np.append(self.largest[:, changed], values)
        rows = np.append(self.rows[:, changed], rows)
        order = np.lexsort((-values, columns))
        best = order[np.searchsorted(columns[order], changed) + np.arange(most)[:, None]]
        self.largest[:, changed] = values[best]
        self.rows[:, changed] = rows[best]

    def merge(self, other: Self) -> Self:
        largest, rows = np.vstack([self.largest, other.largest]), np.vstack([self.rows, other.rows])
        best = np.argsort(-largest, axis=0, kind="stable")[: len(self.largest)]
        largest = np.take_along_axis(largest, best, axis=0)
        rows = np.take_along_axis(rows, best, axis=0)
        return type(self)(
            self.count + other.count, self.active + other.active, self.totals + other.totals, largest, rows
        )


def _measure(most: int) -> Measure:
    def take(block: Block) -> Coordinates:
        return Coordinates.empty(block.rows.shape[1], most).with_block(block)

    facts = ("coordinates", most)
    return Measure(Coordinates, take, facts, alone=True, dtype=np.float32, add=Coordinates.with_block)


@checked
def features(
    dataset: Selection,
    *,
    against: Selection | None = None,
    top: Annotated[int, Field(ge=0, le=1000)] = 3,
    workers: Workers = None,
    address: Address = None,
) -> Result:
    """List every coordinate of the rows, with how often it is active and the rows where it is largest.

    With --through an SAE, the coordinates are its features; without, they are a hook's neurons. `frequency` is the
    share of rows in which one is above 0. `examples` holds its largest values that are not 0, each with its context.
    For an SAE, `explained_variance` and `l0`, the mean number of active features, say how well it fits these rows.

    It reads the activations once, and memory does not grow with the rows.

    Args:
        dataset: The dataset whose rows to read.
        against: Another dataset, whose frequencies are given as `against_frequency`. The features that set the two
            apart are printed first.
        top: The number of examples for each coordinate.

    Examples:
        actstore analyze features acts "stories[genre = 'fantasy']" --against web --layers 6 --plot features.png
    """
    selection = single_selection(dataset)
    others = at_hooks_of(selection, [] if against is None else [taken_like(selection, single_selection(against))])
    if top * sum(map(selection.width, selection.hooks)) > _MOST_EXAMPLES:
        raise UsageError(f"That is over {_MOST_EXAMPLES:,} examples. Lower {flag('top')}, or pick fewer hooks.")
    executor = Executor(workers, address)
    with executor.session():
        own, *theirs = scan([selection, *others], [_measure(max(top, 1))], executor)
        fits = autoencoder_fit(selection, executor)
    tables = []
    for hook, (found,) in own.items():
        columns: dict[str, Any] = {"feature": np.arange(len(found.active))}
        if labels := selection.labels(hook):
            columns["label"] = labels
        columns["frequency"] = found.active / found.count
        for by_hook in theirs:
            columns["against_frequency"] = by_hook[hook][0].active / by_hook[hook][0].count
        columns |= {"mean": found.totals / found.count, "largest": found.largest[0].astype(np.float64)}
        if top:
            columns["examples"] = _examples(selection.alone(hook), found)
        tables.append(pd.DataFrame({**place(selection, hook, found.count), **columns, **fits.get(hook, {})}))
    table = frame(tables)
    order = "that most set the datasets apart" if others else "with the largest values"
    notes = [f"Only the features {order} are printed. For all of them, use {flag('output')} or {flag('json')}."]
    return Result(table, notes=notes, hidden=PLACE, digest=_digest(table), kind="features")


def _examples(selection: Selection, found: Coordinates) -> list[list[dict[str, Any]]]:
    is_example = (found.rows >= 0) & (found.largest != 0)
    described = _described(selection.only(np.unique(found.rows[is_example])))
    examples: list[list[dict[str, Any]]] = [[] for _ in found.active]
    features = np.nonzero(is_example)[1].tolist()
    for feature, row, value in zip(
        features, found.rows[is_example].tolist(), found.largest[is_example].tolist(), strict=True
    ):
        examples[feature].append({"value": value, **described[row]})
    return examples


def _described(rows: Selection) -> Mapping[int, dict[str, Any]]:
    """Each row's place and context, by its number. A pooled row's context is the start of its text."""
    names = [*(["dataset"] if rows.union.has_several else []), "sequence", "position"]
    described: dict[int, dict[str, Any]] = {}
    for piece in rows.pieces([*names, "token", "text"]):
        table = piece.columns.table(names)
        contexts = piece.columns.in_context() if rows.per_token else _openings(piece)
        lines = table.append_column("context", [contexts]).to_pylist()
        described |= dict(zip(piece.row_numbers.tolist(), lines, strict=True))
    return described


def _openings(piece: Piece) -> list[str | None]:
    return list(pc.utf8_slice_codeunits(piece.columns.column("text"), 0, _OPENING_CHARACTERS).to_pylist())


def _digest(table: pd.DataFrame) -> pd.DataFrame:
    rank = table["frequency"] - table["against_frequency"] if "against_frequency" in table else table["largest"]
    first = table.loc[rank.groupby(table["hook"], sort=False).nlargest(_SHOWN).index.get_level_values(-1)]
    if "examples" in first:
        first = first.assign(example=[some[0]["context"] if some else None for some in first["examples"]])
    shown = ["hook", "feature", "label", "frequency", "against_frequency", "mean", "largest", "example"]
    return first[[name for name in shown if name in first]]
