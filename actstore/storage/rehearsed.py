"""Storage during a rehearsal: it changes nothing, and ends the rehearsal at the first change or activation."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from actstore.rehearsal import Rehearsal, WorkBegins
from actstore.storage.bucket import Bucket
from actstore.storage.folder import Folder
from actstore.storage.objects import Content, Range, Request, Storage


@dataclass(frozen=True)
class _Rehearsed(Storage):
    rehearsal: Rehearsal  # held here, since other threads use the storage too

    def _readable(self, key: str) -> str:
        if ".zarr/" in key and "/c/" in key and not self.rehearsal.may_read_activations:
            raise WorkBegins
        return key

    def read_ranges(self, key: str, ranges: Sequence[Range]) -> Iterator[Content]:
        return super().read_ranges(self._readable(key), ranges)  # type: ignore[safe-super]

    def read_many(self, requests: Iterable[Request]) -> Iterator[Content | None]:
        return super().read_many(one._replace(key=self._readable(one.key)) for one in requests)  # type: ignore[safe-super]

    def _write(self, key: str, pieces: Iterable[Content]) -> None:
        if not _is_dispensable(key) and self.read(key) != b"".join(pieces):
            raise WorkBegins

    def create(self, key: str, content: bytes) -> bytes:
        if (present := self.read(key)) is None and not _is_dispensable(key):
            raise WorkBegins
        return content if present is None else present

    def delete(self, key: str) -> None:
        is_there = bool(self.keys(key)) if key.endswith("/") else self.size(key) is not None
        if is_there and not _is_dispensable(key):
            raise WorkBegins

    def clear_drafts(self, prefix: str) -> None:
        pass


def _is_dispensable(key: str) -> bool:
    """Whether a reader may write it in passing, to be quicker next time."""
    return key.startswith("cache/") or "/index/" in key


@dataclass(frozen=True)
class _RehearsedFolder(_Rehearsed, Folder):
    pass


@dataclass(frozen=True)
class _RehearsedBucket(_Rehearsed, Bucket):
    pass


def rehearsed(storage: Storage, rehearsal: Rehearsal) -> Storage:
    return (_RehearsedBucket if storage.is_remote else _RehearsedFolder)(storage.location, rehearsal)
