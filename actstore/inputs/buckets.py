"""Inputs on s3:// and gs://. They are read as a store is, so with the same credentials and the same endpoint."""

from __future__ import annotations

import fnmatch
import glob
import io
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, Any, Literal

from actstore.errors import StorageError, UsageError
from actstore.storage.opening import Storage, open_storage

REQUEST_BYTES = 4 << 20  # a larger read is cut into requests of this size, which are sent together

_URL = re.compile(r"(s3|gs):/{1,2}([^/\s]+)/*(.*)")  # pathlib folds the two slashes into one


@dataclass(frozen=True)
class BucketPath:
    """As much of a `Path` as the readers need."""

    bucket: Storage
    key: str

    @classmethod
    def parse(cls, url: str) -> BucketPath | None:
        match = _URL.fullmatch(url)
        return cls(open_storage(f"{match[1]}://{match[2]}"), match[3]) if match else None

    def __str__(self) -> str:
        return self.bucket.url(self.key)

    @property
    def name(self) -> str:
        return PurePosixPath(self.key).name

    def open(self, mode: Literal["rb"], buffering: int = -1) -> IO[bytes] | io.RawIOBase:
        if not self._has_byte(REQUEST_BYTES):  # finding a size takes many requests, so a small object is read whole
            if (content := self.bucket.read(self.key)) is not None:
                if content and self.name.endswith(".gz") and not self._has_byte(0):  # a range of it cannot be decoded
                    raise UsageError(
                        f"{self} is stored with Content-Encoding: gzip, so it arrives unpacked in spite of its name. "
                        "Upload it again without that header, or download it."
                    )
                return io.BytesIO(content)
        elif (size := self.bucket.size(self.key)) is not None:
            reader = _Reader(self, size)
            return reader if buffering == 0 else _Buffered(reader, min(size, 4 * REQUEST_BYTES))
        raise UsageError(f"{self} is no longer there. Run the command again.")

    def _has_byte(self, offset: int) -> bool:
        return any(self.bucket.read_ranges(self.key, [(offset, 1)]))

    def expand(self) -> list[tuple[BucketPath, int]]:
        """The objects that this key, prefix or glob names, each with the number of last parts that make its name."""
        if self.key and not self.key.endswith("/") and self._has_byte(0):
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
        """In the order of a folder's files, and without the empty objects that some tools make for folders."""
        return sorted(key.split("/") for key in self.bucket.keys(prefix) if key and not key.endswith("/"))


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


class _Reader(io.RawIOBase):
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
