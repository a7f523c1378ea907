"""Batched generation with a KV cache, in which a sequence's random choices depend on its own seed alone."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from actstore.errors import UsageError
from actstore.models.additions import hugging_face_model, needs_bridge, steered
from actstore.models.devices import choose_device, fitting, full_float32
from actstore.models.edits import Edits
from actstore.models.lens import bridge_on
from actstore.models.loading import load_causal_model
from actstore.models.model import Model

_BATCH_SEQUENCES, _BATCH_TOKENS = 64, 16_384


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float
    top_p: float
    frequency_penalty: float

    def choose(self, logits: NDArray[np.float32], earlier: Sequence[int], random: np.random.Generator) -> int:
        if self.frequency_penalty:  # a larger one changes no choice, but could overflow
            logits = logits - np.clip(self.frequency_penalty, -1e30, 1e30) * np.bincount(earlier, minlength=len(logits))
        if self.temperature < 1e-30:
            return int(logits.argmax())
        weights = np.exp((logits - logits.max()) / min(self.temperature, 1e30))
        if self.top_p < 1:
            ranked = np.sort(weights)[::-1]
            mass = np.cumsum(ranked, dtype=np.float64)
            weights[weights < ranked[np.searchsorted(mass, self.top_p * mass[-1])]] = 0
        # A race of exponentials samples exactly, and similar distributions with one seed pick the same token.
        clocks = random.standard_exponential(len(weights), np.float32).clip(np.finfo(np.float32).tiny)
        return int((weights / clocks).argmax())


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    seed: tuple[int, ...]
    steered: bool


class Generator:
    """A loaded model. TransformerLens is used only where a hook needs it: it is slow to import and to run."""

    def __init__(self, model: Model, hooks: Sequence[str], device: str) -> None:
        self.device, self.rope_switches = choose_device(device), model.rope_switches
        if any(needs_bridge(model.config["model_type"], hook) for hook in hooks):
            self.steerable = bridge_on(model, self.device)
        else:
            with fitting(model, self.device):
                self.steerable = load_causal_model(model, model.version).to(self.device)
        self.model = hugging_face_model(self.steerable)
        self._takes = set(inspect.signature(self.model.forward).parameters)

    def depends_on_length(self, longest: int) -> bool:
        """Whether a row this long would change the values of shorter ones in its batch, as it can with LongRoPE."""
        return any(longest > switch for switch in self.rope_switches)

    def generate(
        self, requests: Sequence[Request], sampling: Sampling, edits: Edits, at: str, ends: set[int]
    ) -> list[list[int]]:
        """The new tokens of each request, up to and with the first of `ends`."""
        continuations: dict[int, list[int]] = {}
        for indices in self._batches(requests, sampling.max_new_tokens):
            batch = [requests[index] for index in indices]
            rows = torch.tensor([request.steered for request in batch], device=self.device)
            with torch.no_grad(), full_float32(), steered(self.steerable, edits, at, rows):
                continuations |= zip(indices, self._continue(batch, sampling, ends), strict=True)
        return [continuations[index] for index in range(len(requests))]

    def _batches(self, requests: Sequence[Request], new_tokens: int) -> list[list[int]]:
        """Where padding could change a row's values, only prompts of one length share a batch."""
        is_recurrent = getattr(self.model, "_is_stateful", False)
        longest = max(len(request.prompt) for request in requests) + new_tokens
        can_pad = "position_ids" in self._takes and not is_recurrent and not self.depends_on_length(longest)
        groups: dict[int, list[int]] = {}
        for index, request in enumerate(requests):
            groups.setdefault(0 if can_pad else len(request.prompt), []).append(index)
        size = max(min(_BATCH_SEQUENCES, _BATCH_TOKENS // longest), 1)
        return [group[first : first + size] for group in groups.values() for first in range(0, len(group), size)]

    def _continue(self, batch: Sequence[Request], sampling: Sampling, ends: set[int]) -> list[list[int]]:
        texts = [list(request.prompt) for request in batch]
        randoms = [np.random.default_rng(request.seed) for request in batch]
        (tokens, mask), cache, going = self._padded(texts), None, set(range(len(batch)))
        for _ in range(sampling.max_new_tokens):
            logits, cache = self._step(tokens, mask, cache)
            if np.isnan(logits).any():
                raise UsageError("The model's values overflowed. Use a smaller coefficient.")
            for row in sorted(going):
                texts[row].append(sampling.choose(logits[row], texts[row], randoms[row]))
            going = {row for row in going if texts[row][-1] not in ends}
            if not going:
                break
            tokens = torch.cat([tokens, torch.tensor([text[-1:] for text in texts], device=self.device)], dim=1)
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        return [text[len(request.prompt) :] for text, request in zip(texts, batch, strict=True)]

    def _step(self, tokens: Tensor, mask: Tensor, cache: Any) -> tuple[NDArray[np.float32], Any]:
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
        return output.logits[:, -1].cpu().numpy(), output.get("past_key_values") if inputs["use_cache"] else None

    def _padded(self, texts: Sequence[list[int]]) -> tuple[Tensor, Tensor]:
        """Padded on the left. The mask comes from the lengths, as GPT-2's padding id is also its BOS."""
        longest = max(map(len, texts))
        tokens = [[0] * (longest - len(text)) + text for text in texts]
        mask = [[0] * (longest - len(text)) + [1] * len(text) for text in texts]
        return torch.tensor(tokens, device=self.device), torch.tensor(mask, device=self.device)
