"""Logistic regression on several subsets of the same rows, such as the training rows of each fold.

Each fit has the optimum of scikit-learn's `StandardScaler` and `LogisticRegression`. It gets there sooner for two
reasons. One pass over the rows serves all the subsets, so no fold is copied. And the few directions in which
activations vary most are shrunk first, which saves L-BFGS most of its steps.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from actstore.classifiers.linear import Linear, Rows, chunks, moments_of_subsets
from actstore.stats import Flags, Floats, Integers

_MOST_OUTPUTS = 64  # of the fits that share a pass
_LEADING_AXES = 64
_SAMPLED_ROWS = 1024  # that show the leading axes
_CURVATURE = 0.05  # p (1 − p) of a typical row, at the optimum


def fit_logistic(rows: Rows, codes: Integers, subsets: Flags, penalty: float) -> list[Linear]:
    """A model for each of the (subsets, rows). With two classes it has one output, the logit of the second."""
    classes = int(codes.max()) + 1
    outputs = 1 if classes == 2 else classes
    means, deviations = moments_of_subsets(rows, subsets)
    inverses = np.divide(1, deviations, out=np.zeros_like(deviations), where=deviations > 0)
    curvature = _CURVATURE * min(3 / classes, 1) * subsets.sum(axis=1).mean()
    whitener = _Whitener.of(rows, means[-1], inverses[-1], curvature, penalty)
    step = max(_MOST_OUTPUTS // outputs, 1)
    models = []
    for start in range(0, len(subsets), step):
        some = slice(start, start + step)
        models += _Fits(rows, codes, subsets[some], means[some], inverses[some], outputs, penalty, whitener).solved()
    return models


def chances_of(logits: Floats) -> Floats:
    """The probability of each class, as (rows, classes)."""
    if logits.shape[1] == 1:
        logits = np.hstack([np.zeros_like(logits), logits])
    chances: Floats = logits - logits.max(axis=1, keepdims=True)
    np.exp(chances, out=chances)
    chances /= chances.sum(axis=1, keepdims=True)
    return chances


@dataclass(frozen=True)
class _Whitener:
    """Roughly the inverse square root of the loss's Hessian. It changes the way to the optimum, and not the optimum."""

    axes: Rows  # (width, few), orthonormal
    along: Floats  # the factor along each of them
    elsewhere: float
    of_intercepts: float

    @classmethod
    def of(cls, rows: Rows, mean: Floats, inverse: Floats, curvature: float, penalty: float) -> Self:
        stride = -(-len(rows) // _SAMPLED_ROWS)
        sample = (rows[::stride] - mean.astype(np.float32)) * inverse.astype(np.float32)
        count, width = sample.shape
        basis = np.eye(width, dtype=np.float32) if width <= _LEADING_AXES else _leading_basis(sample)
        projected = sample @ basis
        variances, axes = np.linalg.eigh((projected.T @ projected).astype(np.float64) / count)
        factors = (curvature * np.maximum(variances, 1e-4) + penalty) ** -0.5
        return cls(basis @ axes.astype(np.float32), factors, float(factors[0]), curvature**-0.5)

    def __call__(self, values: Floats) -> Floats:
        """Multiply (any, width + 1) values by it. The last of each row is an intercept."""
        weights = values[:, :-1]
        changes = weights.astype(np.float32) @ self.axes * (self.along - self.elsewhere)
        changed = self.elsewhere * weights + changes.astype(np.float32) @ self.axes.T
        return np.hstack([changed, self.of_intercepts * values[:, -1:]])


def _leading_basis(sample: Rows) -> Rows:
    """Orthonormal columns that roughly span the leading axes, from random mixtures of the rows."""
    mixtures = np.random.default_rng(0).standard_normal((len(sample), _LEADING_AXES), np.float32)
    spanning = sample.T @ (sample @ _orthonormal(sample.T @ mixtures))
    return _orthonormal(spanning)


def _orthonormal(spanning: Rows) -> Rows:
    """It is far quicker than QR, and leaves out the directions that rounding has blurred."""
    squares, axes = np.linalg.eigh((spanning.T @ spanning).astype(np.float64))
    is_spanned = squares > 1e-4 * squares[-1]
    if not is_spanned.any():
        return np.eye(len(spanning), 1, dtype=np.float32)
    return np.asarray(spanning @ (axes[:, is_spanned] / np.sqrt(squares[is_spanned])).astype(np.float32))


@dataclass(frozen=True)
class _Fits:
    """Fits that are made together, by minimising the sum of their losses. Their parameters are whitened."""

    rows: Rows
    codes: Integers
    subsets: Flags
    means: Floats
    inverses: Floats  # of the deviations, or 0 for a coordinate that is constant
    outputs: int
    penalty: float
    whitener: _Whitener

    def solved(self) -> list[Linear]:
        from scipy.optimize import minimize

        start = np.zeros(len(self.subsets) * self.outputs * (self.rows.shape[1] + 1))
        at_start = self._loss(start)
        # L-BFGS's first step has a length of 1. In this unit it is Newton's, as p (1 − p) is 1/4 at the start.
        unit = 4 * _CURVATURE * float(np.linalg.norm(at_start[1])) or 1.0

        def in_units(parameters: Floats) -> tuple[float, Floats]:
            loss, gradient = self._loss(unit * parameters) if parameters.any() else at_start
            return loss, unit * gradient

        # Under a weak penalty the loss is nearly flat around the optimum, so the search must go on for longer.
        strength = float(np.clip(8 * self.penalty / self.rows.shape[1], 1e-4, 1))
        stopping = {"gtol": 1e-3 * strength * unit, "ftol": 1e-6 * strength, "maxiter": 2000}
        optimum = unit * minimize(in_units, start, jac=True, method="L-BFGS-B", options=stopping).x
        models = []
        for mean, inverse, fitted in zip(self.means, self.inverses, self._parameters(optimum), strict=True):
            varies = inverse > 0
            models.append(Linear(mean, 1 / np.where(varies, inverse, 1), (fitted[:, :-1] * varies).T, fitted[:, -1]))
        return models

    def _parameters(self, whitened: Floats) -> Floats:
        """(subsets, outputs, width + 1): the weights of standardised coordinates, and then the intercept."""
        values = self.whitener(whitened.reshape(-1, self.rows.shape[1] + 1))
        return values.reshape(len(self.subsets), self.outputs, -1)

    def _loss(self, whitened: Floats) -> tuple[float, Floats]:
        """The penalised loss, and its gradient."""
        parameters = self._parameters(whitened)
        weights = parameters[..., :-1]
        directions = weights * self.inverses[:, None]
        offsets = parameters[..., -1] - np.vecdot(directions, self.means[:, None])
        loss, by_direction, by_offset = self._pass(directions.astype(np.float32), offsets.astype(np.float32))
        by_weight = (by_direction - by_offset[..., None] * self.means[:, None]) * self.inverses[:, None]
        gradient = np.concatenate([by_weight + self.penalty * weights, by_offset[..., None]], axis=2)
        loss += self.penalty / 2 * float(np.square(weights).sum())
        return loss, self.whitener(gradient.reshape(-1, gradient.shape[2])).ravel()

    def _pass(self, directions: Rows, offsets: Rows) -> tuple[float, Floats, Floats]:
        """The rows' cross-entropy, and its gradients by the directions and by the offsets."""
        stacked = directions.reshape(offsets.size, -1)
        columns = np.zeros((stacked.shape[1], -(-offsets.size // 8) * 8), np.float32)  # BLAS is quicker with eights
        columns[:, : offsets.size] = stacked.T
        loss = 0.0
        by_direction = np.zeros(stacked.shape)
        by_offset = np.zeros(offsets.shape)
        for some in chunks(self.rows):
            products = (self.rows[some] @ columns).T[: offsets.size]
            logits = np.ascontiguousarray(products).reshape(*offsets.shape, -1) + offsets[..., None]
            losses, errors = (_binary if self.outputs == 1 else _multinomial)(logits, self.codes[some])
            members = self.subsets[:, some]
            errors *= members[:, None]
            loss += float((losses * members).sum(dtype=np.float64))
            by_direction += errors.reshape(offsets.size, -1) @ self.rows[some]
            by_offset += errors.sum(axis=2)
        return loss, by_direction.reshape(directions.shape), by_offset


def _binary(logits: Rows, codes: Integers) -> tuple[NDArray[Any], NDArray[Any]]:
    """For (subsets, 1, rows) logits: each row's loss as (subsets, rows), and its derivative by the logit."""
    signs = (1 - 2 * codes).astype(np.float32)
    wrong = logits * signs  # the logit of the other class
    odds = np.exp(-np.minimum(np.abs(wrong), 50))  # smaller ones would be slow, as denormal numbers
    losses = np.maximum(wrong, 0) + np.log1p(odds)
    return losses[:, 0], np.maximum(odds, wrong > 0) / (1 + odds) * signs


def _multinomial(logits: Rows, codes: Integers) -> tuple[NDArray[Any], NDArray[Any]]:
    """The same for (subsets, classes, rows) logits."""
    own = slice(None), codes, np.arange(len(codes))
    logits = logits - logits.max(axis=1, keepdims=True)
    errors = np.exp(np.maximum(logits, -50))
    totals = errors.sum(axis=1)
    errors /= totals[:, None]
    errors[own] -= 1
    return np.log(totals) - logits[own], errors
