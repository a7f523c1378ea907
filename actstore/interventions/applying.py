"""What steering does and where, and a context manager that does it to a user's own model."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from actstore.analyze import mean_row_lengths
from actstore.errors import UsageError, flag
from actstore.hooks import canonical, describe_hooks, in_order
from actstore.models import Edit, Edits
from actstore.options import Layers, Names, Number, checked
from actstore.stats import Floats
from actstore.vectors import Vector, as_vectors

At = Annotated[
    Literal["all", "first", "prompt", "last"],
    Field(
        description="Which tokens to steer: 'all' of them, only the 'first', those of the 'prompt', or the prompt's "
        "'last' token and every token after it."
    ),
]
SteeredHooks = Annotated[Names, Field(description="The hooks to steer: sites, or full names.")]
Coefficient = Annotated[
    Number | Sequence[Number],
    Field(description="Multiply the vector by this. With several vectors, give one number, or one for each."),
]
Mode = Annotated[
    Literal["add", "ablate"],
    Field(
        description="'add' the vector to the activations, or 'ablate' it: remove their component along it. To remove "
        "all of that component, use a coefficient of 1."
    ),
]
Relative = Annotated[
    bool,
    Field(
        description="Scale the vector to the mean length of the rows that it was made from, so that a coefficient "
        "means about the same at every layer. Try 0.2 to 1."
    ),
]


def scaled(vector: Vector, hooks: Sequence[str], mode: str, relative: bool) -> Vector:
    """The vector at these hooks, as a coefficient of 1 applies it."""
    if relative and mode == "ablate":
        raise UsageError(f"Ablation does not depend on the vector's length. Leave out {flag('relative', True)}.")
    directions = {hook: vector[hook] for hook in hooks}
    if (relative or mode == "ablate") and not any(direction.any() for direction in directions.values()):
        raise UsageError(f"The vector is zero at {describe_hooks(hooks)}, so it has no direction. Choose other layers.")
    if relative:
        for hook, length in mean_row_lengths(vector, hooks).items():
            directions[hook] *= length / (np.linalg.norm(directions[hook]) or 1)
    return Vector(directions, vector.model)


def edit_of(directions: Sequence[Floats], coefficients: Sequence[float], mode: str) -> Edit:
    return (Edit.ablating if mode == "ablate" else Edit.adding)(directions, coefficients)


def edits_of(
    vectors: Sequence[Vector],
    hooks: Names,
    layers: Layers | None,
    coefficient: float | Sequence[float],
    mode: str,
    relative: bool,
) -> Edits:
    """What to do at each hook. A vector acts where it was measured, and once, whichever name the hook has."""
    factors = list(coefficient) if isinstance(coefficient, Sequence) else [coefficient]
    if len(factors) not in (1, len(vectors)):
        raise UsageError(
            f"There are {len(factors)} coefficients for {len(vectors)} vectors. Give one coefficient, or one for "
            "each vector."
        )
    acting: dict[str, list[tuple[Floats, float]]] = {}
    for vector, factor in zip(vectors, factors * len(vectors), strict=False):
        vector._require_model(vectors[0].model)
        picked = vector._menu().pick(hooks, layers)
        if mode == "add" and layers is None and len(picked) > 1 and not all(hook in str(hooks) for hook in picked):
            raise UsageError(f"The vector has {describe_hooks(picked)}. Say where to add it with {flag('layers')}.")
        for hook, direction in scaled(vector, in_order(map(canonical, picked)), mode, relative).items():
            acting.setdefault(hook, []).append((direction, factor))
    return {hook: edit_of([d for d, _ in pairs], [c for _, c in pairs], mode) for hook, pairs in acting.items()}


@checked
def steering(
    model: Any,
    vector: Vector | Sequence[Vector],
    *,
    layers: Layers | None = None,
    coefficient: Coefficient = 1.0,
    hooks: SteeredHooks = "resid_post",
    at: At = "all",
    mode: Mode = "add",
    relative: Relative = False,
) -> AbstractContextManager[None]:
    """Steer your own model inside a `with` block. Afterwards the model is unchanged, even after an error.

    The model must have the same shape as the vector's model, but its weights may be fine-tuned. Give padded batches an
    attention mask. A call without a KV cache counts as a new prompt, unless its tokens are those of the previous call
    plus one.

    Args:
        model: A Hugging Face model, or a TransformerLens bridge. Only a bridge shows hooks outside the seven sites.
        vector: One vector, or a list of them.
        layers: The layers to steer, as in 6 or 4-6. Default for ablation: all of the vector's.
    """
    from actstore.models import hugging_face_model, steered

    vectors, config = as_vectors(vector), hugging_face_model(model).config.get_text_config()
    made, shape = vectors[0].model, (config.num_hidden_layers, config.hidden_size)
    if made.layers is not None and (made.layers, made.width) != shape:
        raise UsageError(
            f"The vector was made with {made.name}, of {made.layers} layers and width {made.width}, and this model "
            f"has {shape[0]} layers and width {shape[1]}. Make a vector with this model."
        )
    return steered(model, edits_of(vectors, hooks, layers, coefficient, mode, relative), at)
