"""Where a span's activations collect, on the model's device, until the span is whole."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from actstore.errors import TooLargeError, UsageError, flag
from actstore.extract.run.quantising import Quantiser
from actstore.hooks import LOSS
from actstore.models import download, empty, gram_for, positions_in, upload
from actstore.stats import Integers, Moments, Summary, UnitSum
from actstore.store import SCALE_BYTES, DatasetRecord, ExtractionRecord, Means, RowKind, Stored, Summaries

_VALUES_A_RUN = 1 << 14  # that are copied in the time that Python takes to start a copy


class Pool(NamedTuple):
    tokens: Tensor  # of a batch, those that are averaged
    counts: Tensor  # how many of them each sequence has


@dataclass(frozen=True)
class Routing:
    """Where in a span the rows of one batch belong."""

    rows: int  # how many lie inside the span
    targets: Tensor  # each row's index in the span; one past its end for rows of a neighbouring span
    by_first: dict[bool, Tensor]  # the rows inside the span that are, and are not, at position 0
    pool: Pool | None = None
    loss_pool: Pool | None = None  # the same without position 0, which has no loss

    @classmethod
    def of_tokens(cls, starts: Integers, lengths: Integers, rows: int, device: torch.device, skipped: int = 0) -> Self:
        """For sequences that start at these indices of a span of `rows` rows, after their `skipped` first tokens."""
        positions = positions_in(lengths)
        targets = np.repeat(starts, lengths) + positions
        inside = (targets >= 0) & (targets < rows)
        is_first = positions + skipped == 0
        by_first = {first: upload(np.flatnonzero(inside & (is_first == first)), device) for first in (True, False)}
        return cls(int(inside.sum()), upload(np.where(inside, targets, rows), device), by_first)

    @classmethod
    def of_sequences(
        cls, targets: Integers, lengths: Integers, pooled: NDArray[np.bool_] | None, device: torch.device
    ) -> Self:
        """For one row per sequence: the mean of its `pooled` tokens, or without those, the one row that it is given."""

        def pool(chosen: NDArray[np.bool_]) -> Pool:
            counts = np.add.reduceat(chosen, np.cumsum(lengths) - lengths, dtype=np.int64)
            return Pool(upload(np.flatnonzero(chosen), device), upload(counts, device))

        pools = () if pooled is None else (pool(pooled), pool(pooled & (positions_in(lengths) > 0)))
        return cls(len(targets), upload(targets, device), {}, *pools)


class Sink(Protocol):
    """Collects one hook."""

    def add(self, values: Tensor, wanted: Tensor | None, routing: Routing) -> None:
        """`wanted` says which of the values are the batch's rows, unless that is all of them."""

    def finish(self) -> Callable[[slice], Stored | Means | Summaries]:
        """Start moving the result off the device. The function waits for some of its rows, on any thread."""


def sink_for(record: DatasetRecord, extraction: ExtractionRecord, hook: str, rows: int, device: torch.device) -> Sink:
    cutoff = extraction.cutoffs.get(hook)
    if not record.has_rows:
        return SummarySink(hook, extraction.hooks[hook], device, cutoff)
    quantiser = Quantiser(extraction.standards[hook], device) if hook in extraction.standards else None
    return RowSink(
        hook, record.dtype_of(extraction, hook), rows, extraction.stored_width(hook), device, quantiser, cutoff
    )


def _picked(values: Tensor, wanted: Tensor | None, some: Tensor) -> Tensor:
    return values.index_select(0, some if wanted is None else wanted.index_select(0, some))


def _long_runs(values: Tensor, wanted: Tensor | None, targets: Tensor) -> list[list[int]]:
    """On a CPU: each run of neighbouring rows as its source, target and length, if copying by runs is quicker.

    That takes one pass over the values, where gathering, converting and scattering them take three.
    """
    if values.is_cuda:
        return []
    sources = np.arange(len(values)) if wanted is None else wanted.numpy()
    places = targets.numpy()
    starts = np.flatnonzero((np.diff(sources, prepend=-2) != 1) | (np.diff(places, prepend=-2) != 1))
    counts = np.diff(starts, append=len(sources))
    # Rows of other spans all go to one place, and need no copy.
    is_kept = np.append(np.diff(places[starts]) != 0, True)
    runs: list[list[int]] = np.stack([sources[starts], places[starts], counts], axis=1)[is_kept].tolist()
    return runs if len(runs) * _VALUES_A_RUN <= len(sources) * values.shape[1] else []


def _means(rows: Tensor, counts: Tensor, cutoff: float | None) -> tuple[Tensor, Tensor | None]:
    """The mean of each run of rows, without those that are longer than the cutoff unless all are, and their tally."""
    total = functools.partial(torch.segment_reduce, reduce="sum", lengths=counts, unsafe=True, initial=0)
    means: Tensor = total(rows) / counts.clamp(min=1)[:, None]
    if cutoff is None:
        return means, None
    weights = (torch.linalg.vector_norm(rows, dim=1, keepdim=True) <= cutoff).double()
    ordinary = total(weights)
    massive = counts[:, None] - ordinary
    starts = (counts.cumsum(0) - counts)[:, None]
    places = total((1 - weights) * torch.arange(len(rows), device=rows.device)[:, None]) - massive * starts
    tallies = torch.cat([massive, places], dim=1).long()
    return torch.where(ordinary > 0, total(rows * weights) / ordinary, means), tallies


class RowSink:
    def __init__(
        self,
        hook: str,
        dtype: str,
        rows: int,
        width: int,
        device: torch.device,
        quantiser: Quantiser | None,
        cutoff: float | None,
    ) -> None:
        self._hook = hook
        self._quantiser = quantiser
        self._cutoff = cutoff
        self._rows = empty((rows + 1, width), getattr(torch, dtype), device)
        self._tallies = None if cutoff is None else empty((rows + 1, 2), torch.int64, device)

    def add(self, values: Tensor, wanted: Tensor | None, routing: Routing) -> None:
        if pool := routing.loss_pool if self._hook == LOSS else routing.pool:
            means, tallies = _means(_picked(values, wanted, pool.tokens).double(), pool.counts, self._cutoff)
            rows = self._stored(means)
            if self._tallies is not None and tallies is not None:
                self._tallies.index_copy_(0, routing.targets, tallies)
        elif not self._quantiser and (runs := _long_runs(values, wanted, routing.targets)):
            for source, target, count in runs:
                self._rows[target : target + count].copy_(values[source : source + count])
            return
        elif wanted is None:
            rows = self._stored(values)
        elif len(wanted) < len(values):
            rows = self._stored(values.index_select(0, wanted))
        else:
            rows = self._stored(values).index_select(0, wanted)
        self._rows.index_copy_(0, routing.targets, rows)

    def _stored(self, values: Tensor) -> Tensor:
        return self._quantiser(values) if self._quantiser else values.to(self._rows.dtype)

    def finish(self) -> Callable[[slice], Stored | Means]:
        rows = self._rows[:-1]
        numbers = rows[:, -SCALE_BYTES:].clone(memory_format=torch.contiguous_format) if self._quantiser else rows
        extremes = _extremes(numbers.view(torch.float32) if self._quantiser else rows)
        tallies = [] if self._tallies is None else [self._tallies]
        on_its_way = download(rows, extremes, *tallies)
        return functools.partial(_rows_on_host, self._hook, *on_its_way)  # without the device's copy


def _extremes(rows: Tensor) -> Tensor:
    """Numbers that are all finite if the rows are, and of which one is NaN if a value is."""
    if rows.is_cuda or rows.dtype != torch.float16:
        return torch.stack(torch.aminmax(rows))
    # A CPU compares integers far faster. As such, the most extreme positive value is the largest signed one, and the
    # most extreme negative value the largest unsigned one.
    bits = rows.numpy()
    return torch.from_numpy(np.array([bits.view(kind).max().view(np.float16) for kind in (np.int16, np.uint16)]))


def _rows_on_host(hook: str, tensors: list[Tensor], wait: Callable[[], None], rows: slice) -> Stored | Means:
    wait()
    values, extremes, *tallies = tensors
    if values.dtype == torch.float16 and extremes.isinf().any() and not extremes.isnan().any():
        raise TooLargeError(
            f"{hook} has a value that float16 cannot hold. With {flag('dtype', 'auto')}, the same command stores it as "
            "float32."
        )
    _require_finite(hook, bool(extremes.isfinite().all()))
    return Means(values.numpy()[rows], tallies[0].numpy()[rows]) if tallies else values.numpy()[rows]


class SummarySink:
    def __init__(self, hook: str, width: int, device: torch.device, cutoff: float | None) -> None:
        kinds: list[RowKind] = ["first", "ordinary"] if cutoff is None else ["first", "ordinary", "massive"]
        self._hook = hook
        self._cutoff = cutoff
        self._sums = {kind: _Sums(width, device) for kind in kinds}

    def add(self, values: Tensor, wanted: Tensor | None, routing: Routing) -> None:
        for first, chosen in routing.by_first.items():
            if not len(chosen):
                continue
            rows = _picked(values, wanted, chosen).double()
            if first or self._cutoff is None:
                self._sums["first" if first else "ordinary"].add(rows, rows.new_ones(len(rows)))
                continue
            is_massive = torch.linalg.vector_norm(rows, dim=1) > self._cutoff
            self._sums["ordinary"].add(rows, (~is_massive).double())
            if rows.is_cuda:  # picking rows by their values would wait for the GPU
                self._sums["massive"].add(rows, is_massive.double())
            elif is_massive.any():
                self._sums["massive"].add(rows[is_massive], is_massive[is_massive].double())

    def finish(self) -> Callable[[slice], Summaries]:
        hook = self._hook
        moving = {kind: sums.finish() for kind, sums in self._sums.items()}
        return lambda rows: {kind: _summary(hook, *on_its_way) for kind, on_its_way in moving.items()}


class _Sums:
    """Sums in float64. The Gram matrix is taken about the first batch's mean, which keeps its digits."""

    def __init__(self, width: int, device: torch.device) -> None:
        zeros = functools.partial(torch.zeros, dtype=torch.float64, device=device)
        self._count = zeros(1)
        self._shift = zeros(width)
        self._total = zeros(width)
        self._gram = zeros(width, width)
        # Of the rows as they are, and centred
        self._units = zeros(2, width)
        self._nonzero = zeros(2)
        self._lengths = zeros(2)

    def add(self, rows: Tensor, weights: Tensor) -> None:
        """A weight is 1 for a row that counts, and otherwise 0."""
        for index, version in enumerate((rows, rows - rows.mean(dim=1, keepdim=True))):
            norms = torch.linalg.vector_norm(version, dim=1) * weights
            self._units[index] += torch.where(norms > 0, 1 / norms, 0) @ version
            self._nonzero[index] += (norms > 0).sum()
            self._lengths[index] += norms.sum()
        count = weights.sum()
        self._shift = torch.where(self._count > 0, self._shift, weights @ rows / count.clamp(min=1))
        rows = (rows - self._shift).mul_(weights[:, None])
        self._count += count
        self._total += rows.sum(dim=0)
        self._gram += gram_for(rows.device)(rows)

    def finish(self) -> tuple[list[Tensor], Callable[[], None]]:
        step = self._total / self._count.clamp(min=1)
        scatter = self._gram.addr_(step, self._total, alpha=-1)
        return download(self._count, self._shift + step, scatter, self._units, self._nonzero, self._lengths)


def _summary(hook: str, sums: list[Tensor], wait: Callable[[], None]) -> Summary:
    wait()
    counts, mean, scatter, units, nonzero, lengths = (tensor.numpy() for tensor in sums)
    count = int(counts[0])
    _require_finite(hook, bool(np.isfinite(scatter.diagonal()).all()))
    raw, centred = (UnitSum(int(nonzero[i]), count - int(nonzero[i]), units[i], float(lengths[i])) for i in (0, 1))
    return Summary(Moments(count, mean, scatter), raw, centred)


def _require_finite(hook: str, is_finite: bool) -> None:
    if not is_finite:
        raise UsageError(
            f"The model gives a value at {hook} that is infinite or not a number. Check its weights. If they are "
            f"sound, remove the dataset and extract with {flag('precision', 'exact')}."
        )
