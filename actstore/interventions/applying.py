"""What steering does and where, and a context manager that does it to a user's own model."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from actstore.analyze import mean_row_lengths, with_means
from actstore.errors import UsageError, flag
from actstore.models import At, Coefficient, Intervention, Mode, SteeredHooks, intervention_of, steered_hooks
from actstore.options import Layers, Names, checked
from actstore.vectors import Vector, as_vectors

Relative = Annotated[
    bool,
    Field(
        description="Scale the vector to the mean length of the rows that it was made from, so that a coefficient "
        "means about the same at every layer. Try 0.2 to 1."
    ),
]


def prepared(vector: Vector, hooks: Sequence[str], mode: Mode, relative: bool) -> Vector:
    """Return the vector at these hooks, as a coefficient of 1 applies it, with all that the mode needs of its rows."""
    if relative and mode != "add":
        raise UsageError(
            f"{flag('mode', mode)} does not depend on the vector's length. Leave out {flag('relative', True)}."
        )
    vector = vector._at(hooks)
    if mode == "level":
        return with_means(vector, hooks)
    if not relative:
        return vector
    vector._require_direction_at(hooks)
    lengths = mean_row_lengths(vector, hooks)
    directions = dict(vector)
    for hook, direction in directions.items():
        if direction.any():
            direction *= lengths[hook] / np.linalg.norm(direction)
    return vector._with(directions=directions, method=f"rescaled {vector.method}", decision=None)


def intervention_for(
    vectors: Sequence[Vector],
    hooks: Names | None,
    layers: Layers | None,
    coefficient: float | Sequence[float],
    mode: Mode,
    at: At,
    relative: bool,
) -> Intervention:
    ready = [prepared(vector, steered_hooks(vector, hooks, layers), mode, relative) for vector in vectors]
    return intervention_of(ready, hooks=hooks, layers=layers, coefficient=coefficient, mode=mode, at=at)


@checked
def steering(
    model: Any,
    vector: Vector | Sequence[Vector],
    *,
    layers: Layers | None = None,
    coefficient: Coefficient = 1.0,
    hooks: SteeredHooks = None,
    at: At = "all",
    mode: Mode = "add",
    relative: Relative = False,
) -> AbstractContextManager[None]:
    """Steer your own model inside a `with` block. Afterwards the model is unchanged, even after an error.

    The model must have the same shape as the vector's model, but its weights may be fine-tuned. Give padded batches an
    attention mask. The prompt is what `generate` is given. If you call the model yourself, a call without a KV cache
    counts as a new prompt, unless its tokens are those of the previous call plus one.

    Args:
        model: A Hugging Face model, or a TransformerLens bridge. Only a bridge shows hooks outside the seven sites.
        vector: One vector, or a list of them.
        layers: The layers to steer, as in 6 or 4-6. Default, unless the mode is 'add': all of the vector's.
    """
    from actstore.models import hugging_face_model, require_steerable, steered

    vectors = as_vectors(vector)
    config = hugging_face_model(model).config.get_text_config()
    made = vectors[0].model
    shape = (config.num_hidden_layers, config.hidden_size)
    if made.layers is not None and (made.layers, made.width) != shape:
        raise UsageError(
            f"The vector was made with {made.name}, of {made.layers} layers and width {made.width}, and this model "
            f"has {shape[0]} layers and width {shape[1]}. Make a vector with this model."
        )
    intervention = intervention_for(vectors, hooks, layers, coefficient, mode, at, relative)
    require_steerable(model, intervention)
    return steered(model, intervention)
