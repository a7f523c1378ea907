"""`plot`: the figure that suits a result's kind."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from actstore.drafts import replacing
from actstore.errors import UsageError, flag, listing
from actstore.options import Location, checked
from actstore.plots import (
    attention,
    classifying,
    control,
    curves,
    features,
    geometry,
    heads,
    maps,
    pages,
    similarity,
    transfer,
)
from actstore.plots.labels import labels_of
from actstore.plots.style import Figure, look
from actstore.results import FIGURE_SUFFIXES, Result, check_suffix

Draw = Callable[[pd.DataFrame, Mapping[str, Any]], Figure]  # from a result's table and its details


def _of_table(draw: Callable[[pd.DataFrame], Figure]) -> Draw:
    return lambda table, details: draw(table)


def _of_details(draw: Callable[..., Figure], *names: str) -> Draw:
    def drawn(table: pd.DataFrame, details: Mapping[str, Any]) -> Figure:
        if names[0] not in details:
            raise UsageError(
                f"That figure needs values that a saved table does not have. Draw it with {flag('plot')} when you run "
                "the analysis."
            )
        return draw(*(details[name] for name in names))

    return drawn


def _with_exact_tokens(draw: Callable[[pd.DataFrame], Figure]) -> Draw:
    """The table has a replacement character where a token is only part of a character. The details have its bytes."""

    def drawn(table: pd.DataFrame, details: Mapping[str, Any]) -> Figure:
        if "tokens" in details:
            table = table.assign(query_token=pd.Series(details["tokens"], dtype=object)[table["query"]].to_numpy())
        return draw(table)

    return drawn


_POSITION = {name: _of_details(getattr(geometry, name), "parts") for name in ("spiral", "gram", "spectrum", "dct")}
_MAPS = ("tsne", "pca")

# The figures of each kind of result. The first is the default.
FIGURES: dict[str, dict[str, Draw]] = {
    "tsne": {"map": _of_table(maps.tsne)},
    "pca": {"map": _of_table(maps.pca)},
    "norms": {"layers": _of_table(curves.norms)},
    "similarity": {"heatmap": _of_table(similarity.heatmap), "differences": _of_table(similarity.differences)},
    "features": {"frequencies": _of_table(features.frequencies)},
    "cosine": {"layers": _of_table(curves.cosine)},
    "spectrum": {"spectrum": _of_table(curves.spectrum)},
    "reconstruction": {
        "auto": _of_table(curves.reconstruction),
        "layers": _of_table(curves.reconstruction_by_layer),
        "k": _of_table(curves.reconstruction_by_k),
    },
    "geometry": {**_POSITION, "measures": _of_table(geometry.measures)},
    "contexts": {
        "gram": _of_details(geometry.context_gram, "context", "groups"),
        "measures": _of_table(geometry.context_cosines),
    },
    "heads": {"heatmap": _of_table(attention.head_scores)},
    "attention": {"heatmap": _with_exact_tokens(attention.heatmap), "lines": _with_exact_tokens(attention.lines)},
    "sweep": {"curves": _of_table(control.sweep)},
    "probe": {"layers": _of_table(classifying.probe), "transfer": _of_table(transfer.matrix)},
    "classify": {
        "roc": lambda table, details: classifying.separation(table, details.get("roc")),
        "transfer": _of_table(transfer.matrix),
    },
    "scores": {"histogram": _of_table(classifying.scores)},
}

# Only for a table that holds no kind: one from a .csv or .json file, from release 1.0.0, or made by the user.
# The first match wins. The kinds that can hold columns with any name of the user's come first.
_PLACE = {"model", "hook", "site", "layer", "depth"}
_COLUMNS_OF_KINDS = {
    "query": {"sequence", "position", "token", "token_id", "document"},
    "pca": {*_PLACE, "x", "y", "text", "explained_x"},
    "tsne": {*_PLACE, "x", "y", "text"},
    "norms": {*_PLACE, "median", "largest"},
    "similarity": {*_PLACE, "other_hook", "cka"},
    "features": {*_PLACE, "feature", "frequency"},
    "cosine": {*_PLACE, "cosine"},
    "spectrum": {*_PLACE, "singular_value"},
    "reconstruction": {*_PLACE, "k", "accuracy"},
    "geometry": {*_PLACE, "stable_rank"},
    "contexts": {*_PLACE, "within", "between"},
    "heads": {"layer", "head", "induction"},
    "attention": {"layer", "head", "query", "key", "weight"},
    "sweep": {*_PLACE, "coefficient", "recommended"},
    "probe": {*_PLACE, "majority"},
    "classify": {*_PLACE, "auc"},
    "scores": {*_PLACE, "score", "dataset"},
}


@checked
def plot(
    results: Result | Location | Sequence[Result | Location] | Mapping[str, Result],
    *,
    output: Location | None = None,
    figure: str | None = None,
) -> Figure:
    """Draw one result, or several results of the same kind in one figure.

    They are labelled by what differs between the commands that made them. If they come from different models, layers
    are shown by relative depth, from 0 to 1. In Python it returns a matplotlib figure.

    Args:
        results: Files that were saved with -o. In Python, also results, or a dict that maps labels to results.
        output: The .png, .svg, .pdf or .html file to write. For a t-SNE or PCA map, .html shows each point's text.
        figure: The figure to draw, if this kind of result has several.

    Examples:
        actstore analyze cosine acts stories -o stories.parquet
        actstore plot stories.parquet -o cosine.png
    """
    suffix = None if output is None else check_suffix(output, FIGURE_SUFFIXES)
    kind, table, details = _joined(results)
    figures = FIGURES[kind]
    if heads.has_heads(kind, table):
        figures = {"heads": _of_table(functools.partial(heads.heatmap, kind)), **figures}
    if figure is None and "transfer" in figures and transfer.is_transfer(table):
        figure = "transfer"
    figure = figure or ("measures" if "measures" in figures and not details else next(iter(figures)))
    if figure not in figures:
        raise UsageError(f"A {kind} result has no figure {figure!r}. Choose from {listing(figures)}.")

    def draw() -> Figure:
        with look():
            return figures[figure](table, details)

    drawn = draw()
    if output is not None and suffix is not None:
        if suffix != ".html":
            content = drawn.encoded(suffix[1:])
        else:
            shown = {"map": maps.map_data(table)} if kind in _MAPS else {"image": pages.image(draw)}
            content = pages.render("figure.html", title=f"actstore: {kind}", **shown)
        with replacing(output) as draft:
            draft.write_bytes(content)
    return drawn


def _joined(results: Any) -> tuple[str, pd.DataFrame, Mapping[str, Any]]:
    """The kind of the results and one table of them. `source` tells apart those that their own columns do not."""
    items = list(results.values()) if isinstance(results, Mapping) else results
    if not isinstance(items, list | tuple):
        items = [items]
    if not items or not all(isinstance(item, Result | str | Path) for item in items):
        raise UsageError(f"Expected results or their files, not {results!r:.80}. Pass what an analysis returned.")
    loaded = [item if isinstance(item, Result) else Result.load(item) for item in items]
    if isinstance(results, Mapping):
        labels = list(map(str, results))
    else:
        files = [item for item in items if not isinstance(item, Result)]
        by_file = [[Path(file).stem for file in files], list(map(str, files))]
        labels = labels_of(loaded, by_file if len(files) == len(items) else [])
    kinds = list(dict.fromkeys(map(_kind, loaded, items)))
    if len(kinds) > 1:
        raise UsageError(f"These results are of several kinds: {listing(kinds)}. Plot one kind at a time.")
    tables = [result.table.assign(source=label) for result, label in zip(loaded, labels, strict=True)]
    table = pd.concat(tables, ignore_index=True)
    naming = [name for name in ("model", "dataset", "fit", "test", "vector", "hook", "k") if name in table]
    clash = table.groupby(naming, dropna=False)["source"].nunique().max() > 1
    if not (clash or isinstance(results, Mapping) or kinds[0] in _MAPS):
        table = table.drop(columns="source")
    return kinds[0], table, loaded[0].details if len(loaded) == 1 else {}


def _kind(result: Result, given: Result | str | Path) -> str:
    guesses = (kind for kind, columns in _COLUMNS_OF_KINDS.items() if columns <= set(result.table.columns))
    kind = result.kind or next(guesses, None)
    if kind not in FIGURES or not len(result):
        label = given if not isinstance(given, Result) else f"this result of {result.made_by.get('command', 'yours')}"
        raise UsageError(f"There is no figure for {label}. Plot a result of analyze, sweep, classify or probe.")
    return kind
