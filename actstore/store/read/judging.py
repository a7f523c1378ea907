"""A filter's verdict on many pieces at once. A call of DuckDB costs as much as reading several parts' tables."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from actstore.stats import Flags
from actstore.store.read.pieces import Piece, one_piece

_MOST_PIECES = 64
_MOST_ROWS = 1 << 20
_MOST_TOKENS = 1 << 17  # of rows that are judged one by one
_MOST_BYTES = 16 << 20


def batched(pieces: Iterable[Piece], names: Sequence[str]) -> Iterator[list[Piece]]:
    """Runs of pieces of one dataset. They start small, for a reader that wants only the first rows."""
    most = 1
    for _, alike in itertools.groupby(pieces, lambda piece: piece.dataset.name):
        held: list[Piece] = []
        filled = 0.0
        for piece in alike:
            held.append(piece)
            most_rows = _MOST_TOKENS if _reads_tokens(piece, names) else _MOST_ROWS
            filled += max(len(piece.stored) / most_rows, piece.sequences.get_total_buffer_size() / _MOST_BYTES)
            if len(held) >= most or filled >= 1:
                yield held
                held, filled = [], 0.0
                most = min(2 * most, _MOST_PIECES)
        if held:
            yield held


def passing(pieces: Sequence[Piece], where: str, names: Sequence[str]) -> list[Flags]:
    """For each of these pieces of one dataset, which of its stored rows pass a filter that reads these columns."""
    if _reads_tokens(pieces[0], names):
        return _judged_by_row(pieces, where, names)
    sequences = pa.concat_tables(piece.sequences for piece in pieces).combine_chunks()
    rowless = Piece(pieces[0].member, pieces[0].part, np.zeros(0, np.int64), sequences)
    passes = rowless.columns.passing_sequences(where, names)
    ends = np.cumsum([len(piece.sequences) for piece in pieces[:-1]])
    return [_for_each_row(piece, some) for piece, some in zip(pieces, np.split(passes, ends), strict=True)]


def _judged_by_row(pieces: Sequence[Piece], where: str, names: Sequence[str]) -> list[Flags]:
    """Pieces can be joined only in the order of their rows, and not if pooling by document made them overlap."""
    if pieces[0].per:
        return [piece.unpooled().columns.passing(where, names) for piece in pieces]
    ordered = sorted(pieces, key=lambda piece: piece.part)
    passes = one_piece([piece.unpooled() for piece in ordered]).columns.passing(where, names)
    each = np.split(passes, np.cumsum([len(piece.stored) for piece in ordered[:-1]]))
    by_part = {piece.part: some for piece, some in zip(ordered, each, strict=True)}
    return [by_part[piece.part] for piece in pieces]


def _reads_tokens(piece: Piece, names: Sequence[str]) -> bool:
    return any(map(piece.dataset.columns.is_of_tokens, names))


def _for_each_row(piece: Piece, of_sequences: Flags) -> Flags:
    bounds = np.append(np.searchsorted(piece.stored, piece.first_rows), len(piece.stored))
    return np.repeat(of_sequences, bounds[1:] - bounds[:-1])
