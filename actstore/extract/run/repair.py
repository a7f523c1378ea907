"""Mending what `verify` found, from the tokens in the store."""

from collections.abc import Callable, Sequence

from actstore.extract.run.runner import Runner
from actstore.store import Dataset, Problem, write_extraction, write_rows, zarr_documents


def repair(dataset: Dataset, problems: Sequence[Problem], runner: Callable[[], Runner]) -> None:
    """Write again what is at fault, and no more. Nothing is deleted, so what could be read before still can be.

    A damaged table of sequences held the tokens, so nothing can be mended until the inputs restore it. The values of
    an imported dataset can be mended only by its import.
    """
    storage, record, keys = dataset.storage, dataset.record, {problem.key for problem in problems}
    parts = sorted({problem.part for problem in problems if problem.part is not None})
    if any(record.table_key("sequences", part) in keys for part in parts):
        return
    for part in parts:
        if record.table_key("rows", part) in keys:
            write_rows(dataset, part)
    for extraction in dataset.extractions:
        if keys & zarr_documents(record, extraction).keys():
            write_extraction(storage, record, extraction)
        damaged = [part for part in parts if extraction.receipt_key(part) in keys]
        if any(extraction.summary_key(hook) in keys for hook in extraction.hooks):
            damaged = list(range(record.parts))  # the merged statistics were all that was left of the parts
        if not record.is_imported and (damaged or not dataset.is_complete(extraction)):
            runner().finish(dataset, extraction, redo=damaged)
