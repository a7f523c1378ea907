"""Thresholds that were chosen earlier, with the way of scoring that they hold for and the texts that made them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field

from actstore.classifiers.token_filters import has_tokens_of, token_filter, token_filter_of_terms
from actstore.errors import UsageError, flag, listing
from actstore.hooks import canonical, describe_hooks
from actstore.options import Location, Number
from actstore.results import Result
from actstore.store import Selection
from actstore.vectors import Origin, Vector

Threshold = Annotated[
    Number | Location | Result | None,
    Field(
        description="Classify a text as positive if its score is at least this. Give a number, or a file that was "
        "saved with --positive and -o. Default: a saved probe's own."
    ),
]
_OF_ANY_RELEASE = ("pool", "keep_first", "center_rows")
_OF_THE_VECTOR = ("vector_norm", "vector_mark")
# The columns that a result has for later runs
RECORDED = (*_OF_ANY_RELEASE, "per", "keep_massive", "readout", "minus", "where", *_OF_THE_VECTOR, "chosen_on")


def view_of(selections: Sequence[Selection]) -> dict[str, Any]:
    """How a text becomes the row that is scored: mostly options of `select`. `where` picks its tokens."""
    first = selections[0]
    is_reduced = first.pooling in ("mean", "max")
    return {
        "pool": str(first.pooling),
        "keep_first": is_reduced and first.includes_first,
        "center_rows": first.view.center_rows,
        "per": "" if first.view.per in (None, "document") else first.view.per,
        "keep_massive": is_reduced and (first.view.keep_massive or _stored_with_massive_rows(first)),
        "readout": "" if first.readout is None else first.readout.digest or first.readout.name,
        "minus": first.view.minus is not None,
        "where": token_filter(selections),
    }


def _stored_with_massive_rows(selection: Selection) -> bool:
    extractions = selection.union.first.extractions
    return selection.record.pooling == "mean" and not any(extraction.cutoffs for extraction in extractions)


def require_alike(selections: Sequence[Selection]) -> None:
    views = [
        view_of([selection]) | {"where": "", "keep_massive": selection.view.keep_massive} for selection in selections
    ]
    if any(view != views[0] for view in views):
        raise UsageError(
            f"The datasets are pooled, centred or read differently, so their scores are not comparable. Select them "
            f"alike, as with {flag('pool')}."
        )


def marks_of(vector: Vector, hook: str) -> dict[str, float]:
    """Two numbers that tell this direction from others, and outlast rounding."""
    checksum = vector[hook] @ np.cos(np.arange(len(vector[hook])))
    return dict(zip(_OF_THE_VECTOR, (float(np.linalg.norm(vector[hook])), float(checksum)), strict=True))


def recorded_origins(origins: Sequence[Origin]) -> str:
    return json.dumps([origin.model_dump(exclude_defaults=True) for origin in origins])


@dataclass(frozen=True)
class Saved:
    number: float | None = None
    lines: dict[str, dict[str, Any]] = field(default_factory=dict)  # by the hook's canonical name
    is_probes: bool = False  # whether the thresholds are those that a saved probe brought

    @classmethod
    def read(cls, threshold: Any, vector: Vector) -> Self:
        """A saved probe brings its own thresholds and pooling. A number replaces only its thresholds."""
        own = _own_lines(vector)
        if threshold is None:
            return cls(None, own, bool(own))
        try:
            number = float(str(threshold))
        except ValueError:
            return cls(None, _lines_of(threshold if isinstance(threshold, Result) else Result.load(threshold)))
        if not np.isfinite(number):
            raise UsageError(f"{flag('threshold', threshold)} is not finite. Give a number, or a saved result.")
        return cls(number, own)

    @property
    def hooks(self) -> list[str]:
        return [line["hook"] for line in self.lines.values()]

    @property
    def _any_line(self) -> dict[str, Any]:
        return next(iter(self.lines.values()), {})

    @property
    def where(self) -> str | None:
        """The token filter that the thresholds hold for. None if that is not recorded."""
        return (self._any_line["where"] or "") if "where" in self._any_line else None

    @property
    def origins(self) -> list[Origin]:
        """The texts that the thresholds of a result were chosen on."""
        try:
            return [Origin.model_validate(one) for one in json.loads(self._any_line.get("chosen_on") or "[]")]
        except (ValueError, TypeError):
            raise UsageError(
                f"The column chosen_on of the thresholds is damaged. Choose them again with {flag('positive')}."
            ) from None

    def completed(self, view: dict[str, Any], stored: Sequence[Selection]) -> dict[str, Any]:
        """The options of a selection, with those that were not given as the thresholds had them."""
        line = self._any_line
        if line and "keep_massive" not in line:  # before 2.0, means took massive rows in
            line = {**line, "keep_massive": line["pool"] == "mean"}
        if any(selection.record.pooling == "mean" for selection in stored):  # that was settled when they were stored
            line = {**line, "keep_massive": False}
        own = {name: value for name, value in line.items() if value and value != "pooled"}
        return {name: given or own.get(name, given) for name, given in view.items()}

    def hold_for(self, selections: Sequence[Selection]) -> bool:
        """Whether their tokens are those of the thresholds. Another way of pooling them is refused."""
        if self.number is not None or not self.lines:
            return True
        view, line = view_of(selections), self._any_line
        for name, option in (("readout", "through"), ("minus", "minus")):
            if (view[name] or None) != (line.get(name) or None):
                raise UsageError(
                    f"The thresholds were chosen with another {flag(option)}, or none. Use the same here, or give a "
                    f"number with {flag('threshold')}."
                )
        for name in (*_OF_ANY_RELEASE, "per", *(["keep_massive"] if selections[0].view.keep_massive else [])):
            if name in line and (view[name] or None) != (line[name] or None):
                raise UsageError(
                    f"The thresholds were chosen with {name} {line[name] or False}, not {view[name] or False}. Use "
                    f"the same setting here, or give a number with {flag('threshold')}."
                )
        return self.where is None or all(has_tokens_of(selection, self.where) for selection in selections)

    def at(self, hook: str, vector: Vector) -> float | None:
        if self.number is not None or not self.lines:
            return self.number
        line = self.lines.get(canonical(hook))
        if line is None:
            raise UsageError(
                f"There is no threshold for {hook}, only for {describe_hooks(self.hooks)}. Choose from those hooks."
            )
        for name, value in marks_of(vector, hook).items():
            if name in line and abs(value - line[name]) > 1e-6 * line["vector_norm"]:
                raise UsageError(
                    f"The thresholds were chosen for another vector. Choose new ones with {flag('positive')}."
                )
        return float(line["threshold"])


def _lines_of(result: Result) -> dict[str, dict[str, Any]]:
    needed = {"hook", "threshold", *_OF_THE_VECTOR, *_OF_ANY_RELEASE}
    records = result.records() if needed <= set(result.table.columns) else []
    records = [line for line in records if line["threshold"] is not None]
    if not records:
        raise UsageError(
            f"That result has no thresholds. Run classify with {flag('positive')}, and save its result with "
            f"{flag('output')}."
        )
    lines = {canonical(line["hook"]): line for line in records}
    if any(line["threshold"] != lines[canonical(line["hook"])]["threshold"] for line in records):
        names = dict.fromkeys(str(line.get("dataset")) for line in records)
        raise UsageError(
            f"That result has other thresholds for each of its datasets ({listing(names)}). Choose them on one "
            "dataset, or on a union such as a+b."
        )
    return lines


def _own_lines(vector: Vector) -> dict[str, dict[str, Any]]:
    """A probe of tokens has thresholds too, but they do not hold for a whole text."""
    if vector.decision is None or vector.decision["view"] is None:
        return {}
    view = vector.decision["view"]
    if "where" not in view:  # before 2.0
        view = {**view, "where": token_filter_of_terms(vector.terms)}
    thresholds = {canonical(hook): value for hook, value in vector.decision["thresholds"].items()}
    return {canonical(h): {"hook": h, "threshold": thresholds[canonical(h)], **view} for h in vector.hooks}
