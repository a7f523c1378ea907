"""One step of generation, and which of its short cuts a model gets right."""

import inspect
from typing import Any

import torch
from torch import Tensor

from actstore.models.devices import is_out_of_memory

_TOLERANCE = 5e-3  # of the length of a row of logits, in float32
_PADDING = 3


def next_logits(model: Any, takes: set[str], tokens: Tensor, mask: Tensor, cache: Any) -> tuple[Tensor, Any]:
    """Return the next token's logits and the KV cache, from those inputs that the model `takes`."""
    new = slice(None) if cache is None else slice(-1, None)
    has_cache = "past_key_values" in takes
    inputs = {
        "attention_mask": mask,
        "position_ids": (mask.cumsum(dim=1) - 1).clamp(min=0)[:, new],
        "logits_to_keep": 1,
        "past_key_values": cache,
        "use_cache": has_cache,
    }
    output = model(tokens[:, new], **{name: value for name, value in inputs.items() if name in takes})
    return output.logits[:, -1], output.get("past_key_values") if has_cache else None


def trusted_inputs(model: Any, tokens: Tensor) -> set[str]:
    """Return the model's inputs without those that change its logits: the positions that padding needs, or the cache.

    RoBERTa, for one, counts its positions from 2.
    """
    takes = set(inspect.signature(model.forward).parameters)
    if getattr(model, "_is_stateful", False):  # padding would stay in its state
        takes.discard("position_ids")
    for left_out in (set(), {"position_ids"}):
        if _steps_right(model, takes - left_out, tokens):
            return takes - left_out
    return takes - {"position_ids", "past_key_values"}


def _steps_right(model: Any, takes: set[str], tokens: Tensor) -> bool:
    """Whether a prompt and then one more token give the logits of a plain pass."""
    expected = model(tokens, use_cache=False).logits[:, -1]
    padding = _PADDING if "position_ids" in takes else 0
    mask = torch.nn.functional.pad(torch.ones_like(tokens), (padding, 0))
    tokens = torch.nn.functional.pad(tokens, (padding, 0))
    try:
        _, cache = next_logits(model, takes, tokens[:, :-1], mask[:, :-1], None)
        logits, _ = next_logits(model, takes, tokens, mask, cache)
    except Exception as error:  # each architecture fails in a way of its own
        if is_out_of_memory(error):
            raise
        return False
    return bool(((logits - expected).norm(dim=1) <= _TOLERANCE * expected.norm(dim=1)).all())
