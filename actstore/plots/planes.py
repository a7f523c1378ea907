"""One map's coordinates and caption, as the map on a page takes them."""

from typing import Any

import numpy as np
import pandas as pd


def plane(rows: pd.DataFrame, layer: str) -> dict[str, Any]:
    """`rows` are those of one hook in a result of `pca` or `tsne`."""
    caption = f"t-SNE of {len(rows):,} points at {layer}."
    if "explained_x" in rows:
        across, up = rows[["explained_x", "explained_y"]].iloc[0]
        caption = (
            f"PCA of {len(rows):,} points at {layer}. The first component runs across and holds {across:.0%} of the "
            f"variance, and the second runs up and holds {up:.0%}."
        )
    return {"caption": caption, "x": _rounded(rows["x"]), "y": _rounded(rows["y"])}


def _rounded(values: pd.Series) -> list[float]:
    """To a millionth of their range, which halves the size of the page."""
    digits = 6 - int(np.floor(np.log10(values.max() - values.min() or 1)))
    return [float(value) for value in values.round(digits)]
