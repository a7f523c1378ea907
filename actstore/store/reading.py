"""The methods by which a selection gives its values: as arrays, as a file, or as batches."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from pydantic import NonNegativeInt

from actstore.drafts import replacing
from actstore.errors import UsageError, flag
from actstore.options import Count, Names, Seed, checked
from actstore.results import check_suffix
from actstore.store.format.arrays import Values
from actstore.store.read.frames import free_memory

if TYPE_CHECKING:
    import dask.array
    import torch
    import xarray as xr
    from numpy.typing import DTypeLike

    from actstore.store.read.batches import Batches
    from actstore.store.selection import Selection

Normalize = bool | Literal["scale", "center", "unit"]


def to_numpy(self: Selection, dtype: DTypeLike = "float32") -> Values:
    """The values of the one selected hook, as (rows, width). It refuses if they would not fit in memory.

    Unlike analyses and batches, it includes position 0 and massive rows.
    """
    kind = _float_dtype(dtype)
    hook = self.only_hook()
    shape = self.require_some(), self.width(hook)
    size = shape[0] * shape[1] * kind.itemsize
    if size > free_memory():
        raise UsageError(
            f"{shape[0]:,} rows of {self.name} take {size / 1e9:.1f} GB, and {free_memory() / 1e9:.1f} GB of "
            f"memory is free. Stream them with .batches() or .to_dask(), or narrow them with {flag('where')} or "
            f"{flag('sample')}."
        )
    values = np.empty(shape, kind)
    self.fill(hook, self.pieces(), values)
    return values


def to_torch(self: Selection, dtype: DTypeLike | torch.dtype = "float32") -> torch.Tensor:
    """Like `to_numpy`, but as a tensor on the CPU."""
    import torch

    from actstore.store.read.batches import numpy_dtype, torch_dtype

    kind = torch_dtype(dtype)
    return torch.from_numpy(self.to_numpy(numpy_dtype(kind))).to(kind)


def to_dask(self: Selection, dtype: DTypeLike = "float32") -> dask.array.Array:
    """Like `to_numpy`, but as a lazy Dask array with a chunk for each part of the dataset."""
    from actstore.store.read.lazy import dask_array

    return dask_array(self, _float_dtype(dtype))


def to_xarray(self: Selection, dtype: DTypeLike = "float32") -> xr.DataArray:
    """Like `to_dask`, with the dimensions `row` and `feature`, and the columns of `rows` as coordinates.

    Several hooks of one width add a first dimension, `hook`, with the coordinates `layer` and, for heads, `head`.
    Above a million rows, a coordinate is read only when it is used.
    """
    from actstore.store.read.labelled import labelled_array

    return labelled_array(self, _float_dtype(dtype))


def save(self: Selection, path: str | Path, dtype: DTypeLike = "float32") -> None:
    """Write the values to one file, a part at a time.

    A .npy file holds what `to_numpy` gives. A .safetensors file holds that for each hook, under the hook's name. A
    .parquet file has the columns of `rows`, and a column of lists for each hook.
    """
    from actstore.store.read.exports import EXPORT_SUFFIXES, Export

    check_suffix(path, EXPORT_SUFFIXES)
    export = Export.of(self, _float_dtype(dtype))
    with replacing(path) as draft:
        export.write(draft)


@checked
def batches(
    self: Selection,
    size: Count,
    *,
    shuffle: bool = False,
    seed: Seed = 0,
    epoch: NonNegativeInt = 0,
    start: NonNegativeInt = 0,
    rank: NonNegativeInt = 0,
    world_size: Count = 1,
    dtype: Any = "float32",
    columns: Names | None = None,
    drop_last: bool = False,
    buffer_rows: Count | None = None,
    split_workers: bool = True,
    normalize: Normalize = False,
) -> Batches:
    """One epoch of (size, width) tensors, without position 0 and massive rows unless those are kept.

    If several hooks are selected, each batch is a dict with a tensor for each hook. Their rows match, so a token
    is left out if it is massive at any of them. The result is a torch IterableDataset with a length. It reads ahead
    in the background, and its memory holds two buffers and about five bits for each stored row.

    Args:
        size: The number of rows in a batch.
        shuffle: Draw chunks from all over the dataset into a buffer, and shuffle the rows in the buffer.
        epoch: The epoch's number. Together with `seed`, it fixes the order.
        start: Resume at this batch of this rank, without reading the earlier batches.
        rank: Which of the `world_size` shares to give. Each row is in one share, and all have as many batches.
        dtype: A torch or NumPy float type, or its name.
        columns: Yield (tensor, DataFrame) pairs with these columns of `rows`, which are held in memory.
        drop_last: Give full batches only.
        buffer_rows: The number of rows that are shuffled together. Default: 128 MB of rows, over all hooks. From
            a bucket, it is up to 1 GB, so that each request can be large.
        split_workers: Each DataLoader worker reads only its share of the epoch, so a shuffled order depends on
            the number of workers. With False it does not, but each worker reads the whole epoch.
        normalize: True or "scale" multiplies each hook's rows by one number, so that their mean squared norm is
            the width. "center" first subtracts the mean row. "unit" scales each row to length 1. The mean and the
            scale come from 131,072 random rows, or from all if there are fewer, and are the same for every seed
            and rank. The result keeps them by hook, in `means` and `scales`.
    """
    from actstore.store.read.batches import Batches
    from actstore.store.read.epochs import Epoch

    if rank >= world_size:
        raise UsageError(f"There is no rank {rank} among {world_size}. Ranks count from 0.")
    order = Epoch(
        size=size,
        shuffle=shuffle,
        seed=seed,
        epoch=epoch,
        start=start,
        rank=rank,
        world_size=world_size,
        drop_last=drop_last,
        buffer_rows=buffer_rows,
        split_workers=split_workers,
    )
    analysed = self.as_analysed()
    analysed.note_massive()
    return Batches(analysed, order, dtype, columns, normalize)


def _float_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    with contextlib.suppress(TypeError):
        if (kind := np.dtype(dtype)) in (np.float16, np.float32, np.float64):
            return kind
    raise UsageError(f"Activations cannot be read as {dtype}. Use float16, float32 or float64.")
