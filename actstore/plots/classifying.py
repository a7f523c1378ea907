"""Figures of scores, and of how well a vector or a probe separates classes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from actstore.plots.colorings import COLORS
from actstore.plots.curves import draw_by_site, measures, series_names, series_title
from actstore.plots.style import Figure, label_axes, legend, ordered_color, panels, short
from actstore.stats import Floats

_MOST_CURVES = 13


def _shown(table: pd.DataFrame, name: str) -> str:
    """The column of a measure: its own or, if no row was held out, that of the training texts."""
    training = f"training_{name}"
    return training if training in table and table[name].isna().all() and table[training].notna().any() else name


def _label(column: str, words: str, held_out: str = "{}") -> str:
    return f"{words} on the training texts" if column.startswith("training_") else held_out.format(words)


def _as_numbers(table: pd.DataFrame) -> pd.DataFrame:
    """A column that is empty throughout comes back from JSON without a type."""
    names = [name for name in table if name.removeprefix("training_").startswith(("auc", "accuracy", "r2"))]
    return table.astype(dict.fromkeys(names, float))


def separation(table: pd.DataFrame, curves: Mapping[Any, Floats] | None) -> Figure:
    """The AUC by layer, and beside it the ROC curves, which a saved result does not hold."""
    table = _as_numbers(table)
    column = _shown(table, "auc")
    label = _label(column, "ROC AUC")
    if not curves:
        figure, (by_layer,) = measures(table, {column: label})
        _end_at_one(by_layer)
        return figure
    figure, (*others, roc) = panels(min(table["hook"].nunique(), 2), (3.0, 2.8))
    for by_layer in others:
        sites, heading = draw_by_site(by_layer, table, column)
        by_layer.set_ylabel(label)
        _end_at_one(by_layer)
        if len(sites) > 1:
            by_layer.legend(sites.values(), list(sites), title=heading)
    roc.plot([0, 1], [0, 1], color="0.7", linestyle=":")
    roc.set(xlabel="False positive rate", ylabel="True positive rate", aspect="equal")
    best = table.dropna(subset=column).nlargest(_MOST_CURVES, column).sort_index()
    lines, labels = [], []
    for index, line in enumerate(best.to_dict("records")):
        is_alone = line["hook"] in curves
        curve = curves[line["hook"] if is_alone else (line["dataset"], line["hook"])]
        lines += roc.plot(*curve, color=ordered_color(index, len(best)))
        labels.append(("" if is_alone else f"{line['dataset']}, ") + f"{short(line['hook'])}: {line[column]:.3f}")
    legend(figure, lines, labels, _label(column, "AUC" if len(best) == len(table) else "The highest AUCs"))
    return figure


def scores(table: pd.DataFrame) -> Figure:
    naming = table[[name for name in ("source", "model", "dataset") if name in table]]  # the others may be the user's
    names = series_names(naming)
    bars: dict[str, Artist] = {}
    figure, axes = panels(table["hook"].nunique(), (2.7, 2.0))
    for one, (hook, rows) in zip(axes, table.groupby("hook", sort=False), strict=True):
        edges = np.histogram_bin_edges(rows["score"], 30)
        for index, (name, some) in enumerate(rows.groupby(names, sort=False)):
            counts = np.histogram(some["score"], edges)[0]
            bars[name] = one.stairs(counts, edges, fill=True, alpha=0.55, color=COLORS[index % len(COLORS)])
        if "threshold" in rows:
            bars["threshold"] = one.axvline(rows["threshold"].iloc[0], color="black", linestyle="--")
        one.set_title(short(hook))
    label_axes(figure, axes, "Score", "Texts")
    legend(figure, bars.values(), list(bars), series_title(naming))
    return figure


def probe(table: pd.DataFrame) -> Figure:
    table = _as_numbers(table)
    if "test" in table and table["test"].notna().any():
        table = table.assign(test=table["test"].fillna("cross-validated"))
    words = {"r2": "R²"} if "r2" in table else {"accuracy": "accuracy", "auc": "ROC AUC"}
    columns = {_shown(table, name): word for name, word in words.items()}
    figure, axes = measures(table, {name: _label(name, word, "Held-out {}") for name, word in columns.items()})
    if "r2" in table:
        _draw_baseline(axes[0], 0, "the mean")
    else:
        for majority in table["majority"].unique():
            _draw_baseline(axes[0], majority, "most common class")
        _draw_baseline(axes[1], 0.5, "chance")
    for one in axes:
        _end_at_one(one)
    return figure


def _draw_baseline(axes: Axes, value: float, label: str) -> None:
    axes.axhline(value, color="0.5", linestyle=":")
    axes.text(0.99, value, label, color="0.4", ha="right", va="bottom", transform=axes.get_yaxis_transform())
    axes.set_ylim(min(axes.get_ylim()[0], value - 0.03), None)


def _end_at_one(axes: Axes) -> None:
    """No score is above 1, so no tick should be."""
    low = min(axes.get_ylim()[0], 0.9)
    axes.set_ylim(low, 1 + 0.04 * (1 - low))
