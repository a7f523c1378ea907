"""A Hugging Face model that hands over its values at chosen hooks, and stops after the deepest."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from actstore.hooks import LOSS, layer_of
from actstore.models.devices import product_dtype
from actstore.models.engines.protocol import Take
from actstore.models.families import BLOCK_TAPS
from actstore.models.loading import body_of, load_lean
from actstore.models.model import Model


class _AllTaken(Exception):
    """Ends a forward pass once the deepest hook has been seen."""


class TappedModel:
    def __init__(self, model: Model, hooks: Sequence[str], precision: str, device: torch.device) -> None:
        self.model, self.device, self.dtype = model, device, product_dtype(precision, device)
        self.has_loss = LOSS in hooks
        layers = {hook: layer_of(hook) or 0 for hook in hooks if hook != LOSS}
        depth = model.layers if self.has_loss else 1 + max(layers.values())
        self.whole, blocks = load_lean(model, depth, self.has_loss, self.dtype, device)
        self.body = body_of(self.whole)
        self._hooks, self._left = set(layers), set[str]()
        self._take: Take | None = None
        taps = model.family.taps if model.family else BLOCK_TAPS
        for hook, layer in layers.items():
            tap, seen = taps[hook.split(".", 2)[2]], functools.partial(self._seen, hook)
            module = blocks[layer].get_submodule(tap.module)
            if tap.side == "input":
                module.register_forward_pre_hook(functools.partial(_on_input, seen), with_kwargs=True)
            else:
                module.register_forward_hook(functools.partial(_on_output, seen))

    def run(self, module: Any, take: Take, **inputs: Any) -> Any:
        """Call `whole` or `body`. Its output is computed only if the loss was asked for."""
        self._take, self._left = take, set(self._hooks)
        try:
            output = module(**inputs)
        except _AllTaken:
            return None
        finally:
            self._take = None
        if self._left:
            raise self.model.unusable(ValueError(f"its forward pass never reaches {min(self._left)}"))
        return output

    def _seen(self, hook: str, values: torch.Tensor) -> None:
        if self._take is None or hook not in self._left:
            raise self.model.unusable(ValueError(f"its forward pass reaches {hook} more than once"))
        self._take(hook, values)
        self._left.remove(hook)
        if not self._left and not self.has_loss:
            raise _AllTaken

    @contextlib.contextmanager
    def attention(self, name: str) -> Iterator[None]:
        """Use a registered attention function, and afterwards the model's own again."""
        config = self.body.config
        own, config._attn_implementation = config._attn_implementation, name
        try:
            yield
        finally:
            config._attn_implementation = own


def _on_input(seen: Any, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    seen(args[0] if args else kwargs.get("hidden_states", next(iter(kwargs.values()))))


def _on_output(seen: Any, module: Any, args: tuple[Any, ...], output: Any) -> None:
    seen(output[0] if isinstance(output, tuple | list) else output)
