"""The figure of a sweep."""

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import LogFormatter

from actstore.hooks import describe_hooks, head_of
from actstore.plots.curves import series_names, series_title
from actstore.plots.style import Figure, legend, panels, series_style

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
    are_heads = len(hooks) > 1 and all(head_of(hook) is not None for hook in hooks)
    return f"{len(hooks)} heads" if are_heads else describe_hooks(hooks)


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
        xlabel=_LABELS.get(x, "Coefficient"), ylabel=f"{_LABELS[y]}\n(95% interval)".replace(" on neutral text", "")
    )
    for name, axis, draw_line in ((x, axes.xaxis, axes.axvline), (y, axes.yaxis, axes.axhline)):
        if name == "perplexity":
            axes.set(**{f"{axis.axis_name}scale": "log"})
            axis.set_major_formatter(LogFormatter())
            axis.set_minor_formatter(LogFormatter(minor_thresholds=(1.5, 0.5)))
            for natural in table.get("feature_perplexity", pd.Series()).dropna().unique():
                lines["the feature's own texts"] = draw_line(natural, color="0.5", linestyle="--", lw=1)
    return lines
