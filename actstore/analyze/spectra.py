"""Singular values, from the Gram matrix."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from actstore.analyze.massive_rows import scan_moments
from actstore.analyze.subjects import PLACE, analysed, frame, named_by_model, place, side_by_side
from actstore.errors import flag, listing
from actstore.options import Address, Workers, checked
from actstore.results import Result
from actstore.runtime import Executor
from actstore.stats import Floats, Moments
from actstore.store import Selection, Selections

_SHOWN = 5


def singular_values(moments: Moments, subtract_mean: bool) -> Floats:
    """As many as there are rows or columns, whichever are fewer, the largest first."""
    squares = np.linalg.eigvalsh(moments.scatter if subtract_mean else moments.gram)[::-1]
    return np.asarray(np.sqrt(squares[: moments.count].clip(0)))


@checked
def spectrum(
    datasets: Selections, *, subtract_mean: bool = False, workers: Workers = None, address: Address = None
) -> Result:
    """Compute the singular values of the matrix of selected rows, for each dataset and hook.

    Singular values grow with the number of rows, so a note says when the datasets differ in size. Another says when
    a few massive rows dominate. The values are accurate to about 1e-8 times the largest. It reads the activations
    once, and memory grows with the square of the width.

    Args:
        datasets: One or more datasets.
        subtract_mean: Subtract the mean row from every row first.

    Examples:
        actstore analyze spectrum acts stories web --layers 6 --sample 500 --plot spectrum.png
    """
    selections = analysed(datasets)
    moments, warnings = scan_moments(selections, Executor(workers, address))
    return spectrum_result(selections, moments, subtract_mean, warnings)


def spectrum_result(
    selections: list[Selection],
    statistics: list[dict[str, Moments]],
    subtract_mean: bool = False,
    warnings: Sequence[str] = (),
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
    if table["rows"].nunique() > 1:
        counts = named_by_model(table).drop_duplicates("dataset")
        each = listing(f"{name} {rows:,}" for name, rows in zip(counts["dataset"], counts["rows"], strict=True))
        notes.append(
            f"The row counts differ ({each}), so the spectra are not comparable. Make them equal with "
            f"{flag('sample', int(counts['rows'].min()))}."
        )
    largest = named_by_model(table)[table["index"] < _SHOWN].assign(
        index=lambda top: "σ" + (top["index"] + 1).astype(str)
    )
    digest = side_by_side(largest, ["dataset", "hook", "rows"], "index", "singular_value")
    return Result(table, notes=[*notes, *warnings], hidden=PLACE, digest=digest, kind="spectrum")
