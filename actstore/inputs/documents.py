"""An input, read once into a temporary file and then given as batches of documents with typed columns."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from actstore.errors import UsageError
from actstore.inputs.columns import ColumnTypes, python_values
from actstore.inputs.paths import Format
from actstore.inputs.picking import INPUT_ROWS, TEXTS, InputKind, PickedRows, Picker, numbered_batches
from actstore.inputs.records import Row, Source
from actstore.inputs.sources import Reading, open_sources, open_table
from actstore.inputs.spool import Spool
from actstore.inputs.structured import Structuring
from actstore.inputs.templates import Template
from actstore.inputs.values import plain


@dataclass(frozen=True)
class Documents:
    """A batch of at most 1,000 documents, ended early once it holds about 4 million characters."""

    texts: pa.Array  # strings or lists of token ids, never empty ones
    columns: dict[str, pa.Array]  # aligned with the texts; the same names and types in every batch
    first: int  # the number of the first document
    is_structured: bool  # whether each text is an encoded `Structured`
    input_rows: pa.Array  # each one's number among the input's records, with the skipped ones counted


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
        system_column: str | None = None,
        token_labels: str | None = None,
        template: str | None = None,
        chat: bool = False,
        takes_chats: Callable[[], bool] = lambda: False,
    ) -> None:
        """`takes_chats` says whether there is a chat template. Then conversations win over the texts beside them."""
        self.limit = limit
        self.token_labels = token_labels
        filling = None if template is None else Template(template)
        self._structuring = structuring = Structuring(reply_column, system_column, token_labels, filling, chat, strip)

        def prefers_chats() -> bool:
            return not structuring.needs_plain_texts and takes_chats()

        self._picker = Picker(text_column, columns, strip, limit, structuring, prefers_chats)
        needs_table = bool(structuring.columns) or (filling is not None and filling.names_columns)
        how = Reading(encoding, format, text_column, header, structuring.needs_text_column, needs_table)
        self._unread = self._picker.batches(open_sources(inputs, how))
        self._spool = Spool()
        self._firsts = [0]
        self.text_bytes = 0  # of the documents that have been read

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
        self.text_bytes += batch[TEXTS].nbytes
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

    @property
    def is_chat(self) -> bool:
        """Whether the documents go to a chat template. It is known once a batch has been read."""
        return self._structuring.is_chat(has_messages=self.kind == "conversations")

    def notes(self) -> list[str]:
        """The choices that were made in reading it."""
        types = self._picker.types
        is_used = functools.partial(self._structuring.uses, is_chat=self.is_chat)
        return [*self._picker.guesses.notes(types.holding_text(), is_used), *types.notes()]

    def documents(self, batch: int, with_columns: bool = True) -> Documents:
        """One batch. The types of its columns are final only when the whole input has been read.

        Another thread may ask for one without its columns while this one reads on.
        """
        held = self._spool[batch]
        is_structured = self.kind == "conversations" or self._structuring.applies_to_all
        columns = self._picker.types.typed(held) if with_columns else {}
        texts = held[TEXTS].combine_chunks()
        return Documents(texts, columns, self._firsts[batch], is_structured, held[INPUT_ROWS].combine_chunks())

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
            raise _no_rows(table)
        if notes is not None:
            notes += types.notes()
        for held in spool:
            yield pa.table(types.typed(held))
    finally:
        spool.close()


def written_rows(source: Any) -> Iterator[dict[str, Any]]:
    """Give each row of a table with its values as the texts that were written. Lists stay lists, and a null is None."""
    table = open_table(source, "utf-8")
    row = None
    for row in _rows(table):
        values = {name: plain(value) for name, value in row.fields.items()}
        yield {name: _written(value, name, row) for name, value in values.items()}
    if row is None:
        raise _no_rows(table)


def _written(value: Any, name: str, row: Row) -> Any:
    if isinstance(value, list | tuple):
        return [row.written(item, name) for item in value]
    return row.written(value, name)


def _rows(table: Source) -> Iterator[Row]:
    for batch, places in numbered_batches(table):
        columns = [python_values(name, column, places(0)) for name, column in batch.items()]
        for index, values in enumerate(zip(*columns, strict=True)):
            yield Row(dict(zip(batch, values, strict=True)), places(index), table)
    if table.batches is None:
        yield from (Row(fields, place, table) for place, fields in table.records)


def _no_rows(table: Source) -> UsageError:
    return UsageError(f"{table.name}: the table has no rows. Check that it is the right one.")


def _held_batches(table: Source, types: ColumnTypes) -> Iterator[pa.Table]:
    for batch, places in numbered_batches(table):
        yield pa.table(types.add_batch(batch, places))
    if table.batches is None:
        rows = PickedRows()
        for place, fields in table.records:
            yield from rows.add("", types.add_row(fields, place))
        yield from rows.flush()
