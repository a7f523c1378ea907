"""Feature vectors: a dataset's mean row, minus the mean of its baselines."""

from typing import Annotated, Any

import numpy as np
from pydantic import Field

from actstore.analyze.scan import SUM, scan
from actstore.analyze.subjects import analysed, at_hooks_of, only, unlike_rows
from actstore.models.model import Model, find_model
from actstore.options import Address, Location, Workers, checked
from actstore.runtime.executor import Executor
from actstore.runtime.progress import note
from actstore.store.layout import ModelRecord
from actstore.store.selection import Selection, Selections, reader_of
from actstore.store.vectors import Vector

MovedModel = Annotated[
    Location | None, Field(description="The folder or name of the vector's model, if the model has moved.")
]


@checked
def feature_vector(
    dataset: Selection, *, baseline: Selections | None = None, workers: Workers = None, address: Address = None
) -> Vector:
    """Make a vector: at each hook, the mean of a selection's rows minus the mean of all rows of the baselines.

    A baseline of general text removes what all text has in common (mean-centring). A baseline of related datasets
    leaves only what sets this one apart. Every row has the same weight, so pool first to give every text the same
    weight. A baseline is read at the dataset's hooks, but it keeps its own pooling and centring, and a note says when
    those differ. It reads the activations once, and memory grows only with the width.

    Args:
        dataset: The texts that have the feature.
        baseline: The texts to compare them with.
    """
    feature = only(dataset)
    selections = [feature, *at_hooks_of(feature, [] if baseline in (None, [], ()) else analysed(baseline))]
    for warning in unlike_rows(selections):
        note(warning)
    totals = scan(selections, [SUM], Executor(workers, address))
    counts = [by_hook[feature.hooks[0]][0].count for by_hook in totals]
    weights = [1.0, *(-count / sum(counts[1:]) for count in counts[1:])]
    vector = Vector(
        {hook: np.dot(weights, [by_hook[hook][0].mean for by_hook in totals]) for hook in feature.hooks},
        reader_of(feature).model,
        tuple(map(_term, selections, weights, counts)),
    )
    vector._require_direction(scale=max(abs(sums.mean).max() for (sums,) in totals[0].values()))
    return vector


def _term(selection: Selection, weight: float, rows: int) -> dict[str, Any]:
    reader = reader_of(selection)
    settings = {**reader.record.settings, "keep": reader.record.keep}
    return {"weight": weight, **reader.origin(), "rows": rows, "settings": settings}


def model_of(vector: Vector, model: object = None) -> Model:
    """The model that a vector was made with: by its recorded name, or at `model` if it has moved."""
    checkpoint = find_model(str(model or vector.model.name))
    vector._require_model(ModelRecord(**checkpoint.identity))
    return checkpoint
