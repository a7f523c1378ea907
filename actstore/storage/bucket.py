"""A store's objects under a prefix in S3 or Google Cloud Storage, by way of obstore."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any, TypeVar

from actstore.errors import StorageError, UsageError
from actstore.notes import note
from actstore.storage.clouds import google_opener, s3_opener
from actstore.storage.objects import Content, Range, Request, Storage

REQUESTS_AT_ONCE = 128
NOTE_SECONDS = 10
STALL_SECONDS = 20  # without a byte from the server, after which a request is sent again
BUSY_SECONDS = 120  # from its first failure, for which a request is sent again

_STALLS = 3
_UPLOAD_SECONDS = 900  # no byte comes back during an upload, so a large one gets this long
_SMALL_UPLOAD_BYTES = 1 << 18
_PART_BYTES = 1 << 30  # a larger object is uploaded in parts
_BYTES_AT_ONCE = 32 << 20
_WHOLE_OBJECT_BYTES = 1 << 18  # a guess, until one has arrived
_PAGE = 1000  # keys in one answer to a listing
_STATUS = re.compile(r"status code: (\d{3})")  # obstore gives it in words alone

T = TypeVar("T")


@dataclass
class _Connection:
    objects: Any
    for_uploads: Any
    pool: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(REQUESTS_AT_ONCE))
    has_answered: bool = False
    noted: float = -math.inf


_connections: dict[str, _Connection] = {}


@dataclass(frozen=True)
class Bucket(Storage):
    request_bytes = 4 << 20  # one request is slower than a link, so a shard is fetched in several
    is_remote = True
    at_once = 8

    def read(self, key: str) -> bytes | None:
        content = next(self.read_many([Request(key)]))
        return None if content is None else bytes(content)

    def read_ranges(self, key: str, ranges: Sequence[Range]) -> Iterator[Content]:
        return (content or b"" for content in self.read_many(Request(key, span) for span in ranges))

    def read_many(self, requests: Iterable[Request]) -> Iterator[Content | None]:
        sent: collections.deque[tuple[Request, int, Future[Content | None]]] = collections.deque()
        waiting = iter(requests)
        awaited_bytes = 0
        whole_bytes = _WHOLE_OBJECT_BYTES
        while True:
            while len(sent) < REQUESTS_AT_ONCE and awaited_bytes < _BYTES_AT_ONCE and (request := next(waiting, None)):
                size = request.range[1] if request.range else whole_bytes
                connection = self._connection()
                sent.append((request, size, connection.pool.submit(self._get, request, connection)))
                awaited_bytes += size
            if not sent:
                return
            request, size, future = sent.popleft()
            content = self._call("read", request.key, functools.partial(self._get, request), future)
            awaited_bytes -= size
            if content and not request.range:
                whole_bytes = len(content)
            yield content

    def _get(self, request: Request, connection: _Connection) -> Content | None:
        options: dict[str, Any] = {}
        if request.range:
            start, size = request.range
            options["range"] = (start, start + size) if start >= 0 else {"suffix": -start}
        try:
            content = connection.objects.get(self._path(request.key), options=options).bytes()
        except Exception as error:
            if not _is_missing(error) and _status(error) != 416:  # that range starts past the object's end
                raise
            return b"" if request.range else None
        return memoryview(content)

    def size(self, key: str) -> int | None:
        head = self.head(key)
        return None if head is None else head[0]

    def head(self, key: str) -> tuple[int, str | None] | None:
        """An object's size and its Content-Encoding, or None if there is none."""

        def ask(connection: _Connection) -> tuple[int, str | None] | None:
            try:
                answer = connection.objects.get(self._path(key), options={"head": True})
            except FileNotFoundError:
                return None
            return answer.meta["size"], answer.attributes.get("Content-Encoding")

        return self._call("read", key, ask)

    def keys(self, prefix: str) -> list[str]:
        """Without the empty objects that some tools make to stand for folders."""
        start = len(self._path(prefix))
        sizes = {entry["path"][start:]: entry["size"] for page in self._pages(prefix) for entry in page}
        # obstore lists a folder without its last slash, so only a read tells it from an empty file.
        empty = [key for key, size in sizes.items() if key and not size]
        contents = self.read_many(Request(prefix + key) for key in empty)
        empty_files = {key for key, content in zip(empty, contents, strict=True) if content is not None}
        return sorted(key for key, size in sizes.items() if size or key in empty_files)

    def _pages(self, prefix: str) -> Iterator[list[dict[str, Any]]]:
        """Each page is a call of its own, so that a failure does not begin a long listing again."""

        def ask(after: str | None, connection: _Connection) -> list[dict[str, Any]]:
            pages = connection.objects.list(self._path(prefix) or None, offset=after, chunk_size=_PAGE)
            return next(iter(pages), [])

        page = self._call("list", prefix, functools.partial(ask, None))
        yield page
        while len(page) >= _PAGE:
            page = self._call("list", prefix, functools.partial(ask, page[-1]["path"]))
            yield page

    def _write(self, key: str, pieces: Iterable[Content]) -> None:
        # Joining lets go of the GIL only if all the pieces are bytes.
        whole = b"".join([bytes(piece) for piece in pieces])

        def put(connection: _Connection) -> None:
            objects = connection.objects if len(whole) <= _SMALL_UPLOAD_BYTES else connection.for_uploads
            objects.put(self._path(key), whole, use_multipart=len(whole) > _PART_BYTES, chunk_size=_PART_BYTES // 16)

        self._call("write", key, put)

    def create(self, key: str, content: bytes) -> bytes:
        from obstore.exceptions import AlreadyExistsError

        def put(connection: _Connection) -> None:
            with contextlib.suppress(AlreadyExistsError):
                connection.objects.put(self._path(key), content, mode="create")

        existing = self.read(key)
        while existing is None:  # Amazon refuses a write that meets another, even if that one then fails
            self._call("write", key, put)
            existing = self.read(key)
        return existing

    def delete(self, key: str) -> None:
        def remove(paths: list[str], connection: _Connection) -> None:
            with contextlib.suppress(FileNotFoundError):
                connection.objects.delete(paths)

        pages = self._pages(key) if key.endswith("/") else [[{"path": self._path(key)}]]
        for page in filter(None, pages):
            self._call("delete", key, functools.partial(remove, [entry["path"] for entry in page]))

    def _path(self, key: str) -> str:
        return self.url(key).split("/", 3)[3]

    def _call(self, action: str, key: str, send: Callable[[_Connection], T], future: Future[T] | None = None) -> T:
        """Wait for a request, and send it again while it may yet succeed. `future` is an attempt that is under way."""
        connection = self._connection()
        started = time.monotonic()
        failures: list[float] = []
        stalls = 0
        while True:
            future = future or connection.pool.submit(send, connection)
            while not future.done():
                wait([future], NOTE_SECONDS)
                self._note_waiting(connection, started)
            error = future.exception()
            if error is None:
                connection.has_answered = True
                return future.result()
            failures.append(time.monotonic())
            stalls += _is_stalled(error)
            waited = failures[-1] - failures[0]
            if not _may_pass(error, connection.has_answered) or stalls == _STALLS or waited >= BUSY_SECONDS:
                _connections.pop(self.location, None)  # the next try looks for credentials again
                raise StorageError(f"Cannot {action} {self.url(key)}: {_advice(error)}") from error
            time.sleep(min(max(waited / 2, 0.1), NOTE_SECONDS))
            future = None

    def _note_waiting(self, connection: _Connection, started: float) -> None:
        now = time.monotonic()
        if now - started >= NOTE_SECONDS and now - connection.noted > 60:
            connection.noted = now
            note(
                f"Still waiting for {self.location}. If its server stays silent for about a minute, or busy for two, "
                "this stops with an error.",
                at_once=True,
            )

    def _connection(self) -> _Connection:
        if _first_process() != os.getpid():  # a request would wait for ever
            raise UsageError(
                f"{self.location} cannot be used from a forked process. Start processes by 'spawn': "
                "for a DataLoader, pass multiprocessing_context='spawn'."
            )
        connection = _connections.get(self.location)
        if connection is None:
            scheme, _, bucket, *_ = self.location.split("/")
            opener = google_opener(bucket) if scheme == "gs:" else s3_opener(bucket)
            stores = (
                opener(client_options=_timeouts(seconds), retry_config={"max_retries": 0})
                for seconds in (STALL_SECONDS, _UPLOAD_SECONDS)
            )
            connection = _connections.setdefault(self.location, _Connection(*stores))
        return connection


@functools.cache
def _first_process() -> int:
    """The process that started obstore's threads. A fork inherits this answer, and not the threads."""
    return os.getpid()


def _timeouts(silence: float) -> dict[str, str]:
    return {"connect_timeout": f"{STALL_SECONDS}s", "read_timeout": f"{silence}s", "timeout": "1day"}


def _status(error: BaseException) -> int | None:
    match = _STATUS.search(str(error))
    return int(match[1]) if match else None


def _is_missing(error: BaseException) -> bool:
    return isinstance(error, FileNotFoundError) and "NoSuchBucket" not in str(error)


def _is_stalled(error: BaseException) -> bool:
    return _status(error) is None and "TimedOut" in str(error)


def _may_pass(error: BaseException, has_answered: bool) -> bool:
    """A connection that is refused or cut may be to a server that restarts, but only if it has answered before."""
    status = _status(error)
    if status is None:
        return _is_stalled(error) or (has_answered and "HttpError" in str(error))
    return status in (408, 429) or (status >= 500 and status != 501) or "<Code>RequestTimeout<" in str(error)


def _advice(error: BaseException) -> str:
    if _is_stalled(error):
        return (
            f"its server has sent nothing for {STALL_SECONDS} seconds, three times over. Check the endpoint and the "
            "network, then run the same command again: finished parts are kept."
        )
    if _status(error) == 501:
        return (
            "its server does not implement this request (501). A store needs conditional writes (If-None-Match). "
            "Upgrade the server, or keep the store in a folder."
        )
    said = re.search(r"<Code>(.*?)</Code>.*?<Message>(.*?)</Message>", str(error), re.DOTALL)
    cause = f"{said[1]}: {said[2]}" if said else str(error).partition("\n")[0]
    return f"{cause.rstrip('.'):.300}. Check the bucket's name, the credentials and the endpoint, then run it again."
