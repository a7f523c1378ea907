"""Training batches: shuffled in two steps, chunks over the whole dataset and then rows within a buffer."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from actstore.errors import UsageError
from actstore.options import Names, split_names
from actstore.stats import Integers
from actstore.store.arrays import Values, convert
from actstore.store.reader import Reader

_SHUFFLED_BYTES, _ORDERED_BYTES = 128 << 20, 16 << 20  # of a buffer
_BLOCK_VALUES = 1 << 17  # stays in the processor's cache while it is gathered and converted

T = TypeVar("T")
U = TypeVar("U")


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

    def share(self, rows: int) -> range:
        """This rank's stretch of the epoch."""
        return range(rows * self.rank // self.world_size, rows * (self.rank + 1) // self.world_size)

    def bounds(self, rows: int) -> Integers:
        """Where each batch starts in this rank's share, and where the last one ends."""
        if self.drop_last:
            return np.arange(rows // self.world_size // self.size + 1) * self.size
        batches = -(-rows // (self.world_size * self.size))
        if rows // self.world_size < batches:
            raise UsageError(f"{rows} rows cannot give {self.world_size} ranks equal batches. Pass drop_last=True.")
        bounds = np.minimum(np.arange(batches + 1) * self.size, len(self.share(rows)))
        if bounds[-2] == bounds[-1]:  # a share one row short of the others would have one batch fewer
            bounds[-2] -= 1
        return bounds


class Batches(IterableDataset[Any]):
    """What `Selection.batches` returns. Give it to a DataLoader with `batch_size=None`."""

    def __init__(self, reader: Reader, epoch: Epoch, dtype: Any, columns: Names | None) -> None:
        self._array = reader.only_array()
        self._epoch = epoch
        self._dtype = torch_dtype(dtype)
        self._labels = None if columns is None else reader.frame(split_names(columns))
        self._center_rows = reader.view.center_rows
        self._means = reader.all_values() if reader.is_averaged else None
        self._chosen = self._mark(reader)
        self._counts = np.bitwise_count(self._chosen).sum(axis=1, dtype=np.int64)
        self._firsts = np.cumsum(self._counts) - self._counts  # each chunk's first row, by its number in `rows`
        self._rows = int(self._counts.sum())
        if not self._rows:
            raise reader.empty_error()
        self._bounds = epoch.bounds(self._rows)

    def _mark(self, reader: Reader) -> np.ndarray[Any, np.dtype[np.uint8]]:
        """A bit for each stored row, set if it is selected, in a line for each chunk. Means are each a chunk."""
        if self._means is not None:
            return np.ones((len(self._means), 1), np.uint8)
        step = self._array.chunk_rows
        chosen = np.zeros((-(-self._array.dataset.rows // step), -(-step // 8)), np.uint8)
        for piece in reader.pieces():
            first, last = piece.stored[0] // step, piece.stored[-1] // step
            bits = np.zeros((last - first + 1, step), bool)
            bits.ravel()[piece.stored - first * step] = True
            chosen[first : last + 1] |= np.packbits(bits, axis=1)
        return chosen

    def __len__(self) -> int:
        return max(len(self._bounds) - 1 - self._epoch.start, 0)

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        first, step = (worker.id, worker.num_workers) if worker else (0, 1)
        # A DataLoader takes from its workers in turn, so this keeps the order of a single process.
        wanted = range(self._epoch.start + first, len(self._bounds) - 1, step)
        if not wanted:
            return
        centred = self._center_rows and self._means is None
        kind = "float64" if centred else numpy_dtype(self._dtype)
        block = max(_BLOCK_VALUES // self._array.width, 1)
        buffers = _ahead(self._load, self._buffers(int(self._bounds[wanted[0]])))
        begin, values, numbers, order = next(buffers)
        for batch in wanted:
            start, stop = self._bounds[batch : batch + 2].tolist()
            out, out_numbers = np.empty((stop - start, self._array.width), kind), np.empty(stop - start, np.int64)
            at = start
            while at < stop:
                while at >= begin + len(order):
                    begin, values, numbers, order = next(buffers)
                rows = order[at - begin : min(stop, at + block) - begin]
                where = slice(at - start, at - start + len(rows))
                _take(values, rows, out[where])
                out_numbers[where] = numbers[rows]
                at += len(rows)
            if centred:
                out -= out.mean(axis=1, keepdims=True)
            tensor = torch.from_numpy(out).to(self._dtype)
            yield tensor if self._labels is None else (tensor, self._labels.take(out_numbers))

    def _buffers(self, resume_at: int) -> Iterator[tuple[int, Integers, int, int]]:
        """For each buffer: where it starts in the share, its chunks, and the rows of them that it holds."""
        epoch, chunks = self._epoch, np.flatnonzero(self._counts)
        if epoch.shuffle:
            np.random.default_rng([epoch.seed, epoch.epoch]).shuffle(chunks)
        ends = np.cumsum(self._counts[chunks])
        share = epoch.share(self._rows)
        size = _SHUFFLED_BYTES if epoch.shuffle else _ORDERED_BYTES
        step = epoch.buffer_rows or max(size // (self._array.width * self._array.dtype.itemsize), 1)
        for start in share[resume_at - resume_at % step :: step]:
            stop = min(start + step, share.stop)
            first, last = np.searchsorted(ends, [start, stop - 1], side="right")
            skipped = start - (ends[first] - self._counts[chunks[first]])
            yield start - share.start, chunks[first : last + 1], skipped, stop - start

    def _load(self, buffer: tuple[int, Integers, int, int]) -> tuple[int, Values, Integers, Integers]:
        """A buffer's start, its values, their numbers in the selection, and the order to give them in."""
        begin, chunks, skipped, count = buffer
        which, within = (a[skipped : skipped + count] for a in np.nonzero(np.unpackbits(self._chosen[chunks], axis=1)))
        counts = self._counts[chunks]
        earlier_in_chunk = np.arange(skipped, skipped + count) - (np.cumsum(counts) - counts)[which]
        numbers = np.sort(self._firsts[chunks][which] + earlier_in_chunk)
        if self._means is None:
            values = self._array.read(np.sort(chunks[which] * self._array.chunk_rows + within))
        else:
            values = self._means[numbers]
        epoch, order = self._epoch, np.arange(count)
        if epoch.shuffle:
            np.random.default_rng([epoch.seed, epoch.epoch, epoch.rank + 1, begin]).shuffle(order)
        return begin, values, numbers, order


def _take(values: Values, rows: Integers, out: Values) -> None:
    """In NumPy, since torch's threads would compete with the reader's, and with the training's own."""
    if values.dtype == out.dtype:
        values.take(rows, axis=0, out=out, mode="clip")  # the default mode goes through a copy
    else:
        convert(values.take(rows, axis=0), out)


def _ahead(function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """`map`, with the next result being made in the background."""
    with ThreadPoolExecutor(1) as pool:
        futures = (pool.submit(function, item) for item in items)
        for current, _ in itertools.pairwise(itertools.chain(futures, [None])):
            assert current is not None
            yield current.result()


def torch_dtype(dtype: Any) -> torch.dtype:
    name = dtype if isinstance(dtype, str | torch.dtype) else np.dtype(dtype).name
    found = getattr(torch, name, None) if isinstance(name, str) else name
    if not isinstance(found, torch.dtype) or not found.is_floating_point:
        raise UsageError(f"Activations cannot be read as {dtype}. Use float16, bfloat16, float32 or float64.")
    return found


def numpy_dtype(dtype: torch.dtype) -> str:
    """What to read values as, on the way to a tensor of this type."""
    return {torch.float16: "float16", torch.float64: "float64"}.get(dtype, "float32")
