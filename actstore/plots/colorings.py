"""A column as the colours of a map's points: a class for each value, or a scale for many numbers."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

# Okabe and Ito's colours, which people with any common colour blindness tell apart. Markers differ as well.
COLORS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000", "#999999")
VIRIDIS = ("#440154", "#414487", "#2a788e", "#22a884", "#7ad151", "#fde725")
MOST_CLASSES = 24
_MOST_CHARACTERS = 80  # of a class that is worth offering


@dataclass(frozen=True)
class Coloring:
    name: str
    codes: list[int]  # each point's class. It is -1 where there is no value, and 0 for every number on a scale
    colors: tuple[str, ...]
    classes: list[str] | None = None
    values: list[float | None] | None = None
    low: float = 0
    high: float = 0
    clipped: bool = False  # whether some values lie beyond the scale's ends

    @classmethod
    def of(cls, name: str, column: pd.Series) -> Self:
        if pd.api.types.is_numeric_dtype(column) and column.nunique() > len(COLORS):
            return cls._scale(name, column.to_numpy(float, na_value=np.nan))
        named = column.astype(object).map(str, na_action="ignore")
        if named.nunique() > MOST_CLASSES:
            named = named.where(named.isna() | named.isin(named.value_counts().index[: MOST_CLASSES - 1]), "(others)")
        classes = list(named.dropna().unique())
        if pd.api.types.is_numeric_dtype(column):
            classes = [str(number) for number in sorted(column.dropna().astype(object).unique())]
        return cls(name, pd.Index(classes, dtype=object).get_indexer(named).tolist(), COLORS, classes)

    @classmethod
    def _scale(cls, name: str, numbers: np.ndarray[Any, Any]) -> Self:
        """It spans all but the outer 1% at each end, so that a few extremes do not leave the rest one colour."""
        is_known = np.isfinite(numbers)
        known = numbers[is_known]
        low, high = np.quantile(known, 0.01, method="lower"), np.quantile(known, 0.99, method="higher")
        if low == high:
            low, high = known.min(), known.max()
        values = [float(number) if has else None for number, has in zip(numbers, is_known, strict=True)]
        clipped = bool(low > known.min() or high < known.max())
        return cls(name, (is_known - 1).tolist(), VIRIDIS, None, values, float(low), float(high), clipped)


def makes_colors(column: pd.Series) -> bool:
    """Whether it is worth offering: its values are numbers that vary, or a few short labels."""
    if pd.api.types.is_numeric_dtype(column):
        return bool(column.nunique() > 1)
    labels = pd.Series(column.dropna().astype(object).map(str).unique(), dtype=str)
    is_label = (labels.str.len() <= _MOST_CHARACTERS) & ~labels.str.match(r"\{.*\}$|\[.*\]$")
    return 1 < len(labels) <= MOST_CLASSES and bool(is_label.all())
