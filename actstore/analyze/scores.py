"""Rows scored along a direction: all of them, or only the highest."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from actstore.analyze.scan import Measure, scan
from actstore.errors import UsageError, flag
from actstore.hooks import canonical, describe_hooks, head_of, layer_of, stored_hook
from actstore.runtime import Executor
from actstore.stats import Collected, Floats, Integers
from actstore.store import Filter, RowStep, Selection, at_coordinate
from actstore.vectors import Vector

Directions = Mapping[str, Floats]  # by hook
Score = Callable[[str, Floats], Floats]  # of a hook's rows

_SCORES = Measure(Collected, lambda block: Collected(block.rows[:, 0]))


@dataclass(frozen=True)
class Highest:
    """The rows with the highest scores, by their `row_numbers`. A tie goes to the earlier."""

    most: int
    scores: Floats
    rows: Integers

    @classmethod
    def among(cls, most: int, scores: Floats, rows: Integers) -> Self:
        best = np.argsort(-scores, kind="stable")[:most]
        return cls(most, scores[best], rows[best])

    def merge(self, other: Self) -> Self:
        return self.among(self.most, np.append(self.scores, other.scores), np.append(self.rows, other.rows))


def along(selection: Selection, vector: Vector) -> tuple[Selection, list[str]]:
    """The selection at the hooks where the vector has a direction, and a note if it is zero at some."""
    if not isinstance(vector, Vector):
        raise UsageError(f"Expected a vector, not {vector!r:.80}. Pass store.vectors['NAME'].")
    vector._require_model(selection.model)
    theirs = set(map(canonical, vector.hooks))
    shared = [hook for hook in selection.hooks if canonical(hook) in theirs]
    layers = {canonical(hook) for hook in selection.hooks if head_of(hook) is None and not selection.readout}
    shared += [hook for hook in vector.hooks if head_of(hook) is not None and stored_hook(hook) in layers]
    # Of all that is stored, whatever both have will do. A layer that was asked for must be among it.
    asked = [] if selection.has_all_hooks else selection.hooks
    unmet = [hook for hook in asked if layer_of(hook) not in set(map(layer_of, shared))]
    if unmet or not shared:
        raise UsageError(
            f"The vector has no {describe_hooks(unmet or selection.hooks)}: it has {describe_hooks(vector.hooks)}. "
            "Choose among those, or make it again with more."
        )
    for hook in shared:
        if len(vector[hook]) != selection.width(hook):
            raise UsageError(
                f"At {hook} the vector is {len(vector[hook])} wide and {selection.name} {selection.width(hook)}. "
                "Use a vector of the same model."
            )
    zero = [hook for hook in shared if not vector[hook].any()]
    if zero == shared:
        raise UsageError(f"The vector is zero at {describe_hooks(zero)}. Choose another layer.")
    narrowed = selection.at(hook for hook in shared if hook not in zero)
    return narrowed, [f"Left out {describe_hooks(zero)}, where the vector is zero."] if zero else []


def at_neuron(selection: Selection, neuron: int, cosine: bool = False) -> Selection:
    """The selection scored by one coordinate of each row."""
    for hook in selection.hooks:
        if neuron >= selection.width(hook):
            raise UsageError(f"{hook} has no neuron {neuron}. Choose one from 0 to {selection.width(hook) - 1}.")
    if cosine:
        axes = {hook: np.eye(1, selection.width(hook), neuron)[0] for hook in selection.hooks}
        return selection.scored(dot_products(axes, cosine))
    narrow = at_coordinate(selection, neuron)
    return selection.scored(lambda hook, rows: rows[:, neuron]) if narrow is None else narrow


def like_row(selection: Selection, row: int) -> dict[str, Floats]:
    """The values of a row of the dataset, whether or not the selection has it. For pooled rows, it is a sequence."""
    if selection.view.per:
        raise UsageError(f"{flag('like')} takes the number of a row or of a sequence. Leave out {flag('per')}.")
    whole = selection.with_steps(step for step in selection.steps if not isinstance(step, RowStep))
    whole.union.require_rows()
    count = whole.record.rows if selection.per_token else whole.record.sequences
    if row >= count:
        unit = "row" if selection.per_token else "sequence"
        raise UsageError(f"{whole.record.name} has no {unit} {row}. Choose one from 0 to {count - 1}.")
    source = whole.only([row])
    if whole.per_token and not selection.per_token:
        alone = whole.select(where=whole.union.only_sequences([row]), pool=selection.view.pool)
        filtered = alone.then(*(step for step in selection.steps if isinstance(step, Filter)))
        source = filtered if len(filtered) else alone
        if not len(source):
            raise UsageError(f"Sequence {row} has no token to pool after position 0. Choose another.")
    return {block.hook: block.rows[0] for block in source.blocks(selection.hooks, source.pieces())}


def scores_of(rows: Floats, direction: Floats, cosine: bool = False) -> Floats:
    """Dot products, or cosines. The cosine of a row of zeros is 0."""
    scores = rows @ direction
    if not cosine:
        return scores
    lengths = np.sqrt(np.vecdot(rows, rows)) * np.linalg.norm(direction)
    return np.asarray(np.divide(scores, lengths, out=np.zeros_like(scores), where=lengths > 0))


def dot_products(directions: Directions, cosine: bool = False) -> Score:
    return lambda hook, rows: scores_of(rows, directions[hook], cosine)


def score_rows(selections: Sequence[Selection], directions: Directions, executor: Executor) -> list[dict[str, Floats]]:
    """For each selection and hook, every row's score. Memory holds a number for each row."""
    return all_scores([selection.scored(dot_products(directions)) for selection in selections], executor)


def all_scores(scored: Sequence[Selection], executor: Executor) -> list[dict[str, Floats]]:
    """The values of selections that have a width of 1."""
    return [
        {hook: scores.values for hook, (scores,) in by_hook.items()} for by_hook in scan(scored, [_SCORES], executor)
    ]


def highest_rows(scored: Selection, most: int, executor: Executor, sign: int = 1) -> dict[str, Highest]:
    """For each hook, the `most` highest of the rows that `scored.alone(hook)` has, in memory that does not grow."""
    measure = Measure(
        Highest, lambda block: Highest.among(most, sign * block.rows[:, 0], block.piece.row_numbers), alone=True
    )
    (scanned,) = scan([scored], [measure], executor)
    return {hook: highest for hook, (highest,) in scanned.items()}
