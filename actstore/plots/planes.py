"""One map's coordinates, caption and words, as the map on a page takes them."""

import re
from typing import Any

import numpy as np
import pandas as pd

from actstore.plots.cluster_words import cluster_words, sample_of, words_in
from actstore.printing import visible_token

_WIDENED = r"[^][]*[^\x00-\x7f][^][]*"  # a token that has only part of a character is widened to the whole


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
    """Each point's text. That of a token is cut at the token, which the result gives in double brackets."""
    passages = []
    for row in rows.filter(["text", "position", "token"]).astype(object).to_dict("records"):
        text = row["text"] if isinstance(row["text"], str) else ""
        # A text may have double brackets of its own, so the likeliest pair is taken.
        patterns = (re.escape(str(row.get("token"))), _WIDENED, ".+?")
        matches = (re.search(rf"\[\[({pattern})\]\]", text, re.DOTALL) for pattern in patterns)
        marked = next(filter(None, matches), None)
        if marked and pd.notna(row.get("position")):
            passages.append({"before": text[: marked.start()], "token": marked[1], "after": text[marked.end() :]})
        else:
            passages.append({"before": "", "token": "", "after": text})
    return passages


def _rounded(values: pd.Series) -> list[float]:
    """To a millionth of their range, which halves the size of the page."""
    digits = 6 - int(np.floor(np.log10(values.max() - values.min() or 1)))
    rounded: list[float] = values.astype(float).round(digits).tolist()
    return rounded
