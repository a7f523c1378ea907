"""Work that goes on in threads while its earlier results are being used."""

import collections
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")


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
        pool.shutdown(wait=False, cancel_futures=True)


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
        pool.shutdown(wait=False, cancel_futures=True)
