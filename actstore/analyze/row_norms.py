"""`norms`: how long rows are, and which tokens have the longest."""

import pandas as pd

from actstore.analyze.lengths import LENGTHS
from actstore.analyze.massive_rows import located, longest_rows, warnings
from actstore.analyze.scan import scan
from actstore.analyze.subjects import PLACE, analysed, frame, named_by_model, place
from actstore.options import Address, Workers, checked
from actstore.results import Result
from actstore.runtime import Executor
from actstore.store import SEQUENCE_KEY, Selections

_LISTED, _NAMED = 20, 3  # rows for each hook in the details, and tokens in the table


@checked
def norms(datasets: Selections, *, workers: Workers = None, address: Address = None) -> Result:
    """Measure the lengths (L2 norms) of the rows for each dataset and hook, and find the tokens with the longest rows.

    `massive` counts the rows that are more than five times as long as the median. `sequence` and `position` locate
    the longest row, and in a union `member` says which dataset has it. `tokens` names the tokens of the longest rows.
    The median and the 99th percentile (`p99`) are exact up to 16,384 rows, and accurate to about 0.1% above that.

    It reads the activations once, and memory does not grow with the rows. In Python, `details["longest"]` is a table
    of the 20 longest rows at each hook.

    Args:
        datasets: One or more datasets.

    Examples:
        actstore analyze norms acts stories web --plot norms.png
    """
    selections, lines, tables = analysed(datasets), [], []
    executor = Executor(workers, address)
    with executor.session():
        scanned = [{hook: some for hook, (some,) in one.items()} for one in scan(selections, [LENGTHS], executor)]
        notes = [note for pair in zip(selections, scanned, strict=True) for note in warnings(*pair, executor)]
    for selection, lengths in zip(selections, scanned, strict=True):
        top = pd.concat([longest_rows(some)[:_LISTED].assign(hook=hook) for hook, some in lengths.items()])
        tables.append(located(selection, top).assign(dataset=selection.name))
        for hook, rows in tables[-1].groupby("hook", sort=False):
            some = lengths[hook]
            lines.append(
                {
                    **place(selection, hook, some.count),
                    "median": some.quantile(0.5),
                    "mean": some.mean,
                    "p99": some.quantile(0.99),
                    "largest": some.longest[0],
                    "massive": some.massive()[0],
                    **{name: rows[name].iloc[0] for name in ("member", "sequence", "position", "token")},
                    "tokens": " ".join(rows["shown"].dropna().unique()[:_NAMED]),
                }
            )
    table, longest = frame(lines), pd.concat(tables, ignore_index=True).drop(columns=["shown", SEQUENCE_KEY])
    digest = named_by_model(table).drop(columns=[*PLACE, "token"])
    if not any(selection.union.has_several for selection in selections):
        digest = digest.drop(columns="member")
    return Result(table, notes=notes, digest=digest, details={"longest": longest}, kind="norms")
