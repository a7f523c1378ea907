"""What every readout gives a selection."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from actstore.hooks import canonical

Rows = NDArray[np.float32]


class Readout(ABC):
    """A function from a hook's (rows, width) values to others. It is sent to workers without its weights."""

    name: str  # as a result records it
    needs_tokens: ClassVar[bool] = False  # whether it would misread a mean of rows

    @property
    def digest(self) -> str | None:
        """Of all that decides its values. Without one, its statistics are never cached."""
        return None

    @property
    def hooks(self) -> Sequence[str] | None:
        """The hooks that it was made for, if it says."""
        return None

    def reads(self, hook: str) -> bool:
        """Whether a hook's rows lie in the space that it takes."""
        return self.hooks is None or canonical(hook) in map(canonical, self.hooks)

    def input_width(self, hook: str) -> int | None:
        """The width of the rows that it takes, if it says."""
        return None

    @abstractmethod
    def width(self, hook: str, input_width: int) -> int: ...

    @abstractmethod
    def __call__(self, hook: str, rows: Rows) -> NDArray[Any]:
        """It may change `rows`, and may be called from several threads."""

    def labels(self, hook: str) -> Sequence[str] | None:
        """A name for each coordinate, if they have names."""
        return None

    def only(self, coordinate: int) -> Readout | None:
        """A readout that gives just this coordinate, if that takes less work."""
        return None
