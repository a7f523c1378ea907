"""A linear layer, by the matrix product that suits the device."""

import math
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

_GELU_ROWS = 256  # at a time: a larger scratch array would be new pages from the system at every call


class Linear(Protocol):
    """x @ weight + bias, for a (inputs, outputs) weight."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None: ...

    def __call__(self, x: Tensor) -> Tensor: ...

    def with_gelu(self, x: Tensor, approximate: str) -> Tensor: ...


class TorchLinear:
    """torch's own product: cuBLAS, MKL or Accelerate."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = weight, bias

    def __call__(self, x: Tensor) -> Tensor:
        return _product(x, self._weight.T, self._bias)

    def with_gelu(self, x: Tensor, approximate: str) -> Tensor:
        if x.is_cuda and approximate == "tanh" and self._bias is not None:  # cuBLASLt fuses it in
            return torch._addmm_activation(self._bias, x, self._weight, use_gelu=True)
        if approximate == "tanh" and x.dtype == torch.float32:
            return _tanh_gelu_in_place(self(x))
        return functional.gelu(self(x), approximate=approximate)


class WideningLinear(TorchLinear):
    """Keeps a half-precision weight as it is, and widens it for each product: float32's values in half its memory."""

    def __call__(self, x: Tensor) -> Tensor:
        return _product(x, self._weight.T.to(x.dtype), self._bias)

    def with_gelu(self, x: Tensor, approximate: str) -> Tensor:
        return functional.gelu(self(x), approximate=approximate)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """MKL rounds a product of 5 to 11 rows by the number of threads, and so of workers. Twelve it does not."""
    if x.is_cpu and 4 < (rows := math.prod(x.shape[:-1])) < 12:
        filled = functional.pad(x.reshape(rows, -1), (0, 0, 0, 12 - rows))
        return functional.linear(filled, weight, bias)[:rows].view(*x.shape[:-1], -1)
    return functional.linear(x, weight, bias)


def _tanh_gelu_in_place(x: Tensor) -> Tensor:
    """As x σ(2u), which equals x (1 + tanh u) / 2: torch's sigmoid is three times as fast as its tanh on a CPU."""
    slope = 2 * math.sqrt(2 / math.pi)
    for rows in x.split(_GELU_ROWS):
        rows.mul_(torch.addcmul(x.new_tensor(slope), rows, rows, value=0.044715 * slope).mul_(rows).sigmoid_())
    return x


class OneDnnLinear:
    """oneDNN's product, with the weights laid out for it once, and the bias and the GELU fused in."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = torch.ops.mkldnn._reorder_linear_weight(weight.t(), 1024), bias

    def __call__(self, x: Tensor) -> Tensor:
        result: Tensor = torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, "none", [], "")
        return result

    def with_gelu(self, x: Tensor, approximate: str) -> Tensor:
        result: Tensor = torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, "gelu", [], approximate)
        return result


class Product(torch.nn.Module):
    """A Linear in the place of a model's own linear layer."""

    def __init__(self, linear: Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self._linear, self._dtype = linear, dtype

    def forward(self, x: Tensor) -> Tensor:
        return self._linear(x.to(self._dtype))


def linear_for(device: torch.device) -> type[Linear]:
    """oneDNN's product on a CPU with AVX-512, and torch's own elsewhere.

    With AVX-512, oneDNN is up to twice as fast. With AVX2 it gains nothing, and fusing the GELU slows it by a third.
    The two round differently, so no timing may decide: a resumed run, or a second worker, could choose the other.
    """
    built = all(hasattr(torch.ops.mkldnn, name) for name in ("_reorder_linear_weight", "_linear_pointwise"))
    wide = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_f")
    return OneDnnLinear if built and wide else TorchLinear
