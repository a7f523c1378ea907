"""A selection as a Dask array."""

from __future__ import annotations

import uuid
from typing import TYPE_CHECKING, Any

import dask.array
import numpy as np
from dask.task_spec import DataNode, Task, TaskRef

from actstore.store.format.arrays import Values

if TYPE_CHECKING:
    from actstore.store.selection import Selection


def dask_array(selection: Selection, dtype: np.dtype[Any]) -> dask.array.Array:
    """With a chunk for each piece that has rows."""
    width = selection.width(selection.only_hook())
    selection.require_some()
    selection.prepare(selection.hooks)
    counts = selection.counts()
    parts = np.flatnonzero(counts)
    name = f"actstore-{uuid.uuid4().hex}"
    graph: dict[Any, Any] = {f"{name}-rows": DataNode(f"{name}-rows", selection)}
    for number, part in enumerate(parts.tolist()):
        graph[name, number, 0] = Task((name, number, 0), _read_part, TaskRef(f"{name}-rows"), part, dtype)
    return dask.array.Array(graph, name, (tuple(counts[parts].tolist()), (width,)), dtype)


def _read_part(selection: Selection, part: int, dtype: np.dtype[Any]) -> Values:
    """It names a column, so that a worker reads the part's small table, and not the whole index."""
    return selection.values(selection.hooks[0], selection.pieces(["sequence"], [part]), dtype)
