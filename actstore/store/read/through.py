"""`through`: each row is replaced by a function of it, such as an SAE's features or the logit lens."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from actstore.errors import UsageError, flag
from actstore.hooks import describe_hooks, layer_of
from actstore.readouts import Readout
from actstore.store.read.minus import Minus
from actstore.store.read.pieces import Block
from actstore.store.read.pooling import Pooling
from actstore.store.read.stream import Step, Stream, ValueStep

if TYPE_CHECKING:
    from actstore.store.selection import Selection


@dataclass(frozen=True)
class Through(ValueStep):
    order = 50
    dtype = np.float32
    through: Readout

    def added_to(self, steps: Sequence[Step]) -> list[Step]:
        """A second readout reads what the first gives."""
        return self.placed_in(steps)

    def options(self) -> dict[str, Any]:
        return {"through": self.through.name}

    def facts(self) -> object:
        return self.through.digest

    def check(self) -> None:
        self.before.union.require_rows()
        for dataset in self.before.union.datasets:
            if dataset.record.pooling == "mean" and self.through.needs_tokens:
                raise UsageError(
                    f"{dataset.name!r} holds means, and {self.through.name} reads single tokens. Extract it under "
                    f"another name with {flag('keep', 'all')}, and pool when you read it."
                )

    def width(self, hook: str) -> int:
        return self.through.width(hook, self.before.width(hook))

    def change(self, blocks: Iterator[Block]) -> Iterator[Block]:
        for block in blocks:
            yield dataclasses.replace(block, rows=self.through(block.hook, block.rows.astype(np.float32, copy=False)))


def read_through(selection: Selection, readout: Readout, were_named: bool) -> Selection:
    """`were_named` says whether the hooks were asked for by name, and not only by layer."""
    step = Through(readout)
    given = selection.with_steps(earlier for earlier in selection.value_steps if earlier.order <= step.order)
    if any(isinstance(later, Minus) for later in selection.steps):
        raise UsageError(f"{flag('through')} comes before {flag('minus')}. Give it to both selections first.")
    hooks = _readable_hooks(
        readout, given, selection.hooks, were_chosen=not selection.has_all_hooks, were_named=were_named
    )
    read = selection.alone(*hooks).then(step)
    for hook in hooks:
        read.width(hook)  # so that a function that does not fit fails now
    return read


def _readable_hooks(
    readout: Readout, stream: Stream, hooks: Sequence[str], were_chosen: bool, were_named: bool
) -> list[str]:
    """Those of the hooks that a readout takes. If they were chosen, it must take one in each of their layers."""
    placed = list(filter(readout.reads, hooks))
    usable = [hook for hook in placed if readout.input_width(hook) in (None, stream.width(hook))]
    unmet = [hook for hook in hooks if were_chosen and layer_of(hook) not in set(map(layer_of, usable))]
    if were_named and readout.hooks is None:
        unmet = [hook for hook in hooks if hook not in usable]
    if usable and not unmet:
        return usable
    wrong = (unmet or hooks)[0] if not placed or unmet else placed[0]
    if wrong in placed:
        raise UsageError(
            f"{readout.name} takes rows of width {readout.input_width(wrong):,}, and {wrong} is "
            f"{stream.width(wrong):,} wide. Use one that was made for this model and hook."
        )
    if readout.hooks is None:
        raise UsageError(
            f"{readout.name} reads the residual stream and what is added to it, and not "
            f"{describe_hooks(unmet or hooks)}. Pick such hooks, as in {flag('hooks', 'resid_post')}."
        )
    raise UsageError(
        f"{readout.name} reads {describe_hooks(readout.hooks)}, and not {describe_hooks(unmet or hooks)}. "
        f"Select that hook, or store it with {flag('hooks', readout.hooks[0])} of extract."
    )


def before_readout(selection: Selection) -> Selection:
    """The rows that the last readout is given. If it pools, those are all the tokens that pass its filters."""
    tokens = selection.unpooled() if selection.view.pool else selection
    last = [step for step in tokens.steps if isinstance(step, Through)][-1]
    return tokens.with_steps(step for step in tokens.steps if step is not last and not isinstance(step, Minus))


def at_coordinate(selection: Selection, coordinate: int) -> Selection | None:
    """The selection with just one coordinate of its readout, if that spares computing the others."""
    last = [step for step in selection.value_steps if not isinstance(step, Pooling)][-1:]
    if not last or not isinstance(last[0], Through) or (narrow := last[0].through.only(coordinate)) is None:
        return None
    return selection.with_steps(Through(narrow) if step is last[0] else step for step in selection.steps)
