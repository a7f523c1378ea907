"""One byte a value: each coordinate is standardised, and each row is then scaled so that its largest value is 127."""

import torch
from torch import Tensor

from actstore.models import upload
from actstore.stats import MASSIVE_RATIO
from actstore.store import Standard


class Quantiser:
    def __init__(self, standard: Standard, device: torch.device) -> None:
        self._mean, self._deviation = (upload(array.copy(), device) for array in standard.arrays())

    def __call__(self, values: Tensor) -> Tensor:
        """From (rows, width) floats to int8, with each row's scale in four more bytes."""
        standardised = (values.float() - self._mean).div_(self._deviation)
        scales = standardised.abs().amax(dim=1, keepdim=True).div_(127).clamp_(min=1e-30)
        return torch.cat([standardised.div_(scales).round_().to(torch.int8), scales.view(torch.int8)], dim=1)


class Calibration:
    """Each coordinate's mean and deviation over ordinary rows. Massive rows would decide both."""

    def __init__(self) -> None:
        self._count = 0
        self._sums: Tensor | float = 0.0
        self._squares: Tensor | float = 0.0

    def add(self, rows: Tensor) -> None:
        rows = rows.double().nan_to_num(0, 0, 0)  # the extraction itself refuses these
        lengths = rows.norm(dim=1)
        ordinary = rows[lengths <= MASSIVE_RATIO * lengths.median()]
        self._count += len(ordinary)
        self._sums = self._sums + ordinary.sum(dim=0)
        self._squares = self._squares + ordinary.square().sum(dim=0)

    def standard(self) -> Standard:
        mean = torch.as_tensor(self._sums / self._count)
        deviation = (self._squares / self._count - mean.square()).clamp(min=0).sqrt()
        # A coordinate that hardly varies in the sample, such as a rare neuron, would take a row's whole range later.
        least = float(deviation[deviation > 0].median()) if deviation.any() else 1.0
        return Standard.of(mean.cpu().numpy(), deviation.clamp(min=max(least, 1e-20)).cpu().numpy())
