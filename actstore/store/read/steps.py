"""`select`, and the steps that its options ask for. A new step needs a class here, and an option of `select`."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from actstore.errors import UsageError, flag, message_of
from actstore.options import Count, Layers, Names, Seed, checked
from actstore.stats import Flags, Integers
from actstore.store.format import index
from actstore.store.read.members import Member
from actstore.store.read.pieces import Block, Piece
from actstore.store.read.stream import UNKNOWN, RowStep, Step, ValueStep
from actstore.vectors import Pool

if TYPE_CHECKING:
    from actstore.store.selection import Selection


@checked
def select(
    self: Selection,
    *,
    hooks: Names | None = None,
    layers: Layers | None = None,
    where: str | None = None,
    pool: Pool | None = None,
    keep_first: bool = False,
    center_rows: bool = False,
    sample: Count | None = None,
    seed: Seed | None = None,
    name: str | None = None,
) -> Selection:
    """Return a narrower selection. Rows are filtered, centred, pooled and sampled, in that order.

    A later `select` keeps that order, except that a filter or a sample after a sample picks from that sample.

    Args:
        hooks: Use only these hooks: full names, globs, sites such as resid_post, or resid. Default: all that
            are stored.
        layers: Use only these layers, as in 0-3,7.
        where: Use only the rows that pass this DuckDB condition. It can name your own columns, and position,
            from_end, token, token_id, char_start, char_end, role, turn, loss, sequence, document, text and dataset.
        pool: Reduce each sequence to one vector: its last token, or the mean over its tokens.
        keep_first: Keep the rows at position 0, which analyses, pooling, scores and batches otherwise leave out.
        center_rows: Subtract from each row the mean of its own coordinates, as TransformerLens does.
        sample: Draw at most this many rows of each dataset at random. They keep their order.
        name: The name that results give the selection. Default: the dataset's name, with the filters.
    """
    steps: list[Step] = []
    if where is not None:
        steps.append(Filter(where))
    if keep_first:
        steps.append(KeepFirst())
    if center_rows:
        steps.append(CenterRows())
    if pool is not None:
        steps += [DropFirst(), Pooling(pool)]
    if sample is not None or seed is not None:
        steps.append(Sample(sample, seed))
    picked = self.union.menu(self.hooks).pick(hooks, layers)
    named = name or (self.name if where is None else f"{self.name}[{where}]")
    return dataclasses.replace(self.then(*steps), hooks=tuple(picked), name=named)


@dataclass(frozen=True)
class DropFirst(RowStep):
    """Leaves out position 0. Analyses, scores and batches add this step, and so does pooling."""

    order = 10
    drop_first: bool = True

    def added_to(self, steps: Sequence[Step]) -> list[Step]:
        return list(steps) if KeepFirst() in steps else super().added_to(steps)

    def count(self, before: Integers) -> Integers:
        return self.before.union.counts(without_first=True)

    def pick(self, piece: Piece) -> Piece:
        record = piece.dataset.record
        if not record.has_position_zero:
            return piece
        if not record.per_token:
            return piece.keep(piece.positions != 0)
        marks = np.ones(len(piece), bool)  # this is the first step, so the piece has all of its sequences' rows
        marks[piece.first_rows - piece.first_rows[:1]] = False
        return piece.keep(marks)


@dataclass(frozen=True)
class KeepFirst(Step):
    """Stands in the place of `DropFirst`, and keeps it out."""

    order = DropFirst.order
    keep_first: bool = True

    def added_to(self, steps: Sequence[Step]) -> list[Step]:
        return super().added_to([step for step in steps if not isinstance(step, DropFirst)])

    def check(self) -> None:
        for dataset in self.before.union.datasets:
            if dataset.record.pooling == "mean" and not dataset.record.mean_has_first:
                raise UsageError(
                    f"The means of {dataset.name!r} were taken without position 0. Drop {flag('keep_first', True)}, "
                    f"or extract it under another name with {flag('keep_first', True)}."
                )


@dataclass(frozen=True)
class Filter(RowStep):
    """Keeps the stored rows that pass a condition. A pooled row is then made of those of its tokens that pass."""

    order = 20
    where: str

    def added_to(self, steps: Sequence[Step]) -> list[Step]:
        is_sampled = any(isinstance(step, Sample) and step.sample for step in steps)
        return [*steps, self] if is_sampled else self.placed_in(steps)

    @functools.cached_property
    def names(self) -> list[str]:
        """The columns that the condition names."""
        from actstore.store.read.filters import columns_of  # DuckDB is slow to import

        union = self.before.union
        try:
            return columns_of(self.where, list(dict.fromkeys([*union.columns, "dataset"])))
        except UsageError as error:
            raise UsageError(f"{union.name}: {message_of(error)}") from None

    def columns(self) -> Sequence[str]:
        return ["sequence", *self.names]

    def check(self) -> None:
        union = self.before.union
        union.require_rows()
        for piece in union.pieces(self.columns(), [member.first_part for member in union.members]):
            try:
                piece.columns.passing(self.where, self.names)
            except UsageError as error:
                raise UsageError(f"{piece.dataset.name}: {message_of(error)}") from None

    def facts(self) -> object:
        """A column also depends on its latest annotation, and on its type in the other datasets of a union."""
        members = self.before.union.members
        return self.where, [member.versions(name) for member in members for name in self.names]

    @functools.cached_property
    def _outlook(self) -> tuple[Flags, Flags]:
        """For each part, whether some of its rows may pass, and whether all do."""
        some, every = zip(*map(self._outlook_of, self.before.union.members), strict=True)
        return np.concatenate(some), np.concatenate(every)

    def _outlook_of(self, member: Member) -> tuple[Flags, Flags]:
        from actstore.store.read.pruning import outcomes

        if member.dataset.record.parts == 1:
            return np.array([True]), np.array([False])
        as_stored = [name for name in self.names if name not in member.types]
        judged = outcomes(self.where, index.bounds(member.dataset, as_stored))
        return judged.true, judged.true & judged.certain

    def count(self, before: Integers) -> Integers:
        some, every = self._outlook
        return np.where(every, before, super().count(before * some))

    def pick(self, piece: Piece) -> Piece:
        if self._outlook[1][piece.part] or not len(piece):
            return piece
        return piece.keep_stored(piece.unpooled().columns.passing(self.where, self.names))


@dataclass(frozen=True)
class CenterRows(ValueStep):
    """Subtracts from each row the mean of its own coordinates."""

    order = 40
    center_rows: bool = True

    def change(self, blocks: Iterator[Block]) -> Iterator[Block]:
        for block in blocks:
            np.subtract(block.rows, block.rows.mean(axis=1, keepdims=True), out=block.rows)
            yield block


@dataclass(frozen=True)
class Pooling(RowStep, ValueStep):
    """Makes one row of each sequence's tokens."""

    order = 70
    dtype = np.float32
    pool: Pool

    def check(self) -> None:
        self.before.union.require_rows()
        for dataset in self.before.union.datasets:
            if dataset.record.pooling not in (None, "pooled", self.pool):
                raise UsageError(
                    f"{dataset.name!r} was extracted with {flag('keep', dataset.record.keep)}, so it cannot give "
                    f"{flag('pool', self.pool)}. Extract it under another name with {flag('keep', 'all')}."
                )

    def count(self, before: Integers) -> Integers:
        union = self.before.union
        without_first = DropFirst() in self.before.steps
        is_whole = before == union.counts(without_first)
        return np.where(is_whole, union.counts(without_first, pooled=True), super().count(before))

    def pick(self, piece: Piece) -> Piece:
        if not piece.dataset.record.per_token:
            return piece
        return dataclasses.replace(piece, pool=self.pool, groups=piece.first_rows[piece.owners])

    def change(self, blocks: Iterator[Block]) -> Iterator[Block]:
        def first_row(block: Block) -> object:
            """The blocks of one long sequence share this."""
            groups = block.piece.groups
            return object() if groups is None else (block.hook, block.piece.dataset.name, groups[0])

        for _, fragments in itertools.groupby(blocks, first_row):
            yield self._pooled(fragments)

    def _pooled(self, fragments: Iterator[Block]) -> Block:
        first = next(fragments)
        if not first.piece.is_averaged:
            return first
        counts = np.bincount(first.piece.targets)
        groups = np.split(first.rows, np.cumsum(counts[:-1]))
        totals = np.stack([group.sum(axis=0, dtype=np.float64) for group in groups])
        for block in fragments:
            totals += block.rows.sum(axis=0, dtype=np.float64)
            counts += len(block.rows)
        return dataclasses.replace(first, rows=totals / counts[:, None])


@dataclass(frozen=True)
class Sample(RowStep):
    """Draws rows at random. With a seed alone, it keeps the seed for a sample that is asked for later."""

    order = 80
    numbers_rows = True
    sample: int | None
    seed: int | None

    def added_to(self, steps: Sequence[Step]) -> list[Step]:
        places = [number for number, step in enumerate(steps) if isinstance(step, Sample)]
        if not places:
            return self.placed_in(steps)
        last = steps[places[-1]]
        assert isinstance(last, Sample)
        completed = Sample(self.sample or last.sample, last.seed if self.seed is None else self.seed)
        if self.sample and last.sample:
            return [*steps, completed]
        return [completed if step is last else step for step in steps]

    def options(self) -> dict[str, Any]:
        return {"sample": self.sample, "seed": self.seed or 0}

    def check(self) -> None:
        if self.sample:
            self.before.union.require_rows()

    def columns(self) -> Sequence[str]:
        return []

    @functools.cached_property
    def _drawn(self) -> tuple[Integers, Integers] | None:
        """The index of each drawn row in its piece, and where each part's begin among those. None if all are drawn."""
        if self.sample is None or self.sample >= (total := len(self.before)):
            return None
        drawn = np.sort(np.random.default_rng(self.seed or 0).choice(total, self.sample, replace=False, shuffle=False))
        starts = np.append(0, np.cumsum(self.before.counts()))
        bounds = np.searchsorted(drawn, starts)
        return drawn - np.repeat(starts[:-1], np.diff(bounds)), bounds

    def count(self, before: Integers) -> Integers:
        return before if self._drawn is None else np.diff(self._drawn[1])

    def pick(self, piece: Piece) -> Piece:
        if self._drawn is None:
            return piece
        indices, bounds = self._drawn
        return piece.take(indices[bounds[piece.part] : bounds[piece.part + 1]])


@dataclass(frozen=True)
class Only(RowStep):
    """Keeps the rows that have these `row_numbers`, such as those that a scan found to score highest."""

    order = 90
    numbers_rows = True
    numbers: tuple[int, ...]

    def added_to(self, steps: Sequence[Step]) -> list[Step]:
        return [*steps, self]

    def columns(self) -> Sequence[str]:
        return []

    @functools.cached_property
    def _sorted(self) -> Integers:
        return np.unique(np.array(self.numbers, np.int64))

    def count(self, before: Integers) -> Integers:
        starts = np.append(0, np.cumsum(self.before.union.counts()))
        return np.where(np.diff(np.searchsorted(self._sorted, starts)), UNKNOWN, 0)

    def pick(self, piece: Piece) -> Piece:
        rows = piece.row_numbers
        return piece.keep(np.searchsorted(self._sorted, rows, "right") > np.searchsorted(self._sorted, rows))
