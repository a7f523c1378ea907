"""One map's coordinates, caption and words, as the map on a page takes them."""

import re
from typing import Any

import numpy as np
import pandas as pd

from actstore.plots.cluster_words import cluster_words, sample_of, words_in
from actstore.printing import visible_token

_WIDENED = re.compile(r"\[\[[^][]*[^\x00-\x7f][^][]*\]\]")  # around a token that has only part of a character
_ANY_PAIR = re.compile(r"\[\[.+?\]\]", re.DOTALL)


def plane(rows: pd.DataFrame, layer: str) -> dict[str, Any]:
    """`rows` are those of one hook in a result of `pca` or `tsne`."""
    caption = f"t-SNE of {len(rows):,} points at {layer}."
    if "explained_x" in rows:
        across, up = rows[["explained_x", "explained_y"]].iloc[0]
        caption = (
            f"PCA of {len(rows):,} points at {layer}. The first component runs across and holds {across:.0%} of the "
            f"variance, and the second runs up and holds {up:.0%}."
        )
    some = rows.iloc[sample_of(len(rows))]
    words = [{visible_token(one["token"])} if one["token"] else words_in(one["after"]) for one in passages_of(some)]
    labels = cluster_words(some[["x", "y"]].to_numpy(float), words)
    return {"caption": caption, "x": _rounded(rows["x"]), "y": _rounded(rows["y"]), "labels": labels}


def passages_of(rows: pd.DataFrame) -> list[dict[str, str]]:
    records = rows.filter(["text", "position", "token"]).astype(object).to_dict("records")
    return [passage_of(row["text"], pd.notna(row.get("position")), row.get("token")) for row in records]


def passage_of(text: object, is_token: bool, token: object = None) -> dict[str, str]:
    """A row's text. That of a token is cut at the token, which results give in double brackets."""
    whole = text if isinstance(text, str) else ""
    # A text may have double brackets of its own, so the likeliest pair is taken.
    pairs = [f"[[{token}]]", *_WIDENED.findall(whole), *_ANY_PAIR.findall(whole)] if is_token else []
    for pair in pairs:
        before, found, after = whole.partition(pair)
        if found:
            return {"before": before, "token": pair[2:-2], "after": after}
    return {"before": "", "token": "", "after": whole}


def _rounded(values: pd.Series) -> list[float]:
    """To a millionth of their range, which halves the size of the page."""
    digits = 6 - int(np.floor(np.log10(values.max() - values.min() or 1)))
    rounded: list[float] = values.astype(float).round(digits).tolist()
    return rounded
