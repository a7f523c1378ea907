"""From a user's vectors and options to an intervention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from actstore.errors import UsageError, flag
from actstore.hooks import OWN_INPUT, canonical, describe_hooks, head_of, in_order, site_of
from actstore.models.steering.interventions import Action, At, Intervention, Mode
from actstore.options import Layers, Names, Number, split_names

if TYPE_CHECKING:
    from actstore.vectors import Vector

SteeredHooks = Annotated[
    Names | None,
    Field(
        description="The hooks to steer: sites, full names, or heads as in blocks.3.attn.hook_z:5. Default: resid_post "
        "or, if the vector has only one other site, that one."
    ),
]
Coefficient = Annotated[
    Number | Sequence[Number],
    Field(description="Multiply the vector by this. With several vectors, give one number, or one for each."),
]


def intervention_of(
    vectors: Sequence[Vector],
    *,
    hooks: Names | None = None,
    layers: Layers | None = None,
    coefficient: float | Sequence[float] = 1.0,
    mode: Mode = "add",
    at: At = "all",
    layers_option: str = "layers",
) -> Intervention:
    """Return the intervention in which all the vectors act at once. `layers_option` is the caller's name for it."""
    factors = list(coefficient) if isinstance(coefficient, Sequence) else [coefficient]
    if len(factors) not in (1, len(vectors)):
        raise UsageError(
            f"There are {len(factors)} coefficients for {len(vectors)} vectors. Give one coefficient, or one for "
            "each vector."
        )
    actions: list[Action] = []
    for vector, factor in zip(vectors, factors * len(vectors), strict=False):
        vector._require_model(vectors[0].model)
        picked = steered_hooks(vector, hooks, layers)
        if mode == "add" and layers is None and not are_singled_out(picked, hooks):
            raise UsageError(
                f"The vector has {describe_hooks(picked)}. Say where to add it with {flag(layers_option)}."
            )
        actions += actions_of(vector, picked, factor, mode)
    return Intervention(mode=mode, at=at, actions=tuple(actions))


def steered_hooks(vector: Vector, hooks: Names | None, layers: Layers | None) -> list[str]:
    """Return the vector's hooks that these options mean."""
    vector._require_model_space()
    if hooks is None:
        sites = {site_of(canonical(hook)) for hook in vector}
        hooks = "*" if len(sites) == 1 and "resid_post" not in sites else "resid_post"
    return list(map(vector._own_name, vector._menu().pick(hooks, layers)))


def are_singled_out(picked: Sequence[str], hooks: Names | None) -> bool:
    """Whether the user chose each of these hooks, by its name or by making the vector at that head."""
    named = {name.replace("resid_pre", site) for name in split_names(hooks or []) for site in ("resid_pre", OWN_INPUT)}
    return len(picked) == 1 or all(hook in named or head_of(hook) is not None for hook in picked)


def actions_of(vector: Vector, hooks: Sequence[str], coefficient: float, mode: Mode) -> list[Action]:
    """A vector acts where it was measured, and once, whichever name the hook has."""
    hooks = in_order(map(canonical, hooks))
    vector = vector._at(hooks)
    if mode != "add":
        vector._require_direction_at(hooks)
    if mode == "level" and not vector.means.keys() >= set(hooks):
        raise UsageError(
            f"{flag('mode', 'level')} needs the mean of the rows that the vector was made from, and {vector._label} "
            f"does not record it. Make it again with `actstore vector make --overwrite`, or use "
            f"{flag('mode', 'ablate')}."
        )
    means = vector.means if mode == "level" else {}
    return [Action.of(vector._label, hook, coefficient, vector[hook], means.get(hook)) for hook in hooks]
