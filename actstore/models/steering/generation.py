"""Batched generation with a KV cache, in which a sequence's random choices depend on its own seed alone."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from actstore.errors import UsageError
from actstore.models.devices import choose_device, fitting, full_float32, upload
from actstore.models.lens import bridge_on
from actstore.models.loading import config_of, load_lean, loading
from actstore.models.model import Model
from actstore.models.precision import products_for
from actstore.models.steering.additions import hugging_face_model, needs_bridge, steered
from actstore.models.steering.interventions import Intervention
from actstore.models.steering.memory import in_fitting_parts
from actstore.models.steering.sampling import Clocks, Sampling
from actstore.models.tracing import traced
from actstore.models.tuning import speed_up, trial_sequences

_BATCH_SEQUENCES, _BATCH_TOKENS = 64, 16_384


@dataclass(frozen=True)
class Prompt:
    prompt: list[int]
    seed: tuple[int, ...]
    steered: bool


@functools.lru_cache(maxsize=1)
def _load(model: Model, version: str, dtype: torch.dtype, device: torch.device) -> Any:
    """The whole model with its fast layers, kept for the next call. `version` tells a folder that was saved over."""
    _load.cache_clear()  # or a GPU would have to hold the old model beside the new
    with fitting(model, device):
        whole, _ = load_lean(model, model.layers, True, dtype, device)
        with loading(model), full_float32():
            with traced(whole) as trace:
                whole(input_ids=upload(np.stack(trial_sequences(model)), device), use_cache=False)
            speed_up(trace, {})
    return whole


class Generator:
    """A loaded model. TransformerLens is used only where a hook needs it: it is slow, and computes in float32."""

    def __init__(self, model: Model, hooks: Sequence[str], device: str, precision: str) -> None:
        self.device = choose_device(device)
        self.rope_switches = model.rope_switches
        self.dtype: torch.dtype = getattr(torch, products_for(precision, self.device.type == "cuda"))
        if needs_bridge(config_of(model), hooks):
            self.steerable = bridge_on(model, self.device, hooks)
        else:
            self.steerable = _load(model, model.version, self.dtype, self.device)
        self.model = hugging_face_model(self.steerable)
        self._takes = set(inspect.signature(self.model.forward).parameters)

    def depends_on_length(self, longest: int) -> bool:
        """Whether a row this long would change the values of shorter ones in its batch, as it can with LongRoPE."""
        return any(longest > switch for switch in self.rope_switches)

    def generate(
        self, requests: Sequence[Prompt], sampling: Sampling, intervention: Intervention, ends: set[int]
    ) -> list[list[int]]:
        """The new tokens of each request, up to and with the first of `ends`."""
        threads = torch.get_num_threads() if self.device.type == "cuda" else 1  # a CPU's are busy with the model

        def continued(indices: Sequence[int]) -> dict[int, list[int]]:
            batch = [requests[index] for index in indices]
            rows = upload(np.array([request.steered for request in batch]), self.device)
            with ThreadPoolExecutor(threads) as pool, full_float32(), steered(self.steerable, intervention, rows):
                clocks = Clocks([request.seed for request in batch], pool)
                return dict(zip(indices, self._continue(batch, sampling, clocks, ends), strict=True))

        continuations: dict[int, list[int]] = {}
        for some in in_fitting_parts(continued, self._batches(requests, sampling.max_new_tokens)):
            continuations |= some
        return [continuations[index] for index in range(len(requests))]

    def _batches(self, requests: Sequence[Prompt], new_tokens: int) -> list[list[int]]:
        """Where padding could change a row's values, only prompts of one length share a batch."""
        is_recurrent = getattr(self.model, "_is_stateful", False)
        longest = max(len(request.prompt) for request in requests) + new_tokens
        can_pad = "position_ids" in self._takes and not is_recurrent and not self.depends_on_length(longest)
        groups: dict[int, list[int]] = {}
        for index, request in enumerate(requests):
            groups.setdefault(0 if can_pad else len(request.prompt), []).append(index)
        size = max(min(_BATCH_SEQUENCES, _BATCH_TOKENS // longest), 1)
        return [group[first : first + size] for group in groups.values() for first in range(0, len(group), size)]

    def _continue(self, batch: Sequence[Prompt], sampling: Sampling, clocks: Clocks, ends: set[int]) -> list[list[int]]:
        texts = [list(request.prompt) for request in batch]
        tokens, mask = self._padded(texts)
        cache, going = None, set(range(len(batch)))
        for _ in range(sampling.max_new_tokens):
            logits, cache = self._step(tokens, mask, cache)
            chosen = sampling.choose(logits, tokens, mask, clocks)
            new = chosen.tolist()  # all that leaves the device
            if min(new) < 0:
                raise UsageError("The model's values overflowed. Use a smaller coefficient.")
            for row in going:
                texts[row].append(new[row])
            going = {row for row in going if new[row] not in ends}
            if not going:
                break
            tokens = torch.cat([tokens, chosen[:, None]], dim=1)
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        return [text[len(request.prompt) :] for text, request in zip(texts, batch, strict=True)]

    def _step(self, tokens: Tensor, mask: Tensor, cache: Any) -> tuple[Tensor, Any]:
        """The next token's logits, and the KV cache. A model that has none reads all the tokens again at each step."""
        if tokens.shape[1] - 1 in self.rope_switches:  # the cached keys were turned by the other frequencies
            cache = None
        new = slice(None) if cache is None else slice(-1, None)
        inputs = {
            "attention_mask": mask,
            "position_ids": (mask.cumsum(dim=1) - 1).clamp(min=0)[:, new],
            "logits_to_keep": 1,
            "past_key_values": cache,
            "use_cache": "past_key_values" in self._takes,
        }
        output = self.model(tokens[:, new], **{name: value for name, value in inputs.items() if name in self._takes})
        return output.logits[:, -1], output.get("past_key_values") if inputs["use_cache"] else None

    def _padded(self, texts: Sequence[list[int]]) -> tuple[Tensor, Tensor]:
        """Padded on the left. The mask comes from the lengths, as GPT-2's padding id is also its BOS."""
        longest = max(map(len, texts))
        tokens = [[0] * (longest - len(text)) + text for text in texts]
        mask = [[0] * (longest - len(text)) + [1] * len(text) for text in texts]
        return upload(np.array(tokens), self.device), upload(np.array(mask), self.device)
