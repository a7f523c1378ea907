"""`probe`: logistic regression at each hook, scored on rows that it was not trained on."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import Field

from actstore.analyze import PLACE, analysed, at_hooks_of, frame, identities, pooled, unlike_rows
from actstore.analyze.scan import ROWS, scan
from actstore.classifiers.folds import assign_folds
from actstore.classifiers.intervals import accuracy_interval, auc_with_interval
from actstore.classifiers.saved_probes import as_vector, quoted
from actstore.errors import UsageError, flag, listing
from actstore.options import Address, Number, Seed, Workers, checked
from actstore.results import Result
from actstore.runtime import Executor, progress
from actstore.stats import Floats, Integers
from actstore.store import (
    DOCUMENT_KEY,
    SEQUENCE_KEY,
    Selection,
    Selections,
    check_name,
    for_grouping,
    free_memory,
    store_of,
)

_MOST_CLASSES = 1000
_BYTES_PER_VALUE = 24  # the rows, a fold's copy of them, and that copy standardised

_Split = tuple[Integers, Integers]  # rows to train on, and rows to score


@checked
def probe(
    datasets: Selections,
    *,
    label: str,
    group: str | None = None,
    test: Selection | None = None,
    tokens: bool = False,
    folds: Annotated[int, Field(ge=2)] = 5,
    regularization: Annotated[Number, Field(gt=0)] | None = None,
    save: str | None = None,
    overwrite: bool = False,
    seed: Seed = 0,
    workers: Workers = None,
    address: Address = None,
) -> Result:
    """Train a logistic regression on standardised rows at each hook, and score it on held-out rows.

    Each sequence is one row: the mean over its tokens, unless --pool or the dataset says otherwise. `majority` is the
    accuracy of always predicting the most common class. With more than two classes, `auc` is the mean ROC AUC of each
    class against the rest. Both scores come with 95% confidence intervals, which allow for rows that share a group.

    Memory holds the rows of one hook. In Python, `details["probes"][hook]` is the scikit-learn model, fitted on all
    of `datasets`.

    Args:
        datasets: One or more datasets to train on.
        label: The column to predict. Use `dataset` to tell the datasets apart.
        group: Keep rows that have the same value in this column in the same fold. Default: the rows of one document
            and of its copies.
        test: Score on this dataset instead of cross-validating.
        tokens: Use a row for each token instead of each sequence. Tokens that have no label are left out.
        folds: The number of cross-validation folds. It is lowered if a class has fewer groups than this.
        regularization: The weight of the L2 penalty, which is 1 / C in scikit-learn. Default: the width divided by 8.
        save: Keep the probes as a vector of this name, with their thresholds, so that `classify` makes the same
            decisions. There must be two classes, and the one that sorts last is the positive one.
        overwrite: Replace a different vector that has the same name.

    Examples:
        actstore probe acts stories --label genre --layers 0,6,11 --plot probe.png
        actstore probe acts stories --label genre --layers 6 --save genre-probe
    """
    if save is not None:
        check_name(save, "vector")
    training = analysed(datasets)
    selections = [*training, *([] if test is None else analysed(test))]
    selections = at_hooks_of(selections[0], selections if tokens else pooled(selections, "mean"))
    notes: list[str] = []
    selections = [_labelled(selection, label, notes) for selection in selections]
    rows = pd.concat(
        [_rows(selection, label, group, len(training) == 1) for selection in selections], keys=range(len(selections))
    )
    is_test = np.asarray(rows.index.get_level_values(0) >= len(training))
    labels, groups = rows["label"].to_numpy(object), pd.factorize(rows["group"])[0]
    classes = _classes(labels, is_test, label)
    if save is not None and len(classes) > 2:
        raise UsageError(
            f"{flag('save')} needs two classes, and {label!r} has {len(classes):,} ({listing(classes, 5)}). "
            f"Pick two with {flag('where')}."
        )
    codes = pd.Index(classes).get_indexer(labels)

    if test is None:
        splits = _folds(codes, groups, classes, folds, seed)
        notes.append(f"There are {len(splits)} folds, and each {group or 'document'} is in only one of them.")
    else:
        splits = [(np.flatnonzero(~is_test), np.flatnonzero(is_test))]
    scored = np.concatenate([held_out for _, held_out in splits])
    keys = [groups, rows["text"].to_numpy()]
    seen = sum(int(np.any([np.isin(k[b], k[a]) for k in keys], axis=0).sum()) for a, b in splits)
    if seen:
        shared = f"text or {group}" if group else "text"
        notes.append(
            f"{seen:,} of the {len(scored):,} scored rows share a {shared} with training rows, so the result is too "
            "optimistic (data leakage)."
        )
    notes += unlike_rows(selections)
    if not tokens and (pool := selections[0].view.pool):
        notes.append(f"Texts are pooled as with {flag('pool', pool)}.")
    majority = np.mean(codes[scored] == np.bincount(codes[~is_test]).argmax())

    leader, lines, probes, lengths = selections[0], [], {}, {}
    if (need := len(rows) * max(leader.width(hook) for hook in leader.hooks) * _BYTES_PER_VALUE) > free_memory():
        raise UsageError(
            f"A probe on {len(rows):,} rows needs {need / 1e9:.1f} GB. Use fewer rows with {flag('sample')}."
        )
    executor = Executor(workers, address)
    with executor.session(), progress("Probing", len(leader.hooks), "hooks") as advance:
        for hook in leader.hooks:
            collected = scan([selection.select(hooks=hook) for selection in selections], [ROWS], executor)
            values = np.concatenate([by_hook.pop(hook)[0].values for by_hook in collected])
            fitted = [_fit(values[train], codes[train], regularization) for train, _ in splits]
            chances = np.concatenate([f.predict_proba(values[b]) for f, (_, b) in zip(fitted, splits, strict=True)])
            probes[hook] = fitted[0] if test is not None else _fit(values, codes, regularization)
            if save is not None:
                lengths[hook] = np.linalg.norm(values, axis=1)[~is_test]
            measures, intervals = _scores(codes[scored], chances, groups[scored])
            counts = {"rows": len(scored), "classes": len(classes), "seen": seen}
            lines.append({**leader.describe(hook), **counts, **measures, "majority": majority, **intervals})
            advance(1)
    if save is not None:
        owners = np.asarray(rows.index.get_level_values(0))[~is_test]
        vector = as_vector(probes, selections[: len(training)], label, classes, owners, codes[~is_test], lengths)
        store_of(leader).vectors.save(save, vector, overwrite=overwrite)
        for line in lines:
            line["threshold"] = (vector.decision or {})["thresholds"][line["hook"]]
        notes.append(f"Saved {save}. A score above the threshold means {classes[1]!r}, and below it {classes[0]!r}.")
    details = {"probes": probes, "classes": classes}
    return Result(frame(lines), notes=notes, hidden=[*PLACE, "seen"], details=details, kind="probe")


def _scores(codes: Integers, chances: Floats, groups: Integers) -> tuple[dict[str, float], dict[str, float]]:
    is_right = chances.argmax(axis=1) == codes
    (low, high), (auc, auc_low, auc_high) = (
        accuracy_interval(is_right, groups),
        auc_with_interval(codes, chances, groups),
    )
    intervals = {"accuracy_low": low, "accuracy_high": high, "auc_low": auc_low, "auc_high": auc_high}
    return {"accuracy": is_right.mean(), "auc": auc}, intervals


def _labelled(selection: Selection, label: str, notes: list[str]) -> Selection:
    """Without the tokens that have no label, such as those outside every span or a chat template's own."""
    if not (selection.per_token and selection.union.is_token_column(label) and label in selection.columns):
        return selection
    labelled = selection.select(where=f"{quoted(label)} IS NOT NULL", name=selection.name)
    if not (missing := selection.frame([label])[label].isna().sum()):
        return selection
    notes.append(f"Left out the tokens of {selection.name} that have no {label!r} ({missing:,} of {len(selection):,}).")
    return labelled


def _rows(selection: Selection, label: str, group: str | None, is_alone: bool) -> pd.DataFrame:
    selection.union.require_rows()
    named = [name for name in (label, group) if name is not None]
    table = selection.frame(list(dict.fromkeys([SEQUENCE_KEY, DOCUMENT_KEY, "text", *named])))
    if table.empty:
        raise selection.empty_error()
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
    texts = pd.Series(identities(selection, table))
    groups = (
        table[for_grouping(group)].astype(object) if group else texts.groupby(table[DOCUMENT_KEY]).transform("first")
    )
    return pd.DataFrame({"label": table[label].astype(object), "group": groups, "text": texts})


def _classes(labels: NDArray[Any], is_test: NDArray[np.bool_], label: str) -> list[Any]:
    classes = sorted(set(labels[~is_test]), key=lambda value: (isinstance(value, str), value))
    if not 1 < len(classes) <= _MOST_CLASSES:
        raise UsageError(
            f"{label!r} has {len(classes):,} {'class' if len(classes) == 1 else 'classes'} ({listing(classes, 3)}), "
            f"and a probe takes 2 to {_MOST_CLASSES:,}. Choose another column, or other rows."
        )
    if new := set(labels[is_test]) - set(classes):
        raise UsageError(
            f"{flag('test')} has classes that the training rows do not have: {listing(map(repr, new), 5)}. Filter them "
            "out."
        )
    if len(set(labels[is_test])) == 1:
        raise UsageError(f"{flag('test')} has one class of {label!r}, and an AUC needs two. Test on more rows.")
    return classes


def _folds(codes: Integers, groups: Integers, classes: Sequence[Any], folds: int, seed: int) -> list[_Split]:
    spread = pd.Series(groups).groupby(codes).nunique()
    splits: list[_Split] = []
    if spread.min() > 1:
        assigned = assign_folds(codes, groups, min(folds, int(spread.min())), seed)
        splits = [(np.flatnonzero(assigned != fold), np.flatnonzero(assigned == fold)) for fold in np.unique(assigned)]
    if not splits or any(len(np.unique(codes[train])) < len(classes) for train, _ in splits):
        raise UsageError(
            f"The class {classes[spread.idxmin()]!r} is in too few groups ({spread.min()}) to be both trained on and "
            f"held out. Filter it out, or choose another {flag('label')} or {flag('group')}."
        )
    return splits


def _fit(values: NDArray[Any], codes: Integers, regularization: float | None) -> Any:
    """The default penalty grows with the width, so that it limits a logit equally however many coordinates add up."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    penalty = max(regularization or values.shape[1] / 8, 1e-300)  # so that its inverse is finite
    return make_pipeline(StandardScaler(), LogisticRegression(C=1 / penalty, max_iter=2000)).fit(values, codes)
