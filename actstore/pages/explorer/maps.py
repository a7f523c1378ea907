"""The explorer's map. Its points, their colours and their texts are asked for apart, so that each is fetched once."""

import hashlib
import re
from typing import Annotated, Any, Literal

import pandas as pd
from pydantic import Field

from actstore.errors import UsageError
from actstore.options import Count, checked
from actstore.pages.explorer.passages import passages
from actstore.pages.explorer.transcript import Transcript
from actstore.plots import Coloring, plane
from actstore.store import SPANS

Unit = Literal["mean", "last", "token"]  # what a point stands for
Method = Literal["pca", "tsne"]
Sample = Annotated[Count, Field(ge=5, le=1_000_000)]

COLOR_SAMPLE = 2000  # rows of the unfiltered dataset, which decide the colours


def _rows(unit: Unit, **chosen: Any) -> dict[str, Any]:
    """The options of a selection. Every request about one map has the same, and so gets the same rows."""
    return {"pool": None if unit == "token" else unit, **chosen}


def _command(dataset: str, rows: dict[str, Any]) -> dict[str, Any]:
    return {"datasets": [dataset], "tokens": rows["pool"] is None, "max_points": rows["sample"], **rows}


def _digest(table: pd.DataFrame, unit: Unit) -> str:
    """Of which rows these are. By it the page sees that colours belong to its points, though the store may change."""
    places = table[["sequence", "position"] if unit == "token" else ["sequence"]]
    return hashlib.sha256(places.to_numpy("int64", na_value=-1).tobytes()).hexdigest()


def _frame(transcript: Transcript, dataset: str, rows: dict[str, Any], *columns: str) -> pd.DataFrame:
    return transcript.some_rows(dataset, **rows).frame(list(dict.fromkeys(["sequence", "position", *columns])))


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
    total = len(transcript.some_rows(dataset, **_rows(unit, hooks=hook, where=where)))
    table = transcript.run(f"analyze {method}", **_command(dataset, rows)).table
    if total > sample:
        transcript.notes.append(f"These are {sample:,} random points of {total:,}. To see more, raise “Points”.")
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
    unfiltered = _rows(unit, hooks=hook, sample=COLOR_SAMPLE)
    color = None if vector or column == "dataset" else column
    transcript.show(f"analyze {method}", **_command(dataset, rows), color=color)
    if vector:
        table = transcript.run("query", dataset=dataset, along=vector, **rows).table
        whole = table
        if where is not None or sample != COLOR_SAMPLE:
            whole = transcript.run("query", dataset=dataset, along=vector, **unfiltered).table
        coloring = Coloring.of(f"score along {vector}", table["score"], whole["score"])
    else:
        table = _frame(transcript, dataset, rows, column)
        coloring = Coloring.of(column, table[column], _frame(transcript, dataset, unfiltered, column)[column])
    return {"digest": _digest(table, unit), **vars(coloring)}


@checked
def search_points(
    transcript: Transcript,
    *,
    dataset: str,
    hook: str,
    unit: Unit,
    sample: Sample,
    digest: str,
    words: str,
    where: str | None = None,
) -> dict[str, Any]:
    """The points whose texts hold the words, whatever their case. A token must overlap them."""
    spans = [name for name in SPANS if unit == "token" and name in transcript.store[dataset].columns]
    table = _frame(transcript, dataset, _rows(unit, hooks=hook, where=where, sample=sample), "text", *spans)
    if _digest(table, unit) != digest:
        raise UsageError("The dataset has changed since the map was made. Press Draw again.")
    search = re.compile(re.escape(words), re.IGNORECASE).search
    reach = len(words) - 1

    def holds(text: object, start: Any = 0, end: Any = 1 << 60) -> bool:
        is_in_text = isinstance(text, str) and start is not None
        return is_in_text and bool(search(str(text), max(start - reach, 0), end + reach))

    found = map(holds, *(table[name].tolist() for name in ("text", *spans)))
    return {"indices": [index for index, is_found in enumerate(found) if is_found]}


@checked
def point_texts(
    transcript: Transcript, *, dataset: str, unit: Unit, points: Any, whole: bool = False, where: str | None = None
) -> dict[str, Any]:
    return {"passages": passages(transcript.store[dataset].select(**_rows(unit, where=where)), points, whole)}
