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
    """Save the mean of a dataset's rows at each hook, less the mean of all rows of the baselines.

    With general text as the baseline this is mean-centring; with related datasets, isolation.

    Args:
        name: The vector's name.
        dataset: The texts that have the feature.
        baseline: The texts to compare them with. It can be given several times.
        overwrite: Replace another vector of that name.
    """
    from actstore.analyze.feature_vectors import feature_vector

    check_name(name, "vector")
    return _save(store, name, feature_vector(dataset, baseline=baseline, workers=workers, address=address), overwrite)


@checked
def import_vector(store: Store, name: str, file: Location, *, overwrite: bool = False) -> Result:
    """Save a vector that `vector export` wrote as Parquet, in a store of the same model.

    Args:
        name: The name to give it.
        file: The .parquet file.
        overwrite: Replace another vector of that name.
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
    """Write a vector to a file. Parquet keeps where it came from, and is what `vector import` reads.

    Args:
        vector: Its name.
        output: A .parquet, .safetensors or .npy file. A .npy holds (hooks, width), or (width,) for one hook.
        hooks: Full names, globs or sites. Default: all.
        layers: Only these layers, as in 0-3,7.
    """
    vector.select(hooks=hooks, layers=layers).save(output)


@checked
def list_vectors(store: Store) -> Result:
    """List a store's vectors, and what each was made from."""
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
    notes = [] if lines else ["There are none. Make one with `actstore vector make`."]
    return Result(lines, notes=notes, hidden=["model", "terms"])


@checked
def remove_vector(store: Store, name: str) -> Result:
    """Delete a vector.

    Args:
        name: The vector.
    """
    del store.vectors[name]
    return Result([{"vector": name}], notes=[f"Removed {name}."])
