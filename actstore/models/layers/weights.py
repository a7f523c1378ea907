"""The large weights outside linear layers. They stay in half precision, while the model around them is in float32."""

from typing import Any

import torch
from torch import Tensor, nn

from actstore.models.devices import empty
from actstore.models.layers.linear import Arithmetic


class Embedding(nn.Module):
    """A table of which only the rows that are looked up are widened."""

    def __init__(self, original: nn.Embedding, device: torch.device) -> None:
        super().__init__()
        self.padding_idx = original.padding_idx
        self._table = original.weight.data.to(device)

    @property
    def weight(self) -> Tensor:
        return self._table.float()

    def forward(self, ids: Tensor) -> Tensor:
        rows = empty((ids.numel(), self._table.shape[1]), self._table.dtype, ids.device)
        return torch.index_select(self._table, 0, ids.flatten(), out=rows).float().view(*ids.shape, -1)


class Experts(nn.Module):
    """A mixture's experts, whose weights are stacked in one module that multiplies them itself.

    Its products cannot be scaled. So if a result overflows float16, it is computed again in float32.
    """

    def __init__(self, original: nn.Module, arithmetic: Arithmetic) -> None:
        super().__init__()
        original.to(arithmetic.device, None if arithmetic.dtype == torch.float32 else arithmetic.dtype)
        self._arithmetic = arithmetic
        self._dtype = torch.float32
        self._original: nn.Module
        vars(self)["_original"] = original  # not as a child, or its weights would be widened with the model's

    def speed_up(self) -> None:
        self._dtype = self._arithmetic.dtype
        if not self._arithmetic.is_narrow and not self._arithmetic.saves_memory:
            self._original.float()

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._dtype != torch.float32 and self._arithmetic.is_narrow:
            output = self._original(x.to(self._dtype), *args, **kwargs)
            if self._dtype == torch.bfloat16 or output.isfinite().all():
                return output.float()
        elif self._dtype != torch.float32:
            rounded = x.to(self._dtype)
            x = torch.where(rounded.isfinite(), rounded, x)
        widened = {name: weight.float() for name, weight in self._original.named_parameters()}
        return torch.func.functional_call(self._original, widened, (x, *args), kwargs)
