"""Building and running a model for the shapes of its tensors alone, without the memory of its weights.

torch's meta device will not do: TransformerLens and mixtures of experts branch on values, and it has none. Here a
large tensor is *hollow* instead: a single zero, seen through strides of zero. What is computed from one is zero too.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as trees
from torch.utils._python_dispatch import TorchDispatchMode

_MOST_SOLID_VALUES = 1 << 16
_FACTORIES = {getattr(torch.ops.aten, name) for name in ("empty", "zeros", "ones", "full", "rand", "randn")}


class HollowTensors(TorchDispatchMode):
    """While this is open, each large tensor that is made is hollow."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function.overloadpacket in _FACTORIES and math.prod(args[0]) > _MOST_SOLID_VALUES:
            return _zeros(args[0], kwargs.get("dtype"))
        inputs = trees.tree_leaves((args, kwargs))
        if function.is_view or not any(map(_is_hollow, inputs)):
            return function(*args, **kwargs)
        if torch.Tag.inplace in function.tags:
            return args[0]
        if torch.Tag.data_dependent_output in function.tags:
            return function(*args, **kwargs)
        args, kwargs = trees.tree_map_only(
            Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), (args, kwargs)
        )
        if "device" in kwargs:
            kwargs["device"] = "meta"
        return trees.tree_map_only(Tensor, lambda x: _zeros(x.shape, x.dtype), function(*args, **kwargs))


def _is_hollow(value: object) -> bool:
    return isinstance(value, Tensor) and value.untyped_storage().nbytes() <= 16 and value.numel() > _MOST_SOLID_VALUES


def _zeros(shape: Any, dtype: torch.dtype | None) -> Tensor:
    if math.prod(shape) > _MOST_SOLID_VALUES:
        return torch.zeros((), dtype=dtype).expand(shape)
    return torch.zeros(shape, dtype=dtype)
