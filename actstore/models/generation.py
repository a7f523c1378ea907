"""Batched generation with a KV cache, in which a sequence's random choices depend on its own seed alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from actstore.errors import UsageError
from actstore.hooks import site_of
from actstore.models.additions import BLOCK_SITES, adding, hugging_face_model
from actstore.models.devices import choose_device, fitting, full_float32
from actstore.models.lens import bridge_on
from actstore.models.loading import load_causal_model
from actstore.models.model import Model
from actstore.stats import Floats

_BATCH_SEQUENCES, _BATCH_TOKENS = 64, 16_384


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float
    top_p: float
    frequency_penalty: float

    def choose(self, logits: NDArray[np.float32], earlier: Sequence[int], random: np.random.Generator) -> int:
        if self.frequency_penalty:
            logits = logits - self.frequency_penalty * np.bincount(earlier, minlength=len(logits))
        if not self.temperature:
            return int(logits.argmax())
        weights = np.exp((logits - logits.max()) / self.temperature)
        if self.top_p < 1:
            ranked = np.sort(weights)[::-1]
            mass = np.cumsum(ranked, dtype=np.float64)
            weights[weights < ranked[np.searchsorted(mass, self.top_p * mass[-1])]] = 0
        # A race of exponentials samples exactly, and lets two like distributions with one seed pick alike.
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
        self._device = choose_device(device)
        if all(site_of(hook) in BLOCK_SITES for hook in hooks):
            with fitting(model, self._device):
                self._steerable = load_causal_model(model, model.version).to(self._device)
        else:
            self._steerable = bridge_on(model, self._device)
        self._model = hugging_face_model(self._steerable)

    def generate(
        self, requests: Sequence[Request], sampling: Sampling, additions: Mapping[str, Floats], at: str, ends: set[int]
    ) -> list[list[int]]:
        """The new tokens of each request, up to and with the first of `ends`."""
        longest = max(len(request.prompt) for request in requests) + sampling.max_new_tokens
        size, continuations = max(min(_BATCH_SEQUENCES, _BATCH_TOKENS // longest), 1), []
        for first in range(0, len(requests), size):
            batch = requests[first : first + size]
            rows = torch.tensor([request.steered for request in batch], device=self._device)
            with full_float32(), adding(self._steerable, additions, at, rows):
                continuations += self._continue(batch, sampling, ends)
        return continuations

    def _continue(self, batch: Sequence[Request], sampling: Sampling, ends: set[int]) -> list[list[int]]:
        texts = [list(request.prompt) for request in batch]
        randoms = [np.random.default_rng(request.seed) for request in batch]
        (tokens, mask), cache, going = self._padded(texts), None, set(range(len(batch)))
        for _ in range(sampling.max_new_tokens):
            output = self._run(tokens, mask, 1, past_key_values=cache, use_cache=True)
            cache, logits = output.past_key_values, output.logits[:, -1].cpu().numpy()
            if np.isnan(logits).any():
                raise UsageError("The model's values overflowed. Use a smaller coefficient.")
            for row in sorted(going):
                texts[row].append(sampling.choose(logits[row], texts[row], randoms[row]))
            going = {row for row in going if texts[row][-1] not in ends}
            if not going:
                break
            tokens = torch.tensor([text[-1:] for text in texts], device=self._device)
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        return [text[len(request.prompt) :] for text, request in zip(texts, batch, strict=True)]

    def surprise(self, prompts: Sequence[list[int]], continuations: Sequence[list[int]]) -> Floats:
        """The negative log-likelihood of each continuation after its prompt, without steering."""
        totals = []
        size = max(512 // max(map(len, continuations)), 1)  # the logits of more tokens would fill memory
        for first in range(0, len(prompts), size):
            some = continuations[first : first + size]
            tokens, mask = self._padded([a + b for a, b in zip(prompts[first:], some, strict=False)])
            with full_float32():
                logits = self._run(tokens[:, :-1], mask[:, :-1], max(map(len, some)), use_cache=False).logits
            for row, new in enumerate(map(len, some)):
                loss = torch.nn.functional.cross_entropy(logits[row, -new:], tokens[row, -new:], reduction="sum")
                totals.append(loss.item())
        return np.array(totals)

    def _run(self, tokens: Tensor, mask: Tensor, logits: int, **cache: Any) -> Any:
        positions = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        return self._model(tokens, attention_mask=mask, position_ids=positions, logits_to_keep=logits, **cache)

    def _padded(self, texts: Sequence[list[int]]) -> tuple[Tensor, Tensor]:
        """Padded on the left. The mask comes from the lengths, as GPT-2's padding id is also its BOS."""
        longest = max(map(len, texts))
        tokens = [[0] * (longest - len(text)) + text for text in texts]
        mask = [[0] * (longest - len(text)) + [1] * len(text) for text in texts]
        return torch.tensor(tokens, device=self._device), torch.tensor(mask, device=self._device)
