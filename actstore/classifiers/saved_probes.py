"""Two-class probes as a vector with thresholds, so that `classify`, `query` and `steer` can use them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from actstore.analyze import term_of
from actstore.classifiers.examples import Examples, quoted
from actstore.classifiers.fitting import Fitted
from actstore.classifiers.linear import Linear
from actstore.classifiers.thresholds import view_of
from actstore.stats import Floats
from actstore.store import Selection
from actstore.vectors import Vector


def in_raw_space(model: Linear, center_rows: bool) -> tuple[Floats, float]:
    """The direction and the threshold for which x · direction > threshold is the probe's decision on a raw row x."""
    direction = model.directions[:, 0]
    threshold = float(direction @ model.mean - model.intercepts[0])
    return direction - direction.mean() if center_rows else direction, threshold


@dataclass(frozen=True)
class ProbeVector:
    """Gathers what the vector records of each hook's probe."""

    examples: Examples
    models: dict[str, Linear] = field(default_factory=dict)
    lengths: dict[str, Floats] = field(default_factory=dict)  # the sums, as (training selections, classes)

    def add(self, fitted: Fitted) -> None:
        self.models[fitted.hook] = fitted.model
        self.lengths[fitted.hook] = self._sums(fitted.lengths)

    def finished(self) -> Vector:
        training = self.examples.selections[: self.examples.training]
        is_centred = training[0].view.center_rows and training[0].readout is None
        raw = {hook: in_raw_space(model, is_centred) for hook, model in self.models.items()}
        decision: dict[str, Any] = {
            "thresholds": {hook: threshold for hook, (_, threshold) in raw.items()},
            "positive": str(self.examples.classes[1]),
        }
        if not training[0].per_token:
            decision["view"] = view_of(training)
        terms = [term for owner in range(len(training)) for term in self._terms(owner)]
        terms.sort(key=lambda term: -term["weight"])
        directions = {hook: direction for hook, (direction, _) in raw.items()}
        means = {hook: model.mean for hook, model in self.models.items()}
        if training[0].view.minus:  # steering needs the mean of the model's own rows, and not of differences
            means = {}
        return Vector(directions, training[0].model, tuple(terms), "probe", decision, means)

    def _sums(self, values: Floats | None) -> Floats:
        """Of a number for each training row, or else of ones."""
        examples = self.examples
        cells = (examples.owners * 2 + examples.codes)[examples.is_training]
        return np.bincount(cells, values, 2 * examples.training).reshape(-1, 2).astype(np.float64)

    def _terms(self, owner: int) -> list[dict[str, Any]]:
        """One for each class of a selection. If no filter gives those, it is recorded whole, with no sign."""
        selection = self.examples.selections[owner]
        counts = self._sums(None)[owner]

        def term(rows: Selection, weight: float, codes: list[int]) -> dict[str, Any]:
            means = {hook: float(sums[owner, codes].sum() / counts[codes].sum()) for hook, sums in self.lengths.items()}
            return term_of(rows, weight, int(counts[codes].sum()), means)

        if not counts.all():
            code = int(counts.argmax())
            return [term(selection, 2.0 * code - 1, [code])]
        negative, positive = (_narrowed(selection, self.examples.label, value) for value in self.examples.classes)
        if negative is None or positive is None:
            return [term(selection, 0.0, [0, 1])]
        return [term(negative, -1.0, [0]), term(positive, 1.0, [1])]


def _narrowed(selection: Selection, label: str, value: Any) -> Selection | None:
    """The selection's rows of one class, if a filter can give just those."""
    changes_the_pooling = not selection.per_token and selection.union.is_token_column(label)
    if selection.view.sample or changes_the_pooling or not isinstance(value, str | int | np.integer | np.bool_):
        return None
    literal = "'" + value.replace("'", "''") + "'" if isinstance(value, str) else str(value).lower()
    return selection.select(where=f"{quoted(label)} = {literal}")
