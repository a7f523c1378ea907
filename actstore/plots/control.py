"""Figures of steering and classification."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import LogFormatter

from actstore.plots.curves import draw_by_site, measures, series_names, series_title
from actstore.plots.style import COLORS, Figure, label_axes, legend, ordered_color, panels, series_style, short
from actstore.stats import Floats


def sweep(table: pd.DataFrame) -> Figure:
    table = table.assign(place=table["hook"].map(short))
    names = series_names(table, ["place"]).replace("", table["place"].iloc[0])
    figure, (rates, fluency, both) = panels(3)
    lines = {}
    for index, (name, line) in enumerate(table.sort_values("coefficient", kind="stable").groupby(names, sort=False)):
        style, x = series_style(index), line["coefficient"]
        for axes, value, bounds in ((rates, "feature_rate", "rate"), (fluency, "perplexity", "perplexity")):
            (lines[name],) = axes.plot(x, line[value], **style)
            axes.fill_between(x, line[f"{bounds}_low"], line[f"{bounds}_high"], color=style["color"], alpha=0.12, lw=0)
        both.plot(line["perplexity"], line["feature_rate"], **style)
    if len(best := table[table["recommended"]]):
        (lines["recommended"],) = both.plot(best["perplexity"], best["feature_rate"], "ko", markersize=11, mfc="none")
    rates.set(xlabel="Coefficient", ylabel="Feature rate (95% interval)", ylim=(-0.06, 1.06))
    fluency.set(xlabel="Coefficient", ylabel="Perplexity (95% interval)", yscale="log")
    both.set(xlabel="Perplexity", ylabel="Feature rate", xscale="log", ylim=(-0.06, 1.06))
    for axis in (fluency.yaxis, both.xaxis):
        axis.set_major_formatter(LogFormatter())
        axis.set_minor_formatter(LogFormatter(minor_thresholds=(1.5, 0.5)))
    legend(figure, lines.values(), list(lines), series_title(table, ["place"]).replace("Dataset", "Hook"))
    return figure


def separation(table: pd.DataFrame, curves: Mapping[str, Floats] | None) -> Figure:
    """The AUC by layer, and beside it the ROC curves, which a saved result does not hold."""
    if not curves:
        figure, (by_layer,) = measures(table, {"auc": "ROC AUC"})
        _end_at_one(by_layer)
        return figure
    figure, (*others, roc) = panels(min(len(table), 2), (3.0, 2.8))
    for by_layer in others:
        sites, heading = draw_by_site(by_layer, table, "auc")
        by_layer.set_ylabel("ROC AUC")
        _end_at_one(by_layer)
        if len(sites) > 1:
            by_layer.legend(sites.values(), list(sites), title=heading)
    roc.plot([0, 1], [0, 1], color="0.7", linestyle=":")
    roc.set(xlabel="False positive rate", ylabel="True positive rate", aspect="equal")
    best = table.nlargest(13, "auc").sort_index()
    lines = [roc.plot(*curves[hook], color=ordered_color(i, len(best)))[0] for i, hook in enumerate(best["hook"])]
    labels = [f"{short(hook)}: {auc:.3f}" for hook, auc in zip(best["hook"], best["auc"], strict=True)]
    legend(figure, lines, labels, "AUC" if len(best) == len(table) else "The highest AUCs")
    return figure


def scores(table: pd.DataFrame) -> Figure:
    names, bars = series_names(table), dict[str, Artist]()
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
    legend(figure, bars.values(), list(bars), series_title(table))
    return figure


def probe(table: pd.DataFrame) -> Figure:
    figure, (accuracy, auc) = measures(table, {"accuracy": "Held-out accuracy", "auc": "Held-out ROC AUC"})
    for majority in table["majority"].unique():
        _draw_baseline(accuracy, majority, "most common class")
    _draw_baseline(auc, 0.5, "chance")
    _end_at_one(accuracy)
    _end_at_one(auc)
    return figure


def _draw_baseline(axes: Axes, value: float, label: str) -> None:
    axes.axhline(value, color="0.5", linestyle=":")
    axes.text(0.99, value, label, color="0.4", ha="right", va="bottom", transform=axes.get_yaxis_transform())
    axes.set_ylim(min(axes.get_ylim()[0], value - 0.03), None)


def _end_at_one(axes: Axes) -> None:
    """No score is above 1, so no tick should be."""
    low = min(axes.get_ylim()[0], 0.9)
    axes.set_ylim(low, 1 + 0.04 * (1 - low))
