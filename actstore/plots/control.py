"""Figures of steering and classification."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import LogFormatter

from actstore.hooks import describe_hooks, head_of
from actstore.plots.colorings import COLORS
from actstore.plots.curves import draw_by_site, measures, series_names, series_title
from actstore.plots.style import Figure, label_axes, legend, ordered_color, panels, series_style, short
from actstore.stats import Floats

_LABELS = {
    "preference_change": "Preference change",
    "rate_change": "Rate change",
    "preference": "Preference",
    "feature_rate": "Feature rate",
    "perplexity": "Perplexity",
    "kl": "KL divergence on neutral text",
}


def sweep(table: pd.DataFrame) -> Figure:
    """A row for each effect: its paired change and its cost over the coefficients, and the one against the other."""
    table = table.assign(
        place=table["hook"].map(_place), control=table.get("control", False), direction=table.get("direction", 0)
    )
    rate = "rate_change" if "rate_change" in table else "feature_rate"  # a result of 1.x has only the rate
    preference = "preference_change" if "preference_change" in table else "preference"
    views = []
    for effect, cost in ((preference, "kl"), (rate, "perplexity")):
        if effect in table:
            views.append(("coefficient", effect))
        if effect in table and cost in table:
            views += [("coefficient", cost), (cost, effect)]
    if "kl" in table and preference not in table:
        views += [("coefficient", "kl"), ("kl", rate)]
    figure, axes = panels(len(views), most=3)
    lines: dict[str, Artist] = {}
    for one, (x, y) in zip(axes, views, strict=True):
        lines |= _draw_sweep(one, table, x, y)
    legend(figure, lines.values(), list(lines), series_title(table, ["place"]).replace("Dataset", "Hook"))
    return figure


def _place(joined: str) -> str:
    hooks = joined.split(",")
    if len(hooks) == 1:
        return short(joined)
    return f"{len(hooks)} heads" if all(head_of(hook) is not None for hook in hooks) else describe_hooks(hooks)


def _draw_sweep(axes: Axes, table: pd.DataFrame, x: str, y: str) -> dict[str, Artist]:
    names = series_names(table, ["place"]).replace("", table["place"].iloc[0])
    lines: dict[str, Artist] = {}
    low, high = (f"{y.removeprefix('feature_')}_{end}" for end in ("low", "high"))
    if y.endswith("_change"):
        axes.axhline(0, color="0.7", lw=0.8)
    for index, (name, rows) in enumerate(table.sort_values("coefficient", kind="stable").groupby(names, sort=False)):
        style = series_style(index)
        ours = rows[~rows["control"]]
        (lines[name],) = axes.plot(ours[x], ours[y], **style)
        if x == "coefficient":
            axes.fill_between(ours[x], ours[low], ours[high], color=style["color"], alpha=0.12, lw=0)
        else:
            axes.vlines(ours[x], ours[low], ours[high], color=style["color"], alpha=0.35, lw=1)
        for _, random in rows[rows["control"]].groupby("direction", dropna=False):
            axes.plot(random[x], random[y], ":", color=style["color"], marker=style["marker"], mfc="none", alpha=0.7)
    if table["control"].any():
        lines["random direction"] = Line2D([], [], color="0.4", linestyle=":", marker="o", mfc="none")
    if x != "coefficient" and len(best := table[table["recommended"]]):
        (lines["recommended"],) = axes.plot(best[x], best[y], "ko", markersize=11, mfc="none")
    axes.set(
        xlabel=_LABELS.get(x, "Coefficient"), ylabel=f"{_LABELS[y]} (95% interval)".replace(" on neutral text", "")
    )
    for name, axis, draw_line in ((x, axes.xaxis, axes.axvline), (y, axes.yaxis, axes.axhline)):
        if name == "perplexity":
            axes.set(**{f"{axis.axis_name}scale": "log"})
            axis.set_major_formatter(LogFormatter())
            axis.set_minor_formatter(LogFormatter(minor_thresholds=(1.5, 0.5)))
            for natural in table.get("feature_perplexity", pd.Series()).dropna().unique():
                lines["the feature's own texts"] = draw_line(natural, color="0.5", linestyle="--", lw=1)
    return lines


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
