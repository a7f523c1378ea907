"""Cosine bias: how far a set of rows points one way."""

from actstore.analyze.scan import UNIT_SUM, scan
from actstore.analyze.subjects import PLACE, analysed, frame, named_by_model, place, side_by_side
from actstore.errors import UsageError
from actstore.options import Address, Workers, checked
from actstore.results import Result
from actstore.runtime import Executor
from actstore.stats import Floats, UnitSum
from actstore.store import Selection, Selections


def mean_pairwise_cosine(unit_sum: Floats, count: int) -> float:
    """Mean cosine over all distinct pairs of rows, from the sum of their unit vectors."""
    return float(unit_sum @ unit_sum - count) / (count * (count - 1))


@checked
def cosine(datasets: Selections, *, workers: Workers = None, address: Address = None) -> Result:
    """Measure the mean cosine similarity over all pairs of different rows, for each dataset and hook.

    A value near 1 means that the rows point the same way, and 0 that they share no direction. A row of zeros has no
    direction, so it is left out and counted. It reads the activations once, and memory grows only with the width.

    Args:
        datasets: One or more datasets.

    Examples:
        actstore analyze cosine acts stories web --plot cosine.png
        actstore analyze cosine acts "stories[genre = 'fantasy']" --layers 0-3 -o cosine.csv
    """
    selections = analysed(datasets)
    scanned = scan(selections, [UNIT_SUM], Executor(workers, address))
    return cosine_result(selections, [{hook: units for hook, (units,) in by_hook.items()} for by_hook in scanned])


def cosine_result(selections: list[Selection], unit_sums: list[dict[str, UnitSum]]) -> Result:
    lines, notes = [], []
    for selection, by_hook in zip(selections, unit_sums, strict=True):
        for hook, units in by_hook.items():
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
    digest = side_by_side(named_by_model(table), ["hook"], "dataset", "cosine") if len(selections) > 1 else None
    return Result(table, notes=notes, hidden=PLACE, digest=digest, kind="cosine")
