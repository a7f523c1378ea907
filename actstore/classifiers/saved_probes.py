"""Two-class probes as a vector with thresholds, so that `classify`, `query` and `steer` can use them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from actstore.analyze import term_of
from actstore.classifiers.thresholds import view_of
from actstore.stats import Floats, Integers
from actstore.store import Selection
from actstore.vectors import Vector


def in_raw_space(probe: Any, center_rows: bool) -> tuple[Floats, float]:
    """The direction and the threshold for which x · direction > threshold is the probe's decision on a raw row x."""
    scaler, regression = probe[0], probe[-1]
    direction = regression.coef_[0].astype(np.float64) / scaler.scale_
    threshold = float(direction @ scaler.mean_ - regression.intercept_[0])
    return direction - direction.mean() if center_rows else direction, threshold


def as_vector(
    probes: Mapping[str, Any],
    training: Sequence[Selection],
    label: str,
    classes: Sequence[Any],
    owners: Integers,
    codes: Integers,
    lengths: Mapping[str, NDArray[Any]],
) -> Vector:
    """For each training row, `owners` says which selection it is from, `codes` its class and `lengths` its length."""

    def term(selection: Selection, weight: float, rows: NDArray[np.bool_]) -> dict[str, Any]:
        means = {hook: float(values[rows].mean(dtype=np.float64)) for hook, values in lengths.items()}
        return term_of(selection, weight, int(rows.sum()), means)

    terms = []
    for owner, selection in enumerate(training):
        present = np.unique(codes[owners == owner]).tolist()
        by_class = {
            code: _narrowed(selection, label, classes[code]) if len(present) > 1 else selection for code in present
        }
        if any(rows is None for rows in by_class.values()):  # it is recorded whole, with no sign
            terms.append(term(selection, 0.0, owners == owner))
        for code, rows in by_class.items():
            if rows is not None:
                terms.append(term(rows, 2.0 * code - 1, (owners == owner) & (codes == code)))
    terms.sort(key=lambda one: -one["weight"])
    selection = training[0]
    raw = {hook: in_raw_space(probe, selection.view.center_rows) for hook, probe in probes.items()}
    decision = {"thresholds": {hook: threshold for hook, (_, threshold) in raw.items()}, "positive": str(classes[1])}
    if not selection.per_token:
        decision["view"] = view_of(training[0])
    return Vector(
        {hook: direction for hook, (direction, _) in raw.items()}, selection.model, tuple(terms), "probe", decision
    )


def _narrowed(selection: Selection, label: str, value: Any) -> Selection | None:
    """The selection's rows of one class, if a filter can give just those."""
    is_of_a_token = not selection.per_token and selection.union.is_token_column(
        label
    )  # filtering would change what is pooled
    if selection.view.sample or is_of_a_token or not isinstance(value, str | int | np.integer | np.bool_):
        return None
    literal = "'" + value.replace("'", "''") + "'" if isinstance(value, str) else str(value).lower()
    return selection.select(where=f"{quoted(label)} = {literal}")


def quoted(column: str) -> str:
    """A column's name for a filter."""
    return '"' + column.replace('"', '""') + '"'
