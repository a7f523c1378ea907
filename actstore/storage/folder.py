"""A store's objects as files in a folder."""

import contextlib
import errno
import itertools
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from actstore.drafts import DRAFT, draft_name, has_ended
from actstore.errors import StorageError
from actstore.storage.objects import Content, Range, Request, Storage

_BUFFER_BYTES = 1 << 16  # larger pieces go straight to the file
_STALE_SECONDS = 60  # without a write, after which a draft is taken to be a killed writer's
_NO_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS)  # from a file system without hard links, such as exFAT


@dataclass(frozen=True)
class Folder(Storage):
    request_bytes = 1 << 19  # stays in the processor's cache while it is checked and converted
    is_remote = False
    at_once = 1

    def read(self, key: str) -> bytes | None:
        try:
            with open(self.url(key), "rb", buffering=0) as file:  # noqa: PTH123 (a hot path)
                return file.readall()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise self._failure("read", key, error) from error

    def read_ranges(self, key: str, ranges: Sequence[Range]) -> Iterator[Content]:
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

    def read_many(self, requests: Iterable[Request]) -> Iterator[Content | None]:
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

    def _write(self, key: str, pieces: Iterable[Content]) -> None:
        with self._draft(key, pieces) as draft:
            draft.replace(self.url(key))

    def create(self, key: str, content: bytes) -> bytes:
        if (existing := self.read(key)) is not None:
            return existing
        with self._draft(key, [content]) as draft:
            try:
                os.link(draft, self.url(key))  # unlike renaming, it fails if another writer came first
            except OSError as error:
                if error.errno not in (errno.EEXIST, *_NO_LINKS):
                    raise
                if self.read(key) is None:
                    draft.replace(self.url(key))
        return self.read(key) or b""

    @contextlib.contextmanager
    def _draft(self, key: str, pieces: Iterable[Content]) -> Iterator[Path]:
        """A hidden file with these pieces, safely on the disk, for the caller to give the key's name."""
        folder = Path(self.url(key)).parent
        draft = folder / draft_name()
        with self._explained("write", key):
            folder.mkdir(parents=True, exist_ok=True)
            try:
                with draft.open("xb", buffering=_BUFFER_BYTES) as file:
                    file.writelines(pieces)
                    file.flush()
                    os.fsync(file.fileno())
                yield draft
            finally:
                draft.unlink(missing_ok=True)
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def delete(self, key: str) -> None:
        path = Path(self.url(key))
        with self._explained("delete", key):
            if key.endswith("/"):
                for below in self.keys(key):
                    (path / below).unlink(missing_ok=True)
                shutil.rmtree(path, ignore_errors=True)  # drafts and empty folders, unless a writer is making more
            else:
                path.unlink(missing_ok=True)

    def clear_drafts(self, prefix: str) -> None:
        for draft in Path(self.url(prefix)).rglob(f"{DRAFT}*"):
            with contextlib.suppress(OSError):
                if has_ended(draft.name) or time.time() - draft.stat().st_mtime > _STALE_SECONDS:
                    draft.unlink()

    @contextlib.contextmanager
    def _explained(self, action: str, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._failure(action, key, error) from error

    def _failure(self, action: str, key: str, error: OSError) -> StorageError:
        advice = f"{error}. Check the folder and its permissions, then run the same command again."
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            advice = "the disk is full. Free some space and run the same command again: finished parts are kept."
        return StorageError(f"Cannot {action} {self.url(key)}: {advice}")


def _is_object(name: str) -> bool:
    return not name.startswith(".") and not name.endswith(".__lock")
