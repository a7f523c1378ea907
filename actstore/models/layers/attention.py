"""Causal attention over packed nodes, without ever holding a whole attention matrix."""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from actstore.models.devices import multiplies_natively, upload
from actstore.models.packing import Packing
from actstore.stats import Integers


@dataclass(frozen=True)
class Scoring:
    """How one layer turns the products of queries and keys into weights."""

    scale: float
    window: int | None = None  # a token sees this many, itself included
    cap: float | None = None  # scores become cap × tanh(score / cap)
    sinks: Tensor | None = None  # for each head, the score of one more key, whose value is zero
    dtype: torch.dtype = torch.float32  # what queries, keys, values and outputs are rounded to


class Heads(NamedTuple):
    queries: int
    keys: int  # each serves a group of neighbouring query heads
    width: int  # of a query and of a key
    value_width: int

    @classmethod
    def of(cls, query: Tensor, key: Tensor, value: Tensor) -> "Heads":
        return cls(query.shape[1], key.shape[1], key.shape[2], value.shape[2])


class Attention(Protocol):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """From (nodes, heads, head width) queries, keys and values to the (nodes, heads × head width) outputs."""


# That of the batch which is being run. Not every model hands its arguments down to its attention.
current_attention: ContextVar[Attention] = ContextVar("current_attention")


@contextmanager
def attending(attention: Attention) -> Iterator[None]:
    token = current_attention.set(attention)
    try:
        yield
    finally:
        current_attention.reset(token)


class PackedAttention:
    """The attention of one batch, by the kernel that suits each layer."""

    def __init__(self, packing: Packing, device: torch.device) -> None:
        self._packing = packing
        self._device = device
        self._kernels: dict[object, Attention] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        kernel = self.kernel_for(Heads.of(query, key, value), scoring)
        rounded = [x.to(scoring.dtype) for x in (query, key, value)]
        # float16's scores would be too coarse, and its range too small. The fused kernels keep them in float32.
        is_narrow = scoring.dtype == torch.bfloat16 and multiplies_natively(scoring.dtype, self._device)
        if isinstance(kernel, BandedAttention) and not is_narrow:
            rounded = [x.float() for x in rounded]
        return kernel(rounded[0], rounded[1], rounded[2], scoring).to(scoring.dtype)

    def kernel_for(self, heads: Heads, scoring: Scoring) -> Attention:
        """Call it beforehand to lay out the batch, so that the thread that runs the model need not."""
        kind: type[BandedAttention | FlashAttention | GroupedAttention] = BandedAttention
        if self._device.type == "cuda" and not scoring.cap:
            slides = scoring.window is not None and scoring.window < self._packing.longest
            fits_flash = heads.width == heads.value_width and heads.width % 8 == 0 and heads.width <= 256
            if scoring.dtype != torch.float32 and fits_flash and torch.cuda.get_device_capability(self._device)[0] >= 8:
                kind = FlashAttention
            elif not slides and scoring.sinks is None:
                kind = GroupedAttention
        if (kind, heads) not in self._kernels:
            self._kernels[kind, heads] = kind(self._packing, heads, self._device)
        return self._kernels[kind, heads]


class _Sizes(NamedTuple):
    multiple: int  # of every length
    band: int  # queries at a time
    scores: int  # at a time, unless two heads' bands have more


# MKL rounds by the alignment of its buffers. Unless lengths are multiples of 8, each thread's is aligned differently,
# and values would depend on the number of workers. The scores are few enough to stay in the cores' own caches.
_CPU_SIZES = _Sizes(8, 64, 1 << 19)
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
                keys, key_heads = upload(some.ravel(), device), upload(some[:, 0] % heads.keys, device)
                self._stacks.append(_Stack(keys, key_heads, first, length))
                queries += [some[:, at : at + sizes.band].ravel() for at in range(first, length, sizes.band)]
        order = np.concatenate(queries)  # band by band, so that each band's queries and outputs are contiguous
        self._queries = upload(order, device)
        self._origins = upload(np.unique(order, return_index=True)[1], device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        nodes, _, width = query.shape
        queries = query.reshape(-1, self._group * width).index_select(0, self._queries)
        key, value = key.flatten(0, 1), value.flatten(0, 1)
        mixed = queries.new_empty(len(queries), self._group * value.shape[1])
        scratch = query.new_empty(self._most_scores)  # for all scores: a new array would be new pages from the system
        done = 0
        for stack in self._stacks:
            pairs = len(stack.heads)
            keys = key.index_select(0, stack.keys).view(pairs, -1, width)
            values = value.index_select(0, stack.keys).view(pairs, stack.length, -1)
            for start in range(stack.first, stack.length, self._band):
                stop = min(start + self._band, stack.length)
                earliest = 0 if scoring.window is None else max(start - scoring.window + 1, 0) // 8 * 8
                rows = slice(done, done + pairs * (stop - start))
                done = rows.stop
                band = queries[rows].view(pairs, -1, width)
                out = mixed[rows].view(pairs, -1, value.shape[1])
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


class FlashAttention:
    """For half precision on a recent GPU: one call over all lengths, on sequences that are laid out whole."""

    def __init__(self, packing: Packing, heads: Heads, device: torch.device) -> None:
        self._longest = packing.longest
        self._starts = upload(np.append(packing.starts, len(packing.nodes)).astype(np.int32), device)
        self._layout = upload(packing.nodes, device)
        self._origins = upload(np.unique(packing.nodes, return_index=True)[1], device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        from torch.nn.attention.varlen import AuxRequest, varlen_attn

        query, key, value = (x.index_select(0, self._layout) for x in (query, key, value))
        earlier = -1 if scoring.window is None or scoring.window >= self._longest else scoring.window - 1
        mixed, log_sums = varlen_attn(
            query,
            key,
            value,
            self._starts,
            self._starts,
            self._longest,
            self._longest,
            return_aux=AuxRequest(lse=True),
            scale=scoring.scale,
            window_size=(earlier, 0),
            enable_gqa=query.shape[1] != key.shape[1],
        )
        if scoring.sinks is not None:
            mixed.mul_(torch.sigmoid(log_sums.T - scoring.sinks)[..., None])
        return mixed.flatten(1).index_select(0, self._origins)


class GroupedAttention:
    """For any GPU: torch's fused kernel, on groups of sequences that are padded to one length."""

    def __init__(self, packing: Packing, heads: Heads, device: torch.device) -> None:
        steps = np.ceil(np.log(packing.lengths) / np.log(1.2))  # so that padding adds at most a fifth
        alike = (np.flatnonzero(steps == step) for step in np.unique(steps))
        groups = [packing.spans(some, int(packing.lengths[some].max())) for some in alike]
        layout = np.concatenate([group.ravel() for group in groups])
        self._shapes = [group.shape for group in groups]
        self._layout = upload(layout, device)
        self._origins = upload(np.unique(layout, return_index=True)[1], device)
        self._group = heads.queries // heads.keys

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        if self._group > 1:  # the kernel for float32 takes no groups of heads
            key, value = (x[:, :, None].expand(-1, -1, self._group, -1).flatten(1, 2) for x in (key, value))
        sizes = [count * length for count, length in self._shapes]
        by_group = [x.index_select(0, self._layout).split(sizes) for x in (query, key, value)]
        outputs = []
        for shape, *group in zip(self._shapes, *by_group, strict=True):
            query, key, value = (x.unflatten(0, shape).transpose(1, 2) for x in group)
            mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scoring.scale)
            outputs.append(mixed.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).flatten(1).index_select(0, self._origins)
