"""What a probe learns from and is scored on: the rows of some selections, with their labels and groups."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from actstore.analyze import shared_hook
from actstore.classifiers.folds import assign_folds, groups_per_class
from actstore.classifiers.texts import identified
from actstore.errors import UsageError, flag, listing
from actstore.notes import note
from actstore.stats import Flags, Floats, Integers
from actstore.store import Selection, for_grouping

_MOST_CLASSES = 1000
_FEW_LEVELS = 11  # as of a rating from 0 to 5 in halves


@dataclass(frozen=True)
class Examples:
    """The rows of the training selections, followed by those of each test selection."""

    selections: Sequence[Selection]
    training: int  # how many of the selections are trained on
    label: str
    owners: Integers  # the number of each row's selection
    labels: NDArray[Any]
    classes: list[Any]  # none for a regression
    codes: Integers  # each row's place among the classes
    rows: pd.DataFrame  # what each is, as `identified` gives it, and its value of the column that groups

    @classmethod
    def of(cls, selections: Sequence[Selection], training: int, label: str, group: str | None, regress: bool) -> Self:
        selections = [_labelled(selection, label) for selection in selections]
        hook = shared_hook(selections)
        tables = [_rows(selection, label, group, hook, is_alone=training == 1) for selection in selections]
        owners = np.repeat(np.arange(len(tables)), list(map(len, tables)))
        rows = pd.concat(tables, ignore_index=True)
        labels = rows.pop("label").to_numpy(object)
        if regress:
            labels = _numbers(labels, owners < training, label)
            return cls(selections, training, label, owners, labels, [], np.zeros(len(rows), np.int64), rows)
        classes = _classes(labels[owners < training], label)
        codes = pd.Index(classes, dtype=object).get_indexer(pd.Index(labels, dtype=object))
        for owner in range(training, len(selections)):
            _check_test(selections[owner].name, labels[owners == owner], codes[owners == owner], label)
        return cls(selections, training, label, owners, labels, classes, codes, rows)

    @property
    def is_training(self) -> Flags:
        return self.owners < self.training

    def groups(self, folds: int) -> Integers:
        """Rows that share a number are not independent: they have one value of the group, or one document's text.

        Rows without a text are copies if their values are equal. If that leaves too few groups for the folds, the
        values cannot be telling texts apart, as at a layer where every row is the same full stop.
        """
        if "group" in self.rows:
            return _numbered(self.rows["group"])
        copies = _numbered(self.rows["copies"])
        if self.rows["has_text"].all() or groups_per_class(self.codes, copies).min() >= folds:
            return copies
        documents = _numbered(self.rows["document"] * len(self.selections) + self.owners)
        return _numbered(np.where(self.rows["has_text"], copies, -1 - documents))

    def folds(self, groups: Integers, most: int, seed: int) -> Integers:
        """The fold of each row, numbered from 0 without gaps."""
        spread = groups_per_class(self.codes, groups)
        if spread.min() > 1:
            folds = assign_folds(self.codes, groups, min(most, int(spread.min())), seed)
            if groups_per_class(self.codes, folds).min() > 1:
                return np.unique(folds, return_inverse=True)[1]
        what = f"The class {self.classes[spread.argmin()]!r}" if self.classes else repr(self.label)
        raise UsageError(
            f"{what} is in too few groups ({spread.min()}) to be both trained on and held out. Filter it out, or "
            f"choose another {flag('label')} or {flag('group')}."
        )

    def in_other_folds(self, folds: Integers) -> Flags:
        """Which rows are also in another fold. Where tokens were grouped by a column, texts are meant to be shared."""
        keys = [self.rows[name] for name in ("identity", "position") if name in self.rows]
        by_key = pd.Series(folds).groupby(keys)
        is_shared = by_key.transform("min") != by_key.transform("max")
        return np.asarray(is_shared & (self.rows["has_text"] | ("group" in self.rows)))

    def in_training(self) -> Flags:
        """Which rows share their text, or their group, with a training row."""
        keys = [self.rows[name] for name in ("identity", "group") if name in self.rows]
        return np.asarray(np.any([key.isin(key[self.is_training]) for key in keys], axis=0))


def quoted(column: str) -> str:
    """A column's name for a filter."""
    return '"' + column.replace('"', '""') + '"'


def _numbered(values: Any) -> Integers:
    return np.asarray(pd.factorize(values)[0], np.int64)


def _labelled(selection: Selection, label: str) -> Selection:
    """Without the tokens that have no label, such as those outside every span or a chat template's own."""
    if not (selection.per_token and selection.union.is_token_column(label) and label in selection.columns):
        return selection
    missing = selection.frame([label])[label].isna().sum()
    if not missing:
        return selection
    note(f"Left out the tokens of {selection.name} that have no {label!r} ({missing:,} of {len(selection):,}).")
    return selection.select(where=f"{quoted(label)} IS NOT NULL", name=selection.name)


def _rows(selection: Selection, label: str, group: str | None, hook: str | None, is_alone: bool) -> pd.DataFrame:
    selection.union.require_rows()
    named = [label] if group is None or group == "text" else [label, group]
    by_token = ["position"] if selection.per_token and group else []
    table, rows = identified(selection, hook, [*named, *by_token])
    if not (is_alone and selection.union.has_several):  # in a lone union, it tells that union's datasets apart
        table["dataset"] = selection.name
    for name in named:
        if selection.union.is_token_column(name) and not selection.per_token and table[name].isna().all():
            raise UsageError(f"A mean of tokens has no {name!r}. Add {flag('tokens', True)} to probe each token.")
        if missing := table[name].isna().sum():
            raise UsageError(
                f"{name!r} is empty in {missing:,} rows of {selection.name}. Leave them out with "
                f"{flag('where', quoted(name) + ' IS NOT NULL')}."
            )
    rows["label"] = table[label].astype(object)
    if group == "text":
        rows["group"] = rows["identity"].astype(object)
    elif group is not None and for_grouping(group) != group:  # each dataset counts its own from 0
        rows["group"] = selection.record.name + " " + table[for_grouping(group)].astype(str).astype(object)
    elif group is not None:
        rows["group"] = table[group].astype(object)
    return rows.assign(**{name: table[name] for name in by_token})


def _numbers(labels: NDArray[Any], is_training: Flags, label: str) -> Floats:
    kind = pd.api.types.infer_dtype(labels)
    if kind not in ("integer", "floating", "mixed-integer-float", "decimal", "boolean"):
        raise UsageError(
            f"{flag('regress', True)} needs a column of numbers, and {label!r} holds values such as "
            f"{next((value for value in labels if isinstance(value, str)), labels[0])!r:.80}. Choose another column."
        )
    numbers = labels.astype(np.float64)
    if not np.isfinite(numbers).all():
        where = flag("where", f"isfinite({quoted(label)})")
        raise UsageError(f"{label!r} holds numbers that are not finite. Leave them out with {where}.")
    if not np.ptp(numbers[is_training]):
        raise UsageError(f"{label!r} is {labels[0]} in every row. Choose another column, or other rows.")
    return numbers


def _classes(labels: NDArray[Any], label: str) -> list[Any]:
    classes = sorted(pd.unique(labels), key=lambda value: (isinstance(value, str), value))
    if not 1 < len(classes) <= _MOST_CLASSES:
        is_number = len(classes) > 1 and not isinstance(classes[-1], str)
        raise UsageError(
            f"{label!r} has {len(classes):,} {'class' if len(classes) == 1 else 'classes'} ({listing(classes, 3)}), "
            f"and a probe takes 2 to {_MOST_CLASSES:,}. "
            + (
                f"To predict a number, add {flag('regress', True)}."
                if is_number
                else "Choose another column, or other rows."
            )
        )
    if len(classes) > _FEW_LEVELS and any(isinstance(value, float) and not value.is_integer() for value in classes):
        raise UsageError(
            f"{label!r} holds {len(classes):,} different fractions, and each would be a class of its own. To predict "
            f"the number, add {flag('regress', True)}."
        )
    return classes


def _check_test(name: str, labels: NDArray[Any], codes: Integers, label: str) -> None:
    if (codes < 0).any():
        new = listing(map(repr, pd.unique(labels[codes < 0])), 5)
        raise UsageError(f"The test set {name} has classes that the training rows do not have: {new}. Filter them out.")
    if not np.ptp(codes):
        raise UsageError(
            f"The test set {name} has one class of {label!r}, and an AUC needs two. Test on more rows, or on a union "
            "such as a+b."
        )
