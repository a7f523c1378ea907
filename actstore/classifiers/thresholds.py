"""A classifier's thresholds: chosen, and read back from a result with the way of scoring that they hold for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from actstore.errors import UsageError, flag
from actstore.hooks import canonical, describe_hooks
from actstore.options import Location, Number
from actstore.results import Result
from actstore.stats import Floats
from actstore.store import Selection
from actstore.vectors import Vector

Threshold = Annotated[
    Number | Location | Result | None,
    Field(
        description="Classify a text as positive if its score is at least this. Give a number, or a file that was "
        "saved with --positive and -o. Default: a saved probe's own."
    ),
]
_VIEW = ("pool", "keep_first", "center_rows")


def best_threshold(scores: Floats, labels: NDArray[np.bool_]) -> float:
    """The one with the highest balanced accuracy, halfway between the scores on its two sides."""
    distinct, groups = np.unique(scores, return_inverse=True)
    shares = np.where(labels, -1 / labels.sum(), 1 / (~labels).sum())
    below = int(np.argmax(np.cumsum(np.bincount(groups, shares))[:-1])) if len(distinct) > 1 else 0
    return float(distinct[below : below + 2].mean())


def view_of(selection: Selection) -> dict[str, Any]:
    """How a sequence becomes the row that is scored."""
    way = str(selection.pooling), selection.pooling == "mean" and selection.includes_first, selection.view.center_rows
    return dict(zip(_VIEW, way, strict=True))


def scoring_of(selections: Sequence[Selection], vector: Vector, hook: str) -> dict[str, Any]:
    """All that a score's scale depends on. The vector is known by two numbers, which outlast rounding."""
    ways = list({tuple(view_of(selection).items()) for selection in selections})
    if len(ways) > 1:
        raise UsageError(
            f"The datasets are pooled or centred differently, so their scores are not comparable. Use {flag('pool')}."
        )
    checksum = vector[hook] @ np.cos(np.arange(len(vector[hook])))
    sizes = {"vector_norm": float(np.linalg.norm(vector[hook])), "vector_mark": float(checksum)}
    return {**dict(ways[0]), **sizes}


@dataclass(frozen=True)
class Saved:
    number: float | None
    lines: dict[str, dict[str, Any]]  # by the hook's canonical name
    is_probes: bool = False  # whether the thresholds are those that a saved probe brought

    @classmethod
    def read(cls, threshold: Any, vector: Vector | None = None) -> Self:
        """A saved probe brings its own thresholds and pooling. A number replaces only its thresholds."""
        own = {} if vector is None else _own_lines(vector)
        if threshold is None:
            return cls(None, own, bool(own))
        try:
            number = float(str(threshold))
        except ValueError:
            table = (threshold if isinstance(threshold, Result) else Result.load(threshold)).table
            if table.empty or not {"hook", "threshold", "vector_norm", "vector_mark", *_VIEW} <= set(table.columns):
                raise UsageError(
                    f"That result has no thresholds. Run classify with {flag('positive')}, and save its result with "
                    f"{flag('output')}."
                ) from None
            return cls(None, {canonical(line["hook"]): line for line in table.to_dict("records")})
        if not np.isfinite(number):
            raise UsageError(f"{flag('threshold', threshold)} is not finite. Give a number, or a saved result.")
        return cls(number, own)

    @property
    def hooks(self) -> list[str]:
        return [line["hook"] for line in self.lines.values()]

    def completed(self, view: dict[str, Any]) -> dict[str, Any]:
        """The options of a selection, with those that were not given as the thresholds had them."""
        line = next(iter(self.lines.values()), {})
        return {
            name: given or (line[name] if line.get(name, "pooled") != "pooled" else given)
            for name, given in view.items()
        }

    def at(self, hook: str, scoring: dict[str, Any]) -> float | None:
        if self.number is not None or not self.lines:
            return self.number
        if (line := self.lines.get(canonical(hook))) is None:
            raise UsageError(
                f"There is no threshold for {hook}, only for {describe_hooks(self.hooks)}. Choose from those hooks."
            )
        for name, value in scoring.items():
            if name in _VIEW and value != line[name]:
                raise UsageError(
                    f"The thresholds were chosen with {name} {line[name]}, not {value}. Use the same setting here, "
                    f"or give a number with {flag('threshold')}."
                )
            if name not in _VIEW and name in line and abs(value - line[name]) > 1e-6 * line["vector_norm"]:
                raise UsageError(
                    f"The thresholds were chosen for another vector. Choose new ones with {flag('positive')}."
                )
        return float(line["threshold"])


def _own_lines(vector: Vector) -> dict[str, dict[str, Any]]:
    """A probe of tokens has thresholds too, but they do not hold for a whole text."""
    if vector.decision is None or (view := vector.decision["view"]) is None:
        return {}
    thresholds = {canonical(hook): value for hook, value in vector.decision["thresholds"].items()}
    return {canonical(h): {"hook": h, "threshold": thresholds[canonical(h)], **view} for h in vector.hooks}
