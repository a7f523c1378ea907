"""Sequences packed end to end without padding, with the tokens of a common prefix held once.

In a causal model a token's activations depend only on the tokens up to it. So the BOS, a template's opening words
and repeated texts need computing once a batch. A *node* is one such distinct prefix, and a sequence's *path* is the
nodes of its tokens. A node is *owned* by the first sequence that has it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from actstore.stats import Integers

_MOST_SHARING = 8  # tokens per node: every sequence still gets all its rows, and their memory must stay bounded


def lengths_of(sequences: Sequence[Integers]) -> Integers:
    return np.fromiter(map(len, sequences), np.int64, len(sequences))


def positions_in(lengths: Integers) -> Integers:
    """Each token's position, for sequences of these lengths laid end to end."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def _shared_prefixes(tokens: Integers, lengths: Integers, positions: Integers) -> Integers:
    """How many tokens each sequence starts with in common with the one before it."""
    before = np.repeat(np.append(0, lengths[:-1]), lengths)
    same = (positions < before) & (tokens == tokens[np.arange(len(tokens)) - before])
    return np.minimum.reduceat(np.where(same, np.repeat(lengths, lengths), positions), np.cumsum(lengths) - lengths)


def prefix_batches(sequences: Sequence[Integers], budget: int) -> list[list[int]]:
    """Batches of about `budget` nodes, in an order that puts common prefixes side by side."""
    order = sorted(range(len(sequences)), key=[sequence.tobytes() for sequence in sequences].__getitem__)
    lengths = lengths_of(sequences)[order]
    shared = _shared_prefixes(np.concatenate([sequences[index] for index in order]), lengths, positions_in(lengths))
    costs = np.maximum(lengths - shared, lengths / _MOST_SHARING)
    count = max(round(costs.sum() / budget), 1)  # of one size, since a small last batch would be a slow one
    numbers = (np.cumsum(costs) - costs / 2) * count // costs.sum()
    return [batch.tolist() for batch in np.split(np.array(order), np.flatnonzero(np.diff(numbers)) + 1)]


def length_batches(sequences: Sequence[Integers], budget: int, pads: bool) -> list[list[int]]:
    """Batches of at most `budget` tokens with their padding, or unless it `pads`, of one length each."""
    lengths = lengths_of(sequences).tolist()
    batches: list[list[int]] = []
    longest = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        fits = lengths[index] == longest or (pads and lengths[index] >= 0.8 * longest)
        if not batches or not fits or (len(batches[-1]) + 1) * longest > budget:
            batches.append([])
            longest = lengths[index]
        batches[-1].append(index)
    return batches


def padded(sequences: Sequence[Integers], last_only: bool) -> tuple[Integers, Integers, Integers]:
    """A batch padded on the right: its tokens, its mask, and the flat indices of the rows that are asked for."""
    lengths = lengths_of(sequences)
    mask = np.arange(lengths.max()) < lengths[:, None]  # never from the ids: GPT-2's padding id is also its BOS
    tokens, rows = np.zeros(mask.shape, np.int64), np.flatnonzero(mask)
    tokens[mask] = np.concatenate(sequences)
    return tokens, mask.astype(np.int64), rows[np.cumsum(lengths) - 1] if last_only else rows


def apart_by_length(
    batches: Callable[[Sequence[Integers]], list[list[int]]], sequences: Sequence[Integers], switches: Sequence[int]
) -> list[list[int]]:
    """`batches`, such that none has sequences on both sides of a length at which the model changes."""
    if not switches:
        return batches(sequences)
    sides = np.searchsorted(switches, lengths_of(sequences))
    groups = [np.flatnonzero(sides == side).tolist() for side in np.unique(sides)]
    return [[group[at] for at in batch] for group in groups for batch in batches([sequences[at] for at in group])]


@dataclass(frozen=True)
class Packing:
    tokens: Integers  # of each node
    positions: Integers  # of each node
    nodes: Integers  # all paths, end to end
    lengths: Integers  # of each sequence
    shared: Integers  # for each sequence, how many of its first nodes it does not own

    @classmethod
    def of(cls, sequences: Sequence[Integers]) -> "Packing":
        tokens, lengths = np.concatenate(sequences).astype(np.int64), lengths_of(sequences)
        positions = positions_in(lengths)
        shared = _shared_prefixes(tokens, lengths, positions)
        owned = positions >= np.repeat(shared, lengths)
        # A token that is not owned has the node of the nearest owned one above it, at the same position.
        order, nodes = np.argsort(positions, kind="stable"), np.cumsum(owned) - 1
        nodes[order] = nodes[order][np.maximum.accumulate(np.where(owned[order], np.arange(len(order)), 0))]
        return cls(tokens[owned], positions[owned], nodes, lengths, shared)

    @property
    def longest(self) -> int:
        return int(self.lengths.max())

    @property
    def starts(self) -> Integers:
        """Where each path starts in `nodes`."""
        return np.cumsum(self.lengths) - self.lengths

    @property
    def parents(self) -> Integers:
        """The node before each node. It means nothing at position 0."""
        parents = np.zeros_like(self.tokens)
        parents[self.nodes[1:]] = self.nodes[:-1]
        return parents

    def rows(self, last_only: bool) -> Integers:
        """The nodes whose values are asked for."""
        return self.nodes[np.cumsum(self.lengths) - 1] if last_only else self.nodes

    def spans(self, sequences: Integers, length: int) -> Integers:
        """Paths as a (sequences, length) matrix. A shorter one repeats its last node, which no earlier one can see."""
        positions = np.minimum(np.arange(length), self.lengths[sequences, None] - 1)
        return self.nodes[self.starts[sequences, None] + positions]
