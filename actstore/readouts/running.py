"""Running a readout's torch code: one call at a time with all the cores, or on a GPU if there is one."""

import functools
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from actstore.models import choose_device, full_float32
from actstore.readouts.readout import Rows

LOCK = threading.RLock()  # it also guards loading, and SAEs that keep a batch's norms between encoding and decoding


@functools.cache
def device() -> torch.device:
    return choose_device()


def run(function: Callable[[Tensor], Tensor], rows: Rows, on: torch.device) -> Rows:
    with LOCK, full_float32():
        return function(torch.from_numpy(rows).to(on)).detach().to("cpu", torch.float32).numpy()
