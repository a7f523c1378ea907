"""From stored tokens to each part's values. Tables are read and batches are packed ahead of the model."""

import contextlib
import functools
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from actstore.background import map_ahead
from actstore.errors import UsageError, flag
from actstore.extract.run.sinks import Routing, Sink, sink_for
from actstore.extract.run.spans import Span, by_span, read_span
from actstore.models import Engine, Pass, Take, full_float32, half_the_threads, is_out_of_memory
from actstore.notes import note
from actstore.runtime import Advance
from actstore.store import Dataset, ExtractionRecord

_SPANS_AHEAD, _BATCHES_AHEAD = 4, 3
_SMALLEST_BUDGET = 128  # below it, each sequence is run alone
_BYTES_A_WRITER = 5e8  # a second
_MODEL = threading.Lock()  # a GPU's worker runs two tasks at once, so that one computes while the other's uploads end


@dataclass(frozen=True)
class Computed:
    part: int
    results: dict[str, Callable[[], Any]]  # by hook; each waits for its values to leave the device
    tokens: int


@dataclass(frozen=True)
class _Pass:
    span: Span
    routing: Routing
    run: Pass
    tokens: int


def compute_parts(
    dataset: Dataset, extraction: ExtractionRecord, engine: Engine, parts: Iterable[int], span: int, advance: Advance
) -> Generator[Computed, None, None]:
    """Each part in turn, from spans of `span` parts. If the GPU runs out of memory, smaller ones are tried."""
    left = deque(parts)
    while left:
        computation = _Computation(dataset, extraction, engine, span)
        try:
            with contextlib.closing(computation.run(list(left), advance)) as computed:
                while left:
                    yield next(computed)
                    left.popleft()
            return
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            if engine.budget == 1 and span == 1:
                raise too_large_for_the_gpu() from None
        half = min(engine.budget, computation.batch_tokens or engine.budget) // 2
        engine.budget = half if half >= _SMALLEST_BUDGET else 1
        span = max(span // 2, 1)
        del computation
        torch.cuda.empty_cache()
        note(
            f"The GPU ran out of memory. Going on with batches of {engine.budget} tokens, or one sequence.",
            at_once=True,
        )


def too_large_for_the_gpu() -> UsageError:
    return UsageError(
        f"The GPU ran out of memory with one sequence at a time. Use a shorter {flag('max_tokens')}, fewer hooks, a "
        f"smaller {flag('shard_rows')}, or {flag('device', 'cpu')}."
    )


class _Computation:
    def __init__(self, dataset: Dataset, extraction: ExtractionRecord, engine: Engine, span: int) -> None:
        self.batch_tokens = 0  # in the batch that is running
        self._dataset = dataset
        self._record = dataset.record
        self._extraction = extraction
        self._engine = engine
        self._span = span
        self._spares_cores = False
        # A long sequence's first row, and all its values
        self._held_from = -1
        self._held: dict[str, Tensor] = {}

    def run(self, parts: list[int], advance: Advance) -> Generator[Computed, None, None]:
        read = functools.partial(read_span, self._dataset, self._engine, self._span)
        spans = map_ahead(read, by_span(parts, self._span), _SPANS_AHEAD)
        with contextlib.closing(map_ahead(lambda make: make(), self._preparations(spans), 1, _BATCHES_AHEAD)) as steps:
            for first in steps:
                others = itertools.islice(steps, len(first.span.long) + len(first.span.batches) - 1)
                start = time.perf_counter()
                computed = self._compute(first.span, itertools.chain([first], others), advance)
                self._spares_cores |= self._outruns_writers(first.span, time.perf_counter() - start)
                yield from computed
                del computed

    def _outruns_writers(self, span: Span, seconds: float) -> bool:
        """Whether a model on the CPU is so cheap that its spinning threads would starve the writers."""
        size = self._record.bytes_of(self._extraction) * len(span.rows) / self._record.rows
        return self._engine.device.type == "cpu" and self._record.has_rows and size > _BYTES_A_WRITER * seconds

    def _compute(self, span: Span, steps: Iterable[_Pass], advance: Advance) -> list[Computed]:
        record, hooks = self._record, self._extraction.hooks
        is_whole = sum(len(record.rows_of(part)) for part in span.wanted) == len(span.rows)
        with _MODEL, full_float32(), half_the_threads() if self._spares_cores else contextlib.nullcontext():
            sinks = {
                hook: sink_for(record, self._extraction, hook, len(span.rows), self._engine.device) for hook in hooks
            }
            for step in steps:
                self.batch_tokens = step.tokens
                step.run(functools.partial(_add, sinks, step.routing))
                advance(step.routing.rows if is_whole else 0)
            results = {hook: sink.finish() for hook, sink in sinks.items()}
        computed = []
        for part in span.wanted:
            rows = record.rows_of(part)
            where = slice(rows.start - span.rows.start, rows.stop - span.rows.start)
            tokens = len(rows) if record.per_token else sum(map(len, span.sequences[where]))
            computed.append(Computed(part, {hook: functools.partial(results[hook], where) for hook in hooks}, tokens))
            advance(0 if is_whole else len(rows))
        return computed

    def _preparations(self, spans: Iterable[Span]) -> Iterator[Callable[[], _Pass]]:
        """The sequence that reaches into a span goes first, while its values are still held from the span before."""
        for span in spans:
            yield from (functools.partial(self._prepare_long, span, index) for index in span.long)
            yield from (functools.partial(self._prepare, span, batch) for batch in span.batches)

    def _prepare(self, span: Span, batch: list[int]) -> _Pass:
        device = self._engine.device
        sequences = [span.sequences[index] for index in batch]
        lengths = np.array([len(sequence) for sequence in sequences])
        targets = span.first_rows[batch] - span.rows.start
        if self._record.per_token:
            routing = Routing.of_tokens(targets, lengths, len(span.rows), device)
        else:
            pooled = None if span.pooled is None else np.concatenate([span.pooled[index] for index in batch])
            routing = Routing.of_sequences(targets, lengths, pooled, device)
        last_only = not self._record.per_token and span.pooled is None
        return _Pass(span, routing, self._engine.prepare(sequences, last_only), int(lengths.sum()))

    def _prepare_long(self, span: Span, index: int) -> _Pass:
        """It is run whole and alone, once for all the neighbouring spans that this worker has."""
        device = self._engine.device
        sequence = span.sequences[index]
        first_row = int(span.first_rows[index])
        start = max(span.rows.start - first_row, 0)
        stop = min(span.rows.stop - first_row, len(sequence))
        target = np.array([first_row + start - span.rows.start])
        routing = Routing.of_tokens(target, np.array([stop - start]), len(span.rows), device, start)
        whole = self._engine.prepare([sequence], False)

        def run(take: Take) -> None:
            if self._held_from != first_row:
                self._held_from = first_row
                self._held = {}
                whole(functools.partial(self._hold, len(sequence) <= self._span * self._record.shard_rows))
            for hook, values in self._held.items():
                take(hook, values[start:stop].to(device, non_blocking=True), None)
            if stop == len(sequence):
                self._held_from = -1
                self._held = {}

        return _Pass(span, routing, run, 0)

    def _hold(self, on_device: bool, hook: str, values: Tensor, wanted: Tensor | None) -> None:
        is_half = self._record.has_rows and self._record.dtype_of(self._extraction, hook) == "float16"
        rows = values.clone() if wanted is None else values.index_select(0, wanted)
        self._held[hook] = rows.to(values.device if on_device else "cpu", torch.float16 if is_half else torch.float32)


def _add(sinks: dict[str, Sink], routing: Routing, hook: str, values: Tensor, wanted: Tensor | None) -> None:
    sinks[hook].add(values, wanted, routing)
