"""The packed engine: Hugging Face's own forward pass, on sequences that are packed into one row, with our attention.

Outside attention a decoder works on each token alone, given its position. So all that must know where one sequence
ends and the next begins is the attention function, and transformers lets us register one.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from actstore.hooks import LOSS
from actstore.models.attention import Attention, Heads, Scoring, attention_for
from actstore.models.devices import full_float32
from actstore.models.engines.plain import PlainEngine
from actstore.models.engines.protocol import Engine, Pass, Take
from actstore.models.engines.tapping import TappedModel
from actstore.models.losses import PackedLosses
from actstore.models.model import Model
from actstore.models.packing import Packing, apart_by_length, prefix_batches
from actstore.stats import Integers

_NAME = "actstore_packed"


def served_hooks(model: Model) -> dict[str, int]:
    return model.family_hooks


@dataclass(frozen=True)
class _Mask:
    """Stands where a layer's mask would. The mask says whether a window slides; a layer's arguments may not."""

    window: int | None


def _make_mask(local_size: int | None = None, **_: Any) -> _Mask:
    return _Mask(local_size)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Mask,
    *,
    packed: tuple[Attention, torch.dtype],
    scaling: float,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """From (1, heads, nodes, head width) tensors to one of (1, nodes, heads, head width)."""
    attention, dtype = packed
    query, key, value = (x[0].transpose(0, 1).to(dtype) for x in (query, key, value))
    mixed = attention(query, key, value, Scoring(scaling, attention_mask.window, softcap, s_aux))
    return mixed.view(1, *query.shape), None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, _make_mask)


class PackedEngine:
    warning: str | None = None

    def __init__(self, tapped: TappedModel) -> None:
        model = tapped.model
        self.device = tapped.device
        self.budget = 16_384 if self.device.type == "cuda" else 1024
        self.may_cut = not model.rope_switches
        self._tapped = tapped
        self._heads = Heads(model.heads, model.config.get("num_key_value_heads") or model.heads)

    def batches(self, sequences: Sequence[Integers]) -> list[list[int]]:
        batches = functools.partial(prefix_batches, budget=self.budget)
        return apart_by_length(batches, sequences, self._tapped.model.rope_switches)

    def prepare(self, sequences: Sequence[Integers], last_only: bool) -> Pass:
        tapped, packing = self._tapped, Packing.of(sequences)
        arrays = (packing.tokens[None], packing.positions[None], np.ones((1, len(packing.tokens)), bool))
        tokens, positions, everything = (torch.from_numpy(array).to(self.device) for array in arrays)
        rows = torch.from_numpy(packing.rows(last_only)).to(self.device)
        inputs = {
            "input_ids": tokens,
            "position_ids": positions,
            "attention_mask": everything,  # without one, transformers searches the positions for packed sequences
            "use_cache": False,
            "packed": (attention_for(packing, self._heads, self.device, tapped.dtype), tapped.dtype),
        }
        losses = PackedLosses(packing, last_only, self.device) if tapped.has_loss else None

        def run(take: Take) -> None:
            with tapped.attention(_NAME):
                output = tapped.run(tapped.body, lambda hook, x: take(hook, x[0].index_select(0, rows)), **inputs)
            if losses:
                take(LOSS, losses(output.last_hidden_state[0], self._logits))

        return run

    def _logits(self, states: Tensor) -> Tensor:
        logits: Tensor = self._tapped.whole.get_output_embeddings()(states).float()
        cap = self._tapped.model.config.get("final_logit_softcapping")
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits


def checked_engine(model: Model, hooks: Sequence[str], precision: str, device: torch.device) -> Engine:
    """The packed engine if it agrees here with the plain model, and otherwise the plain engine, with a `warning`."""
    tapped = TappedModel(model, hooks, precision, device)
    packed, plain = PackedEngine(tapped), PlainEngine(tapped)
    if (fault := _disagreement(packed, plain, tapped)) is None:
        return packed
    plain.warning = (
        f"The packed engine does not agree with Hugging Face's own run of {model.name}: {fault}. Going on with "
        "Hugging Face's, which gives the right values but is slower."
    )
    return plain


def _disagreement(packed: Engine, plain: Engine, tapped: TappedModel) -> str | None:
    """Three short sequences, of which two share a prefix, go through the packed engine together and the other alone."""
    longest = min(12, tapped.model.context, *tapped.model.rope_switches)
    one, other = np.random.default_rng(0).integers(tapped.model.vocabulary_size, size=(2, 12))
    sequences = [ids[:longest] for ids in (one, np.append(one[:9], other[:2]), other[:5])]
    alone = [_values(plain, [ids]) for ids in sequences]
    try:
        together = _values(packed, sequences)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # whatever a newer transformers does differently
        return f"it failed with {type(error).__name__} ({str(error).partition(chr(10))[0]:.120})"
    for hook, ours in together.items():
        theirs = torch.cat([values[hook] for values in alone])
        errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1).clamp(min=1 if hook == LOSS else 1e-12)
        # In bfloat16 a single row may be far off in both, as when rounding sends a token to another expert.
        gap, bound = (errors.max(), 1e-3) if tapped.dtype == torch.float32 else (errors.quantile(0.75), 0.1)
        if theirs.isfinite().all() and not gap <= bound:
            return f"{hook} differs by {gap:.1%}"
    return None


def _values(engine: Engine, sequences: Sequence[Integers]) -> dict[str, Tensor]:
    values: dict[str, Tensor] = {}
    with full_float32():
        engine.prepare(sequences, False)(lambda hook, rows: values.update({hook: rows.float().cpu()}))
    return values
