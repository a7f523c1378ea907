"""How well scores separate the texts that meet a filter from the others."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from actstore.classifiers import measures
from actstore.classifiers.cuts import chosen_threshold, held_out_decisions, roc_curve, threshold_folds
from actstore.classifiers.scored_texts import ScoredTexts
from actstore.classifiers.texts import numbers_of_texts, unit_key
from actstore.classifiers.token_filters import picks_texts
from actstore.errors import UsageError, flag
from actstore.notes import note
from actstore.stats import Flags, Floats, Integers
from actstore.store import SEQUENCE_KEY, Selection


def labelled_only(selection: Selection, positive: str) -> Selection:
    """Without the texts for which a filter of whole texts is NULL, in each dataset where others plainly fail it.

    A dataset that marks only its positives, or lacks the column, has no other way to say that a text is negative.
    """
    selection.whole(positive)  # so that a mistake in it is reported in the user's own words
    if not picks_texts(selection, positive):
        return selection
    is_null = f"({positive}\n) IS NULL"
    unsure = [one for one in selection.whole().apart() if len(one.whole(is_null))]
    names = [one.record.name for one in unsure if len(one.whole(f"NOT ({positive}\n)"))]
    if not names:
        return selection
    if len(names) < len(selection.union.members):
        is_null += f" AND dataset IN ({', '.join(map(repr, names))})"
    labelled = selection.select(where=f"NOT ({is_null})", name=selection.name)
    if len(labelled) == len(selection):
        return selection
    note(
        f"Left out {len(selection) - len(labelled):,} of the {len(selection):,} texts of {selection.name}, which have "
        f"no label. To count them as negative, use {flag('positive', f'({positive}) IS TRUE')}."
    )
    return labelled


def labels_of(selection: Selection, positive: str) -> Flags:
    """A text, or a turn of one, is positive if any of its tokens meets the filter."""
    meeting = selection.whole(positive)
    per = selection.view.per
    if per in (None, "document"):
        key = unit_key(selection)
        return np.isin(selection.frame([key])[key], numbers_of_texts(meeting, key))
    keys = [SEQUENCE_KEY, str(per)]
    ours, theirs = (pd.MultiIndex.from_frame(s.frame(keys)) for s in (selection, meeting.select(pool="last", per=per)))
    return np.asarray(ours.isin(theirs))


def measured_together(labels: Sequence[Flags], positive: str) -> list[list[int]]:
    """The datasets of each line, by number. Each has a line of its own, unless it is they that are the classes."""
    if any(some.any() and not some.all() for some in labels):
        return [[number] for number in range(len(labels))]
    every = np.concatenate(labels)
    if every.all() or not every.any():
        raise UsageError(
            f"{'All' if every.any() else 'None'} of the {len(every):,} texts meet {positive!r:.200}, and an AUC "
            f"needs both classes. Change {flag('positive')}, or add a dataset."
        )
    return [list(range(len(labels)))]


def require_negatives(name: str, labels: Flags, fpr: float) -> None:
    needed = math.ceil(1 / fpr - 1e-9)
    if (~labels).sum() < needed:
        raise UsageError(
            f"{flag('fpr', fpr)} needs at least {needed:,} negative texts, and {name} has {(~labels).sum():,}. Raise "
            "it, or add texts."
        )


@dataclass(frozen=True)
class LabelledTexts:
    """The texts of one line of the result."""

    texts: Sequence[ScoredTexts]
    labels: Flags

    @property
    def selections(self) -> list[Selection]:
        return [some.selection for some in self.texts]

    @property
    def name(self) -> str:
        return "+".join(selection.name for selection in self.selections)

    @functools.cached_property
    def counts(self) -> dict[str, Any]:
        seen = pd.concat([some.seen for some in self.texts])
        count = int(seen.sum()) if seen.any() or seen.notna().all() else None
        return {"rows": len(self.labels), "positives": int(self.labels.sum()), "seen": count}

    @functools.cached_property
    def _held_out(self) -> Flags:
        return np.concatenate([some.held_out for some in self.texts])

    @functools.cached_property
    def _groups(self) -> Integers:
        return np.asarray(pd.factorize(np.concatenate([some.rows["copies"] for some in self.texts]))[0])

    @functools.cached_property
    def _folds(self) -> Integers | None:
        return threshold_folds(self.labels, self._groups)

    def _scores(self, hook: str) -> Floats:
        return np.concatenate([some.scores[hook] for some in self.texts])

    def at_threshold(self, hook: str, threshold: float | None) -> measures.Measures:
        """A text is called positive from the threshold up. Without one, only the AUC is measured."""
        scores = self._scores(hook)
        decided = None if threshold is None else scores >= threshold
        held_out, seen = (self._auc(scores, some) | self._rates(decided, some) for some in self._sides)
        return {"threshold": math.nan if threshold is None else threshold, **measures.side_by_side(held_out, seen)}

    def at_own_threshold(self, hook: str, fpr: float | None) -> measures.Measures:
        """With a threshold that these texts choose. A text that helped to choose it is judged by the other folds'."""
        if self.labels.all() or (fpr is None and not self.labels.any()):
            return self.at_threshold(hook, None)
        scores = self._scores(hook)
        threshold = chosen_threshold(scores, self.labels, fpr)
        decided = None if self._folds is None else held_out_decisions(scores, self.labels, self._folds, fpr)
        held_out = self._auc(scores, self._held_out) | self._rates(decided, self._held_out)
        if fpr is not None:  # the negatives alone chose it
            held_out |= self._passing("recall", scores >= threshold, self._held_out & self.labels)
        seen = self._auc(scores, ~self._held_out) | self._rates(scores >= threshold, np.ones(len(scores), bool))
        return {"threshold": threshold, **measures.side_by_side(held_out, seen)}

    def curve(self, hook: str) -> Floats | None:
        """The ROC curve as (2, points): of the held-out texts or, if they cannot give one, of those that were seen."""
        some = next((some for some in self._sides if len(np.unique(self.labels[some])) == 2), None)
        return None if some is None else roc_curve(self._scores(hook)[some], self.labels[some])

    @property
    def _sides(self) -> tuple[Flags, Flags]:
        return self._held_out, ~self._held_out

    def _auc(self, scores: Floats, some: Flags) -> measures.Measures:
        chances = np.column_stack([-scores[some], scores[some]])
        return measures.auc(self.labels[some].astype(np.int64), chances, self._groups[some])

    def _rates(self, decided: Flags | None, some: Flags) -> measures.Measures:
        if decided is None:
            decided = some = np.zeros(len(some), bool)
        classes, predicted = (flags[some].astype(np.int64) for flags in (self.labels, decided))
        return {
            **measures.accuracies(classes, predicted, self._groups[some]),
            **self._passing("recall", decided, some & self.labels),
            **self._passing("fpr", decided, some & ~self.labels),
        }

    def _passing(self, name: str, decided: Flags, some: Flags) -> measures.Measures:
        return measures.share(name, decided[some], self._groups[some])
