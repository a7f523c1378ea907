"""Reconstruction: how much of one dataset lies in the top components of another."""

import hashlib
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from actstore.analyze.eigen import principal_axes
from actstore.analyze.scan import MOMENTS, Measure, scan
from actstore.analyze.subjects import PLACE, analysed, at_hooks_of, frame, place, single_selection
from actstore.errors import UsageError, flag
from actstore.options import Address, Count, Workers, checked
from actstore.results import Result
from actstore.runtime import Executor
from actstore.stats import Floats, Sum
from actstore.store import Selection, Selections

_Components = Annotated[Count, Field(le=1_000_000)]


def misses(rows: Floats, axes: Floats, ks: Sequence[int]) -> Floats:
    """Each row's length and its distance from the span of the first k axes, for each k; then their squares."""
    explained = np.cumsum(np.square(rows @ axes.T), axis=1)[:, np.subtract(ks, 1)]
    whole = np.vecdot(rows, rows)[:, None]
    squares = np.hstack([whole, (whole - explained).clip(0)])
    return np.hstack([np.sqrt(squares), squares])


@checked
def reconstruction(
    datasets: Selections,
    *,
    fit: Selection,
    k: _Components | Sequence[_Components] = 1,
    subtract_mean: bool = False,
    workers: Workers = None,
    address: Address = None,
) -> Result:
    """Measure how well the top k principal components of one dataset reconstruct the rows of other datasets.

    `accuracy` is 1 − Σ‖x − x̂‖ / Σ‖x‖, where x is a row and x̂ is its reconstruction. `explained_variance` is the same
    with squared norms.

    It reads the fitted dataset once and the others once, and memory grows with the square of the width. In Python,
    `details["components"][hook]` is the (k, width) array of components, and `details["mean"][hook]` is the row that
    was subtracted.

    Args:
        datasets: The datasets to reconstruct.
        fit: The dataset to compute the components from.
        k: The numbers of components to try, as in 1,10 or 1-20. None can be above the rank of the fitted rows.
        subtract_mean: Subtract the mean of the fitted rows from every row first (centred PCA).

    Examples:
        actstore analyze reconstruction acts stories web --fit stories -k 1,10 --layers 6
    """
    ks = sorted({k} if isinstance(k, int) else set(k))
    if not ks:
        raise UsageError(f"{flag('k')} is empty. Give numbers of components, as in {flag('k', '1,10')}.")
    selections = analysed(datasets)
    *selections, fitted = at_hooks_of(selections[0], [*selections, single_selection(fit)])
    for selection in selections:
        selection.union.require_rows()
    executor = Executor(workers, address)
    with executor.session():
        components, means = {}, {}
        (of_fitted,) = scan([fitted], [MOMENTS], executor)
        for hook, (moments,) in of_fitted.items():
            axes = principal_axes(moments, subtract_mean, ks[-1])
            if ks[-1] > len(axes):
                raise UsageError(
                    f"{flag('k', ks[-1])} is above the rank of {fitted.name} at {hook}, which is {len(axes)} "
                    f"({moments.count:,} rows of width {len(moments.mean)}). Use a smaller k, or fit on more rows."
                )
            components[hook], means[hook] = axes, moments.mean * subtract_mean
        measured = scan(selections, lambda hook: [_measure(components[hook], means[hook], ks)], executor)

    lines = []
    for selection, by_hook in zip(selections, measured, strict=True):
        for hook, (sums,) in by_hook.items():
            lengths, squares = np.split(sums.total, 2)
            if not lengths[0]:
                raise UsageError(f"Every row of {selection.name} is zero at {hook}. Select other rows or hooks.")
            lines += [
                {
                    **place(selection, hook, sums.count),
                    "fit": fitted.name,
                    "k": count,
                    "accuracy": 1 - lengths[column] / lengths[0],
                    "explained_variance": 1 - squares[column] / squares[0],
                }
                for column, count in enumerate(ks, 1)
            ]
    details = {"components": components, "mean": means}
    return Result(frame(lines), hidden=PLACE, details=details, kind="reconstruction")


def _measure(axes: Floats, mean: Floats, ks: Sequence[int]) -> Measure:
    fitted = hashlib.sha256(axes.tobytes() + mean.tobytes()).hexdigest()
    return Measure(
        Sum, lambda block: Sum.of(misses(block.rows - mean, axes, ks)), ("misses", fitted, ks), merges=True, alone=True
    )
