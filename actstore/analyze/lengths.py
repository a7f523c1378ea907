"""The lengths of rows as a statistic of bounded size: a histogram, and the longest rows."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from actstore.analyze.scan import Block, Measure
from actstore.stats import MASSIVE_RATIO, Floats, Integers

MOST_LONGEST = 20


@dataclass(frozen=True)
class Lengths:
    """A bin holds the lengths whose float64 bits agree once the last `shift` of them are dropped.

    No bits are dropped until there would be more than `most_bins` bins, so the histogram of a few rows is exact.
    """

    most_bins: int
    shift: int
    bins: Integers  # ascending
    counts: Integers
    totals: Floats
    squares: Floats
    longest: Floats  # descending; a tie goes to the earlier row
    sequences: Integers  # of the longest rows
    positions: Integers

    @classmethod
    def of(cls, block: Block, most_bins: int) -> Self:
        lengths = np.sqrt(np.vecdot(block.rows, block.rows))
        histogram = _binned(most_bins, 0, lengths.view(np.int64), np.ones(len(lengths), np.int64), lengths, lengths**2)
        top = _top(lengths)
        return cls(most_bins, *histogram, lengths[top], block.sequences[top], block.positions[top])

    def merge(self, other: Self) -> Self:
        shift = max(self.shift, other.shift)
        bins = np.append(self.bins >> (shift - self.shift), other.bins >> (shift - other.shift))
        counts, totals, squares, longest, sequences, positions = (
            np.append(getattr(self, name), getattr(other, name))
            for name in ("counts", "totals", "squares", "longest", "sequences", "positions")
        )
        histogram, top = _binned(self.most_bins, shift, bins, counts, totals, squares), _top(longest)
        return type(self)(self.most_bins, *histogram, longest[top], sequences[top], positions[top])

    @property
    def count(self) -> int:
        return int(self.counts.sum())

    @property
    def mean(self) -> float:
        return float(self.totals.sum()) / self.count

    def quantile(self, share: float) -> float:
        """As `numpy.quantile`. The rows of one bin are taken to be evenly spread around their mean."""
        rank = share * (self.count - 1)
        low, high = self._ranked(int(np.floor(rank))), self._ranked(int(np.ceil(rank)))
        return min(low + (high - low) * (rank % 1), float(self.longest[0]))

    def _ranked(self, rank: int) -> float:
        ends = np.cumsum(self.counts)
        index = int(np.searchsorted(ends, rank, side="right"))
        count = self.counts[index]
        mean = self.totals[index] / count
        spread = np.sqrt(12 * max(self.squares[index] / count - mean**2, 0)) if self.shift else 0
        return float(mean + spread * ((rank - ends[index] + count + 0.5) / count - 0.5))

    @property
    def massive(self) -> int:
        return int(self.counts[self.totals / self.counts > MASSIVE_RATIO * self.quantile(0.5)].sum())


def _top(lengths: Floats) -> Integers:
    cut = max(len(lengths) - MOST_LONGEST, 0)
    candidates = np.flatnonzero(lengths >= np.partition(lengths, cut)[cut])
    return candidates[np.argsort(-lengths[candidates], kind="stable")[:MOST_LONGEST]]


def _binned(
    most: int, shift: int, bins: Integers, counts: Integers, totals: Floats, squares: Floats
) -> tuple[int, Integers, Integers, Floats, Floats]:
    """Equal bins joined, after dropping as few more bits as leaves at most `most` of them."""
    order = np.argsort(bins)
    bins, more = bins[order], 0
    if len(bins) > most:  # two neighbours join once every bit in which they differ is dropped
        more = int(np.partition(bins[1:] ^ bins[:-1], -most)[-most]).bit_length()
    bins = bins >> more
    starts = np.flatnonzero(np.diff(bins, prepend=-1))
    counts, totals, squares = (np.add.reduceat(values[order], starts) for values in (counts, totals, squares))
    return shift + more, bins[starts], counts, totals, squares


LENGTHS = Measure(Lengths, lambda block: Lengths.of(block, 16_384), ("lengths", 16_384, MOST_LONGEST))
