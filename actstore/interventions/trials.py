"""A sweep's work on the model, in tasks that run here or on workers."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from actstore.analyze import model_of
from actstore.interventions.settings import PLAIN, Setting
from actstore.models import Intervention, Model
from actstore.runtime import Executor, progress
from actstore.stats import Floats, Integers
from actstore.vectors import Vector

if TYPE_CHECKING:
    from actstore.models import Generator, Passage, Prompt, Sampling

TrialKind = Literal["generate", "choices", "neutral", "feature"]
_BATCH_TOKENS, _BATCH_SCORED = 2048, 512  # the logits of the scored tokens take most of the memory


@dataclass
class Outcome:
    """What one setting gave. A table is None if the sweep did not ask for it. Rows that are alike share a `unit`."""

    texts: pd.DataFrame | None = None  # a row for each continuation
    answers: pd.DataFrame | None = None  # a row for each question, with its preference
    neutral: pd.DataFrame | None = None  # a row for each text: its tokens, and their summed loss and divergence


class _Errand(NamedTuple):
    kind: TrialKind
    setting: Setting = PLAIN  # to generate with
    indices: Sequence[int] = ()  # of the passages to score under every setting
    passages: Sequence[Passage] = ()


@dataclass(frozen=True)
class Trial:
    vector: Vector  # it names the model
    model: str
    device: str
    precision: str
    hooks: Sequence[str]  # that are edited; they decide how the model is loaded
    requests: Sequence[Prompt]
    sampling: Sampling
    interventions: Mapping[Setting, Intervention]

    def run(
        self, passages: Mapping[TrialKind, Sequence[Passage]], executor: Executor
    ) -> tuple[dict[Setting, Outcome], Floats | None]:
        """Return the outcome of each setting, and the loss of each of the feature's own passages if there are any."""
        outcomes = {setting: Outcome() for setting in self.interventions}
        tasks = [_Errand("generate", setting) for setting in outcomes if self.requests]
        tasks += [task for kind, some in passages.items() for task in _batched(kind, some)]
        scored: dict[str, list[tuple[Sequence[int], Floats]]] = {}
        with executor.session(), progress("Sweeping", len(tasks), "tasks") as advance:
            for task, answer in executor.map(self, tasks, check=self._check, device=self.device):
                if task.kind == "generate":
                    outcomes[task.setting].texts = answer
                else:
                    scored.setdefault(task.kind, []).append((task.indices, answer))
                advance(1)
        joined = {kind: _in_order(parts) for kind, parts in scored.items()}
        units = {kind: units_of(list(map(repr, some))) for kind, some in passages.items()}
        rows = {setting: row for row, setting in enumerate((PLAIN, *self._steered))}  # as a Scorer orders them
        for setting, outcome in outcomes.items():
            if "choices" in joined:
                preferences = joined["choices"][rows[setting]]
                outcome.answers = pd.DataFrame({"unit": units["choices"], "preference": preferences})
            if "neutral" in joined:
                tokens = [len(passage.endings[0]) for passage in passages["neutral"]]
                loss, kl = joined["neutral"][:, rows[setting]]
                outcome.neutral = pd.DataFrame({"unit": units["neutral"], "tokens": tokens, "loss": loss, "kl": kl})
        return outcomes, joined.get("feature")

    @property
    def _steered(self) -> dict[Setting, Intervention]:
        return {setting: one for setting, one in self.interventions.items() if setting != PLAIN}

    def _check(self) -> None:
        model_of(self.vector, self.model)

    def __call__(self, task: _Errand) -> tuple[_Errand, Any]:
        return task._replace(passages=()), self._answer(task)

    def _answer(self, task: _Errand) -> Any:
        from scipy.special import expit

        from actstore.models import Generator, Scorer

        model = model_of(self.vector, self.model)
        generator = Generator(model, self.hooks, self.device, self.precision)
        settings = list(self._steered.values())
        if task.kind == "generate":
            return self._generate(model, generator, self.interventions[task.setting])
        if task.kind == "feature":
            return _losses(generator, task.passages)
        if task.kind == "choices":
            scores = Scorer(generator, settings).log_likelihoods(task.passages)
            return expit(scores[:, ::2] - scores[:, 1::2])
        # A neutral text has no prompt to tell from the rest.
        settings = [one if one.at == "first" else one.model_copy(update={"at": "all"}) for one in settings]
        return Scorer(generator, settings).side_effects(task.passages)

    def _generate(self, model: Model, generator: Generator, intervention: Intervention) -> pd.DataFrame:
        from actstore.models import Passage

        prompts = [request.prompt for request in self.requests]
        new = generator.generate(self.requests, self.sampling, intervention, model.ends)
        passages = [Passage(prompt, [ids], len(prompt)) for prompt, ids in zip(prompts, new, strict=True)]
        batches = [(task.indices, _losses(generator, task.passages)) for task in _batched("generate", passages)]
        columns = {
            "text": list(map(model.continuation, prompts, new)),
            "tokens": list(map(len, new)),
            "surprise": _in_order(batches),
            "repetition": list(map(repetition, new)),
        }
        return pd.DataFrame(columns)


def _losses(generator: Generator, passages: Sequence[Passage]) -> Floats:
    """Under the plain model, summed over each passage's ending."""
    from actstore.models import Scorer

    return np.asarray(-Scorer(generator, []).log_likelihoods(passages)[0])


def units_of(keys: Sequence[Hashable]) -> Integers:
    """Return a number for each key, the same for equal keys."""
    return np.asarray(pd.factorize(pd.Series(keys, dtype=object))[0])


def repetition(tokens: Sequence[int]) -> float:
    """The fraction of pairs of neighbouring tokens that have appeared before."""
    pairs = list(itertools.pairwise(tokens))
    return 1 - len(set(pairs)) / len(pairs) if pairs else 0.0


def _batched(kind: TrialKind, passages: Sequence[Passage]) -> Iterator[_Errand]:
    """Passages of similar length together, so that little is padded."""
    indices: list[int] = []
    scored = 0
    for index in sorted(range(len(passages)), key=lambda index: passages[index].size):
        more = sum(map(len, passages[index].endings))
        if indices and (scored + more > _BATCH_SCORED or (len(indices) + 1) * passages[index].size > _BATCH_TOKENS):
            yield _Errand(kind, PLAIN, indices, [passages[number] for number in indices])
            indices = []
            scored = 0
        indices.append(index)
        scored += more
    if indices:
        yield _Errand(kind, PLAIN, indices, [passages[number] for number in indices])


def _in_order(parts: Sequence[tuple[Sequence[int], Floats]]) -> Floats:
    """Arrays whose last axis runs over some of the passages, joined in the passages' own order."""
    order = np.argsort(np.concatenate([indices for indices, _ in parts]))
    return np.concatenate([values for _, values in parts], axis=-1)[..., order]
