"""Linear models of standardised rows, and what fitting them on several subsets of the same rows shares."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from actstore.stats import Flags, Floats, Integers

Rows = NDArray[np.float32]

_CHUNK_VALUES = 1 << 18  # so that a chunk is still in the cache for its second product
_FEWEST_CHUNK_ROWS = 512
_ROWS_OF_A_MEDIAN = 31
_ROUNDING = 1e-5  # of float32 sums, as a share of their size


def chunks(rows: NDArray[Any]) -> Iterator[slice]:
    step = max(_CHUNK_VALUES // rows.shape[1], _FEWEST_CHUNK_ROWS)
    return (slice(start, start + step) for start in range(0, len(rows), step))


@dataclass(frozen=True)
class Linear:
    """x ↦ (x − mean) / scale @ weights + intercepts."""

    mean: Floats
    scale: Floats
    weights: Floats  # (width, outputs)
    intercepts: Floats

    @property
    def directions(self) -> Floats:
        """The weights for rows as they are."""
        return self.weights / self.scale[:, None]

    def __call__(self, rows: Rows, picked: Integers | None = None) -> Floats:
        """The outputs for the rows, or for those of them that are picked."""
        picked = np.arange(len(rows)) if picked is None else picked
        directions = self.directions
        outputs = [rows[picked[some]] @ directions for some in chunks(rows[: len(picked)])]
        return np.concatenate(outputs) + (self.intercepts - self.mean @ directions)

    def before(self, scaling: "Scaling") -> "Linear":
        """The same model, for rows that have not been through `scaling`."""
        mean = scaling.mean + self.mean * scaling.scale
        return Linear(mean, self.scale * scaling.scale, self.weights, self.intercepts)


@dataclass(frozen=True)
class Scaling:
    """What was subtracted from each coordinate, and what it was then divided by."""

    mean: Floats
    scale: Floats

    @classmethod
    def applied_to(cls, rows: Rows) -> Self:
        """Bring the rows near a mean of 0 and a deviation of 1, in place, so that float32 sums keep their digits."""
        lowest = rows.min(axis=0).astype(np.float64)
        highest = rows.max(axis=0).astype(np.float64)
        spread = rows[:: -(-len(rows) // _ROWS_OF_A_MEDIAN)]
        mean = np.median(spread, axis=0)
        scale = np.exp2(np.ceil(np.log2(np.maximum(highest - lowest, 1e-30))) - 3)  # dividing by it is exact
        scale[highest == lowest] = 1
        rows -= mean
        rows *= (1 / scale).astype(np.float32)
        return cls(mean.astype(np.float64), scale)


def moments_of_subsets(rows: Rows, subsets: Flags) -> tuple[Floats, Floats]:
    """The mean and the deviation of each coordinate, as (subsets, width). A constant one has a deviation of 0."""
    sums = np.zeros((len(subsets), rows.shape[1]))
    squares = np.zeros_like(sums)
    for some in chunks(rows):
        members = subsets[:, some].astype(np.float32)
        sums += members @ rows[some]
        squares += members @ np.square(rows[some])
    counts = subsets.sum(axis=1, keepdims=True)
    means = sums / counts
    variances = squares / counts - np.square(means)
    return means, np.sqrt(np.where(variances > _ROUNDING * squares / counts, variances, 0))
