"""How often features are active: in one dataset, or in one against another."""

import numpy as np
import pandas as pd

from actstore.plots.curves import series_names
from actstore.plots.style import Figure, label_axes, panels, short, text

_NAMED = 6  # the features that most set the datasets apart


def frequencies(table: pd.DataFrame) -> Figure:
    names = series_names(table).map(text) + ", " + table["hook"].map(short)
    figure, axes = panels(names.nunique(), (3.3, 2.9), 3)
    is_compared = "against_frequency" in table and table["against_frequency"].notna().all()
    for one, (name, rows) in zip(axes, table.groupby(names, sort=False), strict=True):
        least = 1 / rows["rows"].max()
        if is_compared:
            one.plot([0, 1], [0, 1], color="0.7", lw=1)
            one.scatter(rows["against_frequency"], rows["frequency"], s=6, alpha=0.5, lw=0, rasterized=True)
            apart = rows.loc[(rows["frequency"] - rows["against_frequency"]).nlargest(_NAMED).index]
            for feature, x, y in apart[["feature", "against_frequency", "frequency"]].itertuples(index=False):
                one.annotate(str(feature), (x, y), xytext=(2, 2), textcoords="offset points", fontsize=7)
            one.set_xscale("symlog", linthresh=10 * least)
            one.set_yscale("symlog", linthresh=10 * least)
            one.set_title(name)
        else:
            one.hist(rows["frequency"][rows["frequency"] > 0], np.geomspace(least / 2, 1, 30).tolist())
            one.set_xscale("log")
            one.set_title(f"{name}\n{(rows['frequency'] == 0).sum():,} of {len(rows):,} are never active")
    labels = ("Frequency in the other dataset", "Frequency") if is_compared else ("Frequency", "Features")
    label_axes(figure, axes, *labels)
    return figure
