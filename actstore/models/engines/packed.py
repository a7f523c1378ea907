"""The packed engine: Hugging Face's own forward pass, on sequences that are packed into one row, with our attention.

Outside attention most decoders work on each token alone, given its position. So all that must know where one sequence
ends and the next begins is the attention function, and transformers lets us register one.
"""

import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from actstore.hooks import LOSS
from actstore.models.devices import upload
from actstore.models.engines.protocol import Pass, Take
from actstore.models.layers.attention import PackedAttention, Scoring, attending, current_attention
from actstore.models.losses import PackedLosses
from actstore.models.packing import Packing, apart_by_length, prefix_batches
from actstore.models.tapping import TappedModel
from actstore.models.taps import returning
from actstore.models.tracing import untraced
from actstore.models.tuning import Attended
from actstore.stats import Integers

_NAME = "actstore_packed"
_MOST_ATTENTION_ERROR = 0.0015  # that rounding to float16 may give a layer's mean output row

_running: ContextVar["PackedEngine"] = ContextVar("running")


@dataclass(frozen=True)
class _Mask:
    """Stands where a layer's mask would. The mask says whether a window slides; a layer's arguments may not."""

    window: int | None
    shows: Callable[..., Tensor]  # whether a query sees a key

    def __getitem__(self, index: tuple[slice, ...]) -> "_Mask":
        """Gemma 4 slices its masks to the tokens whose logits are wanted, which here are all."""
        if any(part not in (slice(None), slice(0, None)) for part in index):
            raise ValueError("a packed mask cannot be sliced")
        return self

    def is_causal_window(self, device: torch.device) -> bool:
        """Llama 4's chunks, for one, have a size as a window does."""
        reach = self.window or 8
        queries = torch.tensor([[1], [reach], [reach + 1]], device=device)
        keys = torch.arange(reach + 3, device=device)
        expected = (keys <= queries) & (queries - keys < (self.window or math.inf))
        return bool((self.shows(keys[0], keys[0], queries, keys) == expected).all())


def _make_mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> _Mask:
    return _Mask(local_size, mask_function)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Mask,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_ids: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From (1, heads, nodes, head width) tensors to one of (1, nodes, heads, head width)."""
    engine = _running.get()
    query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
    if module in engine.attended:
        mixed = current_attention.get()(query, key, value, engine.attended[module].scoring).float()
    else:
        with untraced():
            if any(isinstance(other, Tensor) for other in others.values()):
                raise ValueError("its attention takes a tensor that the packed one does not know")
            if not attention_mask.is_causal_window(query.device):
                raise ValueError("its mask is neither causal nor a sliding window")
            scoring = Scoring(scaling or query.shape[-1] ** -0.5, attention_mask.window, softcap, s_aux)
            engine.attended[module] = _first_attention(query, key, value, scoring, engine.dtype)
        mixed = engine.attended[module].mixed
    return mixed.view(1, *query.shape[:2], -1), None


def _first_attention(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, dtype: torch.dtype) -> Attended:
    """Attend in float32, and see whether the layer can afford `dtype` from now on.

    Where queries and keys are large, as in Pythia's last blocks, their rounding decides which token is attended to.
    """
    attention, rounded = current_attention.get(), dataclasses.replace(scoring, dtype=dtype)
    mixed = attention(query, key, value, scoring)
    if dtype == torch.float16:
        errors = (attention(query, key, value, rounded) - mixed).norm(dim=1) / mixed.norm(dim=1)
        if not errors[mixed[:, 0].isfinite()].mean() <= _MOST_ATTENTION_ERROR:
            rounded = scoring
    return Attended(query, key, value, rounded, mixed)


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, _make_mask)


class PackedEngine:
    """Its first pass is a trial, which notes in `attended` what each attention module does."""

    warning: str | None = None

    def __init__(self, tapped: TappedModel) -> None:
        self.device = tapped.device
        self.dtype = tapped.dtype
        self.budget = 16_384 if self.device.type == "cuda" else 2048
        self.may_cut = not tapped.model.rope_switches
        self.attended: dict[nn.Module, Attended] = {}
        self._tapped = tapped

    def batches(self, sequences: Sequence[Integers]) -> list[list[int]]:
        batches = functools.partial(prefix_batches, budget=self.budget)
        return apart_by_length(batches, sequences, self._tapped.model.rope_switches)

    def prepare(self, sequences: Sequence[Integers], last_only: bool) -> Pass:
        tapped, packing = self._tapped, Packing.of(sequences)
        inputs = {
            "input_ids": upload(packing.tokens[None], self.device),
            "position_ids": upload(packing.positions[None], self.device),
            # Without a mask, transformers searches the positions for packed sequences.
            "attention_mask": upload(np.ones((1, len(packing.tokens)), bool), self.device),
        }
        rows = upload(packing.rows(last_only), self.device)
        losses = PackedLosses(packing, last_only, self.device) if tapped.has_loss else None
        attention = PackedAttention(packing, self.device)
        for layer in self.attended.values():
            attention.kernel_for(layer.heads, layer.scoring)

        def run(take: Take) -> None:
            with self._packing(), attending(attention):
                output = tapped.run(tapped.body, lambda hook, values: take(hook, values, rows), **inputs)
            if losses:
                logits_of = functools.partial(self._logits, output, inputs["input_ids"])
                take(LOSS, losses(output.last_hidden_state[0], logits_of), None)

        return run

    @contextlib.contextmanager
    def _packing(self) -> Iterator[None]:
        """Use the registered attention function, and afterwards the model's own again."""
        config = self._tapped.body.config
        own = config._attn_implementation
        config._attn_implementation = _NAME
        token = _running.set(self)
        try:
            yield
        finally:
            _running.reset(token)
            config._attn_implementation = own

    def _logits(self, output: Any, tokens: Tensor, states: Tensor) -> Tensor:
        """The model's own head, with whatever scale or cap it has, on some of the body's final states."""
        some = copy.copy(output)
        some["last_hidden_state"] = states[None]
        with returning(self._tapped.body, some):
            logits: Tensor = self._tapped.whole(input_ids=tokens[:, :1], use_cache=False).logits
        return logits[0]
