"""The result of a query. A long one holds no table: it reads the rows that are printed, and streams its JSON."""

import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import pandas as pd

from actstore.results import Result, check_suffix
from actstore.store import EXPORT_SUFFIXES, SPANS, Export, Selection

FEW_ROWS = 200_000  # whose table is made at once
_ROWS_AT_ONCE = 256  # as records
_ROWS_IN_A_REPR = 30


class Listing(Result):
    def __init__(
        self,
        export: Export,
        count: int,
        whole: Callable[[], pd.DataFrame],
        slices: Callable[[], Iterator[pd.DataFrame]] | None,
        with_values: bool = False,
        **options: Any,
    ) -> None:
        """`whole` makes the table of `count` rows, and `slices` gives the same rows in bounded memory."""
        selection = export.selection
        self._export = export
        self._with_values = with_values
        hidden = ["token_id", "document", *({"from_end", *SPANS} - set(selection.union.own_columns))]
        if not selection.has_tokens:
            hidden += ["position", "token", *selection.union.token_columns]
        if len(selection.hooks) == 1:
            hidden.append("hook")
        self._selection, self._count = selection, count
        self._lazy = (whole, slices) if slices and count > FEW_ROWS else None
        super().__init__(
            [] if self._lazy else whole(), hidden=hidden, kind="query", save_values=export.write, **options
        )

    @classmethod
    def of(cls, export: Export, table: pd.DataFrame, **options: Any) -> Self:
        return cls(export, len(table), lambda: table, None, **options)

    @functools.cached_property
    def table(self) -> pd.DataFrame:
        if self._lazy:
            self._table, self._lazy = self._lazy[0](), None
        return pd.DataFrame(self._table)

    def __len__(self) -> int:
        return self._count

    def records(self, most: int | None = None) -> list[dict[str, Any]]:
        return list(itertools.islice(self._each_record(), most)) if self._lazy else super().records(most)

    def save(self, path: str | Path) -> None:
        if self._with_values:
            check_suffix(path, EXPORT_SUFFIXES)
        super().save(path)

    def _write_parquet(self, draft: Path, metadata: dict[bytes, bytes]) -> None:
        if self._with_values:
            self._export.write(draft, metadata)
        else:
            super()._write_parquet(draft, metadata)

    def _each_record(self) -> Iterator[dict[str, Any]]:
        for table in self._lazy[1]() if self._lazy else [self.table]:
            for start in range(0, len(table), _ROWS_AT_ONCE):
                yield from Result(table.iloc[start : start + _ROWS_AT_ONCE]).records()

    def _for_people(self) -> pd.DataFrame:
        return pd.DataFrame(self._shown(_ROWS_IN_A_REPR)) if self._lazy else super()._for_people()

    def _shown(self, most: int) -> list[dict[str, Any]]:
        """A token that is only part of a character is shown by its bytes."""
        records = super()._shown(most)
        partial = [record for record in records if "\ufffd" in (record.get("token") or "")]
        union = self._selection.union
        tokens = [(union.sequence_key(one.get("dataset"), one["sequence"]), one["position"]) for one in partial]
        exact = _token_bytes(self._selection, tokens) if tokens else {}
        for record, token in zip(partial, tokens, strict=True):
            record["token"] = exact[token]
        return records


def _token_bytes(selection: Selection, tokens: list[tuple[int, int]]) -> dict[tuple[int, int], bytes]:
    """The bytes of a few tokens, each given by its sequence's key and its position."""
    positions = ", ".join(str(int(position)) for _, position in tokens)
    near = selection.whole(selection.union.only_sequences(key for key, _ in tokens), f"position IN ({positions})")
    exact: dict[tuple[int, int], bytes] = {}
    for piece in near.pieces(["token", "text"]):
        places = zip(piece.sequence_numbers.tolist(), piece.positions.tolist(), strict=True)
        exact |= zip(places, piece.columns.token_bytes(), strict=True)
    return exact
