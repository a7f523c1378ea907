"""Cosine bias: how far a set of rows points one way."""

from actstore.analyze.scan import UNIT_SUM, scan
from actstore.analyze.subjects import PLACE, analysed, frame, place, side_by_side
from actstore.errors import UsageError
from actstore.options import Address, Workers, checked
from actstore.results import Result
from actstore.runtime.executor import Executor
from actstore.stats import Floats
from actstore.store.selection import Selections


def mean_pairwise_cosine(unit_sum: Floats, count: int) -> float:
    """Mean cosine over all distinct pairs of rows, from the sum of their unit vectors."""
    return float(unit_sum @ unit_sum - count) / (count * (count - 1))


@checked
def cosine(datasets: Selections, *, workers: Workers = None, address: Address = None) -> Result:
    """The mean cosine over all distinct pairs of rows, for each dataset and hook.

    One pass; memory grows with the width alone. A row of zeros has no direction: it is left out and counted.

    Args:
        datasets: One or more.
    """
    selections, lines, notes = analysed(datasets), [], []
    for selection, found in zip(selections, scan(selections, [UNIT_SUM], Executor(workers, address)), strict=True):
        for hook, (units,) in found.items():
            if units.count < 2:
                raise UsageError(
                    f"A cosine needs two rows that are not zero, and {selection.name} has {units.count} at {hook}. "
                    "Select more rows."
                )
            if units.zeros:
                notes.append(f"Rows of zeros left out of {selection.name} at {hook}: {units.zeros:,}.")
            bias = mean_pairwise_cosine(units.total, units.count)
            lines.append({**place(selection, hook, units.count), "cosine": bias})
    table = frame(lines)
    digest = side_by_side(table, ["hook"], "dataset", "cosine") if len(selections) > 1 else None
    return Result(table, notes=notes, hidden=PLACE, digest=digest, kind="cosine")
