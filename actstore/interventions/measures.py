"""The figures of one setting of a sweep, each with its 95% confidence interval."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from actstore.interventions.trials import Outcome

Figures = dict[str, float]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Split:
    """Which continuations and questions are held out: a random half of the prompts, and of the questions."""

    texts: Mask
    questions: Mask

    @staticmethod
    def half(keys: Sequence[str], seed: int) -> Mask:
        """Equal keys stay on one side. A random half is taken, since files often alternate between A and B."""
        codes, distinct = pd.factorize(pd.Series(keys, dtype=object))
        return np.isin(codes, np.random.default_rng([1, seed]).permutation(len(distinct))[: len(distinct) // 2])

    def side(self, outcome: Outcome, held_out: bool) -> Outcome:
        """Where there is nothing to hold out, everything is used for choosing."""
        texts, questions = self.texts == held_out, self.questions == held_out
        return Outcome(
            outcome.texts[texts] if outcome.texts is not None and texts.any() else None,
            outcome.preferences[questions] if outcome.preferences is not None and questions.any() else None,
            None if held_out else outcome.neutral,
        )


def figures(outcome: Outcome, plain: Outcome, seed: int) -> Figures:
    measured = {} if outcome.texts is None else of_texts(outcome.texts, seed)
    if outcome.preferences is not None and plain.preferences is not None:
        measured |= mean_with_interval("preference", outcome.preferences, within=(0, 1))
        # The questions differ far more than the settings do, so a change is known better than either preference.
        measured |= mean_with_interval("preference_change", outcome.preferences - plain.preferences, within=(-1, 1))
    if outcome.neutral is not None:
        for name in ("loss", "kl"):
            measured |= mean_with_interval(name, outcome.neutral[name], outcome.neutral["tokens"])
    return measured


def of_texts(texts: pd.DataFrame, seed: int) -> Figures:
    """The rate has Wilson's interval."""
    from scipy.stats import binomtest

    rate = binomtest(int(texts["feature"].sum()), len(texts))
    return {
        "feature_rate": rate.statistic,
        **dict(zip(("rate_low", "rate_high"), rate.proportion_ci(method="wilson"), strict=True)),
        **perplexity("perplexity", texts["surprise"], texts["tokens"], seed),
        **mean_with_interval("repetition", texts["repetition"], within=(0, 1)),
    }


def perplexity(name: str, losses: ArrayLike, tokens: ArrayLike, seed: int) -> Figures:
    """From the summed loss and the number of tokens of each text, with a bootstrap over the texts."""
    losses, tokens = np.asarray(losses), np.asarray(tokens)
    draws = np.random.default_rng(seed).integers(len(losses), size=(1000, len(losses)))
    low, high = np.quantile(np.exp(losses[draws].sum(axis=1) / tokens[draws].sum(axis=1)), [0.025, 0.975])
    return {name: np.exp(losses.sum() / tokens.sum()), f"{name}_low": low, f"{name}_high": high}


def mean_with_interval(
    name: str, totals: ArrayLike, counts: ArrayLike = 1, within: tuple[float, float] = (0, np.inf)
) -> Figures:
    """Σ totals / Σ counts, with Student's interval over the items. One item gives no interval."""
    from scipy.stats import t

    totals, counts = np.broadcast_arrays(np.asarray(totals, float), np.asarray(counts))
    mean, margin, count = totals.sum() / counts.sum(), np.nan, len(totals)
    if count > 1:
        margin = t.ppf(0.975, count - 1) * np.std(totals - mean * counts, ddof=1) / np.sqrt(count) / counts.mean()
    low, high = np.clip([mean - margin, mean + margin], *within)
    return {name: mean, f"{name}_low": low, f"{name}_high": high}
