"""RMSNorm and LayerNorm. What a norm gives is bounded, which tells whether the products after it fit float16."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from actstore.models.layers.linear import Linear


class Norm(nn.Module):
    def __init__(self, gain: Tensor, shift: Tensor | None, epsilon: float, centres: bool) -> None:
        """Only a norm that `centres` its rows, a LayerNorm, can have a shift."""
        super().__init__()
        self.gain = gain
        self.shift = shift
        self.epsilon = epsilon
        self.centres = centres

    @property
    def weight(self) -> Tensor:
        """Mamba, for one, asks its norms for their type."""
        return self.gain

    def forward(self, x: Tensor) -> Tensor:
        x = x.float()
        if self.centres:
            return functional.layer_norm(x, self.gain.shape, self.gain, self.shift, self.epsilon)
        if x.is_cuda:
            return functional.rms_norm(x, self.gain.shape, self.gain, self.epsilon)
        # On a CPU, torch's own makes three new arrays.
        mean_squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(len(self.gain))
        return torch.mul(x, mean_squares.add_(self.epsilon).rsqrt_()).mul_(self.gain)

    def reordered(self, order: Tensor) -> "Norm":
        """Return the norm for rows whose coordinates come in this order."""
        return Norm(self.gain[order], None if self.shift is None else self.shift[order], self.epsilon, self.centres)

    def largest_output(self) -> float:
        """Before its gain, a row is at most as long as the root of its width."""
        bounds = math.sqrt(len(self.gain)) * self.gain.abs()
        return float((bounds if self.shift is None else bounds + self.shift.abs()).max())

    def largest_products(self, linear: Linear) -> Tensor:
        """For each output of a layer that reads this norm, the largest magnitude that any input can give it."""
        weight = linear.weight
        constant = weight.new_zeros(len(weight)) if linear.bias is None else linear.bias
        if self.shift is not None:
            constant = constant + weight @ self.shift
        lengths: Tensor = torch.linalg.vector_norm(weight * self.gain, dim=1)
        return math.sqrt(len(self.gain)) * lengths + constant.abs()


def speed_up_after(norm: Norm | None, linear: Linear, parts: list[int]) -> list[Tensor] | None:
    """Speed up a layer that may read a norm, and whose outputs are parts of these sizes, such as q, k and v.

    Returns the bounds of each part's outputs if they are given in float16.
    """
    arithmetic = linear.arithmetic
    if arithmetic.dtype != torch.float16:
        linear.speed_up(input_fits=True, output_fits=True)
        return None
    if norm is None or not arithmetic.holds(norm.largest_output()):
        linear.speed_up()
        return None
    bounds = list(norm.largest_products(linear).split(parts))
    output_fits = all(arithmetic.holds(float(part.max())) for part in bounds)
    linear.speed_up(input_fits=True, output_fits=output_fits)
    return bounds if output_fits else None
