"""The largest coordinates of rows: a token's strongest features, or the tokens that a lens predicts there."""

from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd

from actstore.results import with_columns
from actstore.store import Piece, Selection


def strongest_of(selection: Selection, hook: str, pieces: Iterable[Piece], most: int) -> Iterator[pd.DataFrame]:
    """For each block of these pieces, a table with `most` lines for each of its rows, the largest value first."""
    labels = selection.labels(hook)
    count = min(most, selection.width(hook))
    for block in selection.blocks([hook], pieces, np.float32):
        some = np.sort(np.argpartition(block.rows, -count, axis=1)[:, -count:], axis=1)
        order = np.argsort(-np.take_along_axis(block.rows, some, axis=1), axis=1, kind="stable")
        features = np.take_along_axis(some, order, axis=1)
        yield pd.DataFrame(
            {
                "rank": np.tile(np.arange(1, count + 1), len(features)),
                "feature": features.ravel(),
                "value": np.take_along_axis(block.rows, features, axis=1).ravel().astype(np.float64),
                "label": None if labels is None else [labels[feature] for feature in features.ravel().tolist()],
            }
        )


def with_strongest(rows: pd.DataFrame, lines: pd.DataFrame) -> pd.DataFrame:
    """Each row of a table, repeated beside each of its lines."""
    repeated = rows.iloc[np.repeat(np.arange(len(rows)), len(lines) // len(rows))].reset_index(drop=True)
    return with_columns(repeated, **{name: lines[name].to_numpy() for name in lines})
