"""`copy`: whole sequences, with their tokens, columns and activations, into another store."""

import functools

from actstore.background import map_ahead
from actstore.extract.plan.plans import make_plan
from actstore.extract.register import Work, describe
from actstore.options import Layers, Location, Names, checked
from actstore.results import Result, free_name
from actstore.runtime import progress
from actstore.storage import open_storage
from actstore.store import (
    Dataset,
    ExtractionRecord,
    Original,
    Selection,
    StoredRows,
    as_list,
    check_model,
    check_name,
    read_rows,
    stored_model,
    write_mark,
    write_part,
    write_store,
)

_PARTS_AT_ONCE = 2


@checked
def copy(
    dataset: Selection,
    destination: Location,
    *,
    name: str | None = None,
    hooks: Names | None = None,
    layers: Layers | None = None,
) -> Result:
    """Copy a dataset, or the sequences that pass a filter, into another store. It needs no model.

    The copy has the same tokens, columns and values, and it can be verified, repaired and given more hooks like any
    other dataset. Its sequences and documents are numbered from 0. A union becomes one dataset, whose column `source`
    says where each sequence came from. To resume a copy that was stopped, run the same command again.

    Args:
        dataset: What to copy. A filter can name sequence, document, text and your own columns.
        destination: The other store: a folder, s3://BUCKET/PREFIX or gs://BUCKET/PREFIX. It is made if need be.
        name: The name of the copy. Default: the dataset's name.
        hooks: Copy only these hooks: full names, globs, sites such as resid_post, or resid. Default: all.
        layers: Copy only these layers, as in 0-3,7.

    Examples:
        actstore copy acts stories backup
        actstore copy acts "stories[genre = 'fantasy']" shared --name fantasy --layers 6
    """
    selection = as_list(dataset)[0].select(hooks=hooks, layers=layers)
    source = Original.of(selection)
    storage = open_storage(destination)
    original = source.record
    model = stored_model(storage)
    name = check_name(name or original.name.replace("+", "-"), "dataset")
    if model:
        check_model(storage, model, selection.model)
    column = free_name("source", selection.columns) if selection.union.has_several else None
    with make_plan(source.sequences(column), original.per_token) as plan:
        if not plan.sequences:
            raise selection.empty_error()
        last_document = max(batch["document"][-1].as_py() for batch in plan.batches())
        record = describe(
            plan,
            selection.model,
            **original.model_dump(
                include={"keep", "mean_has_first", "precision", "products", "shard_rows", "settings"}
            ),
            name=name,
            dtype=source.dtype,
            documents=original.documents if source.is_whole else last_document + 1,
        )
        for dtype, widths in source.groups():
            stored = Dataset.load(storage, model, name) if model else None
            digest = source.digest(next(iter(widths)))
            work = Work.find(storage, selection.model, plan, record, stored, widths, digest, dtype)
            work = work.with_standards(source.standards)
            work.require_room()
            model = write_store(storage, selection.model, [])
            source.copy_vocabulary(storage)
            target = work.enter([])
            for extraction in work.extractions:
                _fill(source, target, extraction)
    return Result([{"dataset": name, "sequences": record.sequences, "rows": record.rows}])


def _fill(source: Original, target: Dataset, extraction: ExtractionRecord) -> None:
    record, done = target.record, target.finished_parts(extraction)
    todo = ((part, rows) for part, rows in enumerate(source.parts(record.shard_rows)) if part not in done)
    with progress(f"Copying {target.name}", record.parts, "parts", len(done)) as advance:
        for _ in map_ahead(functools.partial(_copy_part, target, extraction), todo, _PARTS_AT_ONCE):
            advance(1)
    write_mark(target, extraction)


def _copy_part(target: Dataset, extraction: ExtractionRecord, numbered: tuple[int, StoredRows]) -> None:
    part, rows = numbered
    values = {array: read_rows(rows, array, target.record.dtype_of(extraction, array)) for array in extraction.hooks}
    write_part(target, extraction, part, values)
