"""`--keep last|mean --where SQL`: which of each sequence's tokens are pooled."""

from collections import Counter

import numpy as np
import pyarrow as pa

from actstore.extract.plan.plans import Batch, free_names
from actstore.models import Model, exact_vocabulary
from actstore.store import POOLED, Columns, RowColumns, Vocabulary, columns_of, token_column, token_field


class PoolingFilter:
    """Marks the tokens that pass a filter, and leaves out the sequences in which none does.

    Position 0 never passes unless `keep_first` is set, as in any other pooling.
    """

    def __init__(self, model: Model, where: str, keep_first: bool) -> None:
        self._where, self._keep_first = where, keep_first
        partial = [token if isinstance(token, bytes) else None for token in exact_vocabulary(model)]
        self._vocabulary = Vocabulary(pa.array(model.vocabulary), pa.array(partial, pa.binary()))

    def __call__(self, batch: Batch, counts: Counter[str]) -> Batch:
        ours, theirs = batch
        sizes = np.asarray(ours["token_count"], np.int64)
        bounds = np.append(0, np.cumsum(sizes))
        owners = np.repeat(np.arange(len(ours)), sizes)
        positions = np.arange(len(owners)) - bounds[owners]
        named = dict(zip(free_names(list(theirs)), theirs.values(), strict=True))
        listed = [token_column(name) for name in ours.column_names if name.startswith(token_field(""))]
        names = Columns.of_texts(list(named), listed)
        table = pa.table([*ours.columns, *named.values()], [*ours.column_names, *named])
        tokens = RowColumns(table, owners, positions, names, lambda: self._vocabulary)
        known = [name for name in names.names if name != "sequence"]  # those are numbered after this
        passing = tokens.passing(self._where, columns_of(self._where, known)) & ((positions > 0) | self._keep_first)
        kept = np.flatnonzero(np.bincount(owners[passing], minlength=len(ours)))
        counts.update(unpooled_sequences=len(ours) - len(kept), pooled_tokens=int(passing.sum()))
        ours = ours.append_column(POOLED, pa.LargeListArray.from_arrays(bounds, passing))
        return ours.take(kept), {name: column.take(kept) for name, column in theirs.items()}
