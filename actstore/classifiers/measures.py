"""The columns that measure predictions. Each is empty where the rows cannot give it."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

from actstore.classifiers import intervals
from actstore.stats import Flags, Floats, Integers

Measures = dict[str, float]

_ENDS = ("_low", "_high")
_TRAINING = "training_"


def _columns(name: str, values: Sequence[float] = (math.nan,) * 3) -> Measures:
    return {name + end: value for end, value in zip(("", *_ENDS), values, strict=True)}


def share(name: str, flags: Flags, groups: Integers) -> Measures:
    if not len(flags):
        return _columns(name)
    return _columns(name, (float(flags.mean()), *intervals.accuracy_interval(flags, groups)))


def accuracies(classes: Integers, predicted: Integers, groups: Integers) -> Measures:
    is_right = predicted == classes
    balanced = _columns("balanced_accuracy")
    if _vary(classes):
        balanced = _columns("balanced_accuracy", intervals.balanced_accuracy_with_interval(classes, is_right, groups))
    return share("accuracy", is_right, groups) | balanced


def auc(classes: Integers, chances: Floats, groups: Integers) -> Measures:
    """`chances` is (rows, classes), and only the order within each column counts."""
    if not _vary(classes):
        return _columns("auc")
    return _columns("auc", intervals.auc_with_interval(classes, chances, groups))


def r2(targets: Floats, predicted: Floats, groups: Integers) -> Measures:
    if not _vary(targets):
        return _columns("r2")
    return _columns("r2", intervals.r2_with_interval(targets, predicted, groups))


def _vary(values: Integers | Floats) -> bool:
    return bool(len(values) and np.ptp(values) > 0)


def side_by_side(held_out: Mapping[str, float], seen: Mapping[str, float]) -> Measures:
    """The measures of the held-out rows, then their intervals, and then the measures of the rows that were seen."""
    estimates = {name: value for name, value in held_out.items() if not name.endswith(_ENDS)}
    return {**estimates, **held_out, **{_TRAINING + name: seen[name] for name in estimates}}


def unprinted(table: pd.DataFrame, leading: Iterable[str]) -> list[str]:
    """What a terminal has no room for: the intervals of all but the leading measures, and idle training columns."""
    shown = {name + end for name in leading for end in _ENDS}
    names = [name for name in table if name.endswith(_ENDS) and (name not in shown or table[name].isna().all())]
    training = [name for name in table if name.startswith(_TRAINING)]
    is_needed = {_TRAINING + name for name in leading if table[name].isna().any() or table["seen"].any()}
    return names + [name for name in training if name not in is_needed or table[name].isna().all()]


def below_chance(table: pd.DataFrame, classes: int) -> pd.Series:
    """The lines that have an interval wholly below chance."""
    below = (table["auc_high"] < 0.5) | (table["balanced_accuracy_high"] < 1 / classes)
    return below.fillna(False).astype(bool)
