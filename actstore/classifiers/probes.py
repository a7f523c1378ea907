"""`probe`: a linear model at each hook, scored on rows that it was not trained on."""

from collections.abc import Sequence
from typing import Annotated, Any

import pandas as pd
from pydantic import Field

from actstore.analyze import PLACE, analysed, at_hooks_of, frame, unlike_rows
from actstore.classifiers import measures
from actstore.classifiers.examples import Examples
from actstore.classifiers.fitting import Pipelines, fitted_probes, require_memory
from actstore.classifiers.held_out import HeldOut
from actstore.classifiers.saved_probes import ProbeVector
from actstore.classifiers.texts import by_text
from actstore.classifiers.ties import tying_columns
from actstore.errors import UsageError, flag, listing
from actstore.notes import note
from actstore.options import Address, Location, Number, Seed, Workers, checked
from actstore.results import TABLE_SUFFIXES, Result, check_suffix
from actstore.runtime import Executor
from actstore.store import Selection, Selections, check_name, store_of

_FOLDS = 5


@checked
def probe(
    datasets: Selections,
    *,
    label: str,
    group: str | None = None,
    test: Selections | None = None,
    tokens: bool = False,
    regress: bool = False,
    folds: Annotated[int, Field(ge=2)] | None = None,
    regularization: Annotated[Number, Field(gt=0)] | None = None,
    predictions: Location | None = None,
    save: str | None = None,
    overwrite: bool = False,
    seed: Seed = 0,
    workers: Workers = None,
    address: Address = None,
) -> Result:
    """Train a logistic regression on standardised rows at each hook, and score it on held-out rows.

    Each text is one row: the mean over its tokens, unless --pool or the dataset says otherwise. `majority` is the share
    of the most common class among the scored rows. With more than two classes, `auc` is the mean ROC AUC of each class
    against the rest. The measures come with 95% confidence intervals, which allow for rows that share a group. They
    leave out the rows that share a text with training rows: `seen` counts those, and the `training_` columns
    measure them.

    Memory holds the rows of one hook. In Python, `details["probes"][hook]` is the scikit-learn model, fitted on all
    of `datasets`.

    Args:
        datasets: One or more datasets, on which one probe is trained together.
        label: The column to predict. Use `dataset` to tell the datasets apart.
        group: Keep rows that have the same value in this column in the same fold. Default: the rows of one document
            and of its copies.
        test: Score on this dataset instead of cross-validating. Repeat the option to get a row for each test set. To
            pool them, name their union.
        tokens: Use a row for each token instead of each text. Tokens that have no label are left out.
        regress: Predict a number by ridge regression. The measure is then `r2`, the share of variance explained.
        folds: The number of cross-validation folds. It is lowered if a class has fewer groups than this. Default: 5.
        regularization: The weight of the L2 penalty, which is 1 / C or alpha in scikit-learn. Default: the width
            divided by 8.
        predictions: Save each row's held-out prediction at each hook, with its columns, to this .csv, .parquet or
            .json file.
        save: Keep the probes as a vector of this name, with their thresholds, so that `classify` makes the same
            decisions. There must be two classes, and the one that sorts last is the positive one.
        overwrite: Replace a different vector that has the same name.

    Examples:
        actstore probe acts stories --label genre --layers 0,6,11 --plot probe.png
        actstore probe acts stories --label genre --layers 6 --save genre-probe
    """
    training = analysed(datasets)
    tests = [] if test in (None, [], ()) else analysed(test)
    if predictions is not None:
        check_suffix(predictions, TABLE_SUFFIXES)
    _check_saving(save, overwrite, regress)
    _check_folds(folds, seed, [*training, *tests] if tests else None)
    examples = Examples.of(_rows([*training, *tests], tokens), len(training), label, group, regress)
    classes = examples.classes
    if save is not None and len(classes) > 2:
        raise UsageError(
            f"{flag('save')} needs two classes, and {label!r} has {len(classes):,} ({listing(classes, 5)}). "
            f"Pick two with {flag('where')}."
        )
    executor = Executor(workers, address)
    require_memory(examples, 0 if tests else folds or _FOLDS, executor)
    groups = examples.groups(folds or _FOLDS)
    held_out = HeldOut(examples, groups, None if tests else examples.folds(groups, folds or _FOLDS, seed))
    _note_scored_rows(held_out, group)
    _note_rows(examples.selections)
    if len(training) > 1 and label != "dataset":
        note(f"One probe was trained on {listing(one.name for one in training)} together. To compare them, probe each.")

    lines: list[dict[str, Any]] = []
    predicted = []
    probes = {}
    saved = ProbeVector(examples)
    for fitted in fitted_probes(examples, held_out.folds, regularization, executor):
        lines += held_out.lines(fitted)
        probes[fitted.hook] = fitted.model, fitted.penalty
        if predictions is not None:
            predicted.append(held_out.predictions(fitted))
        if save is not None:
            saved.add(fitted)
    table = frame(sorted(lines, key=lambda line: [test.name for test in tests].index(line["test"])) if tests else lines)
    if classes:
        table = _explained_below_chance(table, held_out)
    if predictions is not None:
        Result(frame(predicted), kind="predictions").save(predictions)
    if save is not None:
        vector = saved.finished()
        store_of(training[0]).vectors.save(save, vector, overwrite=overwrite)
        table["threshold"] = table["hook"].map((vector.decision or {})["thresholds"])
        note(f"Saved {save}. A score above the threshold means {classes[1]!r}, and below it {classes[0]!r}.")
    hidden = [*PLACE, "dataset", "seen", "balanced_accuracy", *(["test"] if len(tests) < 2 else [])]
    hidden += measures.unprinted(table, ["r2"] if regress else ["accuracy", "auc"])
    details = {"probes": Pipelines(probes, len(classes)), "classes": classes}
    return Result(table, hidden=hidden, details=details, kind="probe")


def _check_saving(save: str | None, overwrite: bool, regress: bool) -> None:
    if save is None and overwrite:
        raise UsageError(f"{flag('overwrite', True)} replaces a saved probe. Add {flag('save', 'NAME')}, or drop it.")
    if save is not None and regress:
        raise UsageError(f"{flag('save')} keeps a probe of two classes. Leave it out, or {flag('regress', True)}.")
    if save is not None:
        check_name(save, "vector")


def _check_folds(folds: int | None, seed: int, tested: Sequence[Selection] | None) -> None:
    if tested is not None and folds is not None:
        raise UsageError(f"{flag('test')} takes the place of cross-validation. Leave out {flag('folds')}.")
    if tested is not None and seed and not any(selection.view.sample for selection in tested):
        raise UsageError(f"With {flag('test')} there are no folds to draw. Leave out {flag('seed')}.")


def _rows(selections: list[Selection], tokens: bool) -> list[Selection]:
    """With the rows that are probed, at the same hooks."""
    if tokens and (pooled := [selection.name for selection in selections if not selection.per_token]):
        raise UsageError(
            f"{flag('tokens', True)} needs rows that are tokens, and those of {listing(pooled)} are pooled. Drop it."
        )
    return at_hooks_of(selections[0], selections if tokens else by_text(selections, "mean"))


def _note_rows(selections: Sequence[Selection]) -> None:
    for selection in selections:
        selection.note_massive()
    for message in unlike_rows(selections):
        note(message)
    if selections[0].record.per_token and (pool := selections[0].view.pool):
        note(f"Texts are pooled as with {flag('pool', pool)}.")


def _note_scored_rows(held_out: HeldOut, group: str | None) -> None:
    if held_out.folds is not None:
        note(f"There are {held_out.folds.max() + 1} folds, and each {group or 'document'} is in only one of them.")
    if held_out.seen.any():
        shared = f"text or {group}" if group and held_out.folds is None else "text"
        note(
            f"{held_out.seen.sum():,} of the {len(held_out.seen):,} scored rows share a {shared} with training rows, "
            "so they count only in the training_ columns."
        )


def _explained_below_chance(table: pd.DataFrame, held_out: HeldOut) -> pd.DataFrame:
    """With the column `tied_by`, if cross-validation is below chance and some columns may be why."""
    is_below = measures.below_chance(table, len(held_out.examples.classes))
    if not is_below.any():
        return table
    finding = f"An interval lies wholly below chance at {listing(table['hook'][is_below].unique(), 3)}"
    if held_out.folds is None:
        tests = listing(table["test"][is_below].unique())
        note(f"{finding}: in {tests}, what the probe has learnt goes with the opposite label.")
        return table
    names = tying_columns(held_out.examples, held_out.folds)
    if not names:
        note(
            f"{finding}. That happens by chance, or when texts that are alike but differently labelled are in "
            f"different folds. No column ties such texts. If there are any, annotate one, and group by it."
        )
        return table
    note(
        f"{finding}, since rows that share a value of {listing(map(repr, names))} have different labels and are in "
        f"different folds. The probe learns the value and predicts the other label. Use {flag('group', names[0])}."
    )
    return table.assign(tied_by=pd.Series(", ".join(names), table.index).where(is_below))
