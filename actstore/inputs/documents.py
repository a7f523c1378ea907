"""An input, read once into a temporary file and then given as batches of documents with typed columns."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from actstore.errors import UsageError
from actstore.inputs.columns import ColumnTypes
from actstore.inputs.paths import Format
from actstore.inputs.picking import TEXTS, InputKind, PickedRows, Picker, numbered_batches
from actstore.inputs.records import Source
from actstore.inputs.sources import Reading, open_sources, open_table
from actstore.inputs.spool import Spool
from actstore.inputs.structured import Structuring


@dataclass(frozen=True)
class Documents:
    """A batch of at most 1,000 documents, ended early once it holds about 4 million characters."""

    texts: pa.Array  # strings or lists of token ids, never empty ones
    columns: dict[str, pa.Array]  # aligned with the texts; the same names and types in every batch
    first: int  # the number of the first document
    is_structured: bool  # whether each text is an encoded `Structured`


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
        reply_column: str | None = None,
        token_labels: str | None = None,
    ) -> None:
        self.limit, self.token_labels = limit, token_labels
        self._structuring = Structuring(reply_column, token_labels, strip)
        self._picker = Picker(text_column, columns, strip, limit, self._structuring)
        how = Reading(encoding, format, text_column, header, needs_table=bool(self._structuring.columns))
        self._unread = self._picker.batches(open_sources(inputs, how))
        self._spool, self._firsts = Spool(), [0]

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
        self._firsts.append(self._firsts[-1] + len(batch))
        self._spool.append(batch)
        return len(batch)

    @property
    def batches(self) -> int:
        """How many have been read."""
        return len(self._spool)

    @property
    def kind(self) -> InputKind:
        """What the documents are. It is known once a batch has been read."""
        return self._picker.kind or "texts"

    @property
    def skipped(self) -> int:
        """The empty, null or blank texts that were passed over."""
        return self._picker.skipped

    def notes(self, used: Iterable[str] = ()) -> list[str]:
        """The choices that were made in reading it. `used` are the columns that a template names."""
        types, used = self._picker.types, [*used, *self._structuring.columns.values()]
        return [*self._picker.guesses.notes(types.holding_text(), used), *types.notes()]

    def documents(self, batch: int, with_columns: bool = True) -> Documents:
        """One batch. The types of its columns are final only when the whole input has been read.

        Another thread may ask for one without its columns while this one reads on.
        """
        held, is_structured = self._spool[batch], self.kind == "conversations" or bool(self._structuring.columns)
        columns = self._picker.types.typed(held) if with_columns else {}
        return Documents(held[TEXTS].combine_chunks(), columns, self._firsts[batch], is_structured)

    def typed_labels(self, spellings: pa.Array) -> pa.Array:
        return self._structuring.typed_labels(spellings)


def read_table(
    source: Any, *, encoding: str = "utf-8", texts: Sequence[str] = (), notes: list[str] | None = None
) -> Iterator[pa.Table]:
    """Read a table file, a DataFrame or an Arrow table whole, in batches of one schema.

    Columns are typed, and memory is bounded, as for a `Corpus`. The columns in `texts` stay as they are spelled.
    `notes` gets one for each other column of numbers that has to stay text.
    """
    table, types, spool = open_table(source, encoding), ColumnTypes(), Spool()
    try:
        for batch in _held_batches(table, types):
            spool.append(batch)
        types.keep_as_text(texts)
        if not len(spool) or not types.typed(spool[0]):
            raise UsageError(f"{table.name}: the table has no rows. Check that it is the right one.")
        if notes is not None:
            notes += types.notes()
        for held in spool:
            yield pa.table(types.typed(held))
    finally:
        spool.close()


def _held_batches(table: Source, types: ColumnTypes) -> Iterator[pa.Table]:
    for batch, places in numbered_batches(table):
        yield pa.table({name: types.add_array(name, batch[name], places) for name in batch.schema.names})
    if table.batches is None:
        rows = PickedRows()
        for place, fields in table.records:
            yield from rows.add("", types.add_row(fields, place))
        yield from rows.flush()
