"""What an engine is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

from actstore.stats import Integers

if TYPE_CHECKING:
    import torch

# Gets a hook's name and a matrix as the model passes it, and the indices of the wanted rows unless that is all of them.
# It must not change the matrix, and must copy what it keeps.
Take = Callable[[str, "torch.Tensor", "torch.Tensor | None"], None]
Pass = Callable[[Take], None]


class Engine(Protocol):
    device: torch.device
    budget: int  # tokens in a batch
    may_cut: bool  # whether a sequence's first rows stay the same if its end is cut off
    warning: str | None  # for the user, if the engine stands in for a faster one

    def batches(self, sequences: Sequence[Integers]) -> list[list[int]]:
        """Indices of the sequences to run together. It depends on nothing but the sequences and the budget."""

    def prepare(self, sequences: Sequence[Integers], last_only: bool) -> Pass:
        """The forward pass over a batch, which gives the rows of every token in order, or of each sequence's last.

        Preparing does not touch the model, so another thread can do it while an earlier pass runs.
        """
