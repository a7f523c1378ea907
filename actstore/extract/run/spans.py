"""Spans: runs of parts that are computed together, so that a batch is not bounded by a part.

A span's batches depend on that span alone, which is why the number of workers changes no value.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from actstore.models import Engine
from actstore.stats import Integers
from actstore.store import POOLED, Dataset, DatasetRecord, ExtractionRecord

_GPU_TOKENS, _CPU_TOKENS = 1 << 16, 1 << 11
_MOST_BYTES = 2 << 30  # of a span's values, which wait on the device until it is whole
_FEWEST_SPANS = 8  # so that a small job, too, is shared between workers, and loses little if it is stopped
_LONG_SHARE = 32  # a sequence that crosses a span's end is run again for the next, unless it is over 1/32 of a span


def parts_in_span(record: DatasetRecord, extraction: ExtractionRecord, on_gpu: bool) -> int:
    """A power of two, so that half as many parts make spans within the same bounds."""
    if not record.has_rows:  # a part's statistics take as much memory as thousands of rows
        return 1
    part_tokens = record.shard_rows * record.tokens / record.rows
    part_bytes = record.bytes_of(extraction) * record.shard_rows / record.rows
    most = min(
        (_GPU_TOKENS if on_gpu else _CPU_TOKENS) / part_tokens, _MOST_BYTES / part_bytes, record.parts / _FEWEST_SPANS
    )
    return 1 << max(int(most).bit_length() - 1, 0)


def by_span(parts: Iterable[int], size: int) -> list[list[int]]:
    return [list(some) for _, some in itertools.groupby(parts, lambda part: part // size)]


@dataclass(frozen=True)
class Span:
    wanted: list[int]  # the parts to write. The others are computed too, so that these get the same last digits
    rows: range
    sequences: list[Integers]
    first_rows: Integers
    pooled: list[NDArray[np.bool_]] | None  # for each sequence, the tokens whose mean is its row
    long: list[int]  # the sequences that also lie in other spans, and are too long to run again for each
    batches: list[list[int]]  # of the others


def read_span(dataset: Dataset, engine: Engine, size: int, wanted: list[int]) -> Span:
    """Read the tokens of the span of `size` parts that has the wanted ones, and cut them into batches."""
    record = dataset.record
    first = wanted[0] // size * size
    stop = min(first + size, record.parts)
    rows = range(record.rows_of(first).start, record.rows_of(stop - 1).stop)
    table = dataset.sequences_touching(first, stop)
    first_rows = np.asarray(table["first_row"])
    lengths = np.asarray(table["token_count"], np.int64)

    def lists(column: str) -> list[Any]:
        flat = table[column].combine_chunks().flatten().to_numpy(zero_copy_only=False)
        return [flat[start:stop] for start, stop in itertools.pairwise([0, *np.cumsum(lengths).tolist()])]

    sequences = lists("token_ids")
    pooled = None
    long = []
    if record.per_token:
        crosses = (first_rows < rows.start) | (first_rows + lengths > rows.stop)
        long = np.flatnonzero(crosses & (lengths > size * record.shard_rows // _LONG_SHARE)).tolist()
        if engine.may_cut and len(sequences) - 1 not in long:
            sequences[-1] = sequences[-1][: rows.stop - first_rows[-1]]
    elif record.pools_some:
        sequences, pooled = _narrowed(sequences, lists(POOLED), record.keep == "last", engine.may_cut)
    elif record.keep == "mean":
        everything = np.arange(lengths.max()) >= (0 if record.mean_has_first else 1)
        pooled = [everything[: len(sequence)] for sequence in sequences]
    others = np.delete(np.arange(len(sequences)), long)
    batches = engine.batches([sequences[index] for index in others]) if len(others) else []
    return Span(wanted, rows, sequences, first_rows, pooled, long, [others[batch].tolist() for batch in batches])


def _narrowed(
    sequences: list[Integers], pooled: list[Any], takes_last: bool, may_cut: bool
) -> tuple[list[Integers], list[Any] | None]:
    """For `--where`: what is run, and the tokens that are averaged, unless each row is then a last token's."""
    ends = [len(chosen) - int(chosen[::-1].argmax()) for chosen in pooled]
    if takes_last:
        pooled = [np.arange(len(chosen)) == end - 1 for chosen, end in zip(pooled, ends, strict=True)]
    if not may_cut:
        return sequences, pooled
    sequences, pooled = ([x[:end] for x, end in zip(some, ends, strict=True)] for some in (sequences, pooled))
    return sequences, None if takes_last else pooled
