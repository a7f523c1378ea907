"""The processes that answer the explorer's requests, one request at a time each.

Work runs in processes because only a process can be stopped in the middle of t-SNE or of a model's forward pass. A
store is safe under a kill, so that is how work is cancelled.
"""

import asyncio
import json
import os
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress

_MOST_WORKERS = 4
_GRACE_SECONDS = 1  # for cancelled work to finish, which is cheaper than starting another process
_LONGEST_LINE = 1 << 30
_PROGRESS = b'{"progress"'
_DIED = {
    "error": "The work ended without an answer, perhaps because memory ran out. Try fewer points or rows.",
    "died": True,
}


class Workers:
    def __init__(self, command: Sequence[str]) -> None:
        self._command = command
        self._slots = asyncio.Semaphore(_MOST_WORKERS)
        self._started: list[Process] = []
        self._idle: list[Process] = []
        self._ending: set[asyncio.Task[None]] = set()

    async def warm_up(self) -> None:
        self._idle.append(await self._start())

    async def _start(self) -> Process:
        """In a session of its own, so that Ctrl-C reaches only the server. It imports what this process would."""
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        process = await asyncio.create_subprocess_exec(
            *self._command, stdin=PIPE, stdout=PIPE, env=environment, limit=_LONGEST_LINE, start_new_session=True
        )
        self._started = [*(other for other in self._started if other.returncode is None), process]
        return process

    async def ask(self, request: bytes) -> AsyncGenerator[bytes]:
        """The lines that a worker answers with. Closing the generator before the last one cancels the work."""
        async with self._slots:
            self._idle = [process for process in self._idle if process.returncode is None]
            process = self._idle.pop() if self._idle else await self._start()
            assert process.stdin
            assert process.stdout
            process.stdin.write(request + b"\n")
            try:
                while (line := await process.stdout.readline()).startswith(_PROGRESS):
                    yield line
            except BaseException:
                self._ending.add(task := asyncio.create_task(self._cancel(process)))
                task.add_done_callback(self._ending.discard)
                raise
            if line.endswith(b"\n"):
                self._idle.append(process)
        yield line if line.endswith(b"\n") else json.dumps(_DIED).encode() + b"\n"

    async def _cancel(self, process: Process) -> None:
        assert process.stdout
        with suppress(TimeoutError):
            async with asyncio.timeout(_GRACE_SECONDS):
                while (line := await process.stdout.readline()).startswith(_PROGRESS):
                    pass
            if line.endswith(b"\n"):
                self._idle.append(process)
                return
        await _kill(process)

    async def aclose(self) -> None:
        for task in self._ending:
            task.cancel()
        await asyncio.gather(*self._ending, return_exceptions=True)
        await asyncio.gather(*map(_kill, self._started))


async def _kill(process: Process) -> None:
    with suppress(ProcessLookupError):
        process.kill()
    await process.communicate()
