"""The plan: every sequence with its first row, fixed before the model runs, and cut into parts.

It is spooled to a temporary file, so that memory does not grow with the corpus, and so that nothing reaches the
store until the whole input has been read without a fault.
"""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actstore.extract.plan.digests import lines_of
from actstore.inputs import Spool
from actstore.results import free_name
from actstore.store import BUILT_IN, INPUT_ROW, POOLED, SEQUENCE_FIELDS, token_column, token_field

SHARD_ROWS = 16_384  # 25 MB at GPT-2's width
_MOST_SHARD_VALUES = 24 << 20
_MOST_SUMMARY_ROWS = 1 << 20
_FEW_PARTS = 64
_FEWEST_TOKENS = 4096
_COPIED_BYTES = 4 << 20  # long strings that would fill more than this are shared between sequences, not copied
_LONG_STRING = 256

_RESERVED = {*SEQUENCE_FIELDS.names, *BUILT_IN, "row", "dataset"}
_RESERVED_STARTS = ("tokens:", "actstore.")  # of our own fields

Batch = tuple[pa.Table, Mapping[str, Any]]  # of sequences: our columns with the token columns, and the user's


@dataclass
class Plan:
    spool: Spool
    per_token: bool
    columns: list[str]
    digests: dict[str, str]  # of each column, however it was cut into batches
    sequences: int = 0
    tokens: int = 0
    renamed: dict[str, str] = field(default_factory=dict)  # the user's columns whose names were taken
    token_columns: list[str] = field(default_factory=list)
    input_rows: int | None = None  # the records that were read, with the skipped ones

    @property
    def rows(self) -> int:
        return self.tokens if self.per_token else self.sequences

    def shard_rows(self, width: int, keep: str, is_computed: bool = False) -> int:
        """Shards of tens of megabytes, unless that would make a part too long a job to lose or to share out."""
        rows = SHARD_ROWS
        while rows * width > _MOST_SHARD_VALUES and rows > 1024:
            rows //= 2
        few = _power_of_two(self.rows / _FEW_PARTS)
        if keep == "stats":  # a part's summaries take the square of the width, however many rows it has
            return min(max(4 * SHARD_ROWS, _power_of_two(64 * width), few), _MOST_SUMMARY_ROWS)
        if is_computed:  # in several parts, so that one is written while the next is computed
            rows = min(rows, max(_power_of_two(self.tokens / 8), _FEWEST_TOKENS))
        return min(rows, max(few, _power_of_two(rows * self.rows / self.tokens), 32))

    def batches(self) -> Iterator[pa.RecordBatch]:
        """The sequences. A column of strings may come as a dictionary."""
        for table in self.spool:
            yield from table.to_batches()

    def parts(self, shard_rows: int) -> Iterator[pa.Table]:
        """For each part, the sequences that start in it."""
        schema, part = next(self.batches()).schema, 0
        held: list[pa.RecordBatch] = []
        for batch in self.batches():
            starts = np.asarray(batch["first_row"]) // shard_rows
            for first, stop in itertools.pairwise([0, *np.flatnonzero(np.diff(starts)) + 1, len(batch)]):
                for _ in range(part, starts[first]):
                    yield _joined(held, schema)
                    held = []
                part = starts[first]
                held.append(batch[first:stop])
        for _ in range(part, -(-self.rows // shard_rows)):
            yield _joined(held, schema)
            held = []


def _power_of_two(at_least: float) -> int:
    return 1 << max(int(np.ceil(at_least)) - 1, 0).bit_length()


def _joined(batches: list[pa.RecordBatch], schema: pa.Schema) -> pa.Table:
    table = pa.Table.from_batches(batches, schema)
    columns = [_decoded(c) if pa.types.is_dictionary(c.type) else c.combine_chunks() for c in table.columns]
    return pa.table(columns, schema.names)


def _decoded(column: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    if not _is_bulky(column):
        return pa.chunked_array([c.dictionary_decode() for c in column.chunks], column.type.value_type).combine_chunks()
    return pa.chunked_array([c.dictionary[i : i + 1] for c in column.chunks for i in c.indices.to_pylist()])


def _is_bulky(column: pa.ChunkedArray) -> bool:
    """Whether a dictionary of strings would be large once it is decoded, as a book's notes are for each window."""
    size = sum(pc.sum(pc.binary_length(c.dictionary).take(c.indices)).as_py() or 0 for c in column.chunks)
    return bool(size > max(_COPIED_BYTES, _LONG_STRING * len(column)))


@contextmanager
def make_plan(batches: Iterable[Batch], per_token: bool) -> Iterator[Plan]:
    """Number the sequences and their rows.

    The user's columns of strings may be dictionaries without null indices.
    """
    with closing(Spool()) as spool:
        plan = Plan(spool, per_token, [], {})
        digests: dict[str, Any] = {}
        for ours, theirs in batches:
            if not len(ours):
                continue
            if not plan.sequences:
                plan.columns = free_names(list(theirs))
                plan.renamed = {old: new for old, new in zip(theirs, plan.columns, strict=True) if old != new}
            lists = {name: ours[name] for name in ours.column_names if name.startswith(token_field(""))}
            plan.token_columns = [token_column(name) for name in lists if name != POOLED]
            counts = np.asarray(ours["token_count"], np.int64)
            numbers = plan.sequences + np.arange(len(ours))
            first_rows = plan.tokens + np.cumsum(counts) - counts if per_token else numbers
            table = ours.append_column("sequence", [numbers]).append_column("first_row", [first_rows])
            table = table.select(SEQUENCE_FIELDS.names).cast(SEQUENCE_FIELDS)
            table = pa.table(
                [*table.columns, *theirs.values(), *lists.values()], [*table.column_names, *plan.columns, *lists]
            )
            for name, column in zip(table.column_names, table.columns, strict=True):
                digest = digests.setdefault(name, hashlib.sha256())
                for piece in _bytes_of(name, column):
                    digest.update(piece)
            if INPUT_ROW in ours.column_names:  # in no digest: a blank line more changes no value
                table = table.append_column(INPUT_ROW, ours[INPUT_ROW])
            spool.append(table)
            plan.sequences += len(ours)
            plan.tokens += int(counts.sum())
        plan.digests = {name: digest.hexdigest()[:16] for name, digest in digests.items()}
        yield plan


def free_names(names: list[str]) -> list[str]:
    """The names that the user's columns get in the store."""
    taken = {name.lower() for name in [*_RESERVED, *names]}
    free = []
    for name in names:
        if name.lower() in _RESERVED or name.lower().startswith(_RESERVED_STARTS):
            name = free_name(f"input_{name}", taken)
            taken.add(name.lower())
        free.append(name)
    return free


def _bytes_of(name: str, column: pa.ChunkedArray) -> Iterator[Any]:
    """What a column's digest is taken of. Fingerprints depend on it, so it never changes."""
    if name == "token_ids":  # `token_count` says where each list ends
        yield np.ascontiguousarray(column.combine_chunks().flatten(), "<i4").data
    elif pa.types.is_dictionary(column.type) and _is_bulky(column):
        for chunk in column.chunks:
            lines = [f"{value!a}\n".encode() for value in chunk.dictionary.to_pylist()]
            yield from map(lines.__getitem__, chunk.indices.to_pylist())
    else:
        yield lines_of(_decoded(column) if pa.types.is_dictionary(column.type) else column)
