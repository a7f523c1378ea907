"""Exporting a vector for other people, and importing theirs."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from actstore.drafts import local_path, replacing
from actstore.errors import UsageError, flag, listing
from actstore.hooks import canonical, describe_hooks, layer_of, site_of
from actstore.notes import note
from actstore.options import Layers, Names
from actstore.records import ModelRecord
from actstore.results import check_suffix
from actstore.vectors import files, foreign, sharing
from actstore.vectors.preparation import preparation_of

if TYPE_CHECKING:
    from actstore.vectors.vector import Vector


def save(vector: Vector, path: str | Path) -> None:
    suffix = check_suffix(path, files.SUFFIXES)
    if suffix == ".gguf":
        vector = _for_llama_cpp(vector)
    if suffix == ".npy" and len(set(map(len, vector.values()))) > 1:
        raise UsageError(
            f"The vector's hooks differ in width, so they do not fit in one array. Pick some with {flag('hooks')}."
        )
    largest = max(np.abs(direction).max() for direction in vector.values())
    if suffix != ".parquet" and largest > np.finfo(np.float32).max:
        raise UsageError("The vector's values are too large for float32. Scale it down.")
    if suffix != ".npy":  # which holds only the values
        vector = _for_others(vector)
    architecture = (vector.model.config or {}).get("model_type", "unknown").strip('"')
    with replacing(path) as draft:
        files.write(draft, suffix, vector._contents(architecture))


def _for_others(vector: Vector) -> Vector:
    withheld = sharing.withheld(preparation_of(vector, needed=()))
    if withheld:
        options = listing(map(flag, withheld))
        note(f"The file leaves out the {options} of the vector's texts. Tell its users what they need of that.")
    decision = vector.decision
    if decision is not None and (withheld or sharing.picks_tokens(decision, vector.terms)):
        note("The file leaves out the probe's thresholds, since they hold only for tokens that it cannot name.")
        decision = None
    terms = tuple(map(sharing.public_term, vector.terms))
    return vector._with(model=sharing.public_model(vector.model), terms=terms, decision=decision)


def _for_llama_cpp(vector: Vector) -> Vector:
    vector._require_model_space()
    if vector.model.is_encoder:
        raise UsageError(
            f"{vector.model.name} is an encoder, and llama.cpp adds a control vector only in a decoder. Write a "
            ".safetensors file instead."
        )
    usable = [hook for hook in vector if site_of(canonical(hook)) == "resid_post" and layer_of(canonical(hook))]
    rule = "llama.cpp adds a control vector only to the outputs of blocks (resid_post), from layer 1 on"
    if not usable:
        raise UsageError(f"{rule}, and the vector has {describe_hooks(vector.hooks)}. Choose other hooks.")
    if len(usable) > 1 and not vector._layers_are_chosen:
        raise UsageError(
            f"The vector has {describe_hooks(usable)}, and llama.cpp would add them all at once. Say where to add "
            f"it with {flag('layers')}; in Python, vector.select(layers=...).save(...)."
        )
    if left_out := [hook for hook in vector if hook not in usable]:
        note(f"Left out {describe_hooks(left_out)}, because {rule}.")
    return vector._at(list(map(canonical, usable)))


def load(
    kind: type[Vector], path: str | Path, model: ModelRecord | None, hook: Names | None, layers: Layers | None
) -> Vector:
    contents = files.read(local_path(path))
    if contents.about is not None:
        if hook is not None or layers is not None:
            raise UsageError(f"{path} already says which hooks it has. Leave out {flag('hook')} and {flag('layers')}.")
        try:
            vector = kind._described(contents)
        except files.MALFORMED:
            raise UsageError(f"Cannot read {path}: it is damaged. Export the vector again.") from None
        if model is None:
            return vector
        vector._require_model(sharing.public_model(model) if vector._hides_model_path else model)
        return vector._with(model=model)
    if not isinstance(model, ModelRecord):
        raise UsageError(
            f"{path} does not say which model and hooks its values belong to. Pass model=store.model, and for a "
            f"single array also {flag('hook')}."
        )
    if layers is not None and hook is None:
        raise UsageError(
            f"{flag('layers')} says which layers the rows of an array belong to. Add {flag('hook', 'resid_post')}."
        )
    vector = kind(foreign.by_hook(path, contents.arrays, model, hook, layers), model, method="imported")
    hint = f" It names the architecture {contents.hint!r:.80}." if contents.hint else ""
    note(f"The file does not record its model, so only its shape was checked against {model.name}.{hint}")
    return vector
