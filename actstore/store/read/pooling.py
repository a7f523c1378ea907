"""Pooling: one row for each sequence, or for each of its turns, or for each document."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actstore.errors import UsageError, flag, listing
from actstore.stats import Flags, Floats, Integers
from actstore.store.format import index
from actstore.store.format.arrays import Values
from actstore.store.format.columns import how_to_get
from actstore.store.format.massive_tokens import massive_tallies
from actstore.store.read.left_out import DropFirst, DropMassive, keeps_massive, subtrahend_of
from actstore.store.read.pieces import Block, Piece, one_piece, pooled_counts
from actstore.store.read.row_columns import numbers
from actstore.store.read.stream import RowStep, Step, ValueStep
from actstore.vectors import Pool

DOCUMENT = "document"


@dataclass(frozen=True)
class Pooling(RowStep, ValueStep):
    """Makes one row of each group of tokens. A mean or a maximum leaves out the massive ones, unless all are."""

    order = 70
    dtype = np.float32
    pool: Pool
    per: str | None = None

    @property
    def moves_rows(self) -> bool:
        return self.per == DOCUMENT

    def added_to(self, steps: Sequence[Step]) -> list[Step]:
        return super().added_to([step for step in steps if not isinstance(step, DropMassive)])

    def facts(self) -> object:
        members = self.before.union.members
        versions = [member.versions(self.per) for member in members] if self.per else []
        return self.options(), versions

    def check(self) -> None:
        union = self.before.union
        union.require_rows()
        for dataset in union.datasets:
            stored = dataset.record.pooling
            if stored not in (None, "pooled", self.pool) or (stored and self.per not in (None, DOCUMENT)):
                wanted = flag("pool", self.pool) if self.per in (None, DOCUMENT) else flag("per", self.per)
                raise UsageError(
                    f"{dataset.name!r} was extracted with {flag('keep', dataset.record.keep)}, so it cannot give "
                    f"{wanted}. Extract it under another name with {flag('keep', 'all')}."
                )
        if self.per not in (None, DOCUMENT) and not union.is_token_column(self.per):
            step = how_to_get(self.per) or f" Choose {listing([DOCUMENT, *union.token_columns])}."
            raise UsageError(f"{union.name} has no column of tokens {self.per!r} to pool by.{step}")

    # Which rows

    def columns(self) -> Sequence[str]:
        return ["position", *([self.per] if self.per else [])]

    def count(self, before: Integers) -> Integers:
        if self.per:
            return super().count(before)
        union = self.before.union
        without_first = DropFirst() in self.before.steps
        is_whole = before == union.counts(without_first)
        return np.where(is_whole, union.counts(without_first, pooled=True), super().count(before))

    def pick(self, piece: Piece) -> Piece:
        # The samples of one prompt share a document, and each is one whole sequence.
        per = None if self.per == DOCUMENT and piece.dataset.record.settings.get("generate") else self.per
        if per == DOCUMENT:
            piece = self._with_whole_documents(piece)
            keys = _documents(piece)
        elif per:
            values = pa.chunked_array(piece.columns.column(per)).combine_chunks()
            codes = np.asarray(pc.dictionary_encode(values).indices.fill_null(-1), np.int64)
            keys = (piece.owners * (len(codes) + 1) + codes)[codes >= 0]
            piece = piece.keep(codes >= 0)
        elif piece.dataset.record.per_token:
            return dataclasses.replace(piece, pool=self.pool, groups=piece.first_rows[piece.owners])
        else:
            return piece
        _, firsts, group_of_row = np.unique(keys, return_index=True, return_inverse=True)
        return dataclasses.replace(piece, pool=self.pool, per=self.per, groups=piece.stored[firsts][group_of_row])

    def _with_whole_documents(self, piece: Piece) -> Piece:
        """A document goes to the first piece that has selected rows of it."""
        if not len(piece):
            return piece
        documents = _documents(piece)
        if any(map(len, self._neighbours(piece, documents[0], -1))):
            piece = piece.keep(documents != documents[0])
        return one_piece([piece, *self._neighbours(piece, documents[-1], 1)]) if len(piece) else piece

    def _neighbours(self, piece: Piece, document: int, step: int) -> Iterator[Piece]:
        """A document's selected rows in the parts before a piece, or in those after it."""
        dataset, member = piece.dataset, piece.member
        bounds = index.bounds(dataset, [DOCUMENT])
        part = piece.part - member.first_part + step
        while 0 <= part < dataset.record.parts:
            if bounds["sequences"][part].as_py():
                if bounds[f"{'low' if step > 0 else 'high'}.{DOCUMENT}"][part].as_py() != document:
                    return
                table = dataset.sequences(part, piece.sequences.column_names).select(piece.sequences.column_names)
                (other,) = self.before.picked(iter([Piece.whole(member, member.first_part + part, table)]))
                yield other.keep(_documents(other) == document)
            part += step

    # Their values

    @functools.cached_property
    def dropping(self) -> DropMassive | None:
        """The step that would leave out the same tokens, once it is told a hook."""
        steps = self.before.steps
        if self.pool == "last" or keeps_massive(steps):
            return None
        return DropMassive((), subtrahend_of(steps), before=self.before)

    def prepare(self, hooks: Sequence[str]) -> None:
        if self.dropping:
            self.dropping.massive.prepare(hooks)

    def change(self, blocks: Iterator[Block]) -> Iterator[Block]:
        held: dict[str, _Reduction] = {}  # by hook; a long group comes in several blocks
        for block in blocks:
            if not block.piece.is_averaged:
                yield from (held.pop(hook).block() for hook in list(held))
                yield block
                continue
            if block.hook in held and not held[block.hook].goes_on_in(block):
                yield held.pop(block.hook).block()
            if block.hook not in held:
                held[block.hook] = _Reduction(block, self.pool)
            held[block.hook].add(*self._weighted(block), block.piece.targets)
        yield from (reduction.block() for reduction in held.values())

    def _weighted(self, block: Block) -> tuple[Values, Floats | None, Flags]:
        """The rows, their weights, and which are massive. A stored mean weighs as much as its own tokens."""
        piece = block.piece
        if piece.dataset.record.pooling == "mean":
            counts = np.maximum(pooled_counts(piece.unpooled()), 1)
            ordinary = counts - massive_tallies(piece.dataset, block.hook, piece.stored)[:, 0]
            weights = np.where(ordinary > 0, ordinary, counts).astype(np.float64)
            return block.rows * weights[:, None], weights, ordinary == 0
        if self.dropping is None:
            return block.rows, None, np.zeros(len(block.rows), bool)
        return block.rows, None, self.dropping.massive.marks(piece, [block.hook])


class _Reduction:
    """The pooled rows of a block. Ordinary and massive tokens are reduced apart, since a group may be all massive."""

    def __init__(self, first: Block, pool: Pool) -> None:
        self._hook = first.hook
        self._piece = first.piece
        self._is_max = pool == "max"
        self._totals = np.full((2 * len(first.piece), first.rows.shape[1]), -np.inf if self._is_max else 0.0)
        self._counts = np.zeros(len(self._totals))

    def goes_on_in(self, block: Block) -> bool:
        assert self._piece.groups is not None
        assert block.piece.groups is not None
        return block.piece.dataset.name == self._piece.dataset.name and block.piece.groups[0] == self._piece.groups[0]

    def add(self, rows: Values, weights: Floats | None, massive: Flags, targets: Integers) -> None:
        combine = np.maximum if self._is_max else np.add
        slots = massive * len(self._piece) + targets
        self._counts += np.bincount(slots, weights, len(self._counts))
        starts = np.flatnonzero(np.diff(slots, prepend=-1))
        for slot, run in zip(slots[starts].tolist(), np.split(rows, starts[1:]), strict=True):
            combine(self._totals[slot], combine.reduce(run, axis=0, dtype=np.float64), out=self._totals[slot])

    def block(self) -> Block:
        count = len(self._piece)
        used = np.arange(count) + count * (self._counts[:count] == 0)
        rows = self._totals[used] if self._is_max else self._totals[used] / self._counts[used, None]
        return Block(self._hook, rows, self._piece)


def _documents(piece: Piece) -> Integers:
    return numbers(piece.sequences, DOCUMENT)[piece.owners]
