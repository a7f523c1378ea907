"""A selection as an xarray whose coordinates are read only when they are used."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import dask.array
import numpy as np
import xarray as xr
from numpy.typing import NDArray
from xarray.backends import BackendArray
from xarray.core import indexing

from actstore.errors import UsageError, flag, listing
from actstore.results import free_name
from actstore.store.format import index
from actstore.store.read.lazy import dask_array

if TYPE_CHECKING:
    from actstore.store.selection import Selection

_FEW_ROWS = 1 << 20  # whose coordinates are read at once


def labelled_array(selection: Selection, dtype: np.dtype[Any]) -> xr.DataArray:
    hooks = selection.hooks
    if len(set(map(selection.width, hooks))) > 1:
        widths = listing((f"{hook} has {selection.width(hook):,}" for hook in hooks), 4)
        raise UsageError(
            f"One array needs hooks of one width, and {widths}. Pick some with {flag('hooks')}, or use .save()."
        )
    selection.require_some()
    arrays = [dask_array(selection.at([hook]), dtype) for hook in hooks]
    places = [selection.describe(hook) for hook in hooks]
    if len(hooks) == 1:
        about = {key: value for key, value in places[0].items() if value is not None}
        return xr.DataArray(arrays[0], _row_coordinates(selection, ["feature"]), ("row", "feature"), hooks[0], about)
    names = [name for name in ("hook", "layer", "head") if all(place.get(name) is not None for place in places)]
    coordinates = _row_coordinates(selection, ["feature", *names])
    coordinates |= {name: xr.Variable("hook", [place[name] for place in places]) for name in names}
    about = {"model": places[0]["model"]}
    return xr.DataArray(dask.array.stack(arrays), coordinates, ("hook", "row", "feature"), "activations", about)


def _row_coordinates(selection: Selection, ours: list[str]) -> dict[str, xr.Variable]:
    """A user's column with one of our names gets `input_` in front."""
    columns = selection.columns
    if len(selection) <= _FEW_ROWS:
        data = {name: column.to_numpy() for name, column in selection.frame(columns).items()}
    else:
        sample = selection.frame(columns, [next(selection.pieces(columns)).take(slice(1))])
        kinds = {name: sample[name].to_numpy().dtype for name in columns}
        data = {name: indexing.LazilyIndexedArray(_Column(selection, name, kinds[name])) for name in columns}
    free = {name: free_name(name, [*columns, *ours]) if name in ours else name for name in columns}
    return {free[name]: xr.Variable("row", data[name]) for name in columns}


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
