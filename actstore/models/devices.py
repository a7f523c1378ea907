"""Where a model runs, and in which number type."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from rich.filesize import decimal

from actstore.errors import UsageError
from actstore.models.model import Model


def choose_device(device: str = "auto") -> torch.device:
    if device == "cuda" and not torch.cuda.is_available():
        raise UsageError("--device cuda was asked for, but torch sees no GPU here. Drop it to run on the CPU.")
    return torch.device("cuda" if device != "cpu" and torch.cuda.is_available() else "cpu")


@contextmanager
def fitting(model: Model, device: torch.device) -> Iterator[None]:
    """While a model is moved to a device: explain if it does not fit."""
    try:
        yield
    except torch.OutOfMemoryError:
        size = sum(file.stat().st_size for file in model.weight_files)
        raise UsageError(
            f"{model.name} does not fit the GPU: its weights take {decimal(size)} as they are stored, up to twice "
            f"that in float32, and the GPU has {decimal(torch.cuda.get_device_properties(device).total_memory)}. "
            "Use a larger GPU or --device cpu. To extract, you can also use --precision fast, or only earlier --layers."
        ) from None


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies bfloat16 itself. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(feature) for feature in ("avx512_bf16", "amx_bf16", "bf16"))


def product_dtype(precision: str, device: torch.device) -> torch.dtype:
    return torch.bfloat16 if precision == "fast" and has_bfloat16(device) else torch.float32


@contextmanager
def full_float32() -> Iterator[None]:
    """Run without gradients, and without the TF32 or autocast that the calling program may have turned on."""
    backends = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision
