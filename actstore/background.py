"""Work that goes on in threads while its earlier results are being used."""

import collections
import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")

_LIMITS = ("OMP_NUM_THREADS", "OMP_THREAD_LIMIT", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


def thread_limit(environment: Mapping[str, str]) -> int | None:
    """The lowest limit on threads that a user has set in an environment, if there is one."""
    given = (environment.get(name, "").partition(",")[0].strip() for name in _LIMITS)
    return min((int(text) for text in given if text.isdecimal() and int(text)), default=None)


def usable_cores() -> int:
    """How many threads may compute at once: one for each core that this process may use, within the user's limit."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, thread_limit(os.environ) or cores)


def map_ahead(function: Callable[[T], U], items: Iterable[T], threads: int, ahead: int = 0) -> Generator[U]:
    """`map`, with the next results being made in the background: one for each thread, or else `ahead` of them."""
    pool = ThreadPoolExecutor(threads)
    running = collections.deque[Future[U]]()
    try:
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > (ahead or threads):
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        _stop(pool)


def one_ahead(items: Iterator[T]) -> Iterator[T]:
    """The items, none of which may be None, with the next one being made on another thread."""
    pool = ThreadPoolExecutor(1)
    try:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item
            del item  # it may be large
    finally:
        _stop(pool)


def _stop(pool: ThreadPoolExecutor) -> None:
    """An unfinished generator may be closed only as Python ends, when the pool's own modules are gone."""
    if not sys.is_finalizing():
        pool.shutdown(wait=False, cancel_futures=True)
