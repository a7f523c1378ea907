"""Arrow tables held in a temporary file, so that memory does not grow with the corpus."""

import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

import pyarrow as pa

from actstore.errors import StorageError

_COMPRESSED = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)


class Spool:
    """A list of tables, each with its own schema. Threads may append and read at the same time."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the spool)
        self._ends = [0]
        self._lock = threading.Lock()
        self.close = weakref.finalize(self, _discard, self._file)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __iter__(self) -> Iterator[pa.Table]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> pa.Table:
        with self._lock:
            self._file.seek(self._ends[index])
            content = self._file.read(self._ends[index + 1] - self._ends[index])
        return pa.ipc.open_stream(content).read_all()

    def append(self, table: pa.Table) -> int:
        """Add a table, and return its index."""
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema, options=_COMPRESSED) as writer:
            writer.write_table(table)
        with self._lock:
            try:
                self._file.seek(self._ends[-1])
                size = self._file.write(sink.getvalue())
                self._file.flush()
            except OSError as error:
                raise StorageError(
                    f"Cannot keep a temporary copy of the input in {tempfile.gettempdir()}: {error.strerror}. "
                    "Free some space, or set TMPDIR to a larger disk."
                ) from None
            self._ends.append(self._ends[-1] + size)
            return len(self) - 1


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # on a full disk, closing tries the failed write again
        file.close()
