"""Whole objects under a folder or a bucket prefix: the only I/O that a store needs."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeVar

from actstore.background import map_ahead

Range = tuple[int, int]  # start and size in bytes; a negative start counts from the end
Content = bytes | memoryview  # a view spares copying what is large

T = TypeVar("T")
U = TypeVar("U")


class Request(NamedTuple):
    key: str
    range: Range | None = None  # None asks for the whole object


@dataclass(frozen=True)
class Storage(ABC):
    location: str
    request_bytes: ClassVar[int]  # the most that one read should fetch
    is_remote: ClassVar[bool]
    at_once: ClassVar[int]  # the calls that `map` overlaps

    def url(self, key: str) -> str:
        return f"{self.location}/{key}"

    @abstractmethod
    def read(self, key: str) -> bytes | None:
        """An object, or None if there is none."""

    @abstractmethod
    def read_ranges(self, key: str, ranges: Sequence[Range]) -> Iterator[Content]:
        """Contents of an object. A piece comes back short if the object is missing or ends before it does."""

    @abstractmethod
    def read_many(self, requests: Iterable[Request]) -> Iterator[Content | None]:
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

    def map(self, function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
        """`map`, for a function that mostly waits for this storage."""
        return map(function, items) if self.at_once == 1 else map_ahead(function, items, self.at_once)

    def write(self, key: str, content: bytes | Iterable[Content]) -> None:
        """Replace an object, atomically and durably."""
        self._write(key, [content] if isinstance(content, bytes) else content)

    @abstractmethod
    def _write(self, key: str, pieces: Iterable[Content]) -> None: ...

    @abstractmethod
    def create(self, key: str, content: bytes) -> bytes:
        """Write an object unless it exists, and return the one that is then there."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Delete an object or, if `key` ends in a slash, all that is below it."""

    def clear_drafts(self, prefix: str) -> None:  # noqa: B027 (a bucket has none)
        """Delete what killed writers have left below a prefix."""
