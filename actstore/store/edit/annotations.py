"""Writing an annotation: a table for each part, and then the one record that commits them all."""

import secrets
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from actstore.background import map_ahead
from actstore.errors import IncompleteError, UsageError, flag, listing
from actstore.stats import Integers
from actstore.store.edit.matching import Matches
from actstore.store.format.dataset import Dataset
from actstore.store.format.index import AnnotationIndexBuilder
from actstore.store.format.layout import AnnotationRecord, token_field
from actstore.store.format.tables import write_table

_WRITERS = 16


def write_annotation(
    dataset: Dataset, names: Sequence[str], of_tokens: bool, matches: Matches, advance: Callable[[int], object]
) -> None:
    """Give the matched rows their values. Other rows keep the value that they have, or get NULL."""
    record, storage = dataset.record, dataset.storage
    annotation = AnnotationRecord(
        dataset=record.folder,
        number=len(dataset.annotations) + 1,
        fingerprint=secrets.token_hex(8),
        columns=[] if of_tokens else list(names),
        token_columns=list(names) if of_tokens else [],
    )
    is_whole = matches.reached == (record.tokens if of_tokens else record.sequences)
    existing = dataset.columns.of_tokens if of_tokens else dataset.columns.of_sequences
    kept = [field for name, field in zip(names, annotation.fields, strict=True) if name in existing and not is_whole]
    types = dict(zip(annotation.fields, matches.types, strict=True))
    for field in dataset.sequences(0, kept).select(kept).schema:
        types[field.name] = _merged_type(field, types[field.name], of_tokens)
    index, rows = AnnotationIndexBuilder(record, annotation), _Matched(matches.rows)

    def tables() -> Iterator[tuple[int, pa.Table]]:
        for part, sequences in enumerate(dataset.tables(range(record.parts), kept)):
            table = _annotated(sequences, rows, types, of_tokens)
            index.add(table)
            yield part, table

    for _ in map_ahead(
        lambda pair: write_table(storage, annotation.table_key(pair[0]), pair[1], ["sequence"]), tables(), _WRITERS
    ):
        advance(1)
    index.save(storage)
    _commit(dataset, annotation)


def _merged_type(old: pa.Field, new: pa.DataType, of_tokens: bool) -> pa.DataType:
    kind = old.type.value_type if of_tokens else old.type
    if kind == new or (pa.types.is_integer(new) and kind in (pa.string(), pa.large_string())):
        return kind
    if all(pa.types.is_integer(one) or pa.types.is_floating(one) for one in (kind, new)):
        return pa.int64() if pa.types.is_integer(kind) and pa.types.is_integer(new) else pa.float64()
    if {kind, new} == {pa.string(), pa.large_string()}:
        return kind
    raise UsageError(
        f"The column {old.name.removeprefix(token_field(''))!r} holds {kind}, and the table replaces only "
        f"some of its values, with {new}. Give values of the same type, or a value for every row."
    )


class _Matched:
    """Matched rows, taken in the order of their sequences."""

    def __init__(self, batches: Iterator[pa.RecordBatch]) -> None:
        self._batches = batches
        self._held = next(batches)

    def before(self, sequence: int) -> pa.Table:
        taken = []
        while True:
            stop = int(np.searchsorted(self._held["sequence"].to_numpy(), sequence))
            taken.append(self._held[:stop])
            self._held = self._held[stop:]
            if len(self._held) or (following := next(self._batches, None)) is None:
                return pa.Table.from_batches(taken)
            self._held = following


def _annotated(sequences: pa.Table, rows: _Matched, types: dict[str, pa.DataType], of_tokens: bool) -> pa.Table:
    """One part's table. `sequences` has the earlier values of the fields that keep some."""
    numbers = sequences["sequence"].to_numpy()
    given = rows.before(numbers[-1] + 1 if len(numbers) else 0)
    counts = np.asarray(sequences["token_count"], np.int64) if of_tokens else np.ones(len(numbers), np.int64)
    offsets = np.append(0, np.cumsum(counts))
    places = offsets[np.searchsorted(numbers, given["sequence"].to_numpy())] + given["position"].to_numpy()
    columns = {"sequence": sequences["sequence"]}
    for number, (field, kind) in enumerate(types.items()):
        old = pa.nulls(offsets[-1], kind)
        if field in sequences.column_names:
            old = _flat(sequences[field].combine_chunks(), counts, offsets) if of_tokens else sequences[field]
        both = pa.concat_tables(pa.table([one.cast(kind, safe=False)], ["v"]) for one in (old, given[f"v{number}"]))
        picks = np.arange(offsets[-1])
        picks[places] = offsets[-1] + np.arange(len(places))
        values = both["v"].take(picks).combine_chunks()
        columns[field] = pa.LargeListArray.from_arrays(offsets, values) if of_tokens else values
    return pa.table(columns)


def _flat(lists: pa.Array, counts: Integers, offsets: Integers) -> pa.Array:
    """An item for each token, even where a sequence has no list."""
    indices = np.arange(offsets[-1]) + np.repeat(np.asarray(lists.offsets)[:-1] - offsets[:-1], counts)
    return lists.values.take(pa.array(indices, mask=np.repeat(np.asarray(lists.is_null()), counts)))


def _commit(dataset: Dataset, annotation: AnnotationRecord) -> None:
    """Take the next number. An annotation of other columns may have taken it meanwhile, and then the one after."""
    storage, ours = dataset.storage, {name.lower() for name in (*annotation.columns, *annotation.token_columns)}
    now = Dataset.load(storage, dataset.model, dataset.name)
    if now is None or now.record != dataset.record or now.annotations[: annotation.number - 1] != dataset.annotations:
        storage.delete(annotation.tables_prefix)
        raise IncompleteError(f"{dataset.name!r} was removed while it was being annotated. Run the command again.")
    while (content := storage.create(annotation.key, annotation.encode())) != annotation.encode():
        other = AnnotationRecord.decode(storage.url(annotation.key), content)
        if both := [name for name in (*other.columns, *other.token_columns) if name.lower() in ours]:
            storage.delete(annotation.tables_prefix)
            raise UsageError(
                f"Another annotate wrote {listing(both)} while this one ran, so nothing was changed. To replace "
                f"its values, run this again with {flag('overwrite', True)}."
            )
        annotation = annotation.model_copy(update={"number": annotation.number + 1})
