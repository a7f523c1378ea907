"""Choosing the next tokens of a batch, on the model's device."""

from collections.abc import Sequence
from concurrent.futures import Executor, Future, wait
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

_HUGE = 1e30  # a larger temperature or penalty changes no choice, but could overflow
_ROWS_IN_A_DRAW = 4  # that a thread takes at once


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float
    top_p: float
    frequency_penalty: float

    def choose(self, logits: Tensor, tokens: Tensor, mask: Tensor, clocks: "Clocks") -> Tensor:
        """Return a token for each row of logits, or -1 where they are not numbers.

        Args:
            tokens: Each row's text so far, in which `mask` is 0 at the padding.
        """
        if self.frequency_penalty:
            counts = torch.zeros_like(logits).scatter_add_(1, tokens, mask.to(logits.dtype))
            logits = logits - float(np.clip(self.frequency_penalty, -_HUGE, _HUGE)) * counts
        largest, likeliest = logits.max(dim=1)
        if self.temperature < 1 / _HUGE:
            return torch.where(largest.isfinite(), likeliest, -1)
        weights = (logits - largest[:, None]).div_(min(self.temperature, _HUGE)).exp_()
        # A race of exponentials samples exactly, and similar distributions with one seed pick the same token.
        speeds = weights / clocks.draw(logits)
        winners = _fastest(speeds) if self.top_p == 1 else _fastest_in_nucleus(speeds, weights, self.top_p)
        return torch.where(largest.isfinite(), winners, -1)


def _fastest(speeds: Tensor) -> Tensor:
    # On a CPU, NumPy finds a row's largest several times as fast as torch.
    return speeds.argmax(dim=1) if speeds.is_cuda else torch.from_numpy(speeds.numpy().argmax(axis=1))


def _fastest_in_nucleus(speeds: Tensor, weights: Tensor, top_p: float) -> Tensor:
    """Mostly the fastest of all is in the nucleus, so a CPU sorts only the rows in which it is not."""
    if speeds.is_cuda:
        return _fastest(speeds.mul_(weights >= _least_in_nucleus(weights, top_p)))
    winners = _fastest(speeds)
    likelier = (weights * (weights > weights.gather(1, winners[:, None]))).sum(dim=1)
    outside = (likelier >= top_p * weights.sum(dim=1)).nonzero()[:, 0]
    winners[outside] = _fastest(speeds[outside] * (weights[outside] >= _least_in_nucleus(weights[outside], top_p)))
    return winners


def _least_in_nucleus(weights: Tensor, top_p: float) -> Tensor:
    """For each row, the smallest of the largest weights that together have `top_p` of its sum."""
    # On a CPU, NumPy sorts ten times as fast as torch.
    ascending = weights.sort().values if weights.is_cuda else torch.from_numpy(np.sort(weights.numpy()))
    mass = ascending.cumsum(dim=1)
    left_out = torch.searchsorted(mass, (1 - top_p) * mass[:, -1:], right=True)
    return ascending.gather(1, left_out.clamp(max=weights.shape[1] - 1))


def _fill(rows: Sequence[tuple[np.random.Generator, Any]]) -> None:
    for random, row in rows:
        random.standard_exponential(dtype=np.float32, out=row)


class Clocks:
    """Random numbers for a batch: an exponential clock for each token of each row, from that row's own seed.

    They are drawn on the host, so a seed gives the same text on every device. Threads draw the next step's while the
    model runs.
    """

    def __init__(self, seeds: Sequence[Sequence[int]], pool: Executor) -> None:
        self._randoms = [np.random.default_rng(seed) for seed in seeds]
        self._pool = pool
        self._next: tuple[Tensor, list[Future[Any]]] | None = None

    def _begin(self, logits: Tensor) -> tuple[Tensor, list[Future[Any]]]:
        clocks = torch.empty(logits.shape, pin_memory=logits.is_cuda)
        pairs = list(zip(self._randoms, clocks.numpy(), strict=True))
        starts = range(0, len(pairs), _ROWS_IN_A_DRAW)
        return clocks, [self._pool.submit(_fill, pairs[start : start + _ROWS_IN_A_DRAW]) for start in starts]

    def keep(self, rows: Sequence[int]) -> None:
        """Go on with these rows alone."""
        self._randoms = [self._randoms[row] for row in rows]
        if self._next is not None:
            clocks, drawing = self._next
            wait(drawing)
            kept = torch.empty((len(rows), clocks.shape[1]), pin_memory=clocks.is_pinned())
            self._next = torch.index_select(clocks, 0, torch.tensor(rows), out=kept), []

    def draw(self, logits: Tensor) -> Tensor:
        clocks, drawing = self._next or self._begin(logits)
        wait(drawing)
        self._next = self._begin(logits)
        return clocks.to(logits.device, non_blocking=True).clamp_(min=torch.finfo(torch.float32).tiny)
