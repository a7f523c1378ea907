"""Training batches: a selection's rows, loaded a buffer at a time in the order of an epoch."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from actstore.background import map_ahead, one_ahead
from actstore.errors import UsageError, flag
from actstore.hooks import stored_hook
from actstore.options import Names, split_names
from actstore.stats import Floats, Integers
from actstore.store.format.arrays import Read, Values, convert, read_all
from actstore.store.read.bits import selected_bits
from actstore.store.read.epochs import Epoch, Load, Runs
from actstore.store.read.heads import columns_at
from actstore.store.read.pieces import Block, Piece

if TYPE_CHECKING:
    from actstore.store.selection import Selection

_SHUFFLED_BYTES = 128 << 20  # of a buffer whose runs are the shortest
_ORDERED_BYTES = 16 << 20
_LOCAL_READERS = 2  # of buffers at once, in order
_REMOTE_READERS = 5
_SHORTEST_RUN = 32  # rows, as in a chunk
_LONGEST_RUN = 256
_RUN_BYTES = 384 << 10  # beyond this, a request to a bucket costs little more than its bytes
_BLOCK_VALUES = 1 << 17  # stays in the processor's cache while it is gathered and converted
_ROWS_TO_NORMALIZE_BY = 1 << 17

_Batch = tuple[dict[str, Values], Integers]  # its values by hook, and its rows among the bits


@dataclass(frozen=True)
class _Buffer:
    values: dict[str, Values]
    rows: Integers  # of its values, among the bits
    order: Integers  # in which to give them


class Batches(IterableDataset[Any]):
    """What `Selection.batches` returns. Give it to a DataLoader with `batch_size=None`.

    Attributes:
        means: For each hook, the row that `normalize="center"` subtracts.
        scales: For each hook, the number that `normalize` then multiplies by.
    """

    def __init__(
        self, selection: Selection, epoch: Epoch, dtype: Any, columns: Names | None, normalize: bool | str
    ) -> None:
        self._selection = selection
        self._epoch = epoch
        self._dtype = torch_dtype(dtype)
        self._to_unit = normalize == "unit"
        self.means: dict[str, Floats] = {}
        self.scales: dict[str, float] = {}
        self._arrays = {hook: list(selection.union.arrays(hook).values()) for hook in map(stored_hook, selection.hooks)}
        self._labels = None if columns is None else selection.frame(split_names(columns))
        # The selected rows are a bit for each stored row of each dataset. Means are held in memory instead.
        self._held: dict[str, Values] = {}
        if selection.is_averaged:
            self._held = {hook: selection.at([hook]).to_numpy() for hook in selection.hooks}
            bits = [np.packbits(np.arange(-(-len(selection) // _LONGEST_RUN) * _LONGEST_RUN) < len(selection))]
        else:
            bits = selected_bits(selection, _LONGEST_RUN)
        self._bits = bits[0] if len(bits) == 1 else np.concatenate(bits)
        self._firsts = 8 * np.cumsum([0, *map(len, bits)])  # of each dataset's rows among the bits
        self._rows = int(np.bitwise_count(self._bits.view(np.uint64)).sum())
        if not self._rows:
            raise selection.empty_error()
        self._batches = epoch.batches(self._rows)
        if normalize and not self._to_unit:
            self._measure(center=normalize == "center")

    def __len__(self) -> int:
        return max(self._batches - self._epoch.start, 0)

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        kind = numpy_dtype(self._dtype)
        if kind == "float16" and (self.scales or self._to_unit):
            kind = "float32"
        words = self._bits.view(">u8")
        before = None if self._labels is None else np.append(0, np.cumsum(np.bitwise_count(words), dtype=np.int64))
        for values, rows in self._gathered(self._epoch, kind, *((worker.id, worker.num_workers) if worker else (0, 1))):
            tensors = {hook: torch.from_numpy(self._normalized(hook, values[hook])).to(self._dtype) for hook in values}
            batch = tensors if len(tensors) > 1 else tensors.popitem()[1]
            if self._labels is None or before is None:
                yield batch
                continue
            # A row's line in the table is the number of selected rows before it.
            from_here = np.bitwise_count(words[rows // 64] << (rows % 64).astype(np.uint64))
            yield batch, self._labels.take(before[rows // 64 + 1] - from_here)

    def _measure(self, center: bool) -> None:
        """Set the means and the scales, from the start of a shuffled epoch that depends on the rows alone."""
        size = 4096
        count = 0
        sums = dict.fromkeys(self._selection.hooks, np.zeros(1))
        squares = dict.fromkeys(self._selection.hooks, 0.0)
        batches = self._gathered(Epoch(size=size, shuffle=True, buffer_rows=size), "float64")
        for values, rows in itertools.islice(batches, _ROWS_TO_NORMALIZE_BY // size):
            count += len(rows)
            for hook, some in values.items():
                sums[hook] = sums[hook] + some.sum(axis=0)
                squares[hook] += np.vdot(some, some)
        for hook, total in sums.items():
            mean = total / count
            power = squares[hook] / count - (mean @ mean if center else 0)
            if not power > 1e-12 * squares[hook] / count:
                raise UsageError(
                    f"The rows at {hook} do not vary, so they cannot be scaled. Leave out {flag('normalize')}."
                )
            self.scales[hook] = math.sqrt(len(mean) / power)
            if center:
                self.means[hook] = mean

    def _normalized(self, hook: str, rows: Values) -> Values:
        if hook in self.means:
            rows -= self.means[hook].astype(rows.dtype)
        if hook in self.scales:
            rows *= self.scales[hook]
        if self._to_unit:
            norms = np.linalg.norm(rows, axis=1, keepdims=True)
            np.divide(rows, norms, out=rows, where=norms > 0)
        return rows

    def _sizes(self, epoch: Epoch) -> tuple[int, int]:
        """The rows in a buffer and in a run. Runs grow only with the buffer, so a batch is always mixed as well."""
        if self._held:
            return self._rows, _SHORTEST_RUN
        row_bytes = [arrays[0].width * arrays[0].dtype.itemsize for arrays in self._arrays.values()]
        if not epoch.shuffle:
            return epoch.buffer_rows or max(_ORDERED_BYTES // sum(row_bytes), 1), _SHORTEST_RUN
        usual = max(_SHUFFLED_BYTES // sum(row_bytes), 1)
        longest = np.clip(_RUN_BYTES // min(row_bytes), _SHORTEST_RUN, _LONGEST_RUN)
        useful = _power_of_two(int(longest) // _SHORTEST_RUN)
        buffer = epoch.buffer_rows or usual * (useful if self._selection.union.storage.is_remote else 1)
        buffer = min(buffer, self._rows)
        return buffer, _SHORTEST_RUN * min(_power_of_two(buffer // usual), useful)

    def _gathered(self, epoch: Epoch, kind: str, worker: int = 0, workers: int = 1) -> Iterator[_Batch]:
        buffer_rows, run = self._sizes(epoch)
        batches, loads = epoch.plan(self._rows, buffer_rows, worker, workers)
        if not batches:
            return
        has_steps = bool(self._selection.value_steps) and not self._held
        dtype = self._selection.working_dtype(kind) if has_steps else np.dtype(kind)
        sizes = (len(epoch.places(self._rows, batch)) for batch in batches)
        runs = Runs(self._bits, run, epoch)
        if epoch.shuffle or self._held:
            gathered = _drawn(one_ahead(self._loaded(runs, None, load) for load in loads), sizes, dtype)
        else:
            readers = _REMOTE_READERS if self._selection.union.storage.is_remote else _LOCAL_READERS
            read = functools.partial(self._loaded, runs, dtype)
            gathered = _sliced(map_ahead(read, loads, readers), sizes)
        cuts = {hook: columns_at(self._selection.union.first, hook) for hook in self._selection.hooks}
        for values, rows in gathered:
            if not self._held:
                values = {hook: np.ascontiguousarray(values[stored_hook(hook)][:, some]) for hook, some in cuts.items()}
            if has_steps:
                values = {hook: self._changed(hook, some, rows, kind) for hook, some in values.items()}
            yield values, rows

    def _loaded(self, runs: Runs, dtype: np.dtype[Any] | None, load: Load) -> _Buffer:
        """Without a `dtype`, values keep their narrowest one."""
        rows = runs.stored(load.places)
        order = np.arange(len(rows)) if load.order is None else load.order
        if self._held:
            return _Buffer(self._held, np.arange(self._rows), rows[order])
        reads = (
            Read(array, some, dtype or array.dtype, None)
            for arrays in self._arrays.values()
            for array, some in zip(arrays, self._by_dataset(rows), strict=True)
        )
        answers = (values for _, values in read_all(self._selection.union.storage, reads))
        return _Buffer({hook: _joined(answers, len(arrays)) for hook, arrays in self._arrays.items()}, rows, order)

    def _by_dataset(self, rows: Integers) -> list[Integers]:
        """Ascending rows among the bits, as the stored rows of each dataset."""
        apart = np.split(rows, np.searchsorted(rows, self._firsts[1:-1]))
        return [some - first for some, first in zip(apart, self._firsts, strict=False)]

    def _changed(self, hook: str, values: Values, rows: Integers, kind: str) -> Values:
        """A batch after the selection's steps. They come last, since they can make a row far wider."""
        ascending = np.argsort(rows)
        pairs = zip(self._selection.union.members, self._by_dataset(rows[ascending]), strict=True)
        pieces = [Piece(member, member.first_part, stored) for member, stored in pairs if len(stored)]
        apart = np.split(ascending, np.cumsum([len(piece) for piece in pieces[:-1]], dtype=np.int64))
        blocks = (Block(hook, values[some], piece) for some, piece in zip(apart, pieces, strict=True))
        changed = np.empty((len(rows), self._selection.width(hook)), kind)
        for some, block in zip(apart, self._selection.changed(blocks, kind), strict=True):
            changed[some] = block.rows
        return changed


def _sliced(buffers: Iterator[_Buffer], sizes: Iterator[int]) -> Iterator[_Batch]:
    """In order, a buffer holds whole batches, so they need no copy."""
    for buffer in buffers:
        start = 0
        while start < len(buffer.rows):
            some = slice(start, start + next(sizes))
            yield {hook: values[some] for hook, values in buffer.values.items()}, buffer.rows[some]
            start = some.stop


def _drawn(buffers: Iterator[_Buffer], sizes: Iterator[int], dtype: np.dtype[Any]) -> Iterator[_Batch]:
    buffer = next(buffers)
    widths = {hook: values.shape[1] for hook, values in buffer.values.items()}
    block = max(_BLOCK_VALUES // max(widths.values()), 1)
    used = 0
    for size in sizes:
        rows = np.empty(size, np.int64)
        values = {hook: np.empty((size, width), dtype) for hook, width in widths.items()}
        filled = 0
        while filled < size:
            if used == len(buffer.order):
                del buffer  # so that its memory is free before the one after the next is read
                buffer = next(buffers)
                used = 0
            some = buffer.order[used : used + min(block, size - filled)]
            where = slice(filled, filled + len(some))
            for hook in values:
                _take(buffer.values[hook], some, values[hook][where])
            rows[where] = buffer.rows[some]
            filled += len(some)
            used += len(some)
        yield values, rows


def _joined(answers: Iterator[Values], count: int) -> Values:
    some = list(itertools.islice(answers, count))
    return some[0] if count == 1 else np.concatenate(some)


def _power_of_two(most: int) -> int:
    """The largest that is not above `most`, or else 1."""
    return 1 << max(most.bit_length() - 1, 0)


def _take(values: Values, rows: Integers, out: Values) -> None:
    """In NumPy, since torch's threads would compete with the reader's, and with the training's own."""
    if values.dtype == out.dtype:
        values.take(rows, axis=0, out=out, mode="clip")  # the default mode goes through a copy
    else:
        convert(values.take(rows, axis=0), out)


def torch_dtype(dtype: Any) -> torch.dtype:
    name = dtype if isinstance(dtype, str | torch.dtype) else np.dtype(dtype).name
    found = getattr(torch, name, None) if isinstance(name, str) else name
    if not isinstance(found, torch.dtype) or not found.is_floating_point:
        raise UsageError(f"Activations cannot be read as {dtype}. Use float16, bfloat16, float32 or float64.")
    return found


def numpy_dtype(dtype: torch.dtype) -> str:
    """What to read values as, on the way to a tensor of this type."""
    return {torch.float16: "float16", torch.float64: "float64"}.get(dtype, "float32")
