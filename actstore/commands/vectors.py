"""The commands that make, list and move a store's vectors."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from actstore.analyze import Component, Method, feature_vector
from actstore.errors import UsageError, flag
from actstore.hooks import SITES, canonical, describe_hooks, site_of
from actstore.interventions import Relative, prepared
from actstore.options import Address, Layers, Location, Names, Number, Workers, checked
from actstore.results import Result
from actstore.store import Selection, Selections, Store, check_name
from actstore.vectors import Vector


@checked
def make_vector(
    store: Store,
    name: str,
    *,
    dataset: Selection,
    baseline: Selections | None = None,
    method: Method = "mean",
    component: Component = 0,
    overwrite: bool = False,
    workers: Workers = None,
    address: Address = None,
) -> Result:
    """Make a vector and save it: by default, at each hook, the mean of a dataset's rows minus that of the baselines.

    A baseline of general text removes what all text has in common (mean-centring). A baseline of related datasets
    leaves only what sets this one apart.

    Args:
        name: The name to save the vector under.
        dataset: The dataset of texts that have the feature.
        baseline: A dataset to compare them with. Repeat the option for more.
        overwrite: Replace a different vector that has the same name.

    Examples:
        actstore vector make acts sports --dataset "stories[genre = 'sports']" --baseline web
        actstore vector make acts axis --dataset stories --method pca --component 1 --layers 6
    """
    check_name(name, "vector")
    vector = feature_vector(
        dataset, baseline=baseline, method=method, component=component, workers=workers, address=address
    )
    return _save(store, name, vector, overwrite)


@checked
def import_vector(
    store: Store,
    name: str,
    file: Location,
    *,
    hook: Names | None = None,
    layers: Layers | None = None,
    neuron: Annotated[int, Field(ge=0)] | None = None,
    overwrite: bool = False,
) -> Result:
    """Add a vector from a file to a store of the same model.

    It reads what `vector export` writes, a control vector for llama.cpp, a .safetensors file whose tensors are named
    after their hooks, and a single array. With --neuron, it takes a feature's direction from a sparse autoencoder.

    Args:
        name: The name to save the vector under.
        file: The .parquet, .safetensors, .gguf or .npy file, of up to 256 MB. With --neuron, an SAE's folder or
            SAELens's RELEASE:ID.
        hook: For a file with one array of shape (width,) or (hooks, width): the hook of each row. Give full names with
            commas between them, or a site such as resid_post.
        layers: The layers of that site, as in 0-3,7. Default: all.
        neuron: The number of the SAE's feature whose row of the decoder becomes the vector.
        overwrite: Replace a different vector that has the same name.

    Examples:
        actstore vector export acts fantasy --layers 6 -o fantasy.npy
        actstore vector import acts fantasy-copy fantasy.npy --hook blocks.6.hook_resid_post
    """
    check_name(name, "vector")
    if neuron is None and Path(file).is_dir():
        raise UsageError(f"{file} is a folder. For a sparse autoencoder, name a feature with {flag('neuron')}.")
    if neuron is None:
        vector = Vector.load(file, model=store.model, hook=hook, layers=layers)
    else:
        from actstore.readouts import feature_vector_of

        vector = feature_vector_of(file, neuron, store.model, hook, layers)
    if vector.method == "imported":
        _check_widths(store, vector)
    return _save(store, name, vector, overwrite)


def _check_widths(store: Store, vector: Vector) -> None:
    """Of the hooks whose widths the model's record does not give."""
    if unchecked := [hook for hook in vector if not (store.model.weights and site_of(hook) in SITES)]:
        widths = {canonical(hook): one.width(hook) for one in store.values() for hook in one.hooks}
        for hook in unchecked:
            if (width := widths.get(canonical(hook))) is None:
                raise UsageError(
                    f"No dataset of the store has {hook!r:.100}. Check the name, or extract that hook first."
                )
            if width != len(vector[hook]):
                raise UsageError(
                    f"The direction at {hook} has width {len(vector[hook]):,}, and the store's rows have width "
                    f"{width:,}. Use a vector that was made for this model."
                )


def _save(store: Store, name: str, vector: Vector, overwrite: bool) -> Result:
    store.vectors.save(name, vector, overwrite=overwrite)
    lines = [{"vector": name, "hook": hook, "norm": float(np.linalg.norm(vector[hook]))} for hook in vector.hooks]
    return Result(lines, notes=[f"Saved {name} = {vector.origin}."], hidden=["vector"])


@checked
def export_vector(
    vector: Vector,
    *,
    output: Location,
    hooks: Names | None = None,
    layers: Layers | None = None,
    coefficient: Number = 1.0,
    relative: Relative = False,
) -> None:
    """Write a vector to a file.

    Every format but .npy also records the model and the method. No file holds a filter, a prompt or a path.

    Args:
        vector: The name of the vector.
        output: The .parquet, .safetensors, .gguf or .npy file to write. A .gguf file is a control vector for llama.cpp.
            A .npy file holds an array of shape (hooks, width), or (width,) if there is one hook.
        hooks: The hooks to write: full names, globs, or sites such as resid_post. Default: all.
        layers: Write only these layers, as in 0-3,7. A .gguf file needs them, since llama.cpp adds all of its layers
            at once.
        coefficient: Multiply the vector by this, so that the file steers as strongly as `steer` does with it.

    Examples:
        actstore vector export acts fantasy --layers 6 -o fantasy.safetensors
        actstore vector export acts fantasy --layers 6 --coefficient 2 -o fantasy.gguf
    """
    chosen = vector.select(hooks=hooks, layers=layers)
    chosen = prepared(chosen, chosen.hooks, "add", relative)
    (chosen if coefficient == 1 else coefficient * chosen).save(output)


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
