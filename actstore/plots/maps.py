"""t-SNE and PCA maps: a panel for each hook, and the data of the page that shows a point's text."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize

from actstore.hooks import describe_hooks
from actstore.plots.colorings import MOST_CLASSES, Coloring, as_text, is_numbers
from actstore.plots.planes import passages_of, plane
from actstore.plots.style import Figure, label_axes, legend, panels, series_style, text

_NO_VALUE = {"color": "#b9c0c8", "marker": "X"}
_FAINT = {"color": "#d5dae0", "marker": "o"}
_OTHERS = "(others)"


def _maps(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Each map by its title. Maps of several results lie in planes of their own."""
    keys = [name for name in ("source", "model") if name in table and table[name].nunique() > 1]
    return {
        ", ".join([*map(str, key[:-1]), describe_hooks([key[-1]])]): rows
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


def _with_few_classes(column: pd.Series) -> pd.Series:
    """A printed legend holds only so many, so the rarest become one class."""
    if is_numbers(column) or column.nunique() <= MOST_CLASSES:
        return column
    named = as_text(column)
    return named.where(named.isna() | named.isin(named.value_counts().index[: MOST_CLASSES - 1]), _OTHERS)


def _style(code: int, name: str | None) -> dict[str, Any]:
    if code < 0:
        return _NO_VALUE
    return _FAINT if name == _OTHERS else series_style(code)


def _scatter(table: pd.DataFrame) -> tuple[Figure, list[Axes]]:
    coloring = Coloring.of(color_name(table), _with_few_classes(table["color" if "color" in table else "dataset"]))
    names = dict(enumerate(coloring.classes or []))
    scale = ScalarMappable(Normalize(coloring.low, coloring.high), "viridis")
    maps = _maps(table.assign(code=coloring.codes, color=coloring.values))
    dots = {}
    figure, axes = panels(len(maps), (2.6, 2.6))
    for one, (title, rows) in zip(axes, maps.items(), strict=True):
        size = float(np.clip(3000 / len(rows), 3, 24))
        for code, some in rows.groupby("code"):
            style = _style(code, names.get(code))
            color = scale.to_rgba(some["color"].to_numpy(float)) if coloring.values and code == 0 else style["color"]
            options: dict[str, Any] = {
                "marker": style["marker"],
                "zorder": 2 - len(some) / len(rows),  # a large class must not hide a small one
                "lw": 0,
                "alpha": 0.8,
                "rasterized": len(table) > 20_000,
            }
            dots[code] = one.scatter(some["x"], some["y"], size, color, **options)
        one.set_title(text(title))
    if coloring.values:
        figure.colorbar(scale, ax=axes, label=text(coloring.name), extend="both" if coloring.clipped else "neither")
    if -1 in dots:
        names[-1] = "no value"
    if names:
        legend(figure, [dots[code] for code in names], list(names.values()), coloring.name)
        for handle in figure.legends[0].legend_handles:
            handle.set_sizes([30])  # type: ignore[union-attr]
    return figure, axes


def map_data(table: pd.DataFrame, columns: Sequence[str] = ()) -> dict[str, Any]:
    """What a saved page draws. `columns` are the ways to colour it; by default, the result's own."""
    columns = columns or ["color" if "color" in table else "dataset"]
    identity = [name for name in ("source", "dataset", "sequence", "position") if name in table]
    table = table.assign(point=table.groupby(identity, sort=False, dropna=False).ngroup())
    points = table.drop_duplicates("point")
    places = points.filter(["dataset", "sequence", "position"]).to_dict("records")
    return {
        "passages": [
            passage | {name: value for name, value in place.items() if pd.notna(value)}
            for passage, place in zip(passages_of(points), places, strict=True)
        ],
        "colorings": [
            vars(Coloring.of(color_name(table) if name == "color" else name.strip(), points[name])) for name in columns
        ],
        "maps": [
            {"name": title, "members": rows["point"].tolist(), **plane(rows, title)}
            for title, rows in _maps(table).items()
        ],
    }
