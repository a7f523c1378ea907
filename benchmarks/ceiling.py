"""The ceiling of a device: a model's FLOPs at the best matrix multiplication that the device reaches."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch

from actstore.models.loading import config_of
from actstore.models.model import Model
from actstore.models.structure import blocks_of, config_for, language_model_class
from benchmarks import measuring


def best_flops(width: int, dtype: torch.dtype, device: torch.device, seconds: float = 0.5) -> float:
    """On the MLP's product, with its data warm in the caches. On a CPU, the best of torch, oneDNN and NumPy."""
    best = 0.0
    for rows in (16_384,) if device.type == "cuda" else (512, 1024, 2048):
        x, weight = (torch.randn(shape, device=device).to(dtype) for shape in ((rows, width), (width, 4 * width)))
        ways: list[Callable[[], object]] = [functools.partial(torch.mm, x, weight)]
        if device.type == "cpu":
            packed = torch.ops.mkldnn._reorder_linear_weight(weight.T, rows)
            ways.append(functools.partial(torch.ops.mkldnn._linear_pointwise, x, packed, None, "none", [], ""))
        if device.type == "cpu" and dtype == torch.float32:
            ways.append(functools.partial(np.matmul, x.numpy(), weight.numpy()))
        calls = 20 if device.type == "cuda" else 1  # between two waits for the device
        rates = (measuring.rate(functools.partial(_finished, way, calls, device), seconds) for way in ways)
        best = max(best, 8 * rows * width**2 * calls * max(rates))
    return best


def _finished(work: Callable[[], object], calls: int, device: torch.device) -> None:
    for _ in range(calls):
        work()
    torch.get_device_module(device).synchronize()


def flops_per_token(model: Model, lengths: Sequence[int]) -> float:
    """Of the blocks' matrices, and of causal attention."""
    config = config_of(model)
    model_class = language_model_class(config)
    with torch.device("meta"):
        skeleton = model_class._from_config(config_for(model_class, config))
    weights = sum(weight.numel() for weight in blocks_of(skeleton).parameters() if weight.ndim == 2)
    keys = sum(length * (length + 1) / 2 for length in lengths) / sum(lengths)
    return 2 * weights + 4 * model.layers * model.width * keys
