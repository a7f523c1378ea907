"""One Dask graph on threads, on Ray, or on the user's own `dask.distributed` client."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any

import dask.base
import dask.config
import dask.threaded
from dask.callbacks import Callback
from dask.delayed import Delayed, delayed
from dask.system import CPU_COUNT
from threadpoolctl import ThreadpoolController

from actstore.background import usable_cores
from actstore.runtime.bars import Advance


def without_ray(
    results: Sequence[Delayed], leaves: Sequence[Delayed], advance: Advance, check: Callable[[], object]
) -> list[Any]:
    """On the user's own client if one is open, and else on threads."""
    if (client := _users_client()) is not None:
        return _on_client(client, results, leaves, advance, check)
    return _on_threads(results, leaves, advance)


def stretches(parts: Sequence[int], most: int) -> list[list[int]]:
    """The parts in at most `most` runs of like length: a task each."""
    count = min(len(parts), most)
    return [list(parts[len(parts) * i // count : len(parts) * (i + 1) // count]) for i in range(count)]


def _on_threads(results: Sequence[Delayed], leaves: Sequence[Delayed], advance: Advance) -> list[Any]:
    keys = {leaf.key for leaf in leaves}
    counter = Callback(posttask=lambda key, *_: advance(int(key in keys)))
    blas = ThreadpoolController().select(user_api="blas")
    cores = min(CPU_COUNT, usable_cores(), *(library["num_threads"] for library in blas.info()))
    threads = min(cores, dask.config.get("num_workers", None) or cores)
    with blas.limit(limits=cores // min(max(len(leaves), 1), threads)):
        # Given the scheduler's name instead, Dask would import `distributed`, which takes a fifth of a short command.
        how = {"scheduler": dask.threaded.get, "num_workers": threads, "callbacks": [counter._callback]}
        return list(dask.base.compute(*results, **how))


def on_ray(
    results: Sequence[Delayed], leaves: Sequence[Delayed], advance: Advance, check: Callable[[], object]
) -> list[Any]:
    import ray
    from ray.util.dask import ray_dask_get

    from actstore.runtime.calls import RETRIED, plain_errors
    from actstore.runtime.placement import Room, check_nodes, place

    placement = dataclasses.replace(place("cpu"), cpus=1)
    check_nodes(placement, check)
    futures = dask.base.compute(
        *results, *_marks(leaves), scheduler=ray_dask_get, ray_persist=True, ray_remote_args=RETRIED
    )
    room, answers, marks = Room(placement), list(futures[: len(results)]), set(futures[len(results) :])
    waiting = list({*answers, *marks})
    with plain_errors():
        while waiting:
            room.slots()
            done, waiting = ray.wait(waiting, timeout=1)
            advance(sum(ray.get([future for future in done if future in marks])))
        return list(ray.get(answers))


def _users_client() -> Any:
    try:
        return sys.modules["distributed"].default_client()
    except (KeyError, ValueError):
        return None


def _on_client(
    client: Any, results: Sequence[Delayed], leaves: Sequence[Delayed], advance: Advance, check: Callable[[], object]
) -> list[Any]:
    client.run(check)
    futures = client.compute([*results, *_marks(leaves)])
    for mark in sys.modules["distributed"].as_completed(futures[len(results) :]):
        advance(mark.result())
    return list(client.gather(futures[: len(results)]))


def _marks(leaves: Sequence[Delayed]) -> list[Delayed]:
    """Something to wait on for each leaf. To wait on the leaf itself would keep its value in memory."""
    return [delayed(_one)(leaf) for leaf in leaves]


def _one(value: object) -> int:
    return 1
