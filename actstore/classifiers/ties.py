"""Why cross-validation came out below chance: columns whose values tie rows of other classes across folds."""

import numpy as np
import pandas as pd

from actstore.classifiers.examples import Examples
from actstore.stats import Integers
from actstore.store import Selection

_MOST_NAMED = 3


def tying_columns(examples: Examples, folds: Integers) -> list[str]:
    """Those in which rows of one value and different folds have different labels more often than any two rows do."""
    columns = (selection.union.own_columns for selection in examples.selections)
    names = sorted(name for name in set.intersection(*map(set, columns)) if name.lower() != examples.label.lower())
    expected = _pairs(examples.codes) / _pairs(np.zeros(len(folds), np.int64))
    evidence = {}
    for name in names:
        values = np.concatenate([_digests(selection, name) for selection in examples.selections])
        tied = _pairs(values) - _pairs(values, folds)
        alike = _pairs(values, examples.codes) - _pairs(values, examples.codes, folds)
        if tied:
            evidence[name] = (expected * tied - alike) / np.sqrt(tied * expected * (1 - expected))  # in deviations
    strongest = sorted(evidence, key=lambda name: -evidence[name])[:_MOST_NAMED]
    return [name for name in strongest if evidence[name] > 1.5]


def _pairs(*keys: Integers) -> int:
    """The pairs of rows that agree in all the keys."""
    sizes = pd.DataFrame(dict(enumerate(keys))).value_counts().to_numpy()
    return int((sizes * (sizes - 1) // 2).sum())


def _digests(selection: Selection, name: str) -> Integers:
    """A number for each value, so that long texts are not held. An empty value ties nothing."""
    each = []
    for piece in selection.pieces([name]):
        column = selection.frame([name], [piece])[name]
        digests = pd.util.hash_array(column.astype(str).to_numpy(object)).view(np.int64)
        each.append(np.where(column.isna(), piece.row_numbers, digests))
    return np.concatenate(each)
