"""The commands that make, list and move a store's vectors."""

from __future__ import annotations

import numpy as np

from actstore.hooks import describe_hooks
from actstore.options import Address, Layers, Location, Names, Workers, checked
from actstore.results import Result
from actstore.store.layout import check_name
from actstore.store.selection import Selection, Selections
from actstore.store.store import Store
from actstore.store.vectors import Vector


@checked
def make_vector(
    store: Store,
    name: str,
    *,
    dataset: Selection,
    baseline: Selections | None = None,
    overwrite: bool = False,
    workers: Workers = None,
    address: Address = None,
) -> Result:
    """Make a vector and save it: at each hook, the mean of a dataset's rows minus the mean of the baselines' rows.

    A baseline of general text removes what all text has in common (mean-centring). A baseline of related datasets
    leaves only what sets this one apart.

    Args:
        name: The name to save the vector under.
        dataset: The dataset of texts that have the feature.
        baseline: A dataset to compare them with. Repeat the option for more.
        overwrite: Replace a different vector that has the same name.

    Examples:
        actstore vector make acts sports --dataset "stories[genre = 'sports']" --baseline web
    """
    from actstore.analyze.feature_vectors import feature_vector

    check_name(name, "vector")
    return _save(store, name, feature_vector(dataset, baseline=baseline, workers=workers, address=address), overwrite)


@checked
def import_vector(store: Store, name: str, file: Location, *, overwrite: bool = False) -> Result:
    """Add a vector that `vector export` wrote to a store of the same model.

    Args:
        name: The name to save the vector under.
        file: The .parquet or .safetensors file.
        overwrite: Replace a different vector that has the same name.

    Examples:
        actstore vector export acts fantasy -o fantasy.parquet
        actstore vector import acts fantasy-copy fantasy.parquet
    """
    return _save(store, name, Vector.load(file), overwrite)


def _save(store: Store, name: str, vector: Vector, overwrite: bool) -> Result:
    store.vectors.save(name, vector, overwrite=overwrite)
    lines = [{"vector": name, "hook": hook, "norm": float(np.linalg.norm(vector[hook]))} for hook in vector.hooks]
    return Result(lines, notes=[f"Saved {name} = {vector.origin}."], hidden=["vector"])


@checked
def export_vector(
    vector: Vector, *, output: Location, hooks: Names | None = None, layers: Layers | None = None
) -> None:
    """Write a vector to a file.

    A .parquet or .safetensors file also records what the vector was made from, and `vector import` can read it.

    Args:
        vector: The name of the vector.
        output: The .parquet, .safetensors or .npy file to write. A .npy file holds an array of shape (hooks, width),
            or (width,) if there is one hook.
        hooks: The hooks to write: full names, globs, or sites such as resid_post. Default: all.
        layers: Write only these layers, as in 0-3,7.

    Examples:
        actstore vector export acts fantasy --layers 6 -o fantasy.safetensors
    """
    vector.select(hooks=hooks, layers=layers).save(output)


@checked
def list_vectors(store: Store) -> Result:
    """List a store's vectors, and what each was made from.

    Examples:
        actstore vector list acts
    """
    lines = [
        {
            "vector": name,
            "model": vector.model.name,
            "hooks": describe_hooks(vector.hooks),
            "origin": vector.origin,
            "rows": " and ".join(f"{term['rows']:,}" for term in vector.terms),
            "terms": list(vector.terms),
        }
        for name, vector in store.vectors.items()
    ]
    notes = [] if lines else ["The store has no vectors. Make one with `actstore vector make`."]
    return Result(lines, notes=notes, hidden=["model", "terms"])


@checked
def remove_vector(store: Store, name: str) -> Result:
    """Delete a vector from a store.

    Args:
        name: The name of the vector.

    Examples:
        actstore vector remove acts fantasy
    """
    del store.vectors[name]
    return Result([{"vector": name}], notes=[f"Removed {name}."])
