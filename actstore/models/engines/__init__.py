"""The engines, one in each file, and which of them serves which hooks. None needs the weights to say so."""

from __future__ import annotations

from collections.abc import Sequence

from actstore.errors import UsageError, flag
from actstore.hooks import (
    HEAD_OUTPUTS,
    HIDDEN_UNITS,
    LOSS,
    SITES,
    STREAM_SITES,
    HookMenu,
    canonical,
    describe_hooks,
    in_order,
    layer_of,
    site_of,
)
from actstore.models.engines.protocol import Engine
from actstore.models.model import Model
from actstore.models.precision import Products
from actstore.models.sites import gpt2_hooks, served_hooks
from actstore.models.steering.interventions import Intervention
from actstore.options import Device, Layers, Names, split_names

__all__ = ["Engine", "choose_hooks", "make_engine", "require_loss"]

OWN_SITES = (*SITES, *STREAM_SITES, site_of(HEAD_OUTPUTS), site_of(HIDDEN_UNITS))  # only a model's anatomy says where


def choose_hooks(model: Model, patterns: Names, layers: Layers | None) -> dict[str, int]:
    """The hooks to extract and their widths. A hook that is asked for by both its names is taken once."""
    widths = served_hooks(model)
    names = [pattern.replace("hook_", "") for pattern in split_names(patterns)]
    if not all(name.endswith(("resid", *OWN_SITES)) for name in names):
        widths = _lens_hooks(model, patterns, widths) | widths
    picked = HookMenu(model.name, in_order(widths), model.layers, breaks=model.breaks).pick(patterns, layers)
    once = (hook for hook in picked if canonical(hook) == hook or canonical(hook) not in picked)
    return {hook: widths[hook] for hook in once}


def _lens_hooks(model: Model, patterns: Names, served: dict[str, int]) -> dict[str, int]:
    """Return the widths of the hooks that only TransformerLens gives.

    It names sites that a block lacks, such as the hidden units of a mixture of experts, and gives something else there.
    """
    from actstore.models.engines.lens import probe_hooks

    try:
        widths, others = probe_hooks(model)
    except UsageError as error:
        raise UsageError(
            f"{flag('hooks', ','.join(split_names(patterns))[:200])} needs TransformerLens, which cannot run "
            f"{model.name}. Choose among the hooks that need none: {describe_hooks(served)}."
        ) from error
    if refused := others.intersection(split_names(patterns)):
        raise UsageError(
            f"{min(refused)} is not one vector per token, so it cannot be stored. For attention patterns, "
            "use `actstore analyze attention`."
        )

    def is_real(hook: str) -> bool:
        if site_of(hook).startswith("mlp.pre"):
            return f"blocks.{layer_of(hook)}.{HIDDEN_UNITS}" in served
        return site_of(hook) not in OWN_SITES

    return {hook: width for hook, width in widths.items() if is_real(hook)}


def require_loss(model: Model) -> None:
    if model.is_encoder:
        raise UsageError(
            f"{model.name} is an encoder, so it does not predict the next token. Drop {flag('loss', True)}."
        )


def make_engine(
    model: Model, hooks: Sequence[str], products: Products, device: Device, intervention: Intervention | None = None
) -> Engine:
    """Return the fastest engine that serves all the hooks, with its weights loaded. One of the hooks may be LOSS."""
    import torch

    from actstore.models.devices import choose_device, fitting

    wanted, chosen, dtype = set(hooks) - {LOSS}, choose_device(device), getattr(torch, products)
    served = served_hooks(model)
    wanted.update(intervention.hooks if intervention else ())
    with fitting(model, chosen):
        if not wanted <= served.keys():
            from actstore.models.engines.lens import LensEngine

            return LensEngine(model, hooks, dtype, chosen, intervention)
        if gpt2_hooks(model) and intervention is None:
            from actstore.models.engines.gpt2_forward import Gpt2Engine

            return Gpt2Engine(model, hooks, dtype, chosen)
        from actstore.models.engines.checking import checked_engine

        return checked_engine(model, hooks, dtype, chosen, intervention)
