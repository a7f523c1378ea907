"""What steering adds and where, and a context manager that does it to a user's own model."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Annotated, Any, Literal

from pydantic import Field

from actstore.errors import UsageError
from actstore.hooks import canonical, describe_hooks
from actstore.options import Layers, Names, Number, checked
from actstore.stats import Floats
from actstore.store.vectors import Vector, as_vectors

At = Annotated[
    Literal["all", "first", "prompt", "last"],
    Field(
        description="Which tokens to steer: 'all' of them, only the 'first', those of the 'prompt', or the prompt's "
        "'last' token and every token after it."
    ),
]
SteeredHooks = Annotated[Names, Field(description="The hooks at which to add the vector: sites, or full names.")]
Coefficient = Annotated[
    Number | Sequence[Number],
    Field(description="Multiply the vector by this. With several vectors, give one number, or one for each."),
]


def additions(
    vectors: Sequence[Vector], hooks: Names, layers: Layers | None, coefficient: float | Sequence[float]
) -> dict[str, Floats]:
    """What to add at each hook. A vector is added where it was measured, and once, whichever name the hook has."""
    factors = list(coefficient) if isinstance(coefficient, Sequence) else [coefficient]
    if len(factors) not in (1, len(vectors)):
        raise UsageError(
            f"There are {len(factors)} coefficients for {len(vectors)} vectors. Give one coefficient, or one for "
            "each vector."
        )
    total: dict[str, Floats] = {}
    for vector, factor in zip(vectors, factors * len(vectors), strict=False):
        vector._require_model(vectors[0].model)
        picked = vector._menu().pick(hooks, layers)
        if layers is None and len(picked) > 1 and not all(hook in str(hooks) for hook in picked):
            raise UsageError(f"The vector has {describe_hooks(picked)}. Say where to add it with --layers.")
        for hook in set(map(canonical, picked)):
            total[hook] = total.get(hook, 0) + factor * vector[hook]
    return total


@checked
def steering(
    model: Any,
    vector: Vector | Sequence[Vector],
    *,
    layers: Layers | None = None,
    coefficient: Coefficient = 1.0,
    hooks: SteeredHooks = "resid_post",
    at: At = "all",
) -> AbstractContextManager[None]:
    """Steer your own model inside a `with` block. Afterwards the model is unchanged, even after an error.

    The model must have the same shape as the vector's model, but its weights may be fine-tuned. Give padded batches an
    attention mask. A call without a KV cache counts as a new prompt, unless its tokens are those of the previous call
    plus one.

    Args:
        model: A Hugging Face model, for resid_pre and resid_post, or a TransformerLens bridge, for any hook.
        vector: One vector, or a list of them.
        layers: The layers at which to add the vector, as in 6 or 4-6.
    """
    from actstore.models.additions import adding, hugging_face_model

    vectors, config = as_vectors(vector), hugging_face_model(model).config.get_text_config()
    made, shape = vectors[0].model, (config.num_hidden_layers, config.hidden_size)
    if made.layers is not None and (made.layers, made.width) != shape:
        raise UsageError(
            f"The vector was made with {made.name}, of {made.layers} layers and width {made.width}, and this model "
            f"has {shape[0]} layers and width {shape[1]}. Make a vector with this model."
        )
    return adding(model, additions(vectors, hooks, layers, coefficient), at)
