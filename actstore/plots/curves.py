"""Figures whose lines run over layers, components or singular values. Several models share relative depth."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from actstore.analyze import unnumbered
from actstore.hooks import head_of
from actstore.plots.style import Figure, label_axes, legend, ordered_color, panels, series_style, short, text

_NAMING = ("source", "model", "dataset", "fit", "test", "vector")
_ACCURACY = "Reconstruction accuracy"


def _varying(table: pd.DataFrame, more: Sequence[str]) -> list[str]:
    return [name for name in (*_NAMING, *more) if name in table and table[name].nunique() > 1]


def _with_plain_names(table: pd.DataFrame) -> pd.DataFrame:
    has_models = "dataset" in table and table["model"].nunique() > 1
    return table.assign(dataset=unnumbered(table)) if has_models else table


def series_names(table: pd.DataFrame, more: Sequence[str] = ()) -> pd.Series:
    """The label of each row's line: its values in those naming columns, and those of `more`, that vary."""
    table = _with_plain_names(table)
    prefixes = {"fit": "fit: ", "k": "k = "}
    parts = [prefixes.get(name, "") + table[name].astype(str) for name in _varying(table, more)]
    if not parts:
        return table.get("dataset", pd.Series("", table.index)).astype(str)
    return parts[0].str.cat(parts[1:], sep=", ") if len(parts) > 1 else parts[0]


def series_title(table: pd.DataFrame, more: Sequence[str] = ()) -> str:
    """The title of a legend of `series_names`."""
    table = _with_plain_names(table)
    words = {"source": "result", "fit": "fitted dataset", "k": "components", "stream": "site", "place": "hook"}
    return ", ".join(words.get(name, name) for name in _varying(table, more) or ["dataset"]).capitalize()


def along_layers(table: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    """The table with `x` and `stream`, and the label of x. Block 0's input opens the line of the blocks' outputs."""
    inputs = table["site"] == "resid_pre"
    opens = inputs & (table["site"] == "resid_post").any() & (table.loc[inputs, "layer"] == 0).all()
    stream = table["site"].mask(opens, "resid_post")
    if table["model"].nunique() > 1 or table["layer"].isna().any():
        return table.assign(x=table["depth"], stream=stream), "Relative depth"
    return table.assign(x=table["layer"].mask(opens, -1).astype(int), stream=stream), "Layer"


def _layer_tick(x: float, _: object) -> str:
    if x == -1:
        return "in"
    return f"{x:g}" if x >= 0 else ""


def mark_layers(axes: Axes, label: str) -> None:
    if label == "Layer":
        axes.xaxis.set_major_locator(MaxNLocator(14 if axes.bbox.width > 330 else 7, integer=True, min_n_ticks=1))
        low, high = axes.get_xlim()
        if low < -1 and high < 16:  # in a deeper model, the input's label would run into block 0's
            axes.set_xticks([-1, *(x for x in axes.get_xticks() if 0 <= x <= high)])
        axes.xaxis.set_major_formatter(FuncFormatter(_layer_tick))
    axes.grid(alpha=0.25)


def draw_by_site(axes: Axes, table: pd.DataFrame, value: str) -> tuple[dict[str, Any], str]:
    """One panel, with a line for each series and site, and error bars if the table has intervals.

    Returns the lines by name, and the title of their legend.
    """
    table, label = along_layers(table)
    names = series_names(table, ["stream"])
    lines = {}
    for index, (name, line) in enumerate(table.sort_values("x", kind="stable").groupby(names, sort=False)):
        (lines[name],) = axes.plot(line["x"], line[value], **series_style(index))
        if f"{value}_low" in line:
            color = series_style(index)["color"]
            axes.vlines(line["x"], line[f"{value}_low"], line[f"{value}_high"], color=color, alpha=0.6, lw=1)
    axes.set_xlabel(label)
    mark_layers(axes, label)
    return lines, series_title(table, ["stream"])


def by_layer(table: pd.DataFrame, value: str, label: str, more: Sequence[str] = ()) -> Figure:
    """A panel for each site, or if there is one series, a line for each site."""
    table, x_label = along_layers(table)
    names = series_names(table, more)
    panel = table["stream"]
    heading = series_title(table, more)
    if names.nunique() == 1:
        names, panel, heading = panel, names, "Site"
    figure, axes = panels(panel.nunique(), (3.3, 2.5), 3, sharey=True)
    order = list(names.unique())
    lines = {}
    for one, (title, rows) in zip(axes, table.groupby(panel, sort=False), strict=True):
        for name, line in rows.sort_values("x").groupby(names, sort=False):
            (lines[name],) = one.plot(line["x"], line[value], **series_style(order.index(name)))
        one.set_title(text(title))
        mark_layers(one, x_label)
    label_axes(figure, axes, x_label, label)
    legend(figure, [lines[name] for name in order], order, heading)
    return figure


def cosine(table: pd.DataFrame) -> Figure:
    return by_layer(table, "cosine", "Mean pairwise cosine")


def norms(table: pd.DataFrame) -> Figure:
    shown = ["median", "p99", "largest"]
    lines = table.melt([name for name in table if name not in shown], shown, "statistic", "norm")
    figure = by_layer(lines.replace({"statistic": {"p99": "99th percentile"}}), "norm", "Row length", ["statistic"])
    if (table["median"] > 0).all():
        figure.axes[0].set_yscale("log")
    return figure


def _by_hook(table: pd.DataFrame, x: str, y: str, labels: tuple[str, str], **scales: str) -> Figure:
    """A panel for each hook; or if there is one series, or several models, a panel for each series."""
    names = series_names(table)
    by_series = (names.nunique() == 1 and table["hook"].nunique() > 1) or table["model"].nunique() > 1
    hooks = table["hook"].map(short)
    if table["model"].nunique() > 1:
        heads = table["hook"].map(lambda hook: "" if head_of(hook) is None else f" head {head_of(hook)}")
        hooks = table["site"] + heads + table["depth"].map(" at depth {:.2f}".format)
    panel, names = (names.map(text), hooks) if by_series else (hooks, names)
    ranked = names[table["depth"].sort_values(kind="stable").index] if by_series else names
    order = list(ranked.unique())
    lines = {}
    figure, axes = panels(panel.nunique(), (2.8, 2.3), sharex=True, sharey=by_series, subplot_kw=scales)
    in_order = table if by_series else table.sort_values("depth", kind="stable")
    for one, (title, rows) in zip(axes, in_order.groupby(panel, sort=False), strict=True):
        for name, line in rows.groupby(names, sort=False):
            index = order.index(name)
            style = {"color": ordered_color(index, len(order))} if by_series else series_style(index)
            every = None if len(line) <= 12 else (0.04 * index % 0.3, 0.3)
            (lines[name],) = one.plot(line[x], line[y], markevery=every, **style)
        one.set_title(title)
        one.grid(alpha=0.25)
    label_axes(figure, axes, *labels)
    legend(figure, [lines[name] for name in order], order, "Hook" if by_series else series_title(table))
    return figure


def spectrum(table: pd.DataFrame) -> Figure:
    largest = table.groupby([series_names(table), table["hook"]])["singular_value"].transform("max")
    table = table[(table["singular_value"] > 1e-5 * largest) | (table["index"] == 0)]  # the rest is rounding
    # On a linear axis, the few leading values that matter most would be squeezed against the edge.
    labels = ("Rank, from the largest", "Singular value")
    if "rows" in table and table["rows"].nunique() > 1:  # a singular value grows with the root of the count
        table = table.assign(singular_value=table["singular_value"] / table["rows"] ** 0.5)
        labels = (labels[0], "Singular value / √rows")
    figure = _by_hook(
        table.assign(rank=table["index"] + 1), "rank", "singular_value", labels, xscale="log", yscale="log"
    )
    figure.axes[0].xaxis.set_major_formatter("{x:g}")
    figure.axes[0].xaxis.set_minor_formatter(NullFormatter())
    return figure


def reconstruction_by_layer(table: pd.DataFrame) -> Figure:
    figure = by_layer(table, "accuracy", _ACCURACY, ["k"])
    if table["k"].nunique() == 1:
        figure.suptitle(f"k = {table['k'].iloc[0]}", fontsize="medium")
    return figure


def reconstruction_by_k(table: pd.DataFrame) -> Figure:
    scale = "log" if table["k"].max() > 30 * table["k"].min() else "linear"
    figure = _by_hook(table, "k", "accuracy", ("Components, k", _ACCURACY), xscale=scale)
    if scale == "linear":
        figure.axes[0].xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return figure


def reconstruction(table: pd.DataFrame) -> Figure:
    over_k = table["k"].nunique() > 3 or (table["hook"].nunique() == 1 and table["k"].nunique() > 1)
    return reconstruction_by_k(table) if over_k else reconstruction_by_layer(table)


def measures(table: pd.DataFrame, labels: dict[str, str]) -> tuple[Figure, list[Axes]]:
    """A panel for each of some columns, over the layers."""
    figure, axes = panels(len(labels), (3.1, 2.4), 3)
    for one, (value, label) in zip(axes, labels.items(), strict=True):
        lines, heading = draw_by_site(one, table, value)
        one.set_ylabel(label)
    if len(lines) > 1:
        legend(figure, lines.values(), list(lines), heading)
    return figure, axes
