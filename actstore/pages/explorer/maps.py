"""The explorer's map. Its points, their colours and their texts are asked for apart, so that each is fetched once."""

import hashlib
from typing import Annotated, Any, Literal

import pandas as pd
from pydantic import Field

from actstore.options import Count, checked
from actstore.pages.explorer.passages import passages
from actstore.pages.explorer.transcript import Transcript
from actstore.plots import Coloring, plane

Unit = Literal["mean", "last", "token"]  # what a point stands for
Method = Literal["pca", "tsne"]
Sample = Annotated[Count, Field(ge=5, le=1_000_000)]


def _rows(unit: Unit, **chosen: Any) -> dict[str, Any]:
    """The options of a selection. Every request about one map has the same, and so gets the same rows."""
    return {"pool": None if unit == "token" else unit, **chosen}


def _command(dataset: str, rows: dict[str, Any]) -> dict[str, Any]:
    return {"datasets": [dataset], "tokens": rows["pool"] is None, "max_points": rows["sample"], **rows}


def _digest(table: pd.DataFrame, unit: Unit) -> str:
    """Of which rows these are. By it the page sees that colours belong to its points, though the store may change."""
    places = table[["sequence", "position"] if unit == "token" else ["sequence"]]
    return hashlib.sha256(places.to_numpy("int64", na_value=-1).tobytes()).hexdigest()


@checked
def map_points(
    transcript: Transcript,
    *,
    dataset: str,
    hook: str,
    unit: Unit,
    method: Method,
    sample: Sample,
    where: str | None = None,
) -> dict[str, Any]:
    rows = _rows(unit, hooks=hook, where=where, sample=sample)
    table = transcript.run(f"analyze {method}", **_command(dataset, rows)).table
    if len(table) == sample:
        transcript.notes.append(f"These are {sample:,} random points. To see more, raise the number of points.")
    members, names = pd.factorize(table["dataset"])
    return {
        **plane(table, hook),
        "digest": _digest(table, unit),
        "datasets": list(names),
        "members": members.tolist(),
        "sequences": table["sequence"].tolist(),
        "positions": table["position"].tolist() if "position" in table else None,
    }


@checked
def map_colors(
    transcript: Transcript,
    *,
    dataset: str,
    hook: str,
    unit: Unit,
    method: Method,
    sample: Sample,
    where: str | None = None,
    column: str = "dataset",
    vector: str | None = None,
) -> dict[str, Any]:
    rows = _rows(unit, hooks=hook, where=where, sample=sample)
    transcript.show(
        f"analyze {method}", **_command(dataset, rows), color=None if vector or column == "dataset" else column
    )
    if vector:
        table, column = transcript.run("query", dataset=dataset, along=vector, **rows).table, "score"
    else:
        selection = transcript.store[dataset].select(**rows).as_analysed()
        table = selection.frame(list(dict.fromkeys(["sequence", "position", column])))
    coloring = Coloring.of(f"score along {vector}" if vector else column, table[column])
    return {"digest": _digest(table, unit), **vars(coloring)}


@checked
def point_texts(
    transcript: Transcript, *, dataset: str, unit: Unit, points: Any, whole: bool, where: str | None = None
) -> dict[str, Any]:
    return {"passages": passages(transcript.store[dataset].select(**_rows(unit, where=where)), points, whole)}
