"""`classify` (AtDotLLM): a text's score is its pooled row's dot product with a vector."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from actstore.analyze.feature_vectors import MovedModel, model_of
from actstore.analyze.provenance import identities, selection_of
from actstore.analyze.scores import along, score_rows
from actstore.analyze.subjects import PLACE, analysed, at_hooks_of, frame, pooled
from actstore.classifiers.thresholds import Saved, Threshold, best_threshold, scoring_of
from actstore.errors import UsageError, listing, spelled
from actstore.options import Address, Device, Inputs, Layers, Names, Workers, checked
from actstore.results import Result, with_columns
from actstore.runtime.executor import Executor
from actstore.stats import Floats
from actstore.store.rowset import Pool, View
from actstore.store.selection import Selection, Selections, as_list, reader_of, with_view
from actstore.store.store import open_store, store_of
from actstore.store.vectors import Vector, as_vectors, pooling_of, preparation_of

Marks = NDArray[np.bool_]


@checked
def classify(
    vector: Vector,
    datasets: Selections | None = None,
    *,
    positive: str | None = None,
    threshold: Threshold = None,
    text: str | Sequence[str] | None = None,
    inputs: Inputs = None,
    hooks: Names | None = None,
    layers: Layers | None = None,
    pool: Pool | None = None,
    keep_first: bool = False,
    center_rows: bool = False,
    model: MovedModel = None,
    device: Device = "auto",
    workers: Workers = None,
    address: Address = None,
) -> Result:
    """Score each sequence by the dot product of its pooled row with a vector, or measure how well that separates.

    Stored datasets are streamed in one pass, and no model is loaded. `seen` marks or counts the texts that the
    vector was made from. In Python, `details["roc"][hook]` holds the false and the true positive rates.

    Args:
        vector: The vector to score along.
        datasets: Stored texts to score.
        positive: A filter that the positive texts meet. Gives the AUC, and the threshold that separates best.
        text: A new text to score without storing it; it can be given several times.
        inputs: Files of new texts to score without storing them, as extract reads them.
        hooks: Full names, globs or sites. Default: all that the vector and the datasets share.
        layers: Only these layers, as in 0-3,7.
        pool: A sequence's row is its last, or its mean. Default: mean.
        keep_first: Keep position 0, which pooling leaves out.
        center_rows: Subtract from each row the mean of its own coordinates, as TransformerLens does.
    """
    (vector,) = as_vectors(vector)
    stored = [] if datasets is None else as_list(datasets)
    if sum((bool(stored), text is not None, inputs is not None)) != 1:
        raise UsageError("Give one thing to score: stored datasets, --text or --inputs.")
    saved = Saved.read(threshold)
    view = saved.completed({"pool": pool, "keep_first": keep_first, "center_rows": center_rows})
    if hooks is None and layers is None and saved.hooks and all(reader_of(s).has_all_hooks for s in stored):
        hooks = saved.hooks
    if stored:
        selections = [selection.select(hooks=hooks, layers=layers, **view, name=selection.name) for selection in stored]
        return _classify(vector, selections, positive, saved, Executor(workers, address), check_seen=True)
    new = inputs if text is None else [text] if isinstance(text, str) else list(text)
    running = {"model": model_of(vector, model).name, "device": device, "workers": workers, "address": address}
    with _for_a_moment(new, vector, vector._menu().pick(hooks, layers), view, running) as (selection, notes):
        result = _classify(vector, [selection], positive, saved, Executor(), check_seen=False)
    result.notes += map(spelled, notes)
    return result


@contextmanager
def _for_a_moment(
    inputs: Any, vector: Vector, hooks: list[str], view: dict[str, Any], running: dict[str, Any]
) -> Iterator[tuple[Selection, list[str]]]:
    """New texts, run as the vector's own were, in a temporary store that holds a row for each."""
    from actstore.extract.extraction import extract_activations

    if running["address"] is not None:
        raise UsageError("New texts are scored on this machine. Drop --address, or extract them first.")
    keep: Pool = view["pool"] or "mean"
    template = preparation_of(vector).get("template")
    with tempfile.TemporaryDirectory() as folder:
        summary = extract_activations(
            Path(folder),
            inputs,
            name="new",
            hooks=hooks,
            keep=keep,
            keep_first=keep == "mean" and view["keep_first"],
            template=template,
            no_bos=bool(preparation_of(vector).get("no_bos")),
            dtype="float32",
            **running,
        )
        notes = [f"The texts were put in the vector's template, {template!r}."] if template else []
        yield open_store(folder)["new"].select(**view), [*notes, *summary.notes]


def _classify(
    vector: Vector,
    selections: list[Selection],
    positive: str | None,
    saved: Saved,
    executor: Executor,
    check_seen: bool,
) -> Result:
    selections = pooled(analysed(selections), "mean")
    leader, notes = along(selections[0], vector)
    selections = at_hooks_of(leader, selections)
    for selection in selections:
        reader_of(selection).require_rows()
    scoring = {hook: scoring_of(selections, vector, hook) for hook in leader.hooks}
    if set(map(pooling_of, vector.terms)) == {"last"} != {scoring[leader.hooks[0]]["pool"]}:
        notes.append("The vector was made from last tokens, and these are means. To score alike, add --pool last.")
    thresholds = {hook: saved.at(hook, how) for hook, how in scoring.items()}
    tables = [reader_of(s).frame(["sequence", "document", "text"]) for s in selections]
    labels = None if positive is None else _labels(selections, tables, positive)
    rows = pd.concat([t.assign(dataset=s.name) for s, t in zip(selections, tables, strict=True)], ignore_index=True)
    rows = rows[["dataset", "sequence", "document", "text"]]
    if check_seen:
        rows["seen"] = _seen(vector, selections, tables, notes)

    found = score_rows(selections, vector, executor)
    scores = {hook: np.concatenate([by_hook[hook] for by_hook in found]) for hook in leader.hooks}
    places = {hook: {**reader_of(leader).describe(hook), "rows": len(rows)} for hook in leader.hooks}
    if labels is None:
        lines = [with_columns(rows, **places[hook], score=scores[hook]) for hook in leader.hooks]
        for line, hook in zip(lines, leader.hooks, strict=True):
            if (cut := thresholds[hook]) is not None:
                line["threshold"], line["positive"] = cut, scores[hook] >= cut
        return Result(
            frame(lines), notes=notes, hidden=[*PLACE, "rows", "document", "seen", "threshold"], kind="scores"
        )

    counts = {"positives": int(labels.sum()), **({"seen": int(rows["seen"].sum())} if check_seen else {})}
    measured = {hook: separation(scores[hook], labels, thresholds[hook]) for hook in leader.hooks}
    if None in thresholds.values():
        notes.append("Each threshold was chosen on these texts. Save it with -o, and test it with --threshold FILE.")
    return Result(
        frame([{**places[hook], **counts, **measured[hook][0], **scoring[hook]} for hook in leader.hooks]),
        notes=notes,
        hidden=[*PLACE, "seen", *scoring[leader.hooks[0]]],
        details={"roc": {hook: curve for hook, (_, curve) in measured.items()}},
        kind="classify",
    )


def separation(scores: Floats, labels: Marks, threshold: float | None) -> tuple[dict[str, float], Floats]:
    """The measures, and the ROC curve as (2, points). A text is called positive from the threshold up."""
    from sklearn.metrics import auc, roc_curve

    false_rates, true_rates, _ = roc_curve(labels, scores)
    threshold = best_threshold(scores, labels) if threshold is None else threshold
    right = (scores >= threshold) == labels
    measures = {"auc": auc(false_rates, true_rates), "threshold": threshold, "accuracy": right.mean()}
    balanced = (right[labels].mean() + right[~labels].mean()) / 2
    return {**measures, "balanced_accuracy": balanced}, np.stack([false_rates, true_rates])


def _labels(selections: Sequence[Selection], tables: Sequence[pd.DataFrame], positive: str) -> Marks:
    """A sequence is positive if any of its rows meets the filter."""
    marks = []
    for selection, table in zip(selections, tables, strict=True):
        meeting = reader_of(with_view(selection, View(filters=(positive,))))
        numbers = [np.unique(piece.sequence_numbers) for piece in meeting.pieces()]
        marks.append(np.isin(table["sequence"], np.concatenate([[], *numbers])))
    labels: Marks = np.concatenate(marks)
    if labels.all() or not labels.any():
        raise UsageError(
            f"{'All' if labels.any() else 'None'} of the {len(labels):,} texts meet {positive!r:.200}, and an AUC "
            "needs both classes. Change --positive, or add a dataset."
        )
    return labels


def _seen(vector: Vector, selections: Sequence[Selection], tables: Sequence[pd.DataFrame], notes: list[str]) -> Marks:
    store = store_of(selections[0])
    scored = np.concatenate([identities(*pair) for pair in zip(selections, tables, strict=True)])
    seen, absent = np.zeros(len(scored), bool), []
    for term in vector.terms:
        if (source := selection_of(term, store)) is None:
            absent.append(term["dataset"])
            continue
        known = np.concatenate([identities(source, table) for table in reader_of(source).texts()])
        seen |= np.isin(scored, known)
    if seen.any():
        notes.append(
            f"The vector was made from {seen.sum():,} of these {len(seen):,} texts, which flatters it. "
            "Score held-out texts."
        )
    if absent:
        notes.append(f"Whether the vector saw these texts is not known: the store does not hold its {listing(absent)}.")
    return seen
