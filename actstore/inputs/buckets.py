"""Inputs on s3:// and gs://. They are read as a store is, so with the same credentials and the same endpoint."""

from __future__ import annotations

import fnmatch
import glob
import gzip
import io
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, Any, Literal, cast

from actstore.errors import StorageError, UsageError
from actstore.storage import Bucket

REQUEST_BYTES = 4 << 20  # a larger read is cut into requests of this size, which are sent together

_URL = re.compile(r"(s3|gs):/{1,2}([^/\s]+)/*(.*)")  # pathlib folds the two slashes into one


@dataclass(frozen=True)
class BucketPath:
    """As much of a `Path` as the readers need."""

    bucket: Bucket
    key: str

    @classmethod
    def parse(cls, url: str) -> BucketPath | None:
        match = _URL.fullmatch(url)
        return cls(Bucket(f"{match[1]}://{match[2]}"), match[3]) if match else None

    def __str__(self) -> str:
        return self.bucket.url(self.key)

    @property
    def name(self) -> str:
        return PurePosixPath(self.key).name

    def open(self, mode: Literal["rb"], buffering: int = -1) -> IO[bytes] | io.RawIOBase:
        head = self.bucket.head(self.key)
        if head is None:
            raise UsageError(f"{self} is no longer there. Run the command again.")
        size, encoding = head
        file = _ObjectFile(self, size)
        if encoding == "gzip" and not self.name.endswith(".gz"):
            return cast(IO[bytes], gzip.GzipFile(fileobj=_Buffered(file, REQUEST_BYTES)))
        return file if buffering == 0 else _Buffered(file, min(size + 1, 4 * REQUEST_BYTES))

    def expand(self) -> list[tuple[BucketPath, int]]:
        """The objects that this key, prefix or glob names, each with the number of last parts that make its name."""
        if self.key and not self.key.endswith("/") and self.bucket.size(self.key):
            return [(self, 1)]
        prefix = f"{self.key.rstrip('/')}/".lstrip("/")
        if below := [parts for parts in self._listed(prefix) if _matches([], parts)]:
            return [(BucketPath(self.bucket, prefix + "/".join(parts)), len(parts)) for parts in below]
        if glob.has_magic(self.key):
            fixed = self.key[: re.split(r"[*?\[]", self.key)[0].rfind("/") + 1]
            pattern = self.key.removeprefix(fixed).rstrip("/").split("/")
            if matching := [parts for parts in self._listed(fixed) if _matches(pattern, parts)]:
                return [(BucketPath(self.bucket, fixed + "/".join(parts)), 1) for parts in matching]
        elif self.key and self.bucket.read(self.key) is not None:  # last, since some servers give folders a size
            return [(self, 1)]
        raise UsageError(f"No object matches {str(self)[:300]!r}. Check the bucket and the key.")

    def _listed(self, prefix: str) -> list[list[str]]:
        """In the order of a folder's files."""
        return sorted(key.split("/") for key in self.bucket.keys(prefix))


def _matches(pattern: Sequence[str], parts: Sequence[str]) -> bool:
    """As for files: a pattern that matches a folder takes all that is in it, and wildcards pass over hidden names."""
    if not pattern:
        return not any(part.startswith(".") for part in parts)
    if not parts:
        return False
    visible = not parts[0].startswith(".") or pattern[0].startswith(".")
    if pattern[0] == "**":
        return _matches(pattern[1:], parts) or (visible and _matches(pattern, parts[1:]))
    return visible and fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(pattern[1:], parts[1:])


class _Buffered(io.BufferedReader):
    def read1(self, size: int = -1, /) -> bytes:
        """Python's own goes past the buffer, which would make a request of every 8 kB of text."""
        return self.read(size)


class _ObjectFile(io.RawIOBase):
    def __init__(self, path: BucketPath, size: int) -> None:
        self._path, self._size, self._position = path, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, stop = self._position, min(self._position + len(buffer), self._size)
        ranges = [(first, min(REQUEST_BYTES, stop - first)) for first in range(start, stop, REQUEST_BYTES)]
        for (first, size), piece in zip(ranges, self._path.bucket.read_ranges(self._path.key, ranges), strict=True):
            if len(piece) != size:
                raise StorageError(f"{self._path} changed while it was being read. Run the command again.")
            buffer[first - start : first - start + size] = piece
        self._position = max(start, stop)
        return self._position - start
