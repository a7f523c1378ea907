"""Batched generation with a KV cache, in which a sequence's random choices depend on its own seed alone."""

from __future__ import annotations

import functools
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
from actstore.models.steering.additions import attached, hugging_face_model, needs_bridge
from actstore.models.steering.caches import holds_only_tokens, make_roomy
from actstore.models.steering.interventions import Intervention
from actstore.models.steering.memory import in_fitting_parts
from actstore.models.steering.sampling import Clocks, Sampling
from actstore.models.stepping import next_logits, trusted_inputs
from actstore.models.tracing import traced
from actstore.models.tuning import speed_up, trial_sequences

_BATCH_SEQUENCES = {"cpu": 128, "cuda": 256}
_BATCH_TOKENS = {"cpu": 16_384, "cuda": 65_536}  # a GPU that runs out of memory takes less
_FEWEST_GOING = 7 / 8  # of a batch's rows; below that, the finished ones are dropped


@dataclass(frozen=True)
class Prompt:
    prompt: list[int]
    seed: tuple[int, ...]
    steered: bool


@functools.lru_cache(maxsize=1)
def _load(model: Model, version: str, dtype: torch.dtype, device: torch.device) -> tuple[Any, set[str]]:
    """The whole model with its fast layers and the inputs that it takes, kept for the next call.

    `version` tells a folder that was saved over.
    """
    _load.cache_clear()  # or a GPU would have to hold the old model beside the new
    with fitting(model, device):
        whole, _ = load_lean(model, model.layers, True, dtype, device)
        with loading(model), full_float32():
            tokens = upload(np.stack(trial_sequences(model)), device)
            takes = trusted_inputs(whole, tokens)
            with traced(whole) as trace:
                whole(input_ids=tokens, use_cache=False)
            speed_up(trace, {})
    return whole, takes


def forget_generator() -> None:
    """Free the model that was kept for the next call."""
    _load.cache_clear()


@dataclass
class _Rows:
    """The sequences of a batch that the model is run on, padded on the left."""

    tokens: Tensor
    mask: Tensor
    steered: Tensor  # (rows, 1), like `prompt_lengths`
    prompt_lengths: Tensor
    cache: Any = None

    def __len__(self) -> int:
        return len(self.tokens)

    @classmethod
    def of(cls, prompts: Sequence[tuple[tuple[int, ...], bool]], device: torch.device) -> _Rows:
        """The mask comes from the lengths, as GPT-2's padding id is also its BOS."""
        lengths = np.array([[len(ids)] for ids, _ in prompts])
        longest = int(lengths.max())
        tokens = np.array([(0,) * (longest - len(ids)) + ids for ids, _ in prompts])
        mask = (np.arange(longest) >= longest - lengths).astype(np.int64)
        steered = np.array([[is_steered] for _, is_steered in prompts])
        return cls(*(upload(array, device) for array in (tokens, mask, steered, lengths)))

    @property
    def unread(self) -> slice:
        """The columns that the cache does not hold."""
        return slice(None) if self.cache is None else slice(-1, None)

    @property
    def positions(self) -> Tensor:
        """Of the unread tokens, with -1 for padding."""
        return (self.mask.cumsum(dim=1) - 1)[:, self.unread]

    def pick(self, indices: Tensor) -> None:
        """Keep these rows, which may repeat. A cache that cannot follow is made again by the next step."""
        self.tokens = self.tokens[indices]
        self.mask = self.mask[indices]
        self.steered = self.steered[indices]
        self.prompt_lengths = self.prompt_lengths[indices]
        if holds_only_tokens(self.cache):
            self.cache.batch_select_indices(indices)
        else:
            self.cache = None

    def append(self, chosen: Tensor) -> None:
        self.tokens = torch.cat([self.tokens, chosen[:, None]], dim=1)
        self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)


class Generator:
    """A loaded model. TransformerLens is used only where a hook needs it: it is slow, and computes in float32."""

    def __init__(self, model: Model, hooks: Sequence[str], device: str, precision: str) -> None:
        self.device = choose_device(device)
        self.rope_switches = model.rope_switches
        self.dtype: torch.dtype = getattr(torch, products_for(precision, self.device.type == "cuda"))
        if needs_bridge(config_of(model), hooks):
            self.steerable = bridge_on(model, self.device, hooks)
            with full_float32():
                tokens = upload(np.stack(trial_sequences(model)), self.device)
                self._takes = trusted_inputs(hugging_face_model(self.steerable), tokens)
        else:
            self.steerable, self._takes = _load(model, model.version, self.dtype, self.device)
        self.model = hugging_face_model(self.steerable)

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
            prompts = [(tuple(request.prompt), request.steered) for request in batch]
            distinct = {prompt: row for row, prompt in enumerate(dict.fromkeys(prompts))}
            rows = _Rows.of(list(distinct), self.device)

            def changed() -> Tensor:
                return intervention.changes(rows.positions, rows.prompt_lengths) & rows.steered

            with ThreadPoolExecutor(threads) as pool, full_float32(), attached(self.steerable, intervention, changed):
                clocks = Clocks([request.seed for request in batch], pool)
                new = self._continue(rows, [distinct[prompt] for prompt in prompts], sampling, clocks, ends)
                return dict(zip(indices, new, strict=True))

        continuations: dict[int, list[int]] = {}
        for some in in_fitting_parts(continued, self._batches(requests, sampling.max_new_tokens)):
            continuations |= some
        return [continuations[index] for index in range(len(requests))]

    def _batches(self, requests: Sequence[Prompt], new_tokens: int) -> list[list[int]]:
        """Where padding could change a row's values, only prompts of one length share a batch."""
        longest = max(len(request.prompt) for request in requests) + new_tokens
        can_pad = "position_ids" in self._takes and not self.depends_on_length(longest)
        groups: dict[int, list[int]] = {}
        for index in sorted(range(len(requests)), key=lambda index: len(requests[index].prompt)):
            groups.setdefault(0 if can_pad else len(requests[index].prompt), []).append(index)
        size = max(min(_BATCH_SEQUENCES[self.device.type], _BATCH_TOKENS[self.device.type] // longest), 1)
        return [some.tolist() for group in groups.values() for some in np.array_split(group, -(-len(group) // size))]

    def _continue(
        self, rows: _Rows, owners: list[int], sampling: Sampling, clocks: Clocks, ends: set[int]
    ) -> list[list[int]]:
        """Return the new tokens of each sample. `owners` has each one's row, so a prompt is computed only once."""
        logits = self._step(rows)
        if len(owners) > len(rows):
            repeated = upload(np.array(owners), self.device)
            rows.pick(repeated)
            logits = logits[repeated]
        make_roomy(rows.cache)
        texts: list[list[int]] = [[] for _ in owners]
        running = texts  # one for each of the rows
        for step in range(sampling.max_new_tokens):
            logits = self._step(rows) if step else logits
            chosen = sampling.choose(logits, rows.tokens, rows.mask, clocks)
            new = chosen.tolist()  # all that leaves the device
            going = [row for row, text in enumerate(running) if not text or text[-1] not in ends]
            if min(new[row] for row in going) < 0:
                raise UsageError("The model's values overflowed. Use a smaller coefficient.")
            for row in going:
                running[row].append(new[row])
            going = [row for row in going if new[row] not in ends]
            if not going:
                break
            rows.append(chosen.clamp(min=0))
            if len(going) <= _FEWEST_GOING * len(rows) and holds_only_tokens(rows.cache):
                rows.pick(upload(np.array(going), self.device))
                clocks.keep(going)
                running = [running[row] for row in going]
        return texts

    def _step(self, rows: _Rows) -> Tensor:
        """Return the next token's logits. A model that has no KV cache reads all the tokens again at each step."""
        if rows.tokens.shape[1] - 1 in self.rope_switches:  # the cached keys were turned by the other frequencies
            rows.cache = None
        logits, rows.cache = next_logits(self.model, self._takes, rows.tokens, rows.mask, rows.cache)
        return logits
