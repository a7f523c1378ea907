"""A probe at each hook: reading its rows, fitting it in every fold, and predicting the rows that it did not see."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from actstore.analyze.scan import ROWS, scan
from actstore.classifiers.examples import Examples
from actstore.classifiers.linear import Linear, Rows, Scaling, chunks
from actstore.classifiers.logistic import fit_logistic
from actstore.classifiers.ridge import fit_ridge
from actstore.errors import UsageError, flag
from actstore.hooks import stored_hook
from actstore.runtime import Executor, progress
from actstore.stats import Floats, Integers
from actstore.store import free_memory

_FEW_CLASSES = 16  # up to which the products are too thin to gain from threads
_BYTES_PER_CHANCE = 32  # a logit and a probability in float64, with their copies
_BYTES_PER_WEIGHT = 300  # L-BFGS keeps twenty earlier vectors


@dataclass(frozen=True)
class Fitted:
    """The probe at one hook."""

    hook: str
    model: Linear  # of all the training rows
    penalty: float
    outputs: Floats  # (scored rows, outputs): each row's by the model that did not train on it
    lengths: Floats  # of the training rows


def require_memory(examples: Examples, folds: int, executor: Executor) -> None:
    leader = examples.selections[0]
    widest = max(sum(map(leader.width, hooks)) for hooks in _read_together(leader.hooks))
    classes = len(examples.classes)
    per_row = widest * (12 if executor.on_ray else 4) + classes * _BYTES_PER_CHANCE
    need = len(examples.owners) * per_row + classes * widest * _BYTES_PER_WEIGHT
    if not classes:  # a Gram matrix for each fold, and a few while they are merged
        need += 8 * (folds + 4) * min(len(examples.owners), widest) * widest
    if need > free_memory():
        raise UsageError(
            f"A probe on {len(examples.owners):,} rows needs {need / 1e9:.1f} GB. Use fewer rows with {flag('sample')}."
        )


def fitted_probes(
    examples: Examples, folds: Integers | None, regularization: float | None, executor: Executor
) -> Iterator[Fitted]:
    """Without folds, the test rows are scored. Memory holds the rows of one hook, or of one layer's heads."""
    hooks = examples.selections[0].hooks
    is_thin = 0 < len(examples.classes) <= _FEW_CLASSES
    with executor.session(), progress("Probing", len(hooks), "hooks") as advance:
        for together in _read_together(hooks):
            values = _read(examples, together, executor)
            with threadpool_limits(1, "blas") if is_thin else contextlib.nullcontext():
                for hook in together:
                    yield _fitted(hook, values.pop(hook), examples, folds, regularization)
                    advance(1)


def _read_together(hooks: Sequence[str]) -> list[list[str]]:
    """The heads of a layer come from one read."""
    return [list(some) for _, some in itertools.groupby(hooks, stored_hook)]


def _read(examples: Examples, hooks: Sequence[str], executor: Executor) -> dict[str, Rows]:
    selections = [selection.at(hooks) for selection in examples.selections]
    if executor.on_ray:
        scanned = scan(selections, [ROWS], executor)
        return {hook: np.concatenate([by_hook.pop(hook)[0].values for by_hook in scanned]) for hook in hooks}
    values = {hook: np.empty((len(examples.owners), selections[0].width(hook)), np.float32) for hook in hooks}
    filled = dict.fromkeys(hooks, 0)
    for selection in selections:
        for block in selection.blocks(hooks, selection.pieces(), np.float32):
            start = filled[block.hook]
            filled[block.hook] += len(block.rows)
            values[block.hook][start : filled[block.hook]] = block.rows
    return values


def _fitted(
    hook: str, values: Rows, examples: Examples, folds: Integers | None, regularization: float | None
) -> Fitted:
    """It changes the values. The default penalty grows with the width, so that it limits a logit equally at any."""
    penalty = regularization or values.shape[1] / 8
    count = int(examples.is_training.sum())
    rows = values[:count]
    lengths = np.concatenate([np.sqrt(np.vecdot(rows[some], rows[some])) for some in chunks(rows)], dtype=np.float64)
    scaling = Scaling.applied_to(rows)
    parts = np.zeros(count, np.int64) if folds is None else folds
    left_out = [] if folds is None else list(range(folds.max() + 1))
    subsets = parts != np.array([*left_out, -1])[:, None]  # the last has every row
    if examples.classes:
        *models, whole = fit_logistic(rows, examples.codes[:count], subsets, penalty)
    else:
        *models, whole = fit_ridge(rows, examples.labels[:count], parts, subsets, penalty)
    model = whole.before(scaling)
    outputs = model(values[count:]) if folds is None else _held_out_outputs(models, rows, folds)
    return Fitted(hook, model, penalty, outputs, lengths)


def _held_out_outputs(models: Sequence[Linear], rows: Rows, folds: Integers) -> Floats:
    outputs = np.empty((len(rows), len(models[0].intercepts)))
    for fold, model in enumerate(models):
        outputs[folds == fold] = model(rows, np.flatnonzero(folds == fold))
    return outputs


class Pipelines(Mapping[str, Any]):
    """The probes as scikit-learn's models, by hook. That library is slow to import, so each is made when asked for."""

    def __init__(self, probes: Mapping[str, tuple[Linear, float]], classes: int) -> None:
        self._probes = probes
        self._classes = classes

    def __iter__(self) -> Iterator[str]:
        return iter(self._probes)

    def __len__(self) -> int:
        return len(self._probes)

    def __getitem__(self, hook: str) -> Any:
        from sklearn.linear_model import LogisticRegression, Ridge
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler

        model, penalty = self._probes[hook]
        scaler = StandardScaler()
        scaler.mean_ = model.mean
        scaler.scale_ = model.scale
        scaler.var_ = np.square(model.scale)
        if self._classes:
            regression = LogisticRegression(C=1 / max(penalty, 1e-300), max_iter=2000)
            regression.classes_ = np.arange(self._classes)
            regression.coef_ = model.weights.T
            regression.intercept_ = model.intercepts
        else:
            regression = Ridge(alpha=penalty)
            regression.coef_ = model.weights[:, 0]
            regression.intercept_ = float(model.intercepts[0])
        scaler.n_features_in_ = regression.n_features_in_ = len(model.mean)
        return make_pipeline(scaler, regression)
