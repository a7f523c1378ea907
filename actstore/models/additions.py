"""Adding vectors inside a running model, at chosen positions, with or without a KV cache."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from actstore.errors import UsageError
from actstore.hooks import layer_of, site_of
from actstore.models.lens import hooked
from actstore.models.loading import blocks_of
from actstore.stats import Floats

BLOCK_SITES = ("resid_pre", "resid_post")  # what a Hugging Face model shows without TransformerLens


class _Positions:
    """Watches the calls of a model, and knows which tokens of the current one are to be steered."""

    def __init__(self, at: str, rows: Tensor | None) -> None:
        self._at, self._rows = at, rows
        self._earlier: Tensor | None = None
        self._prompt_lengths: Tensor | None = None
        self._chosen = torch.zeros(0, 0, 1)

    def watch(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs = next(x for x in (*args, kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if x is not None)
        cache, mask = kwargs.get("past_key_values"), kwargs.get("attention_mask")
        past, (batch, new) = 0 if cache is None else cache.get_seq_length(), inputs.shape[:2]
        if mask is None:
            mask = torch.ones(batch, past + new, dtype=torch.long, device=inputs.device)
        elif getattr(mask, "ndim", None) != 2:
            raise UsageError("Steering needs an attention mask of (sequences, tokens). Use the default KV cache.")
        counts = mask.long().cumsum(dim=1)
        # Without a cache, generation calls the model again on all that it has so far, and one token more.
        goes_on = past or (self._earlier is not None and torch.equal(inputs[:, :-1], self._earlier))
        if not goes_on or self._prompt_lengths is None:
            self._prompt_lengths = counts[:, -1:]
        self._earlier = None if cache is not None else inputs
        positions = counts[:, -new:] - 1
        chosen = {
            "all": positions >= 0,
            "first": positions == 0,
            "prompt": positions < self._prompt_lengths,
            "last": positions >= self._prompt_lengths - 1,
        }[self._at] & mask[:, -new:].bool()
        self._chosen = (chosen if self._rows is None else chosen & self._rows[:, None])[..., None]

    def add(self, direction: Tensor, values: Tensor) -> Tensor:
        step = self._chosen.to(values.device) * direction.to(values.device, values.dtype)
        return values + step.view(values.shape)


@contextlib.contextmanager
def adding(model: Any, additions: Mapping[str, Floats], at: str, rows: Tensor | None = None) -> Iterator[None]:
    """While it is open, a Hugging Face or TransformerLens model adds each array at its hook.

    Args:
        rows: Which sequences of a batch are steered. Default: all.
    """
    positions, inner = _Positions(at, rows), hugging_face_model(model).base_model
    functions = {hook: functools.partial(positions.add, torch.tensor(array)) for hook, array in additions.items()}
    with contextlib.ExitStack() as handles:
        handles.enter_context(inner.register_forward_pre_hook(positions.watch, with_kwargs=True))
        if hasattr(model, "hook_dict"):
            if lacking := [hook for hook in additions if hook not in model.hook_dict]:
                raise UsageError(f"This model has no {lacking[0]}. Use the model that the vector was made with.")
            handles.enter_context(hooked(model, functions))
        else:
            for hook, function in functions.items():
                handles.enter_context(_on_block(inner, hook, function))
        yield


def hugging_face_model(model: Any) -> Any:
    inner = getattr(model, "original_model", model)
    if not hasattr(inner, "base_model"):
        raise UsageError(f"Cannot steer a {type(model).__name__}. Pass a Hugging Face or a TransformerLens model.")
    return inner


def _on_block(inner: Any, hook: str, function: Any) -> Any:
    blocks = blocks_of(inner)
    if blocks is None or site_of(hook) not in BLOCK_SITES:
        raise UsageError(f"A Hugging Face model does not show {hook}. Load it with TransformerLens's bridge.")

    def first_changed(values: Any) -> Any:
        return (function(values[0]), *values[1:]) if isinstance(values, tuple) else function(values)

    block = blocks[layer_of(hook) or 0]
    if site_of(hook) == "resid_pre":
        return block.register_forward_pre_hook(lambda module, inputs: first_changed(inputs))
    return block.register_forward_hook(lambda module, inputs, output: first_changed(output))
