"""Arrays that another program wrote, matched to the hooks of a model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from actstore.errors import UsageError, flag, listing
from actstore.hooks import SITES, HookMenu, canonical, describe_hooks, hook_name, layer_of, site_of
from actstore.options import Layers, Names, split_names
from actstore.records import ModelRecord
from actstore.stats import Floats


def by_hook(
    file: object, arrays: Mapping[str, NDArray[Any]], model: ModelRecord, hook: Names | None, layers: Layers | None
) -> dict[str, Floats]:
    """With `hook`, the file holds one array, which has a row for each hook. Otherwise its names must be hooks."""
    for name, array in arrays.items():
        if not (array.dtype.kind in "fiu" or array.dtype.name == "bfloat16") or not array.size:
            raise UsageError(f"In {file}, {name:.80} has {array.size:,} values of the type {array.dtype}. Give floats.")
    if hook is not None:
        if len(arrays) != 1:
            raise UsageError(
                f"{flag('hook')} is for a file with one array, and {file} has {len(arrays):,}. Leave it out."
            )
        arrays = _rows(file, next(iter(arrays.values())), _named(model, hook, layers))
    elif not arrays or any("hook_" not in name for name in arrays):
        raise UsageError(
            f"{file} does not say which hooks its values belong to (it has {listing(arrays, 3):.200}). Say which with "
            f"{flag('hook')}, as in {flag('hook', 'blocks.6.hook_resid_post')}, or name each tensor after its hook."
        )
    places = {name if layer_of(name) in (model.breaks or ()) else canonical(name) for name in arrays}
    if len(places) < len(arrays):
        raise UsageError(f"{file} has two directions for the output of one block, under both its names. Keep one.")
    for name, array in arrays.items():
        _check(file, name, array, model)
    return {name: array.astype(np.float64) for name, array in arrays.items()}


def _named(model: ModelRecord, hook: Names, layers: Layers | None) -> list[str]:
    names = split_names(hook)
    if layers is None and names and all("hook_" in name and "*" not in name for name in names):
        return names
    if model.layers is None:
        raise UsageError(
            f"The layers of {model.name} are not known. Give {flag('hook')} full names, without {flag('layers')}."
        )
    offered = [hook_name(layer, site) for layer in range(model.layers) for site in SITES]
    return HookMenu(model.name, offered, model.layers, "Give the hook's full name.").pick(hook, layers)


def _rows(file: object, array: NDArray[Any], hooks: list[str]) -> dict[str, NDArray[Any]]:
    rows = np.atleast_2d(array.squeeze())
    if rows.ndim > 2 or len(rows) != len(hooks):
        expected = "(width,)" if len(hooks) == 1 else f"({len(hooks)}, width)"
        raise UsageError(
            f"{file} has the shape {array.shape}, and {describe_hooks(hooks)} needs {expected}. Name one hook for "
            f"each row, with {flag('hook')} and {flag('layers')}."
        )
    return dict(zip(hooks, rows, strict=True))


def _check(file: object, hook: str, array: NDArray[Any], model: ModelRecord) -> None:
    if model.layers is not None and (layer_of(hook) or 0) >= model.layers:
        problem = f"a direction for layer {layer_of(hook)}, and the last layer of {model.name} is {model.layers - 1}"
    elif model.weights and site_of(hook) in SITES and array.size != model.width:
        problem = f"a direction of width {array.size:,} at {hook}, and {model.name} has width {model.width}"
    else:
        return
    raise UsageError(f"{file} has {problem}. Use a vector that was made for this model.")
