"""The files of a `--keep stats` dataset: for each hook, a summary of position 0 and one of all other rows."""

import functools
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from actstore.stats import Floats, Moments, Summary, UnitSum
from actstore.storage import Storage
from actstore.store.format.dataset import Dataset
from actstore.store.format.layout import REPAIR
from actstore.store.format.tables import read_table, write_table

Summaries = Mapping[bool, Summary]  # by whether the rows are at position 0


def write_summaries(storage: Storage, key: str, summaries: Summaries) -> None:
    both = [summaries[True], summaries[False]]
    columns = {
        "first": [True, False],
        "count": [summary.moments.count for summary in both],
        "mean": [summary.moments.mean for summary in both],
        "scatter": [_upper_triangle(summary.moments.scatter) for summary in both],
        "unit_count": [summary.units.count for summary in both],
        "unit_sum": [summary.units.total for summary in both],
        "centred_unit_count": [summary.centred_units.count for summary in both],
        "centred_unit_sum": [summary.centred_units.total for summary in both],
        "unit_lengths": [summary.units.lengths for summary in both],
        "centred_unit_lengths": [summary.centred_units.lengths for summary in both],
    }
    write_table(storage, key, pa.table(columns))


def _upper_triangle(matrix: Floats) -> Floats:
    return np.concatenate([row[number:] for number, row in enumerate(matrix)])


def read_summaries(storage: Storage, key: str) -> Summaries:
    return _summaries(read_table(storage, key, advice=REPAIR, check=lambda table: len(_summaries(table)) == 2))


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

    return {first: summary(line) for line, first in enumerate(table["first"].to_pylist())}


def merge_summaries(one: Summaries, other: Summaries) -> Summaries:
    return {first: one[first].merge(other[first]) for first in one}


def stored_summary(dataset: Dataset, hook: str, keep_first: bool) -> Summary:
    dataset.require([hook])
    extraction, name = dataset.source(hook)
    summaries = read_summaries(dataset.storage, extraction.summary_key(name))
    return functools.reduce(Summary.merge, summaries.values()) if keep_first else summaries[False]
