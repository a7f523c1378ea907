"""The tuned GPT-2 engine: packed sequences, no logits, and nothing past the deepest hook."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from actstore.hooks import canonical, hook_name, layer_of
from actstore.models.attention import Attention, BandedAttention, FusedAttention
from actstore.models.devices import product_dtype
from actstore.models.model import GPT2_ACTIVATIONS, Model
from actstore.models.packing import Packing, prefix_batches
from actstore.models.products import Linear, linear_for
from actstore.models.weights import attention_scale, gpt2_weights
from actstore.stats import Integers


@dataclass(frozen=True)
class Block:
    norm_1: tuple[Tensor, Tensor]
    qkv: Linear
    attention_out: Linear
    norm_2: tuple[Tensor, Tensor]
    mlp_in: Linear
    mlp_out: Linear
    scale: float


class Gpt2Engine:
    """Matrix products and attention run in the precision's dtype; the residual stream and LayerNorms in float32."""

    def __init__(self, model: Model, hooks: Sequence[str], precision: str, device: torch.device) -> None:
        self.device = device
        self.budget = 32_768 if device.type == "cuda" else 2048
        self._config = model.config
        self._dtype = product_dtype(precision, device)
        self._names = {canonical(hook): hook for hook in hooks}
        depth = max(0 if name == hook_name(0, "resid_pre") else (layer_of(name) or 0) + 1 for name in self._names)
        try:
            weights = gpt2_weights(model)
            self._embeddings = [weights[f"{name}.weight"].to(device, torch.float32) for name in ("wte", "wpe")]
            self._blocks = [self._block(weights, layer) for layer in range(depth)]
        except KeyError as error:
            raise model.unusable(error) from error

    def _block(self, weights: dict[str, Tensor], layer: int) -> Block:
        def pair(name: str, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
            weight, bias = (weights[f"h.{layer}.{name}.{kind}"].to(self.device, dtype) for kind in ("weight", "bias"))
            return weight, bias

        def linear(name: str) -> Linear:
            return linear_for(self.device)(*pair(name, self._dtype))

        # Adding one vector to every key changes no attention weight. Without the keys' constant part, scores are
        # smaller, and so is their rounding.
        (_, shift), (weight, bias) = pair("ln_1"), pair("attn.c_attn")
        keys, bias = slice(len(shift), 2 * len(shift)), bias.clone()
        bias[keys] = -(shift[:, None] * weight[:, keys]).sum(dim=0)
        weights = {**weights, f"h.{layer}.attn.c_attn.bias": bias}

        return Block(
            pair("ln_1"),
            linear("attn.c_attn"),
            linear("attn.c_proj"),
            pair("ln_2"),
            linear("mlp.c_fc"),
            linear("mlp.c_proj"),
            attention_scale(self._config, layer),
        )

    def batches(self, sequences: Sequence[Integers]) -> list[list[int]]:
        return prefix_batches(sequences, self.budget)

    def forward(self, sequences: Sequence[Integers], last_only: bool) -> Iterator[tuple[str, Tensor]]:
        left = dict(self._names)
        for place, values, rows in self._places(Packing.of(sequences), last_only):
            if place in left:
                yield left.pop(place), values if rows is None else values.index_select(0, rows)
            if not left:
                return

    def _places(self, packing: Packing, last_only: bool) -> Iterator[tuple[str, Tensor, Tensor | None]]:
        """The forward pass, paused at each hook: its name, its values, and which of them are the rows."""
        kept = np.concatenate([path[-1:] if last_only else path for path in packing.paths])
        tokens, positions, nodes = (
            torch.from_numpy(a).to(self.device) for a in (packing.tokens, packing.positions, kept)
        )
        attend, approximate = self._attention(packing), GPT2_ACTIVATIONS[self._config["activation_function"]]

        rows: Tensor | None = nodes
        x = self._embeddings[0][tokens] + self._embeddings[1][positions]
        yield hook_name(0, "resid_pre"), x, rows
        for layer, block in enumerate(self._blocks):
            mixed = attend(block.qkv(self._normalised(x, block.norm_1)), block.scale)
            if last_only and block is self._blocks[-1]:  # no later attention will look at the other tokens
                x, mixed, rows = x[nodes], mixed[nodes], None
            update = block.attention_out(mixed)
            yield hook_name(layer, "attn_out"), update, rows
            x = x + update
            yield hook_name(layer, "resid_mid"), x, rows
            update = block.mlp_out(block.mlp_in.with_gelu(self._normalised(x, block.norm_2), approximate))
            yield hook_name(layer, "mlp_out"), update, rows
            x = x + update
            yield hook_name(layer, "resid_post"), x, rows

    def _normalised(self, x: Tensor, norm: tuple[Tensor, Tensor]) -> Tensor:
        return functional.layer_norm(x, x.shape[1:], *norm, self._config["layer_norm_epsilon"]).to(self._dtype)

    def _attention(self, packing: Packing) -> Attention:
        heads, head_width = self._config["n_head"], self._config["n_embd"] // self._config["n_head"]
        if self.device.type == "cpu":
            return BandedAttention(packing, heads, self._dtype)
        varlen = self._dtype == torch.bfloat16 and head_width % 8 == 0 and head_width <= 256
        return FusedAttention(packing, heads, self.device, varlen)
