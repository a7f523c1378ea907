"""A selection as a Dask array, and as an xarray whose coordinates are read only when they are used."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from xarray.backends import BackendArray
from xarray.core import indexing

from actstore.store.read.lazy import dask_array
from actstore.store.read.stream import Reader

_FEW_ROWS = 1 << 20  # whose coordinates are read at once


def labelled_array(reader: Reader, columns: list[str], dtype: np.dtype[Any]) -> xr.DataArray:
    values, hook = dask_array(reader, dtype), reader.hooks[0]
    if len(values) <= _FEW_ROWS:
        data = {name: column.to_numpy() for name, column in reader.frame(columns).items()}
    else:
        sample = reader.frame(columns, [next(reader.pieces(columns)).take(slice(1))])
        kinds = {name: sample[name].to_numpy().dtype for name in columns}
        data = {name: indexing.LazilyIndexedArray(_Column(reader, name, kinds[name])) for name in columns}
    coordinates = {f"input_{name}" if name == "feature" else name: xr.Variable("row", data[name]) for name in columns}
    about = {key: value for key, value in reader.describe(hook).items() if value is not None}
    return xr.DataArray(values, coordinates, ("row", "feature"), hook, about)


class _Column(BackendArray):
    def __init__(self, reader: Reader, name: str, dtype: np.dtype[Any]) -> None:
        self._reader, self._name = reader, name
        self._starts = np.cumsum([0, *reader.counts()])
        self.shape = (int(self._starts[-1]),)
        self.dtype = np.dtype(object) if dtype.kind in "biu" and reader.may_be_null(name) else dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)

    def _read(self, key: tuple[Any, ...]) -> NDArray[Any]:
        """`key` holds a row, a slice or ascending rows."""
        rows = np.arange(*key[0].indices(self.shape[0])) if isinstance(key[0], slice) else np.asarray(key[0])
        wanted, out = rows.ravel(), np.empty(rows.size, self.dtype)
        bounds = np.searchsorted(wanted, self._starts)
        for piece in self._reader.pieces([self._name], np.flatnonzero(np.diff(bounds)).tolist()):
            where = slice(*bounds[piece.part : piece.part + 2])
            column = self._reader.frame([self._name], [piece])[self._name].to_numpy()
            out[where] = column[wanted[where] - self._starts[piece.part]]
        return out.reshape(rows.shape)
