"""Training batches: shuffled in two steps, chunks over the whole dataset and then rows within a buffer."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import IterableDataset, get_worker_info

from actstore.errors import UsageError
from actstore.options import Names, split_names
from actstore.stats import Floats, Integers
from actstore.storage.objects import map_ahead
from actstore.store.format.arrays import HookArray, Read, Values, convert, read_all
from actstore.store.read.stream import Reader

_SHUFFLED_BYTES, _ORDERED_BYTES = 128 << 20, 16 << 20  # of a buffer
_BLOCK_VALUES = 1 << 17  # stays in the processor's cache while it is gathered and converted
_ROWS_TO_NORMALIZE_BY = 1 << 17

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
    """What `Selection.batches` returns. Give it to a DataLoader with `batch_size=None`.

    Attributes:
        means: For each hook, the row that `normalize="center"` subtracts.
        scales: For each hook, the number that `normalize` then multiplies by.
    """

    def __init__(self, reader: Reader, epoch: Epoch, dtype: Any, columns: Names | None, normalize: bool | str) -> None:
        reader.require_complete()
        self._arrays = {hook: list(reader.arrays(hook).values()) for hook in reader.hooks}
        self._epoch = epoch
        self._dtype = torch_dtype(dtype)
        self._labels = None if columns is None else reader.frame(split_names(columns))
        self._center_rows = reader.view.center_rows and not reader.is_averaged
        self._to_unit = normalize == "unit"
        self.means: dict[str, Floats] = {}
        self.scales: dict[str, float] = {}
        # The selected rows, as a bit for each stored row of each dataset. Means are held instead, each as a chunk.
        self._held = {hook: reader.at(hook).all_values() for hook in reader.hooks} if reader.is_averaged else {}
        bits = [np.packbits(np.ones(len(reader), bool))] if self._held else reader.stored_bits()
        self._bits = bits[0] if len(bits) == 1 else np.concatenate(bits)
        self._firsts = 8 * np.cumsum([0, *map(len, bits)])  # of each dataset's rows among the bits
        sizes = [array.chunk_rows for arrays in self._arrays.values() for array in arrays]
        self._chunk_rows = 1 if self._held else math.gcd(*sizes, *self._firsts[1:-1])
        self._counts = _count_by_chunk(self._bits, self._chunk_rows)
        self._rows = int(self._counts.sum())
        if not self._rows:
            raise reader.empty_error()
        self._batches = epoch.batches(self._rows)
        if normalize and not self._to_unit:
            self._measure(center=normalize == "center")

    def _measure(self, center: bool) -> None:
        """Set the means and the scales, from the start of a shuffled epoch that depends on the rows alone."""
        plain, size = copy.copy(self), 4096
        plain._epoch = Epoch(size, True, 0, 0, 0, 0, 1, False, size, False)
        plain._batches = min(plain._epoch.batches(self._rows), _ROWS_TO_NORMALIZE_BY // size)
        count, sums, squares = 0, dict.fromkeys(self._arrays, np.zeros(1)), dict.fromkeys(self._arrays, 0.0)
        for values, stored in plain._gathered(range(plain._batches), range(self._rows), "float64"):
            count += len(stored)
            for hook, rows in values.items():
                sums[hook], squares[hook] = sums[hook] + rows.sum(axis=0), squares[hook] + np.vdot(rows, rows)
        for hook, total in sums.items():
            mean = total / count
            power = squares[hook] / count - (mean @ mean if center else 0)
            if not power > 1e-12 * squares[hook] / count:
                raise UsageError(f"The rows at {hook} do not vary, so they cannot be scaled. Leave out normalize=.")
            self.scales[hook] = math.sqrt(len(mean) / power)
            if center:
                self.means[hook] = mean

    def __len__(self) -> int:
        return max(self._batches - self._epoch.start, 0)

    def __iter__(self) -> Iterator[Any]:
        worker, epoch = get_worker_info(), self._epoch
        wanted, stretch = epoch.turns(self._rows, *((worker.id, worker.num_workers) if worker else (0, 1)))
        if not wanted:
            return
        # Each chunk's first selected row, by its number among the selected rows
        firsts = None if self._labels is None else np.cumsum(self._counts, dtype=np.int64) - self._counts
        kind = "float64" if self._center_rows else numpy_dtype(self._dtype)
        if kind == "float16" and (self.scales or self._to_unit):
            kind = "float32"
        for values, stored in self._gathered(wanted, stretch, kind):
            tensors = {hook: torch.from_numpy(self._normalized(hook, values[hook])).to(self._dtype) for hook in values}
            batch = tensors if len(tensors) > 1 else tensors.popitem()[1]
            if self._labels is None or firsts is None:
                yield batch
                continue
            chunks, within = np.divmod(stored, self._chunk_rows)
            earlier = (self._selected_in(chunks) & (np.arange(self._chunk_rows) < within[:, None])).sum(axis=1)
            yield batch, self._labels.take(firsts[chunks] + earlier)

    def _gathered(self, batches: range, stretch: range, kind: str) -> Iterator[tuple[dict[str, Values], Integers]]:
        """Each batch's values by hook, and their stored rows."""
        epoch, widths = self._epoch, {hook: arrays[0].width for hook, arrays in self._arrays.items()}
        block = max(_BLOCK_VALUES // max(widths.values()), 1)
        buffers = _in_background(self._loaded(self._buffers(stretch, epoch.bound(self._rows, batches[0]))))
        begin, values, stored, order = next(buffers)
        for batch in batches:
            start, stop = epoch.bound(self._rows, batch), epoch.bound(self._rows, batch + 1)
            out = {hook: np.empty((stop - start, width), kind) for hook, width in widths.items()}
            out_stored, at = np.empty(stop - start, np.int64), start
            while at < stop:
                while at >= begin + len(order):
                    begin, values, stored, order = next(buffers)
                rows = order[at - begin : min(stop, at + block) - begin]
                where = slice(at - start, at - start + len(rows))
                for hook in out:
                    _take(values[hook], rows, out[hook][where])
                out_stored[where] = stored[rows]
                at += len(rows)
            if self._center_rows:
                for taken in out.values():
                    taken -= taken.mean(axis=1, keepdims=True)
            yield out, out_stored

    def _normalized(self, hook: str, rows: Values) -> Values:
        if hook in self.means:
            rows -= self.means[hook].astype(rows.dtype)
        if hook in self.scales:
            rows *= self.scales[hook]
        if self._to_unit:
            norms = np.linalg.norm(rows, axis=1, keepdims=True)
            np.divide(rows, norms, out=rows, where=norms > 0)
        return rows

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
        row_bytes = sum(arrays[0].width * arrays[0].dtype.itemsize for arrays in self._arrays.values())
        step = min(epoch.buffer_rows or max(size // row_bytes, 1), self._rows)
        for begin in range(resume_at - (resume_at - stretch.start) % step, stretch.stop, step):
            start, stop = offset + begin, offset + min(begin + step, stretch.stop)
            first, last = np.searchsorted(ends, [start, stop - 1], side="right")
            some, skipped = chunks[first : last + 1], start - (ends[first] - self._counts[chunks[first]])
            which, within = (axis[skipped : skipped + stop - start] for axis in np.nonzero(self._selected_in(some)))
            yield begin, np.sort(some[which] * self._chunk_rows + within)

    def _loaded(
        self, buffers: Iterator[tuple[int, Integers]]
    ) -> Iterator[tuple[int, dict[str, Values], Integers, Integers]]:
        """Each buffer's start, its values by hook, their stored rows, and the order to give them in."""
        epoch, (buffers, ahead) = self._epoch, itertools.tee(buffers)
        reads = (read for _, rows in ahead for arrays in self._arrays.values() for read in self._reads(arrays, rows))
        answers = read_all(next(iter(self._arrays.values()))[0].storage, reads)
        for begin, rows in buffers:
            values = {}
            for hook, arrays in self._arrays.items():
                some = [self._held[hook][rows]] if self._held else [next(answers)[1] for _ in arrays]
                values[hook] = some[0] if len(some) == 1 else np.concatenate(some)
            order = np.arange(len(rows))
            if epoch.shuffle:
                np.random.default_rng([epoch.seed, epoch.epoch, epoch.rank + 1, begin]).shuffle(order)
            yield begin, values, rows, order

    def _reads(self, arrays: list[HookArray], rows: Integers) -> Iterator[Read[None]]:
        """A read for each dataset."""
        by_dataset = np.split(rows, np.searchsorted(rows, self._firsts[1:-1]))
        for array, first, some in zip(arrays, self._firsts[:-1], by_dataset, strict=True):
            yield Read(array, some - first, array.dtype, None)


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
