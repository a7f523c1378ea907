"""A column as the colours of a map's points: a class for each value, or a scale for many numbers."""

import colorsys
import zlib
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

# Okabe and Ito's colours, which people with any common colour blindness tell apart. Markers differ as well.
COLORS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000", "#999999")
VIRIDIS = ("#440154", "#414487", "#2a788e", "#22a884", "#7ad151", "#fde725")
MOST_CLASSES = 24  # that the eye tells apart
_MOST_CHARACTERS = 80  # of a class that is worth offering
_PAGE_COLORS = 240


def _page_color(index: int) -> str:
    """Hues that lie a golden angle apart. None is black or grey, as a page may be dark, and grey means no value."""
    if index < 6:
        return COLORS[index]
    channels = colorsys.hls_to_rgb((index * 0.381966 + 0.45) % 1, (0.58, 0.4, 0.7)[index % 3], 0.7)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()


PALETTE = tuple(map(_page_color, range(_PAGE_COLORS)))


@dataclass(frozen=True)
class Coloring:
    name: str
    codes: list[int]  # each point's class. It is -1 where there is no value, and 0 for every number on a scale
    colors: tuple[str, ...]  # of each class, or along the scale
    classes: list[str] | None = None
    values: list[float | None] | None = None
    low: float = 0
    high: float = 0
    clipped: bool = False  # whether some values lie beyond the scale's ends

    @classmethod
    def of(cls, name: str, column: pd.Series, whole: pd.Series | None = None) -> Self:
        """`whole` decides the colours. It is the column before any filter, so that a value keeps its colour."""
        whole = column if whole is None or whole.isna().all() else whole
        if is_numbers(column) and is_numbers(whole) and max(whole.nunique(), column.nunique()) > len(COLORS):
            return cls._scale(name, column, whole)
        places = {value: place for place, value in enumerate(_classes(whole))}
        classes = sorted(_classes(column), key=lambda value: places.get(value, len(places)))
        colors = (PALETTE[places.get(value, zlib.crc32(value.encode())) % len(PALETTE)] for value in classes)
        codes = pd.Index(classes, dtype=object).get_indexer(as_text(column))
        return cls(name, codes.tolist(), tuple(colors), classes)

    @classmethod
    def _scale(cls, name: str, column: pd.Series, whole: pd.Series) -> Self:
        """It spans all but the outer 1% at each end, so that a few extremes do not leave the rest one colour."""
        numbers = column.to_numpy(float, na_value=np.nan)
        is_known = np.isfinite(numbers)
        spanned = whole.to_numpy(float, na_value=np.nan)
        spanned = spanned[np.isfinite(spanned)]
        low = np.quantile(spanned, 0.01, method="lower")
        high = np.quantile(spanned, 0.99, method="higher")
        if low == high:
            low, high = spanned.min(), spanned.max()
        values = [number if has else None for number, has in zip(numbers.tolist(), is_known, strict=True)]
        clipped = bool(((numbers[is_known] < low) | (numbers[is_known] > high)).any())
        return cls(name, (is_known - 1).tolist(), VIRIDIS, None, values, float(low), float(high), clipped)


def is_numbers(column: pd.Series) -> bool:
    """pandas holds whole numbers as objects once one of them is NULL."""
    return pd.api.types.infer_dtype(column) in ("integer", "floating", "mixed-integer-float", "decimal")


def as_text(column: pd.Series) -> pd.Series:
    """Each value as a filter would write it, but without quotes. NULL stays."""
    written = column.astype(object).map(str, na_action="ignore")
    is_boolean = pd.api.types.infer_dtype(column) == "boolean"
    return written.map(str.lower, na_action="ignore") if is_boolean else written


def _classes(column: pd.Series) -> list[str]:
    """Numbers in their order, and other values as they come."""
    present = column.dropna().drop_duplicates()
    return list(as_text(present.sort_values() if is_numbers(column) else present).unique())


def makes_colors(column: pd.Series) -> bool:
    """Whether it is worth offering: its values are numbers that vary, or a few short labels."""
    if is_numbers(column):
        return bool(column.nunique() > 1)
    labels = pd.Series(_classes(column), dtype=str)
    is_label = (labels.str.len() <= _MOST_CHARACTERS) & ~labels.str.match(r"\{.*\}$|\[.*\]$")
    return 1 < len(labels) <= MOST_CLASSES and bool(is_label.all())
