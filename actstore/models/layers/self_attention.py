"""A block's attention over packed sequences: one product for queries, keys and values, and RoPE as one more."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from actstore.models.layers.attention import Heads, Scoring, current_attention
from actstore.models.layers.linear import Linear
from actstore.models.layers.norms import Norm, speed_up_after


class SelfAttention(nn.Module):
    """It takes the arguments of a Hugging Face attention module, and attends as `current_attention` does.

    RoPE turns pairs of a head's coordinates. Here the two of a pair are neighbours, so that they are a complex number.
    """

    def __init__(
        self,
        qkv: Linear,
        out: Linear,
        heads: Heads,
        scoring: Scoring,
        *,
        turned_pairs: int = 0,
        norms: Sequence[Norm] = (),
        out_name: str = "out",
    ) -> None:
        """`norms` are those of the queries and of the keys. `out` keeps its name, since a hook may lie at its input."""
        super().__init__()
        self.joined = qkv
        self.norms = nn.ModuleList(norms)
        self.add_module(out_name, out)
        self._out_name = out_name
        self.heads = heads
        self.scoring = scoring
        self._turned_pairs = turned_pairs

    def speed_up(self, norm: Norm | None, dtype: torch.dtype) -> None:
        """`norm` gives the attention its input, if one does. Queries, keys and values are rounded to `dtype`."""
        self.scoring = dataclasses.replace(self.scoring, dtype=dtype)
        if dtype == self.joined.arithmetic.dtype:
            counts = (self.heads.queries, self.heads.keys, self.heads.keys)
            speed_up_after(norm, self.joined, [count * self.heads.width for count in counts])
        else:
            self.joined.speed_up()
        self.joined.uses_scratch = True
        self.output_layer.speed_up()

    @property
    def output_layer(self) -> Linear:
        layer: Linear = getattr(self, self._out_name)
        return layer

    def mixed(self, x: Tensor, rope: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """From (nodes, width) inputs to the heads' outputs, side by side."""
        queries, keys, _, _ = self.heads
        qkv = self.joined(x).view(len(x), queries + 2 * keys, -1)
        turned, value = qkv.split([queries + keys, keys], dim=1)
        if self.norms:
            pairs = zip(self.norms, turned.split([queries, keys], dim=1), strict=True)
            turned = torch.cat([_normalised(norm, heads) for norm, heads in pairs], dim=1)
        if self._turned_pairs:
            assert rope is not None
            cos, sin = (table.view(len(x), 1, -1)[:, :, : self._turned_pairs] for table in rope)
            turned = turned.float()
            numbers = torch.view_as_complex(turned[:, :, : 2 * self._turned_pairs].unflatten(2, (-1, 2)))
            numbers.mul_(torch.complex(cos, sin))
        return current_attention.get()(turned[:, :queries], turned[:, queries:], value, self.scoring)

    def forward(self, hidden_states: Tensor, position_embeddings: Any = None, **_: Any) -> tuple[Tensor, None]:
        mixed = self.mixed(hidden_states[0], position_embeddings)
        return self.output_layer(mixed[None]), None


def _normalised(norm: nn.Module, heads: Tensor) -> Tensor:
    """A norm spans one head, or all of them."""
    assert isinstance(norm, Norm)
    normalised: Tensor = norm(heads.reshape(len(heads), -1, len(norm.gain)))
    return normalised.view(heads.shape)
