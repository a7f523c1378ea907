"""Singular values, from the Gram matrix."""

import numpy as np
import pandas as pd

from actstore.analyze.scan import MOMENTS, scan
from actstore.analyze.subjects import PLACE, analysed, frame, place, side_by_side
from actstore.errors import listing
from actstore.options import Address, Workers, checked
from actstore.results import Result
from actstore.runtime.executor import Executor
from actstore.stats import Floats, Moments
from actstore.store.selection import Selections

_SHOWN = 5


def singular_values(moments: Moments, subtract_mean: bool) -> Floats:
    """As many as there are rows or columns, whichever are fewer, the largest first."""
    squares = np.linalg.eigvalsh(moments.scatter if subtract_mean else moments.gram)[::-1]
    return np.asarray(np.sqrt(squares[: moments.count].clip(0)))


@checked
def spectrum(
    datasets: Selections, *, subtract_mean: bool = False, workers: Workers = None, address: Address = None
) -> Result:
    """The singular values of the matrix of selected rows, for each dataset and hook.

    One pass; memory grows with the square of the width. Values are exact to about 1e-8 of the largest. They grow
    with the number of rows, so a note says when datasets differ in it.

    Args:
        datasets: One or more.
        subtract_mean: Subtract the mean row first.
    """
    selections, tables = analysed(datasets), []
    for selection, found in zip(selections, scan(selections, [MOMENTS], Executor(workers, address)), strict=True):
        for hook, (moments,) in found.items():
            values = singular_values(moments, subtract_mean)
            numbered = {"index": np.arange(len(values)), "singular_value": values}
            tables.append(pd.DataFrame({**place(selection, hook, moments.count), **numbered}))
    table = frame(tables)
    notes = [f"The {_SHOWN} largest are printed; -o, --json and --plot give all."]
    if table["rows"].nunique() > 1:
        counts = table.drop_duplicates("dataset")
        each = listing(f"{name} {rows:,}" for name, rows in zip(counts["dataset"], counts["rows"], strict=True))
        notes.append(
            f"The row counts differ ({each}), so the spectra are not comparable. Make them equal with --sample "
            f"{counts['rows'].min()}."
        )
    largest = table[table["index"] < _SHOWN].assign(index=lambda top: "σ" + (top["index"] + 1).astype(str))
    digest = side_by_side(largest, ["dataset", "hook", "rows"], "index", "singular_value")
    return Result(table, notes=notes, hidden=PLACE, digest=digest, kind="spectrum")
