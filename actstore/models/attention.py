"""Causal attention over packed nodes, without ever holding a whole attention matrix."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from actstore.models.packing import Packing
from actstore.stats import Integers


@dataclass(frozen=True)
class Scoring:
    """How one layer turns the products of queries and keys into weights."""

    scale: float
    window: int | None = None  # a token sees this many, itself included
    cap: float | None = None  # scores become cap × tanh(score / cap)
    sinks: Tensor | None = None  # for each head, the score of one more key, whose value is zero


class Heads(NamedTuple):
    queries: int
    keys: int  # each serves a group of neighbouring query heads


class Attention(Protocol):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """From (nodes, heads, head width) queries, keys and values to the (nodes, heads × head width) outputs."""


def attention_for(packing: Packing, heads: Heads, device: torch.device, dtype: torch.dtype) -> Attention:
    if device.type == "cpu":
        return BandedAttention(packing, heads, device)
    return FusedAttention(packing, heads, device, varlen=dtype == torch.bfloat16)


class _Sizes(NamedTuple):
    multiple: int  # of every length
    band: int  # queries at a time
    scores: int  # at a time, unless two heads' bands have more


# MKL rounds by the alignment of its buffers. Unless lengths are multiples of 8, each thread's is aligned differently,
# and values would depend on the number of workers. The scores are few enough to stay in the cores' own caches.
_CPU_SIZES = _Sizes(8, 64, 1 << 18)
_GPU_SIZES = _Sizes(64, 512, 1 << 26)


@dataclass(frozen=True)
class _Stack:
    """Pairs of a sequence and a key head that have the same lengths, and so go into one product."""

    keys: Tensor  # (pairs × length) rows of the keys
    heads: Tensor  # each pair's key head
    first: int  # the position of the first query
    length: int


class BandedAttention:
    """A band of queries at a time, against the keys that it can see. A shared prefix gives keys, but no queries.

    torch's fused kernel for CPUs skips masked keys only 512 at a time, and multiplies bfloat16 more slowly than this.
    """

    def __init__(self, packing: Packing, heads: Heads, device: torch.device) -> None:
        sizes = _CPU_SIZES if device.type == "cpu" else _GPU_SIZES
        self._group, self._band = heads.queries // heads.keys, sizes.band
        self._stacks: list[_Stack] = []
        self._most_scores, queries = 0, []
        for first, length, sequences in _alike(packing, sizes.multiple):
            nodes = packing.spans(sequences, length)
            rows = (nodes[:, None] * heads.keys + np.arange(heads.keys)[:, None]).reshape(-1, length)
            scores = min(length - first, sizes.band) * self._group * length
            most = min(max(sizes.scores // scores // 2 * 2, 2), len(rows))
            self._most_scores = max(self._most_scores, most * scores)
            for some in np.array_split(rows, range(most, len(rows), most)):
                keys, key_heads = _on(device, some.ravel()), _on(device, some[:, 0] % heads.keys)
                self._stacks.append(_Stack(keys, key_heads, first, length))
                queries += [some[:, at : at + sizes.band].ravel() for at in range(first, length, sizes.band)]
        order = np.concatenate(queries)  # band by band, so that each band's queries and outputs are contiguous
        self._queries, self._origins = _on(device, order), _on(device, np.unique(order, return_index=True)[1])

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        nodes, _, width = query.shape
        queries = query.reshape(-1, self._group * width).index_select(0, self._queries)
        key, value = key.reshape(-1, width), value.reshape(-1, width)
        # One scratch array serves all scores: a new one would be new pages from the system.
        mixed, scratch, done = torch.empty_like(queries), query.new_empty(self._most_scores), 0
        for stack in self._stacks:
            pairs = len(stack.heads)
            keys = key.index_select(0, stack.keys).view(pairs, -1, width)
            values = value.index_select(0, stack.keys).view(pairs, -1, width)
            for start in range(stack.first, stack.length, self._band):
                stop = min(start + self._band, stack.length)
                earliest = 0 if scoring.window is None else max(start - scoring.window + 1, 0) // 8 * 8
                rows, done = slice(done, done + pairs * (stop - start)), done + pairs * (stop - start)
                band, out = queries[rows].view(pairs, -1, width), mixed[rows].view(pairs, -1, width)
                scores = self._scores(band, keys[:, earliest:stop], scoring, scratch)
                if scoring.sinks is not None:
                    sinks = scoring.sinks.view(-1, self._group)[stack.heads].repeat(1, stop - start)
                    kept = torch.sigmoid(scores.float().logsumexp(-1) - sinks)[..., None]
                torch.bmm(torch.softmax(scores, -1, out=scores), values[:, earliest:stop], out=out)
                if scoring.sinks is not None:
                    out.mul_(kept)
        return mixed.index_select(0, self._origins).view(nodes, -1)

    def _scores(self, queries: Tensor, keys: Tensor, scoring: Scoring, scratch: Tensor) -> Tensor:
        """Of the queries at the last keys' positions, with -inf for the keys that they cannot see."""
        (pairs, rows, _), count, band = queries.shape, keys.shape[1], queries.shape[1] // self._group
        scores = scratch[: pairs * rows * count].view(pairs, rows, count)
        scores.baddbmm_(queries, keys.mT, beta=0, alpha=scoring.scale / (scoring.cap or 1))
        if scoring.cap:
            scores.tanh_().mul_(scoring.cap)
        mask = functools.partial(_mask, band, self._group, scores.dtype, scores.device)
        scores[:, :, -band:].add_(mask(band, 0, True))
        if scoring.window is not None and count > scoring.window:
            passed = count - scoring.window
            scores[:, :, :passed].add_(mask(passed, passed - band, False))
        return scores


@functools.lru_cache(maxsize=256)
def _mask(
    band: int, group: int, dtype: torch.dtype, device: torch.device, columns: int, diagonal: int, above: bool
) -> Tensor:
    """-inf above a diagonal, or else on and below it, with each row repeated for the heads of a group."""
    full = torch.full((band, columns), -math.inf, dtype=dtype, device=device)
    return (full.triu(diagonal + 1) if above else full.tril(diagonal)).repeat_interleave(group, dim=0)


def _alike(packing: Packing, multiple: int) -> list[tuple[int, int, Integers]]:
    """The sequences that own nodes, grouped by their first owned position and their length, both rounded outwards."""
    owners = np.flatnonzero(packing.shared < packing.lengths)
    firsts, lengths = packing.shared[owners] // multiple * multiple, -(-packing.lengths[owners] // multiple) * multiple
    kinds = firsts << 32 | lengths
    return [(kind >> 32, kind & 0xFFFFFFFF, owners[kinds == kind]) for kind in np.unique(kinds).tolist()]


def _on(device: torch.device, indices: Integers) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(indices)).to(device)


class FusedAttention:
    """For a GPU: torch's fused kernels, on sequences that are laid out whole. What they lack is done in bands."""

    def __init__(self, packing: Packing, heads: Heads, device: torch.device, varlen: bool) -> None:
        """`varlen` asks for FlashAttention's one call over all lengths, which needs half precision."""
        self._packing, self._heads, self._device, self._varlen = packing, heads, device, varlen
        self._longest = int(packing.lengths.max())
        if varlen:
            layout, self._shapes = packing.nodes, []
            self._starts = _on(device, np.append(packing.starts, len(layout)).astype(np.int32))
        else:
            steps = np.ceil(np.log(packing.lengths) / np.log(1.2))  # so that padding adds at most a fifth
            alike = (np.flatnonzero(steps == step) for step in np.unique(steps))
            groups = [packing.spans(some, int(packing.lengths[some].max())) for some in alike]
            layout, self._shapes = np.concatenate([group.ravel() for group in groups]), [g.shape for g in groups]
        self._layout, self._origins = _on(device, layout), _on(device, np.unique(layout, return_index=True)[1])

    @functools.cached_property
    def _banded(self) -> BandedAttention:
        return BandedAttention(self._packing, self._heads, self._device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        slides, width = scoring.window is not None and scoring.window < self._longest, query.shape[2]
        fused = (width % 8 == 0 and width <= 256) if self._varlen else not slides
        if not fused or scoring.cap or scoring.sinks is not None:
            return self._banded(query, key, value, scoring)
        if (group := self._heads.queries // self._heads.keys) > 1:  # the float32 kernel takes no groups
            key, value = (x[:, :, None].expand(-1, -1, group, -1).flatten(1, 2) for x in (key, value))
        whole = [x.index_select(0, self._layout) for x in (query, key, value)]
        mixed = self._at_once(whole, scoring) if self._varlen else self._by_group(whole, scoring.scale)
        return mixed.flatten(1).index_select(0, self._origins)

    def _by_group(self, whole: list[Tensor], scale: float) -> Tensor:
        outputs, sizes = [], [count * length for count, length in self._shapes]
        for shape, *group in zip(self._shapes, *(x.split(sizes) for x in whole), strict=True):
            query, key, value = (x.unflatten(0, shape).transpose(1, 2) for x in group)
            mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale)
            outputs.append(mixed.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _at_once(self, whole: list[Tensor], scoring: Scoring) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        (query, key, value), starts, longest = whole, self._starts, self._longest
        seen = (-1 if scoring.window is None or scoring.window >= longest else scoring.window - 1, 0)
        mixed = varlen_attn(query, key, value, starts, starts, longest, longest, scale=scoring.scale, window_size=seen)
        assert isinstance(mixed, Tensor)
        return mixed
