"""Where a model runs, and in which number type."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from rich.filesize import decimal

from actstore.errors import UsageError, first_line, flag
from actstore.models.model import Model
from actstore.rehearsal import before_work

_OUT_OF_MEMORY = ("CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
_OLDEST_IN_PYPI_BUILD = (7, 5)  # CUDA 13 dropped the V100 and all before it
_CUDA_12 = "https://download.pytorch.org/whl/cu126"


def choose_device(device: str = "auto") -> torch.device:
    """A GPU that cannot be used is an error even for `auto`, since its owner expects its speed."""
    before_work()
    if device == "cpu" or (device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if fault := gpu_fault():
        raise UsageError(f"{fault} To run on the CPU instead, pass {flag('device', 'cpu')}.")
    return torch.device("cuda")


def gpu_fault() -> str | None:
    """Run one kernel. Return why no GPU can be used here, with the next step, or None if one can."""
    if not torch.cuda.is_available():
        return f"torch {torch.__version__} sees no GPU here. Check `nvidia-smi`, and that torch was built for CUDA."
    try:
        with warnings.catch_warnings(action="ignore"):  # torch's own, about the same fault
            torch.ones(1, device="cuda").add_(1).item()
    except RuntimeError as error:
        reason = first_line(error)
        if "no kernel image" not in reason:
            return (
                f"The GPU cannot run a kernel ({reason:.200}). Check its driver and its free memory with `nvidia-smi`."
            )
        major, minor = torch.cuda.get_device_capability()
        fault = f"torch {torch.__version__} has no kernels for this GPU, whose compute capability is {major}.{minor}."
        if (major, minor) < _OLDEST_IN_PYPI_BUILD:
            return f"{fault} Install one for CUDA 12: `pip install --force-reinstall torch --index-url {_CUDA_12}`."
        return f"{fault} Install the newest torch: `pip install --upgrade --force-reinstall torch`."
    return None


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
