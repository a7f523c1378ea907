"""The rows of several selections side by side, wherever their parts begin and end."""

from collections.abc import Iterator, Sequence

import numpy as np

from actstore.store.read.pieces import Piece
from actstore.store.read.stream import Stream


def in_step(
    streams: Sequence[Stream], rows: range, size: int, columns: Sequence[str] = ()
) -> Iterator[tuple[list[Piece], ...]]:
    """These rows of each stream, counted from 0, as the pieces of `size` rows at a time."""
    return zip(*(_chunks(stream, rows, size, columns) for stream in streams), strict=True)


def _chunks(stream: Stream, rows: range, size: int, columns: Sequence[str]) -> Iterator[list[Piece]]:
    counts = stream.counts()
    starts = np.cumsum(counts) - counts
    parts = np.flatnonzero((counts > 0) & (starts < rows.stop) & (starts + counts > rows.start)).tolist()
    held = []
    done = rows.start
    for piece in stream.pieces(columns, parts):
        start = starts[piece.part]
        end = min(start + len(piece), rows.stop)
        while done < end:
            stop = min(end, done + size - done % size)
            held.append(piece.take(slice(done - start, stop - start)))
            done = stop
            if done % size == 0 or done == rows.stop:
                yield held
                held = []
