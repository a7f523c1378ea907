"""`classify` (AtDotLLM): a text's score is its pooled row's dot product with a vector."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, cast

import numpy as np
import pyarrow as pa
from pydantic import Field

from actstore.analyze import PLACE, MovedModel, along, analysed, at_hooks_of, frame, model_of, score_rows
from actstore.analyze.scan import Measure, scan
from actstore.classifiers import measures
from actstore.classifiers.leakage import Seen
from actstore.classifiers.new_texts import temporary_dataset
from actstore.classifiers.scored_texts import ScoredTexts, score_table
from actstore.classifiers.separation import (
    LabelledTexts,
    labelled_only,
    labels_of,
    measured_together,
    require_negatives,
)
from actstore.classifiers.texts import by_text, identified
from actstore.classifiers.thresholds import (
    RECORDED,
    Saved,
    Threshold,
    marks_of,
    recorded_origins,
    require_alike,
    view_of,
)
from actstore.classifiers.token_filters import MIXED, has_tokens_of, token_filter_of_terms
from actstore.errors import UsageError, flag, listing
from actstore.notes import note
from actstore.options import Address, Count, Device, Inputs, Layers, Names, Number, Seed, Workers, checked
from actstore.readouts import Readout, readout_of
from actstore.results import Result
from actstore.runtime import Executor
from actstore.stats import Collected, Floats
from actstore.store import Selection, Selections, Store, as_list, open_store, store_of
from actstore.vectors import Origin, Pool, Vector, as_vectors, pooling_of


@checked
def classify(
    vector: Vector,
    datasets: Selections | None = None,
    *,
    positive: str | None = None,
    threshold: Threshold = None,
    fpr: Annotated[Number, Field(gt=0, le=1)] | None = None,
    text: str | Sequence[str] | None = None,
    inputs: Inputs = None,
    hooks: Names | None = None,
    layers: Layers | None = None,
    where: str | None = None,
    pool: Pool | None = None,
    per: str | None = None,
    keep_first: bool = False,
    keep_massive: bool = False,
    center_rows: bool = False,
    through: Inputs = None,
    sample: Count | None = None,
    seed: Seed | None = None,
    model: MovedModel = None,
    device: Device = "auto",
    workers: Workers = None,
    address: Address = None,
) -> Result:
    """Score each text by the dot product of its pooled row with a vector, or measure how well that separates classes.

    Stored datasets are read once, and no model is loaded. New texts are prepared in the same way as the vector's
    texts were. `seen` marks or counts the texts that made the vector or a saved threshold. The measures leave those
    out, and the `training_` columns measure them. In Python, `details["roc"][hook]` holds the false positive rates and
    the true positive rates; with several datasets, the key is (dataset, hook).

    Args:
        vector: The vector to score with.
        datasets: The stored datasets to score. Each is measured by itself, unless each holds only one class. To pool
            them, name their union.
        positive: A filter that picks the positive texts. The result is then the ROC AUC and a threshold, by default
            the one with the best balanced accuracy.
        fpr: With --positive, choose the lowest threshold that at most this share of the negative texts pass.
        text: A new text to score without storing it. Repeat the option for more.
        inputs: Files of new texts to score without storing them. They are read as extract reads them.
        hooks: The hooks to use: full names, globs, or sites such as resid_post. Default: all that both the vector
            and the datasets have.
        layers: Use only these layers, as in 0-3,7.
        where: Use only the texts and tokens that pass this DuckDB condition.
        pool: Score each text by its last token, by the mean over its tokens, or by its highest token (max). Default:
            as the vector's texts were pooled, or else mean.
        per: Give a score for each value of this column of tokens, such as turn, instead of one for each text.
        keep_first: Include position 0 when pooling.
        keep_massive: Include massive rows when pooling.
        center_rows: Subtract from each row the mean of its own coordinates, as TransformerLens does.
        through: Score the rows after the logit lens, a lens file or a sparse autoencoder, as the vector's were read.
        sample: Score at most this many texts of each dataset, drawn at random.

    Examples:
        actstore classify acts fantasy "stories[split = 'test']" --positive "genre = 'fantasy'" --plot roc.png
        actstore classify acts fantasy --text "The wizard raised his staff." --layers 6
    """
    vector = _only_vector(vector)
    stored = [] if datasets is None else as_list(datasets)
    texts = [text] if isinstance(text, str) else list(text or ())
    if sum((bool(stored), bool(texts), inputs is not None)) != 1:
        raise UsageError(f"Give one thing to score: stored datasets, {flag('text')} or {flag('inputs')}.")
    if stored and (model is not None or device != "auto"):
        unused = flag("device") if model is None else flag("model")
        raise UsageError(f"Stored datasets are scored without running a model. Leave out {unused}.")
    if fpr is not None and (positive is None or threshold is not None):
        raise UsageError(
            f"{flag('fpr')} chooses a threshold, so it needs {flag('positive')} and no {flag('threshold')}."
        )
    if seed is not None and sample is None:
        raise UsageError(f"{flag('seed')} only decides which texts {flag('sample')} draws. Give both, or neither.")
    saved = Saved.read(threshold, vector)
    pooling = {"pool": pool, "per": per, "keep_first": keep_first, "keep_massive": keep_massive}
    view = saved.completed({**pooling, "center_rows": center_rows}, stored)
    if hooks is None and layers is None and saved.hooks and all(s.has_all_hooks for s in stored):
        hooks = saved.hooks
    selecting = {**view, "hooks": hooks, "layers": layers, "where": where, "sample": sample, "seed": seed}
    moved_to = None if model is None else str(model)
    selecting["through"] = None if through is None else readout_of(through, vector.model, moved_to)
    _require_its_readout(vector, [selection.readout for selection in stored] or [None], selecting["through"])
    if stored:
        selections = [_selected(selection, selecting, vector) for selection in stored]
        return _classify(vector, selections, positive, saved, fpr, Executor(workers, address))
    new = pa.array(texts, pa.large_string()) if texts else inputs  # a list could be taken for paths
    running = {"model": model_of(vector, model).name, "device": device, "workers": workers, "address": address}
    selecting |= {"hooks": vector._menu().pick(hooks, layers), "layers": None, "pool": view["pool"] or _pool(vector)}
    with temporary_dataset(new, vector, saved.where, selecting, running) as (selection, notes):
        result = _classify(vector, [selection], positive, saved, fpr, Executor())
    for message in notes:
        note(message)
    return result


def _only_vector(vector: Vector) -> Vector:
    first, *others = as_vectors(vector)
    if others:
        raise UsageError(f"This takes one vector, but it was given {len(others) + 1}. Call it once for each.")
    return first


def _require_its_readout(vector: Vector, own: Sequence[Readout | None], given: Readout | None) -> None:
    names = [term["view"]["through"] for term in vector.terms]
    if names and all(names) and given is None and None in own:
        raise UsageError(f"The vector was made from rows that were read through {names[0]}. Add {flag('through')}.")


def _pool(vector: Vector) -> Pool:
    """As the vector's own texts were pooled."""
    own = set(map(pooling_of, vector.terms))
    return cast(Pool, own.pop() or "mean") if len(own) == 1 else "mean"


def _selected(selection: Selection, selecting: Mapping[str, Any], vector: Vector) -> Selection:
    """The command line has applied its options to the selection already, and each must count once."""
    options = dict(selecting)
    if options["where"] in selection.view.filters:
        del options["where"]
    if options["through"] and options["through"].name == selection.view.through:
        del options["through"]
    if options["sample"] == selection.view.sample:
        del options["sample"], options["seed"]
    if options["per"] and selection.per_token:
        options["pool"] = options["pool"] or _pool(vector)
    return selection.select(**options, name=selection.name)


def _classify(
    vector: Vector,
    selections: list[Selection],
    positive: str | None,
    saved: Saved,
    fpr: float | None,
    executor: Executor,
) -> Result:
    selections = by_text(analysed(selections), _pool(vector))
    if positive is not None:
        selections = [labelled_only(selection, positive) for selection in selections]
    leader, notes = along(selections[0], vector)
    selections = at_hooks_of(leader, selections)
    require_alike(selections)
    saved = saved if fpr is None else Saved()
    are_decided = [saved.hold_for([selection]) for selection in selections]
    thresholds = {hook: saved.at(hook, vector) for hook in leader.hooks}
    _note_unlike_rows(vector, selections, saved, are_decided)
    labels = [] if positive is None else [labels_of(selection, positive) for selection in selections]
    lines = [] if positive is None else measured_together(labels, positive)
    for numbers in lines if fpr is not None else ():
        names = "+".join(selections[number].name for number in numbers)
        require_negatives(names, np.concatenate([labels[number] for number in numbers]), cast(float, fpr))

    texts = _scored(vector, selections, saved.origins, are_decided, executor)
    if positive is None:
        table = score_table(texts, thresholds)
        shown = {"dataset", "sequence", "text", leader.view.per, "hook", "score", "positive"} - {"document"}
        shown |= {"seen"} if table["seen"].any() else set()
        return Result(table, notes=notes, hidden=set(table.columns) - shown, kind="scores")
    labelled = [LabelledTexts([texts[n] for n in some], np.concatenate([labels[n] for n in some])) for some in lines]
    result = _separation(vector, labelled, saved, thresholds, fpr)
    result.notes += notes
    return result


def _scored(
    vector: Vector, selections: list[Selection], origins: list[Origin], are_decided: list[bool], executor: Executor
) -> list[ScoredTexts]:
    """`origins` are the texts that made the thresholds."""
    made_from = [*map(Origin.model_validate, vector.terms), *origins]
    seen = Seen.of(made_from, _stores(vector, selections), selections)
    texts = []
    for selection, scores, is_decided in zip(
        selections, _scores(vector, selections, executor), are_decided, strict=True
    ):
        _, rows = identified(selection, seen.hook)
        digests = rows["identity"].to_numpy()
        texts.append(ScoredTexts(selection, rows, seen.marks(digests), seen.held_out(digests), scores, is_decided))
    return texts


def _scores(vector: Vector, selections: list[Selection], executor: Executor) -> list[dict[str, Floats]]:
    """A probe that was trained on the maxima of coordinates scores those, and not each token."""
    if vector.method != "probe" or _pool(vector) != "max":
        return score_rows(selections, vector, executor)

    def measure(direction: Floats) -> Measure:
        return Measure(Collected, lambda block: Collected(block.rows @ direction))

    scanned = scan(selections, lambda hook: [measure(vector[hook])], executor)
    return [{hook: scores.values for hook, (scores,) in by_hook.items()} for by_hook in scanned]


def _stores(vector: Vector, selections: Sequence[Selection]) -> list[Store]:
    """Where the texts of the vector and of the thresholds may be."""
    stores = {store.location: store for store in map(store_of, selections)}
    if vector._store is not None and vector._store not in stores:
        with contextlib.suppress(UsageError):  # it is gone
            stores[vector._store] = open_store(vector._store)
    return list(stores.values())


def _note_unlike_rows(vector: Vector, selections: Sequence[Selection], saved: Saved, are_decided: list[bool]) -> None:
    if _pool(vector) == "last" and selections[0].record.pooling == "mean":
        note(f"The vector was made from last tokens, but {selections[0].name} has stored only means.")
    undecided = [one.name for one, is_decided in zip(selections, are_decided, strict=True) if not is_decided]
    if undecided:
        theirs = {"": "all of a text's tokens", MIXED: "datasets with different tokens"}.get(saved.where or "")
        step = "" if theirs else f" Add {flag('where', saved.where)}."
        note(
            f"The thresholds were chosen on {theirs or 'some tokens only'}, so they make no decision on the tokens of "
            f"{listing(undecided)}.{step}"
        )
    where = token_filter_of_terms(vector.terms) if len(vector.terms) > 1 and not saved.lines else ""
    others = [selection.name for selection in selections if where and not has_tokens_of(selection, where)]
    if others:
        note(f"The vector was made from other tokens than those of {listing(others)}. Add {flag('where', where)}.")


def _separation(
    vector: Vector,
    labelled: Sequence[LabelledTexts],
    saved: Saved,
    thresholds: Mapping[str, float | None],
    fpr: float | None,
) -> Result:
    leader = labelled[0].selections[0]
    lines = []
    curves: dict[Any, Floats | None] = {}
    for texts in labelled:
        is_decided = all(some.is_decided for some in texts.texts)
        chooses = None in thresholds.values() or (saved.is_probes and not is_decided)
        origins = [selection.origin for selection in texts.selections] if chooses else saved.origins
        recorded = {**view_of(texts.selections), "chosen_on": recorded_origins(origins)}
        for hook in leader.hooks:
            given = thresholds[hook] if is_decided else None
            measured = texts.at_own_threshold(hook, fpr) if chooses else texts.at_threshold(hook, given)
            place = {"vector": vector.origin, "dataset": texts.name, **leader.describe(hook), **texts.counts}
            lines.append({**place, **measured, **recorded, **marks_of(vector, hook)})
            curves[hook if len(labelled) == 1 else (texts.name, hook)] = texts.curve(hook)
    table = frame(lines).astype({"seen": "Int64"} if any(line["seen"] is None for line in lines) else {})
    for texts in labelled:
        if texts.counts["seen"]:
            note(
                f"{texts.counts['seen']:,} of the {len(texts.labels):,} texts of {texts.name} made the vector or its "
                "threshold, so they count only in the training_ columns."
            )
    if reversed_in := list(table["dataset"][table["auc_high"] < 0.5].unique()):
        note(f"An AUC is below chance: in {listing(reversed_in)}, it is the negative texts that score higher.")
    leading = ["auc", "accuracy"] if fpr is None else ["recall"]
    hidden = [*PLACE, *RECORDED, *measures.unprinted(table, leading), "vector", "balanced_accuracy"]
    hidden += ["recall", "fpr", "accuracy_low", "accuracy_high"] if fpr is None else ["accuracy"]
    hidden += [*(["dataset"] if len(labelled) == 1 else []), *([] if table["seen"].any() else ["seen"])]
    details = {"roc": {key: curve for key, curve in curves.items() if curve is not None}}
    return Result(table, hidden=hidden, details=details, kind="classify")
