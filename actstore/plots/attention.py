"""Pictures of attention heads."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from actstore.analyze import SCORES, TERMS
from actstore.plots.colorings import COLORS
from actstore.plots.style import Figure, panels, text
from actstore.printing import shown_token
from actstore.stats import Floats

_MOST_LABELS = 48
_FAINTEST = 0.02


def _groups(table: pd.DataFrame, *more: str) -> list[tuple[tuple[object, ...], pd.DataFrame]]:
    keys = [name for name in ("source", "model") if name in table and table[name].nunique() > 1]
    return list(table.groupby([*keys, *more], sort=False)) if keys or more else [((), table)]


def head_scores(table: pd.DataFrame) -> Figure:
    models = _groups(table)
    figure, axes = panels(len(SCORES) * len(models), (3.0, 2.9), len(SCORES))
    for one, (key, rows, score) in zip(axes, [(*model, score) for model in models for score in SCORES], strict=True):
        image = one.imshow(rows.pivot(index="layer", columns="head", values=score), vmin=0, vmax=1, aspect="auto")
        one.set(title=", ".join([*map(text, key), score.replace("_", " ").capitalize()]), xlabel="Head", ylabel="Layer")
        one.locator_params(integer=True, nbins=12)
    figure.colorbar(image, ax=axes, label="Mean attention")
    return figure


def _heads(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    return {
        ", ".join([*map(text, key[:-2]), f"Head {key[-2]}.{key[-1]}"]): rows
        for key, rows in _groups(table, "layer", "head")
    }


def _tokens(rows: pd.DataFrame) -> list[str]:
    tokens = rows.drop_duplicates("query")["query_token"]
    return [text(shown_token(token)[1:-1] if isinstance(token, bytes) else token, 16) for token in tokens]


def _matrix(rows: pd.DataFrame, value: str) -> Floats:
    return np.asarray(rows.pivot(index="query", columns="key", values=value))


def _label(axes: Axes, title: str, tokens: list[str]) -> None:
    axes.set(title=title, xlabel="Key", ylabel="Query")
    if len(tokens) <= _MOST_LABELS:
        axes.set_xticks(range(len(tokens)), tokens, rotation=90, fontsize=7)
        axes.set_yticks(range(len(tokens)), tokens, fontsize=7)


def _side(table: pd.DataFrame) -> float:
    count = int(table["query"].max()) + 1
    return max(2.8, 1.2 + 0.115 * count) if count <= _MOST_LABELS else 3.2


def heatmap(table: pd.DataFrame) -> Figure:
    """The weights; or if the scores were split, a row for each head: its scores and their four terms."""
    heads = _heads(table)
    side = _side(table)
    if "score" not in table:
        figure, axes = panels(len(heads), (side + 0.3, side), 3)
        for one, (title, rows) in zip(axes, heads.items(), strict=True):
            image = one.imshow(_matrix(rows, "weight"), cmap="Blues", vmin=0, vmax=1)
            _label(one, title, _tokens(rows))
        figure.colorbar(image, ax=axes, label="Attention", shrink=0.8)
        return figure
    values = ("score", *TERMS)
    figure = Figure((side * len(values), side * len(heads)), layout="constrained")
    for row, (title, rows) in zip(figure.subplots(len(heads), len(values), squeeze=False), heads.items(), strict=True):
        # The softmax ignores what a query adds to all its keys, which would drown the pattern.
        matrices = [_matrix(rows, value) for value in values]
        matrices = [matrix - np.nanmean(matrix, axis=1, keepdims=True) for matrix in matrices]
        limit = np.nanquantile(np.abs(matrices), 0.995) or 1
        for one, value, matrix in zip(row, values, matrices, strict=True):
            image = one.imshow(matrix, cmap="RdBu_r", vmin=-limit, vmax=limit)
            _label(one, f"{title}: {value.replace('_', ' × ')}", _tokens(rows))
        figure.colorbar(image, ax=list(row), label="Score minus its query's mean", shrink=0.8)
    return figure


def lines(table: pd.DataFrame) -> Figure:
    heads = _heads(table)
    figure, axes = panels(len(heads), (2.6, _side(table)))
    for one, (title, rows) in zip(axes, heads.items(), strict=True):
        tokens = _tokens(rows)
        strong = rows[rows["weight"] > _FAINTEST]
        segments = [[(0, query), (1, key)] for query, key in zip(strong["query"], strong["key"], strict=True)]
        one.add_collection(LineCollection(segments, colors=COLORS[0], alpha=strong["weight"].clip(0, 1).to_numpy()))
        one.set(title=title, xlim=(0, 1), ylim=(len(tokens) - 0.5, -0.5))
        one.set_xticks([0, 1], ["Query", "Key"])
        if len(tokens) <= _MOST_LABELS:
            one.set_yticks(range(len(tokens)), tokens, fontsize=7)
        one.tick_params(length=0, labelright=True)
        one.spines[:].set_visible(False)
    return figure
