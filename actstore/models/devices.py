"""Where a model runs, and in which number type."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from rich.filesize import decimal

from actstore.errors import UsageError, flag
from actstore.models.model import Model

_OUT_OF_MEMORY = ("CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


def choose_device(device: str = "auto") -> torch.device:
    if device == "cuda" and not torch.cuda.is_available():
        raise UsageError(
            f"{flag('device', 'cuda')} was asked for, but torch sees no GPU here. Drop it to run on the CPU."
        )
    return torch.device("cuda" if device != "cpu" and torch.cuda.is_available() else "cpu")


@contextmanager
def fitting(model: Model, device: torch.device) -> Iterator[None]:
    """While a model is moved to a device: explain if it does not fit."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        size = sum(file.stat().st_size for file in model.weight_files)
        raise UsageError(
            f"{model.name} does not fit the GPU: its weights take {decimal(size)} as they are stored, and the "
            f"GPU has {decimal(torch.cuda.get_device_properties(device).total_memory)}. Use a larger GPU or "
            f"{flag('device', 'cpu')}. To extract, you can also choose only earlier {flag('layers')}."
        ) from None


def multiplies_natively(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the hardware has instructions for a half-precision type. Without them, float32 is faster."""
    if device.type == "cuda":
        return dtype == torch.float16 or torch.cuda.get_device_capability(device)[0] >= 8
    capabilities = torch.cpu.get_capabilities()
    return dtype == torch.bfloat16 and any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """On a CPU the memory is NumPy's, which asks for huge pages. That spares most of a large array's page faults."""
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.from_numpy(np.empty(math.prod(shape) * dtype.itemsize, np.uint8)).view(dtype).view(shape)


def upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Copy an array to a device. A plain copy would wait until the GPU has run all that it was given."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def download(*tensors: torch.Tensor) -> tuple[list[torch.Tensor], Callable[[], None]]:
    """Start copying tensors to the host. Returns the copies, and a function that waits until they are filled.

    They are made on a second stream, so that the next kernels need not wait.
    """
    if not tensors[0].is_cuda:
        return list(tensors), lambda: None
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    copies = []
    with torch.cuda.stream(stream):
        for tensor in tensors:
            tensor.record_stream(stream)  # or the allocator could hand its memory out while it is being read
            copies.append(torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor, non_blocking=True))
        copied = stream.record_event()
    return copies, copied.synchronize


def is_out_of_memory(error: BaseException) -> bool:
    """torch's allocator is not all that takes a GPU's memory, and cuBLAS and the driver have errors of their own."""
    return isinstance(error, torch.OutOfMemoryError) or any(words in str(error) for words in _OUT_OF_MEMORY)


@contextmanager
def full_float32() -> Iterator[None]:
    """Run without gradients, and without the TF32 or autocast that torch or the calling program has turned on."""
    backends: Any = (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision


@contextmanager
def half_the_threads() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(max(threads // 2, 1))
    try:
        yield
    finally:
        torch.set_num_threads(threads)
