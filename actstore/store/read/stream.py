"""The one way through a store. Arrays, tables, batches and scans all come from a stream.

A stream starts from every stored row of a union, a piece for each part. Its steps first pick rows from each piece.
The values of the rows that are left are then read as blocks, which the steps may change. So counting and sampling
read no values, and a part that no step can pass is not read at all.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self, cast

import numpy as np
from numpy.typing import DTypeLike

from actstore.hooks import stored_hook
from actstore.stats import Integers
from actstore.store.format.arrays import Read, Values, read_all, refusing_overflow
from actstore.store.read.heads import by_head, columns_at
from actstore.store.read.pieces import Block, Piece, joined
from actstore.store.read.unions import Union

BLOCK_VALUES = 3 << 20  # 4,096 rows of width 768: enough for a fast Gram product, and 24 MB in float64
_FEWEST_WIDENED_ROWS = 384  # with fewer, a wide readout would spend its time fetching its weights
UNKNOWN = -1  # as a part's count of rows: its piece must be read to tell


@dataclass(frozen=True)
class Step:
    """One step of a selection. Its fields say what was asked for, and `before` is the stream that it works on."""

    order: ClassVar[int]  # steps run from the lowest to the highest
    numbers_rows: ClassVar[bool] = False  # whether it depends on how many rows the earlier datasets of a union have
    before: Stream = field(default=cast(Any, None), compare=False, repr=False, kw_only=True)

    def options(self) -> dict[str, Any]:
        """The options of `select` that ask for this step."""
        return {one.name: getattr(self, one.name) for one in dataclasses.fields(self) if one.compare}

    def facts(self) -> object:
        """All that its outcome depends on besides the stored rows, as JSON. None keeps results out of the cache."""
        return self.options()

    def added_to(self, steps: Sequence[Step]) -> list[Step]:
        """These steps with this one in its place, instead of any other of its kind."""
        return self.placed_in([step for step in steps if type(step) is not type(self)])

    def placed_in(self, steps: Sequence[Step]) -> list[Step]:
        place = next((number for number, step in enumerate(steps) if step.order > self.order), len(steps))
        return [*steps[:place], self, *steps[place:]]

    def check(self) -> None:
        """Refuse what the datasets cannot give, so that a mistake shows at once."""

    def prepare(self, hooks: Sequence[str]) -> None:
        """Work out now what each worker of a scan would otherwise work out again."""


@dataclass(frozen=True)
class RowStep(Step):
    """A step that decides which rows there are, without their values."""

    @property
    def moves_rows(self) -> bool:
        """Whether a piece can gain rows from the parts after its own."""
        return False

    def columns(self) -> Sequence[str]:
        """The columns that `pick` reads."""
        return ["position"]

    def pick(self, piece: Piece) -> Piece:
        raise NotImplementedError

    def pick_each(self, pieces: Iterator[Piece]) -> Iterator[Piece]:
        """`pick` of each piece, in order. A step may work on several at once."""
        return map(self.pick, pieces)

    def count(self, before: Integers) -> Integers:
        """The rows that `pick` leaves in each part, as far as the index tells. The others are UNKNOWN."""
        return np.where(before == 0, 0, UNKNOWN)

    @functools.cached_property
    def known_counts(self) -> Integers:
        return np.array(self.count(self.before.known_counts()))

    def __getstate__(self) -> dict[str, Any]:
        """A worker is told which parts to read, so it needs no counts."""
        return {name: value for name, value in vars(self).items() if name != "known_counts"}


@dataclass(frozen=True)
class ValueStep(Step):
    """A step that changes the values of rows."""

    dtype: ClassVar[DTypeLike] = np.float64  # the narrowest type that it can be given

    def change(self, blocks: Iterator[Block]) -> Iterator[Block]:
        """It may change a block's values in place."""
        raise NotImplementedError

    def width(self, hook: str) -> int:
        return self.before.width(hook)


@dataclass(frozen=True, eq=False)
class Stream:
    union: Union
    steps: tuple[Step, ...]

    def then(self, *steps: Step) -> Self:
        """With more steps, each in its place in the order."""
        return self.with_steps(functools.reduce(lambda some, step: step.added_to(some), steps, list(self.steps)))

    def with_steps(self, steps: Iterable[Step]) -> Self:
        """With just these steps. One that still follows the same steps keeps what it has worked out."""
        bound: tuple[Step, ...] = ()
        for step in steps:
            if step.before is None or step.before.union is not self.union or step.before.steps != bound:
                step = dataclasses.replace(step, before=Stream(self.union, bound))
                step.check()
            bound += (step,)
        return dataclasses.replace(self, steps=bound)

    @property
    def _row_steps(self) -> list[RowStep]:
        return [step for step in self.steps if isinstance(step, RowStep)]

    @property
    def value_steps(self) -> list[ValueStep]:
        return [step for step in self.steps if isinstance(step, ValueStep)]

    def prepare(self, hooks: Sequence[str]) -> None:
        for step in self.steps:
            step.prepare(hooks)

    # Which rows

    @property
    def moves_rows(self) -> bool:
        return any(step.moves_rows for step in self._row_steps)

    def known_counts(self) -> Integers:
        """The rows in each part's piece, or UNKNOWN."""
        return self._row_steps[-1].known_counts if self._row_steps else self.union.counts()

    def counts(self, parts: Integers | None = None) -> Integers:
        """The rows in each part's piece. It reads the tables of those of the parts that the index cannot decide."""
        counts = self.known_counts()
        unknown = np.flatnonzero(counts == UNKNOWN)
        pieces = self._whole_pieces((), (unknown if parts is None else np.intersect1d(unknown, parts)).tolist())
        for step in self._row_steps:
            pieces = _counted(step.pick_each(pieces), step.known_counts)
        collections.deque(pieces, maxlen=0)
        return counts

    def __len__(self) -> int:
        return int(self.counts().sum()) if self._row_steps else self.union.record.rows

    def parts(self) -> list[int]:
        """The parts whose pieces may hold rows."""
        return np.flatnonzero(self.known_counts()).tolist()

    def all_pieces(self, columns: Sequence[str], parts: Sequence[int]) -> Iterator[Piece]:
        """The piece of each of these parts, even if it is empty."""
        return self.picked(self._whole_pieces(columns, parts))

    def _whole_pieces(self, columns: Sequence[str], parts: Sequence[int]) -> Iterator[Piece]:
        return self.union.pieces([*columns, *(name for step in self._row_steps for name in step.columns())], parts)

    def picked(self, whole: Iterator[Piece]) -> Iterator[Piece]:
        """What the steps leave of each of these pieces, which have all the rows of their parts."""
        return functools.reduce(lambda some, step: step.pick_each(some), self._row_steps, whole)

    def pieces(self, columns: Sequence[str] = (), parts: Sequence[int] | None = None) -> Iterator[Piece]:
        """The pieces that hold rows, in order, able to give the named columns. Their reads overlap."""
        self.union.require_rows()
        return filter(len, self.all_pieces(columns, self.parts() if parts is None else parts))

    # Their values

    def width(self, hook: str) -> int:
        if self.value_steps:
            return self.value_steps[-1].width(hook)
        columns = columns_at(self.union.first, hook)
        return int(columns.stop - columns.start)

    def _widths(self, hook: str) -> list[int]:
        return [1, *(step.width(hook) for step in self.value_steps)]

    def blocks(self, hooks: Sequence[str], pieces: Iterable[Piece], dtype: DTypeLike = np.float64) -> Iterator[Block]:
        """The values of these pieces. The blocks of each hook come in the order of the rows."""
        stored = self._stored_blocks(hooks, pieces, self.working_dtype(dtype))
        return self.changed(stored, dtype)

    def working_dtype(self, dtype: DTypeLike) -> np.dtype[Any]:
        """The type in which the steps are given the stored values, on their way to `dtype`."""
        return np.result_type(dtype, *(step.dtype for step in self.value_steps))

    def changed(self, blocks: Iterator[Block], dtype: DTypeLike) -> Iterator[Block]:
        """Blocks of stored values, after every step."""
        for step in self.value_steps:
            blocks = step.change(blocks)
        for block in blocks:
            with refusing_overflow():
                rows = block.rows.astype(dtype, copy=False)
            yield dataclasses.replace(block, rows=rows)

    def _stored_blocks(self, hooks: Sequence[str], pieces: Iterable[Piece], dtype: DTypeLike) -> Iterator[Block]:
        """A layer is read once for all its heads."""
        first = self.union.first
        widest = {stored_hook(hook): max(first.width(stored_hook(hook)), *self._widths(hook)) for hook in hooks}
        fewest = {hook: min(BLOCK_VALUES // first.width(hook), _FEWEST_WIDENED_ROWS) for hook in widest}
        sizes = {hook: max(BLOCK_VALUES // widest[hook], fewest[hook], 1) for hook in widest}
        arrays = {hook: self.union.arrays(hook) for hook in widest}
        reads = (
            Read(arrays[hook][piece.dataset.name], some.stored, dtype, (hook, some))
            for piece in joined(piece.needed() for piece in pieces)
            for hook in widest
            for some in piece.cut(sizes[hook])
        )
        blocks = (Block(hook, values, piece) for (hook, piece), values in read_all(self.union.storage, reads))
        return by_head(blocks, first, hooks)

    def fill(self, hook: str, pieces: Iterable[Piece], out: Values) -> None:
        """Put the values of these pieces into `out`."""
        done = 0

        def next_rows(count: int) -> Values:
            nonlocal done
            done += count
            return out[done - count : done]

        if self.value_steps or hook != stored_hook(hook):
            for block in self.blocks([hook], pieces, out.dtype):
                next_rows(len(block.rows))[...] = block.rows
            return
        arrays = self.union.arrays(hook)
        reads = (Read(arrays[one.dataset.name], one.stored, next_rows(len(one)), None) for one in joined(pieces))
        for _ in read_all(self.union.storage, reads):
            pass

    def values_by_hook(self, hooks: Sequence[str], pieces: Iterable[Piece], dtype: DTypeLike) -> dict[str, Values]:
        """The values of a few pieces at several hooks. A layer is read once for all its heads."""
        blocks: dict[str, list[Values]] = {hook: [] for hook in hooks}
        for block in self.blocks(hooks, pieces, dtype) if hooks else ():
            blocks[block.hook].append(block.rows)
        return {hook: np.concatenate(blocks.pop(hook)) for hook in list(blocks)}

    def values(self, hook: str, pieces: Iterable[Piece], dtype: DTypeLike) -> Values:
        """The values of a few pieces, as one array."""
        held = list(pieces)
        out = np.empty((sum(map(len, held)), self.width(hook)), dtype)
        self.fill(hook, held, out)
        return out


def _counted(pieces: Iterator[Piece], counts: Integers) -> Iterator[Piece]:
    for piece in pieces:
        counts[piece.part] = len(piece)
        yield piece
