"""From stored tokens to each part's values. Tables are read and batches are packed ahead of the model.

What is run together depends only on the part, so the values do not depend on which parts a worker is given.
"""

import contextlib
import functools
import itertools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from actstore.errors import UsageError
from actstore.extract.sinks import Routing, Sink, sink_for
from actstore.hooks import LOSS
from actstore.models.devices import full_float32
from actstore.models.engines.protocol import Engine, Pass
from actstore.runtime.progress import Advance, note
from actstore.stats import Integers
from actstore.store.dataset import Dataset
from actstore.store.layout import POOLED, ExtractionRecord

T = TypeVar("T")
U = TypeVar("U")

_TABLES_AHEAD, _BATCHES_AHEAD = 6, 3
_MODEL = threading.Lock()  # a GPU's worker runs two tasks at once, so that one computes while the other's uploads end


@dataclass(frozen=True)
class Computed:
    part: int
    results: dict[str, Callable[[], Any]]  # by hook; each waits for its values to leave the device
    tokens: int


@dataclass(frozen=True)
class _Part:
    number: int
    rows: range
    sequences: list[Integers]
    first_rows: Integers
    pooled: list[NDArray[np.bool_]] | None  # for each sequence, the tokens whose mean is its row
    long: list[int]  # the sequences that also lie in other parts, and are too long to run again for each
    batches: list[list[int]]  # of the others


@dataclass(frozen=True)
class _Step:
    part: _Part
    routing: Routing
    run: Pass


def compute_parts(
    dataset: Dataset, extraction: ExtractionRecord, engine: Engine, parts: Iterable[int], advance: Advance
) -> Generator[Computed, None, None]:
    """Each part in turn. If the GPU runs out of memory, the part starts again with smaller batches."""
    left = deque(parts)
    while left:
        try:
            with contextlib.closing(_Computation(dataset, extraction, engine).run(list(left), advance)) as computed:
                while left:
                    yield next(computed)
                    left.popleft()
            return
        except torch.OutOfMemoryError:
            if engine.budget == 1:
                raise UsageError(
                    "The GPU ran out of memory with one sequence at a time. Use a shorter --max-tokens, fewer "
                    "hooks, a smaller --shard-rows, or --device cpu."
                ) from None
        engine.budget = engine.budget // 2 if engine.budget > 128 else 1
        torch.cuda.empty_cache()
        note(f"The GPU ran out of memory. Going on with batches of {engine.budget} tokens, or one sequence.")


class _Computation:
    def __init__(self, dataset: Dataset, extraction: ExtractionRecord, engine: Engine) -> None:
        self._dataset, self._record, self._hooks, self._engine = dataset, dataset.record, extraction.hooks, engine
        self._held_from, self._held = -1, dict[str, Tensor]()  # a long sequence's first row, and all its values

    def run(self, parts: Sequence[int], advance: Advance) -> Generator[Computed, None, None]:
        with ThreadPoolExecutor(_TABLES_AHEAD) as readers, ThreadPoolExecutor(1) as packer:
            tables = _ahead(readers, self._read, parts, _TABLES_AHEAD)
            steps = _ahead(packer, lambda prepare: prepare(), self._preparations(tables), _BATCHES_AHEAD)
            for first in steps:
                others = itertools.islice(steps, len(first.part.long) + len(first.part.batches) - 1)
                yield self._compute(first.part, itertools.chain([first], others), advance)

    def _compute(self, part: _Part, steps: Iterable[_Step], advance: Advance) -> Computed:
        record, device = self._record, self._engine.device
        with _MODEL, full_float32():
            sinks = {hook: sink_for(record, hook, len(part.rows), width, device) for hook, width in self._hooks.items()}
            for step in steps:
                step.run(functools.partial(_add, sinks, step.routing))
                advance(step.routing.rows)
            tokens = len(part.rows) if record.per_token else sum(map(len, part.sequences))
            return Computed(part.number, {hook: sink.finish() for hook, sink in sinks.items()}, tokens)

    def _read(self, number: int) -> _Part:
        record, engine = self._record, self._engine
        rows, table = record.rows_of(number), self._dataset.sequences_touching(number)
        first_rows, bounds = np.asarray(table["first_row"]), np.append(0, np.cumsum(table["token_count"].to_numpy()))

        def lists(column: str) -> list[Any]:
            flat = table[column].combine_chunks().flatten().to_numpy(zero_copy_only=False)
            return [flat[start:stop] for start, stop in itertools.pairwise(bounds.tolist())]

        sequences, pooled, long = lists("token_ids"), None, []
        if record.per_token:
            crossing = (first_rows < rows.start) | (first_rows + np.diff(bounds) > rows.stop)
            long = np.flatnonzero(crossing & (np.diff(bounds) > record.shard_rows // 32)).tolist()
            if engine.may_cut and len(sequences) - 1 not in long:
                sequences[-1] = sequences[-1][: rows.stop - first_rows[-1]]
        elif record.settings.get("where"):
            sequences, pooled = self._narrowed(sequences, lists(POOLED))
        elif record.keep == "mean":
            everything = np.arange(np.diff(bounds).max()) >= (0 if record.mean_has_first else 1)
            pooled = [everything[: len(sequence)] for sequence in sequences]
        others = np.delete(np.arange(len(sequences)), long)
        batches = engine.batches([sequences[index] for index in others]) if len(others) else []
        return _Part(number, rows, sequences, first_rows, pooled, long, [others[batch].tolist() for batch in batches])

    def _narrowed(self, sequences: list[Integers], pooled: list[Any]) -> tuple[list[Integers], list[Any] | None]:
        """For `--where`: what is run, and the tokens that are averaged, unless each row is then a last token's."""
        ends = [len(chosen) - int(chosen[::-1].argmax()) for chosen in pooled]
        if self._record.keep == "last":
            pooled = [np.arange(len(chosen)) == end - 1 for chosen, end in zip(pooled, ends, strict=True)]
        if not self._engine.may_cut:
            return sequences, pooled
        sequences, pooled = ([x[:end] for x, end in zip(some, ends, strict=True)] for some in (sequences, pooled))
        return sequences, None if self._record.keep == "last" else pooled

    def _preparations(self, parts: Iterable[_Part]) -> Iterator[Callable[[], _Step]]:
        """The sequence that reaches into a part goes first, while its values are still held from the part before."""
        for part in parts:
            yield from (functools.partial(self._prepare_long, part, index) for index in part.long)
            yield from (functools.partial(self._prepare, part, batch) for batch in part.batches)

    def _prepare(self, part: _Part, batch: list[int]) -> _Step:
        sequences, device = [part.sequences[index] for index in batch], self._engine.device
        lengths, targets = np.array([len(sequence) for sequence in sequences]), part.first_rows[batch] - part.rows.start
        if self._record.per_token:
            routing = Routing.of_tokens(targets, lengths, len(part.rows), device)
        else:
            pooled = None if part.pooled is None else np.concatenate([part.pooled[index] for index in batch])
            routing = Routing.of_sequences(targets, lengths, pooled, device)
        last_only = not self._record.per_token and part.pooled is None
        return _Step(part, routing, self._engine.prepare(sequences, last_only))

    def _prepare_long(self, part: _Part, index: int) -> _Step:
        """It is run whole and alone, once for all the neighbouring parts that this worker has."""
        sequence, first_row, device = part.sequences[index], int(part.first_rows[index]), self._engine.device
        start, stop = max(part.rows.start - first_row, 0), min(part.rows.stop - first_row, len(sequence))
        target = np.array([first_row + start - part.rows.start])
        routing = Routing.of_tokens(target, np.array([stop - start]), len(part.rows), device, start)

        def run(take: Callable[[str, Tensor], None]) -> None:
            if self._held_from != first_row:
                self._hold(sequence, first_row)
            for hook, values in self._held.items():
                take(hook, values[start:stop].to(device))
            if stop == len(sequence):
                self._held_from, self._held = -1, {}

        return _Step(part, routing, run)

    def _hold(self, sequence: Integers, first_row: int) -> None:
        record, self._held_from, self._held = self._record, first_row, {}
        home = self._engine.device if len(sequence) <= record.shard_rows else torch.device("cpu")

        def keep(hook: str, values: Tensor) -> None:
            dtype = record.dtype if record.has_rows and hook != LOSS else "float32"
            self._held[hook] = values.to(home, getattr(torch, dtype), copy=True)

        self._engine.prepare([sequence], False)(keep)


def _add(sinks: dict[str, Sink], routing: Routing, hook: str, values: Tensor) -> None:
    sinks[hook].add(values, routing)


def _ahead(pool: ThreadPoolExecutor, function: Callable[[T], U], items: Iterable[T], count: int) -> Iterator[U]:
    """`map`, with `count` items begun before their results are asked for."""
    futures = (pool.submit(function, item) for item in items)
    begun = deque(itertools.islice(futures, count))
    while begun:
        begun.extend(itertools.islice(futures, 1))
        yield begun.popleft().result()
