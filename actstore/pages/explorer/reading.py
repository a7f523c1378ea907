"""The explorer's view for reading: one text, with a score for each of its tokens at each layer."""

import re
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from actstore.errors import UsageError
from actstore.hooks import format_layers, layer_of
from actstore.options import Names, checked, split_names
from actstore.pages.explorer.transcript import Transcript
from actstore.printing import visible_token
from actstore.results import Result
from actstore.stats import Floats
from actstore.store import Piece, Selection

Index = Annotated[int, Field(ge=0)]

_SCALE_ROWS = 1000  # of the dataset, whose scores give all its texts one scale
_FEATURE_ROWS = 10_000  # the same for a feature, which is rare
_SCALE_SHARE = 0.99  # of the scores that lie within the scale


def as_options(hooks: list[str]) -> dict[str, Any]:
    """The options that name these hooks, which are one site at several layers."""
    layers = [layer for layer in map(layer_of, hooks) if layer is not None]
    if len(layers) < 2:
        return {"hooks": ",".join(hooks)}
    return {"hooks": re.sub(r"\d+", "*", hooks[0], count=1), "layers": format_layers(layers)}


def row_filter(sequence: int, position: int | None) -> str:
    return f"sequence = {sequence}" if position is None else f"sequence = {sequence} AND position = {position}"


@checked
def shaded_text(
    transcript: Transcript,
    *,
    dataset: str,
    sequence: Index,
    hooks: Names,
    vector: str | None = None,
    neuron: Index | None = None,
    is_feature: bool = False,
    cosine: bool = False,
) -> dict[str, Any]:
    """A text, its stored rows with the characters that each covers, and for each hook their scores and a scale."""
    whole = transcript.store[dataset]
    if whole.union.has_several:
        raise UsageError("The datasets of a union each number their own sequences. Choose one dataset.")
    if sequence >= whole.record.sequences:
        raise UsageError(f"{dataset} has no sequence {sequence}. Choose one from 0 to {whole.record.sequences - 1}.")
    where = f"sequence = {sequence}"
    selection = whole.select(where=where)
    piece = next(selection.pieces(["token", "text", *selection.columns]), None)
    if piece is None:
        raise selection.empty_error()
    (about,) = Result(selection.frame(["document", *selection.union.own_columns], [piece.take(slice(1))])).records()
    rows = _rows(selection, piece)

    layers = {}
    scored = as_options(split_names(hooks))
    if (vector is None and neuron is None) or not len(selection.select(**scored).as_analysed()):
        transcript.show("query", dataset=dataset, where=where)
    else:
        scoring = {"dataset": dataset, **scored, "along": vector, "neuron": neuron, "cosine": cosine}
        scoring["through"] = transcript.sae.name if is_feature else None
        layers = _layers(transcript, scoring, where, [row["position"] for row in rows])
    return {
        "text": piece.sequences["text"][piece.owners[0]].as_py() or "",
        "rows": rows,
        "layers": layers,
        "columns": _shown(about),
        "sequences": whole.record.sequences,
    }


def _rows(selection: Selection, piece: Piece) -> list[dict[str, Any]]:
    """`start` and `end` are None for a token that is not in the text, as a BOS is."""
    extra = [name for name in selection.columns if name in (*selection.union.token_columns, "loss")]
    records = Result(selection.frame(["position", *extra], [piece])).records()
    if selection.has_tokens and not selection.record.is_imported:
        tokens = list(map(visible_token, piece.columns.token_bytes()))
    else:
        tokens = [f"position {at}" if at >= 0 else "whole text" for at in piece.positions]
    starts, ends = (places.to_pylist() for places in piece.columns.spans)
    return [
        {"position": record.pop("position"), "token": token, "start": start, "end": end, "columns": _shown(record)}
        for record, token, start, end in zip(records, tokens, starts, ends, strict=True)
    ]


def _layers(transcript: Transcript, scoring: dict[str, Any], where: str, positions: list[Any]) -> dict[str, Any]:
    own = transcript.run("query", **scoring, where=where).table
    usual = transcript.run("query", **scoring, sample=_FEATURE_ROWS if scoring["through"] else _SCALE_ROWS).table
    layers = {}
    for hook, rows in own.groupby("hook", sort=False):
        scores = dict(zip(rows["position"].tolist(), rows["score"].tolist(), strict=True))
        sample = usual.loc[usual["hook"] == hook, "score"].to_numpy()
        scale = _from_zero(sample) if scoring["through"] else _centred(sample)
        layers[hook] = {"scores": [scores.get(position) for position in positions], **scale}
    return layers


def _centred(sample: Floats) -> dict[str, float]:
    """Most of a raw score is what all rows share, so the scale's middle is the dataset's mean."""
    distances = np.abs(sample - sample.mean())
    return {"centre": sample.mean(), "reach": float(np.quantile(distances, _SCALE_SHARE) or distances.max() or 1)}


def _from_zero(sample: Floats) -> dict[str, float]:
    """An SAE's feature is 0 in most rows."""
    return {"centre": 0.0, "reach": float(np.abs(sample).max() or 1)}


def _shown(columns: dict[str, Any]) -> dict[str, str]:
    return {
        name: f"{value:.4g}" if isinstance(value, float) and not value.is_integer() else str(value)
        for name, value in columns.items()
        if value is not None
    }
