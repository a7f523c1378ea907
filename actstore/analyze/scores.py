"""Rows scored along a vector: all of them, or only the highest."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from actstore.analyze.scan import Block, Measure, scan
from actstore.analyze.subjects import width
from actstore.errors import UsageError
from actstore.hooks import canonical, describe_hooks, layer_of
from actstore.runtime.executor import Executor
from actstore.stats import Collected, Floats, Integers
from actstore.store.selection import Selection, reader_of
from actstore.store.vectors import Vector


@dataclass(frozen=True)
class Highest:
    """The rows with the highest scores, by their part and their place in its piece. A tie goes to the earlier."""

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


def score_rows(selections: Sequence[Selection], vector: Vector, executor: Executor) -> list[dict[str, Floats]]:
    """For each selection and hook, every row's dot product with the vector. Memory holds a number a row."""

    def measure(direction: Floats) -> Measure:
        return Measure(Collected, lambda block: Collected(block.rows @ direction))

    found = scan(selections, lambda hook: [measure(vector[hook])], executor)
    return [{hook: scores.values for hook, (scores,) in by_hook.items()} for by_hook in found]


def highest_rows(selection: Selection, vector: Vector, most: int, executor: Executor) -> dict[str, Highest]:
    """For each hook, the `most` rows furthest along the vector. Memory does not grow with the selection."""

    def measure(direction: Floats) -> Measure:
        def take(block: Block) -> Highest:
            scores = block.rows @ direction
            best = np.argsort(-scores, kind="stable")[:most]
            return Highest(most, scores[best], block.places(best))

        return Measure(Highest, take)

    (found,) = scan([selection], lambda hook: [measure(vector[hook])], executor)
    return {hook: highest for hook, (highest,) in found.items()}
