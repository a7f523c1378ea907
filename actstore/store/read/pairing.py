"""The rows of several selections side by side, wherever their parts begin and end."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from actstore.errors import UsageError, flag
from actstore.stats import Flags
from actstore.store.read.contexts import text_difference, token_difference
from actstore.store.read.left_out import DropMassive
from actstore.store.read.pieces import Piece
from actstore.store.read.stream import Stream

if TYPE_CHECKING:
    from actstore.store.selection import Selection

_TOKENS = ("token_ids", "token_count")
_COMPARED_ROWS = 1 << 16


class Pairing:
    """The rows of one selection, or of two that hold the same tokens or texts. A massive token goes from both."""

    def __init__(self, selections: Sequence[Selection]) -> None:
        self.selections = [selection.with_massive() for selection in selections]
        self._drops = [[step for step in one.steps if isinstance(step, DropMassive)] for one in selections]
        for selection, drops in zip(self.selections, self._drops, strict=True):
            selection.prepare(selection.hooks)
            for drop in drops:
                drop.massive.prepare(drop.hooks)
        counts = [selection.require_some() for selection in self.selections]
        if counts[0] != counts[-1]:
            raise mismatch(self.selections, f"they have {counts[0]:,} and {counts[-1]:,} rows")
        self.count = counts[0]  # with the massive ones

    def chunks(self, rows: range, size: int) -> Iterator[list[list[Piece]]]:
        """Each selection's pieces of these rows, which count from 0, up to `size` rows at a time."""
        columns = [] if len(self.selections) == 1 else ["token" if self.selections[0].per_token else "text"]
        for chunk in zip(*(_chunks(one, rows, size, columns) for one in self.selections), strict=True):
            if columns:
                _require_same(self.selections, *chunk)
            is_massive = np.zeros(sum(map(len, chunk[0])), bool)
            for pieces, drops in zip(chunk, self._drops, strict=True):
                for drop in drops:
                    is_massive |= np.concatenate([drop.massive.marks(piece, drop.hooks) for piece in pieces])
            if not is_massive.all():
                yield [_kept(pieces, ~is_massive) for pieces in chunk]


def _kept(pieces: list[Piece], marks: Flags) -> list[Piece]:
    apart = np.split(marks, np.cumsum([len(piece) for piece in pieces[:-1]], dtype=np.int64))
    return [piece.keep(some) for piece, some in zip(pieces, apart, strict=True) if some.any()]


def _require_same(selections: Sequence[Selection], ours: Sequence[Piece], theirs: Sequence[Piece]) -> None:
    if selections[0].per_token:
        _require_same_contexts(selections, ours, theirs)
    elif texts := text_difference(ours, theirs):
        raise mismatch(selections, f"one has {texts[0]!r:.60} where the other has {texts[1]!r:.60}")


def _require_same_contexts(selections: Sequence[Selection], ours: Sequence[Piece], theirs: Sequence[Piece]) -> None:
    if difference := token_difference(ours, theirs):
        position, one, other = difference
        step = f"Extract both with the same {flag('bos')}, or both with {flag('no_bos', True)}." if not position else ""
        raise mismatch(selections, f"one has {one:.60} at position {position}, where the other has {other:.60}", step)


def require_same_tokens(selections: Sequence[Selection]) -> None:
    """Of two whole datasets. Their tables are read only if their digests do not show it."""
    ours, theirs = (selection.record for selection in selections)
    is_alike = (
        selections[0].model.tokenizer is not None and selections[0].model.tokenizer == selections[1].model.tokenizer
    )
    if (
        is_alike
        and "token_ids" in ours.digests
        and all(ours.digests.get(name) == theirs.digests.get(name) for name in _TOKENS)
    ):
        return
    if (ours.rows, ours.tokens) != (theirs.rows, theirs.tokens):
        raise mismatch(selections, f"they have {ours.tokens:,} and {theirs.tokens:,} tokens")
    columns = ["token", "text"]
    for chunk in zip(*(_chunks(one, range(ours.rows), _COMPARED_ROWS, columns) for one in selections), strict=True):
        if ours.is_imported or theirs.is_imported:
            _require_same_places(selections, *chunk)
        _require_same_contexts(selections, *chunk)


def _require_same_places(selections: Sequence[Selection], ours: Sequence[Piece], theirs: Sequence[Piece]) -> None:
    """Imported rows have no tokens, but they have positions, and may have texts."""
    one, other = (np.concatenate([piece.positions for piece in some]) for some in (ours, theirs))
    if not np.array_equal(one, other):
        raise mismatch(selections, "their sequences differ in length or in their first position")
    if texts := text_difference(*([piece.once_each() for piece in some] for some in (ours, theirs))):
        raise mismatch(selections, f"one has {texts[0]!r:.60} where the other has {texts[1]!r:.60}")


def mismatch(selections: Sequence[Selection], how: str, step: str = "") -> UsageError:
    names = " and ".join(f"{selection.name} of {selection.model.name}" for selection in selections)
    if not selections[0].per_token:
        return UsageError(f"This needs the same texts in {names}, but {how}. Extract the same texts in the same order.")
    step = step or f"Extract the same texts in the same order, and with the same {flag('bos')}."
    return UsageError(
        f"This needs the same tokens in {names}, but {how}. {step} If the tokenizers differ, only `analyze similarity` "
        f"with {flag('pool', 'mean')} can compare them."
    )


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
