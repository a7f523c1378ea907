"""Whole objects under a folder or a bucket prefix: the only I/O that a store needs."""

from __future__ import annotations

import collections
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeVar

from actstore.errors import StorageError, UsageError

Range = tuple[int, int]  # start and size in bytes; a negative start counts from the end
Piece = bytes | memoryview  # of an object that is being written

STALL_SECONDS = 20  # without a byte from a server, after which a request is given up

FAILURES = (OSError, ValueError, LookupError, RuntimeError)  # the types that tensorstore gives its errors

T = TypeVar("T")
U = TypeVar("U")


class Request(NamedTuple):
    key: str
    range: Range | None = None  # None asks for the whole object


@dataclass(frozen=True)
class Storage(ABC):
    location: str
    request_bytes: ClassVar[int]  # the most that one read should fetch
    at_once: ClassVar[int]  # the calls that `map` overlaps

    def url(self, key: str) -> str:
        return f"{self.location}/{key}"

    @abstractmethod
    def read(self, key: str) -> bytes | None:
        """An object, or None if there is none."""

    @abstractmethod
    def read_ranges(self, key: str, ranges: Sequence[Range]) -> Iterator[bytes]:
        """Pieces of an object. A piece comes back short if the object is missing or ends before it does."""

    @abstractmethod
    def read_many(self, requests: Iterable[Request]) -> Iterator[bytes | None]:
        """The answers of `read` or `read_ranges`, in order. Later requests are taken early, to overlap the waits."""

    @abstractmethod
    def size(self, key: str) -> int | None:
        """An object's size in bytes, or None if there is none."""

    @abstractmethod
    def keys(self, prefix: str) -> list[str]:
        """The keys below `prefix`, which is empty or ends in a slash, without it and sorted."""

    def is_empty(self) -> bool:
        return not self.keys("")

    def free_bytes(self) -> float:
        return math.inf

    def largest_object(self) -> float:
        """The most bytes that one write can take."""
        return math.inf

    def map(self, function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
        """`map`, for a function that mostly waits for this storage."""
        return map(function, items) if self.at_once == 1 else map_ahead(function, items, self.at_once)

    def write(self, key: str, content: bytes | Iterable[Piece]) -> None:
        """Replace an object, atomically and durably."""
        self._write(key, [content] if isinstance(content, bytes) else content)

    @abstractmethod
    def _write(self, key: str, pieces: Iterable[Piece]) -> None: ...

    @abstractmethod
    def create(self, key: str, content: bytes) -> bytes:
        """Write an object unless it exists, and return the one that is then there."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Delete an object or, if `key` ends in a slash, all that is below it."""

    def clear_drafts(self, prefix: str) -> None:  # noqa: B027 (a bucket has none)
        """Delete what killed writers have left below a prefix."""

    @abstractmethod
    def _advice(self, cause: str) -> str: ...

    @contextmanager
    def _explained(self, action: str, key: str) -> Iterator[None]:
        try:
            yield
        except UsageError:
            raise
        except FAILURES as error:
            raise self._failure(action, key, error) from error

    def _failure(self, action: str, key: str, error: Exception) -> StorageError:
        cause = re.sub(r"\s*\[(source locations|\w+=).*", "", str(error), flags=re.S)
        return StorageError(f"Cannot {action} {self.url(key)}: {self._advice(cause)}")


class ForkedError(UsageError):
    """tensorstore was started before this process was forked."""


def map_ahead(function: Callable[[T], U], items: Iterable[T], threads: int, ahead: int = 0) -> Generator[U]:
    """`map`, with the next results being made in the background: one for each thread, or else `ahead` of them."""
    pool, running = ThreadPoolExecutor(threads), collections.deque[Future[U]]()
    try:
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > (ahead or threads):
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
