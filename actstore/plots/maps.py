"""t-SNE and PCA maps: a panel for each hook, and the data of the page that shows a point's text."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from actstore.plots.style import COLORS, Figure, label_axes, legend, ordered_color, panels, series_style, short, text

MOST_CLASSES = 24
_SHOWN_CHARACTERS = 600


def classes(values: pd.Series) -> tuple[list[int], list[str], list[str] | None]:
    """Each point's class, the classes' names, and their colours if they have an order.

    Many numbers become ranges, and of many other values the rarest become one class.
    """
    from matplotlib.colors import to_hex

    if pd.api.types.is_numeric_dtype(values) and values.nunique() > len(COLORS):
        ranges = pd.qcut(values.astype(float), len(COLORS), duplicates="drop", labels=False)
        bounds = values.groupby(ranges).agg(["min", "max"])
        names = [f"{low:.4g} to {high:.4g}" if low < high else f"{low:.4g}" for low, high in bounds.to_numpy()]
        colors = [to_hex(ordered_color(index, len(names))) for index in range(len(names))]
        codes = bounds.index.get_indexer(ranges)
        if (codes < 0).any():
            codes, names, colors = np.where(codes < 0, len(names), codes), [*names, "(none)"], [*colors, "#999999"]
        return codes.tolist(), names, colors
    named = values.astype(object).where(values.notna(), "(none)").astype(str)
    if named.nunique() > MOST_CLASSES:
        named = named.where(named.isin(named.value_counts().index[: MOST_CLASSES - 1]), "(others)")
    codes, distinct = pd.factorize(named)
    return codes.tolist(), list(distinct), None


def _maps(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Each map by its title. Maps of several results lie in planes of their own."""
    keys = [name for name in ("source", "model") if name in table and table[name].nunique() > 1]
    return {
        ", ".join([*map(str, key[:-1]), short(key[-1]).replace(r"\$", "$")]): rows
        for key, rows in table.groupby([*keys, "hook"], sort=False)
    }


def color_name(table: pd.DataFrame) -> str:
    """The column that `color` is a copy of."""
    if "color" not in table:
        return "Dataset"
    return next((str(name) for name in table if name != "color" and table[name].equals(table["color"])), "Colour")


def tsne(table: pd.DataFrame) -> Figure:
    figure, axes = _scatter(table)
    for one in axes:
        one.set(xticks=[], yticks=[])
    label_axes(figure, axes, "t-SNE 1", "t-SNE 2")
    return figure


def pca(table: pd.DataFrame) -> Figure:
    figure, axes = _scatter(table)
    for one, rows in zip(axes, _maps(table).values(), strict=True):
        first, second = rows[["explained_x", "explained_y"]].iloc[0]
        one.set(xlabel=f"PC 1 ({first:.0%} of the variance)", ylabel=f"PC 2 ({second:.0%})")
    return figure


def _scatter(table: pd.DataFrame) -> tuple[Figure, list[Axes]]:
    codes, names, colors = classes(table["color" if "color" in table else "dataset"])
    maps, dots = _maps(table.assign(color=codes)), {}
    figure, axes = panels(len(maps), (2.6, 2.6))
    for one, (title, rows) in zip(axes, maps.items(), strict=True):
        size = float(np.clip(3000 / len(rows), 3, 24))
        for code, some in rows.groupby("color"):
            style = {"color": colors[code]} if colors else series_style(code)
            style.pop("linestyle", None)
            dots[code] = one.scatter(
                some["x"], some["y"], size, lw=0, alpha=0.8, rasterized=len(table) > 20_000, **style
            )
        one.set_title(text(title))
    legend(figure, [dots[code] for code in range(len(names))], names, color_name(table))
    for handle in figure.legends[0].legend_handles:
        handle.set_sizes([30])  # type: ignore[union-attr]
    return figure, axes


def map_data(table: pd.DataFrame, columns: Sequence[str] = ()) -> dict[str, Any]:
    """What the page draws. `columns` are the ways to colour it; by default, the result's own."""
    columns = columns or ["color" if "color" in table else "dataset"]
    identity = [name for name in ("source", "dataset", "sequence", "position") if name in table]
    table = table.assign(point=table.groupby(identity, sort=False, dropna=False).ngroup())
    points = table.drop_duplicates("point")

    def cut(whole: object) -> str:
        half = _SHOWN_CHARACTERS // 2  # the end matters too: its token is the one that is mapped
        shown = "" if pd.isna(whole) else str(whole)
        return shown if len(shown) <= 2 * half else f"{shown[:half]} […] {shown[-half:]}"

    def coloring(name: str) -> dict[str, Any]:
        codes, names, colors = classes(points[name])
        return {
            "name": color_name(table) if name == "color" else name,
            "codes": codes,
            "classes": names,
            "colors": colors or COLORS,
        }

    return {
        "texts": [cut(whole) for whole in points["text"]],
        "origins": [f"{name}, sequence {n}" for name, n in zip(points["dataset"], points["sequence"], strict=True)],
        "colorings": [coloring(name) for name in columns],
        "maps": [
            {"name": title, "points": rows["point"].tolist(), **{k: rows[k].round(2).tolist() for k in "xy"}}
            for title, rows in _maps(table).items()
        ],
    }
