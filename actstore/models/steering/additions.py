"""Making an intervention in a running Hugging Face or TransformerLens model."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from actstore.errors import UsageError
from actstore.hooks import HEAD_OUTPUTS, hook_name, layer_of, site_of, stored_hook
from actstore.models.anatomy import anatomy_of, taps_of
from actstore.models.devices import upload
from actstore.models.lens import hooked
from actstore.models.loading import config_of
from actstore.models.model import Model
from actstore.models.sites import served_hooks
from actstore.models.steering.edits import Edit, require_width
from actstore.models.steering.interventions import Intervention
from actstore.models.steering.positions import Positions
from actstore.models.structure import blocks_of
from actstore.models.taps import Tap

Change = Callable[[Tensor], Tensor]


@contextlib.contextmanager
def steered(model: Any, intervention: Intervention, rows: Tensor | None = None) -> Iterator[None]:
    """While it is open, every call of the model is under the intervention, with or without a KV cache.

    Args:
        rows: Which sequences of a batch are steered. Default: all.
    """
    positions = Positions(needs_prompt=intervention.at in ("prompt", "last"))

    def changed() -> Tensor:
        tokens = intervention.changes(positions.current, positions.prompt_lengths)
        return tokens if rows is None else tokens & rows[:, None]

    with positions.following(hugging_face_model(model)), attached(model, intervention, changed):
        yield


def editing(
    model: Any,
    intervention: Intervention,
    positions: Tensor,
    prompt_lengths: Tensor | None = None,
    blocks: nn.ModuleList | None = None,
) -> contextlib.AbstractContextManager[None]:
    """Like `steered`, for one call whose `positions` are known, as (sequences, tokens).

    Args:
        blocks: Those of a model that was cut short. What lies past them is not edited.
    """
    changed = intervention.changes(positions, prompt_lengths)
    return attached(model, intervention, lambda: changed, blocks)


@contextlib.contextmanager
def attached(
    model: Any, intervention: Intervention, changed: Callable[[], Tensor], blocks: nn.ModuleList | None = None
) -> Iterator[None]:
    """While it is open, each call of the model is changed at the tokens that `changed` then gives as a mask."""
    taps = taps_of(hugging_face_model(model).config)
    with contextlib.ExitStack() as handles:
        for hook in intervention.hooks:
            if blocks is not None and (layer_of(hook) or 0) >= len(blocks):
                continue
            function = _Applied(intervention, hook, changed)
            is_midway = site_of(hook) == "resid_mid" and hook in taps
            steps = _midway(layer_of(hook) or 0, function) if is_midway else {hook: function}
            for name, step in steps.items():
                handles.enter_context(_on(model, blocks, taps, name, step))
        yield


def _midway(layer: int, function: Change) -> dict[str, Change]:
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
    """An intervention as a function of one hook's values. Its edit is copied to their device once."""

    def __init__(self, intervention: Intervention, hook: str, changed: Callable[[], Tensor]) -> None:
        self._actions = [action for action in intervention.actions if stored_hook(action.hook) == hook]
        self._mode = intervention.mode
        self._changed = changed
        self._edit: list[Tensor] = []

    def __call__(self, values: Tensor) -> Tensor:
        width = math.prod(values.shape[2:]) if values.ndim > 2 else values.shape[1]  # TransformerLens parts the heads
        # In bfloat16, the rounding of a projection would leave much of the direction behind.
        dtype = torch.promote_types(values.dtype, torch.float32)
        if not self._edit or self._edit[0].device != values.device:
            edit = Edit.of(self._actions, self._mode, width)
            self._edit = [upload(array, values.device).to(dtype) for array in (edit.shift, edit.read, edit.write)]
        shift, read, write = self._edit
        changed = self._changed().to(values.device)
        rows = values.reshape(len(changed), -1, width).to(dtype)
        step = shift + (rows @ read) @ write if len(write) else shift
        # Gemma 4's last blocks see only the tokens whose logits are wanted.
        return (rows + changed[:, -rows.shape[1] :, None] * step).to(values.dtype).view(values.shape)


def hugging_face_model(model: Any) -> Any:
    inner = getattr(model, "original_model", model)
    if not hasattr(inner, "base_model"):
        raise UsageError(f"Cannot steer a {type(model).__name__}. Pass a Hugging Face or a TransformerLens model.")
    return inner


def require_steerable(model: Any, intervention: Intervention) -> None:
    """Refuse a layer, a head or a width that a model does not have. It is a `Model`, or one that is loaded."""
    if isinstance(model, Model):
        served_hooks(model)  # it refuses a model that has no residual stream
    config = config_of(model) if isinstance(model, Model) else hugging_face_model(model).config
    if fault := anatomy_of(config).fault:
        raise UsageError(f"actstore cannot find the residual stream of this model: {fault}. Choose another model.")
    text = config.get_text_config()
    taps = taps_of(config)
    for action in intervention.actions:
        hook = stored_hook(action.hook)
        if (layer_of(hook) or 0) >= text.num_hidden_layers:
            raise UsageError(
                f"The vector has {hook}, and this model's last layer is {text.num_hidden_layers - 1}. Use a vector "
                "that was made with this model."
            )
        if hook in taps:
            heads = getattr(text, "num_attention_heads", None) if hook.endswith(HEAD_OUTPUTS) else None
            require_width(action, taps[hook].width, heads)


def needs_bridge(config: Any, hooks: Iterable[str]) -> bool:
    """Whether one of the hooks can be edited only through TransformerLens."""
    return not set(hooks) <= taps_of(config).keys()


def _on(model: Any, blocks: nn.ModuleList | None, taps: Mapping[str, Tap], hook: str, function: Change) -> Any:
    """A context manager within which the hook's values are replaced by what the function makes of them."""
    if hasattr(model, "hook_dict"):
        if hook not in model.hook_dict:
            raise UsageError(f"This model has no {hook}. Use the model that the vector was made with.")
        return hooked(model, {hook: function})
    blocks = blocks or blocks_of(model)
    if blocks is None or hook not in taps:
        raise UsageError(f"This Hugging Face model does not show {hook}. Load it with TransformerLens's bridge.")
    return taps[hook].attach(blocks[layer_of(hook) or 0], function)
