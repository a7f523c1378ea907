"""Writing annotations: a table for each part, and then what commits them all, in one dataset or in several."""

import contextlib
import itertools
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import pyarrow as pa

from actstore.errors import ActstoreError, IncompleteError, StorageError, UsageError, flag, listing
from actstore.records import fingerprint
from actstore.storage import Storage
from actstore.store.edit.labelling import Labelling
from actstore.store.format.dataset import Dataset
from actstore.store.format.index import AnnotationIndexBuilder
from actstore.store.format.layout import ABANDONED, COMMITTED, AnnotationRecord, outcome_key, pending_key, token_column
from actstore.store.format.tables import encode_table

_WRITERS = 16
_PENDING = b"pending\n"  # by it, `verify` tells a stopped annotate from one whose record is lost

Change = tuple[Dataset, AnnotationRecord]


def write_annotations(labellings: Sequence[Labelling], advance: Callable[[int], object]) -> None:
    """Tables are named by their values, so the same command finishes one that was killed, and mends a damaged one."""
    changes = [(labelling.dataset, _record_of(labelling)) for labelling in labellings]
    begun = [(dataset, new) for dataset, new in changes if not dataset.storage.keys(new.tables_prefix)]
    try:
        for dataset, annotation in begun:
            dataset.storage.write(pending_key(annotation.tables_prefix), _PENDING)
        for labelling, (_, annotation) in zip(labellings, changes, strict=True):
            _write_tables(labelling, annotation, advance)
        _commit(changes)
    except BaseException:
        with contextlib.suppress(ActstoreError):  # then the markers say what is left
            for dataset, annotation in begun:
                _discard(dataset, annotation)
        raise
    for dataset, annotation in changes:
        _unmark(dataset.storage, annotation.tables_prefix)


def drop_annotations(datasets: Sequence[Dataset], names: Sequence[str]) -> None:
    """The tables stay, since a vector may have been made from their labels."""
    dropped = [
        (dataset, [field for field in dataset.annotated if token_column(field) in names]) for dataset in datasets
    ]
    _commit([(dataset, _next_record(dataset, dropped=fields)) for dataset, fields in dropped if fields])


def restore_annotations(dataset: Dataset, labels: Mapping[str, str | None]) -> None:
    """Give fields the values that have these digests, by records that name the old tables. None drops a field."""
    for field, digest in labels.items():
        now = dataset.reloaded()
        if now.labels.get(field) == digest:
            continue
        if digest is None:
            record = _next_record(now, dropped=[field])
        else:
            (earlier,) = now.with_labels({field: digest}).annotations
            record = _next_record(now, **earlier.model_dump(exclude={"number", "joint", "dropped"}))
        _commit([(now, record)])


def _next_record(dataset: Dataset, /, **fields: object) -> AnnotationRecord:
    number = len(dataset.annotations) + len(dataset.uncommitted) + 1
    blank = {"dataset": dataset.record.folder, "number": number, "fingerprint": "", "columns": [], "token_columns": []}
    return AnnotationRecord.model_validate(blank | fields)


def _record_of(labelling: Labelling) -> AnnotationRecord:
    level = "token_columns" if labelling.matcher.of_tokens else "columns"
    names, digests = list(labelling.names), labelling.digests
    return _next_record(labelling.dataset, fingerprint=fingerprint(names, digests), digests=digests, **{level: names})


def _write_tables(labelling: Labelling, annotation: AnnotationRecord, advance: Callable[[int], object]) -> None:
    storage = labelling.dataset.storage
    index = AnnotationIndexBuilder(labelling.dataset.record, annotation)

    def tables() -> Iterator[tuple[str, pa.Table]]:
        for part, table in enumerate(labelling.tables()):
            index.add(table)
            yield annotation.table_key(part), table

    def write(keyed: tuple[str, pa.Table]) -> None:
        storage.write(keyed[0], encode_table(*keyed, ["sequence"]))

    unwritten = tables()
    with ThreadPoolExecutor(_WRITERS) as pool:  # it waits for its writes, so that none comes after a `_discard`
        running: list[Future[None]] = []
        while (following := list(itertools.islice(unwritten, _WRITERS))) or running:
            advance(len([future.result() for future in running]))
            running = [pool.submit(write, keyed) for keyed in following]
    index.save(storage)


def _discard(dataset: Dataset, annotation: AnnotationRecord) -> None:
    """Delete the tables of an annotation that failed, unless a record names them."""
    now = Dataset.load(dataset.storage, dataset.model, dataset.name)
    records = (*now.annotations, *now.uncommitted) if now else ()
    if all(record.tables_prefix != annotation.tables_prefix for record in records):
        dataset.storage.delete(dataset.record.index_key(annotation.fingerprint))
        dataset.storage.delete(annotation.tables_prefix)
    _unmark(dataset.storage, annotation.tables_prefix)


def _unmark(storage: Storage, key: str) -> None:
    with contextlib.suppress(StorageError):  # the outcome stands, and a marker beside it does no harm
        storage.delete(pending_key(key))


def _commit(changes: Sequence[Change]) -> None:
    """One record commits itself. Those of several datasets count once their joint outcome says so."""
    for dataset, annotation in changes:
        _require_unchanged(dataset, annotation)
    if len(changes) == 1:
        _enter(*changes[0])
        return
    storage, joint = changes[0][0].storage, secrets.token_hex(8)
    storage.write(pending_key(outcome_key(joint)), _PENDING)
    try:
        for dataset, annotation in changes:
            _enter(dataset, annotation.model_copy(update={"joint": joint}))
    except UsageError:
        storage.create(outcome_key(joint), ABANDONED)
        _unmark(storage, outcome_key(joint))
        raise
    outcome = storage.create(outcome_key(joint), COMMITTED)
    _unmark(storage, outcome_key(joint))
    if outcome != COMMITTED:
        raise _overtaken(_columns(changes[0][1]))


def _require_unchanged(dataset: Dataset, annotation: AnnotationRecord) -> None:
    now = Dataset.load(dataset.storage, dataset.model, dataset.name)
    is_same = (
        now and now.record.folder == dataset.record.folder and all(a in now.annotations for a in dataset.annotations)
    )
    tables = len(dataset.storage.keys(annotation.tables_prefix)) if annotation.fields else dataset.record.parts
    if not is_same or tables < dataset.record.parts:
        raise IncompleteError(f"{dataset.name!r} was removed while it was being annotated. Run the command again.")


def _enter(dataset: Dataset, annotation: AnnotationRecord) -> None:
    """Take the next number. An annotation of other columns may have taken it meanwhile, and then the one after."""
    storage = dataset.storage
    for other in dataset.uncommitted:
        _require_no_conflict(storage, annotation, other)
    while (content := storage.create(annotation.key, annotation.encode())) != annotation.encode():
        _require_no_conflict(storage, annotation, AnnotationRecord.decode(storage.url(annotation.key), content))
        annotation = annotation.model_copy(update={"number": annotation.number + 1})


def _require_no_conflict(storage: Storage, ours: AnnotationRecord, other: AnnotationRecord) -> None:
    """`other` did not count when ours was worked out. If it has no outcome yet, it is abandoned."""
    taken = {name.lower() for name in _columns(ours)}
    both = [name for name in _columns(other) if name.lower() in taken]
    if both and (other.joint is None or _ended(storage, other.joint) == COMMITTED):
        raise _overtaken(both)


def _ended(storage: Storage, joint: str) -> bytes:
    return storage.read(outcome_key(joint)) or storage.create(outcome_key(joint), ABANDONED)


def _columns(annotation: AnnotationRecord) -> list[str]:
    return [token_column(field) for field in (*annotation.fields, *annotation.dropped)]


def _overtaken(columns: Sequence[str]) -> UsageError:
    return UsageError(
        f"Another annotate wrote {listing(columns)} while this one ran, so nothing was changed. To replace its "
        f"values, run this again with {flag('overwrite', True)}."
    )
