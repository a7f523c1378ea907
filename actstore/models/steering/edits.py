"""The arithmetic of an intervention at one hook."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from actstore.errors import UsageError
from actstore.hooks import head_of, stored_hook
from actstore.models.steering.interventions import Action, Mode
from actstore.stats import Floats


@dataclass(frozen=True)
class Edit:
    """Turns a row x into x + shift + (x @ read) @ write."""

    shift: Floats  # (width,)
    read: Floats  # (width, directions)
    write: Floats  # (directions, width)

    @classmethod
    def of(cls, actions: Sequence[Action], mode: Mode, width: int) -> Self:
        """For one direction, x + c v, or else x − c (x·û − level) û.

        Several components are changed together, since removing one after another would bring back a part of the first.
        """
        directions = np.stack([_at_full_width(action, width) for action in actions])
        coefficients = np.array([action.coefficient for action in actions])
        if mode == "add":
            return cls(coefficients @ directions, np.zeros((width, 0)), np.zeros((0, width)))
        lengths = np.linalg.norm(directions, axis=1, keepdims=True)
        units = directions / np.where(lengths > 0, lengths, 1)
        read = np.linalg.pinv(units, rcond=1e-6).astype(float)
        write = -coefficients[:, None] * units
        target = read @ np.array([action.level for action in actions])  # the shortest row that has all the levels
        return cls(-(target @ read) @ write, read, write)


def require_width(action: Action, width: int, heads: int | None = None) -> None:
    """Refuse an action that does not fit a hook of this width. Without `heads`, any number that divides it will do."""
    size = len(action.values)
    head = head_of(action.hook)
    count = 1 if head is None else heads or max(width // size, 1)
    if head is not None and head >= count:
        problem = f"{stored_hook(action.hook)} has no head {head}: this model's heads are 0 to {count - 1}"
    elif size * count != width:
        problem = f"The vector has width {size:,} at {action.hook}, and this model has width {width // count:,} there"
    else:
        return
    raise UsageError(f"{problem}. Use a vector that was made with this model.")


def _at_full_width(action: Action, width: int) -> Floats:
    """A head's direction is zero at the other heads of its layer."""
    require_width(action, width)
    values = action.values
    start = (head_of(action.hook) or 0) * len(values)
    return np.pad(values, (start, width - start - len(values)))
