"""Quantised checkpoints, which are widened as they are loaded or else refused."""

import math
from typing import Any

from actstore.errors import UsageError
from actstore.models.files import tensor_kinds
from actstore.models.model import Model

_WIDENED = ("fp8", "mxfp4")


def widening_settings(model: Model) -> dict[str, Any] | None:
    """Return the `quantization_config` with which transformers gives ordinary weights on any hardware, or None.

    Left to itself it keeps them quantised on some GPUs, and drops the scales of a method that it does not know.
    """
    if not (settings := model.quantisation):
        return None
    method = settings.get("quant_method") or settings.get("quant_algo") or "an unnamed method"
    if method not in _WIDENED:
        raise _refusal(model, f"is quantised with {method}, and actstore reads only {' and '.join(_WIDENED)}")
    if block := settings.get("weight_block_size"):
        _require_whole_blocks(model, block)
    return {**settings, "dequantize": True}


def _require_whole_blocks(model: Model, block: list[int]) -> None:
    """transformers takes a block's size from the count of the scales, which is wrong if the last block is partial."""
    try:
        shapes = {name: shape for name, (_, shape) in tensor_kinds(model.weight_files).items()}
    except Exception as error:  # the library raises nothing narrower
        raise model.unusable(error) from error
    for name, shape in shapes.items():
        scales = shapes.get(f"{name}_scale_inv", [])
        for size, step, count in zip(shape[::-1], block[::-1], scales[::-1], strict=False):
            if size % step and count == math.ceil(size / step) > 1:
                raise _refusal(model, f"is quantised in blocks of {step}, which do not divide {name}")


def _refusal(model: Model, cause: str) -> UsageError:
    return UsageError(f"{model.name} {cause}. Use the checkpoint that it was made from, or save it dequantised.")
