"""A store's objects under a prefix in S3 or Google Cloud Storage."""

from __future__ import annotations

import collections
import functools
import logging
import math
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from actstore.storage.credentials import aws_credentials
from actstore.storage.objects import FAILURES, STALL_SECONDS, ForkedError, Piece, Range, Request, Storage

if TYPE_CHECKING:
    import tensorstore as ts

REQUESTS_AT_ONCE = 128
NOTE_SECONDS = 10
BUSY_SECONDS = 120  # for which a request is sent again while the server asks us to slow down

_BYTES_AT_ONCE = 32 << 20
_WHOLE_OBJECT_BYTES = 1 << 18  # a guess, until one has arrived
_LARGEST_S3_OBJECT = 5 << 30  # tensorstore uploads an object in one request
_RETRIES = {"max_retries": 2, "initial_delay": "250ms", "max_delay": "1s"}
_BUSY = re.compile(r"http_response_code='(429|5\d\d)'|SlowDown")


@dataclass
class _Connection:
    objects: ts.KvStore
    has_answered: bool = False
    noted: float = -math.inf


_connections: dict[str, _Connection] = {}


@dataclass(frozen=True)
class Bucket(Storage):
    request_bytes = 4 << 20  # one request is slower than a link, so a shard is fetched in several
    at_once = 8

    def read(self, key: str) -> bytes | None:
        return next(self.read_many([Request(key)]))

    def read_ranges(self, key: str, ranges: Sequence[Range]) -> Iterator[bytes]:
        return (content or b"" for content in self.read_many(Request(key, span) for span in ranges))

    def read_many(self, requests: Iterable[Request]) -> Iterator[bytes | None]:
        sent: collections.deque[tuple[Request, int, ts.Future[Any]]] = collections.deque()
        waiting, awaited_bytes, whole_bytes = iter(requests), 0, _WHOLE_OBJECT_BYTES
        while True:
            while len(sent) < REQUESTS_AT_ONCE and awaited_bytes < _BYTES_AT_ONCE and (request := next(waiting, None)):
                size = request.range[1] if request.range else whole_bytes
                with self._explained("read", request.key):
                    sent.append((request, size, _send_read(request, self._connection().objects)))
                awaited_bytes += size
            if not sent:
                return
            request, size, future = sent.popleft()
            answer = self._call("read", request.key, functools.partial(_send_read, request), future)
            awaited_bytes -= size
            if answer is None or answer.state == "missing":
                yield b"" if request.range else None
                continue
            content = answer.value
            whole_bytes = whole_bytes if request.range else len(content)
            yield content

    def size(self, key: str) -> int | None:
        """tensorstore does not tell it, so it is the first offset that cannot be read, found 32 ways at a time."""
        if self._call("read", key, lambda objects: objects.read(key, byte_range=slice(0, 0))).state == "missing":
            return None
        low, high = 0, 1 << 45  # the size is at least `low`, and at most `high`
        while low < high:
            offsets = range(low, high, -(-(high - low) // 32))
            present = sum(map(len, self.read_ranges(key, [(offset, 1) for offset in offsets])))
            low = offsets[present - 1] + 1 if present else low
            high = offsets[present] if present < len(offsets) else high
        return low

    def keys(self, prefix: str) -> list[str]:
        return sorted(key.decode() for key in self._call("list", prefix, lambda objects: (objects / prefix).list()))

    def _write(self, key: str, pieces: Iterable[Piece]) -> None:
        # Joining lets go of the GIL only if all the pieces are bytes.
        whole = b"".join([bytes(piece) for piece in pieces])
        self._call("write", key, lambda objects: objects.write(key, whole))

    def create(self, key: str, content: bytes) -> bytes:
        if (existing := self._call("write", key, lambda objects: objects.read(key))).state == "missing":
            absent = existing.stamp.generation
            self._call("write", key, lambda objects: objects.write(key, content, if_equal=absent))
            existing = self._call("write", key, lambda objects: objects.read(key))
        return bytes(existing.value)

    def delete(self, key: str) -> None:
        import tensorstore as ts

        if key.endswith("/"):
            self._call("delete", key, lambda objects: objects.delete_range(ts.KvStore.KeyRange(key, f"{key[:-1]}0")))
        else:
            self._call("delete", key, lambda objects: objects.write(key, None))

    def largest_object(self) -> float:
        return _LARGEST_S3_OBJECT if self.location.startswith("s3:") else math.inf

    def _call(
        self, action: str, key: str, send: Callable[[ts.KvStore], ts.Future[Any]], future: ts.Future[Any] | None = None
    ) -> Any:
        """`future` is the first attempt, if that has been sent. A range past an object's end gives None."""
        start = time.monotonic()
        with self._explained(action, key):
            connection = self._connection()
            while True:
                future = send(connection.objects) if future is None else future
                try:
                    result = future.result(timeout=NOTE_SECONDS)
                    connection.has_answered = True
                    return result
                except FAILURES as error:
                    if str(error).startswith("OUT_OF_RANGE"):
                        return None
                    if not isinstance(error, TimeoutError) or str(error).startswith("DEADLINE_EXCEEDED"):
                        waited = time.monotonic() - start
                        is_passing = _BUSY.search(str(error)) or (connection.has_answered and _is_lost(error))
                        if not is_passing or waited > BUSY_SECONDS:
                            _connections.pop(self.location, None)  # the next try looks for credentials again
                            raise
                        time.sleep(min(waited / 2, NOTE_SECONDS))
                        future = None
                if (now := time.monotonic()) - start >= NOTE_SECONDS and now - connection.noted > 60:
                    connection.noted = now
                    logging.getLogger("actstore").warning(
                        f"Still waiting for {self.location}. If its server stays silent for about a minute, "
                        "or busy for two, this stops with an error."
                    )

    def _connection(self) -> _Connection:
        if _tensorstore_process() != os.getpid():  # tensorstore would abort the process
            raise ForkedError(
                f"{self.location} cannot be used from a forked process. Start processes by 'spawn': "
                "for a DataLoader, pass multiprocessing_context='spawn'."
            )
        if (connection := _connections.get(self.location)) is None:
            connection = _connections[self.location] = _Connection(_open(self._spec()))
        return connection

    def _spec(self) -> dict[str, Any]:
        scheme, _, rest = self.location.partition("://")
        bucket, _, prefix = rest.partition("/")
        driver = {"gs": "gcs", "s3": "s3"}[scheme]
        spec = {
            "driver": driver,
            "bucket": bucket,
            "path": f"{prefix}/" if prefix else "",
            f"{driver}_request_retries": _RETRIES,
            f"{driver}_request_concurrency": {"limit": REQUESTS_AT_ONCE},
        }
        return spec if scheme == "gs" else spec | _s3_settings()

    def _advice(self, cause: str) -> str:
        if cause.startswith("DEADLINE_EXCEEDED") or "Timeout was reached" in cause:
            return (
                f"its server has sent nothing for {STALL_SECONDS} seconds, three times over. Check the endpoint and "
                "the network, then run the same command again: finished parts are kept."
            )
        return f"{cause:.300}. Check the bucket's name, the credentials and the endpoint, then run it again."


@functools.cache
def _tensorstore_process() -> int:
    """The process that started tensorstore's threads. A fork inherits this answer, and not the threads."""
    return os.getpid()


def _open(spec: dict[str, Any]) -> ts.KvStore:
    # tensorstore takes these from the environment alone. Without them it waits for ever on a silent server.
    os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", str(STALL_SECONDS))
    os.environ.setdefault("TENSORSTORE_CURL_CONNECT_TIMEOUT_SECONDS", str(STALL_SECONDS))
    import tensorstore as ts

    return ts.KvStore.open(spec).result()


def _send_read(request: Request, objects: ts.KvStore) -> ts.Future[Any]:
    if request.range is None:
        return objects.read(request.key)
    start, size = request.range
    return objects.read(request.key, byte_range=slice(start, start + size if start >= 0 else None))


def _is_lost(error: Exception) -> bool:
    """Whether a connection was refused or cut, as it is while a server restarts."""
    return "CURL error" in str(error) and "Timeout was reached" not in str(error)


def _s3_settings() -> dict[str, Any]:
    # Outside AWS, tensorstore would imitate a conditional write in a way that some servers always refuse.
    settings: dict[str, Any] = {"use_conditional_write": True, "aws_credentials": aws_credentials()}
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    if endpoint:
        settings["endpoint"] = endpoint.rstrip("/")
    # The user's region need not be the bucket's, which tensorstore asks AWS for. GovCloud cannot be asked.
    if region and (endpoint or region.startswith("us-gov-")):
        settings["aws_region"] = region
    return settings
