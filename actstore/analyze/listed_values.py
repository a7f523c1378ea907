"""The values of the rows that a query lists, in the order of its table."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from actstore.results import free_name
from actstore.stats import Integers
from actstore.store import Export, Piece, Selection, Slab, listed_columns, slab_pieces, slab_rows, table_of, values_of

_FLOAT32 = np.dtype(np.float32)


def all_rows(selection: Selection) -> Export:
    return Export.of(selection, _FLOAT32)


def scored_rows(selection: Selection, added: Callable[[str, Piece], Mapping[str, Any]]) -> Export:
    """All rows, once for each hook. `added` gives the columns that a piece gains there, such as its scores."""
    whole = all_rows(selection)
    columns = listed_columns(selection)

    def slabs(with_tables: bool) -> Iterator[Slab]:
        if not with_tables:
            yield from whole.slabs(False)
            return
        for hook in selection.hooks:
            one = selection.at([hook])
            for piece in slab_pieces(one, columns):
                yield Slab(values_of(one, piece, _FLOAT32), _with_columns(table_of(piece, columns), added(hook, piece)))

    return Export(selection, whole.counts, slabs, _FLOAT32)


def chosen_rows(selection: Selection, table: pd.DataFrame, chosen: list[tuple[Selection, Integers]]) -> Export:
    """Each of `chosen` is some of the hooks, and the numbers of their rows. The table lists those one after another."""

    def slabs(with_tables: bool) -> Iterator[Slab]:
        listed = pa.Table.from_pandas(table, preserve_index=False) if with_tables else None
        done = 0
        for some, rows in chosen:
            most = slab_rows(some)
            for start in range(0, len(rows), most):
                numbers = rows[start : start + most]
                yield Slab(_values_at(some, numbers), None if listed is None else listed.slice(done, len(numbers)))
                done += len(numbers)

    return Export(selection, {hook: len(rows) for some, rows in chosen for hook in some.hooks}, slabs, _FLOAT32)


def ranks(rows: Integers) -> Integers:
    """Where each of these rows comes among them, in the order of the dataset."""
    return np.argsort(np.argsort(rows))


def _values_at(selection: Selection, rows: Integers) -> dict[str, Any]:
    only = selection.only(rows)
    slabs = [values_of(only, piece, _FLOAT32) for piece in slab_pieces(only, [])]
    return {hook: np.concatenate([slab[hook] for slab in slabs])[ranks(rows)] for hook in selection.hooks}


def _with_columns(table: pa.Table, ours: Mapping[str, Any]) -> pa.Table:
    """A user's column of the same name stays, as `input_NAME`."""
    taken = [*table.column_names, *ours]
    table = table.rename_columns([free_name(name, taken) if name in ours else name for name in table.column_names])
    for name, values in ours.items():
        table = table.append_column(name, pa.array(values) if np.ndim(values) else pa.repeat(values, len(table)))
    return table
