"""The rows that a probe is scored on: a line of measures for each test set, and each row's prediction."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from actstore.classifiers import measures
from actstore.classifiers.examples import Examples
from actstore.classifiers.fitting import Fitted
from actstore.classifiers.logistic import chances_of
from actstore.classifiers.texts import listed_columns, stacked
from actstore.results import with_columns
from actstore.stats import Flags, Floats, Integers


@dataclass(frozen=True)
class HeldOut:
    """With folds, these are all the rows, and otherwise those of the test sets."""

    examples: Examples
    groups: Integers  # of all the rows
    folds: Integers | None

    @functools.cached_property
    def _scored(self) -> slice:
        return slice(int(self.examples.is_training.sum()) if self.folds is None else 0, None)

    @functools.cached_property
    def seen(self) -> Flags:
        """Which of them the probe that scored them has trained on, under another number."""
        marks = self.examples.in_training() if self.folds is None else self.examples.in_other_folds(self.folds)
        return marks[self._scored]

    @functools.cached_property
    def _sets(self) -> dict[str | None, Flags]:
        """The rows of each test set, by its name. Cross-validation has one, without a name."""
        examples = self.examples
        owners = examples.owners[self._scored]
        tests = enumerate(examples.selections[examples.training :], examples.training)
        return {test.name: owners == owner for owner, test in tests} or {None: np.ones(len(owners), bool)}

    def lines(self, fitted: Fitted) -> Iterator[dict[str, Any]]:
        examples = self.examples
        trained = "+".join(selection.name for selection in examples.selections[: examples.training])
        outputs = chances_of(fitted.outputs) if examples.classes else fitted.outputs
        for name, own in self._sets.items():
            unseen = own & ~self.seen
            line = {"dataset": trained, "test": name, **examples.selections[0].describe(fitted.hook)}
            line |= {"rows": int(own.sum()), "seen": int((own & self.seen).sum())}
            if examples.classes:
                counts = np.bincount(examples.codes[self._scored][unseen if unseen.any() else own])
                line |= {"classes": len(examples.classes), "majority": counts.max() / counts.sum()}
            held_out = self._measures(fitted, outputs, unseen)
            yield line | measures.side_by_side(held_out, self._measures(fitted, outputs, own & self.seen))

    def _measures(self, fitted: Fitted, outputs: Floats, some: Flags) -> measures.Measures:
        groups = self.groups[self._scored][some]
        if not self.examples.classes:
            return measures.r2(self.examples.labels[self._scored][some], outputs[some, 0], groups)
        codes = self.examples.codes[self._scored][some]
        chances = outputs if some.all() else outputs[some]
        # Logits keep the order of rows whose probabilities round to 1.
        ranked = fitted.outputs[some] * [-1, 1] if fitted.outputs.shape[1] == 1 else chances
        return measures.accuracies(codes, chances.argmax(axis=1), groups) | measures.auc(codes, ranked, groups)

    def predictions(self, fitted: Fitted) -> pd.DataFrame:
        """`probability` is that of the predicted class, and `score` the logit of the last of two classes."""
        examples = self.examples
        ours: dict[str, Any] = {**examples.selections[0].describe(fitted.hook), "seen": self.seen}
        if self.folds is None:
            names = np.array([selection.name for selection in examples.selections], object)
            ours["test"] = names[examples.owners[self._scored]]
        else:
            ours["fold"] = self.folds
        if not examples.classes:
            return with_columns(self._columns, **ours, prediction=fitted.outputs[:, 0])
        chances = chances_of(fitted.outputs)
        codes = chances.argmax(axis=1)
        ours["prediction"] = pd.Series(examples.classes).to_numpy()[codes]
        ours["correct"] = codes == examples.codes[self._scored]
        ours["probability"] = chances.max(axis=1)
        if len(examples.classes) == 2:
            ours["score"] = fitted.outputs[:, 0]
        return with_columns(self._columns, **ours)

    @functools.cached_property
    def _columns(self) -> pd.DataFrame:
        examples = self.examples
        scored = examples.selections[examples.training if self.folds is None else 0 :]
        return stacked([listed_columns(selection, examples.label) for selection in scored])
