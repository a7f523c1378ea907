"""The transfer matrix: how probes or vectors that were made from one dataset do on each of the others."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.image import AxesImage

from actstore.plots.style import Figure, label_axes, panels, short, text

_MOST_PANELS = 16
_MOST_NUMBERED = 10  # datasets, up to which each cell shows its value
_LABELS = {"r2": "Held-out R²", "accuracy": "Held-out accuracy", "auc": "Held-out ROC AUC"}


def is_transfer(table: pd.DataFrame) -> bool:
    """Whether several probes or vectors were each tested on several datasets, at few enough hooks to show."""
    if "vector" not in table and ("test" not in table or table["test"].isna().all()):
        return False
    trained, tested = _sides(table)
    is_crossed = trained.nunique() > 1 and tested.groupby(trained).nunique().max() > 1
    return bool(is_crossed and table["hook"].nunique() <= _MOST_PANELS)


def _sides(table: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    """What each row was made from, and what it was scored on. A cross-validated probe was scored on its own dataset."""
    dataset = table.get("dataset", pd.Series("", table.index)).fillna("").astype(str)
    if "vector" in table:
        return table["vector"].fillna("").astype(str), dataset
    tests = table.get("test", dataset).astype(object)
    return dataset, tests.where(tests.notna(), dataset).astype(str)


def matrix(table: pd.DataFrame) -> Figure:
    """A panel for each hook, on one scale. Of many hooks, it shows those that do best on average."""
    value = "accuracy" if "majority" in table else "auc"
    if "r2" in table:
        value = "r2"
    cells = _cells(table, value)
    means = cells.groupby("hook", sort=False)["value"].mean().fillna(-np.inf)
    hooks = means.index[means.index.isin(means.nlargest(_MOST_PANELS).index)]
    rows = list(cells["trained"].unique())
    columns = list(cells["tested"].unique())
    columns.sort(key=lambda name: rows.index(name) if name in rows else len(rows))  # so that there is a diagonal
    size = (1.5 + 0.42 * len(columns), 1.4 + 0.36 * len(rows))
    figure, axes = panels(len(hooks), size, 4, sharex=True, sharey=True)
    for one, hook in zip(axes, hooks, strict=True):
        grid = cells[cells["hook"] == hook].pivot(index="trained", columns="tested", values="value")
        image = _draw(one, grid.reindex(index=rows, columns=columns))
        one.set_title(short(hook))
    margins = [0.07 * min(max(map(len, names)), 32) for names in (rows, columns)]
    figure.set_size_inches(figure.get_figwidth() + margins[0] + 0.8, figure.get_figheight() + 0.6 * margins[1])
    if len(hooks) < len(means):
        figure.suptitle(f"The best {len(hooks)} of {len(means):,} hooks", fontsize="medium")
    label_axes(figure, axes, "Tested on", "Vector" if "vector" in table else "Trained on")
    figure.colorbar(image, ax=axes, label=_LABELS[value])
    return figure


def _cells(table: pd.DataFrame, value: str) -> pd.DataFrame:
    """Where results meet in one cell, their rows are named by what else differs between them."""
    trained, tested = _sides(table)
    if table["model"].nunique() > 1:
        trained = trained + " (" + table["model"].astype(str) + ")"
    cells = pd.DataFrame({"hook": table["hook"], "trained": trained, "tested": tested, "value": table[value]})
    keys = ["hook", "trained", "tested"]
    cells = cells.astype({"value": float}).sort_values("value", key=pd.isna, kind="stable")
    cells = cells[cells["value"].notna() | ~cells.duplicated(keys)].sort_index()
    if "source" in table and cells.duplicated(keys).any():
        cells["trained"] = table["source"]
    return cells.drop_duplicates(keys)


def _draw(axes: Axes, grid: pd.DataFrame) -> AxesImage:
    """The colours part at 0.5, so that a probe that is reversed on another dataset stands out."""
    values = grid.to_numpy(float)
    image = axes.imshow(values, vmin=0, vmax=1, cmap="RdBu", aspect="auto")
    axes.set_xticks(range(grid.shape[1]), [text(name, 32) for name in grid.columns], rotation=35, ha="right")
    axes.set_yticks(range(grid.shape[0]), [text(name, 32) for name in grid.index])
    if max(grid.shape) <= _MOST_NUMBERED:
        for (row, column), number in np.ndenumerate(values):
            color = "white" if abs(number - 0.5) > 0.3 else "black"
            shown = "none" if np.isnan(number) else f"{number:.2f}"
            axes.text(column, row, shown, ha="center", va="center", fontsize=8, color=color)
    return image
