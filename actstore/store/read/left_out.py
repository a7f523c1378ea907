"""The rows that analyses leave out: position 0 and massive rows. These attention sinks would decide a result."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, cast

import numpy as np

from actstore.errors import UsageError, flag
from actstore.hooks import canonical, describe_hooks, is_residual
from actstore.notes import note
from actstore.stats import MASSIVE_RATIO, Flags, Integers
from actstore.store.format import index
from actstore.store.format.dataset import Dataset
from actstore.store.format.lengths import SAMPLE_ROWS, long_rows, median_of, row_lengths
from actstore.store.read.members import Member
from actstore.store.read.pieces import Piece
from actstore.store.read.stream import UNKNOWN, RowStep, Step, Stream

# After a filter, the median is taken over whole pieces, which are drawn in a fixed order.
_SAMPLE_PIECES = 8
_MOST_SAMPLE_PIECES = 512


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
class KeepMassive(Step):
    """Stands in the place of `DropMassive`, and keeps it out."""

    order = 30
    keep_massive: bool = True

    def added_to(self, steps: Sequence[Step]) -> list[Step]:
        return super().added_to([step for step in steps if not isinstance(step, DropMassive)])

    def check(self) -> None:
        for dataset in self.before.union.datasets:
            if dataset.record.pooling == "mean" and any(extraction.cutoffs for extraction in dataset.extractions):
                raise UsageError(
                    f"The means of {dataset.name!r} were taken without massive rows. Drop "
                    f"{flag('keep_massive', True)}, or extract it under another name with {flag('keep_massive', True)}."
                )


@dataclass(frozen=True)
class KeepFirst(Step):
    """Stands in the place of `DropFirst`, and keeps both it and `DropMassive` out."""

    order = DropFirst.order
    keep_first: bool = True

    def added_to(self, steps: Sequence[Step]) -> list[Step]:
        return super().added_to([step for step in steps if not isinstance(step, DropFirst | DropMassive)])

    def check(self) -> None:
        for dataset in self.before.union.datasets:
            if dataset.record.pooling == "mean" and not dataset.record.mean_has_first:
                raise UsageError(
                    f"The means of {dataset.name!r} were taken without position 0. Drop {flag('keep_first', True)}, "
                    f"or extract it under another name with {flag('keep_first', True)}."
                )


def keeps_massive(steps: Sequence[Step]) -> bool:
    return any(isinstance(step, KeepFirst | KeepMassive) for step in steps)


@dataclass(frozen=True)
class _Massive:
    """The massive rows of one dataset at one hook."""

    cutoff: float
    parts: Flags  # of the dataset, those whose shards may hold some


class Subtrahend(Protocol):
    def twin(self, member: Member, hook: str) -> tuple[Dataset, str]:
        """Where the rows lie that are subtracted from a dataset's at a hook."""

    def facts(self) -> object: ...


def subtrahend_of(steps: Sequence[Step]) -> Subtrahend | None:
    return next((cast(Subtrahend, step) for step in steps if hasattr(step, "twin")), None)


@dataclass(frozen=True, eq=False)
class MassiveRows:
    """Finds the rows of a stream that are far longer than the median of their dataset's rows in it."""

    stream: Stream
    subtrahend: Subtrahend | None = None  # a token is also massive if its row there is
    _known: dict[tuple[str, str, str], _Massive] = field(default_factory=dict)  # by store, dataset and hook
    _samples: dict[str, Integers] = field(default_factory=dict)  # by dataset, the rows that every hook's median is of

    def __getstate__(self) -> dict[str, Any]:
        """A worker is sent the cutoffs, so it needs no samples."""
        return {**vars(self), "_samples": {}}

    def prepare(self, hooks: Sequence[str]) -> None:
        """Find the cutoffs at these hooks, so that each worker need not."""
        for member in self.stream.union.members:
            self._sides(member, hooks)

    def marks(self, piece: Piece, hooks: Sequence[str]) -> Flags:
        """Which of a piece's stored rows are massive at any of these hooks."""
        marks = np.zeros(len(piece.stored), bool)
        for dataset, massive in self._sides(piece.member, hooks) if len(marks) else ():
            first, last = piece.stored[[0, -1]] // dataset.record.shard_rows
            if some := [hook for hook in massive if massive[hook].parts[first : last + 1].any()]:
                for hook, lengths in row_lengths(dataset, some, piece.stored).items():
                    marks |= lengths > massive[hook].cutoff
        return marks

    def counts(self, hooks: Sequence[str]) -> Integers:
        """For each part, how many of all the rows after position 0 in its piece are massive, or else UNKNOWN."""
        counts = np.zeros(len(self.stream.union.counts()), np.int64)
        for member in self.stream.union.members:
            starts = index.row_starts(member.dataset)
            listed = np.zeros(0, np.int64)
            is_unlisted = np.zeros(len(starts) - 1, bool)
            for dataset, massive in self._sides(member, hooks):
                for hook, long in long_rows(dataset, list(massive)).items():
                    listed = np.union1d(listed, long.rows[long.lengths > massive[hook].cutoff])
                    is_unlisted |= _reaching(long.floors > massive[hook].cutoff, starts, dataset.record.shard_rows)
            counts[member.parts] = np.where(is_unlisted, UNKNOWN, np.diff(np.searchsorted(listed, starts)))
        return counts

    def _sides(self, member: Member, hooks: Sequence[str]) -> list[tuple[Dataset, dict[str, _Massive]]]:
        if member.dataset.record.keep != "all":
            return []
        sides = [(member.dataset, list(hooks))]
        if self.subtrahend is not None:
            twins = [self.subtrahend.twin(member, hook) for hook in hooks]
            sides.append((twins[0][0], [hook for _, hook in twins]))
        return [(dataset, self._at(member, dataset, list(filter(is_residual, some)))) for dataset, some in sides]

    def _at(self, member: Member, dataset: Dataset, hooks: Sequence[str]) -> dict[str, _Massive]:
        place = dataset.storage.location, dataset.name
        if missing := [hook for hook in hooks if (*place, hook) not in self._known]:
            by_hook = long_rows(dataset, missing)
            medians = {hook: long.median for hook, long in by_hook.items()}
            if any(isinstance(step, RowStep) and step != DropFirst() for step in self.stream.steps):
                if member.dataset.name not in self._samples:
                    self._samples[member.dataset.name] = self._sample(member)
                sample = row_lengths(dataset, missing, self._samples[member.dataset.name])
                medians = {hook: median_of(lengths) for hook, lengths in sample.items()}
            for hook, median in medians.items():
                cutoff = MASSIVE_RATIO * median or np.inf  # if most rows are zero, there is no usual length
                long = by_hook[hook]
                parts = long.floors > cutoff
                parts[long.rows[long.lengths > cutoff] // dataset.record.shard_rows] = True
                self._known[*place, hook] = _Massive(cutoff, parts)
        return {hook: self._known[*place, hook] for hook in hooks}

    def _sample(self, member: Member) -> Integers:
        order = member.first_part + np.random.default_rng(0).permutation(member.dataset.record.parts)
        sample = [np.zeros(0, np.int64)]
        count = 0
        for piece in self.stream.pieces(parts=order[self.stream.known_counts()[order] != 0].tolist()):
            sample.append(piece.stored)
            count += len(piece.stored)
            if (count >= SAMPLE_ROWS and len(sample) > _SAMPLE_PIECES) or len(sample) > _MOST_SAMPLE_PIECES:
                break
        return np.sort(np.concatenate(sample))


def _reaching(shards: Flags, starts: Integers, shard_rows: int) -> Flags:
    """Which pieces, given by the rows where they start, have a row in a marked shard."""
    before = np.append(0, np.cumsum(shards))
    return np.asarray(
        (before[-(-starts[1:] // shard_rows)] > before[starts[:-1] // shard_rows]) & (np.diff(starts) > 0)
    )


@dataclass(frozen=True)
class DropMassive(RowStep):
    """Leaves out the tokens whose rows are massive at any of some hooks. Pooling sees to its own tokens."""

    order = KeepMassive.order
    hooks: tuple[str, ...]
    subtrahend: Subtrahend | None = None

    def added_to(self, steps: Sequence[Step]) -> list[Step]:
        if keeps_massive(steps) or any("pool" in step.options() for step in steps):
            return list(steps)
        return list(steps) if self in steps else super().added_to(steps)

    def options(self) -> dict[str, Any]:
        return {"drop_massive": True}

    def facts(self) -> object:
        hooks = sorted(canonical(hook) for hook in self.hooks if is_residual(hook))
        if self.subtrahend is None:
            return hooks
        return (theirs := self.subtrahend.facts()) and (hooks, theirs)

    @functools.cached_property
    def massive(self) -> MassiveRows:
        return MassiveRows(self.before, self.subtrahend)

    def at(self, hooks: Sequence[str]) -> DropMassive:
        """The same step for other hooks. It keeps the cutoffs that have been found."""
        if tuple(hooks) == self.hooks:
            return self
        other = dataclasses.replace(self, hooks=tuple(hooks))
        vars(other)["massive"] = self.massive
        return other

    def count(self, before: Integers) -> Integers:
        dropped = self.massive.counts(self.hooks)
        is_whole = (before == self.before.union.counts(without_first=True)) & (dropped != UNKNOWN)
        return np.where((dropped == 0) | is_whole, before - dropped, super().count(before))

    def pick(self, piece: Piece) -> Piece:
        marks = self.massive.marks(piece, self.hooks)
        return piece.keep(~marks) if marks.any() else piece

    def dropped(self) -> int:
        """How many rows it leaves out. Only the parts that may hold some are counted."""
        parts = np.flatnonzero(self.massive.counts(self.hooks))
        after = Stream(self.before.union, (*self.before.steps, self))
        return int(np.sum(self.before.counts(parts)[parts] - after.counts(parts)[parts]))


def note_left_out(name: str, counts: Mapping[str, int]) -> None:
    """`counts` are by hook, or under an empty name for several hooks together."""
    hooks = [hook for hook, count in counts.items() if count]
    if not hooks:
        return
    most = max(counts.values())
    how_many = f"{most:,}" if all(counts[hook] == most for hook in hooks) else f"up to {most:,}"
    where = f" at {describe_hooks(hooks)}" if all(hooks) else ""
    note(
        f"Left out {how_many} massive {'row' if most == 1 else 'rows'} of {name}{where}: over {MASSIVE_RATIO} times as "
        f"long as the median row. To keep such rows, use {flag('keep_massive', True)}."
    )
