"""Computing parts from the stored tokens and writing them: the same code in this process and on a worker."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from actstore.errors import UsageError
from actstore.models.engines import Engine, make_engine
from actstore.models.model import Model, find_model
from actstore.options import Device
from actstore.runtime.progress import Advance, note
from actstore.store import writing
from actstore.store.dataset import Dataset
from actstore.store.layout import ExtractionRecord

if TYPE_CHECKING:
    from actstore.extract.sinks import Sink


@dataclass(frozen=True)
class Job:
    """All that a worker needs. It holds the model's name, since the files may lie elsewhere on its node."""

    dataset: Dataset
    extraction: ExtractionRecord
    model: str
    device: Device

    def check(self) -> None:
        self.dataset.require_visible()
        _model(self.model, self.dataset.model.weights)

    def __call__(self, parts: Sequence[int]) -> tuple[int, int]:
        """On a worker: write some parts, and say how many, and how many tokens they took."""
        self.dataset.require_visible()
        hooks, precision = tuple(self.extraction.hooks), self.dataset.record.precision
        engine = _engine(self.model, self.dataset.model.weights, hooks, precision, self.device)
        return len(parts), write_parts(self.dataset, self.extraction, engine, parts, lambda rows: None)


def _model(name: str, weights: str | None) -> Model:
    model = find_model(name)
    if model.weights != weights:
        raise UsageError(
            f"The weights of {name} here ({model.weights:.8}) are not those of the store ({weights!s:.8}). "
            "Put the same files on every node."
        )
    return model


@functools.lru_cache(maxsize=1)
def _engine(name: str, weights: str | None, hooks: tuple[str, ...], precision: str, device: Device) -> Engine:
    """A worker holds its model from one task to the next."""
    return make_engine(_model(name, weights), hooks, precision, device)


def write_parts(
    dataset: Dataset, extraction: ExtractionRecord, engine: Engine, parts: Iterable[int], advance: Advance
) -> int:
    """Each part is written while the next is computed, so memory holds two. Returns the tokens that were run."""

    def write(part: int, results: Mapping[str, Callable[[], Any]]) -> None:
        writing.write_part(dataset, extraction, part, {hook: result() for hook, result in results.items()})

    tokens = 0
    with ThreadPoolExecutor(1) as writer:
        written: Future[None] | None = None
        for part in parts:
            results, count = _compute_within_memory(dataset, extraction, engine, part, advance)
            tokens += count
            if written:
                written.result()
            written = writer.submit(write, part, results)
            del results
        if written:
            written.result()
    return tokens


def _compute_within_memory(
    dataset: Dataset, extraction: ExtractionRecord, engine: Engine, part: int, advance: Advance
) -> tuple[dict[str, Callable[[], Any]], int]:
    import torch

    from actstore.models.devices import full_float32

    while True:
        try:
            with full_float32():
                return _compute(dataset, extraction, engine, part, advance)
        except torch.OutOfMemoryError:
            if engine.budget == 1:
                raise UsageError(
                    "The GPU ran out of memory with one sequence at a time. Use a shorter --max-tokens, fewer "
                    "hooks, a smaller --shard-rows, or --device cpu."
                ) from None
        engine.budget = engine.budget // 2 if engine.budget > 128 else 1
        torch.cuda.empty_cache()
        note(f"The GPU ran out of memory. Going on with batches of {engine.budget} tokens, or one sequence.")


def _compute(
    dataset: Dataset, extraction: ExtractionRecord, engine: Engine, part: int, advance: Advance
) -> tuple[dict[str, Callable[[], Any]], int]:
    from actstore.extract.sinks import Routing, RowSink, SummarySink

    record, rows, table = dataset.record, dataset.record.rows_of(part), dataset.sequences_touching(part)
    first_rows, lengths = np.asarray(table["first_row"]), np.asarray(table["token_count"], np.int64)
    sequences = np.split(np.asarray(table["token_ids"].combine_chunks().flatten(), np.int64), np.cumsum(lengths)[:-1])
    if record.per_token:  # what reaches into the next part changes no row of this one
        lengths = np.minimum(lengths, rows.stop - first_rows)
        sequences[-1] = sequences[-1][: lengths[-1]]
    sinks: dict[str, Sink] = {
        hook: SummarySink(hook, width, engine.device)
        if not record.has_rows
        else RowSink(record, hook, len(rows), width, engine.device)
        for hook, width in extraction.hooks.items()
    }
    for batch in engine.batches(sequences):
        routing = Routing.of(first_rows[batch], lengths[batch], rows, record.per_token, engine.device)
        for hook, values in engine.forward([sequences[index] for index in batch], record.keep == "last"):
            sinks[hook].add(values, routing)
        advance(sum(map(len, routing.by_first.values())))
    return {hook: sink.finish() for hook, sink in sinks.items()}, len(rows) if record.per_token else int(lengths.sum())
