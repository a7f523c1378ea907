"""Where a part's activations collect, on the model's device, until the part is whole."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from actstore.errors import UsageError
from actstore.hooks import LOSS
from actstore.models.grams import gram_for
from actstore.models.packing import positions_in
from actstore.stats import Integers, Moments, Summary, UnitSum
from actstore.store.arrays import Values
from actstore.store.layout import DatasetRecord
from actstore.store.summaries import Summaries


class Pool(NamedTuple):
    tokens: Tensor  # of a batch, those that are averaged
    counts: Tensor  # how many of them each sequence has


@dataclass(frozen=True)
class Routing:
    """Where in a part the rows of one batch belong."""

    rows: int  # how many lie inside the part
    targets: Tensor  # each row's index in the part; one past its end for rows of a neighbouring part
    by_first: dict[bool, Tensor]  # the rows inside the part that are, and are not, at position 0
    pool: Pool | None = None
    loss_pool: Pool | None = None  # the same without position 0, which has no loss

    @classmethod
    def of_tokens(cls, starts: Integers, lengths: Integers, rows: int, device: torch.device, skipped: int = 0) -> Self:
        """For sequences that start at these indices of a part of `rows` rows, after their `skipped` first tokens."""
        positions = positions_in(lengths)
        targets = np.repeat(starts, lengths) + positions
        inside, is_first = (targets >= 0) & (targets < rows), positions + skipped == 0
        by_first = {first: _on(device, np.flatnonzero(inside & (is_first == first))) for first in (True, False)}
        return cls(int(inside.sum()), _on(device, np.where(inside, targets, rows)), by_first)

    @classmethod
    def of_sequences(
        cls, targets: Integers, lengths: Integers, pooled: NDArray[np.bool_] | None, device: torch.device
    ) -> Self:
        """For one row per sequence: the mean of its `pooled` tokens, or without those, the one row that it is given."""

        def pool(chosen: NDArray[np.bool_]) -> Pool:
            counts = np.add.reduceat(chosen, np.cumsum(lengths) - lengths, dtype=np.int64)
            return Pool(_on(device, np.flatnonzero(chosen)), _on(device, counts))

        pools = () if pooled is None else (pool(pooled), pool(pooled & (positions_in(lengths) > 0)))
        return cls(len(targets), _on(device, targets), {}, *pools)


def _on(device: torch.device, indices: Integers) -> Tensor:
    return torch.from_numpy(indices.astype(np.int64)).to(device)


class Sink(Protocol):
    """Collects one hook."""

    def add(self, values: Tensor, routing: Routing) -> None: ...

    def finish(self) -> Callable[[], Values | Summaries]:
        """Start moving the result off the device. The function waits for it, and may be called on any thread."""


def sink_for(record: DatasetRecord, hook: str, rows: int, width: int, device: torch.device) -> Sink:
    if not record.has_rows:
        return SummarySink(hook, width, device)
    return RowSink(hook, "float32" if hook == LOSS else record.dtype, rows, width, device)


class RowSink:
    def __init__(self, hook: str, dtype: str, rows: int, width: int, device: torch.device) -> None:
        self._hook, self._dtype = hook, dtype
        self._rows = torch.empty((rows + 1, width), dtype=getattr(torch, dtype), device=device)

    def add(self, values: Tensor, routing: Routing) -> None:
        if pool := routing.loss_pool if self._hook == LOSS else routing.pool:
            chosen = values.index_select(0, pool.tokens).double()
            totals = torch.segment_reduce(chosen, "sum", lengths=pool.counts, unsafe=True, initial=0)
            values = totals / pool.counts.clamp(min=1)[:, None]
        self._rows.index_copy_(0, routing.targets, values.to(self._rows.dtype))

    def finish(self) -> Callable[[], Values]:
        rows, hook, dtype = self._rows[:-1], self._hook, self._dtype  # the result must not keep the device's copy
        (values, extremes), wait = _to_host(rows, torch.stack(torch.aminmax(rows)))

        def result() -> Values:
            wait()
            require_finite(bool(extremes.isfinite().all()), hook, dtype)
            return values.numpy()

        return result


class SummarySink:
    """Sums in float64. The Gram matrix is taken about the first batch's mean, which keeps its digits."""

    def __init__(self, hook: str, width: int, device: torch.device) -> None:
        def zeros(*shape: int) -> dict[bool, Tensor]:
            return {first: torch.zeros(shape, dtype=torch.float64, device=device) for first in (True, False)}

        self._hook = hook
        self._counts = {True: 0, False: 0}
        self._shifts, self._totals, self._grams = zeros(width), zeros(width), zeros(width, width)
        # Of the rows as they are, and centred
        self._units, self._nonzero, self._lengths = zeros(2, width), zeros(2), zeros(2)

    def add(self, values: Tensor, routing: Routing) -> None:
        for first, chosen in routing.by_first.items():
            if not len(chosen):
                continue
            rows = values.index_select(0, chosen).double()
            for index, version in enumerate((rows, rows - rows.mean(dim=1, keepdim=True))):
                norms = torch.linalg.vector_norm(version, dim=1)
                self._units[first][index] += torch.where(norms > 0, 1 / norms, 0) @ version
                self._nonzero[first][index] += (norms > 0).sum()
                self._lengths[first][index] += norms.sum()
            if not self._counts[first]:
                self._shifts[first] = rows.mean(dim=0)
            rows = rows - self._shifts[first]
            self._counts[first] += len(rows)
            self._totals[first] += rows.sum(dim=0)
            self._grams[first] += gram_for(rows.device)(rows)

    def finish(self) -> Callable[[], Summaries]:
        sums = (self._shifts, self._totals, self._grams, self._units, self._nonzero, self._lengths)
        moving = {first: _to_host(*(tensors[first] for tensors in sums)) for first in self._counts}
        hook, counts = self._hook, self._counts
        return lambda: {first: _summary(hook, counts[first], *moving[first]) for first in counts}


def _summary(hook: str, count: int, sums: list[Tensor], wait: Callable[[], None]) -> Summary:
    wait()
    shift, total, gram, units, nonzero, lengths = (tensor.numpy() for tensor in sums)
    require_finite(bool(np.isfinite(gram).all()), hook, "float32")
    step = total / max(count, 1)
    raw, centred = (UnitSum(int(nonzero[i]), count - int(nonzero[i]), units[i], float(lengths[i])) for i in (0, 1))
    return Summary(Moments(count, shift + step, gram - count * np.outer(step, step)), raw, centred)


def _to_host(*tensors: Tensor) -> tuple[list[Tensor], Callable[[], None]]:
    """Copies in pinned memory, made on a second stream so that the next part's kernels need not wait."""
    if not tensors[0].is_cuda:
        return list(tensors), lambda: None
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    copies = []
    with torch.cuda.stream(stream):
        for tensor in tensors:
            tensor.record_stream(stream)  # or the allocator could hand its memory out while it is being read
            copies.append(torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor, non_blocking=True))
        copied = stream.record_event()
    return copies, copied.synchronize


def require_finite(finite: bool, hook: str, dtype: str) -> None:
    if not finite:
        step = "Remove the dataset, and extract with --dtype float32." if dtype == "float16" else "Check the model."
        raise UsageError(f"{hook} has a value that {dtype} cannot hold: it is too large, or not a number. {step}")
