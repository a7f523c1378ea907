"""An input, read once into a temporary file and then given as batches of documents with typed columns."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from actstore.errors import UsageError
from actstore.extract.inputs.columns import ColumnTypes
from actstore.extract.inputs.paths import Format
from actstore.extract.inputs.picking import TEXTS, Picker, Rows, numbered_batches
from actstore.extract.inputs.records import Source
from actstore.extract.inputs.sources import Reading, open_sources, open_table
from actstore.extract.spool import Spool


@dataclass(frozen=True)
class Documents:
    """A batch of at most 1,000 documents, ended early once it holds about 4 million characters."""

    texts: pa.Array  # strings or lists of token ids, never empty ones
    columns: dict[str, pa.Array]  # aligned with the texts; the same names and types in every batch


class Corpus:
    """The documents of files or Python objects, `limit` of them at most.

    The input is read once. Every mistake in it is raised before the first batch of typed columns is given.
    Memory grows with the number of files and with the longest document, not with the number of documents.
    """

    def __init__(
        self,
        inputs: Any,
        *,
        format: Format | None = None,
        text_column: str | None = None,
        columns: Sequence[str] | None = None,
        header: Sequence[str] | None = None,
        encoding: str = "utf-8",
        strip: bool = False,
        limit: int | None = None,
    ) -> None:
        self.limit = limit
        self._picker = Picker(text_column, columns, strip, limit)
        self._unread = self._picker.batches(open_sources(inputs, Reading(encoding, format, text_column, header)))
        self._spool = Spool()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._spool.close()

    def __len__(self) -> int:
        """The documents that have been read."""
        return self._picker.kept

    def __iter__(self) -> Iterator[Documents]:
        while self.read_batch():
            pass
        return map(self.documents, range(self.batches))

    def read_batch(self) -> int:
        """Read one more batch, and return its number of documents, which is 0 at the end of the input."""
        if (batch := next(self._unread, None)) is None:
            return 0
        self._spool.append(batch)
        return len(batch)

    @property
    def batches(self) -> int:
        """How many have been read."""
        return len(self._spool)

    @property
    def holds_ids(self) -> bool:
        """Whether the documents are token ids. It is known once a batch has been read."""
        return bool(self._picker.holds_ids)

    @property
    def skipped(self) -> int:
        """The empty, null or blank texts that were passed over."""
        return self._picker.skipped

    def notes(self, used: Iterable[str] = ()) -> list[str]:
        """The choices that were made in reading it. `used` are the columns that a template names."""
        types = self._picker.types
        return [*self._picker.guesses.notes(types.holding_text(), used), *types.notes()]

    def texts(self, batch: int) -> pa.Array:
        """The texts of a batch that has been read. Another thread may ask for them while this one reads on."""
        return self._spool[batch][TEXTS].combine_chunks()

    def documents(self, batch: int) -> Documents:
        """One batch. The types of its columns are final only when the whole input has been read."""
        held = self._spool[batch]
        return Documents(held[TEXTS].combine_chunks(), self._picker.types.typed(held))


def read_table(source: Any, *, encoding: str = "utf-8") -> Iterator[pa.Table]:
    """Read a table file, a DataFrame or an Arrow table whole, in batches of one schema.

    Columns are typed, and memory is bounded, as for a `Corpus`.
    """
    table, types, spool = open_table(source, encoding), ColumnTypes(), Spool()
    try:
        for batch in _held_batches(table, types):
            spool.append(batch)
        if not len(spool) or not types.typed(spool[0]):
            raise UsageError(f"{table.name}: the table has no rows. Check that it is the right one.")
        for held in spool:
            yield pa.table(types.typed(held))
    finally:
        spool.close()


def _held_batches(table: Source, types: ColumnTypes) -> Iterator[pa.Table]:
    for batch, places in numbered_batches(table):
        yield pa.table({name: types.add_array(name, batch[name], places) for name in batch.schema.names})
    if table.batches is None:
        rows = Rows()
        for place, fields in table.records:
            yield from rows.add("", types.add_row(fields, place))
        yield from rows.flush()
