"""The files of a `--keep stats` dataset: for each hook, a summary of position 0, of massive rows, and of the others."""

import functools
from collections.abc import Mapping
from typing import Literal

import numpy as np
import pyarrow as pa

from actstore.stats import Floats, Moments, Summary, UnitSum
from actstore.storage import Storage
from actstore.store.format.dataset import Dataset
from actstore.store.format.layout import REPAIR
from actstore.store.format.tables import read_table, write_table

RowKind = Literal["first", "ordinary", "massive"]
Summaries = Mapping[RowKind, Summary]  # with massive rows apart only if the hook has a cutoff


def write_summaries(storage: Storage, key: str, summaries: Summaries) -> None:
    each = list(summaries.values())
    columns = {
        "first": [kind == "first" for kind in summaries],
        "massive": [kind == "massive" for kind in summaries],
        "count": [summary.moments.count for summary in each],
        "mean": [summary.moments.mean for summary in each],
        "scatter": [_upper_triangle(summary.moments.scatter) for summary in each],
        "unit_count": [summary.units.count for summary in each],
        "unit_sum": [summary.units.total for summary in each],
        "centred_unit_count": [summary.centred_units.count for summary in each],
        "centred_unit_sum": [summary.centred_units.total for summary in each],
        "unit_lengths": [summary.units.lengths for summary in each],
        "centred_unit_lengths": [summary.centred_units.lengths for summary in each],
    }
    write_table(storage, key, pa.table(columns))


def _upper_triangle(matrix: Floats) -> Floats:
    return np.concatenate([row[number:] for number, row in enumerate(matrix)])


def read_summaries(storage: Storage, key: str) -> Summaries:
    return _summaries(read_table(storage, key, advice=REPAIR, check=lambda table: len(_summaries(table)) >= 2))


def _summaries(table: pa.Table) -> Summaries:
    def summary(line: int) -> Summary:
        count, mean = table["count"][line].as_py(), np.array(table["mean"][line].values)
        scatter = np.zeros((len(mean), len(mean)))
        upper = np.triu(np.ones(scatter.shape, bool))
        scatter[upper] = scatter.T[upper] = np.asarray(table["scatter"][line].values)

        def units(name: str) -> UnitSum:
            nonzero = table[f"{name}_count"][line].as_py()
            lengths = table[f"{name}_lengths"][line].as_py() if f"{name}_lengths" in table.column_names else np.nan
            return UnitSum(nonzero, count - nonzero, np.array(table[f"{name}_sum"][line].values), lengths)

        return Summary(Moments(count, mean, scatter), units("unit"), units("centred_unit"))

    def kind(line: int) -> RowKind:
        if "massive" in table.column_names and table["massive"][line].as_py():
            return "massive"
        return "first" if table["first"][line].as_py() else "ordinary"

    return {kind(line): summary(line) for line in range(len(table))}


def merge_summaries(one: Summaries, other: Summaries) -> Summaries:
    return {kind: one[kind].merge(other[kind]) for kind in one}


def stored_summary(dataset: Dataset, hook: str, keep_first: bool, keep_massive: bool = False) -> Summary:
    dataset.require([hook])
    extraction, name = dataset.source(hook)
    summaries = read_summaries(dataset.storage, extraction.summary_key(name))
    is_kept = {"first": keep_first, "massive": keep_first or keep_massive, "ordinary": True}
    return functools.reduce(Summary.merge, [summary for kind, summary in summaries.items() if is_kept[kind]])


def massive_count(dataset: Dataset, hook: str) -> int:
    """How many massive rows a hook's statistics hold apart."""
    extraction, name = dataset.source(hook)
    if name not in extraction.cutoffs:
        return 0
    table = read_table(dataset.storage, extraction.summary_key(name), ["massive", "count"], advice=REPAIR)
    return int(table["count"].filter(table["massive"])[0].as_py())
