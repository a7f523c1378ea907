"""`sweep`: how often steering brings the feature out, and what it costs in fluency."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field

from actstore.analyze.feature_vectors import MovedModel, model_of
from actstore.analyze.subjects import PLACE, frame
from actstore.errors import UsageError
from actstore.hooks import depth_of, layer_of, site_of
from actstore.interventions.judges import word_judge
from actstore.interventions.steered_text import (
    FrequencyPenalty,
    NewTokens,
    NoBos,
    Temperature,
    TopP,
    encode_prompts,
    made_without_bos,
)
from actstore.interventions.steering import At, SteeredHooks
from actstore.options import Address, Count, Device, Layers, Number, Seed, Workers, checked
from actstore.results import Result
from actstore.runtime.executor import Executor
from actstore.runtime.progress import progress
from actstore.stats import Floats
from actstore.store.selection import Selection, Selections, as_list
from actstore.store.store import Store, open_store
from actstore.store.vectors import Vector, as_vectors

if TYPE_CHECKING:
    from actstore.models.generation import Request, Sampling

PROMPTS = (
    "Yesterday I",
    "The first thing that",
    "It was",
    "She looked at the",
    "They",
    "In the end,",
    "There is",
    "He",
)
_MOST_EXTRA_REPETITION = 0.2  # a text that loops has a low perplexity, and must not win by it

_Cell = tuple[str, float]  # a hook and a coefficient


@dataclass(frozen=True)
class _Trial:
    """Generates one cell's texts, here or on a worker."""

    vector: Vector
    model: str
    requests: list[Request]
    sampling: Sampling
    at: str
    device: str

    def check(self) -> None:
        model_of(self.vector, self.model)

    def __call__(self, cell: _Cell) -> tuple[_Cell, pd.DataFrame]:
        from actstore.models.generation import Generator

        (hook, coefficient), model = cell, model_of(self.vector, self.model)
        generator, prompts = Generator(model, [hook], self.device), [request.prompt for request in self.requests]
        added = {hook: coefficient * self.vector[hook]}
        new = generator.generate(self.requests, self.sampling, added, self.at, model.ends)
        columns = {
            "text": list(map(model.continuation, prompts, new)),
            "tokens": list(map(len, new)),
            "surprise": generator.surprise(prompts, new),
            "repetition": list(map(repetition, new)),
        }
        return cell, pd.DataFrame(columns)


def repetition(tokens: Sequence[int]) -> float:
    """The share of pairs of neighbouring tokens that have appeared before."""
    pairs = list(itertools.pairwise(tokens))
    return 1 - len(set(pairs)) / len(pairs) if pairs else 0.0


def measures(texts: pd.DataFrame, seed: int) -> dict[str, float]:
    """With 95% intervals: Wilson's for the rate, and a bootstrap over texts for the perplexity."""
    from scipy.stats import binomtest

    rate = binomtest(int(texts["feature"].sum()), len(texts))
    surprise: Floats = texts["surprise"].to_numpy()
    tokens, draws = (
        texts["tokens"].to_numpy(),
        np.random.default_rng(seed).integers(len(texts), size=(1000, len(texts))),
    )
    resampled = np.exp(surprise[draws].sum(axis=1) / tokens[draws].sum(axis=1))
    return {
        "feature_rate": rate.statistic,
        **dict(zip(("rate_low", "rate_high"), rate.proportion_ci(method="wilson"), strict=True)),
        "perplexity": np.exp(surprise.sum() / tokens.sum()),
        **dict(zip(("perplexity_low", "perplexity_high"), np.quantile(resampled, [0.025, 0.975]), strict=True)),
        "repetition": texts["repetition"].mean(),
    }


@checked
def sweep(
    store: Store,
    vector: Vector,
    *,
    layers: Layers | None = None,
    coefficients: Number | Sequence[Number] = (0, 1, 2, 3),
    hooks: SteeredHooks = "resid_post",
    at: At = "all",
    prompts: str | Sequence[str] | None = None,
    samples: Annotated[Count, Field(le=10_000)] = 32,
    feature: Selection | None = None,
    against: Selections | None = None,
    judge: Callable[[list[str]], Any] | None = None,
    max_perplexity_ratio: Annotated[Number, Field(gt=0)] = 3.0,
    max_new_tokens: NewTokens = 32,
    temperature: Temperature = 0.8,
    top_p: TopP = 0.9,
    frequency_penalty: FrequencyPenalty = 0.0,
    seed: Seed = 0,
    no_bos: NoBos = False,
    model: MovedModel = None,
    device: Device = "auto",
    workers: Workers = None,
    address: Address = None,
) -> Result:
    """Steer at each layer with each coefficient, and measure the effect on the generated texts.

    `feature_rate` is the fraction of continuations in which a judge (a classifier of words) finds the feature.
    `perplexity` is that of the continuations under the unsteered model, so lower is more fluent. Both come with 95%
    confidence intervals. Every setting uses the same prompts and seeds. In Python, `details["texts"]` holds all the
    continuations.

    Args:
        vector: The vector to steer with.
        layers: The layers to try, as in 4,6,8. Default: those at 25%, 50% and 75% of the vector's layers.
        coefficients: The numbers to multiply the vector by, with commas between them.
        prompts: A prompt to continue. Repeat the option for more. Default: eight neutral openings.
        samples: The number of continuations for each layer and coefficient, spread over the prompts.
        feature: A dataset of texts with the feature, to train the judge on. Default: the vector's own dataset.
        against: A dataset of texts without the feature. Repeat the option for more. Default: the vector's baselines
            or, if it has none, the store's other texts.
        judge: Your own judge: a function that takes a list of texts and returns True or False for each.
        max_perplexity_ratio: Recommend a setting only if its perplexity is at most this many times the unsteered one.

    Examples:
        actstore sweep acts fantasy --layers 6 --coefficients 0,1,2 --samples 8 --plot sweep.png
    """
    store, (vector,) = open_store(store), as_vectors(vector)
    picked = vector._menu().pick(hooks, layers)
    if layers is None and len(picked) > 3:
        picked = [picked[len(picked) * quarter // 4] for quarter in (1, 2, 3)]
    factors = list(dict.fromkeys(map(float, coefficients if isinstance(coefficients, Sequence) else [coefficients])))
    if not factors:
        raise UsageError("--coefficients is empty. Give some numbers, as in 0,1,2,3.")
    checkpoint = model_of(vector, model)
    texts = PROMPTS if prompts is None else [prompts] if isinstance(prompts, str) else prompts
    encoded = encode_prompts(checkpoint, texts, no_bos or made_without_bos(vector), max_new_tokens)
    notes = []
    if judge is None:
        judge, about = word_judge(store, vector, feature, as_list(against) if against is not None else [], seed)
        notes.append(about)

    from actstore.models.generation import Request, Sampling

    requests = [Request(encoded[sample % len(encoded)], (seed, sample), True) for sample in range(samples)]
    sampling = Sampling(max_new_tokens, temperature, top_p, frequency_penalty)
    unsteered, grid = (picked[0], 0.0), list(itertools.product(picked, factors))
    cells = [unsteered, *(cell for cell in grid if cell[1])]
    written = _run(_Trial(vector, checkpoint.name, requests, sampling, at, device), cells, Executor(workers, address))
    for table in written.values():
        table.insert(0, "prompt", [texts[sample % len(texts)] for sample in range(samples)])
        table["feature"] = _verdicts(judge, table["text"].tolist())

    lines, said = [], []
    for hook, factor in grid:
        place: dict[str, Any] = {"model": checkpoint.name, "hook": hook, "site": site_of(hook), "layer": layer_of(hook)}
        table = written[(hook, factor) if factor else unsteered]
        lines.append(
            {**place, "depth": depth_of(hook, checkpoint.layers), "coefficient": factor, **measures(table, seed)}
        )
        said.append(table.assign(hook=hook, coefficient=factor))
    table = frame(lines).assign(samples=samples)
    notes.append(_recommend(table, measures(written[unsteered], seed), max_perplexity_ratio))
    hidden = [*set(PLACE) - {"layer"}, "samples", "recommended"]
    if table["site"].nunique() == 1:
        hidden.append("hook")
    return Result(
        table, notes=notes, hidden=hidden, details={"texts": pd.concat(said, ignore_index=True)}, kind="sweep"
    )


def _run(trial: _Trial, cells: list[_Cell], executor: Executor) -> dict[_Cell, pd.DataFrame]:
    written = {}
    with executor.session(), progress("Sweeping", len(cells), "settings") as advance:
        for cell, table in executor.map(trial, cells, check=trial.check, device=trial.device):
            written[cell] = table
            advance(1)
    return written


def _verdicts(judge: Callable[[list[str]], Any], texts: list[str]) -> Any:
    verdicts = np.asarray(judge(texts))
    if verdicts.shape != (len(texts),) or not np.isin(verdicts, [0, 1]).all():
        raise UsageError(
            f"The judge gave {verdicts.tolist()!r:.80} for {len(texts)} texts. Make it return True or False for each."
        )
    return verdicts.astype(bool)


def _recommend(table: pd.DataFrame, plain: dict[str, float], ratio: float) -> str:
    """Marks the best fluent setting in the table, and says which it is."""
    fluent = table[
        (table["perplexity"] <= ratio * plain["perplexity"])
        & (table["repetition"] <= plain["repetition"] + _MOST_EXTRA_REPETITION)
        & (table["feature_rate"] > plain["feature_rate"])
    ].sort_values(["feature_rate", "perplexity"], ascending=[False, True])
    table["recommended"] = table.index.isin(fluent.index[:1])
    rate, perplexity = plain["feature_rate"], plain["perplexity"]
    before = f"Without steering, the feature rate is {rate:.2f} and the perplexity is {perplexity:.1f}."
    if fluent.empty:
        return (
            f"{before} No setting raised the rate while staying within {ratio:g} times that perplexity. "
            "Try other coefficients."
        )
    best = fluent.iloc[0]
    where = f"--hooks {best['hook']}" if best["site"] != "resid_post" else f"--layers {best['layer']}"
    advice = f"{before} Recommended: {where} --coefficient {best['coefficient']:g}."
    if best["rate_low"] > plain["rate_high"]:
        return advice
    return f"{advice} The gain may be due to chance, so raise --samples to check it."
