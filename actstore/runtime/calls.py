"""One call on a Ray worker: what runs around the function there, and how its failure reaches the user."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import ray

from actstore.errors import ActstoreError, ClusterError, StorageError, first_line
from actstore.notes import collected_notes
from actstore.runtime.placement import Placement, require_same_actstore
from actstore.runtime.ray_internals import thread_limit_of_node

RETRIED: dict[str, Any] = {"max_retries": 5, "retry_exceptions": [StorageError]}
_PAUSE_SECONDS = 1  # Ray retries at once, and would use up its tries before a storage error has passed

T = TypeVar("T")
U = TypeVar("U")

Answer = tuple[U, list[str]]  # a result, and the notes for the user that came with it


@dataclass(frozen=True)
class Call(Generic[T, U]):
    function: Callable[[T], U]
    placement: Placement
    digest: str  # of the driver's actstore

    def __call__(self, item: T) -> Answer[U]:
        require_same_actstore(self.digest)  # a node may have joined since the others were checked
        if self.placement.threads is not None:
            import torch

            # Ray gives a worker one thread unless told otherwise.
            torch.set_num_threads(min(self.placement.threads, thread_limit_of_node() or self.placement.threads))
        try:
            with collected_notes(also_urgent=True) as notes:
                return self.function(item), notes
        except StorageError:
            time.sleep(_PAUSE_SECONDS)
            raise


@contextmanager
def plain_errors() -> Iterator[None]:
    """Raise what a worker raised for the user, without Ray's traceback around it."""
    try:
        yield
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, ActstoreError | MemoryError):
            raise error.cause from None
        if not isinstance(error.cause, ray.exceptions.RayError):
            raise
        raise _given_up(error.cause) from None  # on a task that this one needed
    except ray.exceptions.RayError as error:
        raise _given_up(error) from None


def _given_up(error: Exception) -> ClusterError:
    reason = first_line(error)
    return ClusterError(
        f"Ray gave up on a task: {reason:.300}. If memory ran out, use fewer workers or hooks. "
        "Run the command again to resume."
    )
