"""Model work on Ray: actors on GPUs, and on CPUs plain tasks, whose processes outlast a step of a job."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import Any, TypeVar

import ray

from actstore.notes import note
from actstore.runtime.actors import ActorPool
from actstore.runtime.calls import RETRIED, Answer, Call, plain_errors
from actstore.runtime.placement import Room, check_nodes, place, source_digest

T = TypeVar("T")
U = TypeVar("U")


def map_on_workers(
    function: Callable[[T], U],
    items: Iterable[T],
    *,
    check: Callable[[], object],
    device: str,
    most: int | None,
    overlap: int = 1,
) -> Iterator[U]:
    """`function` of each item, in the order in which they finish. Call it inside a `ray_session`.

    A worker's process lives on between calls, so what it caches, such as a model, is loaded once. A call is made
    again if storage fails, or if its worker or node dies.

    Args:
        check: Runs on each node first, and raises if the node cannot do the work.
        most: The largest number of workers.
        overlap: How many calls a GPU's worker runs at once, each in a thread.
    """
    placement = place(device)
    check_nodes(placement, check)
    call = Call(function, placement, source_digest())
    answers = ActorPool(call, most, overlap).map(items) if placement.gpus else _as_tasks(call, items, most)
    said: set[str] = set()
    with closing(answers):
        for result, notes in answers:
            for message in (message for message in notes if message not in said):
                said.add(message)
                note(f"On a worker: {message}", at_once=True)
            yield result


def _as_tasks(call: Call[T, U], items: Iterable[T], most: int | None) -> Generator[Answer[U]]:
    """Only a few tasks more than the cluster can run are submitted: enough to make an autoscaler grow it."""
    placement = call.placement
    task: Any = ray.remote(num_cpus=placement.cpus, **RETRIED)(_run)
    shared, waiting, room = ray.put(call), iter(items), Room(placement)
    running: list[ray.ObjectRef[Answer[U]]] = []
    try:
        while True:
            slots = room.slots()
            wanted = 2 * slots + 8
            if most is not None and (most < slots or not placement.private):  # else Ray's own count is the cap
                wanted = min(most, wanted)
            for item in itertools.islice(waiting, max(wanted - len(running), 0)):
                running.append(task.remote(shared, item))
            if not running:
                return
            done, running = ray.wait(running, timeout=1)
            with plain_errors():
                answers = ray.get(done)
            yield from answers
    finally:
        for unfinished in running:
            ray.cancel(unfinished, force=True)


def _run(call: Call[T, U], item: T) -> Answer[U]:
    return call(item)
