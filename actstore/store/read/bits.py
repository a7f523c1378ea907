"""A selection as a bit for each stored row. The index gives most of them, so that few tables are read."""

import numpy as np
from numpy.typing import NDArray

from actstore.store.format import index
from actstore.store.members import Member
from actstore.store.rowset import RowSet

Bits = NDArray[np.uint8]


def selected_bits(rowset: RowSet) -> list[Bits]:
    """For each dataset, packed as by `numpy.packbits` and filled up to a multiple of 64. Not for means of rows."""
    return [_bits_of(member, rowset) for member in rowset.members]


def _bits_of(member: Member, rowset: RowSet) -> Bits:
    dataset, view, whole, before = member.dataset, rowset.view, member.passes_whole, member.membership.parts
    record = dataset.record
    bits, parts = np.zeros(-(-record.rows // 64) * 8, np.uint8), [before + part for part in member.in_doubt()]
    if rowset.is_sampled or (view.pool and record.per_token):
        parts = [part for part in rowset.parts() if before <= part < before + record.parts]
    elif whole.any():
        starts = np.append(0, np.cumsum(index.row_counts(dataset, without_first=False, pooled=False)))
        for start, stop in starts[np.flatnonzero(np.diff(whole, prepend=False, append=False))].reshape(-1, 2).tolist():
            _set_range(bits, start, stop)
        if view.drops_first and record.has_position_zero:
            done = 0
            for firsts in index.first_positions(dataset):
                some = bits[done : done + len(firsts)]
                some &= ~firsts[: len(some)]
                done += len(firsts)
    for piece in rowset.pieces(parts=parts):
        first = piece.stored[0] // 8
        marks = np.zeros(piece.stored[-1] + 1 - 8 * first, bool)
        marks[piece.stored - 8 * first] = True
        bits[first : piece.stored[-1] // 8 + 1] |= np.packbits(marks)
    return bits


def _set_range(bits: Bits, start: int, stop: int) -> None:
    bits[-(-start // 8) : stop // 8] = 0xFF
    for row in (*range(start, min(start + 8, stop)), *range(max(stop - 8, start), stop)):
        bits[row // 8] |= 0x80 >> row % 8
