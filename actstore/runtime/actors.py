"""Model work on GPUs: one Ray actor for each.

A plain task would not do. Its process stays on the first GPU that it used, while Ray hands the next task another
GPU's number, so two processes can end up on one GPU and leave another idle.
"""

import socket
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Generic, TypeVar

import ray

from actstore.errors import ClusterError, StorageError
from actstore.notes import note
from actstore.runtime.calls import RETRIED, Answer, Call, plain_errors
from actstore.runtime.placement import Room
from actstore.runtime.session import require_local_ray_alive

_SPARE = 8  # actors beyond those that fit now. They wait, which makes an autoscaler grow the cluster
_LOST = (ray.exceptions.ActorDiedError, ray.exceptions.ActorUnavailableError, ray.exceptions.OutOfMemoryError)

T = TypeVar("T")
U = TypeVar("U")


class _Actor:
    def ready(self) -> tuple[str, str] | None:
        """Returns once Ray has found a GPU for this actor: with its node and the cause, if the GPU does not work."""
        from actstore.models import gpu_fault

        fault = gpu_fault()
        return (
            None if fault is None else (ray.get_runtime_context().get_node_id(), f"On {socket.gethostname()}: {fault}")
        )

    def run(self, call: Callable[[Any], Any], item: object) -> object:
        return call(item)


@dataclass
class _Attempt(Generic[T]):
    item: T
    failures: int = 0


@dataclass(eq=False)
class _Worker(Generic[T]):
    actor: Any
    starting: Any  # the future of its `ready`, until that has returned
    running: dict[Any, _Attempt[T]] = field(default_factory=dict)  # by future


class ActorPool(Generic[T, U]):
    """Hands out items to actors. It replaces an actor that is lost, and hands out that actor's items again."""

    def __init__(self, call: Call[T, U], most: int | None, overlap: int) -> None:
        placement = call.placement
        options: dict[str, Any] = {"num_cpus": placement.cpus, "num_gpus": placement.gpus, "max_concurrency": overlap}
        self._actor_class: Any = ray.remote(**options)(_Actor)
        self._call, self._room, self._most, self._overlap = ray.put(call), Room(placement), most, overlap
        self._workers: list[_Worker[T]] = []
        self._unusable: dict[_Worker[T], str] = {}  # with its fault. It stays, or Ray would hand its GPU out again
        self._waiting: deque[_Attempt[T]] = deque()
        self._failed_starts = 0

    def map(self, items: Iterable[T]) -> Generator[Answer[U]]:
        """The answers, in the order in which they finish. When it ends, the GPUs are free."""
        new = map(_Attempt, items)
        try:
            while True:
                wanted = self._room.slots() + _SPARE
                wanted = min(wanted, self._most or wanted)
                self._waiting.extend(islice(new, max(wanted * self._overlap - len(self._waiting), 0)))
                unfinished = len(self._waiting) + sum(len(worker.running) for worker in self._workers)
                if not unfinished:
                    return
                while len(self._workers) < min(wanted, unfinished):
                    actor = self._actor_class.remote()
                    self._workers.append(_Worker(actor, actor.ready.remote()))
                self._hand_out()
                yield from self._collect()
        finally:
            with suppress(ClusterError):
                require_local_ray_alive()  # or Ray would wait for its head
                for worker in (*self._workers, *self._unusable):
                    ray.kill(worker.actor)

    def _hand_out(self) -> None:
        ready = [worker for worker in self._workers if worker.starting is None]
        # The last items go to the actors that are about to start, or the first to start would take them all.
        coming = max(min(self._room.slots(), len(self._workers)) - len(ready), 0)
        for load in range(self._overlap):
            for worker in ready:
                if len(worker.running) == load and len(self._waiting) > (coming if load else 0):
                    attempt = self._waiting.popleft()
                    worker.running[worker.actor.run.remote(self._call, attempt.item)] = attempt

    def _collect(self) -> Iterator[Answer[U]]:
        """Wait up to a second for an actor to start, to answer or to fail."""
        owners = {future: w for w in self._workers for future in (w.running if w.starting is None else [w.starting])}
        for future in ray.wait(list(owners), timeout=1)[0]:
            worker = owners[future]
            with plain_errors():
                try:
                    answer = ray.get(future)
                except StorageError as error:
                    self._try_again(worker.running.pop(future), error)
                    continue
                except _LOST as error:
                    self._drop(worker, error)
                    continue
            if worker.starting is None:
                del worker.running[future]
                yield answer
            elif answer is None:
                worker.starting, self._failed_starts = None, 0
            else:
                self._set_aside(worker, *answer)

    def _set_aside(self, worker: _Worker[T], node: str, fault: str) -> None:
        self._room.give_up_place(node, fault)
        self._room.slots()  # raises if it was the last
        if fault not in self._unusable.values():
            note(f"A GPU takes no work. {fault}", at_once=True)
        self._workers.remove(worker)
        self._unusable[worker] = fault

    def _drop(self, worker: _Worker[T], error: Exception) -> None:
        self._workers.remove(worker)
        ray.kill(worker.actor)
        if worker.starting is not None:
            self._failed_starts += 1
            if self._failed_starts > RETRIED["max_retries"] * (len(self._workers) + 1):
                raise error
        for attempt in worker.running.values():
            self._try_again(attempt, error)

    def _try_again(self, attempt: _Attempt[T], error: Exception) -> None:
        if attempt.failures == RETRIED["max_retries"]:
            raise error
        self._waiting.appendleft(_Attempt(attempt.item, attempt.failures + 1))
