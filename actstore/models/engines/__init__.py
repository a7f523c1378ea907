"""The engines, one in each file, and which of them serves which hooks."""

from __future__ import annotations

from collections.abc import Sequence

from actstore.errors import UsageError
from actstore.hooks import SITES, HookMenu, canonical, in_order
from actstore.models.engines import gpt2
from actstore.models.engines.protocol import Engine
from actstore.models.model import Model
from actstore.options import Device, Layers, Names, split_names

__all__ = ["Engine", "choose_hooks", "make_engine"]


def choose_hooks(model: Model, patterns: Names, layers: Layers | None) -> dict[str, int]:
    """The hooks to extract and their widths. A hook that is asked for by both its names is taken once."""
    widths = gpt2.served_hooks(model)
    if not widths or not all(pattern.endswith((*SITES, "resid")) for pattern in split_names(patterns)):
        from actstore.models.engines.lens import probe_hooks

        widths, others = probe_hooks(model)
        if refused := others.intersection(split_names(patterns)):
            raise UsageError(
                f"{min(refused)} is not one vector per token, so it cannot be stored. For attention patterns, "
                "use `actstore analyze attention`."
            )
    picked = HookMenu(model.name, in_order(widths), model.layers).pick(patterns, layers)
    return {hook: widths[hook] for hook in picked if canonical(hook) == hook or canonical(hook) not in picked}


def make_engine(model: Model, hooks: Sequence[str], precision: str, device: Device) -> Engine:
    from actstore.models.devices import choose_device

    if set(hooks) <= set(gpt2.served_hooks(model)):
        from actstore.models.gpt2 import Gpt2Engine

        return Gpt2Engine(model, hooks, precision, choose_device(device))
    from actstore.models.engines.lens import LensEngine

    return LensEngine(model, hooks, precision, choose_device(device))
