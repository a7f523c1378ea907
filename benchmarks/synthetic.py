"""Stores of made-up activations in the real format, written at the speed of the disk."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from actstore.extract.plan.plans import make_plan
from actstore.extract.register import Work, describe
from actstore.hooks import hook_name
from actstore.records import ModelRecord
from actstore.storage.opening import open_storage
from actstore.store import writing
from actstore.store.format.dataset import Dataset
from actstore.store.store import Store, open_store

NAME = "synthetic"

_DISTINCT_ROWS = 1 << 15
_WRITERS = 8
_VOCABULARY = [f" t{number}" for number in range(1000)]


def make_store(
    folder: str | Path, rows: int, width: int = 768, hooks: int | Sequence[str] = 1, sequence_length: int = 128
) -> Store:
    """A new store with the float16 dataset `synthetic`. Its `label` is 0 and 1 in turn, and its `day` rises slowly.

    `hooks` are full names, or the number of layers to give a `resid_post`. The last sequence may be shorter. Rows are
    drawn from 32,768 Gaussian ones with a common mean, since making every value anew would take longer than writing it.
    """
    dataset, random = plan_dataset(folder, rows, width, hooks, sequence_length), np.random.default_rng(0)
    distinct = random.standard_normal((min(rows, _DISTINCT_ROWS), width), np.float32)
    distinct = (distinct + random.standard_normal(width, np.float32)).astype(np.float16)
    (extraction,) = dataset.extractions

    def write(part: int) -> None:
        draw, count = np.random.default_rng(part).choice, len(dataset.record.rows_of(part))
        writing.write_part(dataset, extraction, part, {hook: draw(distinct, count) for hook in extraction.hooks})

    with ThreadPoolExecutor(_WRITERS if len(extraction.hooks) == 1 else 1) as pool:
        list(pool.map(write, range(dataset.record.parts)))
    writing.write_mark(dataset, extraction)
    return open_store(folder)


def plan_dataset(
    folder: str | Path, rows: int, width: int, hooks: int | Sequence[str], sequence_length: int
) -> Dataset:
    """The same dataset with its tokens, before any values are written."""
    names = [hook_name(layer, "resid_post") for layer in range(hooks)] if isinstance(hooks, int) else hooks
    model = ModelRecord(name="synthetic", width=width)
    with make_plan(_sequences(rows, sequence_length, np.random.default_rng(0)), per_token=True) as plan:
        how = {"keep": "all", "mean_has_first": False, "dtype": "float16", "precision": "exact", "settings": {}}
        shard_rows = plan.shard_rows(width, "all")
        record = describe(plan, model, name=NAME, documents=plan.sequences, shard_rows=shard_rows, **how)
        work = Work.find(open_storage(folder), model, plan, record, None, dict.fromkeys(names, width))
        work.require_room()
        return work.enter(_VOCABULARY)


def _sequences(rows: int, length: int, random: np.random.Generator) -> Iterator[tuple[pa.Table, dict[str, Any]]]:
    for first in range(0, rows, 1000 * length):
        count = min(1000 * length, rows - first)
        bounds = np.append(np.arange(0, count, length), count)
        numbers = first // length + np.arange(len(bounds) - 1)
        ours = {
            "document": numbers,
            "token_offset": np.zeros_like(numbers),
            "token_count": np.diff(bounds),
            "text": [f"Text {number}" for number in numbers],
            "token_ids": pa.LargeListArray.from_arrays(bounds, random.integers(len(_VOCABULARY), size=count)),
        }
        yield pa.table(ours), {"label": pa.array(numbers % 2), "day": pa.array(numbers // 1000)}
