"""The explorer's first view: what a store holds. The other views fill their menus from it."""

from typing import Any

import numpy as np
import pandas as pd

from actstore.hooks import canonical, is_residual
from actstore.options import checked
from actstore.pages.explorer.labels import annotated_columns
from actstore.pages.explorer.maps import COLOR_SAMPLE
from actstore.pages.explorer.transcript import Transcript
from actstore.plots import Coloring, as_text, is_numbers, makes_colors, plane
from actstore.store import Selection, Store

_MOST_VALUES = 8  # that are listed of a column. Numbers that have more get a histogram
_BINS = 16
_FEWEST_POINTS, _MOST_POINTS = 50, 500
_ROWS_TO_READ = 50_000  # for a dataset's picture


def overview(transcript: Transcript) -> dict[str, Any]:
    store = transcript.store
    datasets = [line | _choices(store, line) for line in transcript.run("info").records()]
    del transcript.notes[0]  # it names the model and the vectors, as the page does
    about_datasets = list(transcript.notes)
    vectors = []
    for line in transcript.run("vector list").records():
        vector = store.vectors[line["vector"]]
        hooks = [hook for hook in vector.hooks if vector[hook].any()]
        vectors.append(
            {name: line[name] for name in ("vector", "hooks", "origin", "rows")}
            | {"hook_names": hooks, "places": list(map(canonical, hooks))}
            | {"token_hooks": [hook for hook in hooks if len(vector[hook]) == store.model.width]}
        )
    transcript.notes = about_datasets
    return {
        "store": store.location,
        "model": store.model.name,
        "has_model": store.model.weights is not None,
        "is_encoder": store.model.is_encoder,
        "sae": transcript.given_sae and vars(transcript.given_sae),
        "datasets": datasets,
        "vectors": vectors,
    }


def _choices(store: Store, line: dict[str, Any]) -> dict[str, Any]:
    if line["rows"] is None:  # it is damaged
        return {"hook_names": [], "places": {}, "columns": [], "token_columns": []}
    selection = store[line["dataset"]]
    return {
        "hook_names": list(selection.hooks),
        "places": {hook: canonical(hook) for hook in selection.hooks},
        "stream_hooks": list(filter(is_residual, selection.hooks)),
        "labels": selection.union.first.labels,  # by which the page sees that its summaries are out of date
        "pooling": selection.record.pooling,
        "columns": selection.union.own_columns,
        "token_columns": [
            name for name in selection.columns if selection.union.is_token_column(name) and _has_values(selection, name)
        ],
    }


def _has_values(selection: Selection, token_column: str) -> bool:
    lacks_tokens = selection.record.is_imported and token_column in ("token", "token_id")
    return selection.has_tokens and not lacks_tokens


@checked
def glance(transcript: Transcript, *, dataset: str, hook: str) -> dict[str, Any]:
    """A dataset's columns with their values, and a small PCA map of its texts. Both come from samples."""
    whole = transcript.store[dataset]
    record, union = whole.record, whole.union
    texts = whole.select(pool="last", keep_first=True) if record.per_token else whole
    of_texts = texts.select(sample=COLOR_SAMPLE).frame(["sequence", *union.own_columns])
    of_tokens = whole.select(sample=COLOR_SAMPLE).frame(["sequence", *union.token_columns])
    originals = (*record.columns, *record.token_columns)
    annotated = annotated_columns(whole)
    columns = [
        {"name": name, "unit": unit, "sampled": len(table) if len(table) < total else None, **_values(table[name])}
        | {"is_annotated": name in annotated, "is_original": name in originals}
        for unit, table, total in (("text", of_texts, record.sequences), ("token", of_tokens, record.rows))
        for name in table.columns[1:]
    ]
    color = next((name for name in union.own_columns if makes_colors(of_texts[name])), "dataset")
    return {"columns": columns, "picture": _picture(transcript, whole, hook, color)}


def _values(column: pd.Series) -> dict[str, Any]:
    about = {"missing": int(column.isna().sum()), "total": len(column), "distinct": column.nunique()}
    if is_numbers(column) and column.nunique() > _MOST_VALUES:
        numbers = column.to_numpy(float, na_value=np.nan)
        numbers = numbers[np.isfinite(numbers)]
        low, high = numbers.min(), numbers.max()
        counts, _ = np.histogram((numbers - low) / (high - low or 1), _BINS, (0, 1))
        return about | {"histogram": counts.tolist(), "low": low, "high": high}
    commonest = as_text(column).value_counts()[:_MOST_VALUES]
    return about | {"commonest": [[value, int(count)] for value, count in commonest.items()]}


def _picture(transcript: Transcript, whole: Selection, hook: str, color: str) -> dict[str, Any] | None:
    """Of a dataset with few texts, it maps the tokens."""
    record = whole.record
    pool = None if record.per_token and record.sequences < 5 else "last" if record.pooling == "last" else "mean"
    rows_a_point = record.rows / record.sequences if pool else 1
    sample = int(np.clip(_ROWS_TO_READ / rows_a_point, _FEWEST_POINTS, _MOST_POINTS))
    rows: dict[str, Any] = {"hooks": hook, "pool": pool, "sample": sample}
    if len(whole.select(**rows).as_analysed()) < 2:
        return None
    table = transcript.run("analyze pca", datasets=[whole.name], tokens=pool is None, color=color, **rows).table
    unfiltered = transcript.some_rows(whole.name, **rows | {"sample": COLOR_SAMPLE}).frame([color])
    coloring = Coloring.of(color, table["color" if "color" in table else color], unfiltered[color])
    return {"points": plane(table, hook), "coloring": vars(coloring), "unit": pool or "token"}
