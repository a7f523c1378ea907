"""The result of a query. A long one holds no table: it reads the rows that are printed, and streams its JSON."""

import functools
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any, Self

import pandas as pd

from actstore.results import Result
from actstore.store.format.columns import SPANS
from actstore.store.selection import Selection, reader_of

FEW_ROWS = 200_000  # whose table is made at once
_ROWS_AT_ONCE = 256  # as records
_ROWS_IN_A_REPR = 30


class Listing(Result):
    def __init__(
        self,
        selection: Selection,
        count: int,
        whole: Callable[[], pd.DataFrame],
        slices: Callable[[], Iterator[pd.DataFrame]] | None,
        **options: Any,
    ) -> None:
        """`whole` makes the table of `count` rows, and `slices` gives the same rows in bounded memory."""
        hidden = ["token_id", "document", *({"from_end", *SPANS} - set(reader_of(selection).own_columns))]
        if not reader_of(selection).has_tokens:
            hidden += ["position", "token", *reader_of(selection).token_columns]
        if len(selection.hooks) == 1:
            hidden.append("hook")
        self._selection, self._count = selection, count
        self._lazy = (whole, slices) if slices and count > FEW_ROWS else None
        super().__init__([] if self._lazy else whole(), hidden=hidden, kind="query", **options)

    @classmethod
    def of(cls, selection: Selection, table: pd.DataFrame, **options: Any) -> Self:
        return cls(selection, len(table), lambda: table, None, **options)

    @functools.cached_property
    def table(self) -> pd.DataFrame:
        if self._lazy:
            self._table, self._lazy = self._lazy[0](), None
        return pd.DataFrame(self._table)

    def __len__(self) -> int:
        return self._count

    def records(self, most: int | None = None) -> list[dict[str, Any]]:
        return list(itertools.islice(self._each_record(), most)) if self._lazy else super().records(most)

    def _each_record(self) -> Iterator[dict[str, Any]]:
        for table in self._lazy[1]() if self._lazy else [self.table]:
            for start in range(0, len(table), _ROWS_AT_ONCE):
                yield from Result(table.iloc[start : start + _ROWS_AT_ONCE]).records()

    def _json_pieces(self) -> Iterator[str]:
        yield "["
        for index, record in enumerate(self._each_record()):
            yield (",\n " if index else "") + json.dumps(record, default=str)
        yield "]"

    def _for_people(self) -> pd.DataFrame:
        return pd.DataFrame(self._shown(_ROWS_IN_A_REPR)) if self._lazy else super()._for_people()

    def _shown(self, most: int) -> list[dict[str, Any]]:
        """A token that is only part of a character is shown by its bytes."""
        records = super()._shown(most)
        partial = [record for record in records if "\ufffd" in (record.get("token") or "")]
        reader = reader_of(self._selection)
        exact = reader.token_bytes(
            [(reader.sequence_key(r.get("dataset"), r["sequence"]), r["position"]) for r in partial]
        )
        for record, content in zip(partial, exact, strict=True):
            record["token"] = content
        return records
