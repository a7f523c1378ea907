"""A selection as a Dask array."""

import uuid
from typing import Any

import dask.array
import numpy as np
from dask.task_spec import DataNode, Task, TaskRef

from actstore.store.format.arrays import Values
from actstore.store.read.stream import Reader


def dask_array(reader: Reader, dtype: np.dtype[Any]) -> dask.array.Array:
    """With a chunk for each piece that has rows."""
    (_, width), counts, name = reader.shape(), reader.counts(), f"actstore-{uuid.uuid4().hex}"
    parts = np.flatnonzero(counts)
    graph: dict[Any, Any] = {f"{name}-reader": DataNode(f"{name}-reader", reader)}
    for number, part in enumerate(parts.tolist()):
        graph[name, number, 0] = Task((name, number, 0), _read_part, TaskRef(f"{name}-reader"), part, dtype)
    return dask.array.Array(graph, name, (tuple(counts[parts].tolist()), (width,)), dtype)


def _read_part(reader: Reader, part: int, dtype: np.dtype[Any]) -> Values:
    return reader.values([reader.piece(part)], dtype)
