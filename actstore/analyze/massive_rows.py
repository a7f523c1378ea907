"""A few very long rows can decide a spectrum or a principal component alone. This finds them, and a filter for them."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

from actstore.analyze.lengths import COARSE_LENGTHS, LENGTHS, Lengths
from actstore.analyze.scan import MOMENTS, scan
from actstore.errors import flag, listing
from actstore.hooks import describe_hooks
from actstore.printing import shown_token
from actstore.runtime import Executor
from actstore.stats import Moments
from actstore.store import SEQUENCE_KEY, Selection

_MOST_ROWS, _MOST_VALUES, _MOST_SEQUENCES = 8, 20, 200  # that a filter lists


def scan_moments(
    selections: Sequence[Selection], executor: Executor, warn: bool = True
) -> tuple[list[dict[str, Moments]], list[str]]:
    """The moments of each selection by hook, from one pass, and a warning for each that a few massive rows dominate."""
    with_rows = [selection for selection in selections if selection.record.has_rows]
    scanned = iter(scan(with_rows, [MOMENTS, COARSE_LENGTHS], executor) if with_rows else [])
    moments, notes = [], []
    for selection in selections:
        if selection in with_rows:
            by_hook = next(scanned)
            if warn:
                notes += warnings(selection, {hook: lengths for hook, (_, lengths) in by_hook.items()}, executor)
        else:
            (by_hook,) = scan([selection], [MOMENTS], Executor())
        moments.append({hook: statistics[0] for hook, statistics in by_hook.items()})
    return moments, notes


def warnings(selection: Selection, lengths: Mapping[str, Lengths], executor: Executor) -> list[str]:
    """One note for all the hooks at which under 1% of the rows hold over half of the squared length."""
    dominated = {hook: some for hook, some in lengths.items() if some.is_dominated}
    if not dominated:
        return []
    if selection.union.has_several:
        (scanned,) = scan([selection], [LENGTHS], executor)
        dominated = {hook: scanned[hook][0] for hook in dominated}
    worst = max(dominated.values(), key=lambda some: some.massive()[1])
    count, share = worst.massive()
    massive = [longest_rows(some)[some.longest > some.cutoff] for some in dominated.values()]
    is_all = all(some.longest[-1] <= some.cutoff for some in dominated.values())
    rows = pd.concat(massive).sort_values("length", ascending=False).drop_duplicates([SEQUENCE_KEY, "position"])
    return [
        f"A few massive rows dominate {selection.name} at {describe_hooks(dominated)}: {count:,} of its "
        f"{worst.count:,} rows hold {'up to ' if len(dominated) > 1 else ''}{share:.1%} of the squared length, so the "
        f"top components describe mostly them. {_advice(selection, rows, is_all)}"
    ]


def longest_rows(lengths: Lengths) -> pd.DataFrame:
    return pd.DataFrame({SEQUENCE_KEY: lengths.sequences, "position": lengths.positions, "length": lengths.longest})


def located(selection: Selection, rows: pd.DataFrame) -> pd.DataFrame:
    """Some of `longest_rows` with their `sequence`, the dataset that has it (`member`), and their tokens if any."""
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


def _advice(selection: Selection, rows: pd.DataFrame, is_all: bool) -> str:
    """`rows` are the massive rows, the longest first, or if not `is_all` only the longest of them."""
    filters, about, per_token = [], "", selection.per_token
    if per_token and (rows["position"] == 0).any():
        filters, rows = ["position > 0"], rows[rows["position"] > 0]
    if len(rows):
        rows = located(selection, rows)
        ids, positions = rows["token_id"].dropna().unique(), rows["position"].unique()
        if per_token and is_all and len(rows) <= _MOST_ROWS:
            for member, sequence, position in rows[["member", "sequence", "position"]].itertuples(index=False):
                filters.append(f"NOT ({_within(selection, member)}sequence = {sequence} AND position = {position})")
        elif per_token and 0 < len(ids) <= _MOST_VALUES:
            about = f", and every other row of the tokens {listing(rows['shown'].dropna().unique(), 5)}"
            filters.append(f"token_id NOT IN ({_joined(ids)})")
        elif per_token and len(positions) <= _MOST_VALUES:
            about = ", and every other row at their positions"
            filters.append(f"position NOT IN ({_joined(positions)})")
        else:
            about, rows = ", with their whole sequences" if per_token else "", rows.drop_duplicates(SEQUENCE_KEY)
            is_all = is_all and len(rows) <= _MOST_SEQUENCES
            for member, sequences in rows[:_MOST_SEQUENCES].groupby("member")["sequence"]:
                filters.append(f"NOT ({_within(selection, member)}sequence IN ({_joined(sequences)}))")
    return (
        f"To leave {'them' if is_all else 'the longest of them'} out{about}, use "
        f"{flag('where', ' AND '.join(filters))}."
    )


def _within(selection: Selection, member: object) -> str:
    """The datasets of a union each number their own sequences."""
    return f"dataset = '{member}' AND " if selection.union.has_several else ""


def _joined(numbers: Iterable[float]) -> str:
    return ", ".join(map(str, np.sort(np.fromiter(numbers, np.int64))))
