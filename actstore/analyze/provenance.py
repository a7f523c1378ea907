"""The rows that a vector was made from, found again in a store, and what makes two rows the same text."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from actstore.hooks import canonical
from actstore.stats import Integers
from actstore.store import DOCUMENT_KEY, SEQUENCE_KEY, Piece, Selection, Store
from actstore.vectors import Origin

Digests = NDArray[np.uint64]

_TEXTS_AT_ONCE = 64


def selection_of(term: dict[str, Any], store: Store) -> Selection | None:
    """The rows of one of a vector's terms, if the store holds them."""
    return store.rows_of(Origin.model_validate(term))


def shared_hook(selections: Sequence[Selection]) -> str | None:
    """The deepest hook that all of them have stored whole, at which rows that have no text are compared."""
    datasets = [dataset for selection in selections for dataset in selection.union.datasets]
    whole = [{canonical(hook) for hook in one.hooks if one.is_complete(one.source(hook)[0])} for one in datasets]
    shared = set.intersection(*whole)
    return next((hook for hook in reversed(datasets[0].hooks) if canonical(hook) in shared), None)


def identities(selection: Selection, hook: str | None) -> pd.DataFrame:
    """What each sequence with a selected row is, by its number in the union. Memory holds no text for long.

    `identity` is a digest of its text, which for a text that was split for its length is the whole text. A sequence
    that has no text is known by its stored values at `hook`, and `has_text` is false.
    """
    parts = selection.parts() or [0]
    selected = [np.unique(piece.sequence_numbers) for piece in selection.all_pieces(["sequence"], parts)]
    keys = np.unique(np.concatenate(selected))
    tables = []
    for member in selection.union.members:
        record = member.dataset.record
        every = range(member.parts.start, member.parts.stop)
        own = [part for part in parts if part in every]
        is_split = record.settings.get("window") is None and record.sequences != record.documents
        if own:
            tables.append(_identities_in(selection.whole(), every if is_split else own, keys, hook))
    return pd.concat(tables).loc[keys]


def _identities_in(whole: Selection, parts: Sequence[int], keys: Integers, hook: str | None) -> pd.DataFrame:
    """Of the sequences in some parts of one dataset. The values are read only of those among `keys`."""
    tables = []
    for piece in whole.all_pieces(["text", "document"], parts):
        table = piece.once_each().columns.table([SEQUENCE_KEY, DOCUMENT_KEY]).to_pandas()
        table["has_text"] = np.asarray(piece.sequences["text"].is_valid(), bool)
        digests = _text_digests(piece.sequences["text"])
        sequences = table[SEQUENCE_KEY].to_numpy()
        unnamed = ~table["has_text"].to_numpy() & _are_among(sequences, keys)
        if unnamed.any() and hook is not None and piece.dataset.record.has_rows:
            digests[unnamed] = _value_digests(whole, piece.keep(unnamed[piece.owners]), hook)[unnamed]
        tables.append(table.assign(identity=digests))
    table = pd.concat(tables, ignore_index=True)
    if piece.dataset.record.settings.get("window") is None and not table[DOCUMENT_KEY].is_unique:
        table["identity"] = table.groupby(DOCUMENT_KEY)["identity"].transform("sum")
    return table.set_index(SEQUENCE_KEY)[["identity", "has_text"]]


def _are_among(values: Integers, ascending: Integers) -> NDArray[np.bool_]:
    return np.asarray(np.searchsorted(ascending, values, "right") > np.searchsorted(ascending, values))


def _text_digests(texts: pa.ChunkedArray) -> Digests:
    digests = np.zeros(len(texts), np.uint64)
    for start in range(0, len(texts) if texts.null_count < len(texts) else 0, _TEXTS_AT_ONCE):
        some = texts[start : start + _TEXTS_AT_ONCE].cast(pa.large_binary()).to_pylist()
        hashes = b"".join(hashlib.sha256(text or b"").digest()[:8] for text in some)
        digests[start : start + len(some)] = np.frombuffer(hashes, np.uint64)
    return digests


def _value_digests(whole: Selection, piece: Piece, hook: str) -> Digests:
    """For each of the piece's `sequences`: the sum of a random linear hash of the bits of each of its rows."""
    factors = np.random.default_rng(0).integers(1 << 63, size=whole.width(hook), dtype=np.uint64) * 2 + 1
    blocks = whole.blocks([hook], [piece], np.float32)
    of_rows = np.concatenate([np.einsum("ij,j->i", block.rows.view(np.uint32), factors) for block in blocks])
    digests = np.zeros(len(piece.sequences), np.uint64)
    np.add.at(digests, piece.owners, pd.util.hash_array(of_rows))
    return digests
