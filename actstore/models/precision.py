"""Which type a model multiplies in, for each value of `--precision`."""

from typing import Annotated, Literal

from pydantic import Field

Products = Literal["float32", "float16", "bfloat16"]
PrecisionOption = Annotated[
    Literal["auto", "exact", "half", "fast"],
    Field(
        description="The type of the model's matrix products: float32 (exact), float16 (half), or bfloat16 if the "
        "hardware has it (fast). auto is half on a GPU and exact on a CPU. The residual stream is always float32."
    ),
]


def settled_precision(precision: str, on_gpu: bool) -> Literal["exact", "half", "fast"]:
    if precision == "fast":
        return "fast"
    return "half" if precision == "half" or (precision == "auto" and on_gpu) else "exact"


def products_for(precision: str, on_gpu: bool) -> Products:
    """Without instructions for bfloat16, `fast` takes what is fastest, since that is also more accurate."""
    if precision == "fast":
        return "bfloat16" if _has_bfloat16(on_gpu) else products_for("auto", on_gpu)
    return "float16" if settled_precision(precision, on_gpu) == "half" else "float32"


def _has_bfloat16(on_gpu: bool) -> bool:
    import torch

    from actstore.models.devices import multiplies_natively

    if on_gpu and not torch.cuda.is_available():  # they are a cluster's, whose workers can round so in any case
        return True
    return multiplies_natively(torch.bfloat16, torch.device("cuda" if on_gpu else "cpu"))
