"""Feature vectors: a difference of means, the same after whitening, or a principal component."""

import functools
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from actstore.analyze.eigen import principal_axes
from actstore.analyze.provenance import selection_of
from actstore.analyze.scan import MOMENTS, SUM, UNIT_SUM, Measure, scan
from actstore.analyze.subjects import analysed, at_hooks_of, single_selection, taken_like
from actstore.errors import UsageError, flag
from actstore.hooks import canonical, describe_hooks
from actstore.models import Model, recorded_model
from actstore.notes import note
from actstore.options import Address, Location, Workers, checked
from actstore.runtime import Executor
from actstore.stats import Floats, Moments, Sum, shrunk
from actstore.store import Selection, Selections, as_list, open_store, store_of
from actstore.vectors import Vector, mixed_settings, shared_settings

MovedModel = Annotated[
    Location | None, Field(description="The folder or name of the vector's model, if the model has moved.")
]
Method = Annotated[
    Literal["mean", "whitened", "pca"],
    Field(
        description="'mean' is the dataset's mean minus the baselines' mean. 'whitened' multiplies that by the inverse "
        "of the covariance, and keeps its length. 'pca' is a principal component of the dataset, of length 1."
    ),
]
Component = Annotated[
    int, Field(ge=0, le=1_000_000, description="With --method pca, which component to take. The first is 0.")
]

_LENGTH_SUM = Measure(
    Sum,
    lambda block: Sum.of(np.linalg.norm(block.rows, axis=1, keepdims=True)),
    ("length sum",),
    merges=True,
    alone=True,
)


@checked
def feature_vector(
    dataset: Selection,
    *,
    baseline: Selections | None = None,
    method: Method = "mean",
    component: Component = 0,
    workers: Workers = None,
    address: Address = None,
) -> Vector:
    """Make a vector: by default, at each hook, the mean of a selection's rows minus the mean of the baselines' rows.

    A baseline of general text removes what all text has in common (mean-centring). A baseline of related datasets
    leaves only what sets this one apart. Every row has the same weight, so pool first to give every text the same
    weight. A baseline is read like the dataset: at its hooks, and with its last tokens or its centring if it has
    those. It reads the activations once. Memory grows with the width for a mean, and otherwise with its square.

    Args:
        dataset: The texts that have the feature.
        baseline: The texts to compare them with. For a principal component, they decide only its sign.
    """
    feature = single_selection(dataset)
    baselines = [] if baseline in (None, [], ()) else as_list(baseline)
    alike = [taken_like(feature, one, for_means=True) for one in baselines]
    selections = [feature, *at_hooks_of(feature, analysed(alike) if alike else [])]
    if component and method != "pca":
        raise UsageError(
            f"{flag('component')} picks a principal component. Add {flag('method', 'pca')}, or leave it out."
        )
    if method == "whitened" and len(selections) == 1:
        raise UsageError(f"{flag('method', 'whitened')} needs two sets of rows to tell apart. Add {flag('baseline')}.")
    executor = Executor(workers, address)
    with executor.session():
        needing = {"mean": [], "whitened": selections, "pca": [feature]}[method]
        scanned = scan(needing, [MOMENTS], executor) if needing else []
        moments = [{hook: one for hook, (one,) in by_hook.items()} for by_hook in scanned]
        # Sums come along with moments, so a selection whose moments were taken is not read again.
        sums = scan(selections, [SUM, UNIT_SUM], executor)

    totals = {hook: [by_hook[hook][0] for by_hook in sums] for hook in feature.hooks}
    differences = {hook: np.dot(_weights(some), [total.mean for total in some]) for hook, some in totals.items()}
    means = {hook: functools.reduce(Sum.merge, some).mean for hook, some in totals.items()}
    lengths = [{hook: units.lengths / total.count for hook, (total, units) in by_hook.items()} for by_hook in sums]
    if feature.view.minus:  # those are of differences, so the model's own rows are measured when they are needed
        means = {}
    first = totals[feature.hooks[0]]
    terms = tuple(map(term_of, selections, _weights(first), [total.count for total in first], lengths))
    model = feature.model
    if method == "pca":
        signs = differences if len(selections) > 1 else None
        directions = _components(feature.name, moments[0], component, signs)
    else:
        scale = max(abs(total.mean).max() for total, _ in sums[0].values())
        Vector(differences, model, terms)._require_direction(scale)
        directions = differences
        if method == "whitened":
            directions = {hook: whitened(differences[hook], [one[hook] for one in moments]) for hook in feature.hooks}
    name = f"pca {component}" if method == "pca" else method
    return Vector(directions, model, terms, name, means=means)._in_store(store_of(feature).location)


def _weights(totals: Sequence[Sum]) -> list[float]:
    """Of the dataset's mean, and of each baseline's. They differ by hook, as each hook has its own massive rows."""
    baseline_rows = sum(total.count for total in totals[1:])
    return [1.0, *(-total.count / baseline_rows for total in totals[1:])]


def whitened(difference: Floats, moments: Sequence[Moments]) -> Floats:
    """S⁻¹ times a difference of means, at its length. The first moments are the feature's, and the rest a baseline's.

    S is the covariance within the two sets, shrunk towards a multiple of the identity.
    """
    feature = moments[0]
    baseline = functools.reduce(Moments.merge, moments[1:])
    count = feature.count + baseline.count
    covariance = (feature.scatter + baseline.scatter) / count
    if not covariance.any() or not difference.any():
        return difference
    direction = np.linalg.solve(shrunk(covariance, count), difference)
    return np.asarray(direction * (np.linalg.norm(difference) / np.linalg.norm(direction)))


def _components(
    name: str, moments: Mapping[str, Moments], component: int, differences: Mapping[str, Floats] | None
) -> dict[str, Floats]:
    directions = {}
    ranks = {}
    for hook, some in moments.items():
        axes = principal_axes(some, subtract_mean=True, most=component + 1)
        if component < len(axes):
            is_reversed = differences is not None and axes[component] @ differences[hook] < 0
            directions[hook] = -axes[component] if is_reversed else axes[component]
        else:
            ranks[hook] = len(axes)
    if not directions:
        raise UsageError(
            f"{name} has no component {component}: its centred rows have rank {max(ranks.values())}, and components "
            "count from 0. Choose an earlier one, or select more rows."
        )
    if ranks:
        note(f"Left out {describe_hooks(ranks)}, where the rows have no component {component}.")
    return directions


def term_of(selection: Selection, weight: float, rows: int, lengths: Mapping[str, float]) -> dict[str, Any]:
    """What a vector records of a selection. `lengths` is its rows' mean length at each hook, or NaN."""
    if selection.view.minus:  # steering needs the lengths of the model's own rows, and not of differences
        lengths = {}
    records = [dataset.record for dataset in selection.union.datasets]
    settings = [{**record.settings, "keep": record.keep} for record in records]
    return {
        "weight": weight,
        **selection.origin.model_dump(),
        "rows": rows,
        "settings": shared_settings(settings),
        "mixed": mixed_settings(settings),
        "lengths": {canonical(hook): length for hook, length in lengths.items() if np.isfinite(length)},
    }


def mean_row_lengths(vector: Vector, hooks: Sequence[str]) -> dict[str, float]:
    """The mean length of all the rows that a vector was made from. What it does not record is measured in its store."""
    option = flag("relative", True)
    rows = _row_counts(vector, option)
    lengths = []
    for term in vector.terms:
        recorded = dict(term["lengths"])
        if missing := [hook for hook in hooks if canonical(hook) not in recorded]:
            measured = _measured(vector, term, missing, _LENGTH_SUM, option)
            recorded |= {hook: float(mean[0]) for hook, mean in measured.items()}
        lengths.append([recorded[canonical(hook)] for hook in hooks])
    return dict(zip(hooks, np.average(lengths, axis=0, weights=rows).tolist(), strict=True))


def with_means(vector: Vector, hooks: Sequence[str]) -> Vector:
    """Return the vector with the mean of its rows at these hooks. What it does not record is measured in its store."""
    missing = [hook for hook in hooks if canonical(hook) not in vector.means]
    if not missing:
        return vector
    option = flag("mode", "level")
    rows = _row_counts(vector, option)
    of_terms = [_measured(vector, term, missing, SUM, option) for term in vector.terms]
    means = {hook: np.average([means[hook] for means in of_terms], 0, rows) for hook in of_terms[0]}
    return vector._with(means={**vector.means, **means})


def _row_counts(vector: Vector, option: str) -> list[int]:
    rows = [term["rows"] for term in vector.terms]
    if not sum(rows):
        raise UsageError(f"The vector does not record the rows that it was made from. Leave out {option}.")
    return rows


def _measured(
    vector: Vector, term: dict[str, Any], hooks: Sequence[str], measure: Measure, option: str
) -> dict[str, Floats]:
    """The mean of a measure over a term's rows, by hook."""
    selection = None if vector._store is None else selection_of(term, open_store(vector._store))
    if selection is None or not selection.record.has_rows:
        raise UsageError(
            f"{option} needs the rows of {term['selection']}. The vector does not record enough about them, and its "
            "store does not hold them. Make the vector again with `actstore vector make --overwrite` from datasets "
            f"that keep their rows, or leave out {option}."
        )
    (sums,) = scan([selection.select(hooks=hooks)], [measure], Executor())
    return {canonical(hook): total.mean for hook, (total,) in sums.items()}


def model_of(vector: Vector, model: object = None) -> Model:
    """The model that a vector was made with: by its recorded name, or at `model` if it has moved."""
    if model is None and vector._hides_model_path:
        raise UsageError(
            f"The vector's file does not say where its model, {vector.model.name}, lies. Name the model's folder "
            f"with {flag('model')}."
        )
    checkpoint = recorded_model(vector.model, model)
    vector._require_model(checkpoint.record)
    return checkpoint
