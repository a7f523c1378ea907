"""The order of an epoch, and which of its rows each rank and each DataLoader worker loads at once.

An epoch is shuffled in two steps. Runs of neighbouring stored rows are put in a random order, and the rows of as many
runs as fill a buffer are then shuffled among each other. A row's *place* is its number after the first step.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from actstore.errors import UsageError, flag
from actstore.stats import Integers
from actstore.store.read.bits import Bits


@dataclass(frozen=True)
class Load:
    """Rows that are read together."""

    places: Integers  # ascending
    order: Integers | None = None  # if they are shuffled: which of them to give, by their rank among the stored rows


@dataclass(frozen=True, kw_only=True)
class Epoch:
    size: int
    shuffle: bool = False
    seed: int = 0
    epoch: int = 0
    start: int = 0
    rank: int = 0
    world_size: int = 1
    drop_last: bool = False
    buffer_rows: int | None = None
    split_workers: bool = True

    def share(self, rows: int) -> range:
        """The places of this rank."""
        return range(rows * self.rank // self.world_size, rows * (self.rank + 1) // self.world_size)

    def batches(self, rows: int) -> int:
        """How many batches each rank has."""
        if self.drop_last:
            return rows // self.world_size // self.size
        batches = -(-rows // (self.world_size * self.size))
        if rows // self.world_size < batches:
            raise UsageError(
                f"{rows} rows cannot give {self.world_size} ranks equal batches. Pass {flag('drop_last', True)}."
            )
        return batches

    def places(self, rows: int, batch: int) -> range:
        """A batch's places. The last batch has a row even in a share that is one row short."""
        share = self.share(rows)
        start, stop = (
            min(number * self.size, len(share) - (number < self.batches(rows))) for number in (batch, batch + 1)
        )
        return share[start:stop]

    def plan(self, rows: int, buffer: int, worker: int, workers: int) -> tuple[range, Iterator[Load]]:
        """A worker's batches, and the loads that give their rows in turn.

        A DataLoader takes from its workers in turn, so `start` and the worker's number say whose turn comes next.
        """
        batches = range(self.start + worker, self.batches(rows), workers)
        if not self.shuffle:
            return batches, self._in_order(rows, buffer, batches)
        among = range(self.batches(rows))
        if self.split_workers:
            done, turn = divmod(self.start + worker, workers)
            each, more = divmod(len(among), workers)
            among = among[each * turn + min(turn, more) : each * (turn + 1) + min(turn + 1, more)]
            batches = among[done:]
        return batches, self._shuffled(rows, buffer, batches, among)

    def _in_order(self, rows: int, buffer: int, batches: range) -> Iterator[Load]:
        step = max(buffer // self.size, 1)
        for first in range(0, len(batches), step):
            spans = [self.places(rows, batch) for batch in batches[first : first + step]]
            yield Load(np.concatenate([np.arange(span.start, span.stop) for span in spans]))

    def _shuffled(self, rows: int, buffer: int, batches: range, among: range) -> Iterator[Load]:
        """`among` are the batches whose places are cut into buffers."""
        if not batches:
            return
        first = self.places(rows, among[0]).start
        is_last = among.stop == self.batches(rows)
        stop = self.share(rows).stop if is_last else self.places(rows, among[-1]).stop
        spans = (self.places(rows, batch) for batch in batches)
        span = next(spans, None)
        while span is not None:
            begin = span.start - (span.start - first) % buffer
            end = min(begin + buffer, stop)
            order = np.arange(end - begin)
            np.random.default_rng([self.seed, self.epoch, self.rank + 1, begin - self.share(rows).start]).shuffle(order)
            given = []
            while span is not None and span.start < end:
                given.append(order[span.start - begin : span.stop - begin])
                span = next(spans, None) if span.stop <= end else range(end, span.stop)
            yield Load(np.arange(begin, end), np.concatenate(given))


class Runs:
    """The selected rows in runs of so many stored rows, in the order of an epoch."""

    def __init__(self, bits: Bits, length: int, epoch: Epoch) -> None:
        self._bits = bits.reshape(-1, length // 8)
        self._length = length
        self._counts = np.bitwise_count(self._bits.view(np.uint32)).sum(axis=1, dtype=np.uint16)
        self._order = np.flatnonzero(self._counts)
        if epoch.shuffle:
            np.random.default_rng([epoch.seed, epoch.epoch]).shuffle(self._order)
        self._ends = np.cumsum(self._counts[self._order], dtype=np.int64)

    def stored(self, places: Integers) -> Integers:
        """The stored rows at these ascending places, in ascending order."""
        first, last = np.searchsorted(self._ends, places[[0, -1]], side="right")
        runs = self._order[first : last + 1]
        rows = runs[:, None] * self._length + np.arange(self._length)
        selected = rows[np.unpackbits(self._bits[runs], axis=1).view(bool)]
        start = self._ends[first] - self._counts[runs[0]]
        return np.sort(selected[places - start])
