"""What steering does to the values at one hook."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from actstore.stats import Floats


@dataclass(frozen=True)
class Edit:
    """Turns a row x into x + write or, with `read`, into x + (x @ read) @ write."""

    write: Floats  # (width,), or with `read` (directions, width)
    read: Floats | None = None  # (width, directions)

    @classmethod
    def adding(cls, directions: Sequence[Floats], coefficients: Sequence[float]) -> Self:
        return cls(np.dot(coefficients, directions))

    @classmethod
    def ablating(cls, directions: Sequence[Floats], coefficients: Sequence[float]) -> Self:
        """For one direction, x − c (x·û) û.

        Several are removed together, since removing one after another would bring back a part of the first.
        """
        lengths = np.linalg.norm(directions, axis=1, keepdims=True)
        units = np.asarray(directions) / np.where(lengths > 0, lengths, 1)
        return cls(-np.asarray(coefficients)[:, None] * units, np.linalg.pinv(units, rcond=1e-6).astype(float))


Edits = Mapping[str, Edit]  # by hook
