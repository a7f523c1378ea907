"""The tuned GPT-2 engine: packed sequences, and nothing past the deepest hook."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from actstore.hooks import LOSS, canonical, hook_name, layer_of
from actstore.models.attention import Attention, Heads, Scoring, attention_for
from actstore.models.devices import product_dtype
from actstore.models.engines.protocol import Pass, Take
from actstore.models.families import HIDDEN_UNITS
from actstore.models.losses import PackedLosses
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

    may_cut = True
    warning: str | None = None

    def __init__(self, model: Model, hooks: Sequence[str], precision: str, device: torch.device) -> None:
        self.device = device
        self.budget = 32_768 if device.type == "cuda" else 2048
        self._config = model.config
        self._dtype = product_dtype(precision, device)
        self._names = {canonical(hook): hook for hook in hooks}
        depth = max(0 if name == hook_name(0, "resid_pre") else (layer_of(name) or 0) + 1 for name in self._names)
        try:
            weights = gpt2_weights(model)
            self._embeddings = [weights[f"{name}.weight"].to(device) for name in ("wte", "wpe")]
            self._blocks = [self._block(weights, layer) for layer in range(model.layers if LOSS in hooks else depth)]
            if LOSS in hooks:
                weight, bias = (weights[f"ln_f.{kind}"].to(device, torch.float32) for kind in ("weight", "bias"))
                head = weights["wte.weight" if self._config.get("tie_word_embeddings", True) else "lm_head.weight"]
                self._final_norm, self._head = (weight, bias), linear_for(device)(head.to(device, self._dtype).T, None)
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

    def prepare(self, sequences: Sequence[Integers], last_only: bool) -> Pass:
        packing, heads = Packing.of(sequences), self._config["n_head"]
        arrays = (packing.tokens, packing.positions, packing.rows(last_only))
        tokens, positions, rows = (torch.from_numpy(array).to(self.device) for array in arrays)
        attend = attention_for(packing, Heads(heads, heads), self.device, self._dtype)
        losses = PackedLosses(packing, last_only, self.device) if LOSS in self._names else None

        def run(take: Take) -> None:
            left = dict(self._names)
            for hook, values, chosen in self._hooks(tokens, positions, rows, attend, last_only and not losses):
                if hook in left:
                    take(left.pop(hook), values if chosen is None else values.index_select(0, chosen))
                if not left:
                    return
            assert losses
            take(LOSS, losses(self._normalised(values, self._final_norm), self._head))

        return run

    def _hooks(
        self, tokens: Tensor, positions: Tensor, nodes: Tensor, attend: Attention, narrows: bool
    ) -> Iterator[tuple[str, Tensor, Tensor | None]]:
        """The forward pass, paused at each hook: its name, its values, and which of them are the rows."""
        approximate = GPT2_ACTIVATIONS[self._config["activation_function"]]
        rows: Tensor | None = nodes
        x = self._embeddings[0][tokens].float() + self._embeddings[1][positions]
        yield hook_name(0, "resid_pre"), x, rows
        for layer, block in enumerate(self._blocks):
            qkv = block.qkv(self._normalised(x, block.norm_1)).unflatten(1, (3, self._config["n_head"], -1))
            mixed = attend(qkv[:, 0], qkv[:, 1], qkv[:, 2], Scoring(block.scale))
            if narrows and block is self._blocks[-1]:  # no later attention will look at the other tokens
                x, mixed, rows = x[nodes], mixed[nodes], None
            update = block.attention_out(mixed)
            yield hook_name(layer, "attn_out"), update, rows
            yield hook_name(layer, "resid_mid"), x.add_(update), rows
            hidden = block.mlp_in.with_gelu(self._normalised(x, block.norm_2), approximate)
            yield f"blocks.{layer}.{HIDDEN_UNITS}", hidden, rows
            update = block.mlp_out(hidden)
            yield hook_name(layer, "mlp_out"), update, rows
            yield hook_name(layer, "resid_post"), x.add_(update), rows

    def _normalised(self, x: Tensor, norm: tuple[Tensor, Tensor]) -> Tensor:
        return functional.layer_norm(x, x.shape[1:], *norm, self._config["layer_norm_epsilon"]).to(self._dtype)
