"""`classify` (AtDotLLM): a text's score is its pooled row's dot product with a vector."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from actstore.analyze import (
    PLACE,
    MovedModel,
    along,
    analysed,
    at_hooks_of,
    frame,
    identities,
    model_of,
    pooled,
    score_rows,
    selection_of,
)
from actstore.classifiers.new_texts import temporary_dataset
from actstore.classifiers.thresholds import Saved, Threshold, best_threshold, scoring_of
from actstore.errors import UsageError, flag, listing, worded
from actstore.options import Address, Device, Inputs, Layers, Names, Workers, checked
from actstore.results import Result, with_columns
from actstore.runtime import Executor
from actstore.stats import Floats
from actstore.store import SEQUENCE_KEY, Selection, Selections, as_list, store_of
from actstore.vectors import Pool, Vector, as_vectors, pooling_of

Mask = NDArray[np.bool_]

_TURNS = re.compile(r"(?i)\b(message_)?(role|turn)\b")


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
    """Score each text by the dot product of its pooled row with a vector, or measure how well that separates classes.

    Stored datasets are read once, and no model is loaded. New texts are prepared in the same way as the vector's
    texts were. `seen` marks or counts the texts that the vector was made from. In Python, `details["roc"][hook]`
    holds the false positive rates and the true positive rates.

    Args:
        vector: The vector to score with.
        datasets: The stored datasets to score.
        positive: A filter that picks the positive texts. The result is then the ROC AUC and the best threshold.
        text: A new text to score without storing it. Repeat the option for more.
        inputs: Files of new texts to score without storing them. They are read as extract reads them.
        hooks: The hooks to use: full names, globs, or sites such as resid_post. Default: all that both the vector
            and the datasets have.
        layers: Use only these layers, as in 0-3,7.
        pool: Reduce each sequence to one vector: its last token, or the mean over its tokens. Default: mean.
        keep_first: Include position 0 when pooling.
        center_rows: Subtract from each row the mean of its own coordinates, as TransformerLens does.

    Examples:
        actstore classify acts fantasy "stories[split = 'test']" --positive "genre = 'fantasy'" --plot roc.png
        actstore classify acts fantasy --text "The wizard raised his staff." --layers 6
    """
    (vector,) = as_vectors(vector)
    stored = [] if datasets is None else as_list(datasets)
    if sum((bool(stored), text is not None, inputs is not None)) != 1:
        raise UsageError(f"Give one thing to score: stored datasets, {flag('text')} or {flag('inputs')}.")
    saved = Saved.read(threshold, vector)
    view = saved.completed({"pool": pool, "keep_first": keep_first, "center_rows": center_rows})
    if hooks is None and layers is None and saved.hooks and all(s.has_all_hooks for s in stored):
        hooks = saved.hooks
    if stored:
        selections = [selection.select(hooks=hooks, layers=layers, **view, name=selection.name) for selection in stored]
        return _classify(vector, selections, positive, saved, Executor(workers, address), check_seen=True)
    new = inputs if text is None else [text] if isinstance(text, str) else list(text)
    running = {"model": model_of(vector, model).name, "device": device, "workers": workers, "address": address}
    picked = vector._menu().pick(hooks, layers)
    with temporary_dataset(new, vector, picked, view, running, has_columns=text is None) as (selection, notes):
        result = _classify(vector, [selection], positive, saved, Executor(), check_seen=False)
    result.notes += map(worded, notes)
    return result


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
        selection.union.require_rows()
    scoring = {hook: scoring_of(selections, vector, hook) for hook in leader.hooks}
    if set(map(pooling_of, vector.terms)) == {"last"} != {scoring[leader.hooks[0]]["pool"]}:
        notes.append(
            f"The vector was made from last tokens, but these scores use means. To match, add {flag('pool', 'last')}."
        )
    thresholds = {hook: saved.at(hook, how) for hook, how in scoring.items()}
    if _scores_other_turns(vector, selections):
        notes.append(
            "The vector was made from some roles or turns only, and these scores are of whole conversations. To score "
            "alike, give classify a stored dataset with the same filter, such as \"chats[role = 'assistant']\"."
        )
        if saved.is_probes:
            thresholds = dict.fromkeys(thresholds)
            notes.append("The probe's thresholds do not hold for these scores, so they were not used.")
    tables = [_texts(selection) for selection in selections]
    labels = None if positive is None else _labels(selections, tables, positive)
    rows = pd.concat(tables, ignore_index=True).drop(columns=SEQUENCE_KEY)
    if check_seen:
        rows["seen"] = _seen(vector, selections, tables, notes)

    scored = score_rows(selections, vector, executor)
    scores = {hook: np.concatenate([by_hook[hook] for by_hook in scored]) for hook in leader.hooks}
    places = {hook: {**leader.describe(hook), "rows": len(rows)} for hook in leader.hooks}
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
        notes.append(
            f"Each threshold was chosen on these texts. Save it with {flag('output')}, and test it with "
            f"{flag('threshold', 'FILE')}."
        )
    return Result(
        frame([{**places[hook], **counts, **measured[hook][0], **scoring[hook]} for hook in leader.hooks]),
        notes=notes,
        hidden=[*PLACE, "seen", *scoring[leader.hooks[0]]],
        details={"roc": {hook: curve for hook, (_, curve) in measured.items()}},
        kind="classify",
    )


def _texts(selection: Selection) -> pd.DataFrame:
    """The datasets of a union each number their own sequences, so its rows name their own."""
    table = selection.frame(["dataset", "sequence", "document", "text", SEQUENCE_KEY])
    return table if selection.union.has_several else table.assign(dataset=selection.name)


def _scores_other_turns(vector: Vector, selections: Sequence[Selection]) -> bool:
    def picks_turns(settings: Mapping[str, Any], filters: Sequence[str]) -> bool:
        return any(_TURNS.search(predicate) for predicate in (*filters, settings.get("where") or ""))

    if not any(t["settings"].get("chat") and picks_turns(t["settings"], t["view"]["filters"]) for t in vector.terms):
        return False
    apart = [one for selection in selections for one in selection.apart()]
    return any(s.record.settings.get("chat") and not picks_turns(s.record.settings, s.view.filters) for s in apart)


def separation(scores: Floats, labels: Mask, threshold: float | None) -> tuple[dict[str, float], Floats]:
    """The measures, and the ROC curve as (2, points). A text is called positive from the threshold up."""
    from sklearn.metrics import auc, roc_curve

    false_rates, true_rates, _ = roc_curve(labels, scores)
    threshold = best_threshold(scores, labels) if threshold is None else threshold
    right = (scores >= threshold) == labels
    measures = {"auc": auc(false_rates, true_rates), "threshold": threshold, "accuracy": right.mean()}
    balanced = (right[labels].mean() + right[~labels].mean()) / 2
    return {**measures, "balanced_accuracy": balanced}, np.stack([false_rates, true_rates])


def _labels(selections: Sequence[Selection], tables: Sequence[pd.DataFrame], positive: str) -> Mask:
    """A sequence is positive if any of its rows meets the filter."""
    masks = []
    for selection, table in zip(selections, tables, strict=True):
        meeting = selection.whole(positive)
        numbers = [np.unique(piece.sequence_numbers) for piece in meeting.pieces(["sequence"])]
        masks.append(np.isin(table[SEQUENCE_KEY], np.concatenate([[], *numbers])))
    labels: Mask = np.concatenate(masks)
    if labels.all() or not labels.any():
        raise UsageError(
            f"{'All' if labels.any() else 'None'} of the {len(labels):,} texts meet {positive!r:.200}, and an AUC "
            f"needs both classes. Change {flag('positive')}, or add a dataset."
        )
    return labels


def _seen(vector: Vector, selections: Sequence[Selection], tables: Sequence[pd.DataFrame], notes: list[str]) -> Mask:
    store = store_of(selections[0])
    scored = np.concatenate([identities(*pair) for pair in zip(selections, tables, strict=True)])
    seen, absent = np.zeros(len(scored), bool), []
    for term in vector.terms:
        if (source := selection_of(term, store)) is None:
            absent.append(term["dataset"])
            continue
        known = np.concatenate([identities(source, table) for table in source.texts()])
        seen |= np.isin(scored, known)
    if seen.any():
        notes.append(
            f"The vector was made from {seen.sum():,} of these {len(seen):,} texts, so the result is too optimistic "
            "(data leakage). Score held-out texts."
        )
    if absent:
        notes.append(
            "It is not known whether the vector was made from any of these texts, because the store no longer has "
            f"the texts that it was made from ({listing(dict.fromkeys(absent))})."
        )
    return seen
