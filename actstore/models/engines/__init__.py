"""The engines, one in each file, and which of them serves which hooks. None needs the weights to say so."""

from __future__ import annotations

from collections.abc import Sequence

from actstore.errors import UsageError, flag
from actstore.hooks import LOSS, STREAM_SITES, HookMenu, are_of_stream, canonical, describe_hooks, in_order, site_of
from actstore.models.engines import gpt2
from actstore.models.engines.protocol import Engine
from actstore.models.model import Model
from actstore.models.precision import Products
from actstore.options import Device, Layers, Names, split_names

__all__ = ["Engine", "choose_hooks", "make_engine", "require_loss"]


def choose_hooks(model: Model, patterns: Names, layers: Layers | None) -> dict[str, int]:
    """The hooks to extract and their widths. A hook that is asked for by both its names is taken once."""
    if model.is_encoder_decoder:
        raise UsageError(
            f"{model.name} is an encoder-decoder model, whose decoder reads a second text, and actstore runs one. "
            "Choose a decoder, such as GPT-2 or Llama, or an encoder, such as BERT."
        )
    names = [pattern.replace("hook_", "") for pattern in split_names(patterns)]
    only_stream = all(name.endswith(("resid", *STREAM_SITES)) for name in names)
    widths = _served_hooks(model, only_stream)
    sites = ("resid", *set(map(site_of, widths)))
    if not widths or not all(name.endswith(sites) for name in names):
        from actstore.models.engines.lens import probe_hooks

        try:
            widths, others = probe_hooks(model)
        except UsageError as error:
            if not widths:
                raise
            raise UsageError(
                f"{flag('hooks', ','.join(split_names(patterns))[:200])} needs TransformerLens, which cannot run "
                f"{model.name}. Choose among the hooks that need none: {describe_hooks(widths)}."
            ) from error
        if refused := others.intersection(split_names(patterns)):
            raise UsageError(
                f"{min(refused)} is not one vector per token, so it cannot be stored. For attention patterns, "
                "use `actstore analyze attention`."
            )
    picked = HookMenu(model.name, in_order(widths), model.layers).pick(patterns, layers)
    return {hook: widths[hook] for hook in picked if canonical(hook) == hook or canonical(hook) not in picked}


def require_loss(model: Model) -> None:
    if model.is_encoder:
        raise UsageError(
            f"{model.name} is an encoder, so it does not predict the next token. Drop {flag('loss', True)}."
        )


def _served_hooks(model: Model, only_stream: bool) -> dict[str, int]:
    """The hooks that need no TransformerLens, and their widths. Those of the stream are quicker to find."""
    if served := gpt2.served_hooks(model):
        return served
    from actstore.models.anatomy import taps_of
    from actstore.models.loading import blocks_of, config_of, skeleton_of

    has_streams = any((model.config.get(name) or 1) > 1 for name in ("altup_num_inputs", "hc_mult"))
    if has_streams or blocks_of(skeleton_of(model)) is None:
        return {}
    return {hook: tap.width for hook, tap in taps_of(config_of(model), only_stream).items()}


def make_engine(model: Model, hooks: Sequence[str], products: Products, device: Device) -> Engine:
    """Return the fastest engine that serves all the hooks, with its weights loaded. One of the hooks may be LOSS."""
    import torch

    from actstore.models.devices import choose_device, fitting

    wanted, chosen, dtype = set(hooks) - {LOSS}, choose_device(device), getattr(torch, products)
    served = _served_hooks(model, are_of_stream(wanted))
    with fitting(model, chosen):
        if not served or not wanted <= served.keys():
            from actstore.models.engines.lens import LensEngine

            return LensEngine(model, hooks, dtype, chosen)
        if gpt2.served_hooks(model):
            from actstore.models.engines.gpt2_forward import Gpt2Engine

            return Gpt2Engine(model, hooks, dtype, chosen)
        from actstore.models.engines.checking import checked_engine

        return checked_engine(model, hooks, dtype, chosen)
