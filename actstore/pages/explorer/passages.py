"""Rows as passages: the text of each row's sequence, with the row's token marked."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from actstore.printing import visible_token
from actstore.store import Piece, Selection

Point = tuple[str, int, int | None]  # a dataset, a sequence in it, and a position if the row is one of many tokens

_BEFORE, _AFTER, _UNMARKED = 160, 60, 280  # characters of an excerpt


def passages(selection: Selection, points: Sequence[Point], whole: bool) -> list[dict[str, Any]]:
    """A passage for each of these rows of the selection. Unless `whole`, a long text is cut around its token."""
    keys = [(selection.union.sequence_key(dataset, sequence), position) for dataset, sequence, position in points]
    near, wanted = selection.select(where=selection.union.only_sequences(key for key, _ in keys)), set(keys)
    by_key = {}
    for piece in near.pieces(["token", "text"]):
        if selection.per_token:
            places = zip(piece.sequence_numbers.tolist(), piece.positions.tolist(), strict=True)
            piece = piece.keep(np.array([place in wanted for place in places]))
        for key, passage in zip(piece.sequence_numbers.tolist(), _passages(piece, whole), strict=True):
            by_key[key, passage["position"] if selection.per_token else None] = passage
    gone = {"before": "This row no longer passes the filter. Reload the page.", "position": None}
    return [
        {"dataset": dataset, "sequence": sequence, **by_key.get(key, gone)}
        for (dataset, sequence, _), key in zip(points, keys, strict=True)
    ]


def _passages(piece: Piece, whole: bool) -> Iterator[dict[str, Any]]:
    starts, ends = (ends.to_pylist() for ends in piece.columns.spans)
    for index, (position, start, end) in enumerate(zip(piece.positions.tolist(), starts, ends, strict=True)):
        text = piece.sequences["text"][piece.owners[index]].as_py()
        if text is None:
            before, token, after = "", "", "(This dataset was imported without texts.)"
        elif start is not None:
            before, token, after = text[:start], text[start:end], text[end:]
        elif position >= 0 and not piece.dataset.record.is_imported:  # a token that is not in the text, as a BOS is
            token = visible_token(piece.take(slice(index, index + 1)).columns.token_bytes()[0])
            before, after = (text, "") if position else ("", text)
        else:
            before, token, after = "", "", text
        if not whole:
            most = _AFTER if token else _UNMARKED
            before = before if len(before) <= _BEFORE else f"…{before[-_BEFORE:]}"
            after = after if len(after) <= most else f"{after[:most]}…"
        yield {"position": position if position >= 0 else None, "before": before, "token": token, "after": after}
