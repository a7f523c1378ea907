"""Following the calls of a running model, to know where each token stands and where the prompt ends."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from actstore.errors import UsageError, flag
from actstore.models.structure import body_of
from actstore.models.taps import replacing_method


class Positions:
    """The tokens of a model's current call.

    Attributes:
        current: Their positions, as (sequences, tokens), with -1 for padding.
        prompt_lengths: The number of tokens in each sequence's prompt, as (sequences, 1).
    """

    def __init__(self, needs_prompt: bool) -> None:
        self.current = torch.zeros(0, 0)
        self.prompt_lengths = torch.zeros(0, 1)
        self._needs_prompt = needs_prompt
        self._mask: Tensor | None = None  # of all the tokens so far
        self._earlier: Tensor | None = None  # the previous call's inputs, if it had no cache
        self._prompt_columns = 0  # with the padding
        self._is_generating = False

    @contextlib.contextmanager
    def following(self, model: Any) -> Iterator[None]:
        """Follow a Hugging Face model within this block."""
        with (
            _given_the_mask(model).register_forward_pre_hook(self._watch, with_kwargs=True),
            self._told_by_generate(model),
        ):
            yield

    def _told_by_generate(self, model: Any) -> contextlib.AbstractContextManager[None]:
        """`generate` may read a prompt in chunks, or with guessed tokens behind it, so only it knows the prompt."""
        if not hasattr(model, "generate"):
            return contextlib.nullcontext()
        generate = model.generate

        @functools.wraps(generate)
        def announced(*args: Any, **kwargs: Any) -> Any:
            if self._is_generating:  # the model drafts for itself
                return generate(*args, **kwargs)
            self._prompt_columns = _prompt_columns(args, kwargs)
            self._mask = None
            self._is_generating = True
            try:
                return generate(*args, **kwargs)
            finally:
                self._is_generating = False

        return replacing_method(model, "generate", announced)

    def _watch(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs = next(x for x in (*args, kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if x is not None)
        new = inputs.shape[1]
        cache = kwargs.get("past_key_values")
        mask = self._whole_mask(inputs, kwargs)
        if not self._is_generating and not self._continues(inputs, has_past=mask.shape[1] > new):
            self._prompt_columns = mask.shape[1]
        self._mask = mask
        self._earlier = inputs if cache is None else None
        self.current = (mask.cumsum(dim=1) - 1).masked_fill(mask == 0, -1)[:, -new:]
        unread = max(self._prompt_columns - mask.shape[1], 0)
        self.prompt_lengths = mask[:, : self._prompt_columns].sum(dim=1, keepdim=True) + unread

    def _whole_mask(self, inputs: Tensor, kwargs: dict[str, Any]) -> Tensor:
        """Return the attention mask of this call's tokens and of all that came before them."""
        batch, new = inputs.shape[:2]
        given = kwargs.get("attention_mask")
        if given is not None and getattr(given, "ndim", None) != 2:
            raise UsageError("Steering needs an attention mask of (sequences, tokens). Use the default KV cache.")
        cache = kwargs.get("past_key_values")
        past = 0 if cache is None else int(cache.get_seq_length())
        mask: Tensor = torch.ones(batch, past + new, device=inputs.device) if given is None else given
        has_state = any(kwargs.get(name) is not None for name in ("cache_params", "state"))
        goes_on = self._is_generating or new == 1
        if has_state and goes_on and self._mask is not None and len(self._mask) == batch:
            return torch.cat([self._mask, mask[:, -new:].long()], dim=1)  # a recurrent state does not count its tokens
        return mask.long()

    def _continues(self, inputs: Tensor, has_past: bool) -> bool:
        """Whether a call of the user's own goes on from a prompt that was seen."""
        if not has_past:  # without a cache, the model is called again on all that it has so far, and one token more
            return self._earlier is not None and torch.equal(inputs[:, :-1], self._earlier)
        if self._mask is not None and self._needs_prompt and inputs.shape[1] > 1:
            raise UsageError(
                "Several tokens follow a KV cache, and steering cannot tell whether they belong to the prompt. Give "
                f"the prompt in one call and then one token at a time, call `generate`, or use {flag('at', 'all')}."
            )
        return self._mask is not None


def _given_the_mask(model: Any) -> Any:
    """Return the module to watch. A multimodal model may hand its language model a mask that it has worked on."""
    body = body_of(model)
    holders = (part for part in model.modules() if body in part.children() and hasattr(part, "get_image_features"))
    return next(holders, body)


def _prompt_columns(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """Of a call of `generate`. The mask comes first, since it also covers what a given cache holds."""
    named = (kwargs.get(name) for name in ("attention_mask", "inputs_embeds", "input_ids", "inputs"))
    return next((given.shape[1] for given in (*named, *args[:1]) if given is not None), 1)
