"""A selection as an xarray whose coordinates are read only when they are used."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from xarray.backends import BackendArray
from xarray.core import indexing

from actstore.store.format import index
from actstore.store.read.lazy import dask_array

if TYPE_CHECKING:
    from actstore.store.selection import Selection

_FEW_ROWS = 1 << 20  # whose coordinates are read at once


def labelled_array(selection: Selection, dtype: np.dtype[Any]) -> xr.DataArray:
    values = dask_array(selection, dtype)
    hook = selection.hooks[0]
    columns = selection.columns
    if len(values) <= _FEW_ROWS:
        data = {name: column.to_numpy() for name, column in selection.frame(columns).items()}
    else:
        sample = selection.frame(columns, [next(selection.pieces(columns)).take(slice(1))])
        kinds = {name: sample[name].to_numpy().dtype for name in columns}
        data = {name: indexing.LazilyIndexedArray(_Column(selection, name, kinds[name])) for name in columns}
    coordinates = {f"input_{name}" if name == "feature" else name: xr.Variable("row", data[name]) for name in columns}
    about = {key: value for key, value in selection.describe(hook).items() if value is not None}
    return xr.DataArray(values, coordinates, ("row", "feature"), hook, about)


class _Column(BackendArray):
    def __init__(self, selection: Selection, name: str, dtype: np.dtype[Any]) -> None:
        self._selection, self._name = selection, name
        self._starts = np.cumsum([0, *selection.counts()])
        self.shape = (int(self._starts[-1]),)
        self.dtype = np.dtype(object) if dtype.kind in "biu" and _may_be_null(selection, name) else dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)

    def _read(self, key: tuple[Any, ...]) -> NDArray[Any]:
        """`key` holds a row, a slice or ascending rows."""
        rows = np.arange(*key[0].indices(self.shape[0])) if isinstance(key[0], slice) else np.asarray(key[0])
        wanted, out = rows.ravel(), np.empty(rows.size, self.dtype)
        bounds = np.searchsorted(wanted, self._starts)
        for piece in self._selection.pieces([self._name], np.flatnonzero(np.diff(bounds)).tolist()):
            where = slice(*bounds[piece.part : piece.part + 2])
            column = self._selection.frame([self._name], [piece])[self._name].to_numpy()
            out[where] = column[wanted[where] - self._starts[piece.part]]
        return out.reshape(rows.shape)


def _may_be_null(selection: Selection, column: str) -> bool:
    """Whether a column of whole numbers or of booleans may have a NULL."""
    datasets = selection.union.datasets
    if column in ("sequence", "document"):
        return False
    if column in ("position", "token_id", "from_end") and column not in selection.union.own_columns:
        lacks_ids = column == "token_id" and any(dataset.record.is_imported for dataset in datasets)
        return lacks_ids or not selection.has_tokens
    facts = (index.bounds(dataset, [column]) for dataset in datasets)
    return any(f"nulls.{column}" not in some.column_names or np.any(some[f"nulls.{column}"]) for some in facts)
