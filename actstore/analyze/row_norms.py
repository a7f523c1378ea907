"""`norms`: how long rows are, and which tokens have the longest."""

import pandas as pd

from actstore.analyze.lengths import LENGTHS, Lengths
from actstore.analyze.scan import scan
from actstore.analyze.subjects import PLACE, analysed, frame, named_by_model, place
from actstore.options import Address, Workers, checked
from actstore.printing import shown_token
from actstore.results import Result
from actstore.runtime import Executor
from actstore.store import SEQUENCE_KEY, Selection, Selections

_NAMED = 3  # tokens in the table


@checked
def norms(datasets: Selections, *, workers: Workers = None, address: Address = None) -> Result:
    """Measure the lengths (L2 norms) of the rows for each dataset and hook, and find the tokens with the longest rows.

    `massive` counts the rows that are more than five times as long as the median, which other analyses leave out.
    `sequence` and `position` locate the longest row, and in a union `member` says which dataset has it. `tokens` names
    the tokens of the longest rows. The median and the 99th percentile (`p99`) are exact up to 16,384 rows, and accurate
    to about 0.1% above that.

    It reads the activations once, and memory does not grow with the rows. In Python, `details["longest"]` is a table
    of the 20 longest rows at each hook.

    Args:
        datasets: One or more datasets.

    Examples:
        actstore analyze norms acts stories web --plot norms.png
    """
    selections = [selection.with_massive() for selection in analysed(datasets)]
    scanned = [
        {hook: some for hook, (some,) in one.items()} for one in scan(selections, [LENGTHS], Executor(workers, address))
    ]
    lines = []
    tables = []
    for selection, lengths in zip(selections, scanned, strict=True):
        top = pd.concat([_longest_rows(some).assign(hook=hook) for hook, some in lengths.items()])
        tables.append(_located(selection, top).assign(dataset=selection.name))
        for hook, rows in tables[-1].groupby("hook", sort=False):
            some = lengths[hook]
            lines.append(
                {
                    **place(selection, hook, some.count),
                    "median": some.quantile(0.5),
                    "mean": some.mean,
                    "p99": some.quantile(0.99),
                    "largest": some.longest[0],
                    "massive": some.massive,
                    **{name: rows[name].iloc[0] for name in ("member", "sequence", "position", "token")},
                    "tokens": " ".join(rows["shown"].dropna().unique()[:_NAMED]),
                }
            )
    table, longest = frame(lines), pd.concat(tables, ignore_index=True).drop(columns=["shown", SEQUENCE_KEY])
    digest = named_by_model(table).drop(columns=[*PLACE, "token"])
    if not any(selection.union.has_several for selection in selections):
        digest = digest.drop(columns="member")
    return Result(table, digest=digest, details={"longest": longest}, kind="norms")


def _longest_rows(lengths: Lengths) -> pd.DataFrame:
    return pd.DataFrame({SEQUENCE_KEY: lengths.sequences, "position": lengths.positions, "length": lengths.longest})


def _located(selection: Selection, rows: pd.DataFrame) -> pd.DataFrame:
    """Some of `_longest_rows` with their `sequence`, the dataset that has it (`member`), and their tokens if any."""
    near = selection.whole(selection.union.only_sequences(rows[SEQUENCE_KEY]))
    if not selection.has_tokens:
        near = near.select(pool=selection.view.pool, keep_first=selection.view.keep_first)
        rows = rows.assign(position=None)
    tables = []
    wanted = pd.MultiIndex.from_frame(rows[[SEQUENCE_KEY, "position"]])
    for piece in near.pieces(["token", "text"]):
        if selection.has_tokens:
            piece = piece.keep(pd.MultiIndex.from_arrays([piece.sequence_numbers, piece.positions]).isin(wanted))
        table = near.frame([SEQUENCE_KEY, "dataset", "sequence", "position", "token", "token_id"], [piece])
        is_known = len(table) and table["token"].notna().all()
        tables.append(table.assign(shown=list(map(shown_token, piece.columns.token_bytes())) if is_known else None))
    keys = [SEQUENCE_KEY, "position"] if selection.has_tokens else [SEQUENCE_KEY]
    described = pd.concat(tables).rename(columns={"dataset": "member"})
    return rows.merge(described if selection.has_tokens else described.drop(columns="position"), how="left", on=keys)
