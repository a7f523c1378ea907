"""An MLP as two products, with all between them done in place."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from actstore.models.layers.linear import Linear
from actstore.models.layers.norms import Norm, speed_up_after

_GELU_ROWS = 256  # at a time: a larger scratch array would be new pages from the system at every call


def _tanh_gelu(x: Tensor) -> Tensor:
    """On a CPU as x σ(2u), which equals x (1 + tanh u) / 2: torch's sigmoid is three times as fast as its tanh."""
    if x.is_cuda or x.dtype != torch.float32:
        return functional.gelu(x, approximate="tanh")
    slope = 2 * math.sqrt(2 / math.pi)
    for rows in x.split(_GELU_ROWS):
        rows.mul_(torch.addcmul(x.new_tensor(slope), rows, rows, value=0.044715 * slope).mul_(rows).sigmoid_())
    return x


# Each may overwrite its input, and none gives a larger magnitude than it is given.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functools.partial(functional.silu, inplace=True),
    "tanh_gelu": _tanh_gelu,
    "gelu": functional.gelu,
    "relu": torch.relu_,
}


class Mlp(nn.Module):
    """If `up` has twice as many outputs as there are hidden units, the first half is their gate."""

    def __init__(self, up: Linear, activation: str, down: Linear, down_name: str = "down") -> None:
        """The last layer keeps the name that it has in the model, since a hook may lie at its input."""
        super().__init__()
        self.joined = up
        self.add_module(down_name, down)
        self._down_name = down_name
        self._activation = ACTIVATIONS[activation]
        self._units = down.in_features
        self._is_gated = up.out_features == 2 * down.in_features
        self._product_fits = True

    def speed_up(self, norm: Norm | None) -> None:
        """`norm` gives the MLP its input, if one does."""
        bounds = speed_up_after(norm, self.joined, [self._units] * (2 if self._is_gated else 1))
        if bounds and self._is_gated:
            self._product_fits = self.joined.arithmetic.holds(float((bounds[0] * bounds[1]).max()), least=16)
        self.joined.uses_scratch = True
        self.output_layer.speed_up()

    @property
    def output_layer(self) -> Linear:
        down: Linear = getattr(self, self._down_name)
        return down

    def hidden(self, x: Tensor) -> Tensor:
        """From (rows, width) inputs to the hidden units."""
        both = self.joined(x)
        hidden = self._activation(both[:, : self._units])
        if not self._is_gated:
            return hidden
        return (hidden if self._product_fits else hidden.float()).mul_(both[:, self._units :])

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.output_layer(self.hidden(x.flatten(0, -2)).unflatten(0, x.shape[:-1]))
        return output
