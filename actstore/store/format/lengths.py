"""The lengths of the residual stream's rows, so that massive rows can be found without reading values.

Like the index, they follow from what is stored. Any that are missing or damaged are made again on first use.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from actstore.background import map_ahead
from actstore.errors import DamagedError, StorageError
from actstore.hooks import is_residual
from actstore.notes import note
from actstore.stats import MASSIVE_RATIO, Integers
from actstore.store.format import index
from actstore.store.format.arrays import HookArray, Stored
from actstore.store.format.dataset import Dataset
from actstore.store.format.layout import ExtractionRecord
from actstore.store.format.tables import read_table, write_table

Lengths = NDArray[np.float32]

_LONG_RATIO = MASSIVE_RATIO / 2  # so that a filter's median can be half of a part's
SAMPLE_ROWS = 1 << 15  # of which a median is taken

_SLOW_BYTES = 10 << 30
_PARTS_AT_ONCE = 4
_LONG_ROWS = pa.schema(
    {"floor": pa.float32(), "rows": pa.large_list(pa.int64()), "lengths": pa.large_list(pa.float32())}
)


@dataclass(frozen=True)
class LongRows:
    """The rows after position 0 that are much longer than their part's median, at one hook."""

    rows: Integers
    lengths: Lengths
    floors: Lengths  # for each part, the length above which all its rows are listed
    median: float  # of a fixed sample of all the rows after position 0


def write_lengths(dataset: Dataset, extraction: ExtractionRecord, part: int, lengths: Mapping[str, Lengths]) -> None:
    if lengths:
        write_table(dataset.storage, _part_key(dataset, extraction, part), pa.table(dict(lengths)))


def stored_lengths(dataset: Dataset, extraction: ExtractionRecord, hook: str, stored: Stored) -> Lengths | None:
    """The lengths of a part's rows as they are about to be stored, if that hook keeps them."""
    if not (dataset.record.per_token and is_residual(hook)):
        return None
    return HookArray(dataset.storage, dataset.record, extraction, hook).lengths(stored)


def row_lengths(dataset: Dataset, hooks: Sequence[str], rows: Integers) -> dict[str, Lengths]:
    """The lengths of these ascending rows at each hook."""
    parts, inside = np.divmod(rows, dataset.record.shard_rows)
    lengths = {hook: np.empty(len(rows), np.float32) for hook in hooks}
    for part in np.unique(parts).tolist():
        here = slice(*np.searchsorted(parts, [part, part + 1]))
        for hook, whole in _part_lengths(dataset, hooks, part).items():
            lengths[hook][here] = whole[inside[here]]
    return lengths


def long_rows(dataset: Dataset, hooks: Sequence[str]) -> dict[str, LongRows]:
    """Each hook's long rows. Those that are not in the index yet are found in one pass over the lengths."""
    names = {hook: _index_name(dataset, hook) for hook in hooks}
    missing = [hook for hook in hooks if not index.load(dataset, names[hook])]
    if missing:
        index.keep(dataset, {names[hook]: table for hook, table in _find_long_rows(dataset, missing).items()})
    return {hook: _as_long_rows(dataset.index[name]) for hook, name in names.items()}


def index_long_rows(dataset: Dataset, extraction: ExtractionRecord) -> None:
    """Once all its parts are written, so that the first question need not wait for this."""
    whole = dataclasses.replace(dataset, extractions=(extraction,), marked=frozenset([extraction.fingerprint]))
    long_rows(whole, list(filter(is_residual, extraction.hooks)))


def _as_long_rows(table: pa.Table) -> LongRows:
    rows, lengths = (np.asarray(table[name].combine_chunks().flatten()) for name in ("rows", "lengths"))
    return LongRows(rows, lengths, np.asarray(table["floor"]), table["median"][0].as_py())


def _find_long_rows(dataset: Dataset, hooks: Sequence[str]) -> dict[str, pa.Table]:
    record = dataset.record
    size = 2 * record.rows * sum(map(dataset.width, hooks))
    if size > _SLOW_BYTES:
        note(
            f"Indexing the lengths of the rows of {record.name!r}. Unless the store is read-only, this happens once.",
            at_once=True,
        )
    lines: dict[str, list[dict[str, object]]] = {hook: [] for hook in hooks}
    samples: dict[str, list[Lengths]] = {hook: [] for hook in hooks}
    share = SAMPLE_ROWS / max(record.rows - record.sequences * record.has_position_zero, 1)
    by_part = map_ahead(functools.partial(_part_lengths, dataset, hooks), range(record.parts), _PARTS_AT_ONCE)
    for part, (lengths, is_first) in enumerate(zip(by_part, _firsts_by_part(dataset), strict=True)):
        is_drawn = ~is_first & (np.random.default_rng(part).random(len(is_first), np.float32) < share)
        for hook, some in lengths.items():
            floor = np.float32(_LONG_RATIO * median_of(some[~is_first]))
            long = np.flatnonzero((some > floor) & ~is_first)
            lines[hook].append({"floor": floor, "rows": long + part * record.shard_rows, "lengths": some[long]})
            samples[hook].append(some[is_drawn])
    return {
        hook: pa.Table.from_pylist(lines[hook], _LONG_ROWS).append_column(
            "median", pa.repeat(median_of(np.concatenate(samples[hook])), record.parts)
        )
        for hook in hooks
    }


def median_of(lengths: Lengths) -> float:
    return float(np.median(lengths)) if len(lengths) else 0.0


def _firsts_by_part(dataset: Dataset) -> Iterator[NDArray[np.bool_]]:
    """For each part, which of its rows are at position 0."""
    record = dataset.record
    slices = index.first_positions(dataset)
    held = np.zeros(0, bool)
    for part in range(record.parts):
        count = len(record.rows_of(part))
        while len(held) < count:
            held = np.append(held, np.unpackbits(next(slices)).view(bool))
        yield held[:count] & record.has_position_zero
        held = held[count:]


def _part_lengths(dataset: Dataset, hooks: Sequence[str], part: int) -> dict[str, Lengths]:
    sources = {hook: dataset.source(hook) for hook in hooks}
    extractions = {extraction.fingerprint: extraction for extraction, _ in sources.values()}
    lengths: dict[str, Lengths] = {}
    for extraction in extractions.values():
        names = {hook: name for hook, (holder, name) in sources.items() if holder is extraction}
        known = _read_lengths(dataset, extraction, part)
        if missing := [name for name in names.values() if name not in known]:
            known |= {name: dataset.array(name).part_lengths(part) for name in missing}
            with contextlib.suppress(StorageError):  # a read-only store is read again each time
                write_lengths(dataset, extraction, part, known)
        lengths |= {hook: known[name] for hook, name in names.items()}
    return lengths


def _read_lengths(dataset: Dataset, extraction: ExtractionRecord, part: int) -> dict[str, Lengths]:
    try:
        table = read_table(dataset.storage, _part_key(dataset, extraction, part), check=lambda _: False)
    except DamagedError:
        return {}
    return {name: np.asarray(table[name]) for name in table.column_names}


def _part_key(dataset: Dataset, extraction: ExtractionRecord, part: int) -> str:
    return dataset.record.index_key(f"lengths/{extraction.fingerprint}/{part:08}")


def _index_name(dataset: Dataset, hook: str) -> str:
    extraction, name = dataset.source(hook)
    return f"long/{extraction.fingerprint}/{name}"
