"""The matrix of CKA between hooks."""

import numpy as np
import pandas as pd

from actstore.errors import UsageError, flag
from actstore.plots.curves import measures
from actstore.plots.style import Figure, panels, short, text

_MOST_NUMBERED = 8  # hooks, up to which each cell shows its value


def differences(table: pd.DataFrame) -> Figure:
    """How far each hook's rows lie from the other dataset's at the same hook."""
    same = table[table["hook"] == table["other_hook"]]
    if "distance" not in table or not same["distance"].notna().any():
        raise UsageError(f"That figure needs the same hooks, at the same width, in two datasets. Add {flag('other')}.")
    return measures(same, {"distance": "Median ‖x − y‖ / ‖x‖", "cosine": "Median cosine", "cka": "Linear CKA"})[0]


def heatmap(table: pd.DataFrame) -> Figure:
    keys = [name for name in ("source", "model", "dataset", "other_model", "other_dataset") if name in table]
    groups = [rows for _, rows in table.groupby(keys, sort=False)]
    side = max(2.6, 1.4 + 0.085 * max(table["hook"].nunique(), table["other_hook"].nunique()))
    figure, axes = panels(len(groups), (side + 0.5, side), 3)
    for one, rows in zip(axes, groups, strict=True):
        ours, theirs, first = rows["hook"].unique(), rows["other_hook"].unique(), rows.iloc[0]
        matrix = rows.pivot(index="hook", columns="other_hook", values="cka").loc[ours, theirs].to_numpy(float)
        image = one.imshow(matrix, vmin=0, vmax=1, cmap="magma", origin="lower", aspect="auto")
        one.set_xticks(range(len(theirs)), list(map(short, theirs)), rotation=90, fontsize=7)
        one.set_yticks(range(len(ours)), list(map(short, ours)), fontsize=7)
        one.set_xlabel(text(f"{first['other_dataset']} ({first['other_model']})", 32))
        one.set_ylabel(text(f"{first['dataset']} ({first['model']})", 32))
        if max(matrix.shape) <= _MOST_NUMBERED:
            for (row, column), value in np.ndenumerate(matrix):
                color = "white" if value < 0.6 else "black"
                one.text(column, row, f"{value:.2f}", ha="center", va="center", fontsize=7, color=color)
    figure.colorbar(image, ax=axes, label="Linear CKA")
    return figure
