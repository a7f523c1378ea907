"""A linear layer that multiplies in float32, float16 or bfloat16, by the routine that suits the device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from actstore.models.devices import empty, multiplies_natively

_FLOAT16_MAX = torch.finfo(torch.float16).max
# If even the largest value is under this, the usual ones come near float16's subnormal range, and lose digits.
_FLOAT16_SMALL = 2.0**-4
_SMALL_WEIGHT = 2.0**-10


@dataclass(frozen=True)
class Arithmetic:
    """Where a model multiplies, and in which type."""

    device: torch.device
    dtype: torch.dtype
    saves_memory: bool = False  # weights that were saved in half precision stay so, and are widened for each product
    _scratch: list[Tensor] = field(default_factory=lambda: [torch.empty(0)], compare=False)

    def scratch(self, rows: int, width: int) -> Tensor:
        """A CPU's float32 array that all of a model's layers share. A new one would be new pages from the system."""
        if len(self._scratch[0]) < rows * width:
            self._scratch[0] = empty((rows * width,), torch.float32, self.device)
        return self._scratch[0][: rows * width].view(rows, width)

    @property
    def is_narrow(self) -> bool:
        """Whether the hardware multiplies in half precision. Otherwise the same rounding is done in float32."""
        return self.dtype != torch.float32 and multiplies_natively(self.dtype, self.device)

    def holds(self, largest: float, least: float = _FLOAT16_SMALL) -> bool:
        """Whether values whose magnitude can reach `largest` need no scale in this type."""
        return self.dtype != torch.float16 or least <= largest <= _FLOAT16_MAX


class Linear(nn.Module):
    """x @ weight.T + bias. It multiplies in float32 until `speed_up` is called, and then as its arithmetic says.

    float16 ends at 65,504, which the products of real models pass. So each row of the input is scaled to at most 1,
    and the result is taken in float32. `speed_up` can leave out either step for a caller that knows its values' range.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, arithmetic: Arithmetic) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.bias = None if bias is None else bias.to(arithmetic.device, torch.float32)
        self.arithmetic = arithmetic
        self._input_dtype = self._output_dtype = torch.float32
        self.uses_scratch = False  # whether a result may be overwritten by the next such layer's
        self._scales_rows = False
        weight = weight.to(arithmetic.device)
        self._weight_scales = _scales_for_float16(weight) if arithmetic.dtype == torch.float16 else None
        if self._weight_scales is not None:
            weight = weight.float() / self._weight_scales[:, None]
        self._weight = weight if arithmetic.dtype == torch.float32 else weight.to(arithmetic.dtype)

    @classmethod
    def joining(cls, layers: Sequence[Self], order: Tensor | None = None) -> Self:
        """Return one layer that gives the outputs of these side by side, or in the given order."""
        if len(layers) == 1 and order is None:
            return layers[0]
        is_scaled = any(layer._weight_scales is not None for layer in layers)
        weights = [layer.weight if is_scaled else layer._weight for layer in layers]
        axis = 0 if weights[0].is_contiguous() else 1  # the result lies in memory as they do
        weight = torch.cat([weight.movedim(0, axis) for weight in weights], dim=axis)
        if order is not None:
            weight = weight.index_select(axis, order)
        bias = None
        if any(layer.bias is not None for layer in layers):
            zeros = torch.zeros(max(layer.out_features for layer in layers), device=weight.device)
            bias = torch.cat([zeros[: layer.out_features] if layer.bias is None else layer.bias for layer in layers])
            bias = bias if order is None else bias.index_select(0, order)
        return cls(weight.movedim(axis, 0), bias, layers[0].arithmetic)

    @property
    def weight(self) -> Tensor:
        """A float32 copy, for a model that uses its layer's weight itself."""
        weight = self._weight.to_dense().float()
        return weight if self._weight_scales is None else weight * self._weight_scales[:, None]

    def speed_up(self, input_fits: bool = False, output_fits: bool = False) -> None:
        """Multiply in the arithmetic's type from now on. With `output_fits`, the result may have that type too."""
        arithmetic = self.arithmetic
        self._input_dtype = arithmetic.dtype
        self._scales_rows = arithmetic.dtype == torch.float16 and not input_fits
        if output_fits and not self._scales_rows and self._weight_scales is None:
            self._output_dtype = arithmetic.dtype
        if not arithmetic.is_narrow and not arithmetic.saves_memory:
            self._widened()
        if uses_onednn(arithmetic.device) and (arithmetic.is_narrow or self._weight.dtype == torch.float32):
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight.contiguous(), 1024)

    def release(self) -> None:
        """Free the weight of a layer that has been joined to others."""
        del self._weight

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features)
        row_scales = None
        if self._scales_rows and rows.dtype != torch.float16:
            row_scales = torch.linalg.vector_norm(rows, math.inf, dim=1, keepdim=True).clamp_(min=1e-30)
            rows = torch.div(rows, row_scales, out=torch.empty_like(rows, dtype=torch.float16))
        scales = [some for some in (row_scales, self._weight_scales) if some is not None]
        product = self._product(rows.to(self._input_dtype), None if scales else self.bias)
        for some in scales:
            product.mul_(some)
        if scales and self.bias is not None:
            product.add_(self.bias)
        return product.to(self._output_dtype).view(*x.shape[:-1], self.out_features)

    def _widened(self) -> Tensor:
        """The weight in float32, which is kept if there is room. A CPU is 3% faster with it stored by columns."""
        weight = self._weight
        if self.arithmetic.is_narrow or self.arithmetic.saves_memory:
            return weight if weight.dtype == torch.float32 else weight.float()
        if not weight.is_mkldnn and (weight.dtype != torch.float32 or not weight.T.is_contiguous()):
            self._weight = weight.new_empty(weight.T.shape, dtype=torch.float32).copy_(weight.T).T
        return self._weight

    def _product(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        weight = self._weight
        if rows.dtype == torch.float32 or not self.arithmetic.is_narrow:
            rows = rows.float()
            weight = self._widened()
        elif rows.is_cuda and self._output_dtype == torch.float32:
            product = torch.mm(rows, weight.T, out_dtype=torch.float32)
            return product if bias is None else product.add_(bias)
        bias = None if bias is None else bias.to(rows.dtype)
        if weight.is_mkldnn:
            result: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
            return result
        if rows.is_cpu and 4 < len(rows) < 12:  # MKL rounds these by the number of threads, and so of workers
            return functional.linear(functional.pad(rows, (0, 0, 0, 12 - len(rows))), weight, bias)[: len(rows)]
        if self.uses_scratch and rows.is_cpu and rows.dtype == torch.float32:
            out = self.arithmetic.scratch(len(rows), self.out_features)
            return torch.mm(rows, weight.T, out=out) if bias is None else torch.addmm(bias, rows, weight.T, out=out)
        return functional.linear(rows, weight, bias)


def _scales_for_float16(weight: Tensor) -> Tensor | None:
    """A power of two for each row of a weight, unless float16 holds it well as it is."""
    largest: Tensor = torch.linalg.vector_norm(weight, math.inf, dim=1).float()
    tiny = (largest > 0) & (largest < _SMALL_WEIGHT)
    if largest.max() <= _FLOAT16_MAX and tiny.float().mean() < 0.1:  # a few dead units do not matter
        return None
    return largest.clamp(min=1e-30).log2().ceil().exp2()


def uses_onednn(device: torch.device) -> bool:
    """Whether to multiply with oneDNN. With AVX-512 it is up to twice as fast as torch's own routine.

    The two round differently, so no timing may decide: a resumed run, or a second worker, could choose the other.
    """
    is_built = all(hasattr(torch.ops.mkldnn, name) for name in ("_reorder_linear_weight", "_linear_pointwise"))
    return is_built and device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_f"))
