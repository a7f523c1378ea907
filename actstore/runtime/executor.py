"""Where a command's work runs. It is the one place that tells this process from Ray."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from actstore.runtime.bars import progress
from actstore.runtime.session import ray_session

if TYPE_CHECKING:
    from dask.delayed import Delayed

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class Executor:
    """A public function's `workers` and `address`. With neither, work runs in this process."""

    workers: int | None = None
    address: str | None = None

    @property
    def on_ray(self) -> bool:
        return self.workers is not None or self.address is not None

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments that make another public function run in the same place."""
        return {"workers": self.workers, "address": self.address}

    def session(self) -> AbstractContextManager[None]:
        """Stay connected to Ray, if it is used, so that several steps share one start."""
        return ray_session(self.workers, self.address)

    def uses_gpus(self, device: str) -> bool:
        """Whether a model will run on GPUs. Call it inside a `session`."""
        if self.on_ray:
            from actstore.runtime.placement import place

            return bool(place(device).gpus)
        import torch

        return device != "cpu" and torch.cuda.is_available()

    def compute(
        self, results: Sequence[Delayed], leaves: Sequence[Delayed], *, label: str, check: Callable[[], object]
    ) -> list[Any]:
        """The values of a Dask graph's `results`, with a progress bar that counts its `leaves`.

        Args:
            check: Runs on each node of a cluster first, and raises if the node cannot do the work.
        """
        from actstore.runtime import schedulers

        if not results:
            return []
        scheduler = schedulers.on_ray if self.on_ray else schedulers.without_ray
        with self.session(), progress(label, len(leaves), "tasks") as advance:
            return scheduler(results, leaves, advance, check)

    def map(
        self,
        function: Callable[[T], U],
        items: Iterable[T],
        *,
        check: Callable[[], object],
        device: str,
        overlap: int = 1,
    ) -> Iterator[U]:
        """A function that runs a model, applied to each item. Results come in the order in which they finish.

        Call it inside a `session`. `check` is as in `compute`. A GPU's worker runs `overlap` calls at once, in threads.
        """
        if not self.on_ray:
            return map(function, items)
        from actstore.runtime.workers import map_on_workers

        return map_on_workers(function, items, check=check, device=device, most=self.workers, overlap=overlap)
