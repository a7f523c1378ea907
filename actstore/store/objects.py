"""Whole objects under a folder or a bucket prefix: the only I/O that a store needs."""

from __future__ import annotations

import collections
import functools
import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

from actstore.errors import StorageError, UsageError

if TYPE_CHECKING:
    import tensorstore as ts

Range = tuple[int, int]  # start and size in bytes; a negative start counts from the end

STALL_SECONDS = 20  # without a byte from a server, after which a request is given up

FAILURES = (OSError, ValueError, LookupError, RuntimeError)  # the types that tensorstore gives its errors

T = TypeVar("T")
U = TypeVar("U")


class Request(NamedTuple):
    key: str
    range: Range | None = None  # None asks for the whole object


@dataclass(frozen=True)
class Storage(ABC):
    """Every write goes through tensorstore, which makes it atomic and durable on a disk as on a bucket."""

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

    def write(self, key: str, value: bytes) -> None:
        self._call("write", key, lambda objects: objects.write(key, value))

    def create(self, key: str, value: bytes) -> bytes:
        """Write an object unless it exists, and return the one that is then there."""
        if (existing := self._call("write", key, lambda objects: objects.read(key))).state == "missing":
            self._write_if_absent(key, value, existing.stamp.generation)
            existing = self._call("write", key, lambda objects: objects.read(key))
        content: bytes = existing.value
        return content

    def delete(self, key: str) -> None:
        """Delete an object or, if `key` ends in a slash, all that is below it."""
        import tensorstore as ts

        if key.endswith("/"):
            self._call("delete", key, lambda objects: objects.delete_range(ts.KvStore.KeyRange(key, f"{key[:-1]}0")))
        else:
            self._call("delete", key, lambda objects: objects.write(key, None))

    def _write_if_absent(self, key: str, value: bytes, absent: bytes) -> None:
        self._call("write", key, lambda objects: objects.write(key, value, if_equal=absent))

    @abstractmethod
    def _call(self, action: str, key: str, send: Callable[[ts.KvStore], ts.Future[Any]]) -> Any:
        """The result of one tensorstore operation, or a StorageError."""

    @abstractmethod
    def _advice(self, cause: str) -> str: ...

    def _open(self, spec: dict[str, Any]) -> ts.KvStore:
        self._require_own_process()
        # tensorstore takes these from the environment alone. Without them it waits for ever on a silent server.
        os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", str(STALL_SECONDS))
        os.environ.setdefault("TENSORSTORE_CURL_CONNECT_TIMEOUT_SECONDS", str(STALL_SECONDS))
        import tensorstore as ts  # over a second, which reading a folder does without

        return ts.KvStore.open(spec).result()

    def _require_own_process(self) -> None:
        if _tensorstore_process() != os.getpid():  # tensorstore would abort the process
            raise ForkedError(
                f"{self.location} cannot be used from a forked process. Start processes by 'spawn': "
                "for a DataLoader, pass multiprocessing_context='spawn'."
            )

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


@functools.cache
def _tensorstore_process() -> int:
    """The process that started tensorstore's threads. A fork inherits this answer, and not the threads."""
    return os.getpid()


def map_ahead(function: Callable[[T], U], items: Iterable[T], threads: int) -> Iterator[U]:
    """`map`, with the next `threads` results being made in the background."""
    pool, running = ThreadPoolExecutor(threads), collections.deque[Future[U]]()
    try:
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
