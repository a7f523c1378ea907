"""A proxy on loopback that holds each HTTP request back, as distance would, and counts the requests."""

import asyncio
import multiprocessing
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

_METHODS = (b"GET /", b"PUT /", b"HEAD /", b"POST /", b"DELETE /")
_BUFFER = 1 << 20


@dataclass(frozen=True)
class Proxy:
    port: int
    requests: Any  # shared numbers, which the caller may set back to 0
    most_in_flight: Any  # a request is in flight until the first byte of its answer


@contextmanager
def delaying(port: int, seconds: float) -> Iterator[Proxy]:
    context = multiprocessing.get_context("spawn")
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        proxy = Proxy(listener.getsockname()[1], context.RawValue("q"), context.RawValue("q"))
        process = context.Process(target=_serve, args=(listener, port, seconds, proxy), daemon=True)
        process.start()
    try:
        yield proxy
    finally:
        process.kill()


def _serve(listener: socket.socket, port: int, seconds: float, proxy: Proxy) -> None:
    waiting = set[asyncio.StreamWriter]()

    async def connect(client_reads: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        server_reads, server = await asyncio.open_connection("127.0.0.1", port, limit=_BUFFER)

        async def forward(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
            with suppress(ConnectionError):
                while data := await source.read(_BUFFER):
                    if target is client:
                        waiting.discard(client)
                    elif data.startswith(_METHODS):
                        waiting.add(client)
                        proxy.requests.value += 1
                        proxy.most_in_flight.value = max(proxy.most_in_flight.value, len(waiting))
                        await asyncio.sleep(seconds)
                    target.write(data)
                    await target.drain()
            waiting.discard(client)
            target.close()

        await asyncio.gather(forward(client_reads, server), forward(server_reads, client))

    async def run() -> None:
        await (await asyncio.start_server(connect, sock=listener, limit=_BUFFER, backlog=1024)).serve_forever()

    asyncio.run(run())
