"""A lazy view of a dataset: hooks, a row filter and a pooling."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import html
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from actstore.errors import UsageError, spelled
from actstore.hooks import describe_hooks
from actstore.options import Count, Layers, Names, Seed, checked
from actstore.results import Result, check_suffix, replacing
from actstore.store.format.arrays import Values
from actstore.store.read.stream import Reader
from actstore.store.read.unions import Union
from actstore.store.rowset import Pool, RowSet, View

if TYPE_CHECKING:
    import dask.array
    import pandas as pd
    import torch
    import xarray as xr
    from numpy.typing import DTypeLike

    from actstore.store.read.batches import Batches

Normalize = bool | Literal["scale", "center", "unit"]


@dataclass(frozen=True, eq=False)
class Selection:
    """Rows and hooks of one dataset, or of a union of datasets. Nothing is read until it is asked for.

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
        """Return a narrower selection. In whatever order you ask, rows are filtered, pooled, sampled, then centred.

        Args:
            hooks: Use only these hooks: full names, globs, sites such as resid_post, or resid. Default: all that
                are stored.
            layers: Use only these layers, as in 0-3,7.
            where: Use only the rows that pass this DuckDB condition. It can name your own columns, and position,
                from_end, token, token_id, char_start, char_end, role, turn, loss, sequence, document, text and dataset.
            pool: Reduce each sequence to one vector: its last token, or the mean over its tokens.
            keep_first: Keep the rows at position 0, which analyses, pooling, scores and batches otherwise leave out.
            center_rows: Subtract from each row the mean of its own coordinates, as TransformerLens does.
            sample: Draw at most this many rows of each dataset at random. They keep their order.
            name: The name that results give the selection. Default: the dataset's name, with the filters.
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
            tuple(self._rowset.union.menu(self.hooks).pick(hooks, layers)),
            self._rowset if view == self._rowset.view else RowSet(self._rowset.union, view),
        )

    def __len__(self) -> int:
        return len(self._rowset)

    @property
    def columns(self) -> list[str]:
        """The columns of `rows`."""
        return list(self._rowset.union.columns)

    @functools.cached_property
    def rows(self) -> pd.DataFrame:
        """A DataFrame that describes each row of the values, in order. For tokens, `text` is categorical."""
        return reader_of(self).frame(self.columns)

    def to_numpy(self, dtype: DTypeLike = "float32") -> Values:
        """The values of the one selected hook, as (rows, width). It refuses if they would not fit in memory.

        Unlike analyses and batches, it includes position 0. To leave that out, select `where="position > 0"`.
        """
        return reader_of(self).all_values(_float_dtype(dtype))

    def to_torch(self, dtype: DTypeLike | torch.dtype = "float32") -> torch.Tensor:
        """Like `to_numpy`, but as a tensor on the CPU."""
        import torch

        from actstore.store.read.batches import numpy_dtype, torch_dtype

        kind = torch_dtype(dtype)
        return torch.from_numpy(self.to_numpy(numpy_dtype(kind))).to(kind)

    def to_dask(self, dtype: DTypeLike = "float32") -> dask.array.Array:
        """Like `to_numpy`, but as a lazy Dask array with a chunk for each part of the dataset."""
        from actstore.store.read.lazy import dask_array

        return dask_array(reader_of(self), _float_dtype(dtype))

    def to_xarray(self, dtype: DTypeLike = "float32") -> xr.DataArray:
        """Like `to_dask`, with the dimensions `row` and `feature`, and the columns of `rows` as coordinates.

        Above a million rows, a coordinate is read only when it is used.
        """
        from actstore.store.read.labelled import labelled_array

        return labelled_array(reader_of(self), self.columns, _float_dtype(dtype))

    def save(self, path: str | Path, dtype: DTypeLike = "float32") -> None:
        """Write what `to_numpy` gives to a .npy file, a part at a time."""
        check_suffix(path, [".npy"])
        reader = reader_of(self)
        shape, kind = reader.shape(), _float_dtype(dtype)
        with replacing(path) as draft, draft.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": kind.str, "fortran_order": False, "shape": shape})
            for values in reader.stream(reader.pieces(), kind):
                values.tofile(file)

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
        split_workers: bool = False,
        normalize: Normalize = False,
    ) -> Batches:
        """One epoch of (size, width) tensors, without position 0 unless that is kept.

        If several hooks are selected, each batch is a dict with a tensor for each hook, and their rows match. The
        result is a torch IterableDataset with a length. It reads ahead in the background, and its memory holds three
        buffers and about five bits for each stored row.

        Args:
            size: The number of rows in a batch.
            shuffle: Draw chunks from all over the dataset into a buffer, and shuffle the rows in the buffer.
            epoch: The epoch's number. Together with `seed`, it fixes the order.
            start: Resume at this batch of this rank, without reading the earlier batches.
            rank: Which of the `world_size` shares to give. Each row is in one share, and all have as many batches.
            dtype: A torch or NumPy float type, or its name.
            columns: Yield (tensor, DataFrame) pairs with these columns of `rows`, which are held in memory.
            drop_last: Give full batches only.
            buffer_rows: The number of rows that are shuffled together. Default: 128 MB of rows, over all hooks.
            split_workers: Let each DataLoader worker read only its share of the epoch. Each row still comes once,
                but the order then depends on the number of workers.
            normalize: True or "scale" multiplies each hook's rows by one number, so that their mean squared norm is
                the width. "center" first subtracts the mean row. "unit" scales each row to length 1. The mean and the
                scale come from 131,072 random rows, or from all if there are fewer, and are the same for every seed
                and rank. The result keeps them by hook, in `means` and `scales`.
        """
        from actstore.store.read.batches import Batches, Epoch

        if rank >= world_size:
            raise UsageError(f"There is no rank {rank} among {world_size}. Ranks count from 0.")
        order = Epoch(size, shuffle, seed, epoch, start, rank, world_size, drop_last, buffer_rows, split_workers)
        return Batches(reader_of(as_analysed(self)), order, dtype, columns, normalize)

    def __repr__(self) -> str:
        view = dataclasses.asdict(self._rowset.view)
        steps = [f"{key}={value!r}" for key, value in view.items() if value and key != "filters"]
        reader = reader_of(self)
        if (
            reader.per_token
            and reader.record.has_position_zero
            and not (reader.view.keep_first or reader.view.drop_first)
        ):
            steps.append("position 0 is in arrays and rows, but not in analyses and batches")
        return f"<Selection {'; '.join([self.name, describe_hooks(self.hooks), *steps])}>"

    def _repr_html_(self) -> str:
        heading = f"<p><code>{html.escape(repr(self))}</code></p>"
        if not self._rowset.union.record.has_rows:
            return heading
        piece = next(self._rowset.pieces(self.columns), None)
        if piece is None:
            return f"{heading}<p>No rows.</p>"
        first = piece.take(slice(5)).table(self.columns).to_pandas()
        return heading + Result(first, notes=["The first rows."])._repr_html_()


Selections = Selection | Sequence[Selection]


def reader_of(selection: Selection) -> Reader:
    """The internal interface to a selection's rows."""
    return Reader(selection.name, selection.hooks, selection._rowset)


def as_analysed(selection: Selection) -> Selection:
    """The selection as analyses see it: known to be complete, and without position 0 unless that is to be kept."""
    reader = reader_of(selection)
    reader.require_complete()
    for dataset in selection._rowset.union.datasets:
        record = dataset.record
        if record.is_imported and record.has_position_zero and not reader.view.keep_first:
            _note_first_rows(dataset.storage.url(record.folder), record.name, record.sequences)
    return (
        selection if reader.view.drop_first else with_view(selection, dataclasses.replace(reader.view, drop_first=True))
    )


@functools.cache
def _note_first_rows(url: str, name: str, count: int) -> None:
    """Once for each dataset: nothing shows whether an imported array began with a BOS."""
    logging.getLogger("actstore").warning(
        spelled(
            f"The first row of each of the {count:,} sequences of {name!r} is left out, as position 0. If the array "
            "was saved without position 0, use --keep-first, or import it again with --first-position 1."
        )
    )


def with_view(selection: Selection, view: View) -> Selection:
    """The same dataset and hooks, with other rows."""
    return dataclasses.replace(selection, _rowset=RowSet(selection._rowset.union, view))


def as_of(selection: Selection, annotations: Sequence[int]) -> Selection:
    """All of its rows, with the columns that each of its datasets had after so many annotations."""
    datasets = [
        dataset.as_of(count) for dataset, count in zip(selection._rowset.union.datasets, annotations, strict=False)
    ]
    return dataclasses.replace(selection, _rowset=RowSet(Union.of(datasets)))


def as_list(selections: Selections) -> list[Selection]:
    found = [selections] if isinstance(selections, Selection | str) else list(selections)
    if not found or not all(isinstance(selection, Selection) for selection in found):
        raise UsageError(f"Expected a selection or a list of them, not {selections!r:.80}. Pass store['NAME'].")
    return found


def _float_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    with contextlib.suppress(TypeError):
        if (kind := np.dtype(dtype)) in (np.float16, np.float32, np.float64):
            return kind
    raise UsageError(f"Activations cannot be read as {dtype}. Use float16, float32 or float64.")
