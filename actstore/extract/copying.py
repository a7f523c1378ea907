"""`copy`: whole sequences, with their tokens, columns and activations, into another store."""

import functools
from collections.abc import Sequence

import numpy as np

from actstore.background import map_ahead
from actstore.errors import UsageError
from actstore.extract.plan.plans import make_plan
from actstore.extract.register import Work, describe
from actstore.options import Layers, Location, Names, checked
from actstore.results import Result, free_name
from actstore.runtime import progress
from actstore.storage import open_storage
from actstore.store import (
    Dataset,
    ExtractionRecord,
    Means,
    Original,
    Problem,
    Selection,
    Stored,
    StoredRows,
    as_list,
    check_model,
    check_name,
    check_parts,
    massive_tallies,
    read_rows,
    stored_model,
    write_extraction,
    write_mark,
    write_part,
    write_store,
    zarr_documents,
)

_PARTS_AT_ONCE = 2
# The other fields of its record say how the rows were made, and are the original's.
_OF_THE_COPY = {"name", "fingerprint", "dtype", "documents", "sequences", "tokens", "rows", "input_rows"}
_OF_THE_COPY |= {"columns", "token_columns", "digests"}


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
    says where each sequence came from. The same command resumes a copy that was stopped, and mends a damaged one.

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
    selection, *others = as_list(dataset)
    if others:
        raise UsageError(
            f"copy takes one selection, and got {1 + len(others)}. Copy each in turn or, to make one dataset of them, "
            "copy their union, as in store['a+b']."
        )
    selection = selection.select(hooks=hooks, layers=layers)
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
            **original.model_dump(exclude=_OF_THE_COPY),
            input_rows=source.input_rows,
            name=name,
            dtype=source.dtype,
            documents=original.documents if source.is_whole else last_document + 1,
        )
        stored = Dataset.load(storage, model, name) if model else None
        each = (
            Work.find(storage, selection.model, plan, record, stored, widths, source.digest(next(iter(widths))), dtype)
            for dtype, widths in source.groups()
        )
        work = functools.reduce(Work.together_with, each).with_standards(source.standards)
        work = work.with_cutoffs(source.cutoffs)
        if stored and not all(source.can_fill(stored, extraction) for extraction in work.extractions):
            raise UsageError(
                f"Another command has begun these hooks of {name!r} in {storage.location}. Finish that one first: "
                f"{stored.resume_advice}"
            )
        work.require_room()
        write_store(storage, selection.model, [])
        source.copy_vocabulary(storage)
        if stored and work.extractions:
            work.restore_tables()
        target = work.enter([])
    holders = {extraction.fingerprint: extraction for extraction, _ in map(target.source, source.widths)}
    problems = check_parts(target, range(record.parts)) if stored else []
    mended: set[int] = set()
    for extraction in holders.values():
        if source.can_fill(target, extraction):
            damaged = _damaged_parts(target, extraction, problems)
            _fill(source, target, extraction, damaged)
            mended |= damaged
    notes = [f"Damaged parts that were written again: {len(mended):,}."] if mended else []
    return Result([{"dataset": name, "sequences": record.sequences, "rows": record.rows}], notes=notes)


def _damaged_parts(target: Dataset, extraction: ExtractionRecord, problems: Sequence[Problem]) -> set[int]:
    keys = {problem.key for problem in problems}
    parts = {problem.part for problem in problems if problem.part is not None}
    return {part for part in parts if keys & {extraction.receipt_key(part), target.record.table_key("rows", part)}}


def _fill(source: Original, target: Dataset, extraction: ExtractionRecord, damaged: set[int]) -> None:
    record, done = target.record, target.finished_parts(extraction) - damaged
    if any(target.storage.read(key) != document for key, document in zarr_documents(record, extraction).items()):
        write_extraction(target.storage, record, extraction)
    if len(done) < record.parts:
        todo = ((part, rows) for part, rows in enumerate(source.parts(record.shard_rows)) if part not in done)
        with progress(f"Copying {target.name}", record.parts, "parts", len(done)) as advance:
            for _ in map_ahead(functools.partial(_copy_part, target, extraction), todo, _PARTS_AT_ONCE):
                advance(1)
    if not target.is_complete(extraction):
        write_mark(target, extraction)


def _copy_part(target: Dataset, extraction: ExtractionRecord, numbered: tuple[int, StoredRows]) -> None:
    part, rows = numbered

    def values(array: str) -> Stored | Means:
        stored = read_rows(rows, array, target.record.dtype_of(extraction, array))
        if array not in extraction.cutoffs:
            return stored
        return Means(stored, np.concatenate([massive_tallies(dataset, array, some) for dataset, some in rows]))

    write_part(target, extraction, part, {array: values(array) for array in extraction.hooks})
