"""The figures of one setting of a sweep, each with its 95% confidence interval.

Intervals count units, and not rows: the continuations of one prompt are alike, and a copy of a question adds nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from actstore.interventions.trials import Outcome, units_of
from actstore.stats import Z_95, Floats, wilson

Figures = dict[str, float]
Mask = NDArray[np.bool_]
Effect = Literal["feature_rate", "preference"]

CHANGES = {"feature_rate": "rate_change", "preference": "preference_change"}


@dataclass(frozen=True)
class Split:
    """Which continuations and questions are held out: a random half of the prompts, and of the questions."""

    texts: Mask
    questions: Mask

    @staticmethod
    def half(keys: Sequence[str], seed: int) -> Mask:
        """Equal keys stay on one side. A random half is taken, since files often alternate between A and B."""
        count = len(set(keys))
        return np.isin(units_of(keys), np.random.default_rng([1, seed]).permutation(count)[: count // 2])

    def side(self, outcome: Outcome, held_out: bool) -> Outcome:
        """Where there is nothing to hold out, everything is used for choosing."""

        def part(table: pd.DataFrame | None, mask: Mask) -> pd.DataFrame | None:
            return table[mask == held_out] if table is not None and (mask == held_out).any() else None

        neutral = None if held_out else outcome.neutral
        return Outcome(part(outcome.texts, self.texts), part(outcome.answers, self.questions), neutral)


def figures(outcome: Outcome, plain: Outcome) -> Figures:
    """Each effect comes after its change. Prompts differ far more than settings do, so the change is known better."""
    measured: Figures = {}
    if outcome.answers is not None:
        measured |= change("preference", outcome, [plain])
        measured |= mean_with_interval("preference", outcome.answers["preference"], outcome.answers["unit"], (0, 1))
    if outcome.texts is not None:
        texts = outcome.texts
        measured |= change("feature_rate", outcome, [plain])
        measured |= rate(texts)
        measured |= perplexity("perplexity", texts["surprise"], texts["tokens"], texts["unit"])
        measured |= mean_with_interval("repetition", texts["repetition"], texts["unit"], (0, 1))
    if outcome.neutral is not None:
        neutral = outcome.neutral
        for name in ("loss", "kl"):
            measured |= mean_with_interval(name, neutral[name], neutral["unit"], counts=neutral["tokens"])
    return measured


def change(effect: Effect, outcome: Outcome, others: Sequence[Outcome]) -> Figures:
    """The effect's difference from the mean of other outcomes, paired by question, or by prompt and seed."""
    name = CHANGES[effect]
    table, values = _scores(effect, outcome)
    differences = values - np.mean([_scores(effect, other)[1] for other in others], axis=0)
    least_margin = 0.0
    if effect == "feature_rate" and outcome is not others[0]:
        # A few verdicts can all agree by chance. So many draws miss an outcome of this probability one time in 20.
        least_margin = 1 - 0.05 ** (1 / _distinct_texts(table))
    return mean_with_interval(name, differences, table["unit"], (-1, 1), least_margin=least_margin)


def _scores(effect: Effect, outcome: Outcome) -> tuple[pd.DataFrame, Floats]:
    table, column = (outcome.answers, "preference") if effect == "preference" else (outcome.texts, "feature")
    assert table is not None
    return table, table[column].to_numpy(float)


def _distinct_texts(texts: pd.DataFrame) -> int:
    return len(texts[["unit", "text"]].drop_duplicates())


def rate(texts: pd.DataFrame) -> Figures:
    """Wilson's interval, at the number of independent texts that would be as precise as these are.

    That number lies between the units and the distinct texts. If all verdicts agree, nothing shows it to be above the
    first.
    """
    share, margin = _mean_and_margin(texts["feature"], texts["unit"], 1)
    count: float = texts["unit"].nunique()
    if 0 < share < 1 and count > 1:
        equivalent = Z_95**2 * share * (1 - share) / margin**2 if margin else np.inf
        count = np.clip(equivalent, count, _distinct_texts(texts))
    low, high = wilson(share, count)
    return {"feature_rate": share, "rate_low": low, "rate_high": high}


def perplexity(name: str, losses: ArrayLike, tokens: ArrayLike, units: ArrayLike) -> Figures:
    """From the summed loss and the number of tokens of each text."""
    logs = mean_with_interval(name, losses, units, counts=tokens)
    return {column: float(np.exp(value)) for column, value in logs.items()}


def mean_with_interval(
    name: str,
    totals: ArrayLike,
    units: ArrayLike,
    within: tuple[float, float] = (0, np.inf),
    *,
    counts: ArrayLike = 1,
    least_margin: float = 0,
) -> Figures:
    """Σ totals / Σ counts, with Student's interval over the units. One unit gives no interval."""
    mean, margin = _mean_and_margin(totals, units, counts)
    margin = np.maximum(margin, least_margin)
    low, high = np.clip([mean - margin, mean + margin], *within)
    return {name: mean, f"{name}_low": low, f"{name}_high": high}


def _mean_and_margin(totals: ArrayLike, units: ArrayLike, counts: ArrayLike) -> tuple[float, float]:
    from scipy.stats import t

    _, members = np.unique(np.asarray(units), return_inverse=True)
    sums = np.bincount(members, np.asarray(totals, float))
    sizes = np.bincount(members, np.broadcast_to(np.asarray(counts, float), members.shape))
    mean = float(sums.sum() / sizes.sum())
    if len(sums) == 1:
        return mean, np.nan
    error = np.std(sums - mean * sizes, ddof=1) / np.sqrt(len(sums)) / sizes.mean()
    return mean, float(t.ppf(0.975, len(sums) - 1) * error)
