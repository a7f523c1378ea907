"""A store's objects as files in a folder."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from actstore.store.objects import FAILURES, Range, Request, Storage

if TYPE_CHECKING:
    import tensorstore as ts

# A file system may have no locks, as Lustre has none unless it is mounted with flock.
_NO_LOCKS = re.compile(r"Failed to (acquire )?lock")
_without_locks: set[str] = set()  # the folders that have shown it


@dataclass(frozen=True)
class Folder(Storage):
    request_bytes = 1 << 19  # stays in the processor's cache while it is checked and converted
    at_once = 1

    def read(self, key: str) -> bytes | None:
        try:
            with open(self.url(key), "rb", buffering=0) as file:  # noqa: PTH123 (a hot path)
                return file.readall()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise self._failure("read", key, error) from error

    def read_ranges(self, key: str, ranges: Sequence[Range]) -> Iterator[bytes]:
        try:
            with open(self.url(key), "rb", buffering=0) as file:  # noqa: PTH123
                end = os.fstat(file.fileno()).st_size
                for start, size in ranges:
                    first = max(end + start, 0) if start < 0 else min(start, end)
                    yield os.pread(file.fileno(), min(size, end - first), first)
        except FileNotFoundError:
            yield from (b"" for _ in ranges)
        except OSError as error:
            raise self._failure("read", key, error) from error

    def read_many(self, requests: Iterable[Request]) -> Iterator[bytes | None]:
        for (key, whole), alike in itertools.groupby(requests, lambda request: (request.key, request.range is None)):
            if whole:
                yield from (self.read(key) for _ in alike)
            else:
                yield from self.read_ranges(key, [request.range for request in alike if request.range])

    def size(self, key: str) -> int | None:
        path = Path(self.location, key)
        with self._explained("read", key):
            return path.stat().st_size if path.is_file() else None

    def keys(self, prefix: str) -> list[str]:
        top = os.path.join(self.location, prefix)  # noqa: PTH118 (keeps the final slash)
        folders = ((folder[len(top) :], names) for folder, _, names in os.walk(top))
        return sorted(
            f"{folder}/{name}" if folder else name for folder, names in folders for name in names if _is_object(name)
        )

    def is_empty(self) -> bool:
        folder = Path(self.location)
        with self._explained("read", ""):
            return not folder.exists() or (folder.is_dir() and not any(map(_is_object, os.listdir(folder))))  # noqa: PTH208

    def free_bytes(self) -> float:
        folder = Path(self.location)
        return shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free

    def delete(self, key: str) -> None:
        super().delete(key)
        if key.endswith("/"):
            shutil.rmtree(Path(self.location, key), ignore_errors=True)  # locks of killed writers, empty folders

    def _call(self, action: str, key: str, send: Callable[[ts.KvStore], ts.Future[Any]]) -> Any:
        return self._attempt(action, key, send, lambda: send(_objects(self, locks=False)).result())

    def _write_if_absent(self, key: str, value: bytes, absent: bytes) -> None:
        def by_link() -> None:
            """Without locks, tensorstore's condition is not atomic, but making a hard link is."""
            draft = f".{secrets.token_hex(8)}"
            _objects(self, locks=False).write(draft, value).result()
            Path(self.url(key)).parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                os.link(self.url(draft), self.url(key))
            Path(self.url(draft)).unlink()

        self._attempt("write", key, lambda objects: objects.write(key, value, if_equal=absent), by_link)

    def _attempt(
        self, action: str, key: str, send: Callable[[ts.KvStore], ts.Future[Any]], without_locks: Callable[[], Any]
    ) -> Any:
        """Locks are used where they exist, since then the next write removes what a killed writer has left."""
        with self._explained(action, key):
            self._require_own_process()
            if self.location not in _without_locks:
                try:
                    return send(_objects(self, locks=True)).result()
                except FAILURES as error:
                    if not _NO_LOCKS.search(str(error)):
                        raise
                _without_locks.add(self.location)
                Path(self.url(f"{key}.__lock")).unlink(missing_ok=True)
            return without_locks()

    def _advice(self, cause: str) -> str:
        if "No space left" in cause or "quota" in cause.lower():
            return "the disk is full. Free some space and run the same command again: finished parts are kept."
        return f"{cause}. Check the folder and its permissions, then run the same command again."


@functools.lru_cache(maxsize=16)
def _objects(folder: Folder, locks: bool) -> ts.KvStore:
    locking = {"file_io_locking": {"mode": "os" if locks else "none"}}
    return folder._open({"driver": "file", "path": f"{folder.location}/", **locking})


def _is_object(name: str) -> bool:
    return not name.startswith(".") and not name.endswith(".__lock")
