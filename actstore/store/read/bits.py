"""A selection as a bit for each stored row. The index gives most of them, so that few tables are read."""

import numpy as np
from numpy.typing import NDArray

from actstore.stats import Flags
from actstore.store.format import index
from actstore.store.format.dataset import Dataset
from actstore.store.read.left_out import DropFirst
from actstore.store.read.stream import Stream

Bits = NDArray[np.uint8]  # packed as by `numpy.packbits`


def selected_bits(stream: Stream, multiple: int) -> list[Bits]:
    """The bits of each dataset, filled up to a multiple of so many rows. Not for means of rows."""
    without_first = DropFirst() in stream.steps
    counts = stream.known_counts()
    is_whole = (counts == stream.union.counts(without_first)) & (not stream.moves_rows)
    by_dataset = {}
    for member in stream.union.members:
        bits = np.zeros(-(-member.dataset.record.rows // multiple) * multiple // 8, np.uint8)
        _set_whole_parts(bits, member.dataset, is_whole[member.parts], without_first)
        by_dataset[member.dataset.name] = bits
    for piece in stream.pieces(parts=np.flatnonzero(~is_whole & (counts != 0)).tolist()):
        rows = piece.leaders
        first = rows[0] // 8
        marks = np.zeros(rows[-1] + 1 - 8 * first, bool)
        marks[rows - 8 * first] = True
        by_dataset[piece.dataset.name][first : rows[-1] // 8 + 1] |= np.packbits(marks)
    return list(by_dataset.values())


def _set_whole_parts(bits: Bits, dataset: Dataset, is_whole: Flags, without_first: bool) -> None:
    edges = index.row_starts(dataset)[np.flatnonzero(np.diff(is_whole, prepend=False, append=False))]
    for start, stop in edges.reshape(-1, 2).tolist():
        bits[-(-start // 8) : stop // 8] = 0xFF
        for row in (*range(start, min(start + 8, stop)), *range(max(stop - 8, start), stop)):
            bits[row // 8] |= 0x80 >> row % 8
    if len(edges) and without_first and dataset.record.has_position_zero:
        done = 0
        for firsts in index.first_positions(dataset):
            some = bits[done : done + len(firsts)]
            some &= ~firsts[: len(some)]
            done += len(firsts)
