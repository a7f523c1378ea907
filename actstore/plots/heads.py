"""A result that has a row for each head, as a heat map of layers by heads."""

import pandas as pd
from matplotlib.ticker import MaxNLocator

from actstore.plots.curves import series_names
from actstore.plots.style import Figure, label_axes, panels, text

# For each kind of result, the columns that may be shown, and their labels. The first that the table has is taken.
_VALUES = {
    "cosine": {"cosine": "Mean pairwise cosine"},
    "norms": {"median": "Median row length"},
    "spectrum": {"singular_value": "Largest singular value"},
    "reconstruction": {"accuracy": "Reconstruction accuracy"},
    "probe": {"r2": "Held-out R²", "accuracy": "Held-out accuracy"},
    "classify": {"auc": "AUC", "training_auc": "AUC on the training texts"},
}


def has_heads(kind: str, table: pd.DataFrame) -> bool:
    return kind in _VALUES and "head" in table and bool(table["head"].notna().all()) and table["hook"].nunique() > 1


def heatmap(kind: str, table: pd.DataFrame) -> Figure:
    """A panel for each series, on one scale."""
    offered = [name for name in _VALUES[kind] if name in table]
    value = next((name for name in offered if table[name].notna().any()), offered[0])
    names = series_names(table, ["site", "k"])
    grids = {
        name: rows.pivot_table(value, "layer", "head", "max", dropna=False)
        for name, rows in table.groupby(names, sort=False)
    }
    low = min(grid.min(axis=None) for grid in grids.values())
    high = max(grid.max(axis=None) for grid in grids.values())
    figure, axes = panels(len(grids), (3.6, 3.0), 3)
    for one, (name, grid) in zip(axes, grids.items(), strict=True):
        layers, heads = (range(int(side.min()), int(side.max()) + 1) for side in (grid.index, grid.columns))
        extent = (heads.start - 0.5, heads.stop - 0.5, layers.start - 0.5, layers.stop - 0.5)
        values = grid.reindex(index=layers, columns=heads).to_numpy(float)
        image = one.imshow(values, vmin=low, vmax=high, origin="lower", aspect="auto", extent=extent)
        one.set_title(text(name))
        for axis in (one.xaxis, one.yaxis):
            axis.set_major_locator(MaxNLocator(12, integer=True, min_n_ticks=1))
    label_axes(figure, axes, "Head", "Layer")
    figure.colorbar(image, ax=axes, label=_VALUES[kind][value])
    return figure
