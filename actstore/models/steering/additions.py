"""Editing the activations of a running model, at chosen positions, with or without a KV cache."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from actstore.errors import UsageError
from actstore.hooks import are_of_stream, hook_name, in_order, layer_of, site_of
from actstore.models.anatomy import taps_of
from actstore.models.devices import upload
from actstore.models.lens import hooked
from actstore.models.loading import blocks_of, body_of
from actstore.models.steering.edits import Edit, Edits
from actstore.models.taps import Tap


def steered_positions(at: str, positions: Tensor, prompt_lengths: Tensor) -> Tensor:
    return {
        "all": positions >= 0,
        "first": positions == 0,
        "prompt": positions < prompt_lengths,
        "last": positions >= prompt_lengths - 1,
    }[at]


class _Positions:
    """Watches the calls of a model, and knows which tokens of the current one are to be steered."""

    def __init__(self, at: str, rows: Tensor | None) -> None:
        self._at, self._rows = at, rows
        self._earlier: Tensor | None = None
        self._prompt_lengths: Tensor | None = None
        self._counts = torch.zeros(0, 0)
        self.chosen = torch.zeros(0, 0)

    def watch(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs = next(x for x in (*args, kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if x is not None)
        cache, mask = kwargs.get("past_key_values"), kwargs.get("attention_mask")
        past, (batch, new) = 0 if cache is None else cache.get_seq_length(), inputs.shape[:2]
        has_state = any(kwargs.get(name) is not None for name in ("cache_params", "state"))
        if has_state and new == 1 and len(self._counts) == batch:  # a recurrent model's state does not count its tokens
            self._counts = self._counts[:, -1:] + 1
            mask, goes_on = torch.ones_like(self._counts), True
        else:
            if mask is None:
                mask = torch.ones(batch, past + new, dtype=torch.long, device=inputs.device)
            elif getattr(mask, "ndim", None) != 2:
                raise UsageError("Steering needs an attention mask of (sequences, tokens). Use the default KV cache.")
            self._counts = mask.long().cumsum(dim=1)
            # Without a cache, generation calls the model again on all that it has so far, and one token more.
            goes_on = bool(past) or (self._earlier is not None and torch.equal(inputs[:, :-1], self._earlier))
        if not goes_on or self._prompt_lengths is None:
            self._prompt_lengths = self._counts[:, -1:]
        self._earlier = None if cache is not None else inputs
        chosen = steered_positions(self._at, self._counts[:, -new:] - 1, self._prompt_lengths) & mask[:, -new:].bool()
        self.chosen = chosen if self._rows is None else chosen & self._rows[:, None]


@contextlib.contextmanager
def steered(model: Any, edits: Edits, at: str, rows: Tensor | None = None) -> Iterator[None]:
    """While it is open, a Hugging Face or TransformerLens model makes each edit at its hook.

    Args:
        rows: Which sequences of a batch are steered. Default: all.
    """
    positions, watched = _Positions(at, rows), body_of(hugging_face_model(model))
    with (
        watched.register_forward_pre_hook(positions.watch, with_kwargs=True),
        editing(model, edits, lambda: positions.chosen),
    ):
        yield


@contextlib.contextmanager
def editing(model: Any, edits: Edits, chosen: Callable[[], Tensor]) -> Iterator[None]:
    """Like `steered`, for a caller that knows the positions: `chosen` gives a (sequences, tokens) mask."""
    taps = _taps(hugging_face_model(model).config, edits)
    with contextlib.ExitStack() as handles:
        for hook in in_order(edits):
            function = _Applied(edits[hook], chosen)
            is_midway = site_of(hook) == "resid_mid" and hook in taps
            for name, step in (_midway(layer_of(hook) or 0, function) if is_midway else {hook: function}).items():
                handles.enter_context(_on(model, taps, name, step))
        yield


def _midway(layer: int, function: Callable[[Tensor], Tensor]) -> dict[str, Callable[[Tensor], Tensor]]:
    """resid_mid is seen at the input of a norm, but an edit there would reach only the MLP, and not the stream.

    So the attention's output is changed instead, by as much as the edit changes the stream.
    """
    held: list[Tensor] = []

    def keep(values: Tensor) -> Tensor:
        held[:] = [values]
        return values

    def change(values: Tensor) -> Tensor:
        stream = held.pop().view_as(values) + values
        return values + (function(stream) - stream)

    return {hook_name(layer, "resid_pre"): keep, hook_name(layer, "attn_out"): change}


class _Applied:
    """An edit as a function of a hook's values. Its directions are copied to their device once."""

    def __init__(self, edit: Edit, chosen: Callable[[], Tensor]) -> None:
        self._edit = edit
        self._chosen = chosen
        self._write: Tensor | None = None
        self._read: Tensor | None = None

    def __call__(self, values: Tensor) -> Tensor:
        # In bfloat16, the rounding of a projection would leave much of the direction behind.
        dtype = torch.promote_types(values.dtype, torch.float32)
        if self._write is None or self._write.device != values.device:
            self._write = upload(self._edit.write, values.device).to(dtype)
            self._read = None if self._edit.read is None else upload(self._edit.read, values.device).to(dtype)
        chosen = self._chosen().to(values.device)
        rows = values.reshape(len(chosen), -1, self._write.shape[-1]).to(dtype)
        step = self._write if self._read is None else (rows @ self._read) @ self._write
        # Gemma 4's last blocks see only the tokens whose logits are wanted.
        return (rows + chosen[:, -rows.shape[1] :, None] * step).to(values.dtype).view(values.shape)


def hugging_face_model(model: Any) -> Any:
    inner = getattr(model, "original_model", model)
    if not hasattr(inner, "base_model"):
        raise UsageError(f"Cannot steer a {type(model).__name__}. Pass a Hugging Face or a TransformerLens model.")
    return inner


def needs_bridge(config: Any, hooks: Iterable[str]) -> bool:
    """Whether one of the hooks can be edited only through TransformerLens."""
    return not set(hooks) <= _taps(config, hooks).keys()


def _taps(config: Any, hooks: Iterable[str]) -> Mapping[str, Tap]:
    return taps_of(config, are_of_stream(hooks))


def _on(model: Any, taps: Mapping[str, Tap], hook: str, function: Callable[[Tensor], Tensor]) -> Any:
    """A context manager within which the hook's values are replaced by what the function makes of them."""
    if hasattr(model, "hook_dict"):
        if hook not in model.hook_dict:
            raise UsageError(f"This model has no {hook}. Use the model that the vector was made with.")
        return hooked(model, {hook: function})
    blocks = blocks_of(model)
    if blocks is None or hook not in taps:
        raise UsageError(f"This Hugging Face model does not show {hook}. Load it with TransformerLens's bridge.")
    return taps[hook].attach(blocks[layer_of(hook) or 0], function)
