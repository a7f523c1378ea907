"""`minus`: from each row, the same token's row in another dataset is subtracted."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from actstore.errors import UsageError, flag
from actstore.hooks import canonical, describe_hooks, head_of, stored_hook
from actstore.store.format.dataset import Dataset
from actstore.store.format.massive_tokens import massive_tallies
from actstore.store.read.left_out import DropFirst, DropMassive
from actstore.store.read.members import Member
from actstore.store.read.pairing import mismatch, require_same_tokens
from actstore.store.read.pieces import Block, Piece
from actstore.store.read.stream import Stream, ValueStep

if TYPE_CHECKING:
    from actstore.store.selection import Selection


@dataclass(frozen=True)
class Minus(ValueStep):
    order = 60
    minus: Selection
    hooks: tuple[tuple[str, str], ...]  # ours by its one name, and the other's

    @classmethod
    def of(cls, ours: Selection, theirs: Selection) -> Minus:
        """Hooks are paired by name, unless each side has just one."""
        theirs.require_complete()
        offered = {canonical(hook): hook for hook in theirs.hooks}
        if len(ours.hooks) == len(theirs.hooks) == 1:
            offered = {canonical(ours.hooks[0]): theirs.hooks[0]}
        if lacking := [hook for hook in ours.hooks if canonical(hook) not in offered]:
            raise UsageError(
                f"{theirs.name} lacks {describe_hooks(lacking)}, so it cannot be subtracted there. Pick hooks that "
                f"both have with {flag('hooks')} and {flag('layers')}."
            )
        for hook in ours.hooks:
            widths = ours.width(hook), theirs.width(offered[canonical(hook)])
            if widths[0] != widths[1]:
                raise UsageError(
                    f"At {hook}, the rows of {ours.name} are {widths[0]:,} wide and those of {theirs.name} "
                    f"{widths[1]:,}. To compare models of different widths, use `analyze similarity`."
                )
        for step in theirs.steps:
            is_of_values = isinstance(step, ValueStep) and step.order < cls.order
            if not (is_of_values or isinstance(step, DropFirst | DropMassive) or step in ours.steps):
                name, value = next(iter(step.options().items()))
                raise UsageError(
                    f"{flag('minus')} takes the rows that the first selection has, so {flag(name, value)} would have "
                    "no effect on it. Give that to the first selection."
                )
        _require_same_rows(ours, theirs)
        return cls(theirs, tuple((canonical(hook), offered[canonical(hook)]) for hook in ours.hooks))

    def added_to(self, steps: Sequence[Any]) -> list[Any]:
        if any(isinstance(step, Minus) for step in steps):
            raise UsageError(f"This selection has a {flag('minus')} already. Start again from the dataset.")
        return self.placed_in(steps)

    @property
    def numbers_rows(self) -> bool:  # type: ignore[override]
        """The datasets of two unions are paired by their places."""
        return True

    def options(self) -> dict[str, Any]:
        return {"minus": f"{self.minus.name} of {self.minus.model.name}"}

    def facts(self) -> object:
        steps = [(type(step).__name__, step.facts()) for step in self._values.steps]
        if any(own is None for _, own in steps):
            return None
        sources = [one.source(stored_hook(hook)) for one in self.minus.union.datasets for _, hook in self.hooks]
        arrays = [(extraction.dataset, extraction.fingerprint, name) for extraction, name in sources]
        return self.minus.model.model_dump(), arrays, self.hooks, steps

    @functools.cached_property
    def _values(self) -> Stream:
        """The other's values, up to this step. They are centred if ours are."""
        steps = [step for step in self.minus.value_steps if step.order < self.order]
        centring = [step for step in self.before.steps if "center_rows" in step.options()]
        return Stream(self.minus.union, ()).then(*steps, *centring)

    def _paired(self, hook: str) -> str:
        """A head may have been picked since."""
        pairs = dict(self.hooks)
        return pairs.get(canonical(hook)) or f"{pairs[stored_hook(hook)]}:{head_of(hook)}"

    def _twin(self, member: Member) -> Member:
        names = [dataset.name for dataset in self.before.union.datasets]
        return self.minus.union.members[names.index(member.dataset.name)]

    def twin(self, member: Member, hook: str) -> tuple[Dataset, str]:
        """Where the rows lie that are subtracted from a dataset's at a hook."""
        return self._twin(member).dataset, self._paired(hook)

    def change(self, blocks: Iterator[Block]) -> Iterator[Block]:
        for block in blocks:
            member = self._twin(block.piece.member)
            if member.dataset.record.pooling == "mean":
                self._require_same_means(block)
            piece = Piece(member, member.first_part, block.piece.stored)
            theirs = self._values.values(self._paired(block.hook), [piece], block.rows.dtype)
            yield dataclasses.replace(block, rows=np.subtract(block.rows, theirs, out=theirs))

    def _require_same_means(self, block: Block) -> None:
        """A stored mean cannot give back a token that only the other side found massive."""
        piece = block.piece
        other, hook = self.twin(piece.member, block.hook)
        differs = massive_tallies(piece.dataset, block.hook, piece.stored) != massive_tallies(other, hook, piece.stored)
        if len(sequences := piece.stored[differs.any(axis=1)]):
            raise UsageError(
                f"At {block.hook}, the means of sequence {sequences[0]} in {piece.dataset.name} and in "
                f"{self.minus.name} of {self.minus.model.name} leave out different tokens as massive. Extract both "
                f"with {flag('keep', 'all')} and use {flag('pool', 'mean')}, or leave out such sequences with "
                f"{flag('where')}."
            )


def _require_same_rows(ours: Selection, theirs: Selection) -> None:
    wholes = [ours.whole(), theirs.whole()]
    if len(ours.union.datasets) != len(theirs.union.datasets):
        raise mismatch(wholes, "they join different numbers of datasets")
    for one, other in zip(*(whole.apart() for whole in wholes), strict=True):
        one.union.require_rows()
        other.union.require_rows()
        kinds = [
            (side.record.keep, side.record.mean_has_first, side.record.settings.get("where")) for side in (one, other)
        ]
        if kinds[0] != kinds[1]:
            raise UsageError(
                f"The rows of {ours.name} and {theirs.name} were kept in different ways. Extract both with the same "
                f"{flag('keep')}, {flag('keep_first')} and {flag('where')}."
            )
        require_same_tokens([one, other])
