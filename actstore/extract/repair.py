"""Mending what `verify` found, from the tokens in the store."""

from collections.abc import Callable, Sequence

from actstore.extract.run import Runner
from actstore.store import writing
from actstore.store.dataset import Dataset
from actstore.store.layout import ExtractionRecord
from actstore.store.verify import Problem


def repair(dataset: Dataset, problems: Sequence[Problem], runner: Callable[[], Runner]) -> None:
    """Write again what is at fault, and no more. The parts of an imported array stay undone, for `import` to resume.

    A damaged table of sequences held the tokens, so nothing can be mended until the inputs restore it.
    """
    storage, record, keys = dataset.storage, dataset.record, {problem.key for problem in problems}
    parts = sorted({problem.part for problem in problems if problem.part is not None})
    if any(record.table_key("sequences", part) in keys for part in parts):
        return
    for part in parts:
        if record.table_key("rows", part) in keys:
            writing.write_rows(dataset, part)
    for extraction in dataset.extractions:
        if keys & writing.zarr_documents(record, extraction).keys():
            writing.write_extraction(storage, record, extraction)
        stale = _stale_receipts(extraction, keys)
        if not stale and dataset.is_complete(extraction):
            continue
        found = None if record.is_imported else runner()  # without the model, delete nothing
        for key in [extraction.mark_key, *stale]:  # the mark first: from here on it is an unfinished run
            storage.delete(key)
        if found:
            found.finish(dataset, extraction)


def _stale_receipts(extraction: ExtractionRecord, keys: set[str]) -> list[str]:
    if any(extraction.summary_key(hook) in keys for hook in extraction.hooks):
        return [extraction.receipts_prefix]  # the merged summaries are all that is left of the parts
    return sorted(key for key in keys if key.startswith(extraction.receipts_prefix))
