"""Each token's loss: -log p of the token given those before it. Position 0 has none, and gets 0."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from actstore.models.devices import upload
from actstore.models.packing import Packing

_ROWS = 256  # of logits at a time: a vocabulary can have 260,000 tokens


class PackedLosses:
    def __init__(self, packing: Packing, last_only: bool, device: torch.device) -> None:
        nodes, rows = np.unique(packing.rows(last_only), return_inverse=True)
        arrays = (packing.parents[nodes], packing.tokens[nodes], packing.positions[nodes] > 0, rows)
        self._parents, self._tokens, self._predicted, self._rows = (upload(array, device) for array in arrays)

    def __call__(self, states: Tensor, logits_of: Callable[[Tensor], Tensor]) -> Tensor:
        """From the nodes' final states to (rows, 1) losses."""
        losses = [
            functional.cross_entropy(logits_of(states[parents]).float(), tokens, reduction="none")
            for parents, tokens in zip(self._parents.split(_ROWS), self._tokens.split(_ROWS), strict=True)
        ]
        return torch.where(self._predicted, torch.cat(losses), 0)[self._rows, None]


def padded_losses(logits: Tensor, tokens: Tensor) -> Tensor:
    """From (sequences, length, vocabulary) logits to (sequences, length, 1) losses."""
    following = tokens.roll(-1, dims=1).flatten()
    losses = [
        functional.cross_entropy(some.float(), targets, reduction="none")
        for some, targets in zip(logits.flatten(0, 1).split(_ROWS), following.split(_ROWS), strict=True)
    ]
    return functional.pad(torch.cat(losses).view(tokens.shape)[:, :-1], (1, 0))[..., None]
