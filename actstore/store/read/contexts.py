"""Whether rows of two datasets stand for the same token after the same tokens, or for the same text."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from actstore.stats import Integers
from actstore.store.format.vocabulary import vocabulary
from actstore.store.read.pieces import Piece
from actstore.store.read.row_columns import NO_POSITION, numbers

_MIX = np.uint64(0x9E3779B97F4A7C15)


def token_difference(ours: Sequence[Piece], theirs: Sequence[Piece]) -> tuple[int, str, str] | None:
    """For the first pair of rows whose contexts differ: the position where they do, and the token of each there.

    The pieces need `token`. Imported rows have no tokens, so only their order can be trusted.
    """
    is_known = np.concatenate([_is_known(piece) for piece in ours]) & np.concatenate(
        [_is_known(piece) for piece in theirs]
    )
    if not is_known.any():
        return None
    differs = is_known & (np.concatenate(list(map(_digests, ours))) != np.concatenate(list(map(_digests, theirs))))
    if not differs.any():
        return None
    one, other = ([*_context(pieces, int(differs.argmax())), "nothing"] for pieces in (ours, theirs))
    return next((place, a, b) for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)


def text_difference(ours: Sequence[Piece], theirs: Sequence[Piece]) -> tuple[str, str] | None:
    """The first pair of texts that differ. The pieces need `text`."""
    one, other = (pa.concat_tables(piece.columns.table(["text"]) for piece in some)["text"] for some in (ours, theirs))
    first = pc.index(pc.not_equal(one, other), True).as_py()  # a missing text differs from none
    return None if first < 0 else (one[first].as_py(), other[first].as_py())


def _is_known(piece: Piece) -> NDArray[np.bool_]:
    return np.full(len(piece), not piece.dataset.record.is_imported)


def _tokens(piece: Piece, ids: pa.Array) -> pa.Array:
    return vocabulary(piece.dataset.storage, piece.dataset.model).tokens.take(ids)


def _digests(piece: Piece) -> NDArray[np.uint64]:
    """For each row, a number made of its token and all those before it. Tokenizers may differ in their ids."""
    from pandas.util import hash_array  # pandas is slow to import

    if piece.dataset.record.is_imported:
        return np.zeros(len(piece), np.uint64)
    used = piece.sequences.slice(piece.owners[0], piece.owners[-1] - piece.owners[0] + 1)
    distinct, inverse = np.unique(np.asarray(used["token_ids"].combine_chunks().flatten()), return_inverse=True)
    hashes = hash_array(_tokens(piece, pa.array(distinct)).to_numpy(zero_copy_only=False))[inverse]
    counts = numbers(used, "token_count")
    starts = np.cumsum(counts) - counts
    positions = (np.arange(len(hashes)) - np.repeat(starts, counts)).astype(np.uint64)
    sums = np.append(np.uint64(0), np.cumsum(hash_array(hashes + positions * _MIX)))
    firsts = starts[piece.owners - piece.owners[0]]
    return np.asarray(sums[firsts + _ends(piece)] - sums[firsts])


def _ends(piece: Piece) -> Integers:
    """How many of its sequence's tokens each row depends on. A mean, or an encoder's row, depends on all."""
    counts = numbers(piece.sequences, "token_count")[piece.owners]
    sees_all = (piece.positions == NO_POSITION) | piece.dataset.model.is_encoder
    return np.where(sees_all, counts, piece.positions + 1)


def _context(pieces: Sequence[Piece], row: int) -> list[str]:
    for piece in pieces:
        if row < len(piece):
            break
        row -= len(piece)
    ids = piece.sequences["token_ids"][int(piece.owners[row])].values[: _ends(piece)[row]]
    return [repr(token) for token in _tokens(piece, ids).to_pylist()]
