"""`--keep last|mean --where SQL`: which of each sequence's tokens are pooled."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actstore.extract.plan.plans import Batch, free_names
from actstore.models.model import Model
from actstore.models.spelling import exact_vocabulary
from actstore.store.format.layout import POOLED, token_field
from actstore.store.format.vocabulary import Vocabulary
from actstore.store.read.characters import character_spans
from actstore.store.read.filters import columns_of, evaluate

_BUILT_IN = ("position", "token", "token_id", "from_end", "char_start", "char_end", "document", "text")


class Pooling:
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
        bounds, owners = np.concatenate([[0], np.cumsum(sizes)]), np.repeat(np.arange(len(ours)), sizes)
        positions = np.arange(len(owners)) - bounds[owners]
        named = dict(zip(free_names(list(theirs)), theirs.values(), strict=True))
        listed = [name.removeprefix(token_field("")) for name in ours.column_names if name.startswith(token_field(""))]
        names = columns_of(self._where, list(dict.fromkeys([*_BUILT_IN, *listed, *named])))
        table = {name: self._column(name, ours, named, owners, positions) for name in names or ["position"]}
        passing = evaluate(self._where, pa.table(table)) & ((positions > 0) | self._keep_first)
        kept = np.flatnonzero(np.bincount(owners[passing], minlength=len(ours)))
        counts.update(unpooled_sequences=len(ours) - len(kept), pooled_tokens=int(passing.sum()))
        ours = ours.append_column(POOLED, pa.LargeListArray.from_arrays(bounds, passing))
        return ours.take(kept), {name: column.take(kept) for name, column in theirs.items()}

    def _column(self, name: str, ours: pa.Table, theirs: Mapping[str, Any], owners: Any, positions: Any) -> pa.Array:
        if name in theirs:
            return _for_each_token(theirs[name], owners)
        if name in ("document", "text"):
            return _for_each_token(ours[name].combine_chunks(), owners)
        if token_field(name) in ours.column_names:
            return ours[token_field(name)].combine_chunks().flatten()
        if name in ("position", "from_end"):
            from_end = np.asarray(ours["token_count"])[owners] - 1 - positions
            return pa.array(positions if name == "position" else from_end, pa.int32())
        if name in ("char_start", "char_end"):
            return character_spans(self._vocabulary, ours)[name == "char_end"]
        ids = ours["token_ids"].combine_chunks().flatten()
        return ids if name == "token_id" else self._vocabulary.tokens.take(ids)


def _for_each_token(column: pa.Array, owners: Any) -> pa.Array:
    """Strings are not copied. DuckDB wants a dictionary without nulls or repeats."""
    if pa.types.is_dictionary(column.type):
        return pc.dictionary_encode(column.dictionary).take(column.indices).take(owners)
    return (column.dictionary_encode() if pa.types.is_large_string(column.type) else column).take(owners)
