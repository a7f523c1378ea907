"""A lazy view of a dataset: hooks, a row filter and a pooling."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import html
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from actstore.errors import UsageError
from actstore.hooks import describe_hooks
from actstore.options import Count, Layers, Names, Seed, checked
from actstore.results import Result, check_suffix, replacing
from actstore.store.arrays import Values
from actstore.store.dataset import Dataset
from actstore.store.reader import Reader
from actstore.store.rowset import Pool, RowSet, View

if TYPE_CHECKING:
    import dask.array
    import pandas as pd
    import torch
    import xarray as xr
    from numpy.typing import DTypeLike

    from actstore.store.batches import Batches


@dataclass(frozen=True, eq=False)
class Selection:
    """Rows and hooks of one dataset. Nothing is read until it is asked for.

    Get one from a store, as `store["stories"]`, and narrow it with `select`.

    Attributes:
        name: What the `dataset` column of a result calls it.
        hooks: The full names of its hooks.
    """

    name: str
    hooks: tuple[str, ...]
    _rowset: RowSet

    @checked
    def select(
        self,
        *,
        hooks: Names | None = None,
        layers: Layers | None = None,
        where: str | None = None,
        pool: Pool | None = None,
        keep_first: bool = False,
        center_rows: bool = False,
        sample: Count | None = None,
        seed: Seed | None = None,
        name: str | None = None,
    ) -> Selection:
        """A narrower view. Whatever the order of the calls, rows are filtered, pooled, sampled, then centred.

        Args:
            hooks: Full names, globs, sites such as resid_post, or resid. Default: all that is stored.
            layers: Only these layers, as in 0-3,7.
            where: A DuckDB condition on position, token, token_id, sequence, document, text, dataset and
                your own columns.
            pool: One row a sequence: its last, or its mean.
            keep_first: Keep position 0, which analyses, pooling, scores and batches leave out.
            center_rows: Subtract from each row the mean of its own coordinates, as TransformerLens does.
            sample: At most this many rows of each dataset, drawn at random and kept in order.
            name: What results call the selection. Default: the dataset's name, with the filters.
        """
        view = self._rowset.view
        changes: dict[str, Any] = {
            "filters": view.filters if where is None else (*view.filters, where),
            "keep_first": keep_first or view.keep_first,
            "center_rows": center_rows or view.center_rows,
        }
        given: dict[str, Any] = {"pool": pool, "sample": sample and min(sample, view.sample or sample), "seed": seed}
        view = dataclasses.replace(view, **changes, **{k: v for k, v in given.items() if v is not None})
        return Selection(
            name or (self.name if where is None else f"{self.name}[{where}]"),
            tuple(self._dataset.menu(self.hooks).pick(hooks, layers)),
            self._rowset if view == self._rowset.view else RowSet(self._dataset, view),
        )

    def __len__(self) -> int:
        return len(self._rowset)

    @property
    def columns(self) -> list[str]:
        """The columns of `rows`."""
        return self._rowset.columns

    @functools.cached_property
    def rows(self) -> pd.DataFrame:
        """A line for each row of the values, in their order. With a row a token, `text` is categorical."""
        return reader_of(self).frame(self.columns)

    def to_numpy(self, dtype: DTypeLike = "float32") -> Values:
        """The values of the one selected hook, as (rows, width). Refused if they would not fit in memory."""
        return reader_of(self).all_values(_float_dtype(dtype))

    def to_torch(self, dtype: DTypeLike | torch.dtype = "float32") -> torch.Tensor:
        """As `to_numpy`, in a tensor on the CPU."""
        import torch

        from actstore.store.batches import numpy_dtype, torch_dtype

        kind = torch_dtype(dtype)
        return torch.from_numpy(self.to_numpy(numpy_dtype(kind))).to(kind)

    def to_dask(self, dtype: DTypeLike = "float32") -> dask.array.Array:
        """As `to_numpy`, but lazy, with a chunk for each part of the dataset."""
        import dask.array
        from dask.delayed import delayed

        width, kind, rowset = reader_of(self).shape()[1], _float_dtype(dtype), delayed(self._rowset, traverse=False)
        chunks = [
            dask.array.from_delayed(delayed(_read_part)(rowset, part, self.hooks[0], kind), (count, width), kind)
            for part, count in enumerate(self._rowset.counts().tolist())
            if count
        ]
        joined: dask.array.Array = dask.array.concatenate(chunks)
        return joined

    def to_xarray(self, dtype: DTypeLike = "float32") -> xr.DataArray:
        """As `to_dask`, with dimensions `row` and `feature`, and the columns of `rows` as coordinates."""
        import xarray as xr

        values = self.to_dask(dtype)
        names = {name: f"input_{name}" if name == "feature" else name for name in self.columns}
        coordinates = {names[name]: ("row", column.to_numpy()) for name, column in self.rows.items()}
        about = {key: value for key, value in self._dataset.describe(self.hooks[0]).items() if value is not None}
        return xr.DataArray(values, coordinates, ("row", "feature"), self.hooks[0], about)

    def save(self, path: str | Path, dtype: DTypeLike = "float32") -> None:
        """Write what `to_numpy` gives to a .npy file, a part at a time."""
        check_suffix(path, [".npy"])
        shape, kind = reader_of(self).shape(), _float_dtype(dtype)
        with replacing(path) as draft, draft.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": kind.str, "fortran_order": False, "shape": shape})
            for part in self._rowset.parts():
                _read_part(self._rowset, part, self.hooks[0], kind).tofile(file)

    @checked
    def batches(
        self,
        size: Count,
        *,
        shuffle: bool = False,
        seed: Seed = 0,
        epoch: Seed = 0,
        start: Seed = 0,
        rank: Seed = 0,
        world_size: Count = 1,
        dtype: Any = "float32",
        columns: Names | None = None,
        drop_last: bool = False,
        buffer_rows: Count | None = None,
    ) -> Batches:
        """One epoch of (size, width) tensors of the one selected hook, read ahead in the background.

        The result is a torch IterableDataset with a length. Memory is three buffers and a bit for each stored row.

        Args:
            size: Rows in a batch.
            shuffle: Draw chunks from all over the dataset into a buffer, and shuffle the rows in it.
            epoch: With `seed`, fixes the order.
            start: Resume at this batch of this rank, without reading the earlier ones.
            rank: Which of `world_size` shares to give. Each row is in one, and all have as many batches.
            dtype: A torch or NumPy float type, or its name.
            columns: Yield (tensor, DataFrame) pairs with these columns of `rows`, which are held in memory.
            drop_last: Give full batches only.
            buffer_rows: Rows shuffled together. Default: 128 MB of them.
        """
        from actstore.store.batches import Batches, Epoch

        if rank >= world_size:
            raise UsageError(f"There is no rank {rank} among {world_size}. Ranks count from 0.")
        order = Epoch(size, shuffle, seed, epoch, start, rank, world_size, drop_last, buffer_rows)
        return Batches(reader_of(as_analysed(self)), order, dtype, columns)

    def __repr__(self) -> str:
        view = dataclasses.asdict(self._rowset.view)
        steps = [f"{key}={value!r}" for key, value in view.items() if value and key != "filters"]
        return f"<Selection {'; '.join([self.name, describe_hooks(self.hooks), *steps])}>"

    def _repr_html_(self) -> str:
        heading = f"<p><code>{html.escape(repr(self))}</code></p>"
        if not self._dataset.record.has_rows:
            return heading
        piece = next(self._rowset.pieces(self.columns), None)
        if piece is None:
            return f"{heading}<p>No rows.</p>"
        first = piece.keep(np.arange(len(piece)) < 5).table(self.columns).to_pandas()
        return heading + Result(first, notes=["The first rows."])._repr_html_()

    @property
    def _dataset(self) -> Dataset:
        return self._rowset.dataset


Selections = Selection | Sequence[Selection]


def reader_of(selection: Selection) -> Reader:
    """The internal interface to a selection's rows."""
    return Reader(selection.name, selection.hooks, selection._rowset)


def as_analysed(selection: Selection) -> Selection:
    """The selection as analyses see it: known to be complete, and without position 0 unless that is to be kept."""
    reader = reader_of(selection)
    reader.require_complete()
    return (
        selection if reader.view.drop_first else with_view(selection, dataclasses.replace(reader.view, drop_first=True))
    )


def with_view(selection: Selection, view: View) -> Selection:
    """The same dataset and hooks, with other rows."""
    return dataclasses.replace(selection, _rowset=RowSet(selection._dataset, view))


def as_list(selections: Selections) -> list[Selection]:
    found = [selections] if isinstance(selections, Selection | str) else list(selections)
    if not found or not all(isinstance(selection, Selection) for selection in found):
        raise UsageError(f"Expected a selection or a list of them, not {selections!r:.80}. Pass store['NAME'].")
    return found


def _read_part(rowset: RowSet, part: int, hook: str, dtype: np.dtype[Any]) -> Values:
    piece = rowset.piece(part)
    return rowset.read_piece(piece, hook, np.empty((len(piece), rowset.dataset.array(hook).width), dtype))


def _float_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    with contextlib.suppress(TypeError):
        if (kind := np.dtype(dtype)) in (np.float16, np.float32, np.float64):
            return kind
    raise UsageError(f"Activations cannot be read as {dtype}. Use float16, float32 or float64.")
