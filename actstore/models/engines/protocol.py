"""What an engine is."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Protocol

from actstore.stats import Integers

if TYPE_CHECKING:
    import torch


class Engine(Protocol):
    device: torch.device
    budget: int  # tokens in a batch

    def batches(self, sequences: Sequence[Integers]) -> list[list[int]]:
        """Indices of the sequences to run together. It depends on nothing but the sequences and the budget."""

    def forward(self, sequences: Sequence[Integers], last_only: bool) -> Iterator[tuple[str, torch.Tensor]]:
        """Each hook's (rows, width) values: those of every token in order, or of each sequence's last."""
