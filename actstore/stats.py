"""Statistics that can be taken block by block and merged in any grouping, in float64."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]

WIDEST_SQUARE = 16_384  # of a readout whose (width, width) matrix may be taken: 2 GB in float64
# Above so many, a block's products are taken in float32 wherever only the top of the spectrum counts. They are twice as
# fast, and are still summed over blocks in float64.
MANY_PRODUCTS = 1 << 30
Z_95 = 1.959963984540054  # the normal distribution's 97.5% point
MASSIVE_RATIO = 5  # a row is massive if it is over this many times as long as the median row


def distinct(numbers: Integers) -> Integers:
    """Each number once, ascending. `np.unique` hashes them first, which takes twenty times as long."""
    ascending = np.sort(numbers)
    return np.asarray(ascending[np.diff(ascending, prepend=ascending[:1] - 1) != 0])


class Statistic(Protocol):
    """A dataclass of numbers and arrays, so that it can be cached without pickle."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def merge(self, other: Self) -> Self:
        """The statistic of these rows followed by the other's."""


@dataclass(frozen=True)
class Sum:
    count: int
    total: Floats

    @classmethod
    def of(cls, rows: NDArray[Any]) -> Self:
        return cls(len(rows), (np.ones(len(rows), rows.dtype) @ rows).astype(np.float64, copy=False))

    def merge(self, other: Self) -> Self:
        return type(self)(self.count + other.count, self.total + other.total)

    @property
    def mean(self) -> Floats:
        return self.total / self.count


@dataclass(frozen=True)
class UnitSum:
    """The sum of the rows scaled to length 1. A row of zeros has no direction, and is counted apart."""

    count: int
    zeros: int
    total: Floats
    lengths: float = math.nan  # the sum of the rows' lengths; NaN where 1.0.0 cached or stored this

    @classmethod
    def of(cls, rows: Floats) -> Self:
        norms = np.sqrt(np.vecdot(rows, rows))
        count = int(np.count_nonzero(norms))
        weights = np.divide(1, norms, out=np.zeros_like(norms), where=norms > 0)
        return cls(count, len(rows) - count, weights @ rows, float(norms.sum()))

    def merge(self, other: Self) -> Self:
        counts = self.count + other.count, self.zeros + other.zeros
        return type(self)(*counts, self.total + other.total, self.lengths + other.lengths)


@dataclass(frozen=True)
class Moments:
    """The mean, and the Gram matrix of the rows less their mean.

    Keeping the two apart saves the digits that subtracting a large mean from a plain Gram matrix would lose. While
    there are fewer rows than columns, it holds a factor of that matrix, so that its size follows the rows.
    """

    count: int
    mean: Floats
    spread: Floats  # the (width, width) matrix, or a factor F with fewer rows, for which that is FᵀF

    @classmethod
    def of(cls, rows: NDArray[Any]) -> Self:
        mean = Sum.of(rows).mean
        return cls._of_factor(len(rows), mean, rows - mean.astype(rows.dtype))

    @classmethod
    def _of_factor(cls, count: int, mean: Floats, factor: NDArray[Any]) -> Self:
        spread = factor if len(factor) < len(mean) else factor.T @ factor
        return cls(count, mean, spread.astype(np.float64, copy=False))

    @property
    def is_factored(self) -> bool:
        return len(self.spread) < len(self.mean)

    def merge(self, other: Self) -> Self:
        count = self.count + other.count
        share = other.count / max(count, 1)
        step = other.mean - self.mean
        mean = self.mean + step * share
        between = math.sqrt(self.count * share) * step
        factor = np.vstack([between, *(one.spread for one in (self, other) if one.is_factored)])
        if self.is_factored and other.is_factored:
            return self._of_factor(count, mean, factor)
        scatter = factor.T @ factor
        for one in (self, other):
            if not one.is_factored:
                scatter += one.spread
        return type(self)(count, mean, scatter)

    @property
    def scatter(self) -> Floats:
        """XᵀX of the rows less their mean."""
        return self.spread.T @ self.spread if self.is_factored else self.spread

    @property
    def gram(self) -> Floats:
        """XᵀX of the rows as they are."""
        return self.uncentred().scatter

    def uncentred(self) -> Self:
        """Moments about zero, whose `scatter` is XᵀX of the rows as they are."""
        weighted = math.sqrt(self.count) * self.mean
        zero = np.zeros_like(self.mean)
        if self.is_factored:
            return self._of_factor(self.count, zero, np.vstack([weighted, self.spread]))
        return type(self)(self.count, zero, self.spread + np.outer(weighted, weighted))

    @property
    def total_square(self) -> float:
        """The trace of `scatter`."""
        return float(np.vdot(self.spread, self.spread) if self.is_factored else np.trace(self.spread))

    def with_centred_rows(self) -> Self:
        """The moments after each row has lost the mean of its own coordinates."""
        spread = self.spread - self.spread.mean(axis=1, keepdims=True)
        if not self.is_factored:
            spread -= spread.mean(axis=0)
        return type(self)(self.count, self.mean - self.mean.mean(), spread)


def shrunk(covariance: Floats, count: int) -> Floats:
    """A covariance of `count` rows, shrunk towards a multiple of the identity.

    The rule is the oracle approximating shrinkage (OAS) of Chen, Wiesel, Eldar and Hero (2010), in scikit-learn's form.
    """
    width = len(covariance)
    variance = np.trace(covariance) / width
    mean_square = np.mean(np.square(covariance))
    spread = (count + 1) * (mean_square - variance**2 / width)
    shrinkage = min((mean_square + variance**2) / spread, 1) if spread > 0 else 1
    return np.asarray((1 - shrinkage) * covariance + shrinkage * variance * np.eye(width))


@dataclass(frozen=True)
class GroupSums:
    """A sum for each key, such as a position or a sequence. The keys ascend."""

    keys: Integers
    counts: Integers
    totals: Floats

    @classmethod
    def of(cls, rows: Floats, keys: Integers, counts: Integers | None = None) -> Self:
        """`counts` says how many rows each of these is the sum of; by default one."""
        from scipy.sparse import csr_array

        each_once, groups = np.unique(keys, return_inverse=True)
        members = csr_array((np.ones(len(keys)), (groups, np.arange(len(keys)))))
        return cls(each_once, np.bincount(groups, counts).astype(np.int64), members @ rows)

    def merge(self, other: Self) -> Self:
        keys, counts = np.append(self.keys, other.keys), np.append(self.counts, other.counts)
        return self.of(np.concatenate([self.totals, other.totals]), keys, counts)

    @property
    def means(self) -> Floats:
        return self.totals / self.counts[:, None]


@dataclass(frozen=True)
class Collected:
    """Something for each row, in their order."""

    values: NDArray[Any]

    def merge(self, other: Self) -> Self:
        return type(self)(np.concatenate([self.values, other.values]))


@dataclass(frozen=True)
class Summary:
    """What `--keep stats` keeps of a set of rows: enough for cosines, spectra and means, centred or not."""

    moments: Moments
    units: UnitSum
    centred_units: UnitSum

    def merge(self, other: Self) -> Self:
        return type(self)(
            self.moments.merge(other.moments),
            self.units.merge(other.units),
            self.centred_units.merge(other.centred_units),
        )

    def statistics(self, center_rows: bool) -> dict[type[Statistic], Statistic]:
        moments = self.moments.with_centred_rows() if center_rows else self.moments
        return {
            Sum: Sum(moments.count, moments.mean * moments.count),
            UnitSum: self.centred_units if center_rows else self.units,
            Moments: moments,
        }


def wilson(share: float, count: float) -> tuple[float, float]:
    """Return Wilson's 95% interval for a share of so many independent trials."""
    pull = Z_95**2 / count
    middle = (share + pull / 2) / (1 + pull)
    half = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return float(np.clip(middle - half, 0, share)), float(np.clip(middle + half, share, 1))
