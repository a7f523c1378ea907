"""The rows that a record names, selected again by the labels that they had then."""

import collections
import itertools

from actstore.store.format.dataset import Dataset
from actstore.store.format.layout import token_column
from actstore.store.read.stream import RowStep
from actstore.store.read.unions import Union
from actstore.store.read.views import steps_of
from actstore.store.selection import Selection
from actstore.vectors import Origin


def selected_again(origin: Origin, whole: Selection) -> Selection | None:
    """`whole` has the origin's datasets. None if they have lost its imported values, or labels that its steps read."""
    datasets = whole.union.datasets
    labels = origin.labels or _labels_by_count(origin, datasets)
    sources = zip(datasets, origin.sources, strict=False)
    if labels is None or any(dataset.imported_values(list(its)) != its for dataset, its in sources):
        return None
    earlier = [dataset.with_labels(its) for dataset, its in zip(datasets, labels, strict=True)]
    selection = Selection(Union.of(earlier), (), origin.selection, whole.hooks).then(*steps_of(origin.view))
    read = {name for step in selection.steps if isinstance(step, RowStep) for name in step.columns()}
    for now, then, its in zip(datasets, earlier, labels, strict=True):
        needed = [field for field in its if token_column(field) in read]
        if not then.labels.keys() >= set(needed):
            return None
        if replaced := [field for field in needed if now.labels.get(field) != its[field]]:
            collections.deque(then.tables(range(then.record.parts), replaced), 0)  # `verify` no longer checks these
    return selection


def _labels_by_count(origin: Origin, datasets: list[Dataset]) -> list[dict[str, str]] | None:
    """Records of 1.x say only how many annotations each dataset had."""
    counted = list(zip(datasets, itertools.chain(origin.annotations, itertools.repeat(0)), strict=False))
    if origin.view.filters and any(count > len(dataset.annotations) for dataset, count in counted):
        return None
    return [dataset.as_of(count).labels for dataset, count in counted]
