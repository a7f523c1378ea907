"""Singular values, from the Gram matrix."""

import numpy as np
import pandas as pd

from actstore.analyze.eigen import singular_values
from actstore.analyze.scan import MOMENTS, scan
from actstore.analyze.subjects import PLACE, analysed, frame, named_by_model, place, side_by_side
from actstore.errors import flag, listing
from actstore.options import Address, Workers, checked
from actstore.results import Result
from actstore.runtime import Executor
from actstore.stats import Moments
from actstore.store import Selection, Selections

_SHOWN = 5


@checked
def spectrum(
    datasets: Selections, *, subtract_mean: bool = False, workers: Workers = None, address: Address = None
) -> Result:
    """Compute the singular values of the matrix of selected rows, for each dataset and hook.

    Singular values grow with the number of rows, so where those differ, the figure shows each value over the root of
    its count. The values are accurate to about 1e-8 times the largest. It reads the activations once, and memory grows
    with the width times the smaller of the width and the rows.

    Args:
        datasets: One or more datasets.
        subtract_mean: Subtract the mean row from every row first.

    Examples:
        actstore analyze spectrum acts stories web --layers 6 --sample 500 --plot spectrum.png
    """
    selections = analysed(datasets)
    scanned = scan(selections, [MOMENTS], Executor(workers, address))
    moments = [{hook: one for hook, (one,) in by_hook.items()} for by_hook in scanned]
    return spectrum_result(selections, moments, subtract_mean)


def spectrum_result(
    selections: list[Selection],
    statistics: list[dict[str, Moments]],
    subtract_mean: bool = False,
) -> Result:
    tables = []
    for selection, by_hook in zip(selections, statistics, strict=True):
        for hook, moments in by_hook.items():
            values = singular_values(moments, subtract_mean)
            numbered = {"index": np.arange(len(values)), "singular_value": values}
            tables.append(pd.DataFrame({**place(selection, hook, moments.count), **numbered}))
    table = frame(tables)
    notes = []
    if table["index"].max() >= _SHOWN:
        notes.append(
            f"Only the {_SHOWN} largest values are printed. For all of them, use {flag('output')}, {flag('json')} or "
            f"{flag('plot')}."
        )
    counts = named_by_model(table).drop_duplicates("dataset")
    if counts["rows"].nunique() > 1:
        each = listing(f"{name} {rows:,}" for name, rows in zip(counts["dataset"], counts["rows"], strict=True))
        notes.append(
            f"The row counts differ ({each}), so these values are not comparable until each is divided by the root of "
            f"its count, as in the figure. To make the counts equal, use {flag('sample', int(counts['rows'].min()))}."
        )
    largest = named_by_model(table)[table["index"] < _SHOWN].assign(
        index=lambda top: "σ" + (top["index"] + 1).astype(str)
    )
    digest = side_by_side(largest, ["dataset", "hook", "rows"], "index", "singular_value")
    return Result(table, notes=notes, hidden=PLACE, digest=digest, kind="spectrum")
