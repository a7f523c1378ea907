"""Training batches: shuffled in two steps, chunks over the whole dataset and then rows within a buffer."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import IterableDataset, get_worker_info

from actstore.errors import UsageError
from actstore.options import Names, split_names
from actstore.stats import Integers
from actstore.store.arrays import Read, Values, convert, read_all
from actstore.store.objects import map_ahead
from actstore.store.reader import Reader

_SHUFFLED_BYTES, _ORDERED_BYTES = 128 << 20, 16 << 20  # of a buffer
_BLOCK_VALUES = 1 << 17  # stays in the processor's cache while it is gathered and converted

T = TypeVar("T")


@dataclass(frozen=True)
class Epoch:
    size: int
    shuffle: bool
    seed: int
    epoch: int
    start: int
    rank: int
    world_size: int
    drop_last: bool
    buffer_rows: int | None
    split_workers: bool

    def share(self, rows: int) -> range:
        """This rank's stretch of the epoch."""
        return range(rows * self.rank // self.world_size, rows * (self.rank + 1) // self.world_size)

    def batches(self, rows: int) -> int:
        """How many batches each rank has."""
        if self.drop_last:
            return rows // self.world_size // self.size
        batches = -(-rows // (self.world_size * self.size))
        if rows // self.world_size < batches:
            raise UsageError(f"{rows} rows cannot give {self.world_size} ranks equal batches. Pass drop_last=True.")
        return batches

    def bound(self, rows: int, batch: int) -> int:
        """Where a batch starts in this rank's share. The last has a row even in a share that is one row short."""
        return min(batch * self.size, len(self.share(rows)) - (batch < self.batches(rows)))

    def turns(self, rows: int, worker: int, workers: int) -> tuple[range, range]:
        """The batches that a DataLoader's worker gives, and the stretch of the share that its buffers divide."""
        # A DataLoader takes from its workers in turn, so `start` and the worker's number say whose turn comes next.
        batches, turn = self.batches(rows), self.start + worker
        if not self.split_workers or workers == 1:
            return range(turn, batches, workers), range(len(self.share(rows)))
        (done, stretch), (each, more) = divmod(turn, workers), divmod(batches, workers)
        first, stop = (each * number + min(number, more) for number in (stretch, stretch + 1))
        return range(first + done, stop), range(self.bound(rows, first), self.bound(rows, stop))


class Batches(IterableDataset[Any]):
    """What `Selection.batches` returns. Give it to a DataLoader with `batch_size=None`."""

    def __init__(self, reader: Reader, epoch: Epoch, dtype: Any, columns: Names | None) -> None:
        self._array = reader.only_array()
        self._epoch = epoch
        self._dtype = torch_dtype(dtype)
        self._labels = None if columns is None else reader.frame(split_names(columns))
        self._center_rows = reader.view.center_rows
        self._means = reader.all_values() if reader.is_averaged else None
        # The selected rows, as a bit for each stored row. Means are held instead, and each counts as a chunk.
        self._bits = reader.stored_bits() if self._means is None else np.packbits(np.ones(len(self._means), bool))
        self._chunk_rows = self._array.chunk_rows if self._means is None else 1
        self._counts = _count_by_chunk(self._bits, self._chunk_rows)
        self._rows = int(self._counts.sum())
        if not self._rows:
            raise reader.empty_error()
        self._batches = epoch.batches(self._rows)

    def __len__(self) -> int:
        return max(self._batches - self._epoch.start, 0)

    def __iter__(self) -> Iterator[Any]:
        worker, epoch = get_worker_info(), self._epoch
        wanted, stretch = epoch.turns(self._rows, *((worker.id, worker.num_workers) if worker else (0, 1)))
        if not wanted:
            return
        centred = self._center_rows and self._means is None
        kind = "float64" if centred else numpy_dtype(self._dtype)
        block = max(_BLOCK_VALUES // self._array.width, 1)
        buffers = _in_background(self._loaded(self._buffers(stretch, epoch.bound(self._rows, wanted[0]))))
        begin, values, stored, order = next(buffers)
        # Each chunk's first selected row, by its number among the selected rows
        firsts = None if self._labels is None else np.cumsum(self._counts, dtype=np.int64) - self._counts
        for batch in wanted:
            start, stop = epoch.bound(self._rows, batch), epoch.bound(self._rows, batch + 1)
            out, out_stored = np.empty((stop - start, self._array.width), kind), np.empty(stop - start, np.int64)
            at = start
            while at < stop:
                while at >= begin + len(order):
                    begin, values, stored, order = next(buffers)
                rows = order[at - begin : min(stop, at + block) - begin]
                where = slice(at - start, at - start + len(rows))
                _take(values, rows, out[where])
                out_stored[where] = stored[rows]
                at += len(rows)
            if centred:
                out -= out.mean(axis=1, keepdims=True)
            tensor = torch.from_numpy(out).to(self._dtype)
            if self._labels is None or firsts is None:
                yield tensor
                continue
            chunks, within = np.divmod(out_stored, self._chunk_rows)
            earlier = (self._selected_in(chunks) & (np.arange(self._chunk_rows) < within[:, None])).sum(axis=1)
            yield tensor, self._labels.take(firsts[chunks] + earlier)

    def _selected_in(self, chunks: Integers) -> NDArray[np.bool_]:
        """(chunks, rows in a chunk): which rows are selected."""
        rows = chunks[:, None] * self._chunk_rows + np.arange(self._chunk_rows)
        inside = rows < 8 * len(self._bits)
        return np.asarray(inside & (self._bits.take(rows >> 3, mode="clip") & (0x80 >> (rows & 7)) > 0))

    def _buffers(self, stretch: range, resume_at: int) -> Iterator[tuple[int, Integers]]:
        """For each buffer: where it starts in the share, and its stored rows, ascending."""
        epoch, chunks = self._epoch, np.flatnonzero(self._counts)
        if epoch.shuffle:
            np.random.default_rng([epoch.seed, epoch.epoch]).shuffle(chunks)
        ends, offset = np.cumsum(self._counts[chunks], dtype=np.int64), epoch.share(self._rows).start
        size = _SHUFFLED_BYTES if epoch.shuffle else _ORDERED_BYTES
        step = min(epoch.buffer_rows or max(size // (self._array.width * self._array.dtype.itemsize), 1), self._rows)
        for begin in range(resume_at - (resume_at - stretch.start) % step, stretch.stop, step):
            start, stop = offset + begin, offset + min(begin + step, stretch.stop)
            first, last = np.searchsorted(ends, [start, stop - 1], side="right")
            some, skipped = chunks[first : last + 1], start - (ends[first] - self._counts[chunks[first]])
            which, within = (axis[skipped : skipped + stop - start] for axis in np.nonzero(self._selected_in(some)))
            yield begin, np.sort(some[which] * self._chunk_rows + within)

    def _loaded(self, buffers: Iterator[tuple[int, Integers]]) -> Iterator[tuple[int, Values, Integers, Integers]]:
        """Each buffer's start, its values, their stored rows, and the order to give them in."""
        array, epoch = self._array, self._epoch
        if self._means is None:
            loaded = read_all(array.storage, (Read(array, rows, array.dtype, (begin, rows)) for begin, rows in buffers))
        else:
            loaded = (((begin, rows), self._means[rows]) for begin, rows in buffers)
        for (begin, rows), values in loaded:
            order = np.arange(len(rows))
            if epoch.shuffle:
                np.random.default_rng([epoch.seed, epoch.epoch, epoch.rank + 1, begin]).shuffle(order)
            yield begin, values, rows, order


def _count_by_chunk(bits: NDArray[np.uint8], chunk_rows: int) -> NDArray[np.unsignedinteger[Any]]:
    if chunk_rows in (8, 16, 32):
        return np.asarray(np.bitwise_count(bits.view(f"u{chunk_rows // 8}")))
    marks = np.unpackbits(bits, count=-(-8 * len(bits) // chunk_rows) * chunk_rows).reshape(-1, chunk_rows)
    return np.asarray(marks.sum(axis=1, dtype=np.min_scalar_type(chunk_rows)))


def _take(values: Values, rows: Integers, out: Values) -> None:
    """In NumPy, since torch's threads would compete with the reader's, and with the training's own."""
    if values.dtype == out.dtype:
        values.take(rows, axis=0, out=out, mode="clip")  # the default mode goes through a copy
    else:
        convert(values.take(rows, axis=0), out)


def _in_background(items: Iterator[T]) -> Iterator[T]:
    """The items, with the next one being made on another thread."""
    for item in map_ahead(lambda _: next(items, None), itertools.count(), threads=1):
        if item is None:
            return
        yield item


def torch_dtype(dtype: Any) -> torch.dtype:
    name = dtype if isinstance(dtype, str | torch.dtype) else np.dtype(dtype).name
    found = getattr(torch, name, None) if isinstance(name, str) else name
    if not isinstance(found, torch.dtype) or not found.is_floating_point:
        raise UsageError(f"Activations cannot be read as {dtype}. Use float16, bfloat16, float32 or float64.")
    return found


def numpy_dtype(dtype: torch.dtype) -> str:
    """What to read values as, on the way to a tensor of this type."""
    return {torch.float16: "float16", torch.float64: "float64"}.get(dtype, "float32")
