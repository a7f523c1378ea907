"""The engines, one in each file, and which of them serves which hooks. None needs the weights to say so."""

from __future__ import annotations

from collections.abc import Sequence

from actstore.errors import UsageError
from actstore.hooks import LOSS, HookMenu, canonical, describe_hooks, in_order, site_of
from actstore.models.engines import gpt2
from actstore.models.engines.protocol import Engine
from actstore.models.model import Model
from actstore.options import Device, Layers, Names, split_names

__all__ = ["Engine", "choose_hooks", "make_engine", "require_loss"]


def choose_hooks(model: Model, patterns: Names, layers: Layers | None) -> dict[str, int]:
    """The hooks to extract and their widths. A hook that is asked for by both its names is taken once."""
    if model.is_encoder_decoder:
        raise UsageError(
            f"{model.name} is an encoder-decoder model, whose decoder reads a second text, and actstore runs one. "
            "Choose a decoder, such as GPT-2 or Llama, or an encoder, such as BERT."
        )
    widths = _without_lens(model)
    sites = ("resid", *set(map(site_of, widths)))
    if not widths or not all(pattern.replace("hook_", "").endswith(sites) for pattern in split_names(patterns)):
        from actstore.models.engines.lens import probe_hooks

        try:
            widths, others = probe_hooks(model)
        except UsageError as error:
            if not widths:
                raise
            raise UsageError(
                f"--hooks {','.join(split_names(patterns)):.200} needs TransformerLens, which cannot run {model.name}. "
                f"Choose among the hooks that need none: {describe_hooks(widths)}."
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
        raise UsageError(f"{model.name} is an encoder, so it does not predict the next token. Drop --loss.")


def _without_lens(model: Model) -> dict[str, int]:
    if model.family:
        return model.family_hooks
    from actstore.models.engines import plain

    return plain.served_hooks(model)


def make_engine(model: Model, hooks: Sequence[str], precision: str, device: Device) -> Engine:
    """The fastest engine that serves all the hooks, with its weights loaded. One of the hooks may be LOSS."""
    from actstore.models.devices import choose_device, fitting

    wanted, chosen = set(hooks) - {LOSS}, choose_device(device)
    with fitting(model, chosen):
        if (tuned := gpt2.served_hooks(model)) and wanted <= tuned.keys():
            from actstore.models.engines.gpt2_forward import Gpt2Engine

            return Gpt2Engine(model, hooks, precision, chosen)
        from actstore.models.engines import packed, plain

        if (served := packed.served_hooks(model)) and wanted <= served.keys():
            return packed.checked_engine(model, hooks, precision, chosen)
        if (served := plain.served_hooks(model)) and wanted <= served.keys():
            return plain.PlainEngine.load(model, hooks, precision, chosen)
        from actstore.models.engines.lens import LensEngine

        return LensEngine(model, hooks, precision, chosen)
