"""The values of pieces, as a stream of blocks of a good size however large or small the pieces are."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from actstore.stats import Floats, Integers
from actstore.storage.objects import Storage
from actstore.store.format.arrays import HookArray, Read, read_all
from actstore.store.format.dataset import Dataset
from actstore.store.read.pieces import Piece

BLOCK_VALUES = 3 << 20  # 4,096 rows of width 768: enough for a fast Gram product, and 24 MB in float64
_FEWEST_ROWS = 2048  # smaller pieces, such as a sample's, are joined: a statistic costs much the same for one row


@dataclass(frozen=True)
class Block:
    """Some thousands of a selection's rows at one hook, pooled and centred, in float64."""

    hook: str
    rows: Floats
    _stretch: Stretch
    _where: slice

    @property
    def positions(self) -> Integers:
        return self._stretch.positions[self._where]

    @property
    def sequences(self) -> Integers:
        return self._stretch.sequences[self._where]

    def places(self, rows: Integers) -> Integers:
        """For some of its rows, (rows, 2): each one's part, and its index in that part's piece."""
        rows = rows + self._where.start
        pieces = np.searchsorted(self._stretch.starts, rows, side="right") - 1
        return np.stack([self._stretch.parts[pieces], rows - self._stretch.starts[pieces]], axis=1)


@dataclass(frozen=True)
class Stretch:
    """Neighbouring pieces of one dataset, without their tables."""

    dataset: Dataset
    parts: Integers
    starts: Integers  # of each piece, among the stretch's rows
    stored: Integers
    positions: Integers
    sequences: Integers
    ends: Integers | None  # if the rows are means: where each one's stored rows end

    def spans(self, most: int) -> Iterator[tuple[slice, slice]]:
        """Its rows and their stored rows, in spans of up to `most` stored rows, or of one longer mean."""
        start = offset = 0
        while start < len(self.positions):
            if self.ends is None:
                stop = end = min(start + most, len(self.positions))
            else:
                stop = max(int(np.searchsorted(self.ends, offset + most, side="right")), start + 1)
                end = int(self.ends[stop - 1])
            yield slice(start, stop), slice(offset, end)
            start, offset = stop, end


def stretches(pieces: Iterable[Piece]) -> Iterator[Stretch]:
    for _, alike in itertools.groupby(pieces, lambda piece: piece.dataset.name):
        yield from _stretches(alike)


def _stretches(pieces: Iterable[Piece]) -> Iterator[Stretch]:
    parts: list[int] = []
    held: list[tuple[Integers, ...]] = []
    count = 0
    for piece in pieces:
        parts.append(piece.part)
        held.append(
            (piece.stored, piece.positions, piece.sequence_numbers, *([] if piece.sizes is None else [piece.sizes]))
        )
        if (count := count + len(piece.stored)) >= _FEWEST_ROWS:
            yield _joined(piece.dataset, parts, held)
            parts, held, count = [], [], 0
    if held:
        yield _joined(piece.dataset, parts, held)


def _joined(dataset: Dataset, parts: list[int], held: list[tuple[Integers, ...]]) -> Stretch:
    stored, positions, sequences, *sizes = held[0] if len(held) == 1 else map(np.concatenate, zip(*held, strict=True))
    starts = np.cumsum([0, *(len(arrays[1]) for arrays in held[:-1])])
    ends = np.cumsum(sizes[0]) if sizes else None
    return Stretch(dataset, np.array(parts), starts, stored, positions, sequences, ends)


def read_blocks(
    storage: Storage, pieces: Iterable[Piece], arrays: Mapping[str, Mapping[str, HookArray]], center_rows: bool
) -> Iterator[Block]:
    """`arrays` are by dataset and by hook. The blocks of each hook come in the order of the rows."""
    reads = (
        Read(array, stretch.stored[stored], np.float64, (hook, stretch, where, stored.start))
        for stretch in stretches(pieces)
        for hook, array in arrays[stretch.dataset.name].items()
        for where, stored in stretch.spans(max(BLOCK_VALUES // array.width, 1))
    )
    for (hook, stretch, where, offset), values in read_all(storage, reads):
        if stretch.ends is not None:
            values = np.stack([group.mean(axis=0) for group in np.split(values, stretch.ends[where][:-1] - offset)])
        if center_rows:
            values -= values.mean(axis=1, keepdims=True)
        yield Block(hook, values, stretch, where)  # type: ignore[arg-type]
