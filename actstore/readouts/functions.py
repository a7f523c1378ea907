"""Readouts that Python gives: a vector, or any function of a tensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from actstore.errors import UsageError, flag
from actstore.options import short_repr
from actstore.readouts.readout import Readout, Rows
from actstore.vectors import Vector


@dataclass(eq=False)
class Projection(Readout):
    """Each row's dot product with a vector."""

    vector: Vector
    name: str = "a vector"

    @property
    def hooks(self) -> Sequence[str]:
        return self.vector.hooks

    def input_width(self, hook: str) -> int:
        return len(self.vector[hook])

    def width(self, hook: str, input_width: int) -> int:
        return 1

    def __call__(self, hook: str, rows: Rows) -> NDArray[Any]:
        return rows @ self.vector[hook][:, None]


@dataclass(eq=False)
class Function(Readout):
    function: Callable[[Any], Any]
    name: str
    _widths: dict[int, int] = field(default_factory=dict)  # by the width of its input

    def width(self, hook: str, input_width: int) -> int:
        if input_width not in self._widths:
            try:
                self._widths[input_width] = self(hook, np.ones((3, input_width), np.float32)).shape[1]
            except (RuntimeError, ValueError, IndexError) as error:
                raise UsageError(
                    f"{flag('through')} failed on rows of {hook}, which are {input_width} wide: {error}. Give a "
                    "function for that width, or pick other hooks."
                ) from error
        return self._widths[input_width]

    def __call__(self, hook: str, rows: Rows) -> Rows:
        import torch

        from actstore.readouts.running import run

        module = getattr(self.function, "__self__", self.function)
        weight = next(module.parameters(), None) if isinstance(module, torch.nn.Module) else None
        like = torch.zeros(0) if weight is None else weight

        def checked(values: torch.Tensor) -> torch.Tensor:
            answer = self.function(values.to(like.dtype))
            if not isinstance(answer, torch.Tensor | np.ndarray) or answer.ndim != 2 or len(answer) != len(values):
                given = f"the shape {tuple(answer.shape)}" if hasattr(answer, "shape") else short_repr(answer)
                raise UsageError(
                    f"{flag('through')} gave {given} for {len(values)} rows. Return one tensor of (rows, width)."
                )
            return torch.as_tensor(answer)

        return run(checked, rows, like.device)
