"""Rows scored along a direction: all of them, or only the highest."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from actstore.analyze.scan import Block, Measure, scan
from actstore.analyze.subjects import width
from actstore.errors import UsageError
from actstore.hooks import canonical, describe_hooks, layer_of
from actstore.runtime.executor import Executor
from actstore.stats import Collected, Floats, Integers
from actstore.store.rowset import View
from actstore.store.selection import Selection, reader_of, with_view
from actstore.vectors.vector import Vector

Directions = Mapping[str, Floats]  # by hook


@dataclass(frozen=True)
class Highest:
    """The rows with the highest scores, by their part and their index in its piece. A tie goes to the earlier."""

    most: int
    scores: Floats
    places: Integers  # (rows, 2)

    @classmethod
    def among(cls, most: int, scores: Floats, places: Integers) -> Self:
        best = np.argsort(-scores, kind="stable")[:most]
        return cls(most, scores[best], places[best])

    def merge(self, other: Self) -> Self:
        return self.among(self.most, np.append(self.scores, other.scores), np.concatenate([self.places, other.places]))


def along(selection: Selection, vector: Vector) -> tuple[Selection, list[str]]:
    """The selection at the hooks where the vector has a direction, and a note if it is zero at some."""
    if not isinstance(vector, Vector):
        raise UsageError(f"Expected a vector, not {vector!r:.80}. Pass store.vectors['NAME'].")
    vector._require_model(reader_of(selection).model)
    theirs = set(map(canonical, vector.hooks))
    shared = [hook for hook in selection.hooks if canonical(hook) in theirs]
    # Of all that is stored, whatever both have will do. A layer that was asked for must be among it.
    asked = [] if reader_of(selection).has_all_hooks else selection.hooks
    unmet = [hook for hook in asked if layer_of(hook) not in set(map(layer_of, shared))]
    if unmet or not shared:
        raise UsageError(
            f"The vector has no {describe_hooks(unmet or selection.hooks)}: it has {describe_hooks(vector.hooks)}. "
            "Choose among those, or make it again with more."
        )
    for hook in shared:
        if len(vector[hook]) != width(selection, hook):
            raise UsageError(
                f"At {hook} the vector is {len(vector[hook])} wide and {selection.name} {width(selection, hook)}. "
                "Use a vector of the same model."
            )
    zero = [hook for hook in shared if not vector[hook].any()]
    if zero == shared:
        raise UsageError(f"The vector is zero at {describe_hooks(zero)}. Choose another layer.")
    narrowed = dataclasses.replace(selection, hooks=tuple(hook for hook in shared if hook not in zero))
    return narrowed, [f"Left out {describe_hooks(zero)}, where the vector is zero."] if zero else []


def at_neuron(selection: Selection, neuron: int) -> dict[str, Floats]:
    """The directions whose scores are one coordinate of a row."""
    for hook in selection.hooks:
        if neuron >= width(selection, hook):
            raise UsageError(f"{hook} has no neuron {neuron}. Choose one from 0 to {width(selection, hook) - 1}.")
    return {hook: np.eye(1, width(selection, hook), neuron)[0] for hook in selection.hooks}


def like_row(selection: Selection, row: int) -> dict[str, Floats]:
    """The values of a row of the dataset, whether or not the selection has it. For pooled rows, it is a sequence."""
    reader = reader_of(selection)
    whole = reader_of(with_view(selection, View(center_rows=reader.view.center_rows)))
    whole.require_rows()
    count = len(whole) if reader.per_token else whole.record.sequences
    if row >= count:
        unit = "row" if reader.per_token else "sequence"
        raise UsageError(f"{whole.record.name} has no {unit} {row}. Choose one from 0 to {count - 1}.")
    if reader.view.pool and whole.per_token:
        alone = reader.only_sequences([row])
        sources = (
            reader_of(with_view(selection, dataclasses.replace(reader.view, filters=filters, sample=None)))
            for filters in ((*reader.view.filters, alone), (alone,))
        )
        if (source := next(filter(len, sources), None)) is None:
            raise UsageError(f"Sequence {row} has no token to pool after position 0. Choose another.")
        pieces = list(source.pieces())
    else:
        ends = np.cumsum(whole.counts())
        part = int(np.searchsorted(ends, row, side="right"))
        piece = whole.piece(part)
        source, pieces = whole, [piece.take(np.array([row - ends[part] + len(piece)]))]
    return {block.hook: block.rows[0] for block in source.blocks(selection.hooks, pieces)}


def scores_of(rows: Floats, direction: Floats, cosine: bool = False) -> Floats:
    """Dot products, or cosines. The cosine of a row of zeros is 0."""
    scores = rows @ direction
    if not cosine:
        return scores
    lengths = np.sqrt(np.vecdot(rows, rows)) * np.linalg.norm(direction)
    return np.asarray(np.divide(scores, lengths, out=np.zeros_like(scores), where=lengths > 0))


def score_rows(
    selections: Sequence[Selection], directions: Directions, executor: Executor, cosine: bool = False
) -> list[dict[str, Floats]]:
    """For each selection and hook, every row's score. Memory holds a number for each row."""

    def measure(direction: Floats) -> Measure:
        return Measure(Collected, lambda block: Collected(scores_of(block.rows, direction, cosine)))

    scanned = scan(selections, lambda hook: [measure(directions[hook])], executor)
    return [{hook: scores.values for hook, (scores,) in by_hook.items()} for by_hook in scanned]


def highest_rows(
    selection: Selection, directions: Directions, most: int, executor: Executor, cosine: bool = False
) -> dict[str, Highest]:
    """For each hook, the `most` rows with the highest scores. Memory does not grow with the selection."""

    def measure(direction: Floats) -> Measure:
        def take(block: Block) -> Highest:
            scores = scores_of(block.rows, direction, cosine)
            best = np.argsort(-scores, kind="stable")[:most]
            return Highest(most, scores[best], block.places(best))

        return Measure(Highest, take)

    (scanned,) = scan([selection], lambda hook: [measure(directions[hook])], executor)
    return {hook: highest for hook, (highest,) in scanned.items()}
