"""The rows that a vector was made from, found again in a store, and what makes two rows the same text."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from actstore.hooks import canonical
from actstore.stats import Integers, distinct
from actstore.store import DOCUMENT_KEY, SEQUENCE_KEY, DatasetRecord, Piece, Selection, Store
from actstore.vectors import Origin

Digests = NDArray[np.uint64]


def selection_of(term: dict[str, Any], store: Store) -> Selection | None:
    """The rows of one of a vector's terms, if the store holds them."""
    return store.rows_of(Origin.model_validate(term))


def splits_texts(record: DatasetRecord) -> bool:
    """Whether the sequences of one document are pieces of one text, and not windows or sampled continuations."""
    return not (record.is_imported or record.settings.get("window") or record.settings.get("generate"))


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
    keys = _selected_sequences(selection)
    whole = selection.whole()
    tables = []
    for piece in _whole_pieces(selection):
        table = _sequences_of(piece)
        hashes = [b"" if text is None else hashlib.sha256(text.encode()).digest()[:8] for text in _texts_of(piece)]
        digests = np.array(hashes, "S8").view(np.uint64)
        has_text = digests != 0
        unnamed = ~has_text & _are_among(table.index.to_numpy(), keys)
        if unnamed.any() and hook is not None and piece.dataset.record.has_rows:
            digests[unnamed] = _value_digests(whole, piece.keep(unnamed[piece.owners]), hook)[unnamed]
        tables.append(table.assign(identity=digests, has_text=has_text))
    table = pd.concat(tables)
    if not table["unit"].is_unique:
        table["identity"] = table.groupby("unit")["identity"].transform("sum")
    return table.loc[keys, ["identity", "has_text"]]


def whole_texts(selection: Selection) -> pd.Series:
    """The text of each sequence with a selected row, by its number. Under `per="document"`, its pieces are joined."""
    keys = _selected_sequences(selection)
    table = pd.concat(map(_sequences_of, _whole_pieces(selection)))
    units = table["unit"] if selection.view.per == "document" else table.index.to_series()
    pieces: dict[int, list[str]] = {unit: [] for unit in units.loc[keys].tolist()}
    texts = itertools.chain.from_iterable(map(_texts_of, _whole_pieces(selection)))
    for unit, text in zip(units.tolist(), texts, strict=True):
        if text is not None and unit in pieces:
            pieces[unit].append(text)
    joined = ["".join(pieces[unit]) if pieces[unit] else None for unit in units.loc[keys].tolist()]
    return pd.Series(joined, keys, object)


def _selected_sequences(selection: Selection) -> Integers:
    pieces = selection.all_pieces(["sequence"], selection.parts() or [0])
    return distinct(np.concatenate([distinct(piece.sequence_numbers) for piece in pieces]))


def _whole_pieces(selection: Selection) -> Iterator[Piece]:
    """Every stored row of the parts that it draws on. The rest of a split text may be in any other part."""
    parts = set(selection.parts() or [0])
    for member in selection.union.members:
        record = member.dataset.record
        own = range(member.parts.start, member.parts.stop)
        if splits_texts(record) and record.sequences != record.documents and parts.intersection(own):
            parts.update(own)
    return selection.whole().all_pieces(["document"], sorted(parts))


def _sequences_of(piece: Piece) -> pd.DataFrame:
    """By their numbers in the union. The sequences of one split text share their `unit`."""
    table = piece.once_each().columns.table([SEQUENCE_KEY, DOCUMENT_KEY]).to_pandas()
    table["unit"] = table[DOCUMENT_KEY] if splits_texts(piece.dataset.record) else -1 - table[SEQUENCE_KEY]
    return table.set_index(SEQUENCE_KEY)[["unit"]]


def _texts_of(piece: Piece) -> Iterator[str | None]:
    return piece.dataset.texts(piece.part - piece.member.first_part)


def _are_among(values: Integers, ascending: Integers) -> NDArray[np.bool_]:
    if not len(values):
        return np.zeros(0, bool)
    first, stop = np.searchsorted(ascending, [values.min(), values.max() + 1])
    return np.isin(values, ascending[first:stop])


def _value_digests(whole: Selection, piece: Piece, hook: str) -> Digests:
    """For each of the piece's `sequences`: the sum of a random linear hash of the bits of each of its rows."""
    factors = np.random.default_rng(0).integers(1 << 63, size=whole.width(hook), dtype=np.uint64) * 2 + 1
    blocks = whole.blocks([hook], [piece], np.float32)
    of_rows = np.concatenate([np.einsum("ij,j->i", block.rows.view(np.uint32), factors) for block in blocks])
    digests = np.zeros(len(piece.sequences), np.uint64)
    np.add.at(digests, piece.owners, pd.util.hash_array(of_rows))
    return digests
