"""The probabilities of given tokens under many interventions in one model. Nothing is sampled.

Three things spare work. Logits are computed only where they are scored. The blocks before an intervention run once for
all of them. And the answers to one question share its tokens in one row, behind a mask that hides each from the other.
The last two do not hold for every architecture, so each is first compared with the plain computation on a small input.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as trees

from actstore.errors import UsageError
from actstore.hooks import layer_of, site_of
from actstore.models.devices import full_float32, is_out_of_memory
from actstore.models.steering.additions import editing
from actstore.models.steering.generation import Generator
from actstore.models.steering.interventions import Intervention
from actstore.models.steering.memory import in_fitting_parts
from actstore.models.structure import blocks_of
from actstore.models.taps import returning
from actstore.stats import Floats

# Of a log-probability, by the type of the products. Rounding gives about a tenth of this.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.3}
_can_skip: weakref.WeakKeyDictionary[Any, dict[int, bool]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Passage:
    """Some tokens, and one or more endings whose tokens are scored."""

    start: list[int]
    endings: list[list[int]]
    prompt_length: int  # what `at` counts as the prompt

    @property
    def size(self) -> int:
        return len(self.start) + sum(map(len, self.endings))

    @property
    def branches(self) -> bool:
        """Whether the model must read tokens of more than one ending. It need not read an ending's last."""
        return sum(len(ending) > 1 for ending in self.endings) > 1

    def apart(self) -> list[Passage]:
        return [Passage(self.start, [ending], self.prompt_length) for ending in self.endings]


class _Batch:
    """A row for each passage, padded on the right."""

    def __init__(self, passages: Sequence[Passage], device: torch.device) -> None:
        rows = []
        scored = []
        self.endings = 0
        for row, passage in enumerate(passages):
            cells = [(token, position, 0) for position, token in enumerate(passage.start)]
            for branch, ending in enumerate(passage.endings, 1):
                columns = [len(passage.start) - 1, *range(len(cells), len(cells) + len(ending) - 1)]
                scored += [(row, column, token, self.endings) for column, token in zip(columns, ending, strict=False)]
                cells += [(token, position, branch) for position, token in enumerate(ending[:-1], len(passage.start))]
                self.endings += 1
            rows.append(cells)
        width = max(map(len, rows))
        padded = torch.tensor([cells + [(0, 0, -1)] * (width - len(cells)) for cells in rows], device=device)
        self.tokens, self.positions, branches = padded.unbind(dim=2)
        self.rows, self.columns, self.targets, self.owners = torch.tensor(scored).long().view(-1, 4).T.to(device)
        self.prompt_lengths = torch.tensor([[passage.prompt_length] for passage in passages], device=device)
        self.inputs: dict[str, Tensor] = {"attention_mask": (branches >= 0).long()}
        if any(passage.branches for passage in passages):
            keys = branches[:, None, None, :]
            queries = branches[:, None, :, None]
            visible = ((keys == 0) | (keys == queries)).tril()
            mask = torch.zeros(visible.shape, device=device).masked_fill(~visible, torch.finfo(torch.float32).min)
            self.inputs = {"attention_mask": mask, "position_ids": self.positions}

    def by_ending(self, values: Tensor) -> Floats:
        """The sum of a value of each scored token."""
        return np.bincount(self.owners.cpu(), values.double().cpu(), self.endings).astype(float)

    def log_likelihoods(self, log_probabilities: Tensor) -> Floats:
        return self.by_ending(log_probabilities.gather(1, self.targets[:, None])[:, 0])


class Scorer:
    """Each method gives an array with a row for the plain model, and then a row for each setting."""

    def __init__(self, generator: Generator, settings: Sequence[Intervention]) -> None:
        self._generator = generator
        self._settings = settings
        self._blocks = list(blocks_of(generator.model) or [])

    def log_likelihoods(self, passages: Sequence[Passage]) -> Floats:
        """A column for each ending of each passage: the log-probability of all its tokens."""
        return self._for_each_ending(passages, self._log_likelihoods)

    def side_effects(self, passages: Sequence[Passage]) -> Floats:
        """Two such arrays, summed over each ending's tokens: the loss, and the divergence KL(steered ‖ plain)."""
        return self._for_each_ending(passages, self._side_effects)

    def _for_each_ending(self, passages: Sequence[Passage], measure: Callable[[_Batch], Floats]) -> Floats:
        def measured(some: Sequence[Passage]) -> Floats:
            return np.concatenate(list(map(measure, self._batches(some))), axis=-1)

        with full_float32():
            return np.concatenate(list(in_fitting_parts(measured, [passages])), axis=-1)

    def _log_likelihoods(self, batch: _Batch) -> Floats:
        return np.array(list(map(batch.log_likelihoods, self._passes(batch))))

    def _side_effects(self, batch: _Batch) -> Floats:
        plain = None
        losses = []
        divergences = []
        for steered in self._passes(batch):
            plain = steered if plain is None else plain
            divergence = (steered - plain).mul_(steered.exp()).sum(dim=1).clamp(min=0)
            losses.append(-batch.log_likelihoods(steered))
            divergences.append(batch.by_ending(divergence))
        return np.array([losses, divergences])

    def _batches(self, passages: Sequence[Passage]) -> list[_Batch]:
        apart = [one for passage in passages for one in passage.apart()]
        device = self._generator.device
        if self._generator.depends_on_length(max(one.size for one in apart)):
            return [_Batch([one], device) for one in apart]
        return [_Batch(passages if self._can_branch(passages) else apart, device)]

    def _passes(self, batch: _Batch) -> Iterator[Tensor]:
        depths = list(map(self._skippable, self._settings))
        with self._recording(set(depths)) as outputs:
            plain = self._run(batch)
        yield plain
        for intervention, depth in zip(self._settings, depths, strict=True):
            edited = editing(self._generator.steerable, intervention, batch.positions, batch.prompt_lengths)
            with self._skipping(depth, outputs.get(depth)), edited:
                steered = self._run(batch)
            if steered.isnan().any():
                raise UsageError("The model's values overflowed. Use a smaller coefficient.")
            yield steered

    def _run(self, batch: _Batch) -> Tensor:
        """The log-probabilities of the next token at each scored position, as (positions, vocabulary)."""

        def only_scored(module: Any, inputs: tuple[Tensor, ...]) -> Tensor:
            return inputs[0][batch.rows, batch.columns][None]

        model = self._generator.model
        with model.get_output_embeddings().register_forward_pre_hook(only_scored):
            logits: Tensor = model(batch.tokens, **batch.inputs, use_cache=False).logits
        return logits[0].log_softmax(dim=1)

    def _can_branch(self, passages: Sequence[Passage]) -> bool:
        """It fails with recurrent blocks, with ALiBi, and past a sliding window, which the longest passage shows."""
        if not (branching := [passage for passage in passages if passage.branches]):
            return True
        trial = [max(some, key=lambda passage: passage.size) for some in (branching, passages)]
        if trial[0] is trial[1]:
            trial.pop()
        device = self._generator.device
        apart = [one for passage in trial for one in passage.apart()]
        return self._agrees(_Batch(trial, device), self._run(_Batch(apart, device)))

    def _skippable(self, intervention: Intervention) -> int:
        """The number of blocks that it leaves as they are, or 0 if later blocks need more than their output."""
        if not self._blocks:
            return 0
        edits_outside = self._generator.steerable is self._generator.model  # TransformerLens edits inside a block
        depth = min(
            (layer_of(hook) or 0) + (edits_outside and site_of(hook) == "resid_post") for hook in intervention.hooks
        )
        known = _can_skip.setdefault(self._generator.model, {0: True})
        if depth not in known:
            batch = _Batch([Passage([1, 2], [[3]], 1)], self._generator.device)
            with self._recording({depth}) as outputs:
                expected = self._run(batch)
            with self._skipping(depth, outputs.get(depth)):
                known[depth] = self._agrees(batch, expected)
        return depth if known[depth] else 0

    def _agrees(self, batch: _Batch, expected: Tensor) -> bool:
        try:
            return bool(torch.allclose(self._run(batch), expected, rtol=0, atol=_TOLERANCES[self._generator.dtype]))
        except Exception as error:  # each architecture fails in a way of its own, and the plain computation serves
            if is_out_of_memory(error):
                raise
            return False

    @contextlib.contextmanager
    def _recording(self, depths: set[int]) -> Iterator[dict[int, Any]]:
        """Keeps what comes out after each of these numbers of blocks."""
        outputs: dict[int, Any] = {}
        with contextlib.ExitStack() as handles:
            for depth in depths - {0}:

                def keep(module: Any, inputs: Any, output: Any, depth: int = depth) -> None:
                    outputs[depth] = _cloned(output)

                handles.enter_context(self._blocks[depth - 1].register_forward_hook(keep))
            yield outputs

    @contextlib.contextmanager
    def _skipping(self, depth: int, output: Any) -> Iterator[None]:
        """The first `depth` blocks return `output` without running."""
        output = _cloned(output)
        with contextlib.ExitStack() as skipped:
            for block in self._blocks[:depth]:
                skipped.enter_context(returning(block, output))
            yield


def _cloned(output: Any) -> Any:
    """A later block may change its input in place."""
    return trees.tree_map_only(Tensor, Tensor.clone, output)
