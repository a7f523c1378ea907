"""The one description of an intervention. `steer`, `sweep`, `steering` and `extract` all run a model under one."""

from __future__ import annotations

import base64
from collections.abc import Collection
from typing import TYPE_CHECKING, Annotated, Literal, Self

import numpy as np
from pydantic import Field

from actstore.hooks import describe_hooks, in_order, stored_hook
from actstore.records import Record, fingerprint
from actstore.stats import Floats

if TYPE_CHECKING:
    from torch import Tensor

At = Annotated[
    Literal["all", "first", "prompt", "last"],
    Field(
        description="Which tokens to steer: 'all' of them, only the 'first', those of the 'prompt', or the prompt's "
        "'last' token and every token after it."
    ),
]
Mode = Annotated[
    Literal["add", "ablate", "level"],
    Field(
        description="'add' the vector to the activations, 'ablate' their component along it, or 'level' that "
        "component to its mean in the vector's rows. With a coefficient of 1, the last two change all of the component."
    ),
]


class Action(Record):
    """One vector's part at one hook, which may be a head."""

    vector: str  # what people call it
    hook: str
    coefficient: float
    direction: str  # little-endian float64, in base64
    level: float = 0  # the component along the direction that ablating or levelling leaves

    @classmethod
    def of(cls, vector: str, hook: str, coefficient: float, direction: Floats, mean: Floats | None = None) -> Self:
        """With the `mean` of some rows, the level is that mean's component."""
        length = np.linalg.norm(direction)
        level = float(mean @ direction / length) if mean is not None and length else 0
        written = base64.b64encode(direction.astype("<f8").tobytes()).decode()
        return cls(vector=vector, hook=hook, coefficient=coefficient, direction=written, level=level)

    @property
    def values(self) -> Floats:
        return np.frombuffer(base64.b64decode(self.direction), "<f8")


class Intervention(Record):
    """What is done to a model's activations, and to which tokens. It holds its directions, so it needs no vector.

    One without actions leaves the model as it is.
    """

    mode: Mode = "add"
    at: At = "all"
    actions: tuple[Action, ...] = ()

    @property
    def hooks(self) -> list[str]:
        """The hooks whose values change. For a head, that is the hook of its layer."""
        return in_order(stored_hook(action.hook) for action in self.actions)

    @property
    def fingerprint(self) -> str:
        """A digest of all that decides the model's values, which the vectors' names do not."""
        actions = [action.model_dump(exclude={"vector"}) for action in self.actions]
        return fingerprint(self.mode, self.at, actions)

    def describe(self) -> str:
        """Return one line, such as 'add 2 × fantasy at resid_post 5-6'."""
        places: dict[tuple[float, str], list[str]] = {}
        for action in self.actions:
            places.setdefault((action.coefficient, action.vector), []).append(action.hook)
        parts = [f"{factor:g} × {vector} at {describe_hooks(hooks)}" for (factor, vector), hooks in places.items()]
        tokens = "" if self.at == "all" else f" (tokens: {self.at})"
        return f"{self.mode} {' and '.join(parts)}{tokens}"

    def part(self, hooks: Collection[str], factor: float) -> Intervention:
        """Return its actions at these hooks, with their coefficients multiplied by a factor."""
        kept = (action for action in self.actions if action.hook in hooks)
        scaled = tuple(action.model_copy(update={"coefficient": factor * action.coefficient}) for action in kept)
        return Intervention(mode=self.mode, at=self.at, actions=scaled)

    def changes(self, positions: Tensor, prompt_lengths: Tensor | None = None) -> Tensor:
        """Return which tokens it changes. Padding has a negative position, and by default all is prompt.

        A direction comes from rows after position 0. That row is far longer and the model's attention leans on it, so
        its component is left alone unless `at` names it.
        """
        if self.at == "first":
            return positions == 0
        changed = positions >= (0 if self.mode == "add" else 1)
        if prompt_lengths is None:
            prompt_lengths = positions.amax(dim=1, keepdim=True) + 1
        if self.at == "prompt":
            return changed & (positions < prompt_lengths)
        if self.at == "last":
            return changed & (positions >= prompt_lengths - 1)
        return changed
