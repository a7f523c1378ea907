"""The texts of a selection with their scores, and the table that lists them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from actstore.analyze import frame
from actstore.classifiers.texts import listed_columns, stacked
from actstore.results import free_name, with_columns
from actstore.stats import Flags, Floats
from actstore.store import Selection

_RESERVED = ("threshold", "positive", "head")  # these have a meaning of ours even in a table that lacks them


@dataclass(frozen=True)
class ScoredTexts:
    selection: Selection
    rows: pd.DataFrame  # what each is, as `identified` gives it
    seen: pd.Series  # empty where that is not known
    held_out: Flags
    scores: Mapping[str, Floats]  # by hook
    is_decided: bool  # whether the thresholds that were given hold for its tokens


def score_table(texts: Sequence[ScoredTexts], thresholds: Mapping[str, float | None]) -> pd.DataFrame:
    """A row for each hook and text, with the text's own columns."""
    rows = stacked([listed_columns(some.selection) for some in texts])
    rows = rows.rename(columns={name: free_name(name, [*rows, name]) for name in _RESERVED if name in rows})
    seen = pd.concat([some.seen for some in texts], ignore_index=True)
    is_decided = np.repeat([some.is_decided for some in texts], [len(some.rows) for some in texts])
    leader = texts[0].selection
    tables = []
    for hook in leader.hooks:
        scores = np.concatenate([some.scores[hook] for some in texts])
        ours = {"seen": seen, **leader.describe(hook), "rows": len(rows), "score": scores}
        tables.append(with_columns(rows, **ours, **_decisions(scores, thresholds[hook], is_decided)))
    return frame(tables)


def _decisions(scores: Floats, threshold: float | None, is_decided: Flags) -> dict[str, Any]:
    if threshold is None or not is_decided.any():
        return {}
    if is_decided.all():
        return {"threshold": threshold, "positive": scores >= threshold}
    return {"threshold": threshold, "positive": pd.arrays.BooleanArray(scores >= threshold, ~is_decided)}
