"""`select`, and the steps that its options ask for. A new step needs a class here, and an option of `select`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, cast

import numpy as np

from actstore.errors import UsageError, flag, message_of
from actstore.hooks import head_of
from actstore.options import ANY_STORE, PATH, Count, Layers, Names, Seed, checked, short_repr
from actstore.readouts import readout_of
from actstore.stats import Flags, Floats, Integers
from actstore.store.format import index
from actstore.store.read import judging
from actstore.store.read.heads import head_count
from actstore.store.read.left_out import DropFirst, KeepFirst, KeepMassive
from actstore.store.read.members import Member
from actstore.store.read.minus import Minus
from actstore.store.read.pieces import Block, Piece
from actstore.store.read.pooling import Pooling
from actstore.store.read.stream import UNKNOWN, RowStep, Step, Stream, ValueStep
from actstore.store.read.through import read_through
from actstore.vectors import Pool

if TYPE_CHECKING:
    from actstore.store.selection import Selection

_STORED_POOLS: dict[str, Pool] = {"last": "last", "mean": "mean", "pooled": "mean"}


@checked
def select(
    self: Selection,
    *,
    hooks: Names | None = None,
    layers: Layers | None = None,
    where: str | None = None,
    pool: Pool | None = None,
    per: str | None = None,
    keep_first: bool = False,
    keep_massive: bool = False,
    center_rows: bool = False,
    through: Annotated[Any, PATH] = None,
    minus: Annotated[Stream | None, ANY_STORE] = None,
    sample: Count | None = None,
    seed: Seed | None = None,
    name: str | None = None,
) -> Selection:
    """Return a narrower selection. Its rows are filtered, centred, read through, subtracted from, pooled and sampled.

    A later `select` keeps that order, except that a filter or a sample after a sample picks from that sample.

    Args:
        hooks: Use only these hooks: full names, globs, sites such as resid_post, or resid. Add :N to a per-head
            hook for one head, or :* for each head, as in "blocks.*.attn.hook_z:*". Default: all that are stored.
        layers: Use only these layers, as in 0-3,7.
        where: Use only the rows that pass this DuckDB condition. It can name your own columns, and position,
            from_end, token, token_id, char_start, char_end, role, turn, message_part, generated, loss, sequence,
            document, text and dataset.
        pool: Reduce each sequence to one vector: its last token, the mean over its tokens, or the largest value of
            each coordinate. Where rows are scored, max takes the largest of the tokens' scores.
        per: Pool into a row for each sequence and each value of this column of tokens, such as turn. Tokens that have
            no value there are left out. With document, the sequences of a split text are joined.
        keep_first: Keep the rows at position 0, which analyses, pooling, scores and batches otherwise leave out. It
            keeps massive rows too.
        keep_massive: Keep the rows of the residual stream that are over 5 times as long as the median row. They are
            otherwise left out wherever position 0 is.
        center_rows: Subtract from each row the mean of its own coordinates, as TransformerLens does.
        through: Replace each row by a function of it: logits for the logit lens, a lens file, or a sparse autoencoder
            (SAE) by its folder or by SAELens's RELEASE:ID. An SAE that names its hook selects it. In Python, also a
            vector, an object with `encode`, or any function from a (rows, width) tensor to another.
        minus: Subtract the same token's row in this dataset, as a rule another model's. On the command line, the
            options that pick hooks and change values apply to both datasets.
        sample: Draw at most this many rows of each dataset at random. They keep their order.
        name: The name that results give the selection. Default: the dataset's name, with the filters.
    """
    steps: list[Step] = []
    if where is not None:
        steps.append(Filter(where))
    if keep_first:
        steps.append(KeepFirst())
    if keep_massive:
        steps.append(KeepMassive())
    if center_rows:
        steps.append(CenterRows())
    if pool is not None or per is not None:
        steps += [DropFirst(), _pooling(self, pool, per)]
    if sample is not None or seed is not None:
        steps.append(Sample(sample, seed))
    menu = dataclasses.replace(self.union.menu(self.hooks), heads=functools.partial(head_count, self.union.first))
    picked = menu.pick(hooks, layers)
    if self.readout and any(head_of(hook) is not None and hook not in self.hooks for hook in picked):
        raise UsageError(f"What a readout gives has no heads. Pick the head before {flag('through')}.")
    named = name or (self.name if where is None else f"{self.name}[{where}]")
    selection = dataclasses.replace(self.then(*steps).alone(*picked), name=named)
    if through is not None:
        readout = readout_of(through, self.model)
        if readout.hooks and len(readout.hooks) == 1 and hooks is None:
            with contextlib.suppress(UsageError):  # it may be a head, or go by the next block's number
                selection = selection.alone(*menu.pick(readout.hooks, layers))
        selection = read_through(selection, readout, were_named=hooks is not None)
    return selection if minus is None else selection.then(Minus.of(selection, _as_selection(minus)))


def _as_selection(minus: Any) -> Selection:
    if not isinstance(minus, Stream):
        raise UsageError(f"{flag('minus')} takes a selection, not {short_repr(minus)}. Pass store['NAME'].")
    return cast("Selection", minus)


def _pooling(selection: Selection, pool: Pool | None, per: str | None) -> Pooling:
    """What is not given stays as it was, in the selection or in the store."""
    pool = pool or selection.view.pool or _STORED_POOLS.get(selection.record.keep)
    if pool is None:
        raise UsageError(f"{flag('per')} says which tokens to pool. Add {flag('pool')}, as in {flag('pool', 'mean')}.")
    return Pooling(pool, per or selection.view.per)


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

        parts = member.dataset.record.parts
        if parts == 1 or self.before.moves_rows:  # then a piece may hold other parts' rows
            return np.ones(parts, bool), np.zeros(parts, bool)
        as_stored = [name for name in self.names if name not in member.types]
        judged = outcomes(self.where, index.bounds(member.dataset, as_stored))
        return judged.true, judged.true & judged.certain

    def count(self, before: Integers) -> Integers:
        some, every = self._outlook
        return np.where(every, before, super().count(before * some))

    def pick(self, piece: Piece) -> Piece:
        return next(self.pick_each(iter([piece])))

    def pick_each(self, pieces: Iterator[Piece]) -> Iterator[Piece]:
        for some in judging.batched(pieces, self.names):
            is_open = [len(piece) and not self._outlook[1][piece.part] for piece in some]
            judged = list(itertools.compress(some, is_open))
            marks = iter(judging.passing(judged, self.where, self.names) if judged else ())
            yield from (
                piece.keep_stored(next(marks)) if own else piece for piece, own in zip(some, is_open, strict=True)
            )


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
class Scored(ValueStep):
    """Replaces each row by its score."""

    order = 75
    score: Callable[[str, Floats], Floats]  # of a hook's rows

    def added_to(self, steps: Sequence[Step]) -> list[Step]:
        """Where a maximum is taken, it is that of the tokens' scores."""
        for place, step in enumerate(steps):
            if isinstance(step, Pooling) and step.pool == "max":
                return [*steps[:place], self, *steps[place:]]
        return self.placed_in(steps)

    def options(self) -> dict[str, Any]:
        return {}

    def facts(self) -> None:
        return None

    def width(self, hook: str) -> int:
        return 1

    def change(self, blocks: Iterator[Block]) -> Iterator[Block]:
        return (dataclasses.replace(block, rows=self.score(block.hook, block.rows)[:, None]) for block in blocks)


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
        if self.before.moves_rows:
            return super().count(before)
        starts = np.append(0, np.cumsum(self.before.union.counts()))
        return np.where(np.diff(np.searchsorted(self._sorted, starts)), UNKNOWN, 0)

    def pick(self, piece: Piece) -> Piece:
        rows = piece.row_numbers
        return piece.keep(np.searchsorted(self._sorted, rows, "right") > np.searchsorted(self._sorted, rows))
