"""The explorer's top examples: the rows that score highest along a vector or a neuron, or are most like one token."""

from typing import Annotated, Any

import pandas as pd
from pydantic import Field

from actstore.analyze import feature_vector, query
from actstore.errors import UsageError
from actstore.options import Count, checked
from actstore.pages.explorer.passages import Point, passages
from actstore.pages.explorer.reading import Index, row_filter
from actstore.pages.explorer.transcript import Transcript
from actstore.store import Selection

_TOKEN_VECTOR = "one-token"  # its name in the shown commands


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
    is_feature: bool = False,
    like: tuple[str, Index, Index | None] | None = None,
    cosine: bool = False,
    lowest: bool = False,
) -> dict[str, Any]:
    if vector is None and neuron is None and like is None:
        raise UsageError("There is nothing to rank the rows by. Choose a vector or a neuron.")
    transcript.some_rows(dataset, hooks=hook, where=where, pool=pool)
    rows: dict[str, Any] = {"hooks": hook, "where": where, "pool": pool, "sample": sample}
    ranking: dict[str, Any] = {"cosine": cosine, "lowest": lowest, "top": top}
    source = None
    if like is None:
        scoring: dict[str, Any] = {
            "along": vector,
            "neuron": neuron,
            "through": transcript.sae.name if is_feature else None,
        }
        table = transcript.run("query", dataset=dataset, **scoring, **rows, **ranking).table
    else:
        table = _most_like(transcript, like, dataset, rows, ranking)
        (source,) = passages(transcript.store[like[0]], [like], whole=False)
    return {
        "passages": scored_passages(transcript.store[dataset].select(where=where, pool=pool), table),
        "like": source,
    }


def scored_passages(selection: Selection, table: pd.DataFrame) -> list[dict[str, Any]]:
    """Of rows that `query` ranked."""
    if table.empty:
        return []
    names = table["dataset"] if selection.union.has_several else [selection.union.name] * len(table)
    positions = table["position"].tolist() if selection.per_token else [None] * len(table)
    points = list(zip(names, table["sequence"].tolist(), positions, strict=True))
    scored = zip(passages(selection, points, whole=False), table["score"].tolist(), strict=True)
    return [passage | {"score": score} for passage, score in scored]


def _most_like(
    transcript: Transcript, like: Point, dataset: str, rows: dict[str, Any], ranking: dict[str, Any]
) -> pd.DataFrame:
    """`query` takes the number of a row only among the rows that it ranks. For any others, the row becomes a vector."""
    name, sequence, position = like
    where = row_filter(sequence, position)
    one = transcript.store[name].select(hooks=rows["hooks"], where=where)
    numbers = [number for piece in one.pieces() for number in piece.row_numbers.tolist()]
    if len(numbers) != 1:
        raise UsageError(f"{name} has no such token. Choose one in Read.")
    if name == dataset and rows["pool"] is None:
        return transcript.run("query", dataset=dataset, like=numbers[0], **rows, **ranking).table
    keep_first = one.record.has_position_zero
    making = {"dataset": f"{name}[{where}]", "hooks": rows["hooks"], "keep_first": keep_first, "overwrite": True}
    transcript.show("vector make", name=_TOKEN_VECTOR, **making)
    transcript.show("query", dataset=dataset, along=_TOKEN_VECTOR, **rows, **ranking)
    vector = feature_vector(one.select(keep_first=keep_first))
    return query(transcript.store[dataset].select(**rows), along=vector, **ranking).table
