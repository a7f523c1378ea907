"""The explorer's views for reading: a text with its tokens shaded, and the rows that score highest."""

from typing import Annotated, Any

import pandas as pd
from pydantic import Field

from actstore.errors import UsageError
from actstore.options import Count, checked
from actstore.pages.explorer.passages import passages
from actstore.pages.explorer.transcript import Transcript
from actstore.printing import visible_token
from actstore.results import Result

Index = Annotated[int, Field(ge=0)]


@checked
def shaded_text(
    transcript: Transcript,
    *,
    dataset: str,
    sequence: Index,
    hook: str,
    vector: str | None = None,
    neuron: Index | None = None,
    cosine: bool = False,
) -> dict[str, Any]:
    """The text as pieces in order. A piece is a stored row with its characters, or characters that no row has."""
    whole, where = transcript.store[dataset], f"sequence = {sequence}"
    if whole.union.has_several:
        raise UsageError("The datasets of a union each number their own sequences. Choose one dataset.")
    if sequence >= whole.record.sequences:
        raise UsageError(f"{dataset} has no sequence {sequence}. Choose one from 0 to {whole.record.sequences - 1}.")
    selection = transcript.store[dataset].select(where=where)
    extra = [name for name in selection.columns if name in (*selection.union.token_columns, "loss")]
    if (piece := next(selection.pieces(["token", "text", *selection.columns]), None)) is None:
        raise selection.empty_error()
    rows = Result(selection.frame(list(dict.fromkeys(["position", *extra])), [piece])).records()
    (about,) = Result(selection.frame(["document", *selection.union.own_columns], [piece.take(slice(1))])).records()
    text = piece.sequences["text"][piece.owners[0]].as_py() or ""

    scores = {}
    if vector is None and neuron is None:
        transcript.show("query", dataset=dataset, where=where)
    elif piece.positions[-1] != 0:  # position 0 is never scored
        scored = transcript.run(
            "query", dataset=dataset, where=where, hooks=hook, along=vector, neuron=neuron, cosine=cosine
        )
        scores = {row["position"]: row["score"] for row in scored.records()}

    is_spelled = selection.has_tokens and not selection.record.is_imported
    tokens = (
        map(visible_token, piece.columns.token_bytes())
        if is_spelled
        else (f"position {at}" if at >= 0 else "whole text" for at in piece.positions)
    )
    pieces, done = list[dict[str, Any]](), 0
    for row, stored, token, start, end in zip(
        rows, piece.stored.tolist(), tokens, *(e.to_pylist() for e in piece.columns.spans), strict=True
    ):
        ends_text = start is None and is_spelled and row["position"] and stored == piece.stored[-1]  # as [SEP] does
        if (reached := len(text) if ends_text else start or 0) > done:
            pieces.append({"text": text[done:reached]})
        own = "" if start is None else text[max(start, done) : end]  # tokens that share a character show it once
        done = max(done, reached, end or 0)
        position = row.pop("position")
        columns = {name: _shown(value) for name, value in row.items() if value is not None}
        pieces.append(
            {"text": own, "token": token, "is_in_text": start is not None, "position": position, "row": stored}
            | {"score": scores.get(position), "columns": columns}
        )
    return {
        "pieces": [*pieces, {"text": text[done:]}],
        "columns": {name: _shown(value) for name, value in about.items() if value is not None},
        "sequences": whole.record.sequences,
    }


def _shown(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) and not value.is_integer() else str(value)


@checked
def top_rows(
    transcript: Transcript,
    *,
    dataset: str,
    hook: str,
    top: Annotated[Count, Field(le=1000)],
    where: str | None = None,
    pool: Any = None,
    sample: Count | None = None,
    vector: str | None = None,
    neuron: Index | None = None,
    like: Index | None = None,
    cosine: bool = False,
    lowest: bool = False,
) -> dict[str, Any]:
    if vector is None and neuron is None and like is None:
        raise UsageError("There is nothing to rank the rows by. Choose a vector, a neuron or a row.")
    ranking: dict[str, Any] = {
        "along": vector,
        "neuron": neuron,
        "like": like,
        "cosine": cosine,
        "lowest": lowest,
        "top": top,
    }
    table = transcript.run("query", dataset=dataset, hooks=hook, where=where, pool=pool, sample=sample, **ranking).table
    selection = transcript.store[dataset].select(where=where, pool=pool)
    names = table["dataset"] if selection.union.has_several else pd.Series(dataset, table.index)
    positions = table["position"].tolist() if selection.per_token else [None] * len(table)
    points = list(zip(names, table["sequence"].tolist(), positions, strict=True))
    rows = zip(passages(selection, points, whole=False), table["score"].tolist(), strict=True)
    return {"passages": [passage | {"score": score} for passage, score in rows]}
