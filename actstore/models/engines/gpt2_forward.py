"""GPT-2, built from the fast layers without transformers, which takes seconds to import."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from actstore.hooks import HEAD_OUTPUTS, HIDDEN_UNITS, LOSS, canonical, hook_name, layer_of
from actstore.models.devices import upload
from actstore.models.engines.protocol import Pass, Take
from actstore.models.layers.attention import Heads, PackedAttention, Scoring, attending
from actstore.models.layers.linear import Arithmetic, Linear
from actstore.models.layers.mlp import Mlp
from actstore.models.layers.norms import Norm
from actstore.models.layers.self_attention import SelfAttention
from actstore.models.losses import PackedLosses
from actstore.models.model import GPT2_ACTIVATIONS, Model
from actstore.models.packing import Packing, prefix_batches
from actstore.models.weights import attention_scale, gpt2_head, gpt2_weights
from actstore.stats import Integers


@dataclass(frozen=True)
class Gpt2Block:
    attention_norm: Norm
    attention: SelfAttention
    mlp_norm: Norm
    mlp: Mlp


class Gpt2Engine:
    may_cut = True
    warning: str | None = None

    def __init__(self, model: Model, hooks: Sequence[str], dtype: torch.dtype, device: torch.device) -> None:
        self.device = device
        self.budget = 32_768 if device.type == "cuda" else 2048
        self._config = model.config
        self._arithmetic = Arithmetic(device, dtype)
        self._names = {canonical(hook): hook for hook in hooks}
        depth = max(0 if name == hook_name(0, "resid_pre") else (layer_of(name) or 0) + 1 for name in self._names)
        try:
            weights = gpt2_weights(model)
            self._embeddings = [weights[f"{name}.weight"].to(device) for name in ("wte", "wpe")]
            self._blocks = [self._block(weights, layer) for layer in range(model.layers if LOSS in hooks else depth)]
            if LOSS in hooks:
                self._final_norm = self._norm(weights, "ln_f")
                self._head = Linear(gpt2_head(weights, self._config), None, self._arithmetic)
                self._head.speed_up()
        except KeyError as error:
            raise model.unusable(error) from error

    def _norm(self, weights: dict[str, Tensor], name: str) -> Norm:
        gain, shift = (weights[f"{name}.{kind}"].to(self.device, torch.float32) for kind in ("weight", "bias"))
        return Norm(gain, shift, self._config["layer_norm_epsilon"], centres=True)

    def _block(self, weights: dict[str, Tensor], layer: int) -> Gpt2Block:
        def linear(name: str) -> Linear:
            return Linear(weights[f"h.{layer}.{name}.weight"].T, weights[f"h.{layer}.{name}.bias"], self._arithmetic)

        attention_norm, mlp_norm = (self._norm(weights, f"h.{layer}.{name}") for name in ("ln_1", "ln_2"))
        qkv = linear("attn.c_attn")
        # Adding one vector to every key changes no attention weight. Without the keys' constant part, scores are
        # smaller, and so is their rounding.
        assert qkv.bias is not None
        assert attention_norm.shift is not None
        keys = slice(qkv.in_features, 2 * qkv.in_features)
        qkv.bias = qkv.bias.clone()
        qkv.bias[keys] = -(qkv.weight[keys] * attention_norm.shift).sum(dim=1)

        count = self._config["n_head"]
        heads = Heads(count, count, qkv.in_features // count, qkv.in_features // count)
        attention = SelfAttention(qkv, linear("attn.c_proj"), heads, Scoring(attention_scale(self._config, layer)))
        mlp = Mlp(linear("mlp.c_fc"), GPT2_ACTIVATIONS[self._config["activation_function"]], linear("mlp.c_proj"))
        attention.speed_up(attention_norm, self._attention_dtype(attention_norm, qkv))
        mlp.speed_up(mlp_norm)
        return Gpt2Block(attention_norm, attention, mlp_norm, mlp)

    def _attention_dtype(self, norm: Norm, qkv: Linear) -> torch.dtype:
        dtype = self._arithmetic.dtype
        if dtype == torch.float16 and not self._arithmetic.holds(float(norm.largest_products(qkv).max()), least=0):
            return torch.float32
        return dtype

    def batches(self, sequences: Sequence[Integers]) -> list[list[int]]:
        return prefix_batches(sequences, self.budget)

    def prepare(self, sequences: Sequence[Integers], last_only: bool) -> Pass:
        packing = Packing.of(sequences)
        arrays = (packing.tokens, packing.positions, packing.rows(last_only))
        tokens, positions, rows = (upload(array, self.device) for array in arrays)
        losses = PackedLosses(packing, last_only, self.device) if LOSS in self._names else None
        attention = PackedAttention(packing, self.device)
        for block in self._blocks:
            attention.kernel_for(block.attention.heads, block.attention.scoring)

        def run(take: Take) -> None:
            left = dict(self._names)
            with attending(attention):
                for hook, values, wanted in self._hooks(tokens, positions, rows, last_only and not losses):
                    if hook in left:
                        take(left.pop(hook), values, wanted)
                    if not left:
                        return
            assert losses
            take(LOSS, losses(self._final_norm(values), self._head), None)

        return run

    def _hooks(
        self, tokens: Tensor, positions: Tensor, nodes: Tensor, narrows: bool
    ) -> Iterator[tuple[str, Tensor, Tensor | None]]:
        """The forward pass, paused at each hook: its name, its values, and which of them are the rows."""
        rows: Tensor | None = nodes
        x = self._embeddings[0].index_select(0, tokens).float().add_(self._embeddings[1].index_select(0, positions))
        yield hook_name(0, "resid_pre"), x, rows
        for layer, block in enumerate(self._blocks):
            mixed = block.attention.mixed(block.attention_norm(x))
            if narrows and block is self._blocks[-1]:  # no later attention will look at the other tokens
                x = x[nodes]
                mixed = mixed[nodes]
                rows = None
            yield f"blocks.{layer}.{HEAD_OUTPUTS}", mixed, rows
            update = block.attention.output_layer(mixed)
            yield hook_name(layer, "attn_out"), update, rows
            yield hook_name(layer, "resid_mid"), x.add_(update), rows
            hidden = block.mlp.hidden(block.mlp_norm(x))
            yield f"blocks.{layer}.{HIDDEN_UNITS}", hidden, rows
            update = block.mlp.output_layer(hidden)
            yield hook_name(layer, "mlp_out"), update, rows
            yield hook_name(layer, "resid_post"), x.add_(update), rows
